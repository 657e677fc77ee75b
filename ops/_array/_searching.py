"""Finding and counting elements, and sets of them."""

import math
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, SupportsIndex

import numpy as np

from ..._ir import UNKNOWN, Array, DType, Op, Shape, Spec
from .._core import (
    CHEAP,
    FLAG,
    GIL_CHUNK,
    PYTHON_SCALARS,
    Example,
    Ints,
    Operand,
    Sampler,
    Tensor,
    apply,
    apply_several,
    beside,
    one_axis,
    one_operand,
    opaque,
    reduced_shape,
    sorted_axes,
)
from . import _reductions
from ._conversion import asarray

__all__ = [
    "argmax",
    "argmin",
    "count_nonzero",
    "isin",
    "nonzero",
    "searchsorted",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]

_INDEX = np.dtype(np.intp)
_FEW = 1000  # elements, up to which converting to booleans first gains nothing
_WORTH_SPLITTING = 2**19  # elements; from here on a count is a sum, which threads can share


def _extreme(name: str, method: Any) -> Op:
    def rule(x: Spec, *, axis: int | None, keepdims: bool) -> tuple[Shape, DType]:
        axes = range(x.ndim) if axis is None else (axis,)
        if any(x.shape[index] == 0 for index in axes):
            raise ValueError(f"{name} of shape {x.shape} with axis={axis} has no elements to take")
        return reduced_shape(x.shape, axes, keepdims), _INDEX

    def example(draw: Sampler) -> Example:
        x = draw.array(draw.shape(min_dims=1, min_side=1), draw.dtype())
        axis = draw.choice([None, draw.axis(x.shape)])
        return [x], {"axis": axis, "keepdims": draw.choice([False, True])}

    def cost(x: Spec, *, axis: int | None, keepdims: bool) -> float:
        in_place = x.contiguous and axis in (None, x.ndim - 1)  # or else NumPy first copies `x`
        lines = 1 if axis is None else x.size / x.shape[axis]
        return 20 * lines + x.nbytes / 40 + (0 if in_place else x.size)

    def shortcut(x: Spec, *, axis: int | None, keepdims: bool) -> Any:
        return None if keepdims else lambda array: method(array, axis)

    return opaque(name, method, rule, cost=cost, shortcut=shortcut, example=example)


ARGMAX = _extreme("argmax", np.ndarray.argmax)
ARGMIN = _extreme("argmin", np.ndarray.argmin)


def _find(op: Op, x: Tensor, axis: SupportsIndex | None, keepdims: bool) -> Tensor:
    axis = None if axis is None else one_axis(op.name, axis, x._spec.ndim)
    return apply(op, x, axis=axis, keepdims=bool(keepdims))


