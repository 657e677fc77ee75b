"""A pool of large buffers: fresh ones cost a page fault for each page. Runners use it."""

import threading

import numpy as np

from .._node import count_references
from .._spec import Array, Spec

_MIN_BYTES = 2**18
_MAX_BYTES = 2**29
_MAX_BUFFERS = 32

_lock = threading.Lock()  # guards `_buffers`
# In use or not, oldest first. Every array over a buffer holds it as `base`, however it was taken,
# so a buffer that only this list refers to is one that no user can see.
_buffers: list[Array] = []


def allocate(spec: Spec) -> Array:
    """An uninitialised array laid out as `spec`, which must be dense."""
    if not _MIN_BYTES <= spec.nbytes <= _MAX_BYTES:
        return spec.empty()
    buffer = _take(spec.nbytes + 64)
    start = -buffer.__array_interface__["data"][0] % 64
    return np.ndarray(
        spec.shape, spec.dtype, buffer, start, None if spec.contiguous else spec.strides
    )


def _take(nbytes: int) -> Array:
    with _lock:
        free = [index for index, count in enumerate(count_references(_buffers)) if not count]
        for index in reversed(free):
            if nbytes <= _buffers[index].size <= nbytes * 1.25:
                _buffers.append(_buffers.pop(index))
                return _buffers[-1]
        # The dead ones are of no use to this work, and would only raise its peak.
        freed = 0
        for index in reversed(free):
            if freed < nbytes:
                freed += _buffers.pop(index).size
        buffer = np.empty(nbytes, np.uint8)
        _buffers.append(buffer)
        while len(_buffers) > _MAX_BUFFERS or sum(each.size for each in _buffers) > _MAX_BYTES:
            del _buffers[0]
        return buffer


def release() -> None:
    with _lock:
        _buffers.clear()


def reset_lock() -> None:
    """In a forked child, where the thread that held it is gone."""
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
