"""An executor's state: its nodes, its limits and those who wait for room.

Any thread runs this, with LOCK held. Ctrl-C can strike between any two calls, so each method
orders its steps such that stopping early leaves nothing that the next call does not repair.
"""

import bisect
import math
import os
import threading
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

import attrs
from numpy import ndarray

from .._base import count_references
from .._ir import Kind
from . import _probes
from ._node import Event, Node, now

if TYPE_CHECKING:
    from .._ir import Device
    from ._clients import Client
    from ._failures import Account, Failure

active: dict["Queue", None] = {}
"""The queues that have nodes. This keeps a dropped executor alive until its work is done."""

living: set[weakref.ref["Queue"]] = set()
"""Every queue. A WeakSet would run Python code as each dies, and so could swallow a Ctrl-C.

Loop over a `copy`: `tuple` may run the collector half way, and that takes members out.
"""

on_submit: list[Callable[[Node], object]] = []
"""While the process exits, holds a function to call with each new node."""

deferred: deque[Node] = deque()
"""What signals' handlers and finalizers submitted while their thread was changing the queues.

Each has its place in the order, and enters its queue before any later node does.
"""

_seq_of = attrgetter("seq")

ALL_SYNCHRONOUS = os.environ.get("EAGERLY_SYNC", "") not in ("", "0")


@attrs.define(eq=False)
class ScopeState:
    """The state of one `scope`, which the nodes submitted inside it point to."""

    scope: object
    queue: "Queue"
    outer: "ScopeState | None"
    block: bool = True
    ticket: "Ticket | None" = None
    ended: float = math.inf  # a task that was started in the block may go on submitting after it

    def chain(self, when: float) -> Iterator["ScopeState"]:
        """This block and those around it, as far as they were open at `when`."""
        work: ScopeState | None = self
        while work is not None:
            if when < work.ended:
                yield work
            work = work.outer


class Ticket(Event):
    """A place in a queue's `admission_queue`, where submits and reservations wait for room.

    A reservation is handed its `count` slots when its turn comes. A blocked submit, with a `node`,
    is only told to try again.
    """

    __slots__ = ("count", "node", "on_loop", "thread")

    def __init__(self, queue: "Queue", count: int, node: Node | None = None, on_loop: bool = False):
        super().__init__(queue, 0)
        self.count, self.node, self.on_loop = count, node, on_loop
        self.thread = threading.get_ident()

    @property
    def goal(self) -> str:
        return "room"

    def horizon(self) -> int:
        nodes, limit = self.queue.nodes, self.queue.limit
        if self.node is not None:
            return nodes[0].seq if nodes and not self.queue.fits(self.node, 0) else 0
        excess = len(nodes) + self.count - limit if limit else 0
        return nodes[excess - 1].seq if excess > 0 else 0


