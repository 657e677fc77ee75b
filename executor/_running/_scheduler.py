"""The one trio run behind all executors, on a thread that starts on first need.

It starts the batches that have lingered, and hosts coroutine nodes whose submitter has no loop.
Waits and functions go to a worker directly: a stop on the way costs as much as the whole hand-off.
LOCK guards the fields; the `async` methods run on the scheduler's thread.
"""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._base import LOCK, spawn

if TYPE_CHECKING:
    from trio.lowlevel import TrioToken

_LINGER_SECONDS = 0.001
# Waking the scheduler costs a submit 10 us or more, so it keeps ticking for a while after work.
_SPARE_TICKS = 100


class Scheduler:
    def __init__(self, on_tick: Callable[[], bool], on_idle: Callable[[], None]) -> None:
        """`on_tick` starts lingering work and says whether any executor is busy."""
        self._on_tick, self._on_idle = on_tick, on_idle
        self.reset()

    def reset(self) -> None:
        """Start with no thread, as a forked child does."""
        self._is_started = False
        self._thread: int | None = None
        self._token: TrioToken | None = None
        self._running = threading.Event()
        self._has_guests = False
        self.ticks_left = 0
        self.owes_idle = False  # the ticks ran out while there was work

    @property
    def is_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def tick_soon(self) -> bool:
        """Promise a call of `on_tick` within the linger, or say that none can be promised yet."""
        if not self.ticks_left:
            if self._token is None:
                self._start()
                return False
            self._token.run_sync_soon(self._spawn, self._tick, idempotent=True)
        self.ticks_left, self.owes_idle = _SPARE_TICKS, False
        return True

    def token(self) -> "TrioToken | None":
        """The way into the run, or None if no thread can be started. Call it without LOCK."""
        with LOCK:
            self._has_guests = True
            self._start()
        self.finish_starting()
        return self._token

    def finish_starting(self) -> None:
        """Wait until trio is imported. A fork or an exit must not cut an import in half."""
        if self._is_started:
            self._running.wait()

    def _start(self) -> None:
        self._is_started = self._is_started or spawn(self._run, "scheduler")

    def _run(self) -> None:
        self._thread = threading.get_ident()
        try:
            import trio  # here, to keep its 100 ms off `import eagerly` and off the caller

            trio.run(self._host)
        finally:
            self._running.set()

    async def _host(self) -> None:
        import trio

        self._token = trio.lowlevel.current_trio_token()
        self._running.set()
        await trio.sleep_forever()

    def _spawn(self, function: Callable[[], Any]) -> None:
        import trio

        trio.lowlevel.spawn_system_task(function)

    async def _tick(self) -> None:
        import trio

        while True:
            if self._has_guests:
                await trio.sleep(_LINGER_SECONDS)
            else:  # a turn of the loop holds the GIL for 70 us, and no other task needs one
                time.sleep(_LINGER_SECONDS)
            with LOCK:
                busy = self._on_tick()
                self.ticks_left = max(self.ticks_left - 1, 0)
                if not self.ticks_left:
                    self.owes_idle = busy
                    break
        if not busy:
            self._on_idle()
