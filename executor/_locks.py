"""A lock that Ctrl-C cannot leave held. Every lock that a client takes is one of these."""

import _thread
import sys
from typing import Any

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
