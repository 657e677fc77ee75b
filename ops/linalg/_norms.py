"""Vector and matrix norms."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..._ir import Shape
from .. import _array as xp
from .._core import Example, Operand, Sampler, Tensor, apply, composite, int_tuple, sorted_axes
from ._factorizations import SVDVALS, check_matrices, draw_matrices

_MATRIX_ORDERS = ("fro", "nuc", 1.0, -1.0, 2.0, -2.0, math.inf, -math.inf)


def largest(magnitudes: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    """The maximum of numbers that are not negative, which is 0 if there are none."""
    reduce = xp.max if all(magnitudes.shape[index] for index in axis) else xp.sum
    return reduce(magnitudes, axis=axis, keepdims=keepdims)


def _vector_norm_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_side=1), draw.dtype("fc", half=False))
    order = draw.choice([2.0, 2.0, 1.0, 0.0, 3.0, -1.5, math.inf, -math.inf])
    return [x], {"axis": draw.axes(x.shape), "keepdims": draw.choice([False, True]), "ord": order}


@composite("vector_norm", reference=np.linalg.vector_norm, example=_vector_norm_example)
def VECTOR_NORM(x: Tensor, *, axis: Shape, keepdims: bool, ord: float) -> Tensor:
    if x.dtype.kind not in "fc":
        x = xp.astype(x, np.float64)
    if x.dtype == np.float16:  # whose squares overflow from 256 up
        wide = vector_norm(xp.astype(x, np.float32), axis=axis, keepdims=keepdims, ord=ord)
        return xp.astype(wide, x.dtype)
    if ord == math.inf:
        return largest(xp.abs(x), axis, keepdims)
    if ord == -math.inf:
        return xp.min(xp.abs(x), axis=axis, keepdims=keepdims)
    if ord == 0:
        return xp.sum(x != 0, axis=axis, keepdims=keepdims, dtype=np.finfo(x.dtype).dtype)
    if ord == 1:
        return xp.sum(xp.abs(x), axis=axis, keepdims=keepdims)
    if ord != 2:
        return xp.sum(xp.abs(x) ** ord, axis=axis, keepdims=keepdims) ** (1 / ord)
    squares = xp.real(xp.conj(x) * x) if x.dtype.kind == "c" else x * x
    total = xp.sum(squares, axis=axis, keepdims=keepdims)
    return xp.where(total == 0, 0, xp.sqrt(total))  # the branch makes the gradient 0 at 0


def _matrix_norm_example(draw: Sampler) -> Example:
    x = draw_matrices(draw)
    order = draw.choice(_MATRIX_ORDERS) if x.size else "fro"
    return [x], {"keepdims": draw.choice([False, True]), "ord": order}


@composite("matrix_norm", reference=np.linalg.matrix_norm, example=_matrix_norm_example)
def MATRIX_NORM(x: Tensor, *, keepdims: bool, ord: float | str) -> Tensor:
    check_matrices("matrix_norm", x.shape)
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if isinstance(ord, str):
        result = xp.sum(apply(SVDVALS, x), axis=-1)
    else:
        summed = -2 if abs(ord) == 1 else -1
        lengths = apply(SVDVALS, x) if abs(ord) == 2 else vector_norm(x, axis=summed, ord=1)
        result = largest(lengths, (-1,), False) if ord > 0 else xp.min(lengths, axis=-1)
    return result[..., None, None] if keepdims else result


def vector_norm(
    x: Operand,
    /,
    *,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    ord: float = 2,
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or over all axes. Order 0 counts nonzeros."""
    x = xp.asarray(x)
    axes = sorted_axes("vector_norm", axis, x.ndim)
    if isinstance(ord, str):
        raise ValueError(f"vector_norm: ord must be a number, not {ord!r}")
    return apply(VECTOR_NORM, x, axis=axes, keepdims=bool(keepdims), ord=float(ord))


def matrix_norm(
    x: Operand, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Tensor:
    """A norm of each matrix.

    Besides "fro" and "nuc", `ord` may be 1 (the largest column sum), 2 (the largest singular value)
    or infinity (the largest row sum). Their negatives take the smallest.
    """
    order = "fro" if ord is None else ord if isinstance(ord, str) else float(ord)
    if order not in _MATRIX_ORDERS:
        raise ValueError(f"matrix_norm: ord must be one of {_MATRIX_ORDERS}, not {ord!r}")
    return apply(MATRIX_NORM, x, keepdims=bool(keepdims), ord=order)


def norm(
    x: Operand,
    ord: float | Literal["fro", "nuc"] | None = None,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
) -> Tensor:
    """NumPy's `norm`: a vector norm over one axis, and a matrix norm over two."""
    x = xp.asarray(x)
    if ord is None and (axis is None or len(int_tuple(axis)) in (1, 2)):
        return vector_norm(x, axis=axis, keepdims=keepdims)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)  # type: ignore[arg-type]
    if len(axes) != 2:
        raise ValueError(f"norm is taken over one axis or two, not over axes {axes}")
    result = matrix_norm(xp.moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord=ord)
    return xp.moveaxis(result, (-2, -1), axes) if keepdims else result
