"""The ops that let one graph serve many sizes. No public function applies them."""

from functools import partial

import numpy as np

from ..._ir import Shape
from .._core import NUMBER, PACK, Tensor, apply, composite, one_operand
from ._shapes import RESHAPE


class SizeError(ValueError):
    """A graph does not serve these sizes, although its Python function may."""


@composite("guard", reference=lambda *, holds: np.True_, example=lambda draw: ([], {"holds": True}))
def GUARD(*, holds: bool) -> Tensor:
    """An assumption that tracing made about lengths. Binding checks it, so it never runs."""
    if not holds:
        raise SizeError("a graph does not serve these sizes")
    return apply(NUMBER, value=1, dtype=np.dtype(bool))


@composite(
    "reshape_copy",
    reference=partial(np.reshape, copy=True),
    forms=RESHAPE.forms,
    example=one_operand(shape=lambda _, shape: shape[::-1]),
)
def RESHAPE_COPY(x: Tensor, *, shape: Shape) -> Tensor:
    """Stands in for a `reshape` that was a view in the layout that was traced."""
    return apply(RESHAPE, apply(PACK, x), shape=shape)
