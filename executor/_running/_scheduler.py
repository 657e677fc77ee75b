"""The one trio run behind all executors, on a thread that starts on first need.

Each timer is a task in its nursery, on its clock. It also hosts the coroutine nodes whose submitter
has no loop. Waits and functions go straight to a worker: a stop here costs as much as the hand-off.
LOCK guards the fields; the `async` methods run on the scheduler's thread.
"""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any

from .._base import LOCK, locked, own, spawn

_LAZY_START_SECONDS = 1.0  # an exit waits for trio's import, which a short script can do without


class Timer:
    """Has the scheduler call `on_expiry`, without LOCK, at a deadline that any thread sets."""

    def __init__(self, on_expiry: Callable[[], None], is_urgent: bool = True) -> None:
        self._on_expiry, self._is_urgent = on_expiry, is_urgent
        self.deadline = math.inf
        self.wakeup: Any = None  # a socket, while the task waits for a deadline to be set
        scheduler.timers.append(self)

    def set(self, deadline: float) -> bool:
        """Set or postpone the deadline, and say whether the scheduler is running. Needs LOCK.

        Bringing it forward does not cut short a sleep that has begun.
        """
        if self.wakeup is not None:
            self.wakeup.send(b"\0")  # first, or Ctrl-C could leave a deadline that nobody awaits
        self.deadline, self.wakeup = deadline, None
        return scheduler.token is not None or scheduler.start(self._is_urgent)

    def start(self, deadline: float) -> bool:
        """`set`, but never postponing."""
        return self.set(min(self.deadline, deadline))

    async def run(self, reader: Any, writer: Any) -> None:
        # A socket of its own wakes the task with one request for the GIL. `run_sync_soon` makes
        # several, and behind a busy thread each takes 5 ms.
        trio = sys.modules["trio"]
        reader.setblocking(False)
        while True:
            if self.deadline == math.inf:
                with suppress(BlockingIOError):
                    reader.recv(64)
            with LOCK:
                deadline = self.deadline
                self.wakeup = writer if deadline == math.inf else None
                if is_due := deadline <= scheduler.now():
                    self.deadline = math.inf
            if is_due:
                self._on_expiry()
            elif deadline < math.inf:
                await trio.sleep_until(deadline)
            else:
                await trio.lowlevel.wait_readable(reader)


class Scheduler:
    def __init__(self) -> None:
        self.timers: list[Timer] = []
        self.reset()

    def reset(self) -> None:
        """Start with no thread, as a forked child does."""
        self._is_started = False
        self._hurry: SimpleQueue[None] = SimpleQueue()
        self._is_up = threading.Event()  # also if the run has failed
        self._leave_run()

    def _leave_run(self) -> None:
        self.token: Any = None  # trio's way into the run
        self.now: Callable[[], float] = lambda: -math.inf  # what is set before a run is then due
        self._thread: int | None = None
        for timer in self.timers:
            timer.deadline, timer.wakeup = math.inf, None

    @property
    def is_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def start(self, is_urgent: bool) -> bool:
        """Start the thread if possible, and say whether it is running yet. Needs LOCK."""
        self._is_started = self._is_started or spawn(self._run, "scheduler")
        if is_urgent and self._hurry.empty():
            self._hurry.put(None)
        return self.token is not None

    def wait_for_token(self) -> Any:
        """`token` once the run is up, or None if no thread can be started. Call it without LOCK."""
        with LOCK:
            self.start(is_urgent=True)
        if self._is_started:
            self._is_up.wait()
        return self.token

    def _run(self) -> None:
        with suppress(Empty):
            self._hurry.get(timeout=_LAZY_START_SECONDS)
        try:
            with own.lock:  # neither a fork nor the exit may cut an import in half
                import trio  # here, to keep its 100 ms off `import eagerly` and off the caller
            trio.run(self.serve)
        finally:
            self._is_up.set()

    async def serve(self) -> None:
        """Be the scheduler, in whichever trio run calls this, until it is cancelled."""
        trio, socket = sys.modules["trio"], sys.modules["socket"]  # which trio has imported
        with ExitStack() as cleanup:
            async with trio.open_nursery() as self.nursery:
                for timer in self.timers:
                    pair = map(cleanup.enter_context, socket.socketpair())
                    self.nursery.start_soon(timer.run, *pair)
                cleanup.callback(locked(self._leave_run))
                self._thread = threading.get_ident()
                self.now = trio.lowlevel.current_clock().current_time
                self.token = trio.lowlevel.current_trio_token()
                self._is_up.set()


scheduler = Scheduler()
