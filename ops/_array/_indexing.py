"""Reading and writing with keys: `x[key]`, `x[key] = value`, `take` and `scatter_add`."""

import math
import opcode
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, SupportsIndex, cast

import numpy as np

from ..._base import user_frame
from ..._devices import is_view_path
from ..._ir import (
    CPU,
    UNKNOWN,
    Array,
    Box,
    Boxes,
    Call,
    DType,
    Shape,
    Spec,
    framed,
    spec_following,
    spec_of,
)
from ..._queues import _probes
from .._core import (
    ARRAY,
    CHEAP,
    ELLIPSIS,
    GIL_CHUNK,
    PYTHON_SCALARS,
    WHOLE,
    Entry,
    Example,
    Key,
    Operand,
    Role,
    Sampler,
    Tensor,
    View,
    ViewPath,
    along,
    apply,
    as_index,
    check_bounds,
    composite,
    copied_if_view,
    detach_latest,
    follow,
    free_queue,
    locate,
    numpy_key,
    one_axis,
    opaque,
    overwrite_now,
    picked,
    prepare,
    promoted,
    relaxed_traces,
    selected_shape,
    spec_at,
    take_again,
    take_pick,
    take_view,
    update,
    with_length,
)
from ._conversion import asarray
from ._shapes import SLICE, flattened

__all__ = ["scatter_add", "take", "take_along_axis"]

_CALLS = {code for name, code in opcode.opmap.items() if "CALL" in name}
_ELEMENT = Role.ELEMENT
_LONG_SUM = 4096
_PICK_NS = 3.0  # for each element of an index array


def _parse(items: tuple[Any, ...]) -> tuple[Key, list[Any]]:
    """What stood between the brackets, as a `Key` and its index operands."""
    entries: list[Entry] = []
    indices = []
    for item in items:
        if type(item) is int or item is None:
            entries.append(item)
        elif type(item) is slice:
            start, stop, step = item.start, item.stop, item.step
            index = as_index if relaxed_traces else operator.index
            entries.append(
                (
                    start if start is None else index(start),
                    stop if stop is None else index(stop),
                    step if step is None else index(step),
                )
            )
        elif isinstance(item, Tensor):
            entries.append(ARRAY)
            indices.append(asarray(item))
        elif item is ...:
            if ELLIPSIS in entries:
                raise IndexError("an index can only have a single ellipsis ('...')")
            entries.append(ELLIPSIS)
        elif hasattr(item, "__index__") and not isinstance(item, (np.ndarray, bool)):
            entries.append(as_index(item))
        elif isinstance(item, (str, bytes, float, complex)):
            raise IndexError(f"{item!r} is no index: use integers, slices, None, ... or arrays")
        else:
            entries.append(ARRAY)
            indices.append(index_tensor(item))
    return tuple(entries), indices


def index_tensor(index: Any) -> Tensor:
    tensor = asarray(index)
    if isinstance(index, (list, tuple, range)) and not tensor.size:
        return asarray(np.empty(tensor.shape, np.intp))  # an empty list has no dtype of its own
    return tensor


def _names_element(x: Tensor, items: tuple[Any, ...]) -> bool:
    """Whether there is an integer for each axis. Raises if one is out of bounds.

    Such integers are passed as operands and not as params, so that a loop reuses one `Call`.
    """
    shape = x._spec.shape
    if len(items) != len(shape):
        return False
    for item in items:
        if type(item) is not int:
            return False
    for axis, length in enumerate(shape):
        if not -length <= items[axis] < length and x._spec.known:
            check_bounds(items[axis], axis, length)
    return True


def _is_host_array(x: Tensor, source: Any) -> bool:
    return type(source) is np.ndarray and x._spec.known and x._spec.device is CPU


