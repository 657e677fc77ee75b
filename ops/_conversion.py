"""Making tensors of other things, and of other dtypes."""

from typing import Any

import numpy as np

from .._op import Kind
from .._spec import spec_of
from ._declare import CHEAP, declare
from ._dispatch import apply, constant
from ._tensor import Tensor

__all__ = ["asarray", "astype"]

ASTYPE = declare("astype", Kind.CAST, rule=lambda x, *, dtype: (x.shape, dtype), cost=CHEAP)
PACK = declare("pack", Kind.CAST, rule=lambda x: spec_of(x.shape, x.dtype), cost=CHEAP)
"""A copy in C order."""


def asarray(obj: Any, /, *, dtype: Any = None) -> Tensor:
    if isinstance(obj, Tensor):
        return obj
    return constant(np.array(obj, dtype, order="C"))


def astype(x: Tensor, dtype: Any, /) -> Tensor:
    return apply(ASTYPE, x, dtype=np.dtype(dtype))
