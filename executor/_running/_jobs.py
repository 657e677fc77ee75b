"""Calling users' functions on a thread or an event loop.

A runner calls a `Job`, and an event loop's task a `CoroutineJob`.
"""

import inspect
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from types import CoroutineType
from typing import Any

from .._base import LOCK
from .._queues import Ambient, Failure, Node, Queue, ambient, current_client, loop_library, resolve
from ._runner import drive
from ._scheduler import scheduler
from ._submitting import submit
from ._waiting import coroutine_nodes
from ._workers import Home

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


_new = object.__new__


def name_of(function: Callable[..., Any]) -> str:
    function = function.func if type(function) is partial else function
    return str(getattr(function, "__name__", type(function).__name__))


class Job:
    """A plain function, which the queue's runner calls."""

    __slots__ = ("args", "context", "fences", "function", "home", "kwargs", "label", "recorders")

    home: Home | None
    recorders: frozenset[Any]  # those of the submitter
    fences: tuple[Any, ...]  # interceptors that keep tensors which those track out of the function

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function: Any = function
        self.args, self.kwargs = args, kwargs
        self.context: Any = copy_context()
        self.label: str | None = None

    @property
    def name(self) -> str:
        if self.label is None:
            self.label = name_of(self.function)
        return self.label

    @property
    def needs_this_thread(self) -> bool:
        return False

    def run(self, node: Node) -> bool:
        """Start the node, and say whether it has finished."""
        queue = node.queue
        queue.functions += 1
        try:
            value = self.context.run(self.call, node, node.inputs, None)
            if type(value) is CoroutineType:
                value.close()
                raise TypeError(
                    f"{self.name} returned a coroutine; submit the async function itself"
                )
            node.value = value
            queue.finished = node.seq
            node.job = None
        except BaseException as error:
            node.failure = _failure_of(error, node)
            queue.finished = node.seq
            del node  # the traceback leads to this frame
        return True

    def call(self, node: Node, values: Sequence[Any], queue: Queue | None) -> Any:
        inside = _new(Ambient)  # its __init__ would add a twentieth to a whole submit
        inside.queue, inside.interceptors, inside.node = queue, self.fences, node
        inside.recorders = self.recorders
        inside.work = inside.outer = inside.block = inside.below = None
        ambient.set(inside)
        if type(arguments := self.args) is tuple:
            return self.function(*arguments, **self.kwargs)
        args, kwargs = arguments.fill(values)
        try:
            return self.function(*args, **kwargs)
        finally:
            if type(self) is Job:  # a coroutine has yet to run
                arguments.write_back()

    def release(self, node: Node) -> None:
        """Let go of the function and its arguments, but not its name. Needs LOCK."""
        self.label = self.name
        self.function = self.args = self.kwargs = self.context = self.home = None
        self.recorders, self.fences = frozenset(), ()
        coroutine_nodes.discard(node)


def _failure_of(error: BaseException, node: Node) -> Failure:
    """Keep the traceback's lines, and let go of its locals, except in the mode for debugging."""
    failure, traceback = Failure.raised(error, node), error.__traceback__
    while traceback is not None and not node.queue.synchronous:
        # Clearing a generator's frame would close it, and an error may have passed through one.
        if not traceback.tb_frame.f_code.co_flags & _RESUMABLE:
            with suppress(RuntimeError):  # it is still running
                traceback.tb_frame.clear()
        traceback = traceback.tb_next
    return failure


