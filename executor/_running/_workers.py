"""Threads that run queues. The pool grows when its threads block and shrinks when they are idle.

LOCK guards all of it. trio's thread cache is not used because it starts a thread for every job that
finds none idle: a thousand executors with one quick node each would start a thousand threads.
"""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from .._base import LOCK, acquire_politely, spawn

_IDLE_SECONDS = 1.0
_MAX_IDLE = 4


class Workers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start with no threads, as a forked child does."""
        self.jobs: OrderedDict[Any, Callable[[Any], None]] = OrderedDict()
        self._idle: set[object] = set()
        self._calls: SimpleQueue[None] = SimpleQueue()
        self.short_handed = False  # a thread could not be started, as at exit on Python 3.12

    def request(self, function: Callable[[Any], None], argument: Any) -> None:
        """Have a thread call `function(argument)`. Asking again before it starts adds nothing."""
        self.jobs[argument] = function
        self._summon()

    def stand_in(self) -> bool:
        """Run one job on the calling thread, which must not hold LOCK, if no worker can."""
        with LOCK:
            if not (self.short_handed and self.jobs):
                return False
            argument, function = self.jobs.popitem(last=False)
        function(argument)
        return True

    def _summon(self) -> None:
        """Wake one thread. It wakes the next if jobs remain, so quick jobs share a thread."""
        if not self._idle:
            worker = object()
            self.short_handed = not spawn(partial(self._serve, worker), "worker")
            if self.short_handed:
                return
            self._idle.add(worker)
        if self._calls.empty():
            self._calls.put(None)

    def _serve(self, worker: object) -> None:
        bored = False
        while True:
            acquire_politely()
            try:
                self._idle.discard(worker)
                job = self.jobs.popitem(last=False) if self.jobs else None
                if self.jobs:
                    self._summon()
                elif job is None:
                    if bored or len(self._idle) >= _MAX_IDLE:
                        return
                    self._idle.add(worker)
            finally:
                LOCK.release()
            bored = False
            if job is not None:
                job[1](job[0])
                continue
            try:
                self._calls.get(timeout=_IDLE_SECONDS)
            except Empty:
                bored = True


workers = Workers()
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
            if not spawn(partial(_stay_home, self._jobs, self._watch), "pool"):
                return True  # any thread is better than none
            self._process = process
        return getattr(_resident, "jobs", None) is self._jobs

    def request(self, function: Callable[[Any], None], argument: Any) -> None:
        self._jobs.put(partial(function, argument))


def _stay_home(jobs: SimpleQueue[Any], end: object) -> None:
    _resident.jobs = jobs
    while (job := jobs.get()) is not end:
        job()
        del job
