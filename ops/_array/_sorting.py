"""Sorting, and picking the greatest elements. NaN counts as greater than every number."""

import math
import operator
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from ..._ir import Array, DType, Shape, Spec, allocate, spec_of
from .._core import (
    FLAG,
    REVERSED,
    Example,
    Operand,
    Sampler,
    Tensor,
    along,
    apply,
    one_axis,
    one_operand,
    opaque,
    view_key,
    with_length,
)
from ._conversion import asarray
from ._indexing import take_along_axis

__all__ = ["argsort", "sort", "top_k"]

_INDEX = np.dtype(np.intp)
_FEW = 128  # elements, which a stable sort orders in less time than looking for zeros takes
_POOLED_BYTES = 2**18
_BITS = {size: np.dtype(f"i{size}") for size in (2, 4, 8)}


def _sort(x: Array, *, axis: int, descending: bool) -> Array:
    if type(x) is not np.ndarray:  # a device's, which cannot use the host's memory
        order = _argsort(x, axis=axis, descending=descending, stable=True)
        return np.take_along_axis(x, order, axis)
    # NumPy's unstable sort is many times faster, and for reals differs only in the order of zeros.
    stable = x.dtype.kind == "c" or x.size <= _FEW
    backwards = view_key(along(axis, REVERSED)) if descending else ...
    result = _pooled_copy(x[backwards] if stable else x)
    result.sort(axis, stable=stable)
    mixed_zeros = not stable and x.dtype.kind == "f" and _has_negative_zero(x, result)
    if descending:
        result = _pooled_copy(result[backwards])
    if mixed_zeros:
        lines, original = result.swapaxes(axis, -1), x.swapaxes(axis, -1)
        lines[lines == 0] = original[original == 0]
    return result


def _pooled_copy(x: Array) -> Array:
    if x.nbytes < _POOLED_BYTES:
        return x.copy()
    result = allocate(spec_of(x.shape, x.dtype))
    result[...] = x
    return result


def _has_negative_zero(x: Array, ascending: Array) -> bool:
    if x.ndim == 1:  # bisection can rule out zeros without a pass over the data
        at = ascending.searchsorted(x.dtype.type(0))
        if at == x.size or ascending[at] != 0:
            return False
    bits = x.view(_BITS[x.itemsize])  # as an integer, -0.0 is the least
    least = bits.item(bits.argmin()) if bits.flags.carray else bits.min()  # `argmin` is quicker
    return bool(least == -1 << 8 * x.itemsize - 1)


def _argsort(x: Array, *, axis: int, descending: bool, stable: bool) -> Any:
    if not descending:
        return x.argsort(axis, stable=stable)
    backwards = np.flip(x, axis).argsort(axis, stable=stable)
    return np.subtract(x.shape[axis] - 1, np.flip(backwards, axis))


def _comparisons(x: Spec, axis: int) -> float:
    return x.size * math.log2(x.shape[axis] + 2)


SORT = opaque(
    "sort",
    _sort,
    lambda x, **_: (x.shape, x.dtype),
    cost=lambda x, *, axis, **_: _comparisons(x, axis) * (8 if x.dtype.kind == "c" else 0.5),
    example=one_operand(min_dims=1, axis=Sampler.axis, descending=FLAG),
)
ARGSORT = opaque(
    "argsort",
    _argsort,
    lambda x, **_: (x.shape, _INDEX),
    cost=lambda x, *, axis, **_: _comparisons(x, axis) * 4,
    example=one_operand(min_dims=1, axis=Sampler.axis, descending=FLAG, stable=[True]),
)


def sort(
    x: Operand, /, *, axis: SupportsIndex = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """A copy sorted along `axis`. Equal elements keep their order, whatever `stable` says."""
    x = asarray(x)
    return apply(SORT, x, axis=one_axis("sort", axis, x.ndim), descending=bool(descending))


def argsort(
    x: Operand, /, *, axis: SupportsIndex = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort `x` along `axis`. `stable=False` is faster, and orders ties anyhow."""
    x = asarray(x)
    axis = one_axis("argsort", axis, x.ndim)
    return apply(ARGSORT, x, axis=axis, descending=bool(descending), stable=bool(stable))


def _top_indices(x: Array, *, k: int, axis: int, largest: bool) -> Any:
    if not k or not x.size:
        return np.empty(with_length(x.shape, axis, k), _INDEX)
    lines = x.swapaxes(axis, -1)
    at = lines.shape[-1] - k if largest else k - 1
    cut = np.partition(lines, at)[..., at, None]
    # Partitioning breaks ties arbitrarily, so sort every element that is as good as the k-th.
    beaten = lines < cut if largest else ~((lines <= cut) | (cut != cut))
    width = lines.shape[-1] - np.count_nonzero(beaten, axis=-1).min()
    candidates = beaten.argsort(stable=True)[..., :width]
    values = np.take_along_axis(lines, candidates, -1)
    order = _argsort(values, axis=-1, descending=largest, stable=True)
    return np.take_along_axis(candidates, order[..., :k], -1).swapaxes(axis, -1)


def _top_rule(x: Spec, *, k: int, axis: int, largest: bool) -> tuple[Shape, DType]:
    if x.dtype.kind == "c":
        raise TypeError(f"top_k is not defined for {x.dtype}")
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"top_k cannot take {k} elements along axis {axis} of shape {x.shape}")
    return with_length(x.shape, axis, k), _INDEX


def _top_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1), draw.dtype("biuf"))
    axis = draw.axis(x.shape)
    k = draw.choice(range(bool(draw.size), min(x.shape[axis], 5) + 1))
    return [x], {"k": k, "axis": axis, "largest": draw.choice([False, True])}


TOP_K = opaque("top_k", _top_indices, _top_rule, cost=15.0, example=_top_example)
"""Gives the indices alone."""


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def top_k(
    x: Operand, k: SupportsIndex, /, *, axis: SupportsIndex = -1, largest: bool = True
) -> TopK:
    """The `k` greatest (or least) elements along `axis`, best first, and their indices.

    Among equal elements the earlier comes first.
    """
    x = asarray(x)
    axis = one_axis("top_k", axis, x.ndim)
    indices = apply(TOP_K, x, k=operator.index(k), axis=axis, largest=bool(largest))
    return TopK(take_along_axis(x, indices, axis=axis), indices)
