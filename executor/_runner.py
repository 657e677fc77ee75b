"""Running a queue: one runner at a time takes nodes from its head, runs them and settles them.

A runner is a worker thread, or a client that would otherwise block. Nodes stay in the queue until
they have settled, so when Ctrl-C stops a client, a worker carries on from wherever it stopped.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType

from . import _batches, cpu
from ._ambient import Ambient, ambient, defaults
from ._call import HAND_OFF_NS
from ._clients import end_thread_client
from ._failures import Failure, logger, overflow, record, report, skip_reason
from ._node import LOCK, Event, Node, resolve
from ._queue import Queue, active
from ._scheduler import Scheduler
from ._workers import workers

PATIENCE_NS = 250e6
"""How much work a waiting client takes on. Ctrl-C has to wait for the batch in hand."""

lingering: dict[Queue, None] = {}
"""Queues that wait a moment for more nodes, so as to run them as one batch."""

computing: set[Queue] = set()
"""Queues whose runner is in a sizeable batch. Runners leave it without LOCK, which fork holds."""

waiting_for_core: OrderedDict[Queue, None] = OrderedDict()


def kick(queue: Queue) -> None:
    """Have a worker run `queue`, unless someone does. Needs LOCK."""
    if queue.runner is None and queue.nodes:
        workers.request(_work, queue)
    lingering.pop(queue, None)


def linger(queue: Queue) -> None:
    """Have `queue` run soon. Needs LOCK."""
    lingering[queue] = None
    if not scheduler.tick_soon():
        kick(queue)


def kick_lingering(besides: Queue | None = None) -> bool:
    """Start all work that lingers, and say whether there is any work. Needs LOCK."""
    for queue in tuple(lingering):
        if queue is not besides:
            kick(queue)
    return bool(active)


scheduler = Scheduler(on_tick=kick_lingering, on_idle=cpu.release_memory)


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
    end_thread_client()
    if not defaults.queue.idle:
        defaults.queue = Queue("default")


def drive(queue: Queue, until: Event | None = None, patience: float = math.inf) -> None:
    """Run `queue` on this thread, unless it has a runner.

    A client gives the event that it waits for, and with finite `patience` it runs only that many
    nanoseconds of built-in ops. Whatever is left goes to a worker.
    """
    token = object()
    try:
        with LOCK:
            if queue.runner is not None:
                _pass_core_on()
                return
            queue.runner = token
            lingering.pop(queue, None)
        _run(queue, until, patience)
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


def _run(queue: Queue, until: Event | None, patience: float) -> None:
    had_core = False
    while True:
        with LOCK:
            listeners = _settle(queue)
            batch, cost = _take(queue, until, patience, had_core) if listeners is None else ([], 0)
            if not batch and listeners is None:
                queue.runner = None
            if waiting_for_core:
                _pass_core_on()
        if overflow:
            report()
        if listeners is not None:
            run_callbacks(listeners, holds_queue=True)
            continue
        if not batch:
            return
        job, had_core = batch[0].job, queue in computing
        if job is None:
            patience -= cost
            try:
                _batches.compute(queue, batch, cpu.num_threads() - len(computing) + had_core)
            except Exception as error:
                if until is not None:
                    raise  # perhaps by a signal handler, so a worker tries again
                _fail_batch(batch, error)
            computing.discard(queue)
        elif job.run(batch[0]):
            if until is None:
                _forget_function()
        else:
            return  # a coroutine, which is the runner until it ends
        batch = []  # a reference to a node would make its value look wanted


def _fail_batch(batch: list[Node], error: Exception) -> None:
    """After a fault in a back end, since running the batch again would never end."""
    failure = Failure.raised(error, batch[0])
    for node in batch:
        node.failure = failure
    batch[0].queue.finished = batch[-1].seq


def _take(
    queue: Queue, until: Event | None, patience: float, had_core: bool
) -> tuple[list[Node], float]:
    """Start the next batch. If this runner cannot, see to it that another will."""
    while queue.nodes:
        head = queue.nodes[0]
        if until is not None and until.done:
            break
        blocker = _prepare(head) if head.inputs or queue.barriers else None
        if blocker is not None:
            blocker.watch(MethodType(kick, queue))
            kick(blocker.queue)
            return [], 0
        if head.is_effect and head.failure is None and (cause := skip_reason(head)):
            head.failure = Failure.aborted(head, cause)
        if head.failure is not None:
            queue.finished = queue.started = head.seq
            if _settle(queue) is not None:
                break  # it has callbacks, which cannot run under LOCK
            continue
        if head.call is None or head.call.op.user_code:
            if patience < math.inf:
                break
            batch, cost = [head], 0.0
        else:
            batch, cost = _batches.choose(queue, until)
            if cost > patience:
                break
            if cost >= HAND_OFF_NS:
                crowded = len(computing) >= cpu.num_threads() or (had_core and waiting_for_core)
                if crowded and until is None:
                    waiting_for_core[queue] = None
                    return [], 0
                computing.add(queue)
        queue.started = batch[-1].seq
        return batch, cost
    if queue.nodes:
        workers.request(_work, queue)
    return [], 0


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
    head.inputs = tuple([resolve(source, head.seq) for source in head.inputs])
    for source in head.inputs:
        if type(source) is Node:
            if not source.done:
                return source
            head.failure = source.failure
            break
    return None


def _settle(queue: Queue) -> Node | None:
    """Settle finished nodes in order. Stops at, and returns, one whose callbacks must run."""
    nodes = queue.nodes
    while nodes and nodes[0].seq <= queue.finished:
        node = nodes[0]
        if node.failure is not None:
            settle_failed(node)
        node.inputs = ()
        node.done = True
        if node.waiters:
            node.fire()
        if node.callbacks:
            return node
        queue.nbytes -= node.nbytes
        queue.completed += node.failure is None
        nodes.popleft()
    if queue.marks or queue.line or not nodes:
        queue.advance()
    return None


def settle_failed(node: Node) -> None:
    """Record a node's failure, and keep its first input in case it was an update. Needs LOCK."""
    if node.done:
        return
    failure, queue = node.failure, node.queue
    assert failure is not None
    if node.inputs and node.call is not None:
        source = resolve(node.inputs[0], node.seq)
        node.previous = source
        if type(source) is Node and source.failure is failure:
            if source.is_update:
                node.previous = source.previous
            else:
                source.previous = None  # or a chain of dependents would pin one another
    record(node)
    if node.job is not None:
        node.job.release(node)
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
        # Not `kick`: even if that queue has emptied, its runner passes the core on in turn.
        workers.request(_work, next(iter(waiting_for_core)))
        waiting_for_core.popitem(last=False)