def getitem(x: Tensor, key: Any) -> Tensor:
    """`x[key]`. As in NumPy it is a view, unless the key has arrays or names a single element."""
    items = key if isinstance(key, tuple) else (key,)
    if (not items or type(items[-1]) is int) and _names_element(x, items):
        source = x._source
        if _is_host_array(x, source) and (queue := free_queue()) and not _probes.logs:
            queue.inline += 1  # skipping dispatch makes this three times as fast
            element = Tensor(np.array(source[items]), spec_of((), x._spec.dtype))
        else:
            element = apply(TAKE, x, *items, key=(ARRAY,) * len(items))
        element._role = _ELEMENT
        return element
    key, indices = _parse(items)
    if not indices:
        if key and type(key[-1]) is int and _names_element(x, key):  # they were NumPy integers
            return getitem(x, key)
        return take_view(SLICE, x, key=key)
    if not indices[0].ndim and _picks_view(x, items, key):
        return take_pick(TAKE, x, indices, key=key)
    taken = apply(TAKE, x, *indices, key=key)
    taken._role = _ELEMENT  # the role only matters if it is 0-d
    return taken


def _picks_view(x: Tensor, items: tuple[Any, ...], key: Key) -> bool:
    """Whether the arrays in a key are 0-d integer tensors, which stand for NumPy's scalars."""
    arrays = [item for item, entry in zip(items, key, strict=True) if entry == ARRAY]
    if not all(isinstance(i, Tensor) and not i.ndim and i.dtype.kind in "iu" for i in arrays):
        return False
    return len(key) != x.ndim or any(type(entry) is not int and entry != ARRAY for entry in key)


def setitem(x: Tensor, key: Any, value: Operand) -> None:
    """`x[key] = value`."""
    items = key if isinstance(key, tuple) else (key,)
    if not _write_element_now(x, items, value):
        if type(key) is int and type(value) is Tensor and type(value._aliases) is View:
            _prepare_for_shuffle(x, key, value._aliases)
        _write(x, *_parse(items), value)


def _prepare_for_shuffle(x: Tensor, row: int, source: View) -> None:
    """NumPy's and Python's `shuffle` do `x[i], x[j] = x[j], x[i]`, and expect copies."""
    base, parent = (x._aliases.base, x._aliases) if type(x._aliases) is View else (x, None)
    if source.base is not base or source.parent is not parent:
        return
    frame = user_frame()
    is_compiled = frame.f_code.co_code[frame.f_lasti] in _CALLS
    if is_compiled or frame.f_globals.get("__name__") == "random":
        detach_latest(base, parent, key=(row,))


def _write_element_now(x: Tensor, items: tuple[Any, ...], value: Any) -> bool:
    """The commonest write in loops, in a third of the time that `_write` takes."""
    if type(x) is not Tensor or x._aliases is not None or not _is_host_array(x, x._source):
        return False
    if type(value) is Tensor and value._spec is spec_of((), x._spec.dtype):
        value = value._source
        if type(value) is not np.ndarray:
            return False
    elif type(value) not in PYTHON_SCALARS:
        return False
    if not _names_element(x, items) or (queue := free_queue()) is None:
        return False
    return overwrite_now(queue, _element_write(x._spec), x, _set_element, items, value)


def _set_element(x: Array, items: tuple[int, ...], value: Any) -> Array:
    x[items] = value
    return x


@lru_cache(maxsize=1024)
def _element_write(x: Spec) -> Call:
    operands = Tensor(None, x), False, *[0] * x.ndim
    return prepare(ASSIGN, operands, {"path": (), "key": (ARRAY,) * x.ndim})[0]


