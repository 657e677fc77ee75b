"""A pool of large buffers: fresh ones cost a page fault for each page. Runners use it."""

import math
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from .._base import count_references, pool_lock, pooled
from ._spec import Array, Spec

_MIN_BYTES = 2**18
_MAX_BYTES = 2**29
_MAX_BUFFERS = 32

_starts: dict[int, int] = {}  # by id, how far in the first aligned byte is


def allocate(spec: Spec, slack: float = 1.25) -> Array:
    """An uninitialised array laid out as `spec`, in a buffer of up to `slack` times its size."""
    nbytes = spec.nbytes + 64
    if not _MIN_BYTES <= nbytes <= _MAX_BYTES or pool_lock._is_owned():  # as in a signal's handler
        return spec.empty()
    with pool_lock:
        buffer = _find_or_add(nbytes, nbytes * slack)
        start = _starts.get(id(buffer), 0)
    strides = None if spec.contiguous else spec.strides
    return np.ndarray(spec.shape, spec.dtype, buffer, start, strides)


def _find_or_add(least: int, most: float) -> Array:
    """`pooled` is oldest first. A buffer that only it refers to is one that no user can see."""
    counts = count_references(pooled)
    for index in reversed(range(len(counts))):
        if not counts[index] and least <= pooled[index].size <= most:
            pooled.append(pooled.pop(index))
            return pooled[-1]
    return _add(least, [index for index, count in enumerate(counts) if not count])


def allocator(spec: Spec) -> Callable[[], Array]:
    """`allocate`, with its choices made beforehand."""
    if spec.nbytes + 64 >= _MIN_BYTES:
        return partial(allocate, spec)
    return partial(np.empty, spec.shape, spec.dtype) if spec.contiguous else spec.empty


class _Own(threading.local):
    def __init__(self) -> None:
        memory = np.empty(_MIN_BYTES + 64, np.uint8)
        self.arena = memory[-memory.ctypes.data % 64 :]


_own = _Own()


def arena_allocator(spec: Spec) -> Callable[[], Array]:
    """For bytes that live only while a table runs. A thread reuses small ones, still in cache."""
    nbytes = spec.nbytes
    if nbytes <= _MIN_BYTES:
        return lambda: _own.arena[:nbytes]
    return partial(allocate, spec, math.inf)  # it is given back at once, so any buffer will do


def _add(nbytes: int, dead: list[int]) -> Array:
    freed = 0  # the dead ones are of no use to this work, and would only raise its peak
    for index in reversed(dead):
        if freed < nbytes:
            freed += pooled.pop(index).size
    buffer = np.empty(nbytes, np.uint8)
    pooled.append(buffer)
    while len(pooled) > _MAX_BUFFERS or sum(each.size for each in pooled) > _MAX_BYTES:
        del pooled[0]
    _starts.clear()
    _starts.update((id(each), -each.ctypes.data % 64) for each in pooled)
    return buffer


def release() -> None:
    with pool_lock:
        pooled.clear()


def reset_lock() -> None:
    """In a forked child, where the thread that held it is gone."""
    pool_lock._at_fork_reinit()
