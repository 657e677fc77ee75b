"""What is current for the caller: executor, scope, interceptors and floating-point state."""

import threading
from contextvars import Context, ContextVar
from typing import Any

import attrs
import numpy as np

from ._node import Node
from ._queue import Queue, Work


@attrs.define(eq=False)
class Ambient:
    """One record, so that dispatch reads one context variable. Never changed once current."""

    queue: Queue | None = None  # None stands for the thread's default executor
    work: Work | None = None
    interceptors: tuple[Any, ...] = ()  # innermost last
    node: Node | None = None  # the node whose user code this is
    outer: "Ambient | None" = None  # what leaving the current block restores


ambient: ContextVar[Ambient] = ContextVar("eagerly.ambient", default=Ambient())  # noqa: B039


def enter(**changes: Any) -> None:
    outer = ambient.get()
    ambient.set(attrs.evolve(outer, outer=outer, **changes))


def leave() -> None:
    ambient.set(ambient.get().outer or Ambient())


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.queue = Queue("default")


defaults = _Defaults()


def current_queue() -> Queue:
    return ambient.get().queue or defaults.queue


# NumPy keeps its error state in a context variable. Running in a copy of a context where it is
# already set takes 0.1 us, and entering `np.errstate` takes 0.9.
_silent = Context()
_silent.run(np.seterr, all="ignore")
quiet = _silent.copy
(numpy_errstate,) = _silent

lenient_errstates: list[object] = [None]
"""The last state of `numpy_errstate` that was found not to raise."""


def strict_errstate() -> dict[str, Any] | None:
    """Arguments for `np.errstate`, if the caller asked for some floating-point error to raise."""
    state = numpy_errstate.get(None)
    if state is None or state is lenient_errstates[0]:
        return None
    modes = np.geterr()
    if "raise" not in modes.values():
        lenient_errstates[0] = state
        return None
    return {error: mode if mode == "raise" else "ignore" for error, mode in modes.items()}
