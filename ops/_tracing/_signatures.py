"""The signature of a traced call: all about its arguments that a trace depends on."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._base import children, compares_by_value, field_names, is_library
from .._array import asarray
from .._core import Tensor
from .._state import Variable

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
        return item if item.__hash__ is not None else id(item)


def fingerprint(item: Any) -> Any:
    """Equal for two hashable values only if no code can tell them apart, as it can 1 and 1.0."""
    kind = type(item)
    if kind in _PLAIN or isinstance(item, np.dtype):
        return kind, item
    if isinstance(item, float | complex | np.generic):
        value = np.asarray(item)
        return kind, value.dtype, value.tobytes()  # 0.0 == -0.0, and NaN equals nothing
    if isinstance(item, tuple | frozenset):
        return kind, tuple(map(fingerprint, item))
    if isinstance(item, Tensor) or not compares_by_value(kind):
        return kind, identity(item)
    # The attributes of a user's class are guarded. Those of `Decimal` and its like are hidden.
    is_opaque = not callable(item) and is_library(kind.__module__)
    return kind, item, is_opaque and repr(item)


def describe(items: Iterable[Any], key: list[Any], tensors: list[Tensor], roots: list[Any]) -> None:
    """Add to the signature `key`, the `tensors` that a trace takes, and its guard's `roots`."""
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
        elif kind is float:
            key += kind, item.hex()
        elif kind is tuple or kind is list:
            key += kind, len(item)
            describe(item, key, tensors, roots)
        elif isinstance(item, Variable):
            place = next((at for at, each in enumerate(tensors) if each is item), None)
            key += Variable, item._spec, item.trainable, place
            if place is None:
                tensors.append(item)
        elif isinstance(item, np.ndarray):
            describe([asarray(item)], key, tensors, roots)
        elif (held := children(item)) is not None:
            key += kind, len(held), *[x if type(x) is str else fingerprint(x) for x in held]
            if kind is not dict:
                roots.append(item)
            describe(held.values(), key, tensors, roots)
        elif kind.__hash__ is None and not _is_extra(item, roots):
            raise TypeError(
                f"a traced function cannot take a {kind.__name__}: an argument must be a tensor, "
                "an array, a list, tuple, dict or dataclass of arguments, or hashable"
            )
        else:
            is_by_value = kind.__hash__ is not None and compares_by_value(kind)
            key += kind, fingerprint(item) if is_by_value else identity(item)
            roots.append(item)


def _is_extra(item: Any, roots: list[Any]) -> bool:
    """Whether it is a dataclass's attribute but no field, and so was not passed on purpose."""
    return any(
        value is item and name not in fields
        for root in roots
        if (fields := field_names(type(root))) is not None
        for name, value in getattr(root, "__dict__", {}).items()
    )
