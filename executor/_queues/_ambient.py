"""What is current for the caller: executor, scope, interceptors and floating-point state.

Any thread runs this.
"""

import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

import attrs

from ._node import Node
from ._queue import Queue, ScopeState


@attrs.define(eq=False)
class Ambient:
    """One record, so that dispatch reads one context variable. Never changed once current."""

    queue: Queue | None = None  # None stands for the thread's default executor
    work: ScopeState | None = None
    interceptors: tuple[Any, ...] = ()  # innermost last
    node: Node | None = None  # the node whose user code this is
    recorders: frozenset[Any] = frozenset()  # the tapes that were entered, in the stack or not
    outer: "Ambient | None" = None  # what leaving the current block restores
    block: "Block | None" = None  # how this differs from `outer`
    below: "Ambient | None" = None  # caches the result of `peeled`

    def peeled(self) -> "Ambient":
        """The same without its innermost interceptor."""
        interceptors = self.interceptors[:-1]
        self.below = Ambient(self.queue, self.work, interceptors, self.node, self.recorders)
        return self.below


Stack: TypeAlias = tuple[Any, ...]
Block: TypeAlias = tuple[object, Callable[[Stack], Stack] | None, dict[str, Any]]
"""The arguments of `enter`."""

_DEFAULT = Ambient()


class _NotInherited(threading.local):
    """Stands in for a context variable, and ignores the value that its thread was started with."""

    def __init__(self, variable: ContextVar[Ambient]) -> None:
        self._variable, self.set, self.reset = variable, variable.set, variable.reset
        self._inherited = (getattr(threading.current_thread(), "_context", None) or {}).get(
            variable
        )

    def get(self) -> Ambient:
        current = self._variable.get()
        return _DEFAULT if current is self._inherited else current


ambient: ContextVar[Ambient] = ContextVar("eagerly.ambient", default=_DEFAULT)
if getattr(sys.flags, "thread_inherit_context", False):
    ambient = _NotInherited(ambient)  # type: ignore[assignment]

open_recorders: set[Any] = set()
"""The tapes and accumulators whose blocks are open, on any thread."""

looping_node: ContextVar[Node | None] = ContextVar("eagerly.looping_node", default=None)
"""While a node that has a loop in it is computed, that node."""


def enter(
    owner: object = None, restack: Callable[[Stack], Stack] | None = None, /, **changes: Any
) -> None:
    """Open a block. One that users open has an `owner`, since they may leave it out of order.

    `restack` gives its interceptors from those around it, and `changes` are its other fields.
    """
    ambient.set(_within(ambient.get(), (owner, restack, changes)))


def _within(outer: Ambient, block: Block) -> Ambient:
    owner, restack, changes = block
    interceptors = outer.interceptors if restack is None else restack(outer.interceptors)
    recorders = outer.recorders | {owner} if owner in open_recorders else outer.recorders
    inner = Ambient(outer.queue, outer.work, interceptors, outer.node, recorders, outer, block)
    for name in changes:
        setattr(inner, name, changes[name])
    return inner


def leave(owner: object = None) -> Ambient | None:
    """Close the innermost block of `owner`, and give what was current just inside it.

    Blocks that were opened after it, as by a generator's caller, stay open. Nothing changes if the
    block belongs to another thread or task.
    """
    inside = ambient.get()
    later: list[Block] = []
    while (rest := inside.outer) is not None and (block := inside.block) is not None:
        if block[0] is owner:
            while later:
                rest = _within(rest, later.pop())
            ambient.set(rest)
            return inside
        later.append(block)
        inside = rest
    return None


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.queue = Queue("default")


defaults = _Defaults()


def is_observed(current: Ambient) -> bool:
    """Whether ops must be shown to an interceptor, or to a tape that is open somewhere else."""
    return bool(current.interceptors or (open_recorders and open_recorders - current.recorders))


def current_queue() -> Queue:
    return ambient.get().queue or defaults.queue
