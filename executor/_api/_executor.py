"""`Executor` and `Scope`: the public interface of a queue. Clients run this."""

import concurrent.futures
import itertools
import math
import operator
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, overload

import attrs

from .._base import LOCK, OK, Status
from .._ir import serving
from .._queues import (
    ALL_SYNCHRONOUS,
    Client,
    Event,
    Node,
    Queue,
    ScopeState,
    Ticket,
    _ambient,
    _failures,
    active,
    current_client,
    deferred,
    now,
)
from .._running import (
    ReentryError,
    _cancelling,
    aside,
    block,
    catch_up,
    closed_error,
    deadline_of,
    refuse_work,
    reserve,
    suspend,
    sync_ahead,
    wait_for,
    withdraw,
)
from . import _mapping
from ._functions import submit_function
from ._futures import Pool
from ._handle import Handle

T = TypeVar("T")

_numbers = itertools.count(1)


@attrs.frozen
class Statistics:
    """A snapshot of an executor. All but the first three count from its creation."""

    in_flight: int  # nodes queued or running
    in_flight_bytes: int  # an upper estimate of what they pin
    waiting_for_room: int  # blocked submits and reservations
    completed: int
    failed: int  # dependents of a failed node included
    cancelled: int
    skipped: int
    inline: int  # ops that ran on their caller and were never queued
    engine: int  # ops that ran in a batch without the GIL
    plain: int  # ops that were queued and ran as NumPy calls
    functions: int
    batches: int


