"""Users' functions as nodes: their arguments, and calling them on a thread or an event loop."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from types import CoroutineType, FunctionType
from typing import Any

import attrs
import numpy as np

from . import _nest, _runner
from ._ambient import Ambient, ambient
from ._clients import current_client, loop_library
from ._failures import Failure
from ._handle import Handle
from ._node import LOCK, Node
from ._queue import Queue
from ._status import DeadlockError
from ._submitting import submit
from ._waiting import loop_nodes

_PLAIN_DATA = frozenset({int, float, str, bytes, bool, type(None)})


@attrs.frozen
class _Input:
    """Stands for a handle among the arguments until its value exists."""

    position: int
    present: Callable[[Any], Any]


def submit_function(
    queue: Queue, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Handle[Any]:
    if type(function) is FunctionType:  # `inspect` takes a fifth of a whole submit
        is_async = bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    elif callable(function):
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    else:
        raise TypeError(f"submit needs a function, and got {type(function).__name__}")
    inputs, nbytes = (), 0
    if kwargs or not _PLAIN_DATA.issuperset(map(type, args)):
        args, kwargs, inputs, nbytes = _snapshot(args, kwargs)
    job = (CoroutineJob if is_async else Job)(function, args, kwargs)
    node = Node(queue, current_client(), ambient.get().work, inputs, nbytes, None, job)
    if job.loop_thread is None:
        submit(node)
    elif queue.synchronous:
        raise DeadlockError(
            "a synchronous executor would block the event loop that has to run this coroutine; "
            "await it directly"
        )
    else:
        submit(node)
        with LOCK:
            if job.context is not None:
                loop_nodes.add(node)
    handle: Handle[Any] = Handle()
    handle._source = node
    return handle


def _snapshot(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any, int]:
    """Fix the arguments as they are now: handles by their sources, and arrays by copying."""
    inputs: list[Any] = []
    sizes = []

    def take(handle: Handle[Any]) -> _Input:
        inputs.append(handle._current())
        sizes.append(handle._nbytes())
        return _Input(len(inputs) - 1, handle._present)

    def fix(argument: Any) -> Any:
        if type(argument) is not np.ndarray:
            return _nest.replace(argument, Handle, take)
        sizes.append(argument.nbytes)
        frozen = argument.copy("K")
        frozen.flags.writeable = False  # a write would be lost, so make it an error
        return frozen

    fixed = tuple(map(fix, args)), {name: fix(value) for name, value in kwargs.items()}
    return *fixed, tuple(inputs), sum(sizes)


class Job:
    """A plain function, which the queue's runner calls."""

    __slots__ = ("args", "context", "function", "kwargs", "label")

    loop_thread: int | None = None  # the thread of the client's loop, if the job needs one

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function: Any = function
        self.args, self.kwargs = args, kwargs
        self.context: Any = copy_context()
        self.label: str | None = None

    @property
    def name(self) -> str:
        if self.label is None:
            function = self.function.func if type(self.function) is partial else self.function
            self.label = getattr(function, "__name__", type(function).__name__)
        return self.label

    def run(self, node: Node) -> bool:
        """Start the node, and say whether it has finished."""
        queue = node.queue
        queue.functions += 1
        try:
            value = self.context.run(self._call, node, None)
            if type(value) is CoroutineType:
                value.close()
                raise TypeError(
                    f"{self.name} returned a coroutine; submit the async function itself"
                )
            node.value = value
            queue.finished = node.seq
            node.job = None
        except BaseException as error:
            node.failure = Failure.raised(error, node)
            queue.finished = node.seq
        return True

    def _call(self, node: Node, queue: Queue | None) -> Any:
        ambient.set(Ambient(queue, None, (), node))
        args, kwargs, values = self.args, self.kwargs, node.inputs
        if values:
            args, kwargs = _nest.replace(
                (args, kwargs), _Input, lambda slot: slot.present(values[slot.position])
            )
        return self.function(*args, **kwargs)

    def release(self, node: Node) -> None:
        """Let go of the function and its arguments, but not its name. Needs LOCK."""
        self.label = self.name
        self.function = self.args = self.kwargs = self.context = None
        loop_nodes.discard(node)


class CoroutineJob(Job):
    """An async function. Its task holds the queue, and no thread, until it ends."""

    __slots__ = ("loop", "loop_thread")

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__(function, args, kwargs)
        library = loop_library()
        self.loop: Any = None
        self.loop_thread = threading.get_ident() if library else None
        if library == "trio":
            self.loop = sys.modules["trio"].lowlevel.current_trio_token()
        elif library is not None:
            self.loop = sys.modules["asyncio"].get_running_loop()

    def run(self, node: Node) -> bool:
        node.queue.functions += 1
        node.queue.runner = self
        task, loop = _Task(self, node), self.loop or _runner.scheduler.token()
        try:
            if loop is None:  # no thread can be started
                import trio

                self.context.run(trio.run, task.run)
            elif hasattr(loop, "run_sync_soon"):
                loop.run_sync_soon(task.start_on_trio)
            else:
                loop.call_soon_threadsafe(task.start_on_asyncio, loop)
        except RuntimeError:
            task.abandon()
        return False


class _Task:
    """Held only by the event loop, so that a loop which ends without running it cannot lose it."""

    def __init__(self, job: CoroutineJob, node: Node) -> None:
        self._job, self._node, self._ended = job, node, False

    def start_on_trio(self) -> None:
        try:
            spawn = sys.modules["trio"].lowlevel.spawn_system_task
            spawn(self.run, name=self._job.name, context=self._job.context)
        except RuntimeError:  # the run is ending
            self.abandon()

    def start_on_asyncio(self, loop: Any) -> None:
        task = loop.create_task(self.run(), name=self._job.name, context=self._job.context)
        _asyncio_tasks.add(task)
        task.add_done_callback(_asyncio_tasks.discard)
        task.add_done_callback(lambda _: self.abandon())  # if cancelled before its first step

    async def run(self) -> None:
        job, node = self._job, self._node
        try:
            # The loop's default executor may be the very one that this node is holding.
            node.value = await job._call(node, Queue("default"))
        except BaseException as error:
            if _is_cancellation(error):
                self.abandon()
                raise
            node.failure = Failure.raised(error, node)
        self._end()

    def abandon(self) -> None:
        if not self._ended:
            self._node.failure = Failure.cancelled(self._node, "was cancelled with its event loop")
            self._end()

    __del__ = abandon

    def _end(self) -> None:
        self._ended = True
        with LOCK:
            self._job.release(self._node)
        _runner.resume(self._node)


_asyncio_tasks: set[object] = set()  # asyncio holds its tasks only weakly


def _is_cancellation(error: BaseException) -> bool:
    """Whether the loop is cancelling this task, as opposed to the function failing."""
    library = loop_library()
    if isinstance(error, GeneratorExit) or library is None:
        return True
    if library == "asyncio":
        asyncio = sys.modules["asyncio"]
        return isinstance(error, asyncio.CancelledError) and asyncio.current_task().cancelling()
    cancelled = sys.modules["trio"].Cancelled
    if isinstance(error, BaseExceptionGroup):
        return error.split(cancelled)[1] is None
    return isinstance(error, cancelled)
