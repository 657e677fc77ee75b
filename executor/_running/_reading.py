"""Getting a source's value: waiting for it, delivering its failure, copying it to the host."""

import math
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from .._base import LOCK
from .._devices import Resident, SplitRun, transfer
from .._ir import CPU
from .._queues import Node, current_client, deliver_read, resolve
from ._jobs import aside
from ._reentry import read_ahead
from ._waiting import ReentryError, block


def wait_for(source: Any, deadline: float | None = None) -> Any:
    """The value of a source, wherever it is."""
    while type(source) is Node:
        try:
            block(source, deadline)
        except ReentryError:
            break
        source = read_settled(source)
    else:
        return source
    return read_ahead(source)


def fetch(source: Any) -> Any:
    """A source for the same value in host memory."""
    if type(source) is Resident and source.on_host is not None:
        return source.on_host
    return aside(partial(transfer, device=CPU, keep=True), source)


def read_settled(node: Node) -> Any:
    """A settled node's value, or the source that has taken its place. Delivers its failure."""
    if node.failure is None:
        return node.value
    client = current_client()
    with LOCK:
        source = resolve(node, math.inf)
        if source is not node:
            return source
        deliver_read(node, client)
    raise node.value_failure.to_raise()


def _side_by_side(tasks: list[Callable[[], None]]) -> None:
    def start(task: Callable[[], None]) -> Any:
        context = copy_context()  # with the executor that is served, and the error state
        return aside(lambda _: context.run(task), None)

    others = list(map(start, tasks[1:]))
    tasks[0]()
    for node in others:
        wait_for(node)


SplitRun.side_by_side = staticmethod(_side_by_side)
