"""Waiting for an event, by blocking a thread or by awaiting. Clients run this."""

import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain
from typing import Any

from .._base import LOCK, DeadlockError
from .._queues import (
    Event,
    Node,
    Queue,
    _probes,
    ambient,
    awaited_by,
    defaults,
    deferred,
    loop_library,
)
from ._explaining import explain_timeout
from ._policy import policy
from ._runner import PATIENCE_NS, catch_up, drive, kick, kick_lingering, workers

# Lock waits cannot be interrupted on Windows, and elsewhere miss a signal that comes just before.
_POLL_SECONDS = 0.1

coroutine_nodes: set[Node] = set()
"""The pending ones, to notice when a thread would block the event loop that one of them needs."""


class ReentryError(DeadlockError):
    """The wait needs eagerly code to go on that this very thread is in the middle of."""

    def __init__(self) -> None:
        super().__init__(
            "this wait could never end: it is made by a signal's handler or a finalizer, which has "
            "interrupted the work that it waits for; use `result` or `sync`, or wait afterwards"
        )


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
    if LOCK._is_owned():
        raise ReentryError
    queue, record = event.queue, _probes.logs and _probes.waiting(event, "blocked")
    try:
        if deadline is None and not queue.synchronous and type(event) is not AnyOf:
            if len(policy.lingering) > (queue in policy.lingering):
                with LOCK:
                    kick_lingering(besides=queue)
            drive(queue, event, PATIENCE_NS)
        if not event.done:
            _sleep_until(event, deadline)
    finally:
        if record:
            record.end = _probes.clock()


def _sleep_until(event: Event, deadline: float | None) -> None:
    inside = ambient.get().node
    signal = threading.Lock()  # guards nothing: `wake` releases it
    signal.acquire()

    def wake() -> None:
        if signal.locked():
            signal.release()

    try:
        _begin(event, wake, inside, blocking=True)
        if inside is None:
            _refuse_reentry(event)
        _poll(event, signal, inside, deadline)
    finally:
        _end(event, wake, inside)


def _poll(event: Event, signal: Any, inside: Node | None, deadline: float | None) -> None:
    while not event.done:
        left = _POLL_SECONDS if deadline is None else deadline - time.monotonic()
        if workers.cannot_spawn and deadline is None and workers.run_on_caller():
            continue
        if signal.acquire(timeout=min(max(left, 0), _POLL_SECONDS)):
            return
        with LOCK:
            if event.done:
                return
            if left <= 0:
                raise TimeoutError(explain_timeout(event))
            _refuse_deadlock(event, inside, blocking=True)
            event.queue.advance()  # these two repair what a second Ctrl-C may have cut short
            kick(event.queue)
            policy.end_slice()  # this wait may be a coroutine's, which blocks the scheduler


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
    if library == "trio":
        flag = module.Event()
        wake = partial(call_soon, module.lowlevel.current_trio_token().run_sync_soon, flag.set)
    else:
        loop = module.get_running_loop()
        future = loop.create_future()
        wake = partial(call_soon, loop.call_soon_threadsafe, _set_once, future)
    inside, record = ambient.get().node, _probes.logs and _probes.waiting(event, "awaiting")
    try:
        _begin(event, wake, inside, blocking=False)
        if not event.done:
            await (flag.wait() if library == "trio" else future)
    finally:
        _end(event, wake, inside)
        if record:
            record.end = _probes.clock()


def call_soon(schedule: Callable[..., object], *args: object) -> None:
    try:  # noqa: SIM105
        schedule(*args)
    except RuntimeError:
        pass  # the loop has ended, and the waiter with it


def _set_once(future: Any) -> None:
    if not future.done():
        future.set_result(None)


def _begin(event: Event, wake: Callable[[], None], inside: Node | None, blocking: bool) -> None:
    catch_up()
    with LOCK:
        if event.done:
            return
        _refuse_deadlock(event, inside, blocking)
        if inside is not None:
            awaited_by.setdefault(inside, []).append(event)
        event.watch(wake)
        if policy.lingering:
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

    if (culprit := _find_obstacle(event, needs_caller)) is None:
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


def _refuse_reentry(event: Event) -> None:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not drive.__code__:
        frame = frame.f_back
    with LOCK:
        if frame is not None and _find_obstacle(event, lambda node: is_run_here(node.queue)):
            raise ReentryError


def is_run_here(queue: Queue) -> bool:
    return queue.runner == [threading.get_ident()]


def _find_obstacle(event: Event, matches: Callable[[Node], bool]) -> Node | None:
    """A matching node that must finish first, if each way for `event` to happen has one."""
    found = None
    for alternative in event.events if isinstance(event, AnyOf) else (event,):
        if (found := next(filter(matches, prerequisites([alternative])), None)) is None:
            break
    return found


def prerequisites(events: list[Event]) -> Iterator[Node]:
    """The nodes that must finish before all of `events` can happen. Needs LOCK."""
    searched: dict[object, int] = {}
    while events:
        event = events.pop()
        queue, start = event.queue, searched.get(event.queue, 0)
        if event.done or (last := event.horizon()) <= start:
            continue
        searched[queue] = last
        events += [barrier for seq, barrier in queue.barriers if seq < last]
        for node in chain(queue.nodes, [x for x in tuple(deferred) if x.queue is queue]):
            if node.seq > last:
                break
            if node.seq > start:
                yield node
                events += [source for source in node.inputs if type(source) is Node]
                events += awaited_by.get(node, ())