class Executor:
    """An ordered, bounded queue of ops and functions. Executors run in parallel.

    Inside `with executor:` it is current, and on leaving it is closed.

    Args:
        name: appears in messages.
        mode: "sync" runs each node at the call, and raises its failure there.
        in_flight_limit: how many nodes may be queued or running before a submit blocks.
        in_flight_bytes: how much memory they may pin; one larger node goes alone.
        on_error: with "abort", a failure skips its client's later effects until it is delivered.
            With "continue", only its dependents fail, and anyone's read delivers it.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        mode: Literal["async", "sync"] = "async",
        in_flight_limit: int | None = 1024,
        in_flight_bytes: int | None = 2**30,
        on_error: Literal["abort", "continue"] = "abort",
    ) -> None:
        if mode not in ("async", "sync"):
            raise ValueError(f"mode must be 'async' or 'sync', not {mode!r}")
        if on_error not in ("abort", "continue"):
            raise ValueError(f"on_error must be 'abort' or 'continue', not {on_error!r}")
        self._queue = Queue(
            f"executor-{next(_numbers)}" if name is None else name,
            mode == "sync" or ALL_SYNCHRONOUS,
            _positive("in_flight_limit", in_flight_limit),
            _positive("in_flight_bytes", in_flight_bytes),
            on_error,
            executor=self,
        )

    @property
    def name(self) -> str:
        return self._queue.name

    @property
    def mode(self) -> Literal["async", "sync"]:
        return "sync" if self._queue.synchronous else "async"

    @property
    def closed(self) -> bool:
        return self._queue.closed

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{len(self._queue.nodes)} in flight"
        return f"<Executor {self.name!r}, {self.mode}, {state}>"

    @overload
    def submit(
        self, function: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **kwargs: Any
    ) -> Handle[T]: ...
    @overload
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Handle[T]: ...
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Handle[Any]:
        """Queue `function(*args, **kwargs)`.

        Handles among the arguments, also inside lists, tuples and dicts, arrive as their values.
        An argument that is a NumPy array arrives as a read-only copy, made now. A coroutine
        function runs on the caller's event loop if there is one, else on eagerly's own trio run.
        """
        return submit_function(self._queue, function, args, kwargs)

    def map(
        self, function: Callable[..., Any], /, *iterables: Iterable[Any], ahead: int | None = None
    ) -> Generator[Any, None, None]:
        """The built-in `map`, with each call submitted here before its result is asked for.

        A failure is raised in its turn. That, or abandoning the iterator, cancels the rest.

        Args:
            ahead: how many calls may be submitted and not yet yielded. By default it is
                `in_flight_limit`, or 1,024 where there is none.
        """
        if not (callable(function) and iterables):
            raise TypeError("map needs a function and at least one iterable")
        ahead = _positive("ahead", ahead) or self._queue.limit or _failures.DEFAULT_GRACE
        return _mapping.results(self._queue, function, zip(*iterables, strict=False), ahead)

    def as_pool(self) -> concurrent.futures.Executor:
        """This executor as a `concurrent.futures.Executor`, whose calls fail independently."""
        return Pool(self._queue)

    def scope(self, *, reserve: int | None = None, block: bool = True) -> "Scope":
        """Make this executor current for a block, without waiting at its end.

        Args:
            reserve: with `async with`, first await room for this many nodes, and hold it.
            block: if False, a submit to a full queue raises `QueueFullError`.
        """
        count, limit = _positive("reserve", reserve) or 0, self._queue.limit
        if limit is not None and count > limit:
            raise ValueError(f"cannot reserve {count} nodes where in_flight_limit is {limit}")
        return Scope(self._queue, count, block)

    def sync(self, timeout: float | None = None) -> None:
        """Wait for all that was submitted so far, and raise the caller's undelivered failure."""
        client, mark, through = self._so_far()
        deadline = deadline_of(timeout)
        _wait_for_mark(mark, deadline)
        self._wait_for_devices(deadline)
        self._raise_owed(client, through)

    def drain(self) -> Coroutine[Any, Any, None]:
        """`sync`, to be awaited. It raises the calling task's failures, whichever awaits it."""
        return self._drain(*self._so_far())

    async def _drain(self, client: Client, mark: Event, through: int) -> None:
        await suspend(mark)
        await self._await_devices()
        self._raise_owed(client, through)

    def _wait_for_devices(self, deadline: float | None) -> None:
        if self._queue.background and not Context().run(_devices_finish_soon, self._queue):
            wait_for(aside(_finish_on_devices, self._queue), deadline)

    async def _await_devices(self) -> None:
        if self._queue.background:
            await Handle[None]()._await(aside(_finish_on_devices, self._queue))

    def _so_far(self) -> tuple[Client, Event, int]:
        client = current_client()
        catch_up()
        with LOCK:
            return client, self._queue.mark(), now()

    def _raise_owed(self, client: Client, through: int) -> None:
        if self._queue.accounts or self._queue.superseded:
            with LOCK:
                failures = _failures.collect(self._queue, client, through)
            _failures.report()
            if failures:
                raise _failures.as_one(failures)

    def after(self, other: "Handle[Any] | Executor") -> None:
        """Hold back later nodes until a handle, or all that is now in another executor, settles.

        This only orders: it does not block, and a failure of `other` does not pass through it.
        """
        if not isinstance(other, Handle | Executor):
            raise TypeError(f"after needs a handle or an executor, not {type(other).__name__}")
        queue = self._queue
        source = other._current() if isinstance(other, Handle) else None
        catch_up()
        with LOCK:
            if queue.closed:
                raise closed_error(queue)
            event = other._queue.mark() if isinstance(other, Executor) else source
            if isinstance(event, Event) and not event.done and event.queue is not queue:
                queue.hold_back(event, now())

    @property
    def status(self) -> Status:
        """The calling client's oldest undelivered failure here, so far. It does not wait."""
        client = current_client()
        with LOCK:
            account = self._queue.accounts.get(client)
            failure = account.first if account else None
        return failure.status if failure else OK

    def clear_error(self) -> None:
        """Drop the calling client's failures here, as if they had been raised in it."""
        client = current_client()
        with LOCK:
            _failures.clear(self._queue, client)

    def statistics(self) -> Statistics:
        queue = self._queue
        with LOCK:
            return Statistics(
                in_flight=len(queue.nodes),
                in_flight_bytes=queue.pinned(),
                waiting_for_room=len(queue.admission_queue),
                completed=queue.completed + queue.inline,
                failed=queue.failed,
                cancelled=queue.cancelled,
                skipped=queue.skipped,
                inline=queue.inline,
                engine=queue.engine,
                plain=queue.plain,
                functions=queue.functions,
                batches=queue.batches,
            )

    def close(self, cancel: bool = False) -> None:
        """Refuse new work, wait for what is queued, and raise any failure that nobody has seen.

        With `cancel`, nodes that have not started are cancelled instead.
        """
        self._close(cancel, None)

    def aclose(self, cancel: bool = False) -> Coroutine[Any, Any, None]:
        """`close`, to be awaited."""
        return self._aclose(cancel, None, current_client())

    def _close(self, cancel: bool, leaving: BaseException | None) -> None:
        for mark in self._closing(cancel):
            if not _wait_for_mark(mark, None):
                break
        self._wait_for_devices(None)
        self._raise_unseen(current_client(), leaving)

    async def _aclose(self, cancel: bool, leaving: BaseException | None, client: Client) -> None:
        for mark in self._closing(cancel):
            await suspend(mark)
        await self._await_devices()
        self._raise_unseen(client, leaving)

    def _closing(self, cancel: bool) -> Iterator[Event]:
        """The events to wait for. There may be several, since running nodes may still submit."""
        refuse_work(self._queue)
        while True:
            catch_up()
            if cancel:
                _cancelling.cancel(self._queue.nodes)
            with LOCK:
                mark = self._queue.mark()
            yield mark
            if not self._queue.nodes:
                return

    def _raise_unseen(self, client: Client, leaving: BaseException | None) -> None:
        with LOCK:
            failures = _failures.collect(self._queue, client, math.inf, closing=True)
        _failures.report()
        if leaving is not None:
            _failures.add_notes(leaving, failures)
            if isinstance(leaving, SystemExit):  # whose notes Python does not print
                _failures.log(failures)
        elif failures:
            raise _failures.as_one(failures)

    def __enter__(self) -> Self:
        if self.closed:
            raise closed_error(self._queue)
        _ambient.enter(self, queue=self._queue)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._leave(error):
            with self._cancel_if_interrupted():
                self._close(False, error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._leave(error):
            with self._cancel_if_interrupted():
                await self._aclose(False, error, current_client())

    def _leave(self, error: BaseException | None) -> bool:
        """Leave a `with` block, and say whether to wait for the queue."""
        _ambient.leave(self)
        if error is None or not _is_interruption(error):
            return True
        self._abandon(error)
        return False

    @contextmanager
    def _cancel_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if _is_interruption(error):
                self._abandon(error)
            raise

    def _abandon(self, error: BaseException | None = None) -> None:
        refuse_work(self._queue)
        _cancelling.cancel(self._queue.nodes)
        # A cancellation is swallowed by its scope, and a note would be lost with it.
        if isinstance(error, KeyboardInterrupt):
            self._raise_unseen(current_client(), error)


def _wait_for_mark(mark: Event, deadline: float | None) -> bool:
    """Wait, and return True. If a handler cannot, compute the earlier nodes here instead."""
    with suppress(ReentryError):
        block(mark, deadline)
        if not (deferred and LOCK._is_owned()):
            return True
    sync_ahead(mark)
    return False


def _devices_finish_soon(queue: Queue) -> bool:
    serving.set(queue)
    return all(device.finishes_soon() for device in tuple(queue.background))


def _finish_on_devices(queue: Queue) -> None:
    serving.set(queue)
    for device in tuple(queue.background):
        device.finish()


def _is_interruption(error: BaseException) -> bool:
    """Ctrl-C or a task's cancellation, either of which must end a wait and not start one."""
    return not isinstance(error, Exception | SystemExit)


class Scope:
    """A block in which an executor is current. Made by `Executor.scope`."""

    def __init__(self, queue: Queue, reserve: int, block: bool) -> None:
        self._queue, self._reserve, self._block = queue, reserve, block
        self._since, self._until, self._open = now(), 0, 0  # when it was in use, and by how many

    def cancel(self) -> None:
        """Cancel the block's nodes that have not started, and their dependents."""

        def is_ours(node: Node) -> bool:
            return any(w.scope is self for w in node.work.chain(node.seq)) if node.work else False

        with LOCK:
            since, until = self._since, math.inf if self._open else self._until
            nodes = [node for queue in active for node in queue.between(since, until)]
        _cancelling.cancel(filter(is_ours, nodes))

    def _enter(self, ticket: Ticket | None) -> Self:
        outer = _ambient.ambient.get().work
        work = ScopeState(
            self, self._queue, outer and next(outer.chain(now()), None), self._block, ticket
        )
        self._open += 1
        _ambient.enter(self, queue=self._queue, work=work)
        return self

    def __enter__(self) -> Self:
        if self._reserve:
            raise TypeError("a scope that reserves room needs `async with`")
        return self._enter(None)

    def __exit__(self, *exc_info: object) -> None:
        inside = _ambient.leave(self)
        work = None if inside is None else inside.work
        if work is not None:
            work.ended = self._until = now()
            self._open -= 1
            if work.ticket is not None:
                withdraw(work.ticket)

    async def __aenter__(self) -> Self:
        if not self._reserve:
            return self._enter(None)
        ticket = Ticket(self._queue, self._reserve)
        try:
            await reserve(ticket)
            return self._enter(ticket)
        except BaseException:
            withdraw(ticket)
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__()


def _positive(name: str, value: int | None) -> int | None:
    if value is not None and operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, or None, not {value}")
    return value


def current_executor() -> Executor:
    """The executor that ops go to: the innermost one entered, else this thread's default."""
    queue = _ambient.current_queue()
    with LOCK:
        if queue.executor is None:
            queue.executor = Executor.__new__(Executor)
            queue.executor._queue = queue
    executor: Executor = queue.executor
    return executor


def sync(timeout: float | None = None) -> None:
    """`Executor.sync` on the current executor."""
    current_executor().sync(timeout)


def drain() -> Coroutine[Any, Any, None]:
    """`Executor.drain` on the current executor."""
    return current_executor().drain()