class CoroutineJob(Job):
    """An async function. Its task holds the queue, and no thread, until it ends."""

    __slots__ = ("_thread", "loop")

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__(function, args, kwargs)
        library = None if scheduler.is_this_thread else loop_library()
        self.loop: Any = None  # the client's; None stands for the scheduler's
        self._thread = threading.get_ident()
        if library == "trio":
            self.loop = sys.modules["trio"].lowlevel.current_trio_token()
        elif library is not None:
            self.loop = sys.modules["asyncio"].get_running_loop()

    @property
    def needs_this_thread(self) -> bool:
        if self.loop is None:
            return scheduler.is_this_thread
        if self._thread != threading.get_ident():
            return False
        if not hasattr(self.loop, "run_sync_soon"):
            return not self.loop.is_closed()
        lowlevel = sys.modules["trio"].lowlevel
        return bool(lowlevel.in_trio_run() and lowlevel.current_trio_token() is self.loop)

    def run(self, node: Node) -> bool:
        loop: Any = self.loop or scheduler.wait_for_token()
        guard = _NodeGuard(self, node)
        node.queue.functions += 1
        node.queue.runner = self
        if loop is None:  # no thread can be started
            import trio

            self.context.run(trio.run, self.main, node)
            return False
        with suppress(RuntimeError):  # the loop has ended
            if hasattr(loop, "run_sync_soon"):
                loop.run_sync_soon(guard.start_on_trio)
            else:
                loop.call_soon_threadsafe(guard.start_on_asyncio, loop)
        return False

    async def main(self, node: Node) -> None:
        try:
            # The loop's default executor may be the very one that this node is holding.
            arguments, coroutine = self.args, self.call(node, node.inputs, Queue("default"))
            try:
                node.value = await coroutine
            finally:
                if type(arguments) is not tuple:
                    arguments.write_back()
        except BaseException as error:
            if _is_cancellation(error):
                self.abandon(node)
                raise
            self._end(node, _failure_of(error, node))
        else:
            self._end(node, None)

    def abandon(self, node: Node) -> None:
        """End a started node that its loop will never finish."""
        if node.queue.runner is self:
            self._end(node, Failure.cancelled(node, "was cancelled with its event loop"))

    def _end(self, node: Node, failure: Failure | None) -> None:
        with LOCK:
            if node.queue.runner is not self:  # abandoned already
                return
            self.release(node)
            node.failure = failure
            node.queue.finished = node.seq
            node.queue.runner = None
        drive(node.queue, node, patience=0)


class _NodeGuard:
    """Held only by an event loop. If that ends too soon, this is freed and cancels the node."""

    def __init__(self, job: CoroutineJob, node: Node) -> None:
        self._job, self._node, self._armed = job, node, True

    def __del__(self) -> None:
        if self._armed:
            self._job.abandon(self._node)

    def start_on_trio(self) -> None:
        job, spawn = self._job, sys.modules["trio"].lowlevel.spawn_system_task
        with suppress(RuntimeError):  # the run is ending
            spawn(job.main, self._node, name=job.name, context=job.context)
            self._armed = False  # trio runs every task to its end

    def start_on_asyncio(self, loop: Any) -> None:
        job = self._job
        self._task = loop.create_task(job.main(self._node), name=job.name, context=job.context)
        # asyncio holds tasks only weakly, and leaves them pending when it closes. It holds a timer
        # until that is cancelled or the loop closes, and either lets go of this guard.
        timer = weakref.ref(loop.call_later(math.inf, id, self))
        self._task.add_done_callback(lambda _: (handle := timer()) and handle.cancel())


def _is_cancellation(error: BaseException) -> bool:
    """Whether the loop is cancelling this task, as opposed to the function failing."""
    library = loop_library()
    if isinstance(error, GeneratorExit) or library is None:
        return True
    if library == "asyncio":
        asyncio = sys.modules["asyncio"]
        return isinstance(error, asyncio.CancelledError) and asyncio.current_task().cancelling() > 0
    cancelled = sys.modules["trio"].Cancelled
    if isinstance(error, BaseExceptionGroup):
        return error.split(cancelled)[1] is None
    return isinstance(error, cancelled)


class _Inputs:
    """Arguments that are just the node's inputs."""

    def fill(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        return values, {}

    def write_back(self) -> None:
        pass


def aside(function: Callable[[Any], Any], source: Any) -> Node:
    """Call `function` with a source's value, on a queue of its own that nothing else holds up."""
    job, current = Job(function, _Inputs(), {}), ambient.get()
    job.home, job.recorders, job.fences = None, current.recorders, ()
    queue, inputs = Queue("device", on_error="continue"), (resolve(source, math.inf),)
    submit(node := Node(queue, current_client(), current.work, inputs, 0, None, job))
    return node
