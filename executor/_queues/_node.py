"""Nodes, and the other things that can be waited for. Any thread runs this."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from numpy import ndarray

from .._base import OUR_PACKAGES, Origin
from .._ir import Kind

if TYPE_CHECKING:
    from .._ir import Call
    from ._clients import Client
    from ._failures import Failure
    from ._parts import Parts
    from ._queue import Queue, ScopeState


now: Callable[[], int] = itertools.count(1).__next__
"""The logical clock that orders submits and deliveries."""

_new, _VIEW = object.__new__, Kind.VIEW

awaited_by: dict["Node", list["Event"]] = {}
"""What the user code of running nodes waits for."""

ran_ahead: dict[int, tuple[Any, "Failure | None"]] = {}
"""By seq, the outcomes of pending nodes that `_reentry` has computed."""


class Job(Protocol):
    """A user's function with its arguments."""

    function: Any
    context: Any
    home: Any

    @property
    def name(self) -> str: ...
    @property
    def needs_this_thread(self) -> bool: ...
    def run(self, node: "Node") -> bool: ...
    def call(self, node: "Node", values: Sequence[Any], queue: "Queue | None") -> Any: ...
    def release(self, node: "Node") -> None: ...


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
        "bases",
        "call",
        "callbacks",
        "client",
        "code",
        "dependents",
        "errstate",
        "failure",
        "inputs",
        "is_effect",
        "is_update",
        "job",
        "nbytes",
        "offset",
        "parent",
        "parts",
        "previous",
        "skipped_by",
        "target",
        "undone_from",
        "value",
        "whole",
        "work",
    )

    undone_from: int  # for a failed update, the seq of the first one that `previous` leaves out
    parent: "Node | None"  # for one that loops, the looping node whose code submitted it

    def __init__(
        self,
        queue: "Queue",
        client: "Client",
        work: "ScopeState | None",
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
        self.call: Call | None = call
        self.bases: dict[int, int] | None = None  # of the inputs that are small views; see `Queue`
        for source in () if call is not None and call.off_host else inputs:
            if type(source) is Node:
                if (made_by := source.call) is not None and made_by.op.kind is _VIEW:
                    self.note_base(source)
            elif type(source) is ndarray and source.base is not None:
                self.note_base(source)
        self.job = job
        self.is_effect = job is not None  # skipped while its client has an undelivered failure
        self.is_update = False  # if it fails, `previous` takes its place after delivery
        self.target: Any = None  # until it is queued, the tensor whose next value it makes
        # A linked list of (seq, queue, rest): a reference to one would count as a handle.
        self.dependents: tuple[int, Queue, Any] | None = None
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

    def note_base(self, view: Any) -> None:
        """Count the whole of the array that a small view keeps alive."""
        own = whole = view.nbytes if type(view) is ndarray else view.call.output.weight
        while type(view) is Node and view.call is not None and view.call.op.kind is _VIEW:
            whole, view = view.call.inputs[0].weight, (view.inputs or [view.value])[0]
        if type(view) is ndarray and type(view.base) is ndarray:
            whole, view = view.base.nbytes, view.base
        if 3 * whole > 4 * own:
            # Views of one huge array must still run together, and those of two must not.
            limit = self.queue.byte_limit or whole
            self.bases = {**(self.bases or {}), id(view): min(whole, limit * 3 // 4)}

    def part(self) -> "Node":
        """A node for one of this one's results. It skips the search for the submitting line."""
        part = _new(Node)
        part.queue, part.client, part.call, part.whole = self.queue, self.client, self.call, self
        part.code, part.offset, part.seq, part.inputs = self.code, self.offset, 0, ()
        part.done = part.is_effect = part.is_update = False
        part.waiters = part.callbacks = part.job = part.parts = part.dependents = None
        part.value = part.previous = part.failure = part.skipped_by = None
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
            body = (self.call.device_free or self.call).body
            if body is not None and ~0 not in body.program.last_uses():
                self.previous, inputs[0] = first, self.call.inputs[0].empty()
        self.inputs = tuple(inputs)

    def build_on(self, latest: Any) -> None:
        """Give an update its first input. If done earlier, another write could come between."""
        latest = latest.wait() if type(latest) is Overwriting else resolve(latest, self.seq)
        self.inputs = (latest, *self.inputs[1:])

    @property
    def origin(self) -> Origin:
        return Origin.at(self.code, self.offset)

    def __str__(self) -> str:
        shapes = ", ".join(str(spec.shape) for spec in self.call.inputs) if self.call else ""
        operands = f" with input shapes {shapes}" if shapes else ""
        return f"{self.name}{operands}, submitted at {self.origin} to executor {self.queue.name!r}"


class Overwriting:
    """The source of a tensor that a caller is writing in place, for others that read it."""

    __slots__ = ("array", "copy", "lock")

    def __init__(self, array: Any, lock: Any) -> None:
        self.array, self.lock = array, lock  # the writer holds it; `fork` waits for it too
        self.copy: Any = None  # the latest that was given to a signal's handler

    @property
    def is_copied(self) -> bool:
        return self.copy is not None and self.copy.tobytes() == self.array.tobytes()

    def wait(self) -> Any:
        if self.lock._is_owned():  # a signal's handler has interrupted the writer
            if not self.is_copied:
                self.copy = self.array.copy("K")
            return self.copy
        with self.lock:
            return self.array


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
