"""Saying what a queue is waiting for, in a timeout's message and in `dump`. Any thread runs it."""

import gc
import sys
from collections.abc import Iterator
from traceback import walk_stack
from types import FrameType
from typing import TextIO

from .._base import locked, user_frame
from .._queues import Event, Node, Queue, awaited_by, living
from ._policy import policy


def dump(file: TextIO | None = None) -> None:
    """Print what every executor is doing or waiting for, by default to standard error.

    It waits for no work, so another thread, a debugger or a signal handler can call it.
    """
    print("\n".join(_report_all()) or "no executor is in use", file=file or sys.stderr, flush=True)


@locked
def _report_all() -> list[str]:
    queues = [queue for reference in living.copy() if (queue := reference())]
    shown = [q for q in queues if q.executor or q.nodes or q.accounts]
    shown.sort(key=lambda queue: (not queue.nodes, queue.name))
    return [line for queue in shown for line in _report(queue)]


def explain_timeout(event: Event) -> str:
    """What was waited for, and the chain of heads that it is stuck behind. Needs LOCK."""
    lines = [f"timed out waiting for {event.goal} on executor {event.queue.name!r}"]
    queues, seen = [event.queue], set()
    while queues:
        queue = queues.pop()
        if queue.nodes and queue not in seen:
            seen.add(queue)
            line, causes = _head(queue)
            lines.append(line)
            queues += [cause.queue for cause in causes]
    return "\n  ".join(lines)


def _report(queue: Queue) -> Iterator[str]:
    facts = [f"{len(queue.nodes)} in flight" if queue.nodes else "idle"]
    if queue.reserved:
        facts.append(f"{queue.reserved} reserved")
    if queue.admission_queue:
        facts.append(f"{len(queue.admission_queue)} waiting for room")
    if queue.closed:
        facts.append("closed")
    yield f"executor {queue.name!r}: {', '.join(facts)}"
    if queue.nodes:
        yield f"  {_head(queue)[0]}"
    for account in queue.accounts.values():
        failure = account.first
        yield f"  not yet delivered: {type(failure.exception).__name__} in {failure.where}"


def _head(queue: Queue) -> tuple[str, list[Event]]:
    """A sentence about the first node, and the events that it waits for."""
    head = queue.nodes[0]
    causes = [event for event in awaited_by.get(head, ()) if not event.done]
    if head.done:
        state = "is running its done callbacks"
    elif head.seq <= queue.started:
        state = "is running" + _position(head)
    else:
        causes = [event for seq, event in queue.barriers if seq < head.seq and not event.done]
        state = "is held back by `after`"
        if not causes:
            causes = [s for s in head.inputs if type(s) is Node and not s.done]
            state = "lacks an input"
        if not causes:
            lacks_core = queue in policy.waiting_for_core
            state = "waits for a free core" if lacks_core else "is about to start"
    if causes:
        state += f" and waits for {' and for '.join(map(_name, dict.fromkeys(causes)))}"
    return f"at the head: {head}; it {state}", causes


def _name(event: Event) -> str:
    return str(event) if type(event) is Node else f"{event.goal} on executor {event.queue.name!r}"


def _top_frames() -> list[FrameType]:
    """Each thread's innermost frame. Needs LOCK, so that only one caller stops the collector."""
    # Python 3.11 locks its list of threads meanwhile. A collection could run a finalizer
    # there, and so pass the GIL to a thread that then waits for that lock for ever.
    collecting = gc.isenabled()
    try:
        gc.disable()
        return list(sys._current_frames().values())
    finally:
        if collecting:
            gc.enable()


def _position(node: Node) -> str:
    """Where a running function has got to, or the device that an op is on."""
    job = node.job  # which its runner clears without LOCK
    if job is None:
        return f" on {node.call.device}" if node.call and node.call.device else ""
    for top in _top_frames():
        for frame, _ in walk_stack(top):
            if frame.f_code is job.call.__code__ and frame.f_locals.get("node") is node:
                line = user_frame(top)
                return f" (now in {line.f_code.co_name}, {line.f_code.co_filename}:{line.f_lineno})"
    return ""
