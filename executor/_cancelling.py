"""Taking nodes out of their queues before they start. Any thread runs this."""

from collections import deque
from collections.abc import Callable, Iterable

from ._failures import Failure
from ._node import LOCK, Node
from ._queue import active
from ._runner import kick, run_callbacks, settle_failed


def queued_nodes() -> list[Node]:
    """Every node that has not settled, in the order of submission."""
    with LOCK:
        return sorted((node for queue in active for node in queue.nodes), key=lambda n: n.seq)


def cancel(nodes: Iterable[Node]) -> None:
    """Cancel those that have not started, and their dependents."""
    with LOCK:
        doomed = [node.whole or node for node in nodes if _is_waiting(node)]
        try:
            _cancel(doomed)
        except BaseException:
            _cancel(doomed)  # Ctrl-C must not leave waiters asleep
            raise
    for node in doomed:
        if node.callbacks:
            run_callbacks(node, holds_queue=False)


def _cancel(doomed: list[Node]) -> None:
    for node in doomed:
        node.failure = node.failure or Failure.cancelled(node)
    if any(node.has_dependents or node.parts for node in doomed):
        _add_dependents(doomed)
    _remove(doomed)


def abandon_all(outcome: Callable[[Node], Failure]) -> None:
    """In a forked child: end every node, started or not, since no thread is left to run it."""
    nodes = queued_nodes()
    for queue in active:
        queue.runner = None
        for event in (*queue.marks, *queue.line, *queue.nodes):
            event.waiters = None
        for node in queue.nodes:
            for part in node.parts.nodes if node.parts else ():
                part.waiters = None
        queue.line.clear()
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
    return node.seq > node.queue.started and not node.done


def _add_dependents(doomed: list[Node]) -> None:
    gone = set(doomed)
    for node in queued_nodes():
        if node not in gone and _is_waiting(node):
            updated = node.updated  # a write falls back on an earlier version
            inputs = (s for at, s in enumerate(node.inputs) if at not in updated)
            needed = (s.whole or s for s in inputs if type(s) is Node)
            source = next((s for s in needed if s in gone), None)
            if source is not None:
                node.failure = source.failure
                gone.add(node)
                doomed.append(node)


def _remove(doomed: list[Node]) -> None:
    for node in sorted(doomed, key=lambda node: node.seq):
        settle_failed(node)
        node.inputs = ()
        node.queue.nbytes -= node.nbytes
        node.nbytes = 0
        node.fire()
    gone = set(doomed)
    for queue in {node.queue for node in doomed}:
        if len(doomed) == 1 and doomed[0] in queue.nodes:
            queue.nodes.remove(doomed[0])
        else:
            queue.nodes = deque(node for node in queue.nodes if node not in gone)
        queue.advance()
        kick(queue)  # it may have been parked on behalf of a node that is gone
