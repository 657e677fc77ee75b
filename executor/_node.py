"""Nodes, and the other things that can be waited for. Any thread runs this."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ._frames import OUR_PACKAGES
from ._status import Origin

if TYPE_CHECKING:
    from ._call import Call
    from ._clients import Client
    from ._failures import Failure
    from ._functions import Job
    from ._parts import Parts
    from ._queue import Queue, Work

LOCK = threading.RLock()
"""Guards every queue, node, failure, variable and the worker pool. No work runs under it.

Under the GIL a lock for each executor would buy no parallelism, and with one lock whatever spans
executors (dependencies, failures, cancelling, finding deadlocks, fork) needs no lock order.
"""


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


now: Callable[[], int] = itertools.count(1).__next__
"""The logical clock that orders submits and deliveries."""

_new = object.__new__

awaited_by: dict["Node", list["Event"]] = {}
"""What the user code of running nodes waits for."""


class Event:
    """Happens once, and no sooner than `queue` has finished its nodes before `seq`."""

    __slots__ = ("done", "queue", "seq", "waiters")

    def __init__(self, queue: "Queue", seq: int) -> None:
        self.queue = queue
        self.seq = seq
        self.done = False
        # Called with LOCK held, so they must not block. Ctrl-C can make one be called twice.
        self.waiters: dict[Callable[[], object], None] | None = None

    @property
    def goal(self) -> str:
        """What someone who waits for it is waiting for."""
        return "all earlier nodes"

    def horizon(self) -> int:
        """The seq of the last node that is known to have to finish first."""
        return self.seq

    def watch(self, wake: Callable[[], object]) -> None:
        if self.waiters is None:
            self.waiters = {}
        self.waiters[wake] = None

    def unwatch(self, wake: Callable[[], object]) -> None:
        if self.waiters:
            self.waiters.pop(wake, None)

    def fire(self) -> None:
        self.done = True
        if self.waiters:
            for wake in tuple(self.waiters):
                wake()
            self.waiters = None


class Node(Event):
    """One queued op (`call`) or function (`job`), and then its outcome.

    Each of `inputs` is a *source*: a value, or the node that makes it.
    """

    __slots__ = (
        "call",
        "callbacks",
        "client",
        "code",
        "errstate",
        "failure",
        "has_dependents",
        "inputs",
        "is_effect",
        "is_update",
        "job",
        "nbytes",
        "offset",
        "parts",
        "previous",
        "skipped_by",
        "undone_from",
        "value",
        "variable",
        "whole",
        "work",
    )

    undone_from: int  # for a failed update, the seq of the first one that `previous` leaves out

    def __init__(
        self,
        queue: "Queue",
        client: "Client",
        work: "Work | None",
        inputs: tuple[Any, ...],
        nbytes: int,
        call: "Call | None",
        job: "Job | None" = None,
    ) -> None:
        # Event's fields are set here because calling its __init__ adds 0.2 us to every node.
        self.queue = queue
        self.seq = 0
        self.done = False
        self.waiters = None
        self.client = client
        self.work = work
        self.inputs = inputs
        self.nbytes = nbytes
        self.call = call
        self.job = job
        self.is_effect = job is not None  # skipped while its client has an undelivered failure
        self.is_update = False  # if it fails, `previous` takes its place after delivery
        self.variable: Any = None  # until it is queued, the handle whose next version it is
        self.has_dependents = False
        self.errstate: dict[str, Any] | None = None  # set if floating-point errors must raise
        self.value: Any = None
        self.previous: Any = None
        self.failure: Failure | None = None
        self.skipped_by: Failure | None = None
        self.callbacks: list[Callable[[], object]] | None = None
        self.parts: Parts | None = None
        self.whole: Node | None = None  # while it is a pending part of another node
        try:
            frame = sys._getframe(3)  # the two between are always ours, and each look costs 0.1 us
        except ValueError:
            frame = sys._getframe(1)
        while frame.f_globals.get("__package__") in OUR_PACKAGES and (outer := frame.f_back):
            frame = outer
        self.code = frame.f_code
        self.offset = frame.f_lasti

    def part(self) -> "Node":
        """A node for one of this one's results. It skips the search for the submitting line."""
        part = _new(Node)
        part.queue, part.client, part.call, part.whole = self.queue, self.client, self.call, self
        part.code, part.offset, part.seq, part.inputs = self.code, self.offset, 0, ()
        part.done = part.is_effect = part.is_update = part.has_dependents = False
        part.waiters = part.callbacks = part.job = part.parts = None
        part.value = part.previous = part.failure = None
        return part

    @property
    def name(self) -> str:
        if self.call is not None:
            return self.call.op.name
        return "a function" if self.job is None else self.job.name

    @property
    def goal(self) -> str:
        return f"the result of {self.name}"

    @property
    def is_write(self) -> bool:
        """Whether it makes a variable's next version from the one in its first input."""
        return self.is_effect and self.is_update

    @property
    def updated(self) -> Sequence[int]:
        """The places of the inputs that it only builds a variable's next version on."""
        return (0,) if self.is_write else () if self.parts is None else self.parts.updated

    @property
    def value_failure(self) -> "Failure":
        """What readers of a failed node's value get: for a skipped write, what skipped it."""
        assert self.failure is not None
        return (self.is_update and self.failure.cause) or self.failure

    def resolve_inputs(self) -> None:
        """Replace settled inputs by their values. A write builds on the last good version."""
        inputs = [resolve(source, self.seq) for source in self.inputs]
        for at in self.updated if self.is_effect else ():
            while type(version := inputs[at]) is Node and version.done and version.is_write:
                inputs[at] = resolve(version.previous, self.seq)
        if self.is_write and type(first := inputs[0]) is Node and first.done:
            # The variable has never had a value, which is no harm to a write that only replaces it.
            assert self.call is not None
            body = (self.call.local or self.call).body
            if body is not None and ~0 not in body.program.last_uses():
                self.previous, inputs[0] = first, self.call.inputs[0].empty()
        self.inputs = tuple(inputs)

    @property
    def origin(self) -> Origin:
        return Origin.at(self.code, self.offset)

    def __str__(self) -> str:
        shapes = ", ".join(str(spec.shape) for spec in self.call.inputs) if self.call else ""
        operands = f" with input shapes {shapes}" if shapes else ""
        return f"{self.name}{operands}, submitted at {self.origin} to executor {self.queue.name!r}"


def resolve(source: Any, when: float) -> Any:
    """What a reader at time `when` gets from `source`: a value, or a pending or failed node."""
    while type(source) is Node and source.done:
        if source.failure is None:
            return source.value
        if not source.is_update or source.failure.delivery_time(source) >= when:
            break
        source = source.previous
    return source


def last_good(source: Any, failed: Node) -> Any:
    """What takes the place of a failed update of `source`, once the failure is delivered."""
    source, failed.undone_from = resolve(source, failed.seq), failed.seq
    if type(source) is Node and source.failure is failed.failure and source.is_update:
        if not source.is_write:
            failed.undone_from = source.undone_from
        return source.previous
    return source


def count_references(objects: Iterable[object]) -> list[int]:
    """How many references each object has besides the one from `objects`.

    Handles, tapes and nodes hold plain references, so this is how the executor tells that a value
    was dropped. A stray reference only makes a value look alive, which is safe.
    """
    return [count - _BASELINE for count in list(map(sys.getrefcount, objects))]


_BASELINE = max(map(sys.getrefcount, [object()]))