@attrs.define(eq=False, repr=False)
class Queue:
    name: str
    synchronous: bool = ALL_SYNCHRONOUS
    limit: int | None = 1024
    byte_limit: int | None = 2**30
    on_error: Literal["abort", "continue"] = "abort"

    idle: bool = True  # a cheap op may run on its caller; read without LOCK
    closed: bool = False
    nodes: deque[Node] = attrs.Factory(deque)  # queued or running
    nbytes: int = 0
    # By id, the buffers that are larger than the views through which nodes pin them: the seq of the
    # last such node, and the bytes. Those of nodes that have left are dropped only when it matters.
    bases: OrderedDict[int, tuple[int, int]] = attrs.Factory(OrderedDict)
    base_bytes: int = 0
    reserved: int = 0
    admission_queue: deque[Ticket] = attrs.Factory(deque)
    marks: deque[Event] = attrs.Factory(deque)  # each fires when the nodes up to its seq are gone
    barriers: deque[tuple[int, Event]] = attrs.Factory(deque)  # nodes after seq wait for the event
    accounts: dict["Client", "Account"] = attrs.Factory(dict)
    superseded: dict["Failure", None] = attrs.Factory(dict)  # logged by a sync, unless read first

    runner: object = None  # a token of whoever is running nodes; a thread's is its id in a list
    parked_on: Event | None = None  # what the head waits for, which restarts the queue
    started: int = 0  # the seq of the last node that can no longer be cancelled
    finished: int = 0  # the seq of the last node whose outcome is known
    run_alone_until: int = 0  # nodes up to this seq run alone, since their batch failed on a device
    background: dict["Device", None] = attrs.Factory(dict)  # those that `sync` must wait for too
    executor: Any = None  # its `Executor`, once one is asked for

    inline: int = 0
    plain: int = 0
    engine: int = 0
    functions: int = 0
    batches: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    skipped: int = 0

    def __attrs_post_init__(self) -> None:
        living.add(weakref.ref(self, living.discard))

    def refresh(self) -> None:
        owed = self.accounts and self.on_error == "abort"
        self.idle = not (self.nodes or self.closed or self.barriers or owed)

    def append(self, node: Node, defer: bool = False) -> None:
        """Put `node` last in the order, and make its writes their tensors' latest.

        A handler or a finalizer that submits or writes meanwhile makes this start again. None can
        run between the test and the last store, since nothing there calls Python code.
        """
        target, parts, nodes = node.target, node.parts, deferred if defer else self.nodes
        stores = None
        while True:
            if deferred and not defer:
                enter_deferred()
            last = deferred[-1] if defer and deferred else None
            node.seq = seq = now()
            if target is not None:
                node.build_on(latest := target._source)
            elif parts is not None and (writes := parts.chain(node)) is not None:
                stores = chain(writes, map(nodes.append, (node,)))
            for source in node.inputs:
                if type(source) is Node and not source.done:
                    source.dependents = seq, self, source.dependents
            if not defer and (node.bases or not nodes):
                self._prepare_for(node)
            is_next = deferred[-1] is last if deferred else True
            if is_next and (target is None or target._source is latest):
                break
        if not defer:
            self.nbytes += node.nbytes
        if stores is not None:
            any(stores)
        else:
            if target is not None:
                target._source, node.target = node, None
            nodes.append(node)
        if parts is not None:
            parts.variables = ()
        if _probes.logs and not defer:
            _probes.submitted(node)
        if on_submit and not defer:
            on_submit[0](node)

    def _prepare_for(self, node: Node) -> None:
        """Count the bases that `node` pins, and mark the queue as active. It can be repeated."""
        if node.bases:
            for key, nbytes in node.bases.items():
                self.base_bytes += nbytes - self.bases.pop(key, (0, 0))[1]
                self.bases[key] = node.seq, nbytes
        if not self.nodes:
            self.idle = False
            active[self] = None

    def index(self, seq: int) -> int | None:
        """Where the node of `seq` is in `nodes`, if it is still there."""
        at = bisect.bisect_left(self.nodes, seq, key=_seq_of)
        return at if at < len(self.nodes) and self.nodes[at].seq == seq else None

    def between(self, since: int, until: float) -> list[Node]:
        start, stop = (bisect.bisect(self.nodes, seq, key=_seq_of) for seq in (since, until))
        return [self.nodes[at] for at in range(start, stop)]

    def fits(self, node: Node, reserved: int) -> bool:
        """Whether `node` may enter while `reserved` slots are kept for others."""
        count = len(self.nodes)
        if self.limit is not None and count + reserved >= self.limit:
            return False
        if not count:
            return True
        if self.synchronous:
            return False
        return self.byte_limit is None or self.pinned(node) + node.nbytes <= self.byte_limit

    def pinned(self, newcomer: Node | None = None) -> int:
        """The bytes that the nodes pin, with the bases of the views that `newcomer` reads."""
        bases, first = self.bases, self.nodes[0].seq if self.nodes else math.inf
        while bases and next(iter(bases.values()))[0] < first:
            self.base_bytes -= bases.popitem(last=False)[1][1]
        added = (newcomer.bases or {}).items() if newcomer else ()
        return self.nbytes + self.base_bytes + sum(n for key, n in added if key not in bases)

    def admits(self, ticket: Ticket) -> bool:
        if ticket.node is None:
            slots = len(self.nodes) + self.reserved + ticket.count
            return slots <= (self.limit or math.inf) and self.pinned() < (
                self.byte_limit or math.inf
            )
        # A submit that blocks an event loop keeps that loop's tasks from using their reservations,
        # so it borrows a slot rather than wait for them for ever.
        borrows = ticket.count == 0 or (ticket.on_loop and not self.nodes)
        return self.fits(ticket.node, 0 if borrows else self.reserved)

    def advance(self) -> None:
        """Tell those who wait for progress or room, after nodes have left or slots came back."""
        nodes, marks, tickets = self.nodes, self.marks, self.admission_queue
        if not nodes:
            self.nbytes = self.base_bytes = 0
            self.bases.clear()
            active.pop(self, None)
            self.refresh()
        while marks and (not nodes or marks[0].seq < nodes[0].seq):
            marks[0].fire()
            marks.popleft()
        while tickets and (tickets[0].done or self.admits(tickets[0])):
            ticket = tickets[0]
            if ticket.node is not None:
                ticket.fire()
                break
            if not ticket.done:
                self.reserved += ticket.count
                ticket.done = True
            ticket.fire()
            tickets.popleft()

    def hold_back(self, event: Event, seq: int) -> None:
        """Make the nodes after `seq` wait for `event`."""
        if self._lift_barrier not in (event.waiters or ()):
            event.watch(self._lift_barrier)
            self.idle = False
            self.barriers.append((seq, event))

    def _lift_barrier(self) -> None:
        for index, (_, event) in enumerate(self.barriers):
            if event.done:
                del self.barriers[index]
                break
        self.refresh()

    def mark(self) -> Event:
        """An event for the moment when everything submitted so far has settled."""
        if not self.nodes:
            event = Event(self, 0)
            event.fire()
            return event
        if not self.marks or self.marks[-1].seq < self.nodes[-1].seq:
            self.marks.append(Event(self, self.nodes[-1].seq))
        return self.marks[-1]

    def recount_bytes(self, newcomer: Node) -> None:
        """Replace the estimates made at submit by what the nodes, and `newcomer`, really pin.

        Memory that several nodes or views share counts once, and a result that has lost its handle
        not at all, so a long expression on large arrays still fits in one batch.
        """
        references = [*count_references(self.nodes), 1]
        uses = Counter(id(source) for node in self.nodes for source in node.inputs)
        nodes = [*self.nodes, newcomer]
        counted = set(map(id, nodes))
        uncounted: dict[int, int] = {}  # bytes of each array that operands are views of
        for node, count in zip(reversed(nodes), reversed(references), strict=True):
            if node.call is not None and not node.done:
                held = count > uses[id(node)]
                if node.call.op.kind is Kind.VIEW:  # it keeps its operand instead
                    uses[id(node.inputs[0])] -= held
                    held = False
                node.nbytes = node.call.output.weight * held
                for source, spec in zip(node.inputs, node.call.inputs, strict=True):
                    if id(source) not in counted:
                        counted.add(id(source))
                        weight = spec.weight
                        if type(source) is ndarray and type(base := source.base) is ndarray:
                            left = uncounted.get(
                                id(base), base.nbytes * (id(base) not in self.bases)
                            )
                            weight = min(weight, left)
                            uncounted[id(base)] = left - weight
                        node.nbytes += weight
        self.nbytes = sum(node.nbytes for node in self.nodes)


def enter_deferred() -> None:
    """Move the deferred nodes to their queues. The caller must not have interrupted our code."""
    while deferred:
        node = deferred[0]
        queue = node.queue
        queue._prepare_for(node)
        queue.nbytes += node.nbytes
        del deferred[0]
        queue.nodes.append(node)
        if _probes.logs:
            _probes.submitted(node)
        if on_submit:
            on_submit[0](node)