def argmax(x: Operand, /, *, axis: SupportsIndex | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element along `axis`; with no axis, in the flattened `x`."""
    return _find(ARGMAX, asarray(x), axis, keepdims)


def argmin(x: Operand, /, *, axis: SupportsIndex | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first least element along `axis`; with no axis, in the flattened `x`."""
    return _find(ARGMIN, asarray(x), axis, keepdims)


def _count_nonzero(x: Array, *, axis: Shape, keepdims: bool) -> Any:
    everything = len(axis) == x.ndim and not keepdims  # NumPy has a much faster loop for that
    return np.count_nonzero(x, None if everything else axis, keepdims=keepdims)


def _count_shortcut(x: Spec, *, axis: Shape, keepdims: bool) -> Any:
    if len(axis) == x.ndim and not keepdims:
        return lambda array: np.count_nonzero(array if x.dtype.kind in "biu" else array != 0)
    total = partial(np.add.reduce, axis=axis, dtype=_INDEX, keepdims=keepdims)
    return lambda array: total(array.astype(bool, copy=False))


COUNT_NONZERO = opaque(
    "count_nonzero",
    _count_nonzero,
    lambda x, *, axis, keepdims: (reduced_shape(x.shape, axis, keepdims), _INDEX),
    shortcut=_count_shortcut,
    example=one_operand(axis=Sampler.axes, keepdims=FLAG),
)


def count_nonzero(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """How many elements over `axis`, or over all axes, are nonzero."""
    x = asarray(x)
    axes = sorted_axes("count_nonzero", axis, x.ndim)
    if x._spec.size >= _WORTH_SPLITTING and (x.dtype.kind != "b" or len(axes) < x.ndim):
        truths = x if x.dtype.kind == "b" else x != 0
        return _reductions.sum(truths, axis=axes, keepdims=keepdims, dtype=_INDEX)
    return apply(COUNT_NONZERO, x, axis=axes, keepdims=bool(keepdims))


def _nonzero_rule(x: Spec) -> list[tuple[Shape, DType]]:
    if not x.ndim:
        raise ValueError("nonzero needs at least one axis")
    return [((UNKNOWN,), _INDEX)] * x.ndim


def _nonzero_by_division(x: Array) -> list[Array]:
    """NumPy is many times faster on a vector of booleans than on anything else."""
    indices = [x.astype(bool, copy=False).ravel().nonzero()[0]]
    for length in x.shape[:0:-1]:
        outer = indices[0] // length
        indices[0] -= outer * length
        indices.insert(0, outer)
    return indices


NONZERO = opaque(
    "nonzero",
    np.ndarray.nonzero,
    _nonzero_rule,
    shortcut=lambda x: _nonzero_by_division if x.size > _FEW else None,
    cost=lambda x: 2.0 * x.size * x.ndim,
    example=one_operand(min_dims=1),
)


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the nonzero elements, in C order."""
    return apply_several(NONZERO, x)


def _comparable(x1: Operand, x2: Operand) -> tuple[Tensor, Tensor]:
    """Both as tensors. A Python scalar takes the other's dtype, if that can hold it."""
    if type(x1) in PYTHON_SCALARS:
        x2 = asarray(x2)
        return _comparable(x2, x1)[::-1]
    x1 = asarray(x1)
    if type(x2) in PYTHON_SCALARS:
        with suppress(OverflowError):
            return x1, beside(asarray(x2, dtype=np.result_type(x1.dtype, x2)), x1)
    return x1, asarray(x2)


def _searchsorted(x1: Array, x2: Array, *sorter: Array, side: Literal["left", "right"]) -> Any:
    return x1.searchsorted(x2, side, sorter[0].astype(_INDEX, copy=False) if sorter else None)


def _searchsorted_rule(x1: Spec, x2: Spec, *sorter: Spec, side: str) -> tuple[Shape, DType]:
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    if x1.ndim != 1:
        raise ValueError(f"searchsorted searches a vector, not shape {x1.shape}")
    if sorter and (sorter[0].shape != x1.shape or sorter[0].dtype.kind not in "iu"):
        raise ValueError(f"searchsorted: sorter must be {x1.size} integers, not {sorter[0]}")
    return x2.shape, _INDEX


def _searchsorted_cost(x1: Spec, x2: Spec, *sorter: Spec, side: str) -> float:
    return 5 * x2.size * math.log2(x1.size + 2) + CHEAP * x1.size * (x1.dtype != x2.dtype)


def _searchsorted_example(draw: Sampler) -> Example:
    x1 = np.sort(draw.array(draw.shape(1, 1), draw.dtype("iuf")))
    return [x1, draw.array(draw.shape(), x1.dtype)], {"side": draw.choice(["left", "right"])}


SEARCHSORTED = opaque(
    "searchsorted",
    _searchsorted,
    _searchsorted_rule,
    cost=_searchsorted_cost,
    example=_searchsorted_example,
)


def searchsorted(
    x1: Operand,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Operand | None = None,
) -> Tensor:
    """Where each element of `x2` would go in the ascending vector `x1`, on `side` of its equals.

    If `x1` is not in order, `sorter` gives the indices that sort it.
    """
    order = () if sorter is None else (sorter,)
    return apply(SEARCHSORTED, *_comparable(x1, x2), *order, side=side)


def _isin_example(draw: Sampler) -> Example:
    x1 = draw.array(draw.shape(), draw.dtype())
    x2 = np.append(draw.array(draw.shape(), x1.dtype), x1.ravel()[::3])
    return [x1, x2], {"invert": draw.choice([False, True])}


def _isin_shortcut(x1: Spec, x2: Spec, *, invert: bool) -> Any:
    """NumPy's `isin` keeps the GIL while it hashes large operands, unless a table will do."""

    def by_search(x1: Array, x2: Array) -> Any:
        if x2.dtype.kind in "iu" and int(x2.max()) - int(x2.min()) <= 6 * (x1.size + x2.size):
            return np.isin(x1, x2, invert=invert, kind="table")
        known = np.sort(x2, None)
        return (known.take(known.searchsorted(x1), mode="clip") == x1) != invert

    common = np.result_type(x1.dtype, x2.dtype)
    hashes = common.kind == "c" or (
        common.kind in "iu" and "b" not in x1.dtype.kind + x2.dtype.kind
    )
    return by_search if hashes and x2.size > 64 and x1.size + x2.size > GIL_CHUNK else None


ISIN = opaque(
    "isin",
    np.isin,
    lambda x1, x2, *, invert: (x1.shape, np.dtype(bool)),
    shortcut=_isin_shortcut,
    cost=lambda x1, x2, *, invert: 50.0 * (x1.size + x2.size),
    forms={"invert": bool},
    example=_isin_example,
)


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`; with `invert`, whether none."""
    return apply(ISIN, *_comparable(x1, x2), invert=bool(invert))


def _unique(x: Array, *, indices: bool, inverse: bool, counts: bool) -> Any:
    # For the values alone NumPy would use a hash table, which is slower and keeps the GIL.
    only_values = not (indices or inverse or counts)
    found = np.unique(x, indices, inverse, counts or only_values, equal_nan=False)  # type: ignore[call-overload]
    return found[:1] if only_values else found


def _unique_rule(x: Spec, *, indices: bool, inverse: bool, counts: bool) -> list[Any]:
    each = ((UNKNOWN,), _INDEX)
    extras = [each] * indices + [(x.shape, _INDEX)] * inverse + [each] * counts
    return [((UNKNOWN,), x.dtype), *extras]


UNIQUE = opaque(
    "unique",
    _unique,
    _unique_rule,
    cost=lambda x, **_: 50.0 * x.size,
    example=one_operand(indices=FLAG, inverse=FLAG, counts=FLAG),
)


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_values(x: Operand, /) -> Tensor:
    """The distinct elements, in ascending order. Each NaN is distinct; 0.0 and -0.0 are not."""
    return apply_several(UNIQUE, x, indices=False, inverse=False, counts=False)[0]


def unique_counts(x: Operand, /) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    return UniqueCounts(*apply_several(UNIQUE, x, indices=False, inverse=False, counts=True))


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """`unique_values`, and for each element of `x` its index among them."""
    return UniqueInverse(*apply_several(UNIQUE, x, indices=False, inverse=True, counts=False))


def unique_all(x: Operand, /) -> UniqueAll:
    """`unique_values`, where each first occurs in the flattened `x`, the inverse and the counts."""
    return UniqueAll(*apply_several(UNIQUE, x, indices=True, inverse=True, counts=True))
