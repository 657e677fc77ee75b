"""Rules for the ops that move elements: views, indexing, assignment, joining and sorting."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ..._ir import DType, Shape, Spec, registry
from ...ops._array import (
    ASSIGN,
    BROADCAST_TO,
    CONCAT,
    DIAGONAL,
    LINSPACE,
    PAD,
    PERMUTE_DIMS,
    REPEAT,
    RESHAPE,
    ROTATE,
    SCATTER_ADD,
    SLICE,
    SORT,
    TAKE,
    UNIQUE,
    VIEW,
    VIEW_COPY,
    PadMode,
    Widths,
)
from ...ops._core import (
    ARRAY,
    ELLIPSIS,
    PACK,
    REVERSED,
    WHOLE,
    Key,
    Tensor,
    ViewPath,
    along,
    apply,
    with_length,
)
from .._core import Like, differentiable, is_small_part, laid_out_as, like, table, zeros_as


def span(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    """`x[start:stop]` along `axis`."""
    return apply(SLICE, x, key=along(axis, (start, stop, None)))


def _inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _slice_rule(g: Tensor, x_like: Like, key: Key) -> Tensor:
    if {WHOLE, REVERSED}.issuperset(key):
        return apply(SLICE, g, key=key)
    forwards = all((entry[2] or 1) > 0 for entry in key if isinstance(entry, tuple))
    if forwards and type(x_like) is Spec and g._spec.known and g.size == x_like.size:
        return ops.reshape(g, x_like.shape)  # only axes of length 1 came or went
    return apply(ASSIGN, zeros_as(x_like), g, path=(), key=key)


def _diagonal_rule(g: Tensor, x_like: Like, offset: int, axes: Shape) -> Tensor:
    zeros, steps = ops.moveaxis(zeros_as(x_like), axes, (-2, -1)), np.arange(g.shape[-1])
    rows, columns = steps + max(-offset, 0), steps + max(offset, 0)
    placed = apply(SCATTER_ADD, zeros, g, rows, columns, key=(ELLIPSIS, ARRAY, ARRAY))
    return ops.moveaxis(placed, (-2, -1), axes)


differentiable(SLICE, "x", x=_slice_rule, linear="jointly")
differentiable(DIAGONAL, "x", x=_diagonal_rule, linear="jointly")
differentiable(BROADCAST_TO, "x", x=lambda g: g, linear="jointly")
differentiable(
    PERMUTE_DIMS,
    "x",
    x=lambda g, axes: apply(PERMUTE_DIMS, g, axes=_inverse(axes)),
    linear="jointly",
)
# This is linear too, but a tangent may come in a layout that has no such view.
differentiable(RESHAPE, "x", x=lambda g, x_like: ops.reshape(g, x_like.shape))


def _same_numbers(first: DType, second: DType) -> bool:
    """Whether a view from one to the other only joins or splits the parts of complex numbers."""
    inexact = first.kind in "fc" and second.kind in "fc"
    return inexact and np.finfo(first).dtype == np.finfo(second).dtype


def _view_rule(g: Tensor, x_like: Like, dtype: DType) -> Tensor | None:
    if not _same_numbers(x_like.dtype, dtype):
        return None
    return apply(VIEW if dtype.kind == "c" else VIEW_COPY, apply(PACK, g), dtype=x_like.dtype)


differentiable(VIEW, "x", x=_view_rule)
differentiable(VIEW_COPY, "x", x=_view_rule)


def _select(x: Tensor, indices: Sequence[Any], key: Key) -> Tensor:
    return apply(TAKE, x, *indices, key=key) if indices else apply(SLICE, x, key=key)


differentiable(
    TAKE,
    "x, *indices",
    x=lambda g, x_like, indices, key: apply(SCATTER_ADD, zeros_as(x_like), g, *indices, key=key),
    linear="jointly",
)
differentiable(
    SCATTER_ADD,
    "x, values, *indices",
    x=lambda g: g,
    values=lambda g, indices, key: _select(g, indices, key),
    linear="jointly",
)


def _add_in_place(total: Tensor, g: Tensor, *indices: Any, key: Key) -> Tensor | None:
    """`total`, with `g` added to a small part of it, at the cost of that part."""
    names_once = not any(isinstance(i, Tensor) and (i.ndim or i.dtype == bool) for i in indices)
    if not (names_once and is_small_part(g._spec, total._spec) and g.device is total.device):
        return None
    return apply(ASSIGN, total, _select(total, indices, key) + g, *indices, path=(), key=key)


table[SLICE].add_into = table[TAKE].add_into = _add_in_place


def _refuse_mixed_bits(base: DType, path: ViewPath) -> None:
    for _, params in path:
        if not _same_numbers(base, dtype := dict(params).get("dtype", base)):
            raise NotImplementedError(
                f"a write to {base} through a view as {dtype} has no gradient"
            )


def _overwritten_rule(
    g: Tensor, x_like: Like, indices: Sequence[Any], path: ViewPath, key: Key
) -> Tensor:
    _refuse_mixed_bits(g.dtype, path)
    if any(name in (RESHAPE.name, VIEW.name, VIEW_COPY.name) for name, _ in path):
        g = laid_out_as(g, x_like)
    zero = np.zeros((), np.finfo(g.dtype).dtype)  # real, since the path may lead to a real part
    return apply(ASSIGN, g, zero, *indices, path=path, key=key)


def _assigned_rule(g: Tensor, indices: Sequence[Any], path: ViewPath, key: Key) -> Tensor:
    _refuse_mixed_bits(g.dtype, path)
    whole = g._spec
    for name, params in path:
        if name == RESHAPE.name:
            g = ops.reshape(g, **dict(params))
        else:
            g = apply(PACK, g) if name == VIEW.name else g
            g = apply(registry[name], g, **dict(params))
    picked = _select(g, indices, key)
    if not indices and is_small_part(picked._spec, whole):
        return apply(PACK, picked)  # a view would keep the other rule from writing to `g` in place
    if not any(isinstance(i, Tensor) and i.ndim and i.dtype.kind != "b" for i in indices):
        return picked
    # Of the values written to one element only the last remains. Write their numbers to see which.
    numbers = ops.reshape(ops.arange(picked.size), picked.shape)
    written = apply(
        ASSIGN, ops.zeros_like(g, dtype=numbers.dtype), numbers, *indices, path=(), key=key
    )
    return ops.where(_select(written, indices, key) == numbers, picked, 0)


def _assigned_tangent(
    tangents: Sequence[Any], x: Tensor, value: Any, *indices: Any, path: ViewPath, key: Key
) -> Tensor | None:
    """The same write, to the tangent; unless a view on the way depends on the layout or dtype."""
    if any(name not in (SLICE.name, PERMUTE_DIMS.name) for name, _ in path):
        return None
    before, new = tangents[:2]
    before = zeros_as(like(x)) if before is None else before
    return apply(ASSIGN, before, 0 if new is None else new, *indices, path=path, key=key)


differentiable(ASSIGN, "x, value, *indices", x=_overwritten_rule, value=_assigned_rule)
table[ASSIGN].tangent = _assigned_tangent


def _concat_rule(g: Tensor, arrays_like: Sequence[Like], needed: list[bool], axis: int) -> Any:
    ends = itertools.accumulate((like.shape[axis] for like in arrays_like), initial=0)
    parts = zip(itertools.pairwise(ends), needed, strict=True)
    return [span(g, axis, *bounds) if is_needed else None for bounds, is_needed in parts]


def _repeat_rule(
    g: Tensor, x_like: Like, counts: Sequence[Any], count: int | None, axis: int
) -> Tensor:
    shape = x_like.shape
    if count is None:
        sources = ops.repeat(ops.arange(shape[axis]), counts[0])
        return ops.scatter_add(zeros_as(x_like), sources, g, axis=axis)
    copies = ops.reshape(g, (*shape[: axis + 1], count, *shape[axis + 1 :]))
    return ops.moveaxis(copies, axis + 1, 0)  # which is summed like a broadcast


def inside(widths: Sequence[tuple[int, int]]) -> Key:
    """The key that takes padding off."""
    return tuple([(before, -after or None, None) for before, after in widths])


def _pad_rule(g: Tensor, widths: Widths, mode: PadMode) -> Tensor:
    if mode == "constant":
        return apply(SLICE, g, key=inside(widths))
    for axis, pair in enumerate(widths):
        if any(pair):
            length = g.shape[axis] - sum(pair)
            zeros = ops.zeros(with_length(g.shape, axis, length), dtype=g.dtype)
            g = ops.scatter_add(zeros, np.pad(np.arange(length), pair, mode), g, axis=axis)
    return g


def _fill_rule(g: Tensor, widths: Widths, mode: PadMode) -> Tensor | None:
    return apply(ASSIGN, g, 0, path=(), key=inside(widths)) if mode == "constant" else None


differentiable(CONCAT, "*arrays", together=_concat_rule, linear="jointly")
differentiable(
    ROTATE,
    "x",
    x=lambda g, shift: apply(ROTATE, g, shift=tuple([-step for step in shift])),
    linear="jointly",
)
differentiable(REPEAT, "x, *counts", x=_repeat_rule, linear="jointly")
differentiable(PAD, "x, fill", x=_pad_rule, fill=_fill_rule, linear="jointly")


def _linspace_rule(g: Tensor, num: int, endpoint: bool) -> list[Tensor]:
    fractions = ops.linspace(0, 1, num, endpoint=endpoint, dtype=g.dtype)
    fractions = ops.reshape(fractions, (num,) + (1,) * (g.ndim - 1))
    return [g * (1 - fractions), g * fractions]


def _sort_rule(g: Tensor, x: Tensor, axis: int, descending: bool) -> Tensor:
    order = ops.argsort(x, axis=axis, descending=descending)
    return ops.take_along_axis(g, ops.argsort(order, axis=axis, stable=False), axis=axis)


def _unique_rule(g: tuple[Tensor, ...], x: Tensor) -> Tensor:
    found = ops.unique_all(x)
    return ops.take(g[0] / ops.astype(found.counts, x.dtype), found.inverse_indices, axis=0)


differentiable(LINSPACE, "start, stop", together=_linspace_rule, linear="jointly")
differentiable(SORT, "x", x=_sort_rule)
differentiable(UNIQUE, "x", x=_unique_rule)
