"""Nests: lists, tuples, dicts, and dataclasses or attrs classes that are compared by value.

All else is a leaf, but for a None inside a nest, which marks an empty place and stays as it is.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice, takewhile
from types import NoneType
from typing import Any, TypeAlias

import attrs

Children: TypeAlias = dict[Any, Any]

Edit: TypeAlias = Any
"""A change to a container. For a list: (start, stop, items) for each slice that is replaced. For
others: the keys that go, and the children that are new.
"""

_BUILT_IN = (list, tuple, dict)


def compares_by_value(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__


def field_names(kind: type) -> list[str] | None:
    """Those of a dataclass or an attrs class."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(attrs.fields_dict(kind)) if attrs.has(kind) else None


def _is_container(kind: type) -> bool:
    if issubclass(kind, _BUILT_IN):
        return True
    is_ours = kind.__module__.partition(".")[0] == "eagerly"  # as `TensorSpec` is, which is a leaf
    is_record = field_names(kind) is not None and compares_by_value(kind)
    return is_record and not is_ours and not hasattr(kind, "__del__")  # which a copy would run


is_container: Callable[[type], bool] = lru_cache(maxsize=256)(_is_container)


def children(item: Any) -> Children | None:
    """What a container holds, by index, key or attribute; None for a leaf.

    It is a copy, made in one step, since another thread may be adding to the container.
    """
    if isinstance(item, list | tuple):
        return dict(enumerate(item[:]))
    if isinstance(item, dict):
        return dict(item)
    if not is_container(type(item)):
        return None
    names = (name for name in field_names(type(item)) or () if hasattr(item, name))
    # `__post_init__` may have added attributes that are no fields.
    return {name: getattr(item, name) for name in names} | getattr(item, "__dict__", {})


