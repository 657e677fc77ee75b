"""Getting a node into its queue: room, late errors, and who runs it. Clients run this."""

import sys

from .._base import LOCK, ClosedError, QueueFullError, locked, spawn
from .._ir import HAND_OFF_NS
from .._queues import (
    Node,
    Queue,
    Ticket,
    ambient,
    deferred,
    deliver,
    last_good,
    loop_library,
    now,
    record,
)
from ._batches import MAX_NODES, only_reader
from ._cancelling import cancel
from ._policy import policy
from ._reentry import read_ahead
from ._runner import PATIENCE_NS, drive, kick, linger, start_deferred
from ._waiting import ReentryError, block, run_for_caller, suspend

_acquire, _release, _holds_lock = LOCK.acquire, LOCK.release, LOCK._is_owned

# At each of these lengths a queue's linger starts again, so it outlasts a burst of submits. Cutting
# a burst wherever a deadline falls would make a new program, and so a new plan, each time.
_BURST_LENGTHS = frozenset(range(16, MAX_NODES, 16))


def submit(node: Node) -> None:
    """Queue `node`, blocking while there is no room. On a synchronous executor, run it too."""
    queue = node.queue
    if _holds_lock():
        return _defer(node)
    try:
        if queue.synchronous:
            _run_at_call(node)
            return
        try:  # `with LOCK` takes twice as long
            _acquire()
            unusual = queue.closed or queue.admission_queue or queue.accounts or queue.reserved
            has_room = (  # the usual case of `fits`, whose call adds a twentieth to a submit
                len(queue.nodes) < (queue.limit or 0)
                and queue.nbytes + node.nbytes <= (queue.byte_limit or 0)
                and not (queue.bases or node.bases)
            )
            if not unusual and (has_room or queue.fits(node, 0)):
                queue.append(node)
                if queue.runner is not None or not _start(node):
                    return
        finally:
            try:  # noqa: SIM105
                _release()
            except RuntimeError:
                pass  # Ctrl-C stopped the wait for it
        if not node.seq:
            _admit(node)
            with LOCK:
                if node.done or queue.runner is not None or not _start(node):
                    return
        drive(queue, node, PATIENCE_NS)
    except BaseException as error:
        if type(error) is ReentryError and not node.seq:
            return _defer(node)
        with LOCK:
            kick(queue)
        raise


def _defer(node: Node) -> None:
    """Submit for a handler or a finalizer, which must neither change a queue nor wait for room."""
    queue, is_last_chance = node.queue, sys.is_finalizing()
    with LOCK:
        if queue.closed:
            raise closed_error(queue)
        if not (deferred or is_last_chance):
            spawn(start_deferred, "worker")
        queue.append(node, defer=True)
    if queue.synchronous or is_last_chance:
        read_ahead(node)


def _start(node: Node) -> bool:
    """See that a node with no runner gets one. Returns True if that is cheapest on the caller."""
    queue, call = node.queue, node.call
    if call is None or call.op.user_code:
        if queue not in policy.ready:
            kick(queue)
    elif len(queue.nodes) == 1 and (call.inline or _overwrites_cheaply(node)):
        return True
    elif queue not in policy.lingering or len(queue.nodes) in _BURST_LENGTHS:
        linger(queue)
    return False


def _overwrites_cheaply(node: Node) -> bool:
    assert node.call is not None
    return node.call.overwrites and node.call.cost < HAND_OFF_NS and only_reader(node)


def _run_at_call(node: Node) -> None:
    queue = node.queue
    for source in node.inputs:
        if type(source) is Node:
            block(source)
    _admit(node)
    try:
        run_for_caller(node)
    except BaseException:
        if node.call is not None and node.call.loops:  # the caller gets no handle to stop it with
            cancel([node])
        raise
    if node.failure is not None and (
        queue.on_error == "abort" or isinstance(node.failure.exception, KeyboardInterrupt)
    ):
        with LOCK:
            deliver(node.failure, node.client)
        raise node.failure.to_raise()


