"""Walking nested lists, tuples and dicts."""

import copy
from collections.abc import Callable
from typing import Any


def replace(tree: Any, leaf_type: type, change: Callable[[Any], Any]) -> Any:
    """`tree` with `change` applied to each `leaf_type` in it. Parts with none are not copied."""
    walked = (leaf_type, list, tuple, dict)
    inside: set[int] = set()  # a container may hold itself

    def visit(item: Any) -> Any:
        if isinstance(item, leaf_type):
            return change(item)
        if not isinstance(item, walked) or id(item) in inside:
            return item
        # Copied in one step, since another thread may be adding to the container.
        keyed = dict.copy(item) if isinstance(item, dict) else None
        old = list(item if keyed is None else keyed.values())
        if not any(issubclass(kind, walked) for kind in set(map(type, old))):
            return item
        inside.add(id(item))
        new = [visit(child) for child in old]
        inside.remove(id(item))
        if all(before is after for before, after in zip(old, new, strict=True)):
            return item
        if keyed is None:
            return getattr(item, "_make", type(item))(new)
        rebuilt: Any = copy.copy(item)
        rebuilt.update(zip(keyed, new, strict=True))
        return rebuilt

    return visit(tree)
