"""Keeps `fork` apart from native kernels: BLAS hangs if the process forks during a threaded call.

Any thread runs this. Each has a lock of its own, so kernels never wait for one another.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from ._locks import RLock

_joining = RLock()  # guards `_locks`
_locks: list[weakref.ref[Any]] = []
_held: list[Any] = []  # the locks that the thread which forks has taken


class _Own(threading.local):
    """A thread holds `lock` while it runs a kernel, or imports or compiles for the engine."""

    def __init__(self) -> None:
        self.lock = RLock()
        with _joining:
            _locks[:] = [*(each for each in _locks if each()), weakref.ref(self.lock)]


own = _Own()


def guarded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arrays: Any) -> Any:
        with own.lock:
            return kernel(*arrays)

    return run


def pause(seconds: float) -> bool:
    """Wait for the kernels under way, and let no other thread start one until `resume`.

    If one takes longer than `seconds`, this undoes itself and returns False.
    """
    _joining.acquire()
    _held.append(_joining)
    for lock in filter(None, [reference() for reference in _locks]):
        if not lock.acquire(timeout=seconds):
            resume()
            return False
        _held.append(lock)
    return True


def resume() -> None:
    while _held:
        _held.pop().release()
