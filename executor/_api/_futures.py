"""Handles and executors as `concurrent.futures` knows them.

Clients make futures, and whichever thread settles a node completes its future.
"""

import concurrent.futures
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

from .._base import LOCK, CancelledError, ClosedError, extend
from .._devices import Resident
from .._queues import Client, Life, Node, Queue, current_client, deliver_read, logger
from .._running import Home, block, fetch, name_of
from ._functions import submit_function
from ._handle import Handle

T = TypeVar("T")
P = ParamSpec("P")


class _Watched(Future[T]):
    """A future that notices when its exception is taken."""

    def _taken(self) -> None:
        raise NotImplementedError

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        try:
            return super().result()
        finally:
            del self  # the traceback leads to this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error is not None:
            self._taken()
        return error


class HandleFuture(_Watched[T]):
    """Reading it is a read of the handle by the client that asked for it, whoever does so."""

    def __init__(self, handle: Handle[T]) -> None:
        super().__init__()
        self._client, self._present = current_client(), handle._present
        self._failed: Node | None = None
        # A plain handle on the present source, which a later write to a tensor leaves alone.
        self._handle: Handle[Any] | None = Handle()
        source = handle._on_host()
        self._handle._source = source = fetch(source) if type(source) is Resident else source
        if type(source) is Node:
            self._handle.add_done_callback(self._settle)
        else:
            self._handle = None
            self.set_result(self._present(source))

    def _settle(self, handle: Handle[Any]) -> None:
        node, self._handle = handle._source, None
        if node.failure is None:
            self.set_result(self._present(node.value))
        elif isinstance(node.failure.exception, CancelledError) and not node.failure.owed:
            super().cancel()
            self.set_running_or_notify_cancel()  # or `wait` would not count it as done
        else:
            self._failed = node
            self.set_exception(node.value_failure.to_raise())

    def cancel(self) -> bool:
        handle = self._handle
        return super().cancel() if handle is not None and handle.cancel() else self.cancelled()

    def running(self) -> bool:
        handle = self._handle
        return handle is not None and handle._source.seq <= handle._source.queue.started

    def _taken(self) -> None:
        assert self._failed is not None
        with LOCK:
            deliver_read(self._failed, self._client)


@extend(Handle)
class AsFuture:
    __slots__ = ()

    def as_future(self: "Handle[Any]") -> Future[Any]:  # type: ignore[misc]
        """A `concurrent.futures.Future` of the present value. Cancelling it cancels the node.

        Taking its exception delivers the failure to the client that calls this.
        """
        return HandleFuture(self)


class _Unseen:
    """Logs an exception when it is dropped. On every future, a `__del__` could swallow a Ctrl-C."""

    def __init__(self, error: BaseException) -> None:
        self.error: BaseException | None = error

    def __del__(self) -> None:
        if self.error is not None:
            logger.error("a future failed and nobody saw it", exc_info=self.error)


class _PoolFuture(_Watched[T]):
    """It alone has its function's exception, so one that nobody takes is logged."""

    _unseen: _Unseen | None = None

    def _taken(self) -> None:
        if (unseen := self._unseen) is not None:
            unseen.error = self._unseen = None


class _Task:
    """What the pool queues. It does not fail, so its executor has nothing to skip or to report."""

    def __init__(self, call: partial[Any]) -> None:
        self.__name__ = name_of(call)
        self.call, self.future = call, _PoolFuture[Any]()
        self.claim = threading.Lock()  # taken for good by whichever runs or drops it first

    def __call__(self) -> None:
        if not (self.claim.acquire(blocking=False) and self.future.set_running_or_notify_cancel()):
            return
        try:
            value = self.call()
        except BaseException as error:
            # Ctrl-C, on a synchronous executor, is for the caller.
            interrupted = isinstance(error, KeyboardInterrupt) and _on_main_thread()
            self.future._unseen = None if interrupted else _Unseen(error)
            self.future.set_exception(error)
            if interrupted:
                raise
        else:
            self.future.set_result(value)

    def drop(self, handle: object = None) -> None:
        """Cancel the future, unless it has run."""
        if self.claim.acquire(blocking=False):
            self.future.cancel()
            self.future.set_running_or_notify_cancel()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Pool(concurrent.futures.Executor):
    """An executor with the interface of `concurrent.futures`. Made by `Executor.as_pool`."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._life = queue, Life()
        self._client = Client(self._life)  # so that no failure of a submitter's skips these nodes
        self._handles: dict[Future[Any], Handle[None]] = {}  # until their nodes settle
        self._home: Home | None = Home()  # None once it is shut down

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue a call, with its arguments as they are. It blocks while the executor is full."""
        if (home := self._home) is not None:
            task = _Task(partial(fn, *args, **kwargs))
            handle = submit_function(self._queue, task, (), {}, self._client, home)
            self._handles[task.future] = handle
            handle.add_done_callback(partial(self._settled, task))
            task.future.add_done_callback(self._free_slot)
            if self._home or not task.future.cancel():  # it may have been shut during the wait
                return task.future
        raise ClosedError("this pool has been shut down; make another with `as_pool`")

    def _settled(self, task: _Task, handle: Handle[None]) -> None:
        task.drop()  # the executor may have cancelled the node
        del self._handles[task.future]

    def _free_slot(self, future: Future[Any]) -> None:
        if future.cancelled() and (handle := self._handles.get(future)):
            handle.cancel()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new calls, and wait for this pool's own. The executor stays open."""
        self._home = None
        pending = self._handles.copy()
        for future in reversed(pending) if cancel_futures else ():
            future.cancel()
        for handle in pending.values() if wait else ():
            block(handle._source)
