"""Matrix products."""

import math

import numpy as np

from .._op import Kind
from .._spec import DType, Shape, Spec
from ._declare import declare, loop_dtypes
from ._dispatch import Operand, apply_binary
from ._tensor import Tensor

__all__ = ["matmul"]


def _matmul_rule(left: Spec, right: Spec) -> tuple[Shape, DType]:
    shapes = f"matmul: shapes {left.shape} and {right.shape}"
    if not left.ndim or not right.ndim:
        raise ValueError(f"{shapes} need at least one axis each; use `*` to scale")
    if left.shape[-1] != right.shape[max(right.ndim - 2, 0)]:
        raise ValueError(f"{shapes} differ in the length of the summed axis")
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ValueError(f"{shapes} have batch axes that cannot be broadcast together") from None
    columns = right.shape[-1:] if right.ndim > 1 else ()
    dtype = loop_dtypes("matmul", np.matmul, left.dtype, right.dtype)[-1]
    return batch + left.shape[-2:-1] + columns, dtype


def _matmul_cost(left: Spec, right: Spec) -> float:
    shape, dtype = _matmul_rule(left, right)
    per_product = 0.006 * dtype.itemsize if dtype.char in "fdFD" else 1.0  # BLAS, or a plain loop
    return math.prod(shape) * left.shape[-1] * per_product + (left.nbytes + right.nbytes) / 32


MATMUL = declare("matmul", Kind.PRODUCT, rule=_matmul_rule, ufunc=np.matmul, cost=_matmul_cost)


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix product. Leading axes are batches, and are broadcast."""
    return apply_binary(MATMUL, x1, x2)
