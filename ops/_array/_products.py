"""Matrix products."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..._ir import Axis, AxisFromEnd, DType, Kind, Shape, Spec
from .._core import (
    Example,
    Operand,
    Sampler,
    Tensor,
    apply,
    apply_binary,
    broadcast_shape,
    composite,
    declare,
    loop_dtypes,
    view,
)
from ._conversion import asarray
from ._elementwise import conj
from ._shapes import moveaxis, reshape

__all__ = ["matmul", "tensordot", "vecdot"]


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
    if min(left.ndim, right.ndim) == 1 and dtype.char in "fdFD":
        return (left.nbytes + right.nbytes) / 80  # the arithmetic hides behind the reading
    return math.prod(shape) * left.shape[-1] * per_product + (left.nbytes + right.nbytes) / 32


def _matmul_example(draw: Sampler) -> Example:
    left, dtype = draw.shape(min_dims=1), draw.dtype()
    right = (*draw.broadcastable(left[:-2]), left[-1], draw.shape(min_dims=2)[-1])
    if draw.size is None and draw.rng.random() < 0.2:
        right = left[-1:]
    return [draw.array(left, dtype), draw.array(right, dtype)], {}


MATMUL = declare(
    "matmul",
    Kind.PRODUCT,
    rule=_matmul_rule,
    ufunc=np.matmul,
    cost=_matmul_cost,
    example=_matmul_example,
)


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix product. Leading axes are batches, and are broadcast."""
    return apply_binary(MATMUL, x1, x2)


def _diagonal_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=2), draw.dtype())
    axes = tuple(sorted(draw.rng.permutation(x.ndim)[:2].tolist()))
    return [x], {"offset": draw.choice([0, 0, 1, -2]), "axes": axes}


DIAGONAL = view(
    "diagonal", lambda x, *, offset, axes: x.diagonal(offset, *axes), example=_diagonal_example
)
"""Replaces two axes by their diagonal, which comes last."""


def conjugate(x: Tensor) -> Tensor:
    """`conj`, without its pass over real numbers."""
    return conj(x) if x.dtype.kind == "c" else x


def contract(left: Tensor, right: Tensor, batch: int, summed: int) -> Tensor:
    """One product, of axes (batch, kept, summed) by (batch, summed, kept)."""
    rows, columns = left.shape[batch : left.ndim - summed], right.shape[batch + summed :]
    inner = math.prod(right.shape[batch : batch + summed])
    left = reshape(left, (*left.shape[:batch], math.prod(rows), inner))
    right = reshape(right, (*right.shape[:batch], inner, math.prod(columns)))
    product = matmul(left, right) if summed else left * right
    return reshape(product, product.shape[:batch] + rows + columns)


def _tensordot_example(draw: Sampler) -> Example:
    left, dtype = draw.shape(max_dims=3), draw.dtype()
    summed = draw.axes(left)[::-1] if draw.size is None else (1,)
    right = (*draw.shape(max_dims=2)[:1], *(left[axis] for axis in summed))
    axes = summed, tuple(range(len(right) - len(summed), len(right)))
    return [draw.array(left, dtype), draw.array(right, dtype)], {"axes": axes}


@composite(
    "tensordot",
    reference=np.tensordot,
    forms={"axes": tuple[tuple[Axis, ...], tuple[Axis, ...]]},
    example=_tensordot_example,
)
def TENSORDOT(x1: Tensor, x2: Tensor, *, axes: tuple[Shape, Shape]) -> Tensor:
    first, second = axes
    if [x1.shape[axis] for axis in first] != [x2.shape[axis] for axis in second]:
        raise ValueError(f"tensordot: shapes {x1.shape} and {x2.shape} differ on the axes {axes}")
    x1 = moveaxis(x1, first, tuple(range(-len(first), 0)))
    x2 = moveaxis(x2, second, tuple(range(len(second))))
    return contract(x1, x2, 0, len(first))


def tensordot(
    x1: Operand, x2: Operand, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Sums of products over pairs of axes: those listed, or so many last and first ones."""
    x1, x2 = asarray(x1), asarray(x2)
    if isinstance(axes, int | np.integer):
        if not 0 <= axes <= min(x1.ndim, x2.ndim):
            raise ValueError(f"tensordot: cannot sum {axes} axes of {x1.shape} and {x2.shape}")
        axes = range(-axes, 0), range(axes)
    first, second = axes
    pairs = normalize_axis_tuple(first, x1.ndim), normalize_axis_tuple(second, x2.ndim)
    return apply(TENSORDOT, x1, x2, axes=pairs)


def _vecdot_example(draw: Sampler) -> Example:
    shape, dtype = draw.shape(min_dims=1), draw.dtype()
    axis = draw.axis(shape) - len(shape)
    other = (*draw.broadcastable(shape[:axis]), *shape[axis:])
    return [draw.array(shape, dtype), draw.array(other, dtype)], {"axis": axis}


def _vecdot_shortcut(x1: Spec, x2: Spec, *, axis: int) -> Callable[..., Any] | None:
    """Both call BLAS's `dot` for each pair of vectors."""
    alike = x1 is x2 and x1.contiguous and x1.dtype.char in "fd"
    return partial(np.vecdot, axis=axis) if alike and x1.ndim > 1 else None


@composite(
    "vecdot",
    reference=np.vecdot,
    shortcut=_vecdot_shortcut,
    forms={"axis": AxisFromEnd},
    example=_vecdot_example,
)
def VECDOT(x1: Tensor, x2: Tensor, *, axis: int) -> Tensor:
    if len({x.shape[normalize_axis_index(axis, x.ndim, "vecdot")] for x in (x1, x2)}) > 1:
        raise ValueError(f"vecdot: shapes {x1.shape} and {x2.shape} differ on axis {axis}")
    x1, x2 = moveaxis(conjugate(x1), axis, -1), moveaxis(x2, axis, -1)
    broadcast_shape("vecdot", x1._spec, x2._spec)
    if x1.ndim == 1 or x2.ndim == 1:
        return matmul(x1, x2) if x2.ndim == 1 else matmul(x2, x1)
    return matmul(x1[..., None, :], x2[..., None])[..., 0, 0]


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """`sum(conj(x1) * x2)` along `axis`. The other axes are broadcast."""
    return apply(VECDOT, x1, x2, axis=operator.index(axis))
