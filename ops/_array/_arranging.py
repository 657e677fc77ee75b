"""Ops that copy elements into a new arrangement: joining, repeating, rolling and padding."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, product
from typing import Annotated, Any, Literal, SupportsIndex, TypeAlias, get_args

import numpy as np

from ..._ir import UNKNOWN, Array, Box, Boxes, DType, Op, Shape, Signed, Spec, framed
from .._core import (
    CHEAP,
    GIL_CHUNK,
    PACK,
    Example,
    Ints,
    Operand,
    Sampler,
    Tensor,
    along,
    apply,
    composite,
    int_tuple,
    one_axis,
    one_operand,
    opaque,
    take_view,
    with_length,
)
from ._conversion import asarray
from ._creation import FULL, eye
from ._elementwise import greater_equal, less_equal, not_equal, subtract, where
from ._shapes import SLICE, broadcast_to, expand_dims, flattened, reshape

__all__ = [
    "concat",
    "diag",
    "diff",
    "meshgrid",
    "pad",
    "repeat",
    "roll",
    "stack",
    "tile",
    "tril",
    "triu",
]

Shifts: TypeAlias = tuple[Signed, ...]
_Order: TypeAlias = Annotated[int, lambda n: 0 <= n <= 4096]  # `diff` is traced to as many steps

_MAX_ROTATED = 4  # axes in one pass; each doubles the number of blocks to copy


def _concat_rule(*arrays: Spec, axis: int) -> tuple[Shape, DType]:
    first = arrays[0]
    for x in arrays:
        if x.ndim != first.ndim or with_length(x.shape, axis, first.shape[axis]) != first.shape:
            raise ValueError(
                f"concat: shapes {first.shape} and {x.shape} may differ only along axis {axis}"
            )
    length = sum(x.shape[axis] for x in arrays)
    return with_length(first.shape, axis, length), np.result_type(*{x.dtype for x in arrays})


def _concat_lowering(*arrays: Spec, axis: int) -> Boxes:
    origin, starts = (0,) * arrays[0].ndim, accumulate((x.shape[axis] for x in arrays), initial=0)
    corners = (with_length(origin, axis, start) for start in starts)
    return Boxes([Box(index, next(corners), x.shape) for index, x in enumerate(arrays)])


def _join_example(draw: Sampler) -> Example:
    shape, dtype = draw.shape(min_dims=1), draw.dtype()
    arrays = [draw.array(shape, dtype) for _ in range(draw.choice([1, 2, 3]))]
    return arrays, {"axis": draw.axis(shape)}


CONCAT = opaque(
    "concat",
    lambda *arrays, axis: np.concatenate(arrays, axis),
    _concat_rule,
    lowering=_concat_lowering,
    cost=CHEAP,
    example=_join_example,
)


def _tensors(name: str, arrays: Iterable[Operand]) -> list[Tensor]:
    tensors = list(map(asarray, arrays))
    if not tensors:
        raise ValueError(f"{name} needs at least one array")
    return tensors


def concat(arrays: Sequence[Operand], /, *, axis: SupportsIndex | None = 0) -> Tensor:
    """Join arrays along an axis that they have; with `axis=None`, flatten them first."""
    tensors = _tensors("concat", arrays)
    if axis is None:
        tensors, axis = list(map(flattened, tensors)), 0
    return apply(CONCAT, *tensors, axis=one_axis("concat", axis, tensors[0]._spec.ndim))


def _stack_shortcut(first: Spec, *others: Spec, axis: int) -> Any:
    if axis == first.ndim:
        return None
    shape = (*first.shape[:axis], 1 + len(others), *first.shape[axis:])
    return lambda *arrays: np.concatenate(arrays, axis).reshape(shape)


@composite(
    "stack",
    reference=lambda *arrays, axis: np.stack(arrays, axis),
    shortcut=_stack_shortcut,
    example=_join_example,
)
def STACK(*arrays: Tensor, axis: int) -> Tensor:
    for x in arrays:
        if x.shape != arrays[0].shape:
            raise ValueError(f"stack: shapes {arrays[0].shape} and {x.shape} must be the same")
    shape = arrays[0].shape
    if axis < len(shape):  # one view of the result, instead of one of each operand
        joined = apply(CONCAT, *arrays, axis=axis)
        return reshape(joined, (*shape[:axis], len(arrays), *shape[axis:]))
    return apply(CONCAT, *[expand_dims(x, axis) for x in arrays], axis=axis)


def stack(arrays: Sequence[Operand], /, *, axis: SupportsIndex = 0) -> Tensor:
    """Join arrays of one shape along a new axis."""
    tensors = _tensors("stack", arrays)
    return apply(STACK, *tensors, axis=one_axis("stack", axis, tensors[0].ndim + 1))


def _span(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return take_view(SLICE, x, key=along(axis, (start, stop, None)))


def _roll_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1), draw.dtype())
    axis = draw.choice([None, draw.axes(x.shape) or (0,)])
    return [x], {"shift": tuple(draw.choice(range(-6, 7)) for _ in axis or (0,)), "axis": axis}


def _rotated_boxes(x: Spec | Array, *, shift: Shifts) -> Boxes:
    if sum(map(bool, shift)) > _MAX_ROTATED:
        raise ValueError(f"rotate moves along at most {_MAX_ROTATED} axes, not by {shift}")
    steps = [(step % max(n, 1), n) for step, n in zip(shift, x.shape, strict=True)]
    halves = [[(0, step, n - step)] * bool(step) + [(step, n - step, 0)] for step, n in steps]
    return Boxes([Box(0, *zip(*spans, strict=True)) for spans in product(*halves)])


def _rotation(x: Spec | Array, *, shift: Shifts) -> Callable[[Array], Array]:
    def key(start: Shape, shape: Shape) -> tuple[slice, ...]:
        return tuple([slice(at, at + n) for at, n in zip(start, shape, strict=True)])

    boxes = _rotated_boxes(x, shift=shift).boxes
    moves = [(key(box.start, box.shape), key(box.source, box.shape)) for box in boxes]

    def rotate(array: Array) -> Array:
        result = np.empty_like(array, order="C")
        for target, source in moves:
            result[target] = array[source]
        return result

    return rotate


def _rotate_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1), draw.dtype())
    return [x], {"shift": tuple(draw.choice(range(-6, 7)) for _ in x.shape)}


ROTATE = opaque(
    "rotate",
    lambda x, *, shift: _rotation(x, shift=shift)(x),
    lambda x, *, shift: (x.shape, x.dtype),
    lowering=_rotated_boxes,
    shortcut=_rotation,
    forms={"shift": Shifts},
    cost=CHEAP,
    example=_rotate_example,
)
"""`roll` in one pass, with a shift for every axis."""


@composite("roll", reference=np.roll, example=_roll_example)
def ROLL(x: Tensor, *, shift: Shifts, axis: Shape | None) -> Tensor:
    if axis is None:
        steps = [sum(shift) % max(x.size, 1)]
        return reshape(apply(ROTATE, reshape(x, -1), shift=tuple(steps)), x.shape)
    moves = list(zip(shift, axis, strict=True))
    for first in range(0, len(moves), _MAX_ROTATED):
        steps = [0] * x.ndim
        for step, index in moves[first : first + _MAX_ROTATED]:
            steps[index] += step % max(x.shape[index], 1)
        x = apply(ROTATE, x, shift=tuple(steps))
    return x if moves else apply(PACK, x)


def roll(x: Operand, /, shift: Ints, *, axis: Ints | None = None) -> Tensor:
    """Move elements `shift` places along `axis`, wrapping round; with no axis, as if flattened."""
    x, shifts = asarray(x), int_tuple(shift)
    if axis is None:
        return apply(ROLL, x, shift=(sum(shifts),), axis=None)
    axes = tuple([one_axis("roll", index, x.ndim) for index in int_tuple(axis)])
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        shifts = (sum(shifts),)
    elif len(shifts) != len(axes):
        raise ValueError(f"roll: shifts {shifts} do not pair up with axes {axes}")
    return apply(ROLL, x, shift=shifts, axis=axes)


def _tile_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(), draw.dtype())
    return [x], {"reps": tuple(draw.choice([1, 2, 3]) for _ in range(draw.choice([1, 2, 3])))}


@composite(
    "tile",
    reference=np.tile,
    shortcut=lambda _, *, reps: lambda x: np.tile(x, reps),
    example=_tile_example,
)
def TILE(x: Tensor, *, reps: Shape) -> Tensor:
    if min(reps, default=0) < 0:
        raise ValueError(f"tile: repetitions {reps} must not be negative")
    ndim = max(x.ndim, len(reps))
    counts, lengths = ((1,) * (ndim - len(each)) + each for each in (reps, x.shape))
    pairs = list(zip(counts, lengths, strict=True))
    spaced = reshape(x, [n for length in lengths for n in (1, length)])
    copies = apply(PACK, broadcast_to(spaced, [n for pair in pairs for n in pair]))
    return reshape(copies, [count * length for count, length in pairs])


def tile(x: Operand, repetitions: Ints, /) -> Tensor:
    """Copies of `x` side by side, `repetitions[i]` of them along axis `i`, aligned at the end."""
    return apply(TILE, asarray(x), reps=int_tuple(repetitions))


def _repeat(x: Array, *counts: Array, count: int | None, axis: int) -> Array:
    return x.repeat(counts[0].astype(np.intp, copy=False) if count is None else count, axis)


def _repeat_rule(x: Spec, *counts: Spec, count: int | None, axis: int) -> tuple[Shape, DType]:
    if count is not None:
        if count < 0:
            raise ValueError(f"repeat: the count {count} must not be negative")
        return with_length(x.shape, axis, x.shape[axis] * count), x.dtype
    if counts[0].dtype.kind not in "biu":
        raise TypeError(f"repeat: counts must be integers, not {counts[0].dtype}")
    if counts[0].shape not in ((), (1,), (x.shape[axis],)):
        raise ValueError(
            f"repeat: counts of shape {counts[0].shape} do not fit axis {axis} of shape {x.shape}"
        )
    return with_length(x.shape, axis, UNKNOWN), x.dtype


def _repeat_cost(x: Spec, *counts: Spec, count: int | None, axis: int) -> float:
    if count is None:
        return np.inf  # the result's size depends on the counts
    return count * (2.0 * math.prod(x.shape[: axis + 1]) + CHEAP * x.nbytes / 4)


def _repeat_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1), draw.dtype())
    axis, count = draw.axis(x.shape), draw.choice([None, 1, 2, 3])
    counts = [draw.rng.integers(0, 4, x.shape[axis])] if count is None else []
    return [x, *counts], {"count": count, "axis": axis}


def _repeat_shortcut(x: Spec, *counts: Spec, count: int | None, axis: int) -> Any:
    """NumPy's `repeat` keeps the GIL, so a large one goes in pieces."""
    pieces = min(x.size * (count or 1) // (4 * GIL_CHUNK), x.shape[axis])

    def in_pieces(x: Array, *counts: Array) -> Array:
        each = np.broadcast_to(counts[0] if counts else count, x.shape[axis])  # type: ignore[arg-type]
        pairs = zip(np.array_split(x, pieces, axis), np.array_split(each, pieces), strict=True)
        return np.concatenate([_repeat(*pair, count=count, axis=axis) for pair in pairs], axis)

    return in_pieces if pieces > (1 if counts else 4) else None


REPEAT = opaque(
    "repeat",
    _repeat,
    _repeat_rule,
    shortcut=_repeat_shortcut,
    cost=_repeat_cost,
    example=_repeat_example,
)
"""Takes either the param `count` or, if that is None, an operand of counts."""


def repeat(x: Operand, repeats: Operand, /, *, axis: SupportsIndex | None = None) -> Tensor:
    """Each element `repeats` times along `axis`; with no axis, of the flattened `x`.

    `repeats` is an integer, or an array with one for each element, and then the length of the
    result depends on data.
    """
    x = asarray(x)
    if axis is None:
        x, axis = flattened(x), 0
    axis = one_axis("repeat", axis, x.ndim)
    if isinstance(repeats, (int, np.integer)):
        return apply(REPEAT, x, count=int(repeats), axis=axis)
    return apply(REPEAT, x, repeats, count=None, axis=axis)


PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
Widths = tuple[tuple[int, int], ...]


def _pad(x: Array, fill: Array, *, widths: Widths, mode: PadMode) -> Array:
    if mode != "constant" and x.ndim:
        return np.pad(x, widths, mode)
    result = np.empty_like(x, order="C", shape=_padded(x.shape, widths))  # `np.pad` adds 20 us
    inside = result
    for axis, (before, _) in enumerate(widths):
        lead, end = (slice(None),) * axis, before + x.shape[axis]
        inside[*lead, :before] = inside[*lead, end:] = fill
        inside = inside[*lead, before:end]
    inside[...] = x
    return result


def _padded(shape: Shape, widths: Widths) -> Shape:
    return tuple([n + before + after for n, (before, after) in zip(shape, widths, strict=True)])


def _pad_rule(x: Spec, fill: Spec, *, widths: Widths, mode: PadMode) -> tuple[Shape, DType]:
    if mode not in get_args(PadMode):
        raise ValueError(f"pad: mode must be one of {', '.join(get_args(PadMode))}, not {mode!r}")
    if fill.ndim or (fill.dtype.kind == "c" and x.dtype.kind != "c"):
        raise ValueError(f"pad: constant_values must be a scalar that fits {x.dtype}, not {fill}")
    for length, pair in zip(x.shape, widths, strict=True):
        if min(pair) < 0:
            raise ValueError(f"pad: widths {widths} must not be negative")
        if mode != "constant" and not length and any(pair):
            raise ValueError(f"pad: mode {mode!r} cannot extend an empty axis of shape {x.shape}")
    return _padded(x.shape, widths), x.dtype


def _pad_lowering(x: Spec, fill: Spec, *, widths: Widths, mode: PadMode) -> Boxes | None:
    if mode != "constant" or fill.dtype != x.dtype:
        return None
    middle = Box(0, tuple([before for before, _ in widths]), x.shape)
    return framed(_padded(x.shape, widths), middle, 1, in_place=False)


def _pad_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_side=1), draw.dtype())
    widths = tuple((draw.choice(range(4)), draw.choice(range(4))) for _ in x.shape)
    return [x, draw.array((), x.dtype)], {"widths": widths, "mode": draw.choice(get_args(PadMode))}


