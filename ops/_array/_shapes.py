"""Views: ops that give other strides on the same elements."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Annotated, SupportsIndex

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..._ir import MAX_AXES, Array, Kind, Shape, Spec, holds_devices, stand_in
from ..._queues import Node
from .._core import (
    PACK,
    REVERSED,
    WHOLE,
    Entry,
    Example,
    Ints,
    Key,
    Operand,
    Sampler,
    Tensor,
    View,
    ViewEntry,
    along,
    apply,
    current_tracer,
    int_tuple,
    one_axis,
    one_operand,
    present,
    relaxed_traces,
    sorted_axes,
    take_view,
    view,
    view_key,
)
from ._conversion import viewable

__all__ = [
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "expand_dims",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "reshape",
    "squeeze",
    "unstack",
]

_REVERSALS = [tuple(reversed(range(ndim))) for ndim in range(MAX_AXES + 1)]


def _slice_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(), draw.dtype())
    slices: list[Entry] = [WHOLE, REVERSED, (1, None, None), (None, -1, 2)]
    key = [draw.choice([*slices, 0, -1] if length else slices) for length in x.shape]
    return [x], {"key": (*draw.choice([(), (None,)]), *key)}


def _reshape_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(), draw.dtype())
    at = draw.choice(range(x.ndim + 1))  # adding an axis is possible in every layout
    return [x], {"shape": (*x.shape[:at], 1, *x.shape[at:])}


def _broadcast_example(draw: Sampler) -> Example:
    shape = draw.shape()
    return [draw.array(draw.broadcastable(shape), draw.dtype())], {"shape": (2, *shape)}


def _broadcast(x: Array, *, shape: Shape) -> Array:
    try:
        return np.broadcast_to(x, shape)
    except ValueError:
        raise ValueError(f"broadcast_to: shape {x.shape} cannot be broadcast to {shape}") from None


SLICE = view(
    "slice",
    lambda x, *, key: x[view_key(key)],
    shortcut=lambda _, *, key: itemgetter(view_key(key)),
    forms={"key": tuple[ViewEntry, ...]},
    example=_slice_example,
)
PERMUTE_DIMS = view(
    "permute_dims",
    lambda x, *, axes: x.transpose(axes),
    shortcut=lambda _, *, axes: lambda x: x.transpose(axes),
    example=one_operand(axes=lambda draw, shape: tuple(draw.rng.permutation(len(shape)).tolist())),
)
RESHAPE = view(
    "reshape",
    lambda x, *, shape: x.reshape(shape, copy=False),
    forms={"shape": tuple[Annotated[int, lambda n: -1 <= n < 2**63], ...]},
    example=_reshape_example,
)
BROADCAST_TO = view("broadcast_to", _broadcast, example=_broadcast_example)


def reshape(x: Operand, /, shape: Ints, *, copy: bool | None = None) -> Tensor:
    """The same elements, in C order, in another shape. One length may be -1, to be worked out.

    The result is a view where the layout allows. `copy=True` always copies, and `copy=False` raises
    `ValueError` rather than copy.
    """
    x, shape = viewable(x), int_tuple(shape)
    if not (x._spec.known or copy or _surely_has_view(x)):
        x._known_spec()  # whether there is a view depends on the lengths
    if relaxed_traces and copy is not False:
        return _reshape_relaxed(x, shape, copy)
    if copy or not (x._spec.contiguous or _has_view(x._spec, shape)):
        if copy is False:
            raise ValueError(f"reshape: this layout of {x.shape} needs a copy to become {shape}")
        x = apply(PACK, x)
    return take_view(RESHAPE, x, shape=shape)


def _reshape_relaxed(x: Tensor, shape: Shape, copy: bool | None) -> Tensor:
    """Choose view or copy at the traced sizes. The graph copies at sizes that allow no view."""
    x._current()
    spec, now = x._spec.example or x._spec, tuple(map(present, shape))
    copies = copy or not (spec.contiguous or _has_view(spec, now))
    result = take_view(RESHAPE, apply(PACK, x) if copies else x, shape=shape)
    tracer = current_tracer()
    # Only axes of length 1 can hide that a layout is not C order.
    if not copy and x._spec.example and tracer in relaxed_traces and (copies or 1 in spec.shape):
        for each in (x, result):
            base = each._aliases.base if type(each._aliases) is View else each
            tracer.reshaped.setdefault(id(base), []).append(x._spec.shape)
    return result


def flattened(x: Tensor) -> Tensor:
    """`x` as a vector, for an op to read. It need not be a view, so it never waits."""
    return x if x.ndim == 1 else reshape(x, -1, copy=not x._spec.known or None)


def _surely_has_view(x: Tensor) -> bool:
    """Whether `x`, whose lengths depend on data, is a vector or will come in C order."""
    source = x._source
    op = source.call.op if type(source) is Node and source.call else None
    return x.ndim < 2 or (op is not None and op.kind is Kind.OPAQUE and op.overwrite is None)


@holds_devices
@lru_cache(maxsize=1024)
def _has_view(x: Spec, shape: Shape) -> bool:
    if -1 not in shape and math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape array of size {x.size} into shape {shape}")
    try:
        stand_in(x).reshape(shape, copy=False)
    except ValueError:
        return False
    return True


def permute_dims(x: Operand, /, axes: Sequence[SupportsIndex]) -> Tensor:
    """A view whose axis `i` is axis `axes[i]` of `x`."""
    x = viewable(x)
    return take_view(PERMUTE_DIMS, x, axes=_permutation(int_tuple(axes), x.ndim))


@lru_cache(maxsize=1024)
def _permutation(axes: Shape, ndim: int) -> Shape:
    if len(axes) != ndim:
        raise ValueError(f"permute_dims: {axes} is not a permutation of {ndim} axes")
    return normalize_axis_tuple(axes, ndim, "permute_dims")


def reversed_axes(x: Tensor) -> Tensor:
    x = viewable(x)
    return take_view(PERMUTE_DIMS, x, axes=_REVERSALS[x._spec.ndim])


def matrix_transpose(x: Operand, /) -> Tensor:
    """A view with the last two axes swapped."""
    x = viewable(x)
    ndim = x.ndim
    if ndim < 2:
        raise ValueError(f"matrix_transpose needs at least two axes, not {ndim}")
    return take_view(PERMUTE_DIMS, x, axes=(*range(ndim - 2), ndim - 1, ndim - 2))


def moveaxis(x: Operand, source: Ints, destination: Ints, /) -> Tensor:
    """A view with the axes `source` at `destination`, and the others in their order."""
    x = viewable(x)
    axes = _moved(int_tuple(source), int_tuple(destination), x.ndim)
    return take_view(PERMUTE_DIMS, x, axes=axes)


@lru_cache(maxsize=1024)
def _moved(source: Shape, destination: Shape, ndim: int) -> Shape:
    if len(source) != len(destination):
        raise ValueError(f"moveaxis: {source} and {destination} must name equally many axes")
    source, destination = (normalize_axis_tuple(a, ndim, "moveaxis") for a in (source, destination))
    moved = dict(zip(destination, source, strict=True))
    others = (axis for axis in range(ndim) if axis not in source)
    return tuple(moved[axis] if axis in moved else next(others) for axis in range(ndim))


@lru_cache(maxsize=1024)
def _at_axes(axes: Shape, entry: Entry) -> Key:
    return tuple(entry if axis in axes else WHOLE for axis in range(max(axes, default=-1) + 1))


def expand_dims(x: Operand, /, axis: Ints = 0) -> Tensor:
    """A view with new axes of length 1, at the positions `axis` of the result."""
    x, axes = viewable(x), int_tuple(axis)
    axes = sorted_axes("expand_dims", axes, x.ndim + len(axes))
    return take_view(SLICE, x, key=_at_axes(axes, None))


def squeeze(x: Operand, /, axis: Ints | None = None) -> Tensor:
    """A view without the given axes, which must have length 1; by default, without all such."""
    x = viewable(x)
    shape = x.shape
    if axis is None:
        axis = [index for index, length in enumerate(shape) if length == 1]
    axes = sorted_axes("squeeze", axis, len(shape))
    for index in axes:
        if shape[index] != 1:
            raise ValueError(f"squeeze: axis {index} of shape {shape} does not have length 1")
    return take_view(SLICE, x, key=_at_axes(axes, 0))


def flip(x: Operand, /, *, axis: Ints | None = None) -> Tensor:
    """A view with the elements in reverse order along `axis`; by default, along every axis."""
    x = viewable(x)
    return take_view(SLICE, x, key=_at_axes(sorted_axes("flip", axis, x.ndim), REVERSED))


def unstack(x: Operand, /, *, axis: SupportsIndex = 0) -> tuple[Tensor, ...]:
    """A view for each position along `axis`; of a vector, its elements."""
    x = viewable(x)
    axis = one_axis("unstack", axis, x.ndim)
    if x.ndim == 1:
        return tuple(x)
    return tuple([take_view(SLICE, x, key=along(axis, index)) for index in range(x.shape[axis])])


def broadcast_to(x: Operand, /, shape: Ints) -> Tensor:
    """A read-only view of `x`, repeated to fill `shape`."""
    return take_view(BROADCAST_TO, viewable(x), read_only=True, shape=int_tuple(shape))


def broadcast_shapes(*shapes: Ints) -> Shape:
    """The shape that arrays of `shapes` have when broadcast together."""
    return np.broadcast_shapes(*map(int_tuple, shapes))


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """The arrays with one common shape. Those that had another become read-only views."""
    tensors = [viewable(array) for array in arrays]
    shape = np.broadcast_shapes(*[x.shape for x in tensors])
    return tuple([x if x.shape == shape else broadcast_to(x, shape) for x in tensors])
