"""An executor's state: its nodes, its limits and those who wait for room.

Any thread runs this, with LOCK held. Ctrl-C can strike between any two calls, so each method
orders its steps such that stopping early leaves nothing that the next call does not mend.
"""

import math
import os
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import attrs
from numpy import ndarray

from . import _probes
from ._node import Event, Node, count_references, resolve
from ._op import Kind

if TYPE_CHECKING:
    from ._clients import Client
    from ._device import Device
    from ._failures import Account

active: dict["Queue", None] = {}
"""The queues that have nodes. This keeps a dropped executor alive until its work is done."""

living: set[weakref.ref["Queue"]] = set()
"""Every queue. A WeakSet would run Python code as each dies, and so could swallow a Ctrl-C.

Loop over a `copy`: `tuple` may run the collector half way, and that takes members out.
"""

_BURST = 16  # submits between looks at the clock

ALL_SYNCHRONOUS = os.environ.get("EAGERLY_SYNC", "") not in ("", "0")


@attrs.define(eq=False)
class Work:
    """The state of one `scope`, which the nodes submitted inside it point to."""

    scope: object
    queue: "Queue"
    outer: "Work | None"
    block: bool = True
    ticket: "Ticket | None" = None

    def chain(self) -> Iterator["Work"]:
        work: Work | None = self
        while work is not None:
            yield work
            work = work.outer


class Ticket(Event):
    """A place in the line for room.

    A reservation is handed its `count` slots when its turn comes. A blocked submit, with a `node`,
    is only told to try again.
    """

    __slots__ = ("count", "node", "on_loop")

    def __init__(self, queue: "Queue", count: int, node: Node | None = None, on_loop: bool = False):
        super().__init__(queue, 0)
        self.count, self.node, self.on_loop = count, node, on_loop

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
    last_burst: float = -math.inf  # when it last grew to a multiple of `_BURST` nodes
    reserved: int = 0
    line: deque[Ticket] = attrs.Factory(deque)
    marks: deque[Event] = attrs.Factory(deque)  # each fires when the nodes up to its seq are gone
    barriers: deque[tuple[int, Event]] = attrs.Factory(deque)  # nodes after seq wait for the event
    accounts: dict["Client", "Account"] = attrs.Factory(dict)

    runner: object = None  # a token of whoever is running nodes
    started: int = 0  # the seq of the last node that can no longer be cancelled
    finished: int = 0  # the seq of the last node whose outcome is known
    singly: int = 0  # the seq up to which nodes run alone, since their batch failed on a device
    background: dict["Device", None] = attrs.Factory(dict)  # where its work may outlast its nodes
    executor: Any = None  # the public face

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

    def append(self, node: Node, seq: int) -> None:
        node.seq = seq
        variable = node.variable
        if variable is not None:  # any sooner, and a write could depend on one that waits for room
            node.inputs, node.variable = (resolve(variable._source, seq), *node.inputs[1:]), None
        if node.parts is not None:
            node.parts.read_variables(node)
        for source in node.inputs:
            if type(source) is Node:
                source.has_dependents = True
        if not self.nodes:
            self.idle = False
            active[self] = None
        elif not len(self.nodes) % _BURST:
            self.last_burst = time.perf_counter()
        self.nbytes += node.nbytes
        self.nodes.append(node)
        if variable is not None:
            variable._source = node
        elif node.parts is not None:
            node.parts.write_variables()
        if _probes.logs:
            _probes.submitted(node)

    def fits(self, node: Node, reserved: int) -> bool:
        """Whether `node` may enter while `reserved` slots are kept for others."""
        if self.limit is not None and len(self.nodes) + reserved >= self.limit:
            return False
        if not self.nodes:
            return True
        if self.synchronous:
            return False
        return self.byte_limit is None or self.nbytes + node.nbytes <= self.byte_limit

    def admits(self, ticket: Ticket) -> bool:
        if ticket.node is None:
            slots = len(self.nodes) + self.reserved + ticket.count
            return slots <= (self.limit or math.inf) and self.nbytes < (self.byte_limit or math.inf)
        # A submit that blocks an event loop keeps that loop's tasks from using their reservations,
        # so it borrows a slot rather than wait for them for ever.
        borrows = ticket.count == 0 or (ticket.on_loop and not self.nodes)
        return self.fits(ticket.node, 0 if borrows else self.reserved)

    def advance(self) -> None:
        """Tell those who wait for progress or room, after nodes have left or slots came back."""
        nodes, marks, line = self.nodes, self.marks, self.line
        if not nodes:
            self.nbytes = 0
            active.pop(self, None)
            self.refresh()
        while marks and (not nodes or marks[0].seq < nodes[0].seq):
            marks[0].fire()
            marks.popleft()
        while line and (line[0].done or self.admits(line[0])):
            ticket = line[0]
            if ticket.node is not None:
                ticket.fire()
                break
            if not ticket.done:
                self.reserved += ticket.count
                ticket.done = True
            ticket.fire()
            line.popleft()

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
                            left = uncounted.get(id(base), base.nbytes)
                            weight = min(weight, left)
                            uncounted[id(base)] = left - weight
                        node.nbytes += weight
        self.nbytes = sum(node.nbytes for node in self.nodes)