PAD = opaque(
    "pad",
    _pad,
    _pad_rule,
    lowering=_pad_lowering,
    cost=0.5,
    promote=lambda x, _: (x, x),
    example=_pad_example,
)


def pad(
    x: Operand,
    /,
    pad_width: Ints | Sequence[Ints],
    mode: PadMode = "constant",
    *,
    constant_values: Operand = 0,
) -> Tensor:
    """Extend each axis, as `numpy.pad` does.

    `pad_width` is one width, one `(before, after)` pair, or a pair for each axis. The mode
    `"constant"` fills with the scalar `constant_values`; the others continue the elements.
    """
    x, given = asarray(x), np.asarray(pad_width)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"pad: widths must be integers, not {pad_width}")
    try:
        pairs = np.full((x.ndim, 2), given).tolist()
    except ValueError:
        raise ValueError(f"pad: widths {pad_width} do not fit {x.ndim} axes") from None
    return apply(PAD, x, constant_values, widths=tuple(map(tuple, pairs)), mode=mode)


def _triangle(name: str, reference: Any, lower: bool) -> Op:
    @composite(name, reference=reference, example=one_operand(min_dims=2, k=range(-2, 3)))
    def op(x: Tensor, *, k: int) -> Tensor:
        if x.ndim < 2:
            raise ValueError(f"{name} needs at least two axes, not shape {x.shape}")
        height, width = x.shape[-2:]
        k = min(max(k, -height), width)
        small = np.min_scalar_type(-height - width - 1)  # narrow integers compare faster
        diagonal = np.arange(k, height + k, dtype=small)[:, None]
        compare = less_equal if lower else greater_equal
        return where(compare(np.arange(width, dtype=small), diagonal), x, np.zeros((), x.dtype))

    return op


