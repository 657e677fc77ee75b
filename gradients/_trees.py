"""Nested lists, tuples and dicts of tensors."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ..ops._tensor import Tensor
from ..ops._variable import Variable

_NESTS = (list, tuple, dict)
_TENSORS = frozenset({Tensor, Variable})


def _is_flat(tree: Any) -> bool:
    """Whether it is the usual list of weights, which needs no walk."""
    return type(tree) is list and _TENSORS.issuperset(map(type, tree))


def leaves(tree: Any) -> list[Any]:
    """Everything in `tree` that is not a container, in order."""
    if not isinstance(tree, _NESTS):
        return [tree]
    if _is_flat(tree):
        return list(tree)
    found = []
    for child in tree.values() if isinstance(tree, dict) else tree:
        found += leaves(child) if isinstance(child, _NESTS) else [child]
    return found


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, _NESTS):
        return change(tree)
    if isinstance(tree, dict):
        rebuilt = copy.copy(tree)
        rebuilt.update({key: map_leaves(change, child) for key, child in tree.items()})
        return rebuilt
    return getattr(tree, "_make", type(tree))([map_leaves(change, child) for child in tree])


def rebuild(tree: Any, new_leaves: Iterable[Any]) -> Any:
    """`tree` with other leaves."""
    if _is_flat(tree):
        return list(new_leaves)
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)


def leaves_as(tree: Any, other: Any, name: str) -> list[Any]:
    """What `other` has in the place of each leaf of `tree`. Dicts are matched by key."""
    if not isinstance(tree, _NESTS):
        return [other]
    if other is None:
        return [None] * len(leaves(tree))
    if isinstance(tree, dict):
        if not isinstance(other, dict) or other.keys() != tree.keys():
            raise ValueError(f"{name} must be a dict with the keys {list(tree)}")
        pairs = [(child, other[key], f"{name}[{key!r}]") for key, child in tree.items()]
    else:
        if not isinstance(other, list | tuple) or len(other) != len(tree):
            raise ValueError(f"{name} must be a list or tuple of length {len(tree)}")
        pairs = [(child, other[at], f"{name}[{at}]") for at, child in enumerate(tree)]
    return [leaf for pair in pairs for leaf in leaves_as(*pair)]


def paths(tree: Any, name: str) -> list[str]:
    """How to reach each leaf, for messages."""
    if not isinstance(tree, _NESTS):
        return [name]
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [path for key, child in children for path in paths(child, f"{name}[{key!r}]")]
