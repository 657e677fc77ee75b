"""Running a queue: one runner at a time takes nodes from its head, runs them and settles them.

A runner is a worker thread, or a client that would otherwise block. Nodes stay in the queue until
they have settled, so when Ctrl-C stops a client, a worker carries on from wherever it stopped.
"""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType

from .. import cpu
from .._base import LOCK, acquire_politely, in_default_mode, locked
from .._ir import HAND_OFF_NS
from .._queues import (
    Ambient,
    Event,
    Node,
    Queue,
    _probes,
    active,
    ambient,
    defaults,
    deferred,
    enter_deferred,
    following,
    inherit_failure,
    last_good,
    logger,
    overflow,
    ran_ahead,
    record,
    report,
    skip,
    this_thread,
)
from . import _batches
from ._scheduler import Scheduler
from ._workers import workers

PATIENCE_NS = 250e6
"""How much work a waiting client takes on. Ctrl-C has to wait for the batch in hand."""

_BURST_SECONDS = 0.001  # nodes are pouring in if the queue's `last_burst` is more recent

lingering: dict[Queue, None] = {}
"""Queues that wait a moment for more nodes, so as to run them as one batch."""

computing: set[Queue] = set()
"""Queues whose runner is in a sizeable batch. Runners leave it without LOCK, which fork holds."""

waiting_for_core: OrderedDict[Queue, Callable[[], None] | None] = OrderedDict()
"""Each with what wakes its runner, if that waits in the middle of a loop."""


def kick(queue: Queue) -> None:
    """Have a worker run `queue`, unless someone does. Needs LOCK."""
    if queue.runner is None and queue.nodes and (queue.parked_on is None or queue.parked_on.done):
        workers.request(_work, queue)
    lingering.pop(queue, None)


def linger(queue: Queue) -> None:
    """Have `queue` run soon. Needs LOCK."""
    lingering[queue] = None
    if not scheduler.tick_soon():
        kick(queue)


def kick_lingering(besides: Queue | None = None) -> None:
    """Start all work that lingers. Needs LOCK."""
    for queue in tuple(lingering):
        if queue is not besides:
            kick(queue)


@locked
def start_deferred() -> None:
    enter_deferred()
    for queue in tuple(active):
        kick(queue)


def catch_up() -> None:
    """Queue what was deferred, before a look at what the queues hold."""
    if deferred and not LOCK._is_owned():
        start_deferred()


def _tick() -> bool:
    """Start the work that lingers, unless more is pouring in. Says whether there is any work.

    Cutting a burst wherever the tick falls would make a new program, and so a new plan, each time.
    """
    for queue in tuple(lingering):
        pouring = time.perf_counter() - queue.last_burst < _BURST_SECONDS
        if not (pouring and len(queue.nodes) < _batches.MAX_NODES and scheduler.ticks_left > 1):
            kick(queue)
    return bool(active)


scheduler = Scheduler(on_tick=_tick, on_idle=cpu.release_memory)


def _work(queue: Queue) -> None:
    if defaults.queue is queue:  # or the functions in it would compute on their own executor
        defaults.queue = Queue("default")
    drive(queue)
    if scheduler.owes_idle:
        with LOCK:
            if not active:
                scheduler.tick_soon()


def _forget_function() -> None:
    """Keep what one function left on a worker from reaching the next, which may be anyone's."""
    this_thread.client = this_thread.life = None
    if not defaults.queue.idle:
        defaults.queue = Queue("default")


def drive(queue: Queue, until: Event | None = None, patience: float = math.inf) -> None:
    """Run `queue` on this thread, unless it has a runner.

    A client gives the event that it waits for, and with finite `patience` it runs only that many
    nanoseconds of built-in ops. Whatever is left goes to a worker.
    """
    token, had_core = [threading.get_ident()], False
    try:
        while True:
            if until is None:
                acquire_politely()
                try:
                    batch, cost, listeners = _step(queue, token, None, patience, had_core)
                finally:
                    LOCK.release()
            else:
                with LOCK:
                    batch, cost, listeners = _step(queue, token, until, patience, had_core)
            if waiting_for_core and len(computing) < cpu.num_threads():
                with LOCK:
                    _pass_core_on()
            if overflow:
                report()
            if following and batch:
                _probes.started(batch)
            if not batch:
                if listeners is None:
                    return
                run_callbacks(listeners, holds_queue=True)
            elif ran_ahead and len(batch) == 1 and batch[0].seq in ran_ahead:
                _adopt_outcome(batch[0])
                computing.discard(queue)
            elif (job := batch[0].job) is None:
                patience, had_core = patience - cost, cost >= HAND_OFF_NS
                threads = cpu.num_threads() - len(computing) + had_core
                in_default_mode(_batches.compute, queue, batch, threads)
                computing.discard(queue)
            elif not job.run(batch[0]):
                return  # a coroutine, which is the runner until it ends
            elif until is None and this_thread.client is not None:
                _forget_function()
            if following and batch:
                _probes.stopped(batch)
            batch = listeners = None  # a reference to a node would make its value look wanted
    except BaseException:
        with LOCK:
            if queue.runner is token:
                queue.runner = None
                queue.started = queue.finished
                computing.discard(queue)
            _pass_core_on()
            queue.advance()
            kick(queue)
        raise


def _adopt_outcome(node: Node) -> None:
    node.value, node.failure = ran_ahead[node.seq]
    node.queue.finished = node.seq