def _admit(node: Node) -> None:
    ticket = Ticket(node.queue, 1, node, on_loop=loop_library() is not None)
    try:
        try:
            _wait_for_room(node, ticket)
        finally:
            withdraw(ticket)
    except BaseException:
        withdraw(ticket)  # Ctrl-C may have hit the first try, and a stale ticket blocks the rest
        raise


def _wait_for_room(node: Node, ticket: Ticket) -> None:
    while not _try_to_admit(node, ticket):
        block(ticket)


@locked
def _try_to_admit(node: Node, ticket: Ticket) -> bool:
    """Queue the node, or else see that its ticket is in the admission queue."""
    queue = node.queue
    scopes = [work for work in node.work.chain(now()) if work.queue is queue] if node.work else []
    inside = ambient.get().node
    from_own_node = inside is not None and inside.queue is queue and not inside.done
    if queue.closed and not from_own_node:
        raise closed_error(queue)
    held = next((w.ticket for w in scopes if w.ticket and w.ticket.count), None)
    ticket.count = 0 if held or from_own_node else 1
    # A signal's handler must not wait behind the submit that it has interrupted.
    interrupts = any(x.thread == ticket.thread and x is not ticket for x in queue.admission_queue)
    goes_first = ticket.count == 0 or ticket.on_loop or interrupts
    estimate = node.nbytes if node.call is None else node.call.nbytes  # not an earlier recount
    if queue.byte_limit is not None and queue.pinned(node) + estimate > queue.byte_limit:
        queue.recount_bytes(node)
    else:
        node.nbytes = estimate
    if (
        goes_first or not queue.admission_queue or queue.admission_queue[0] is ticket
    ) and queue.admits(ticket):
        _append(node)
        if held:
            held.count -= 1
            queue.reserved -= 1
        return True
    if not all(work.block for work in scopes):
        kick(queue)
        raise QueueFullError(f"executor {queue.name!r} is full; await room with `scope(reserve=n)`")
    if ticket not in queue.admission_queue:
        queue.admission_queue.insert(0 if goes_first else len(queue.admission_queue), ticket)
    ticket.done = False
    queue.advance()
    return False


def _append(node: Node) -> None:
    """Queue a node that has room, unless a failure of its client has waited long enough."""
    queue = node.queue
    account = queue.accounts.get(node.client)
    if account is None or queue.on_error != "abort":
        return queue.append(node)
    if account.overdue:
        failure = account.first
        deliver(failure, node.client)
        raise failure.to_raise()
    queue.append(node)
    account.latest.append(node.seq)


async def reserve(ticket: Ticket) -> None:
    """Await the ticket's slots. The caller withdraws it afterwards, whatever happens."""
    queue = ticket.queue
    with LOCK:
        if queue.closed:
            raise closed_error(queue)
        queue.admission_queue.append(ticket)
        queue.advance()
    await suspend(ticket)
    if queue.closed:
        raise closed_error(queue)


def withdraw(ticket: Ticket) -> None:
    """Leave the admission queue, and give back the slots that were reserved and not used."""
    queue = ticket.queue
    with LOCK:
        if ticket.node is None and ticket.done:
            queue.reserved -= ticket.count
        ticket.count = 0
        if ticket in queue.admission_queue:
            queue.admission_queue.remove(ticket)
        if queue.admission_queue:
            queue.advance()


def refuse_work(queue: Queue) -> None:
    with LOCK:
        queue.closed = True
        queue.refresh()
        for ticket in queue.admission_queue:
            if ticket.node is None:
                ticket.count = 0
            ticket.fire()


def closed_error(queue: Queue) -> ClosedError:
    return ClosedError(f"executor {queue.name!r} is closed; submit to another")


def mark_update(node: Node, before: object) -> None:
    """Let `before`, its first input, take the node's place once its failure is delivered."""
    with LOCK:
        node.is_update = True
        if node.done and node.failure is not None:
            node.previous = last_good(before, node)
            if not node.queue.synchronous:
                record(node)
