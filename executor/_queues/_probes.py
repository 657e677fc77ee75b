"""The hooks through which executors report to a profile. Any thread runs this.

A record holds no node, call or value: runners fuse by reference counts, and one more would change
what they do. Each hook is called only if `logs` or `following` is not empty.
"""

import itertools
import threading
import time
from types import CodeType
from typing import TYPE_CHECKING, Literal, TypeAlias

import attrs

from .._base import user_frame
from ._node import Event, Node

if TYPE_CHECKING:
    from .._ir import Call, Spec
    from ._queue import Queue

Outcome: TypeAlias = Literal["ok", "failed", "skipped", "cancelled", "pending"]
Wait: TypeAlias = Literal["blocked", "awaiting"]

clock = time.perf_counter_ns


@attrs.define(eq=False)
class Batch:
    """Nodes that were started together."""

    number: int
    start: int
    engine_before: int  # the queue's count
    size: int
    end: int = 0
    on_engine: int = 0


@attrs.define(eq=False)
class Record:
    """One op, function or wait. Times are readings of `clock`, or 0 until they have come."""

    name: str
    executor: str
    thread: str
    code: CodeType
    offset: int
    submitted: int
    start: int = 0
    end: int = 0
    inputs: tuple["Spec", ...] = ()
    output: "Spec | None" = None  # None for a function
    seq: int = 0  # 0 unless it was queued
    after: tuple[int, ...] = ()  # the seqs that it waited for, on executors other than its own
    batch: Batch | None = None
    outcome: Outcome = "ok"
    wait: Wait | None = None


@attrs.define(eq=False)
class Log:
    limit: int
    records: list[Record] = attrs.Factory(list)
    dropped: int = 0


logs: tuple[Log, ...] | None = None
"""The logs of the open profiles. LOCK guards changes."""

following: dict[int, Record] = {}
"""By seq, the recorded nodes that have not settled, also after their profile has closed."""

_batch_numbers = itertools.count(1)


def _keep(record: Record) -> bool:
    kept = False
    for log in logs or ():
        if len(log.records) < log.limit:
            log.records.append(record)
            kept = True
        else:
            log.dropped += 1
    return kept


def _here(name: str, queue: "Queue", start: int) -> Record:
    frame, thread = user_frame(), threading.current_thread().name
    return Record(name, queue.name, thread, frame.f_code, frame.f_lasti, start, start)


def ran_on_caller(call: "Call", queue: "Queue", start: int) -> None:
    end = clock()
    record = _here(call.op.name, queue, start)
    record.end, record.inputs, record.output = end, call.inputs, call.output
    _keep(record)


def submitted(node: Node) -> None:
    """`node` has just become the last of its queue. Needs LOCK."""
    queue, thread = node.queue, threading.current_thread().name
    record = Record(node.name, queue.name, thread, node.code, node.offset, clock())
    record.seq, record.outcome = node.seq, "pending"
    if node.call is not None:
        record.inputs, record.output = node.call.inputs, node.call.output
    after = [s.seq for s in node.inputs if type(s) is Node and s.queue is not queue]
    if queue.barriers:
        previous = queue.nodes[-2].seq if len(queue.nodes) > 1 else 0
        after += [event.seq for seq, event in queue.barriers if seq > previous]
    if after:
        record.after = tuple(dict.fromkeys(after))
    following[node.seq] = record
    if not _keep(record):
        del following[node.seq]


def started(nodes: list[Node]) -> None:
    batch = Batch(next(_batch_numbers), clock(), nodes[0].queue.engine, len(nodes))
    for node in nodes:
        if record := following.get(node.seq):
            record.batch, record.start = batch, batch.start
    batch.start = clock()


def stopped(nodes: list[Node]) -> None:
    """Share a batch's time among its nodes by their estimated costs, since fused ops have none."""
    end, queue = clock(), nodes[0].queue
    ran = [node for node in nodes if node.seq <= queue.finished]  # fewer if it failed as a whole
    costs = [node.call.cost + 1 for node in ran if node.call] if len(ran) > 1 else [1.0]
    edges = [0.0, *itertools.accumulate(costs)]
    for at, node in enumerate(nodes):
        record = following.get(node.seq)
        if record is None or (batch := record.batch) is None:
            continue
        if at < len(ran):
            batch.end, batch.size = end, len(ran)
            batch.on_engine = queue.engine - batch.engine_before
            scale = (end - batch.start) / edges[-1]
            record.start = batch.start + round(edges[at] * scale)
            record.end = batch.start + round(edges[at + 1] * scale)
        else:
            record.batch, record.start = None, 0


def settled(node: Node) -> None:
    """Needs LOCK. Doing it twice changes nothing."""
    if record := following.get(node.seq):
        record.end = record.end or clock()  # a coroutine, or a node that never ran
        failure = node.failure
        if failure is None:
            record.outcome = "ok"
        elif not failure.owed:
            record.outcome = "cancelled"
        else:
            record.outcome = "failed" if failure.cause is None else "skipped"
        del following[node.seq]


def waiting(event: Event, how: Wait) -> Record:
    """The record of a wait that starts now. The waiter sets its end."""
    record = _here(event.goal, event.queue, clock())
    record.wait = how
    _keep(record)
    return record
