"""Telling who holds a value, and so who may overwrite its memory. Any thread runs this."""

import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def count_references(objects: Iterable[object]) -> list[int]:
    """How many references each object has besides the one from `objects`.

    Handles, tapes and nodes hold plain references, so this is how the executor tells that a value
    was dropped. A stray reference only makes a value look alive, which is safe.
    """
    return [count - _BASELINE for count in list(map(sys.getrefcount, objects))]


_BASELINE = max(map(sys.getrefcount, [object()]))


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
