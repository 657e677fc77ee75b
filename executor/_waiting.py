"""Waiting for an event, by blocking a thread or by awaiting. Clients run this."""

import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import sniffio

from ._ambient import ambient
from ._node import LOCK, Event, Node
from ._runner import PATIENCE_NS, drive, kick, kick_lingering, lingering
from ._status import DeadlockError
from ._workers import workers

# Lock waits cannot be interrupted on Windows, and elsewhere miss a signal that comes just before.
_SLICE_SECONDS = 0.1

coroutine_nodes: set[Node] = set()
"""Those that are pending. A thread that blocks may be the one whose loop they need."""

_awaited_by: dict[Node, list[Event]] = {}
"""What the user code of running nodes waits for."""


class AnyOf(Event):
    """Fired by its owner when one of `events` happens."""

    __slots__ = ("events",)

    def __init__(self, events: Collection[Event]) -> None:
        super().__init__(next(iter(events)).queue, 0)
        self.events = events


def deadline_of(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def block(event: Event, deadline: float | None = None) -> None:
    """Return when `event` has happened, or raise `TimeoutError` at `deadline`."""
    queue, inside = event.queue, ambient.get().node
    if event.done:
        return
    if deadline is None and not queue.synchronous and type(event) is not AnyOf:
        if len(lingering) > (queue in lingering):
            with LOCK:
                kick_lingering(besides=queue)
        drive(queue, event, PATIENCE_NS)
        if event.done:
            return
    signal = threading.Lock()
    signal.acquire()

    def wake() -> None:
        if signal.locked():
            signal.release()

    try:
        _begin(event, wake, inside, blocking=True)
        while not event.done:
            left = _SLICE_SECONDS if deadline is None else deadline - time.monotonic()
            if workers.short_handed and deadline is None and workers.stand_in():
                continue
            if signal.acquire(timeout=min(max(left, 0), _SLICE_SECONDS)):
                return
            with LOCK:
                if left <= 0 and not event.done:
                    head = f"; it is at {queue.nodes[0]}" if queue.nodes else ""
                    raise TimeoutError(f"timed out waiting on executor {queue.name!r}{head}")
                _refuse_deadlock(event, inside, blocking=True)
                queue.advance()  # these two mend what a second Ctrl-C may have cut short
                kick(queue)
    finally:
        _end(event, wake, inside)


def run_for_caller(node: Node) -> None:
    """Run a synchronous executor's node here, as a wait by whatever node is calling."""
    inside = ambient.get().node
    try:
        if inside is not None:
            _begin(node, _do_nothing, inside, blocking=True)
        drive(node.queue, node)
    finally:
        _end(node, _do_nothing, inside)
    block(node)


def _do_nothing() -> None:
    pass


async def suspend(event: Event | None) -> None:
    """Await `event` under trio or asyncio. Other tasks get a turn even if it has happened."""
    on_trio = sniffio.current_async_library() == "trio"
    if event is None or event.done:
        await (sys.modules["trio"].lowlevel.checkpoint() if on_trio else _asyncio().sleep(0))
        return
    if on_trio:
        trio = sys.modules["trio"]
        flag, call_soon = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
    else:
        flag, call_soon = _asyncio().Event(), _asyncio().get_running_loop().call_soon_threadsafe

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has ended, and the waiter with it
            call_soon(flag.set)

    inside = ambient.get().node
    try:
        _begin(event, wake, inside, blocking=False)
        if not event.done:
            await flag.wait()
    finally:
        _end(event, wake, inside)


def _asyncio() -> Any:
    return sys.modules["asyncio"]  # importing it ourselves would slow every program's start


def _begin(event: Event, wake: Callable[[], None], inside: Node | None, blocking: bool) -> None:
    with LOCK:
        if event.done:
            return
        _refuse_deadlock(event, inside, blocking)
        if inside is not None:
            _awaited_by.setdefault(inside, []).append(event)
        event.watch(wake)
        kick_lingering()


def _end(event: Event, wake: Callable[[], None], inside: Node | None) -> None:
    if inside is None and event.done:
        return
    with LOCK:
        event.unwatch(wake)
        if inside is not None and event in _awaited_by.get(inside, ()):
            _awaited_by[inside].remove(event)
            if not _awaited_by[inside]:
                del _awaited_by[inside]


def _refuse_deadlock(event: Event, inside: Node | None, blocking: bool) -> None:
    if inside is None and not (blocking and coroutine_nodes):
        return

    def needs_caller(node: Node) -> bool:
        return node is inside or (blocking and node.job is not None and node.job.needs_this_thread)

    culprit = None
    for alternative in event.events if isinstance(event, AnyOf) else (event,):
        culprit = _find_prerequisite(alternative, needs_caller)
        if culprit is None:
            return
    if culprit is inside:
        raise DeadlockError(
            f"this wait could never end: it is made by {culprit}, for something that is queued "
            "behind that node; use another executor"
        )
    raise DeadlockError(
        f"this wait could never end: it blocks the event loop that has to run {culprit}; "
        "use `await`"
    )


def _find_prerequisite(event: Event, matches: Callable[[Node], bool]) -> Node | None:
    """A matching node among all those that must finish before `event` can happen."""
    searched: dict[object, int] = {}
    events = [event]
    while events:
        event = events.pop()
        queue, start = event.queue, searched.get(event.queue, 0)
        if event.done or (last := event.horizon()) <= start:
            continue
        searched[queue] = last
        events += [barrier for seq, barrier in queue.barriers if seq < last]
        for node in queue.nodes:
            if node.seq > last:
                break
            if node.seq > start:
                if matches(node):
                    return node
                events += [source for source in node.inputs if type(source) is Node]
                events += _awaited_by.get(node, ())
    return None