def _write(x: Tensor, key: Key, indices: Sequence[Any], value: Operand) -> None:
    if type(value) is Tensor and _is_slice(value, x, key, indices):
        return  # the end of `x[key] += y`, which has already written through the view
    base, path = locate(x)
    if type(view := x._aliases) is View and view.picked:
        links = view.chain()
        for at, link in enumerate(links):
            if link.indices:
                whole = take_again(base, links[:at])
                part = apply(TAKE, whole, *link.indices, **link.params)
                _write(take_again(part, links[at + 1 :]), key, indices, value)
                return _write(whole, link.params["key"], link.indices, part)
    if type(value) is Tensor:
        value = copied_if_view(value, base)
    elif type(value) not in PYTHON_SCALARS or x._spec.dtype != base._spec.dtype:
        # A scalar would take the base's dtype, which a view such as `real` does not have.
        value = asarray(
            value, dtype=x.dtype if type(value) in (*PYTHON_SCALARS, list, tuple) else None
        )
    if type(value) is Tensor and value.dtype.kind == "c" and x.dtype.kind not in "cb":
        raise TypeError(f"assign: {value.dtype} values do not fit {x.dtype}; take `real` first")
    if indices:
        indices = [copied_if_view(index, base) for index in indices]
    elif _names_element(x, key):
        key, indices = cast(Key, (ARRAY,) * len(key)), key
    update(base, ASSIGN, value, *indices, path=path, key=key)


def _is_slice(value: Tensor, x: Tensor, key: Key, indices: Sequence[Tensor]) -> bool:
    view = value._aliases
    if type(view) is not View or view.read_only or view.params.get("key") != key:
        return False
    for at, index in enumerate(indices):
        if index._current() is not view.indices[at]._current():
            return False
    return view.base is x if view.parent is None else view.parent is x._aliases


def _selection_cost(x: Spec, shape: Shape, indices: Sequence[Spec]) -> float:
    size = x.size if UNKNOWN in shape else math.prod(shape)
    picks = math.prod(index.size for index in indices)
    return CHEAP * size * x.dtype.itemsize / 2 + _PICK_NS * min(picks, size) * len(indices)


def _take(x: Array, *indices: Array, key: Key) -> Any:
    # `np.take` is faster than brackets and gives C order, but copies all of a strided operand.
    if len(indices) == 1 and (index := indices[0]).ndim:
        axis, kind = len(key) - 1, index.dtype.kind
        if key[axis] == ARRAY and key.count(WHOLE) == axis and x.flags.c_contiguous and x.size:
            if kind == "i":
                return x.take(index, axis)
            if kind == "b" and index.ndim == 1 < x.ndim:
                return x.take(index.nonzero()[0], axis)
    return x[indices if len(key) == len(indices) else numpy_key(key, indices)]


def _draw_selection(draw: Sampler, kinds: str = "biufc") -> tuple[Array, Array, int]:
    x = draw.array(draw.shape(min_dims=1, min_side=1), draw.dtype(kinds))
    axis = draw.axis(x.shape)
    length = x.shape[axis]
    return x, draw.rng.integers(-length, length, length + 1), axis


def _take_example(draw: Sampler) -> Example:
    x, indices, axis = _draw_selection(draw)
    if draw.rng.random() < 0.25:
        indices = draw.array((x.shape[axis],), np.dtype(bool))
    return [x, indices], {"key": along(axis, ARRAY)}


TAKE = opaque(
    "take",
    _take,
    lambda x, *indices, key: (selected_shape(x.shape, key, indices), x.dtype),
    cost=lambda x, *indices, key: _selection_cost(
        x, selected_shape(x.shape, key, indices), indices
    ),
    example=_take_example,
)
"""A copy of `x[key]`."""


def _overwrite(x: Array, value: Array, *indices: Array, path: ViewPath, key: Key) -> Array:
    follow(x, path)[numpy_key(key, indices)] = value
    return x


def _assign(x: Array, value: Array, *indices: Array, path: ViewPath, key: Key) -> Array:
    replaces_all = not path and key in ((ELLIPSIS,), (WHOLE,))
    result = np.empty_like(x) if replaces_all else x.copy("K")
    return _overwrite(result, value, *indices, path=path, key=key)


def _check_fits(name: str, value: Shape, target: Shape) -> None:
    pairs = zip(reversed(value), reversed(target), strict=False)
    if len(value) > len(target) or any(n not in (1, m) and m != UNKNOWN for n, m in pairs):
        shown = str(target).replace(str(UNKNOWN), "?")
        raise ValueError(f"{name}: a value of shape {value} cannot be broadcast to shape {shown}")


