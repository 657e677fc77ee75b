"""Who is calling: a thread or, inside an event loop, a task. Any thread runs this."""

import sys
import threading
import weakref
from contextvars import ContextVar
from typing import Any

import sniffio


class Client:
    """The owner of failures. It has ended once its task is done or its `Life` is freed."""

    __slots__ = ("__weakref__", "_life", "accounts", "catches", "max_catches")

    def __init__(self, life: object) -> None:
        self._life = weakref.ref(life)
        self.accounts: dict[Any, Any] = {}  # of its undelivered failures, by queue
        self.catches: list[tuple[int, int]] = []  # a failed node's seq, and when that was delivered
        self.max_catches = 16

    @property
    def ended(self) -> bool:
        life: Any = self._life()
        if life is None:
            return True
        if isinstance(life, Life):
            return False
        return bool(life.done() if hasattr(life, "done") else life.coro.cr_frame is None)


class Life:
    """Marks the lifetime of a client that is no task. A thread keeps its own in local storage."""


class _ThreadState(threading.local):
    client: Client | None = None
    life: Life | None = None


this_thread = _ThreadState()
_task_clients: weakref.WeakKeyDictionary[Any, Client] = weakref.WeakKeyDictionary()
_delegator: ContextVar[Client] = ContextVar("eagerly.delegator")


def loop_library() -> str | None:
    """The name of the library whose event loop is running on this thread, if one is."""
    if sniffio.thread_local.name == "trio":
        return "trio"
    # Asking sniffio about asyncio costs 1 us outside a loop, and importing asyncio far more.
    get_loop = getattr(sys.modules.get("_asyncio"), "_get_running_loop", None)
    return "asyncio" if get_loop is not None and get_loop() is not None else None


def current_client() -> Client:
    # Both libraries install these hooks while they run, and this is the cheapest thing to ask.
    task = None if sys.get_asyncgen_hooks()[0] is None else _current_task()
    if task is not None:
        client = _task_clients.get(task)
        if client is None:
            client = _task_clients[task] = _delegator_of(task) or Client(task)
        return client
    client = this_thread.client
    if client is None:
        this_thread.life = Life()
        client = this_thread.client = Client(this_thread.life)
    return client


def delegate() -> None:
    """Let the tasks that asyncio now makes, only to await a handle, share the caller's client."""
    _delegator.set(current_client())


def _delegator_of(task: Any) -> Client | None:
    coroutine = task.get_coro() if hasattr(task, "get_coro") else None
    is_wrapper = getattr(coroutine, "__name__", None) == "_wrap_awaitable"
    return _delegator.get(None) if is_wrapper else None


def _current_task() -> Any:
    """None in a loop's callback or signal handler."""
    library = loop_library()
    if library != "trio":
        return library and sys.modules["asyncio"].current_task()
    lowlevel = sys.modules["trio"].lowlevel
    return lowlevel.current_task() if lowlevel.in_trio_task() else None