def refill(container: Any, new: Children) -> Any:
    """A container like this one, with other children."""
    if (kind := type(container)) is dict:
        return dict(new)
    if isinstance(container, list | tuple):
        if kind in _BUILT_IN or hasattr(kind, "n_fields"):  # a tuple of C's, such as `os.stat`'s
            return kind(new.values())
        if isinstance(container, tuple):  # a subclass's constructor may take other arguments
            refilled: Any = tuple.__new__(kind, new.values())
        else:
            list.extend(refilled := list.__new__(kind), new.values())
        getattr(refilled, "__dict__", {}).update(getattr(container, "__dict__", {}))
        return refilled
    try:
        refilled = copy.copy(container)
        if getattr(container, "__dict__", None) is container:  # its items are its attributes
            refilled.__dict__ = refilled
        apply_edit(refilled, ((), new))
    except (TypeError, AttributeError, RuntimeError):
        if not isinstance(container, dict):
            raise
        return kind(new)  # it is read-only
    return refilled


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` in new containers, with `change` applied to each leaf."""
    if type(tree) is list or type(tree) is tuple:
        return type(tree)([x if x is None else map_leaves(change, x) for x in tree])
    if (old := children(tree)) is None:
        return change(tree)
    return refill(tree, {k: x if x is None else map_leaves(change, x) for k, x in old.items()})


def walk(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf in order, with the keys that lead to it."""
    if (found := children(tree)) is None:
        yield path, tree
    for key, child in (found or {}).items():
        if child is not None:
            yield from walk(child, (*path, key))


def containers(tree: Any) -> Iterator[Any]:
    """Each container in order, before those that it holds."""
    if (found := children(tree)) is not None:
        yield tree
        for child in found.values():
            yield from containers(child)


def _is_flat(tree: Any) -> bool:
    """Whether it is the usual list of weights, which needs no walk."""
    if type(tree) is not list:
        return False
    return NoneType not in (kinds := set(map(type, tree))) and not any(map(is_container, kinds))


def leaves(tree: Any) -> list[Any]:
    if _is_flat(tree):
        return list(tree)
    if not is_container(type(tree)):
        return [tree]
    return [leaf for _, leaf in walk(tree)]


def rebuild(tree: Any, new_leaves: Iterable[Any]) -> Any:
    """`tree` with other leaves."""
    if _is_flat(tree):
        return list(new_leaves)
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)


def leaves_as(tree: Any, other: Any, name: str) -> list[Any]:
    """What `other` has in the place of each leaf of `tree`. None stands for as many Nones."""
    if (ours := children(tree)) is None:
        return [other]
    if other is None:
        return [None] * len(leaves(tree))
    theirs, is_sequence = children(other), isinstance(tree, list | tuple)
    if (
        theirs is None
        or theirs.keys() != ours.keys()
        or is_sequence != isinstance(other, list | tuple)
    ):
        kind = "dict" if isinstance(tree, dict) else type(tree).__name__
        wanted = (
            f"list or tuple of length {len(ours)}"
            if is_sequence
            else f"{kind} with the keys {list(ours)}"
        )
        raise ValueError(f"{name} must be a {wanted}")
    pairs = ((x, theirs[key], f"{name}[{key!r}]") for key, x in ours.items() if x is not None)
    return [leaf for pair in pairs for leaf in leaves_as(*pair)]


def holds(container: Any, leaf_type: Any, inside: tuple[int, ...] = ()) -> bool:
    """Whether a `leaf_type` is in it, at any depth. It is quick for long lists of numbers."""
    is_sequence = isinstance(container, list | tuple)
    items = container[:] if is_sequence else (children(container) or {}).values()
    is_nested = False
    for kind in set(map(type, items)):
        if issubclass(kind, leaf_type):
            return True
        is_nested = is_nested or is_container(kind)
    if not is_nested or id(container) in inside:  # a container may hold itself
        return False
    inside = (*inside, id(container))
    return any(is_container(type(each)) and holds(each, leaf_type, inside) for each in items)


def replace(
    tree: Any, leaf_type: Any, change: Callable[[Any], Any], inside: frozenset[int] = frozenset()
) -> Any:
    """`tree` with `change` applied to each `leaf_type` in it. Parts with none are not copied."""
    if isinstance(tree, leaf_type):
        return change(tree)
    if id(tree) in inside or not is_container(type(tree)) or not holds(tree, leaf_type):
        return tree
    old, inside = children(tree) or {}, inside | {id(tree)}  # a container may hold itself
    new = {key: replace(child, leaf_type, change, inside) for key, child in old.items()}
    return tree if all(new[key] is child for key, child in old.items()) else refill(tree, new)


def edit_since(before: Children, container: Any) -> Edit | None:
    """How `container` has changed since it had these children, if it has."""
    now = children(container) or {}
    gone = tuple([key for key in before if key not in now])
    new = {
        key: child for key, child in now.items() if key not in before or before[key] is not child
    }
    if isinstance(container, dict) and (moved := _reordered(before, now)):
        return (*gone, *moved), {key: x for key, x in new.items() if key not in moved} | moved
    if not (gone or new):
        return None
    if not isinstance(container, list):
        return gone, new
    if len(now) == len(before):
        return [(at, at + 1, [child]) for at, child in new.items()]
    items, start = list(now.values()), min(new, default=len(now))
    if start == len(before):  # others may have added to the list since
        return [(sys.maxsize, sys.maxsize, items[start:])]
    stop = len(before)
    while stop > start and len(items) > start and items[-1] is before[stop - 1]:
        stop -= 1
        items.pop()
    return [(start, stop, items[start:])]


def _reordered(before: Children, now: Children) -> Children:
    """The items that must be removed and added again for the keys to come in their new order."""
    earlier = iter(before)
    in_order = sum(1 for _ in takewhile(lambda key: key in before and key in earlier, now))
    rest = dict(islice(now.items(), in_order, None))
    return rest if any(key in before for key in rest) else {}


def apply_edit(container: Any, edit: Edit, change: Callable[[Any], Any] = lambda x: x) -> None:
    """Make the edit, with `change` applied to each new child."""
    if isinstance(container, list):
        for start, stop, items in edit:
            container[start:stop] = map(change, items)
        return
    gone, new = edit
    if isinstance(container, dict):
        for key in gone:
            container.pop(key, None)
        for key, child in new.items():
            container[key] = change(child)
    else:
        for name in gone:
            object.__delattr__(container, name)
        for name, child in new.items():
            object.__setattr__(container, name, change(child))
