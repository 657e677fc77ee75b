"""Which containers the pending functions can change directly, so that a copy would go stale.

A function is taken to reach its arguments, what it is bound to, its cells, and the globals and
attributes that its code names. Clients run this, and LOCK guards it.
"""

import dis
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import takewhile
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType
from typing import Any
from weakref import WeakKeyDictionary

import attrs

from .._base import children, is_container, is_library, locked
from .._queues import Queue, active, ambient

_MAX_OBJECTS = 256  # that are looked into for one function


@attrs.define
class _Reach:
    """That of one queue's functions."""

    last: dict[int, int] = attrs.Factory(dict)  # by a container's id, the last node to reach it
    scanned: int = 0  # the seq of the last node that was looked at
    size_when_pruned: int = 0
    function: tuple[int, list[int]] = (0, [])  # the id of that node's function, and what it reaches


_reaches = WeakKeyDictionary[Queue, _Reach]()


@locked
def is_shared(container: Any) -> bool:
    """Whether another pending function can reach `container`. Each is looked at only once."""
    caller = ambient.get().node
    for queue in tuple(active):
        seq = _up_to_date(queue).last.get(id(container), 0)
        is_pending = seq > queue.finished and queue.nodes and seq >= queue.nodes[0].seq
        if is_pending and (caller is None or caller.seq != seq):
            return True
    return False


@locked
def share(container: Any) -> None:
    """Note that any function that is pending now may get `container` itself."""
    for queue in tuple(active):
        if queue.nodes:
            _up_to_date(queue).last[id(container)] = queue.nodes[-1].seq


def _up_to_date(queue: Queue) -> _Reach:
    reach = _reaches.get(queue) or _reaches.setdefault(queue, _Reach())
    if len(reach.last) > _MAX_OBJECTS + 2 * reach.size_when_pruned:
        reach.last = {key: seq for key, seq in reach.last.items() if seq > queue.finished}
        reach.size_when_pruned = len(reach.last)
    new = takewhile(lambda node: node.seq > reach.scanned, reversed(queue.nodes))
    for node in reversed(list(new)):
        job: Any = node.job
        if job is not None and (function := job.function) is not None:
            direct = getattr(job.args, "direct", ())
            if id(function) != reach.function[0] or reach.scanned <= queue.finished or direct:
                reach.function = 0 if direct else id(function), _reached([function, *direct])
            reach.last.update(dict.fromkeys(reach.function[1], node.seq))
        else:
            reach.function = 0, []
        reach.scanned = node.seq
    return reach


def _reached(roots: list[Any]) -> list[int]:
    found = [id(root) for root in roots]
    seen: dict[int, Any] = {}
    names, namespaces, pending = {"__call__"}, list[Any](), roots[:_MAX_OBJECTS]
    while pending and len(seen) < _MAX_OBJECTS:
        if id(item := pending.pop()) not in seen:
            seen[id(item)] = item
            pending += _parts_of(item, names, namespaces)
        if not pending:
            named = (each[name] for each in namespaces for name in names & each.keys())
            pending = [each for each in named if id(each) not in seen]
    return found + [key for key, item in seen.items() if is_container(type(item))]


def _parts_of(item: Any, names: set[str], namespaces: list[Any]) -> Iterable[Any]:
    """What `item` leads to. Attributes wait in `namespaces` until some code names them."""
    kind = type(item)
    if kind is partial:
        return item.func, *item.args, *item.keywords.values()
    if kind in (MethodType, BuiltinMethodType, MethodWrapperType):
        return item.__self__, getattr(item, "__func__", None)
    if kind is FunctionType:
        parts = [*(item.__defaults__ or ())]
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # it has not been assigned yet
                parts.append(cell.cell_contents)
        if not is_library(item.__globals__.get("__name__") or ""):
            loaded, attributes = _names_in(item.__code__)
            names |= attributes
            parts += map(item.__globals__.get, loaded)
        return parts
    if not is_library(kind.__module__):
        namespaces += (vars(base) for base in kind.__mro__ if not is_library(base.__module__))
        with suppress(AttributeError):
            namespaces.append(object.__getattribute__(item, "__dict__"))
    if issubclass(kind, list | tuple | dict) and len(item) < _MAX_OBJECTS:
        return [each for each in (children(item) or {}).values() if is_container(type(each))]
    return ()


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that `code` loads, and its other names, with those of the code inside it."""
    loaded = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    others = set(code.co_names)
    for inner in map(_names_in, [each for each in code.co_consts if type(each) is CodeType]):
        loaded, others = loaded | inner[0], others | inner[1]
    return loaded, others
