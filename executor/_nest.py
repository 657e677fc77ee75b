"""Walking nested lists, tuples and dicts."""

import copy
from collections.abc import Callable
from typing import Any


def replace(tree: Any, leaf_type: type, change: Callable[[Any], Any]) -> Any:
    """`tree` with `change` applied to each `leaf_type` in it. Parts with none are not copied."""
    return _visit(tree, (leaf_type, list, tuple, dict), change, set())


# Not a closure: a recursive one is a reference cycle, and would keep large leaves alive.
def _visit(
    item: Any, walked: tuple[type, ...], change: Callable[[Any], Any], inside: set[int]
) -> Any:
    if isinstance(item, walked[0]):
        return change(item)
    if not isinstance(item, walked) or id(item) in inside:  # a container may hold itself
        return item
    container: Any = item
    # Copied in one step, since another thread may be adding to the container.
    keyed = dict.copy(item) if isinstance(item, dict) else None
    old = list(container if keyed is None else keyed.values())
    if not any(issubclass(kind, walked) for kind in set(map(type, old))):
        return item
    inside.add(id(item))
    new = [_visit(child, walked, change, inside) for child in old]
    inside.remove(id(item))
    if all(before is after for before, after in zip(old, new, strict=True)):
        return item
    if keyed is None:
        return getattr(item, "_make", type(container))(new)
    rebuilt = copy.copy(container)
    rebuilt.update(zip(keyed, new, strict=True))
    return rebuilt
