"""Running a queue: one runner at a time takes nodes from its head, runs them and settles them.

A runner is a worker thread, or a client that would otherwise block. Nodes stay in the queue until
they have settled, so when Ctrl-C stops a client, a worker carries on from wherever it stopped.
"""

import math
import threading
from collections.abc import Callable
from functools import partial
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
from ._policy import policy
from ._scheduler import Timer, scheduler
from ._workers import Workers

PATIENCE_NS = 250e6
"""How much work a waiting client takes on. Ctrl-C has to wait for the batch in hand."""

_LINGER_SECONDS = 0.001
# While lingers follow each other this closely, a look at this interval is cheaper than a wakeup for
# each: that costs the submit a system call, and trio a second turn.
_STAY_AWAKE_SECONDS = 0.002
_SLICE_SECONDS = 0.01  # for which a loop keeps a core that another queue wants
_KEEP_MEMORY_SECONDS = 0.1

_owes_memory = False  # the pool of buffers was due to be released while a queue had work


def kick(queue: Queue) -> None:
    """Have a worker run `queue`, unless someone does. Needs LOCK."""
    if queue.runner is None and queue.nodes and (queue.parked_on is None or queue.parked_on.done):
        workers.request(queue)
    policy.stop_lingering(queue)


def linger(queue: Queue) -> None:
    """Have `queue` run once it has had a moment, from now, to gather more nodes. Needs LOCK."""
    until = scheduler.now() + _LINGER_SECONDS
    if _linger_timer.start(until):
        policy.linger(queue, until)
    else:
        kick(queue)


def kick_lingering(besides: Queue | None = None, now: float = math.inf) -> None:
    """Start the queues whose linger is over at `now`, by default all. Needs LOCK."""
    for queue in policy.lingered(now):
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


@locked
def _end_lingers() -> None:
    kick_lingering(now=(now := scheduler.now()))
    if policy.lingering:
        _linger_timer.set(min(policy.lingering.values()))
    elif now < policy.last_linger + _STAY_AWAKE_SECONDS:
        _linger_timer.set(now + _STAY_AWAKE_SECONDS)
    _memory_timer.set(now + _KEEP_MEMORY_SECONDS)


def _release_memory() -> None:
    global _owes_memory
    with LOCK:
        _owes_memory = bool(active)
    if not _owes_memory:
        cpu.release_memory()


def _work(queue: Queue) -> None:
    if defaults.queue is queue:  # or the functions in it would compute on their own executor
        defaults.queue = Queue("default")
    drive(queue)
    if _owes_memory and not active:
        with LOCK:
            _memory_timer.start(scheduler.now() + _KEEP_MEMORY_SECONDS)


workers = Workers(_work)
_linger_timer, _memory_timer = Timer(_end_lingers), Timer(_release_memory)
_slice_timer = Timer(locked(policy.end_slice))


def _forget_function() -> None:
    """Give the worker's next function a new client and an empty default executor."""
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
                    batch, cost, settled = _step(queue, token, None, patience, had_core)
                    if policy.waiting_for_core:
                        _share_cores()
                finally:
                    LOCK.release()
            else:
                with LOCK:
                    batch, cost, settled = _step(queue, token, until, patience, had_core)
                    if policy.waiting_for_core:
                        _share_cores()
            if overflow and queue not in policy.computing:  # a fork holds LOCK and waits for those
                report()
            if following and batch:
                _probes.started(batch)
            if not batch:
                if settled is None:
                    return
                run_callbacks(settled, holds_queue=True)
            elif ran_ahead and len(batch) == 1 and batch[0].seq in ran_ahead:
                _adopt_outcome(batch[0])
                policy.release_core(queue)
            elif (job := batch[0].job) is None:
                patience, had_core = patience - cost, cost >= HAND_OFF_NS
                threads = cpu.num_threads() - len(policy.computing) + had_core
                in_default_mode(_batches.compute, queue, batch, threads)
                policy.release_core(queue)
            elif not job.run(batch[0]):
                return  # a coroutine, which is the runner until it ends
            elif until is None and this_thread.client is not None:
                _forget_function()
            if following and batch:
                _probes.stopped(batch)
            batch = settled = job = None  # a reference would count as a handle on a value
    except BaseException:
        with LOCK:
            if queue.runner is token:
                queue.runner = None
                queue.started = queue.finished
                policy.release_core(queue)
            _share_cores()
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
        policy.stop_lingering(queue)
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
            workers.request(queue)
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
                home.request(partial(_work, queue))
                break
        else:
            batch, cost = _batches.choose(queue, until)
            # Only a worker writes to a body's inputs in place.
            too_long = cost > patience or bool(head.call.targets and patience < math.inf)
            if head.call.off_host:  # it may block, so it is neither for a client nor worth a core
                cost = 0.0
                too_long = patience < math.inf and not (patience and head.call.nonblocking)
        if too_long:
            workers.request(queue)
            break
        if cost >= HAND_OFF_NS:
            if until is None and not policy.may_compute(had_core):
                policy.wait_for_core(queue)
                break
            policy.take_core(queue, head.call is not None and head.call.loops)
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
        _call_all_back(node)
    finally:
        ambient.reset(token)


def _call_all_back(node: Node) -> None:
    while node.callbacks:
        call_back(node.callbacks.pop(0))


def call_back(callback: Callable[[], object]) -> None:
    try:
        callback()
    except (Exception, SystemExit):
        logger.exception("a done callback raised")


def _share_cores() -> None:
    """Pass a free core on, and limit the time that a loop keeps one from others. Needs LOCK."""
    if waiter := policy.next_for_core():
        queue, wake = waiter
        if wake is None:
            # Not `kick`: even if that queue has emptied, its runner passes the core on in turn.
            workers.request(queue)
        else:
            wake()
        policy.stop_waiting(queue)
    if policy.is_loop_in_the_way() and not _slice_timer.start(scheduler.now() + _SLICE_SECONDS):
        policy.end_slice()  # there is no clock, so the loop gives way after each turn


def yield_core(queue: Queue) -> None:
    """In the middle of a loop: let a fork happen, and the queues that wait for a core go first."""
    policy.release_core(queue)
    had_core = True
    try:
        while True:
            turn = threading.Event()
            with LOCK:
                if policy.may_compute(had_core):
                    policy.take_core(queue, loops=True)
                    _share_cores()
                    return
                policy.wait_for_core(queue, turn.set)
                _share_cores()
            turn.wait()
            had_core = False
    except BaseException:
        with LOCK:
            policy.stop_waiting(queue)
        raise