TRIL = _triangle("tril", np.tril, lower=True)
TRIU = _triangle("triu", np.triu, lower=False)


def tril(x: Operand, /, *, k: SupportsIndex = 0) -> Tensor:
    """Each matrix with zeros above its `k`-th diagonal; positive `k` is above the main one."""
    return apply(TRIL, asarray(x), k=operator.index(k))


def triu(x: Operand, /, *, k: SupportsIndex = 0) -> Tensor:
    """Each matrix with zeros below its `k`-th diagonal; positive `k` is above the main one."""
    return apply(TRIU, asarray(x), k=operator.index(k))


def diag(x: Operand, /, k: SupportsIndex = 0) -> Tensor:
    """The matrix with the vector `x` on its `k`th diagonal; or of a matrix, that diagonal."""
    x, k = asarray(x), operator.index(k)
    if x.ndim == 2:
        return x.diagonal(k)
    if x.ndim != 1:
        raise ValueError(f"diag takes a vector or a matrix, not {x.ndim} axes")
    columns = pad(x, (max(k, 0), max(-k, 0))) if k else x
    return where(eye(columns.size, k=k, dtype=bool, device=x.device), columns, False)


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """For each vector, its coordinate at every point of their grid.

    With `"ij"` vector `i` runs along axis `i`; `"xy"` swaps the first two axes.
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    vectors, axes = list(map(asarray, arrays)), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple([vectors[axis].size for axis in axes])
    ones = (1,) * len(axes)
    return tuple(
        apply(FULL, reshape(vector, with_length(ones, axis, vector.size)), shape=shape)
        for vector, axis in zip(vectors, axes, strict=True)
    )


@composite("diff", reference=np.diff, example=one_operand(min_dims=1, n=[1, 2], axis=Sampler.axis))
def DIFF(x: Tensor, *, n: _Order, axis: int) -> Tensor:
    if n < 0:
        raise ValueError(f"diff: the order {n} must not be negative")
    difference = not_equal if x.dtype.kind == "b" else subtract
    for _ in range(min(n, x.shape[axis])):
        x = difference(_span(x, axis, 1, None), _span(x, axis, None, -1))
    return x if n and x.size else apply(PACK, x)


def diff(
    x: Operand,
    /,
    n: SupportsIndex = 1,
    *,
    axis: SupportsIndex = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tensor:
    """The `n`-th forward difference along `axis`, after joining `prepend` and `append` to `x`."""
    x = asarray(x)
    axis = one_axis("diff", axis, x.ndim)
    parts = [asarray(part) for part in (prepend, x, append) if part is not None]
    if len(parts) > 1:
        parts = [p if p.ndim else broadcast_to(p, with_length(x.shape, axis, 1)) for p in parts]
        x = apply(CONCAT, *parts, axis=axis)
    return apply(DIFF, x, n=operator.index(n), axis=axis)
