"""The array API's elementwise functions."""

import numpy as np

from .._op import Kind
from ._declare import CHEAP, broadcast_shape, declare, elementwise
from ._dispatch import Operand, apply, apply_binary
from ._tensor import Tensor

__all__ = ["add", "multiply", "subtract", "tanh", "where"]

ADD = elementwise("add", np.add, CHEAP, exact=True)
SUBTRACT = elementwise("subtract", np.subtract, CHEAP, exact=True)
MULTIPLY = elementwise("multiply", np.multiply, CHEAP, exact=True)
TANH = elementwise("tanh", np.tanh)


def _promote_branches(condition, *branches):
    dtype = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in branches))
    return np.dtype(bool), dtype, dtype


WHERE = declare(
    "where",
    Kind.SELECT,
    rule=lambda c, a, b: (broadcast_shape("where", c, a, b), np.result_type(a.dtype, b.dtype)),
    reference=np.where,
    promote=_promote_branches,
)


def add(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 + x2`."""
    return apply_binary(ADD, x1, x2)


def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 - x2`."""
    return apply_binary(SUBTRACT, x1, x2)


def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 * x2`."""
    return apply_binary(MULTIPLY, x1, x2)


def tanh(x: Operand, /) -> Tensor:
    """The hyperbolic tangent."""
    return apply(TANH, x)


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where `condition` is true, and `x2` elsewhere."""
    return apply(WHERE, condition, x1, x2)
