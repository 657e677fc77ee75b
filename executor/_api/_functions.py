"""Submitting a user's function. Clients run this."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .._base import LOCK, DeadlockError
from .._queues import Client, Node, Queue, ambient, current_client
from .._running import CoroutineJob, Home, Job, coroutine_nodes, submit
from ._arguments import PLAIN_DATA, Arguments
from ._handle import Handle


def submit_function(
    queue: Queue,
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    client: Client | None = None,
    home: Home | None = None,
) -> Handle[Any]:
    """Queue a call for `client`, by default the caller. With a `home`, it runs on that thread."""
    if type(function) is FunctionType:  # `inspect` takes a fifth of a whole submit
        is_async = bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    elif callable(function):
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    else:
        raise TypeError(f"submit needs a function, and got {type(function).__name__}")
    inputs: tuple[Any, ...] = ()
    nbytes = 0
    for argument in (*args, *kwargs.values()) if kwargs else args:
        if type(argument) not in PLAIN_DATA:
            fixed = Arguments(args, kwargs)
            args, inputs, nbytes, fixed.inputs = fixed, tuple(fixed.inputs), fixed.nbytes, []
            kwargs = {}
            break
    job = (CoroutineJob if is_async else Job)(function, args, kwargs)
    current = ambient.get()
    job.home, job.recorders, job.fences = home, current.recorders, ()
    if current.interceptors:
        job.fences = tuple(
            [each.fence() for each in current.interceptors if hasattr(each, "fence")]
        )
    node = Node(queue, client or current_client(), current.work, inputs, nbytes, None, job)
    if type(args) is not tuple:
        for array in args.pinned:
            node.note_base(array)
    if not is_async:
        submit(node)
    elif queue.synchronous and job.needs_this_thread:
        raise DeadlockError(
            "a synchronous executor (by its mode, or by EAGERLY_SYNC) would block the event loop "
            "that has to run this coroutine; await it directly"
        )
    else:
        submit(node)
        with LOCK:
            if job.context is not None:
                coroutine_nodes.add(node)
    handle: Handle[Any] = Handle()
    handle._source = node
    return handle
