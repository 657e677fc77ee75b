"""Waiting for an event, by blocking a thread or by awaiting. Clients run this."""

import sys
import threading
import time
import types
from collections.abc import Callable, Collection, Generator
from functools import partial
from typing import Any

from . import _probes
from ._ambient import ambient, defaults
from ._clients import loop_library
from ._explaining import explain_timeout
from ._node import LOCK, Event, Node, awaited_by
from ._queue import Queue
from ._runner import PATIENCE_NS, drive, kick, kick_lingering, lingering
from ._status import DeadlockError
from ._workers import workers

# Lock waits cannot be interrupted on Windows, and elsewhere miss a signal that comes just before.
_SLICE_SECONDS = 0.1

coroutine_nodes: set[Node] = set()
"""Those that are pending. A thread that blocks may be the one whose loop they need."""


class AnyOf(Event):
    """Fired by its owner when one of `events` happens."""

    __slots__ = ("events",)

    def __init__(self, events: Collection[Event]) -> None:
        super().__init__(next(iter(events)).queue, 0)
        self.events = events

    @property
    def goal(self) -> str:
        return "the next of several handles"


def deadline_of(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def block(event: Event, deadline: float | None = None) -> None:
    """Return when `event` has happened, or raise `TimeoutError` at `deadline`."""
    if event.done:
        return
    queue, record = event.queue, _probes.logs and _probes.waiting(event, "blocked")
    try:
        if deadline is None and not queue.synchronous and type(event) is not AnyOf:
            if len(lingering) > (queue in lingering):
                with LOCK:
                    kick_lingering(besides=queue)
            drive(queue, event, PATIENCE_NS)
        if not event.done:
            _sleep_until(event, deadline)
    finally:
        if record:
            record.end = _probes.clock()


def _sleep_until(event: Event, deadline: float | None) -> None:
    queue, inside = event.queue, ambient.get().node
    signal = threading.Lock()  # guards nothing: `wake` releases it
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
                if event.done:
                    return
                if left <= 0:
                    raise TimeoutError(explain_timeout(event))
                _refuse_deadlock(event, inside, blocking=True)
                queue.advance()  # these two mend what a second Ctrl-C may have cut short
                kick(queue)
    finally:
        _end(event, wake, inside)


def run_for_caller(node: Node) -> None:
    """Run a synchronous executor's node here, as a wait by whatever node is calling."""
    inside, default = ambient.get().node, defaults.queue
    try:
        if node.queue is default and (node.call is None or node.call.op.user_code):
            defaults.queue = Queue("default")  # or its code would compute on the queue it holds
        if inside is not None:
            _begin(node, _do_nothing, inside, blocking=True)
        drive(node.queue, node)
    finally:
        defaults.queue = default
        _end(node, _do_nothing, inside)
    block(node)


def _do_nothing() -> None:
    pass


async def suspend(event: Event | None) -> None:
    """Await `event` under trio or asyncio. Other tasks get a turn even if it has happened."""
    library = loop_library()
    if library is None:
        raise RuntimeError("eagerly can be awaited only under trio or asyncio")
    module = sys.modules[library]  # importing it ourselves would slow every program's start
    if event is None or event.done:
        await (module.lowlevel.checkpoint() if library == "trio" else module.sleep(0))
        return
    wake: Callable[[], None]
    if library == "trio":
        flag = module.Event()
        wake = partial(_call_soon, module.lowlevel.current_trio_token().run_sync_soon, flag.set)
    else:
        flag = _Wakeup(module.get_running_loop())
        wake = flag.set
    inside, record = ambient.get().node, _probes.logs and _probes.waiting(event, "awaiting")
    try:
        _begin(event, wake, inside, blocking=False)
        if not event.done:
            await flag.wait()
    finally:
        _end(event, wake, inside)
        if record:
            record.end = _probes.clock()


def _call_soon(schedule: Callable[..., object], *args: object, **kwargs: object) -> None:
    try:  # noqa: SIM105
        schedule(*args, **kwargs)
    except RuntimeError:
        pass  # the loop has ended, and the waiter with it


class _Wakeup:
    """As much of a future as an asyncio task needs. Any thread may set it.

    A real future would have to be set on its loop, which costs the waiter one more turn.
    """

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._resume: Any = None
        self._is_set = False
        self._cancelled: tuple[object, ...] | None = None
        self._asyncio_future_blocking = True

    @types.coroutine
    def wait(self) -> Generator[Any, None, None]:
        yield self

    def set(self) -> None:
        self._is_set = True
        if (resume := self._resume) is not None:
            callback, context = resume
            # Whichever of two such calls comes first resumes the task; Ctrl-C can cause a second.
            _call_soon(self._loop.call_soon_threadsafe, self._fire, callback, context=context)

    def _fire(self, callback: Callable[[object], None]) -> None:
        if self._resume is not None:
            self._resume = None
            callback(self)

    def get_loop(self) -> Any:
        return self._loop

    def add_done_callback(self, callback: Callable[[object], None], *, context: object) -> None:
        self._resume = callback, context
        if self._is_set:
            self.set()

    def cancel(self, msg: object = None) -> bool:
        self._cancelled = () if msg is None else (msg,)
        self.set()
        return True

    def result(self) -> None:
        if self._cancelled is not None:
            raise sys.modules["asyncio"].CancelledError(*self._cancelled)


def _begin(event: Event, wake: Callable[[], None], inside: Node | None, blocking: bool) -> None:
    with LOCK:
        if event.done:
            return
        _refuse_deadlock(event, inside, blocking)
        if inside is not None:
            awaited_by.setdefault(inside, []).append(event)
        event.watch(wake)
        if lingering:
            kick_lingering()


def _end(event: Event, wake: Callable[[], None], inside: Node | None) -> None:
    if inside is None and event.done:
        return
    with LOCK:
        event.unwatch(wake)
        if inside is not None and event in awaited_by.get(inside, ()):
            awaited_by[inside].remove(event)
            if not awaited_by[inside]:
                del awaited_by[inside]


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
                events += awaited_by.get(node, ())
    return None
