"""`Handle`: the client's end of a node. Any thread runs this."""

import math
import sys
from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from .._base import LOCK, OK, Code, Extended, Status, locked
from .._devices import Resident
from .._queues import Node, delegate, resolve
from .._running import (
    block,
    call_back,
    call_soon,
    cancel,
    deadline_of,
    fetch,
    read_settled,
    suspend,
    wait_for,
)

T = TypeVar("T")


if TYPE_CHECKING:
    from ._futures import AsFuture
else:
    AsFuture = Extended


class Handle(AsFuture, Generic[T]):
    """A result that may not exist yet.

    Any number of threads and tasks can wait for it, with `result()` or `await`.
    """

    __slots__ = ("__weakref__", "_source")

    _source: Any  # a value, or the node that makes it

    def _current(self) -> Any:
        """The source as of now: a value, or a pending or failed node."""
        return resolve(self._source, math.inf)

    @staticmethod
    def _present(value: Any) -> Any:
        """The value as users get it."""
        return value

    def _on_host(self) -> Any:
        """`_current`, for a reader that needs the value in host memory."""
        return self._current()

    def _check_conversion(self, how: str) -> None:
        """Called before the value is used where no tape or trace can follow it."""

    def _hash_by_identity(self) -> None:
        """Called before it goes into a set of handles."""

    def _nbytes(self) -> int:
        """How much memory the value takes, as far as is known."""
        return 0

    def result(self, timeout: float | None = None) -> T:
        """Wait for the value and return it, or raise what the node raised.

        Raises `TimeoutError` after `timeout` seconds, which stops the wait and not the work.
        """
        source, deadline = self._current(), None if timeout is None else deadline_of(timeout)
        if type(source) is Node:
            source = wait_for(source, deadline)
        if type(source) is Resident:
            source = wait_for(fetch(source), deadline)
        return self._present(source)  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, T]:
        return self._await(self._current()).__await__()

    async def _await(self, source: Any) -> T:
        if type(source) is not Node:
            await suspend(None)
        while type(source) is Node:
            await suspend(source)
            source = read_settled(source)
        if type(source) is Resident:
            return await Handle._await(self, fetch(source))
        return self._present(source)  # type: ignore[no-any-return]

    @property
    def _asyncio_future_blocking(self) -> None:
        """Not a future. asyncio asks this, in the calling task, before it wraps one in a task."""
        delegate()

    def done(self) -> bool:
        """Whether the node has settled, with a value or otherwise. It never waits."""
        source = self._current()
        return type(source) is not Node or source.done

    def cancel(self) -> bool:
        """Stop the node and its dependents, unless it has started and is no `while_loop`.

        Says whether it is cancelled.
        """
        source = self._current()
        if type(source) is not Node:
            return False
        cancel([source])
        failure = source.failure or (source.whole or source).failure
        return failure is not None and failure.status.code is Code.CANCELLED

    @property
    def status(self) -> Status:
        """How the node failed. It is `ok` while pending, and looking at it delivers nothing."""
        source = self._current()
        if type(source) is Node and source.done and source.failure is not None:
            return source.failure.status
        return OK

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(handle)` once the node settles; at once if it has.

        It runs on whichever thread settles the node and holds up the executor, so keep it short.
        What it raises is logged.
        """
        source = self._current()
        call: Callable[[], object] = partial(callback, self)
        if getattr(callback, "__module__", None) == "asyncio.tasks":  # it must run on its loop
            loop = sys.modules["asyncio"].get_running_loop()
            call = partial(call_soon, loop.call_soon_threadsafe, callback, self)
        if type(source) is Node:
            with LOCK:
                if not source.done:
                    source.callbacks = source.callbacks or []
                    source.callbacks.append(call)
                    return
        call_back(call)

    @locked
    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        """Take back `add_done_callback`, unless the node has settled. Says how many there were."""
        source = self._current()
        if type(source) is not Node or source.done or not source.callbacks:
            return 0
        calls: list[Any] = source.callbacks
        source.callbacks = [
            call
            for call in calls
            if call.args[-1] is not self or callback not in (call.func, *call.args[:-1])
        ]
        return len(calls) - len(source.callbacks)

    def cancelled(self) -> bool:
        """Whether the node has settled by being cancelled."""
        return self.status.code is Code.CANCELLED

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait, and give what `result` would raise, or None. Like `status`, it delivers nothing."""
        if type(source := self._current()) is Node:
            block(source, deadline_of(timeout))
        return self.status.exception

    def _state(self) -> str:
        if not self.done():
            return "pending"
        status = self.status
        if status.ok:
            return "done"
        if status.code is Code.CANCELLED:
            return "cancelled"
        return f"failed with {type(status.exception).__name__}"

    def __repr__(self) -> str:
        return f"<Handle {self._state()}>"
