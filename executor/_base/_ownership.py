"""Telling who holds a value, and so who may overwrite its memory. Any thread runs this.

Handles, tapes and nodes hold plain references, so reference counts tell that a value was dropped.
A stray reference only makes a value look alive, which is safe.
"""

import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._locks import RLock

pool_lock = RLock()  # guards `pooled`
pooled: list[np.ndarray] = []
"""The pool's buffers, in use or not. Every array over one holds it as its `base`."""

_ALWAYS_HELD = sys.maxsize


def count_references(objects: Iterable[object]) -> list[int]:
    """How many references each object has besides the one from `objects`."""
    counts = list(map(sys.getrefcount, objects))
    if not counts_are_exact:
        return [_ALWAYS_HELD] * len(counts)
    return [count - _BASELINE for count in counts]


def may_overwrite(boxed: Sequence[Any], holders: int = 0) -> bool:
    """Whether only `boxed` and as many known `holders` can see the memory of its first item.

    It comes in a sequence because passing it as an argument adds references on some Pythons.
    """
    is_unshared = count_references(boxed)[0] == holders
    return is_unshared and type(boxed[0]) is np.ndarray and is_private(boxed[0])


def is_private(array: np.ndarray) -> bool:
    """Whether `array` may be written to, and no other array can see its memory."""
    if array.base is None:
        return array.flags.writeable
    holders = 2  # the array and the pool
    with pool_lock:
        is_pooled = id(array.base) in map(id, pooled)
        return is_pooled and count_references([array.base]) == [holders] and array.flags.writeable


def _counts_each_holder() -> bool:
    """Whether a container, a variable and a view each add one reference, as reuse assumes."""
    boxed = [np.empty(1)]
    found = count_references(boxed)
    holders: list[Any] = [(boxed[0],)]
    found += count_references(boxed)
    variable = boxed[0]
    found += count_references(boxed)
    holders.append(variable[:])
    return found + count_references(boxed) == [0, 1, 2, 3]


_BASELINE = max(map(sys.getrefcount, [object()]))
counts_are_exact = True  # for the test, on whose failure every value counts as held
counts_are_exact = _counts_each_holder()


class _Version:
    """Stands for an array's present value, as the source of kept copies."""


versions: dict[int, _Version] = {}
"""By the ids of arrays. An entry goes when its array does."""


def keep_copies(array: np.ndarray) -> _Version:
    """Start keeping copies of `array`, which must not change unless they are forgotten."""
    key = id(array)
    if key not in versions:
        versions[key] = _Version()
        weakref.finalize(array, versions.pop, key, None).atexit = False
    return versions[key]


def keep_copies_of(constants: Sequence[Any]) -> None:
    for constant in constants:
        if type(constant) is np.ndarray:
            keep_copies(constant)


def forget_copies(array: np.ndarray) -> None:
    """Call this before writing to an array in place."""
    if id(array) in versions:
        versions[id(array)] = _Version()
