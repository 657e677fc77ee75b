"""Which queue runs next: all scheduling state, and every choice between queues.

A queue with work lingers, is ready for a worker, waits for a core, or has a runner. The policy only
keeps that order: it starts no thread and reads no clock. Any thread runs this, with LOCK held.
Others may read the fields, but only these methods change them.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeAlias

from .. import cpu
from .._queues import Queue

Wake: TypeAlias = Callable[[], None] | None
"""What wakes a runner that waits in the middle of a loop. A queue without one needs a worker."""


class Policy:
    """First come, first served, both for workers and for cores."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lingering: dict[Queue, float] = {}  # until when each waits for more nodes to fuse
        self.last_linger = -math.inf  # when the latest one ends, or would have
        self.ready: OrderedDict[Queue, None] = OrderedDict()
        self.waiting_for_core: OrderedDict[Queue, Wake] = OrderedDict()
        # Those in a sizeable batch, each with its last time slice. Only a loop's is finite.
        self.computing: dict[Queue, float] = {}
        self.slice = 0

    def linger(self, queue: Queue, until: float) -> None:
        self.lingering[queue] = self.last_linger = until

    def stop_lingering(self, queue: Queue) -> None:
        self.lingering.pop(queue, None)

    def lingered(self, now: float) -> list[Queue]:
        """The queues whose linger is over at `now`, in the order in which to start them."""
        return [queue for queue, until in self.lingering.items() if until <= now]

    def make_ready(self, queue: Queue) -> None:
        self.ready[queue] = None

    def next_for_worker(self) -> Queue | None:
        return self.ready.popitem(last=False)[0] if self.ready else None

    def may_compute(self, had_core: bool) -> bool:
        """Whether a worker may take a core. One that has just had one goes after those who wait."""
        return len(self.computing) < cpu.num_threads() and not (had_core and self.waiting_for_core)

    def take_core(self, queue: Queue, loops: bool) -> None:
        self.computing[queue] = self.slice if loops else math.inf

    def release_core(self, queue: Queue) -> None:
        """It needs no LOCK, since a fork holds that while it waits for all cores."""
        self.computing.pop(queue, None)

    def wait_for_core(self, queue: Queue, wake: Wake = None) -> None:
        self.waiting_for_core[queue] = wake

    def stop_waiting(self, queue: Queue) -> None:
        self.waiting_for_core.pop(queue, None)

    def next_for_core(self) -> tuple[Queue, Wake] | None:
        return next(iter(self.waiting_for_core.items()), None) if self.may_compute(False) else None

    def is_loop_in_the_way(self) -> bool:
        return bool(self.waiting_for_core) and self.slice in self.computing.values()

    def end_slice(self) -> None:
        """Have each loop give up its core after its present turn."""
        self.slice += 1

    def must_yield(self, queue: Queue) -> bool:
        return self.computing.get(queue, math.inf) < self.slice


policy = Policy()
