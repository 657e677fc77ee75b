"""Threads that run queues. The pool grows when its threads block and shrinks when they are idle.

LOCK guards all of it. trio's thread cache is not used because it starts a thread for every job that
finds none idle: a thousand executors with one quick node each would start a thousand threads.
"""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from .._base import LOCK, acquire_politely, spawn
from .._queues import Queue
from ._policy import policy
from ._scheduler import Timer, scheduler

_IDLE_SECONDS = 1.0
_MAX_IDLE = 4


class Workers:
    def __init__(self, run: Callable[[Queue], None]) -> None:
        self._run, self._idle_timer = run, Timer(self._retire, is_urgent=False)
        self.reset()

    def reset(self) -> None:
        """Start with no threads, as a forked child does."""
        self._idle: set[object] = set()
        self._wakeups: SimpleQueue[bool] = SimpleQueue()  # each says whether to end if idle
        self.cannot_spawn = False  # as at exit since Python 3.12

    def request(self, queue: Queue) -> None:
        """Have a thread run `queue`. Asking again before it starts adds nothing."""
        policy.make_ready(queue)
        self._wake_one()

    def run_on_caller(self) -> bool:
        """Run one queue on the calling thread, which must not hold LOCK, if no worker can."""
        with LOCK:
            if not (self.cannot_spawn and (queue := policy.next_for_worker())):
                return False
        self._run(queue)
        return True

    def _wake_one(self) -> None:
        """That thread wakes the next if more queues are ready, so quick ones share a thread."""
        if not self._idle:
            worker = object()
            self.cannot_spawn = not spawn(partial(self._serve, worker), "worker")
            if self.cannot_spawn:
                return
            self._idle.add(worker)
        if self._wakeups.empty():
            self._wakeups.put(False)

    def _retire(self) -> None:
        for _ in range(len(self._idle)):
            self._wakeups.put(True)

    def _serve(self, worker: object) -> None:
        retires = False
        while True:
            acquire_politely()
            try:
                self._idle.discard(worker)
                queue = policy.next_for_worker()
                if policy.ready:
                    self._wake_one()
                elif queue is None:
                    if retires or len(self._idle) >= _MAX_IDLE:
                        return
                    self._idle.add(worker)
                    self._idle_timer.set(scheduler.now() + _IDLE_SECONDS)
            finally:
                LOCK.release()
            retires = queue is None and self._wakeups.get()
            if queue is not None:
                self._run(queue)


_resident = threading.local()


class Home:
    """A thread for functions that must all run on the same one. It ends when this is dropped."""

    def __init__(self) -> None:
        self._process = 0  # in which the thread was started: a fork leaves it behind
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        # The callback is a C function, which cannot swallow a Ctrl-C. It queues the dead reference.
        self._watch = weakref.ref(self, self._jobs.put)

    @property
    def is_this_thread(self) -> bool:
        if self._process != (process := os.getpid()):
            if not spawn(partial(_serve_home, self._jobs, self._watch), "pool"):
                return True  # any thread is better than none
            self._process = process
        return getattr(_resident, "jobs", None) is self._jobs

    def request(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)


def _serve_home(jobs: SimpleQueue[Any], end: object) -> None:
    _resident.jobs = jobs
    while (job := jobs.get()) is not end:
        job()
        del job
