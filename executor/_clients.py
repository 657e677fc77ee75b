"""Who is calling: a thread or, inside an event loop, a task."""

import sys
import threading
import weakref
from contextvars import ContextVar
from typing import Any

import sniffio


class Client:
    """The owner of failures. It lives as long as the object that it watches."""

    __slots__ = ("__weakref__", "_life")

    def __init__(self, life: object) -> None:
        self._life = weakref.ref(life)

    @property
    def ended(self) -> bool:
        life: Any = self._life()
        if life is None:
            return True
        if isinstance(life, _Life):
            return False
        return bool(life.done() if hasattr(life, "done") else life.coro.cr_frame is None)


class _Life:
    """Held only by a thread's local storage, which Python clears when the thread ends."""


class _ThreadState(threading.local):
    client: Client | None = None
    life: _Life | None = None


this_thread = _ThreadState()
_task_clients: weakref.WeakKeyDictionary[Any, Client] = weakref.WeakKeyDictionary()
_principal: ContextVar[Client] = ContextVar("eagerly.principal")


def loop_library() -> str | None:
    """The name of the library whose task is running, if one is."""
    # Both install these hooks while they run, and looking costs a tenth of asking sniffio.
    if sys.get_asyncgen_hooks()[0] is None:
        return None
    try:
        return sniffio.current_async_library()
    except sniffio.AsyncLibraryNotFoundError:
        return None


def current_client() -> Client:
    task = None if sys.get_asyncgen_hooks()[0] is None else _current_task()
    if task is not None:
        client = _task_clients.get(task)
        if client is None:
            client = _task_clients[task] = _principal_of(task) or Client(task)
        return client
    client = this_thread.client
    if client is None:
        this_thread.life = _Life()
        client = this_thread.client = Client(this_thread.life)
    return client


def end_thread_client() -> None:
    """Make whatever this thread does next a new client."""
    this_thread.client = this_thread.life = None


def delegate() -> None:
    """Let the tasks that asyncio now makes, only to await a handle, speak for the caller."""
    _principal.set(current_client())


def _principal_of(task: Any) -> Client | None:
    coroutine = task.get_coro() if hasattr(task, "get_coro") else None
    is_wrapper = getattr(coroutine, "__name__", None) == "_wrap_awaitable"
    return _principal.get(None) if is_wrapper else None


def _current_task() -> Any:
    library = loop_library()
    if library == "asyncio":
        return sys.modules["asyncio"].current_task()
    if library == "trio" and sys.modules["trio"].lowlevel.in_trio_task():
        return sys.modules["trio"].lowlevel.current_task()
    return None
