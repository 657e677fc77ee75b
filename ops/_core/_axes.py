"""Turning the axes and lengths that callers give into params."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, SupportsIndex, TypeAlias

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..._ir import Shape
from ._lengths import as_index, relaxed_traces

Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def int_tuple(values: Any) -> Shape:
    """One integer or several, as a tuple."""
    if type(values) is int:
        return (values,)
    if isinstance(values, (tuple, list, range)) or getattr(values, "ndim", None):
        return tuple(map(as_index if relaxed_traces else operator.index, values))
    return (as_index(values),)


def one_axis(name: str, axis: SupportsIndex, ndim: int) -> int:
    """`axis` counted from the front. `name` is the op that an error speaks of."""
    return normalize_axis_index(operator.index(axis), ndim, name)


def sorted_axes(name: str, axes: Ints | None, ndim: int) -> Shape:
    """Distinct axes counted from the front, in order; all of them for None."""
    return _sorted_axes(name, None if axes is None else int_tuple(axes), ndim)


@lru_cache(maxsize=1024)
def _sorted_axes(name: str, axes: Shape | None, ndim: int) -> Shape:
    return tuple(range(ndim) if axes is None else sorted(normalize_axis_tuple(axes, ndim, name)))


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)
