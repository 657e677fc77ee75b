"""Index keys as plain data, and the shapes that they select.

A `Key` has one entry for each item between the brackets: an int, None, `(start, stop, step)` for a
slice, `ELLIPSIS`, or `ARRAY`, which stands for the next of the op's index operands.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Final, Literal, TypeAlias

import numpy as np

from ..._ir import UNKNOWN, Array, Shape, Signed, Spec

AnyInt: TypeAlias = Annotated[int, lambda _: True]
_Bound: TypeAlias = AnyInt | None
ViewEntry: TypeAlias = Signed | Literal["..."] | tuple[_Bound, _Bound, _Bound] | None
Entry: TypeAlias = ViewEntry | Literal["array"]
Key: TypeAlias = tuple[Entry, ...]

ARRAY: Final = "array"
ELLIPSIS: Final = "..."
WHOLE = (None, None, None)
REVERSED = (None, None, -1)


def along(axis: int, entry: Entry) -> Key:
    """The key that applies `entry` to one axis."""
    return (WHOLE,) * axis + (entry,)


def _item(entry: Entry) -> Any:
    return slice(*entry) if type(entry) is tuple else ... if entry == ELLIPSIS else entry


def numpy_key(key: Key, indices: Sequence[Array]) -> tuple[Any, ...]:
    """What goes between NumPy's brackets."""
    if len(key) == len(indices):
        return tuple(indices)
    remaining = iter(indices)
    return tuple([next(remaining) if entry == ARRAY else _item(entry) for entry in key])


@lru_cache(maxsize=1024)
def view_key(key: Key) -> tuple[Any, ...]:
    """`numpy_key` without arrays, in the form that gives a view even of a single element."""
    return numpy_key(key if ELLIPSIS in key else (*key, ELLIPSIS), ())


def picked(shape: Shape, *keys: Key) -> list[Any]:
    """The range or index on each axis that `keys` select in turn. They have no arrays or None."""
    picks: list[Any] = list(map(range, shape))
    for key in keys:
        axes = [axis for axis, pick in enumerate(picks) if type(pick) is range]
        items = list(view_key(key))
        at = items.index(...)
        items[at : at + 1] = [slice(None)] * (len(axes) + 1 - len(items))
        for axis, item in zip(axes, items, strict=True):
            picks[axis] = picks[axis][item]
    return picks


def joined(shape: Shape, *keys: Key) -> Key:
    """One key that selects what `keys` do in turn."""
    return tuple([_as_slice(x) if type(x) is range else x for x in picked(shape, *keys)])


def _as_slice(span: range) -> Entry:
    return (span.start, None if span.stop < 0 else span.stop, span.step) if span else (0, 0, None)


def check_bounds(index: int, axis: int, length: int) -> None:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")


def selected_shape(shape: Shape, key: Key, indices: Sequence[Spec]) -> Shape:
    """The shape of `x[key]` by NumPy's rules. A mask selects an `UNKNOWN` number of elements."""
    used = sum(type(entry) in (int, tuple) for entry in key)
    used += sum(index.ndim if index.dtype.kind == "b" else 1 for index in indices)
    if used > len(shape):
        raise IndexError(f"too many indices: shape {shape} has {len(shape)} axes, not {used}")
    kept: list[int] = []
    advanced: list[Shape] = []  # the shapes of the integers, arrays and masks
    positions, insert_at = list[int](), 0
    axis, remaining = 0, iter(indices)
    for position, entry in enumerate(key):
        if entry is None:
            kept.append(1)
        elif entry == ELLIPSIS:
            kept += shape[axis : axis + len(shape) - used]
            axis += len(shape) - used
        elif isinstance(entry, tuple):
            kept.append(len(range(shape[axis])[slice(*entry)]))
            axis += 1
        else:
            index = entry if isinstance(entry, int) else next(remaining)
            lengths, axis = _pick(index, shape, axis)
            advanced.append(lengths)
            positions.append(position)
            insert_at = len(kept)
    if positions and positions[-1] - positions[0] >= len(positions):
        insert_at = 0  # advanced indices that are not adjacent put their axes first
    return (*kept[:insert_at], *_broadcast(advanced), *kept[insert_at:], *shape[axis:])


def _pick(index: int | Spec, shape: Shape, axis: int) -> tuple[Shape, int]:
    """The shape that `index` contributes when applied at `axis`, and the next axis."""
    if isinstance(index, int):
        check_bounds(index, axis, shape[axis])
        return (), axis + 1
    if index.dtype.kind in "iu":
        return index.shape, axis + 1
    if index.dtype.kind != "b":
        raise IndexError(f"an index array must hold integers or booleans, not {index.dtype}")
    end = axis + index.ndim
    if any(n not in (0, length) for n, length in zip(index.shape, shape[axis:end], strict=True)):
        raise IndexError(
            f"a mask of shape {index.shape} does not match shape {shape} from axis {axis} on"
        )
    return (UNKNOWN if index.size else 0,), end


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    known = [shape for shape in shapes if shape != (UNKNOWN,)]
    try:
        shape = np.broadcast_shapes(*known)
    except ValueError:
        listed = " and ".join(map(str, known))
        raise IndexError(f"index arrays of shapes {listed} cannot be broadcast together") from None
    if len(known) < len(shapes) and shape[-1:] in ((), (1,)):
        return (*shape[:-1], UNKNOWN)
    return shape