def _assign_rule(x: Spec, value: Spec, *indices: Spec, path: ViewPath, key: Key) -> Spec:
    shape = spec_at(x, path).shape
    target, given = selected_shape(shape, key, indices), value.shape
    one_element = not target and ELLIPSIS not in key
    one_mask = key == (ARRAY,) and indices[0].dtype.kind == "b" and indices[0].shape == shape
    while len(given) > len(target) and given[0] == 1 and not (one_element or one_mask):
        given = given[1:]
    _check_fits("assign", given, target)
    return spec_following(x.shape, x.dtype, [x])


def _assign_cost(x: Spec, value: Spec, *indices: Spec, path: ViewPath, key: Key) -> float:
    return _selection_cost(x, selected_shape(spec_at(x, path).shape, key, indices), indices)


def _assign_lowering(
    x: Spec, value: Spec, *indices: Spec, path: ViewPath, key: Key
) -> Boxes | None:
    """Only for a box of half of `x` or more: a smaller one is better written in place."""
    if indices or value.dtype != x.dtype or any(name != SLICE.name for name, _ in path):
        return None
    keys = *(dict(params)["key"] for _, params in path), key
    if not all(type(entry) is tuple or entry == ELLIPSIS for each in keys for entry in each):
        return None
    spans = picked(x.shape, *keys)
    box = Box(1, tuple([span.start for span in spans]), tuple(map(len, spans)))
    if any(span.step != 1 for span in spans) or 2 * math.prod(box.shape) < x.size:
        return None
    return framed(x.shape, box, 0, in_place=True)


def _assign_example(draw: Sampler) -> Example:
    x, indices, axis = _draw_selection(draw)
    indices = np.unique(indices % x.shape[axis])
    value = draw.array(draw.broadcastable(with_length(x.shape, axis, indices.size)), x.dtype)
    path = draw.choice([(), (("slice", (("key", ((None, None, -1),)),)),)])
    return [x, value, indices], {"path": path, "key": along(axis, ARRAY)}


ASSIGN = opaque(
    "assign",
    _assign,
    _assign_rule,
    overwrite=_overwrite,
    lowering=_assign_lowering,
    promote=lambda x, value, *indices: (x, x, *indices),
    cost=_assign_cost,
    forms={"path": Annotated[tuple, is_view_path]},
    example=_assign_example,
)
"""`x`, with `value` written to `[key]` of the view that `path` leads to."""


def _scatter_add(x: Array, values: Array, *indices: Array, key: Key) -> Array:
    result = x.copy().astype(_accumulator(x, indices), copy=False)
    values = values.astype(x.dtype, copy=False).astype(result.dtype, copy=False)
    rows = indices[0] if key == (ARRAY,) and indices[0].dtype.kind == "i" else None
    if rows is not None and x.ndim > 1 and x.size and np.all((-len(x) <= rows) & (rows < len(x))):
        # `add.at` is many times faster on a vector, and adds in the same order.
        width = x.size // len(x)
        places = rows.astype(np.intp)[..., None] * width + np.arange(width)
        _add_at(result.reshape(-1), places, np.broadcast_to(values, rows.shape + x.shape[1:]))
    elif rows is not None and x.ndim == 1 and rows.size > GIL_CHUNK:
        _add_at(result, rows, np.broadcast_to(values, rows.shape))
    else:
        np.add.at(result, numpy_key(key, indices), values)
    return result.astype(x.dtype, copy=False)


def _add_at(vector: Array, places: Array, values: Array) -> None:
    places, values = places.reshape(-1), values.reshape(-1)
    if type(vector) is not np.ndarray:  # it is on a GPU
        return np.add.at(vector, places, values)
    for at in range(0, places.size, GIL_CHUNK):
        np.add.at(vector, places[at : at + GIL_CHUNK], values[at : at + GIL_CHUNK])


