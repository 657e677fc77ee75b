"""Locks that Ctrl-C cannot leave held, and the one that guards all queues."""

import _thread
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

RLock: Any = _thread.RLock

if sys.version_info >= (3, 14):

    class RLock(_thread.RLock):  # type: ignore[misc]
        """Python 3.14 runs signal handlers after a C `__enter__` returns, before `with` would call
        `__exit__` (python/cpython#148874). It runs none after a Python function returns.
        """

        __slots__ = ()

        def __enter__(self) -> None:
            try:
                self.acquire()
            except BaseException:
                try:  # noqa: SIM105
                    self.release()
                except RuntimeError:
                    pass  # it came during the wait
                raise


P = ParamSpec("P")


T = TypeVar("T")


LOCK = RLock()
"""Guards every queue, node, failure, variable and the worker pool. No work runs under it.

Under the GIL a lock for each executor would buy no parallelism, and with one lock whatever spans
executors (dependencies, failures, cancelling, finding deadlocks, fork) needs no lock order.
"""


def locked(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` under LOCK. Loops that test a condition need this, and not `with LOCK`.

    Since Python 3.13 the jump that ends such a turn is not covered by the enclosing `with` or
    `try`, so a Ctrl-C that lands on it would leave the lock held.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with LOCK:
            return function(*args, **kwargs)

    return run


def acquire_politely() -> None:
    """Take LOCK on one of our own threads, where Ctrl-C cannot strike.

    A thread that blocks on a lock gets it before it gets the GIL, so the thread that has the GIL
    blocks next, and so on: with many executors, that made every node cost two context switches.
    """
    for pause in (1e-5, 1e-4, 1e-3):
        if LOCK.acquire(False):
            return
        time.sleep(pause)
    LOCK.acquire()
