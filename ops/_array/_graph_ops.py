"""The ops that let one graph serve many sizes. No public function applies them."""

from functools import partial

import numpy as np

from ..._ir import Shape
from .._core import NUMBER, PACK, Example, Sampler, Tensor, apply, composite
from ._shapes import RESHAPE


class SizeError(ValueError):
    """A graph does not serve these sizes, although its Python function may."""


@composite("guard", reference=lambda *, holds: np.True_, example=lambda draw: ([], {"holds": True}))
def GUARD(*, holds: bool) -> Tensor:
    """What tracing took for granted about lengths. It is settled by binding, and never runs."""
    if not holds:
        raise SizeError("a graph does not serve these sizes")
    return apply(NUMBER, value=1, dtype=np.dtype(bool))


def _reshape_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(), draw.dtype())
    return [x], {"shape": x.shape[::-1]}


@composite(
    "reshape_copy",
    reference=partial(np.reshape, copy=True),
    forms=RESHAPE.forms,
    example=_reshape_example,
)
def RESHAPE_COPY(x: Tensor, *, shape: Shape) -> Tensor:
    """Stands in for a `reshape` that was a view in the layout that was traced."""
    return apply(RESHAPE, apply(PACK, x), shape=shape)