def _accumulator(x: Array, indices: Sequence[Array]) -> DType:
    """A dtype in which as many terms as one element may get can be added in sequence."""
    terms = max((index.size for index in indices if index.dtype.kind != "b"), default=1)
    is_long = terms > _LONG_SUM and 2 * terms >= max(x.shape, default=1)  # so it is worth the cast
    if x.dtype.kind in "fc" and (is_long or terms > 16):
        return np.result_type(x.dtype, np.float64 if is_long else np.float32)
    return x.dtype


def _scatter_rule(x: Spec, values: Spec, *indices: Spec, key: Key) -> tuple[Shape, DType]:
    if not np.can_cast(values.dtype, x.dtype, "same_kind"):
        raise TypeError(f"scatter_add: {values.dtype} values cannot be added into {x.dtype}")
    _check_fits("scatter_add", values.shape, selected_shape(x.shape, key, indices))
    return x.shape, x.dtype


def _scatter_cost(x: Spec, values: Spec, *indices: Spec, key: Key) -> float:
    return x.nbytes / 8 + 10 * _selection_cost(x, selected_shape(x.shape, key, indices), indices)


def _scatter_example(draw: Sampler) -> Example:
    x, indices, axis = _draw_selection(draw, "iufc")
    values = draw.array(draw.broadcastable(with_length(x.shape, axis, indices.size)), x.dtype)
    return [x, values, indices], {"key": along(axis, ARRAY)}


SCATTER_ADD = opaque(
    "scatter_add",
    _scatter_add,
    _scatter_rule,
    promote=lambda x, values, *indices: (x, promoted(x, values), *indices),
    cost=_scatter_cost,
    example=_scatter_example,
)
"""`x`, with `values` added at `[key]`, as often as an element is named. The adjoint of `TAKE`."""


def _integers(name: str, indices: Operand) -> Tensor:
    tensor = index_tensor(indices)
    if tensor.dtype.kind not in "iu":
        raise TypeError(f"{name}: indices must be integers, not {tensor.dtype}")
    return tensor


def take(x: Operand, indices: Operand, /, *, axis: SupportsIndex | None = None) -> Tensor:
    """The elements at `indices` along `axis`; with no axis, of the flattened `x`.

    Negative indices count from the end. One that is out of range is a late `IndexError`.
    """
    x = asarray(x)
    if axis is None:
        x, axis = flattened(x), 0
    key = along(one_axis("take", axis, x.ndim), ARRAY)
    return apply(TAKE, x, _integers("take", indices), key=key)


def scatter_add(
    x: Operand, indices: Operand, values: Operand, /, *, axis: SupportsIndex = 0
) -> Tensor:
    """A copy of `x` with `values` added at `indices` along `axis`. Repeated indices accumulate.

    `values` is broadcast to the shape of `take(x, indices, axis=axis)`.
    """
    x = asarray(x)
    key = along(one_axis("scatter_add", axis, x.ndim), ARRAY)
    return apply(SCATTER_ADD, x, values, _integers("scatter_add", indices), key=key)


def _along_axis_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1, min_side=1), draw.dtype())
    axis = draw.axis(x.shape)
    return [x, draw.rng.integers(-x.shape[axis], x.shape[axis], x.shape)], {"axis": axis}


@composite("take_along_axis", reference=np.take_along_axis, example=_along_axis_example)
def TAKE_ALONG_AXIS(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if indices.ndim != x.ndim:
        raise ValueError(
            f"take_along_axis: shapes {x.shape} and {indices.shape} must have equally many axes"
        )
    grid: list[Any] = list(np.indices(with_length(x.shape, axis, 1), sparse=True))
    grid[axis] = indices
    return apply(TAKE, x, *grid, key=(ARRAY,) * x.ndim)


def take_along_axis(x: Operand, indices: Operand, /, *, axis: SupportsIndex = -1) -> Tensor:
    """From each line of `x` along `axis`, the elements that the same line of `indices` names."""
    x = asarray(x)
    axis = one_axis("take_along_axis", axis, x.ndim)
    return apply(TAKE_ALONG_AXIS, x, _integers("take_along_axis", indices), axis=axis)
