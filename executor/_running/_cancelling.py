"""Taking nodes out of their queues before they start, and stopping loops. Any thread runs this."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from .._base import LOCK
from .._queues import Failure, Node, Queue, active, ran_ahead
from ._runner import catch_up, kick, run_callbacks, settle_failed


def queued_nodes() -> list[Node]:
    """Every node that has not settled, in the order of submission."""
    catch_up()
    with LOCK:
        return sorted((node for queue in active for node in queue.nodes), key=lambda n: n.seq)


def cancel(nodes: Iterable[Node]) -> None:
    """Cancel those that have not started, and their dependents. A loop stops after its turn."""
    catch_up()
    interrupts_us = LOCK._is_owned()  # so the queues must not change: the runner will remove them
    released: list[object] = []  # so that the finalizers of arguments run without LOCK
    with LOCK:
        wholes = dict.fromkeys(node.whole or node for node in nodes if not node.done)
        doomed = list(filter(_is_waiting, wholes))
        for node in (*doomed, *filter(_is_looping, wholes)):
            node.failure = node.failure or Failure.cancelled(node)
        if interrupts_us:
            return
        try:
            _cancel(doomed, released)
        except BaseException:
            _cancel(doomed, released)  # Ctrl-C must not leave waiters asleep
            raise
    for node in doomed:
        if node.callbacks:
            run_callbacks(node, holds_queue=False)


def _cancel(doomed: list[Node], released: list[object]) -> None:
    _add_dependents(doomed)
    released += [copy.copy(node.job) for node in doomed if node.job is not None]
    _remove(doomed)


def abandon_all(outcome: Callable[[Node], Failure]) -> None:
    """In a forked child: end every node, started or not, since no thread is left to run it."""
    nodes = queued_nodes()
    for queue in active:
        queue.runner = None
        for event in (*queue.marks, *queue.admission_queue, *queue.nodes):
            event.waiters = None
        for node in queue.nodes:
            for part in node.parts.nodes if node.parts else ():
                part.waiters = None
        queue.admission_queue.clear()
        queue.barriers.clear()
    for node in nodes:
        if node.call is not None and node.seq <= node.queue.finished and node.failure is None:
            if node.parts is not None:
                node.parts.settle(node)
            node.done = True  # there is no going back, as it may have overwritten its inputs
        elif not node.done:
            node.failure = outcome(node)
    _remove(nodes)


def _is_waiting(node: Node) -> bool:
    return node.seq > node.queue.started and not node.done and node.seq not in ran_ahead


def _is_looping(node: Node) -> bool:
    return node.call is not None and node.call.loops and node.seq > node.queue.finished


def _add_dependents(doomed: list[Node]) -> None:
    gone = set(doomed)
    for source in doomed:
        for node in _dependents_of(source):
            updated = node.updated  # a write falls back on an earlier version
            inputs = (s for at, s in enumerate(node.inputs) if at not in updated)
            needs_it = any(type(s) is Node and (s.whole or s) is source for s in inputs)
            if needs_it and node not in gone and _is_waiting(node):
                node.failure = source.failure
                doomed.append(node)
                gone.add(node)


def _dependents_of(whole: Node) -> Iterator[Node]:
    for source in (whole, *(whole.parts.nodes if whole.parts else ())):
        link = source.dependents
        while link is not None:
            seq, queue, link = link
            if (at := queue.index(seq)) is not None:
                yield queue.nodes[at]


def _remove(doomed: list[Node]) -> None:
    by_queue = defaultdict[Queue, set[Node]](set)
    for node in sorted(doomed, key=lambda node: node.seq):
        settle_failed(node)
        node.inputs = ()
        node.queue.nbytes -= node.nbytes
        node.nbytes = 0
        node.fire()
        by_queue[node.queue].add(node)
    for queue, gone in by_queue.items():
        if 64 * len(gone) > len(queue.nodes):
            queue.nodes = deque(node for node in queue.nodes if node not in gone)
        else:
            for node in gone:
                if (at := queue.index(node.seq)) is not None:
                    del queue.nodes[at]
        queue.parked_on = None  # that may have been on behalf of a node that is gone
        queue.advance()
        kick(queue)
