"""Taking a traced function's arguments and results apart, and putting them together again."""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ._conversion import asarray
from ._tensor import Tensor
from ._variable import Variable

_PLAIN = frozenset({int, bool, str, bytes, type(None)})


class Identity(weakref.ref[Any]):
    """An object as part of a key, which neither keeps it alive nor asks it for a hash."""

    __slots__ = ("_id",)

    def __init__(self, item: object) -> None:
        self._id = id(item)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and self() is other() is not None


def identity(item: object) -> object:
    try:
        return Identity(item)
    except TypeError:  # it has no weak references
        return item


def _compares_by_value(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__


def _children(item: Any) -> dict[Any, Any] | None:
    """What a container holds, by index, key or field; None for anything else."""
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if isinstance(item, dict):
        return item
    if dataclasses.is_dataclass(type(item)) and _compares_by_value(type(item)):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return None


def describe(items: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> None:
    """Add to `key` all that a trace depends on, and to `tensors` what it takes as arguments."""
    for item in items:
        kind = type(item)
        if kind is Tensor:
            if type(item._source) is not np.ndarray or not item._spec.known:
                item._current()  # a view that is taken again may come in another layout
                if not item._spec.known:
                    item._known_spec()
            key.append(item._spec)
            tensors.append(item)
        elif kind in _PLAIN:
            key += kind, item
        elif kind is tuple or kind is list:
            key += kind, len(item)
            describe(item, key, tensors)
        elif isinstance(item, Variable):
            place = next((at for at, each in enumerate(tensors) if each is item), None)
            key += Variable, item._spec, item.trainable, place
            if place is None:
                tensors.append(item)
        elif isinstance(item, np.ndarray):
            describe([asarray(item)], key, tensors)
        elif kind is float or kind is complex:
            key += kind, np.array(item).tobytes()  # 0.0 == -0.0, and NaN equals nothing
        elif isinstance(item, np.generic):
            key += item.dtype, item.tobytes()
        elif (children := _children(item)) is not None:
            key += kind, len(children)
            describe([*children, *children.values()], key, tensors)
        elif kind.__hash__ is None:
            raise TypeError(
                f"a traced function cannot take a {kind.__name__}: an argument must be a tensor, "
                "an array, a list, tuple, dict or dataclass of arguments, or hashable"
            )
        else:
            key += kind, item if _compares_by_value(kind) else identity(item)


def map_nest(change: Callable[[Any], Any], item: Any) -> Any:
    """`item` in new containers, with `change` applied to all else in it."""
    children = _children(item)
    if children is None:
        return change(item)
    return _refill(item, {name: map_nest(change, child) for name, child in children.items()})


def _refill(container: Any, children: dict[Any, Any]) -> Any:
    if isinstance(container, list | tuple):
        return getattr(container, "_make", type(container))(children.values())
    refilled = copy.copy(container)
    if isinstance(container, dict):
        refilled.update(children)
    else:
        for name, child in children.items():
            object.__setattr__(refilled, name, child)
    return refilled


def walk(item: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All in `item` that is not a container, in order, with the way to it."""
    children = _children(item)
    if children is None:
        yield path, item
    for name, child in (children or {}).items():
        yield from walk(child, f"{path}.{name}" if path else str(name))