def _step(
    queue: Queue, token: object, until: Event | None, patience: float, had_core: bool
) -> tuple[list[Node] | None, float, Node | None]:
    """Settle what has finished, in order, and start what comes next. Needs LOCK.

    Returns a batch and its cost, or a node whose callbacks must run. With neither, the caller is
    not the runner, and another is on its way if one is needed.
    """
    if queue.runner is not token:
        if queue.runner is not None:
            return None, 0, None
        queue.runner, queue.parked_on = token, None
        lingering.pop(queue, None)
    nodes = queue.nodes
    while nodes:
        head = nodes[0]
        if head.seq <= queue.finished:
            if head.failure is not None:
                settle_failed(head)
            else:
                if head.parts is not None:
                    head.parts.settle(head)
                if following:
                    _probes.settled(head)
                queue.completed += not head.done
            head.done, head.inputs = True, ()
            if ran_ahead:
                ran_ahead.pop(head.seq, None)
            if head.waiters:
                head.fire()
            if head.callbacks:
                queue.advance()
                return None, 0, head
            queue.nbytes -= head.nbytes
            nodes.popleft()
            if not nodes or (
                (queue.marks or queue.admission_queue) and nodes[0].seq > queue.finished
            ):
                queue.advance()
            continue
        if until is not None and until.done:
            workers.request(_work, queue)
            break
        if (head.inputs or queue.barriers) and (blocker := _prepare(head)):
            blocker.watch(MethodType(kick, queue))
            kick(blocker.queue)
            queue.parked_on = blocker
            break
        if (queue.accounts or head.skipped_by) and head.is_effect and head.failure is None:
            head.failure = skip(head)
        if head.failure is not None:
            queue.finished = queue.started = head.seq
            continue
        if head.call is None or head.call.op.user_code:
            batch, cost, too_long = [head], 0.0, patience < math.inf
            home = head.job and head.job.home
            if home and not queue.synchronous and not home.is_this_thread:
                home.request(_work, queue)
                break
        else:
            batch, cost = _batches.choose(queue, until)
            # Only a worker writes to a body's inputs in place.
            too_long = cost > patience or bool(head.call.targets and patience < math.inf)
            if head.call.off_host:  # it may block, so it is neither for a client nor worth a core
                cost, too_long = (
                    0.0,
                    patience < math.inf and not (patience and head.call.nonblocking),
                )
        if too_long:
            workers.request(_work, queue)
            break
        if cost >= HAND_OFF_NS:
            if until is None and (
                len(computing) >= cpu.num_threads() or (had_core and waiting_for_core)
            ):
                waiting_for_core[queue] = None
                break
            computing.add(queue)
        queue.started = batch[-1].seq
        return batch, cost, None
    queue.runner = None
    return None, 0, None


def _prepare(head: Node) -> Event | None:
    """Give the head its inputs' values or their failure, or return what it must wait for."""
    barriers = head.queue.barriers
    while barriers and barriers[0][0] < head.seq:
        if not barriers[0][1].done:
            return barriers[0][1]
        barriers.popleft()
    for source in head.inputs:
        if type(source) is Node:
            break
    else:
        return None
    head.resolve_inputs()
    unresolved = [source for source in head.inputs if type(source) is Node]
    for source in reversed(unresolved):
        if not source.done:
            return source
    if unresolved:
        inherit_failure(head, unresolved)
    return None


def settle_failed(node: Node) -> None:
    """Record a node's failure, and keep its first input if it was an update. Needs LOCK."""
    if node.done:
        return
    failure, queue = node.failure, node.queue
    assert failure is not None
    if node.is_update and node.inputs and node.previous is None:
        node.previous = last_good(node.inputs[0], node)
    record(node)
    if node.parts is not None:
        node.parts.settle(node)
    if node.job is not None:
        node.job.release(node)
    if following:
        _probes.settled(node)
    if not failure.owed:
        queue.cancelled += 1
    elif node.skipped_by is not None and failure.cause is not None:
        queue.skipped += 1
    else:
        queue.failed += 1
    node.done = True


def run_callbacks(node: Node, holds_queue: bool) -> None:
    token = ambient.set(Ambient(node=node if holds_queue else None))
    try:
        while node.callbacks:
            call_back(node.callbacks.pop(0))
    finally:
        ambient.reset(token)


def call_back(callback: Callable[[], object]) -> None:
    try:
        callback()
    except (Exception, SystemExit):
        logger.exception("a done callback raised")


def _pass_core_on() -> None:
    if waiting_for_core and len(computing) < cpu.num_threads():
        queue, wake = next(iter(waiting_for_core.items()))
        if wake is None:
            # Not `kick`: even if that queue has emptied, its runner passes the core on in turn.
            workers.request(_work, queue)
        else:
            wake()
        del waiting_for_core[queue]


def yield_core(queue: Queue) -> None:
    """In the middle of a node: let a fork happen, and the queues that wait for a core go first."""
    if queue not in computing:
        return
    computing.discard(queue)
    goes_last = True
    try:
        while True:
            turn = threading.Event()
            with LOCK:
                if len(computing) < cpu.num_threads() and not (goes_last and waiting_for_core):
                    computing.add(queue)
                    return
                waiting_for_core[queue] = turn.set
                _pass_core_on()
            turn.wait()
            goes_last = False
    finally:
        with LOCK:
            waiting_for_core.pop(queue, None)
