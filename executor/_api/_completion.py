"""Waiting for several handles. Clients run this, and runners report those that settle."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

from .._base import LOCK
from .._queues import Node
from .._running import AnyOf, block, deadline_of, suspend
from ._handle import Handle

H = TypeVar("H", bound=Handle[Any])
ReturnWhen: TypeAlias = Literal["ALL_COMPLETED", "FIRST_COMPLETED", "FIRST_EXCEPTION"]


class _Arrivals(Generic[H]):
    """The part of `Completions` that nodes point to. LOCK guards it."""

    def __init__(self) -> None:
        self.ready: deque[H] = deque()
        self.pending: dict[Node, list[H]] = {}
        self.next_arrival: AnyOf | None = None

    def arrive(self, node: Node) -> None:
        self.ready.extend(self.pending.pop(node, ()))
        if self.next_arrival is not None:
            self.next_arrival.fire()


class Completions(Generic[H]):
    """Handles in the order in which they settle, for `for` and `async for`."""

    def __init__(self, handles: Iterable[H], timeout: float | None) -> None:
        self._wakers: dict[Node, Callable[[], None]] = {}
        self._deadline = deadline_of(timeout)
        self._arrivals = arrivals = _Arrivals[H]()
        for handle in {id(each): each for each in handles}.values():
            if not isinstance(handle, Handle):
                raise TypeError(f"only handles can be waited for, not {type(handle).__name__}")
            source = handle._current()
            with LOCK:
                if type(source) is not Node or source.done:
                    arrivals.ready.append(handle)
                else:
                    arrivals.pending.setdefault(source, []).append(handle)
                    source.watch(self._wakers.setdefault(source, partial(arrivals.arrive, source)))

    def __del__(self) -> None:
        for node, wake in self._wakers.items():
            node.unwatch(wake)

    def _next_arrival(self) -> AnyOf | None:
        arrivals = self._arrivals
        with LOCK:
            if arrivals.ready or not arrivals.pending:
                return None
            arrivals.next_arrival = AnyOf(arrivals.pending)
            return arrivals.next_arrival

    def _pop(self) -> H:
        return self._arrivals.ready.popleft()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> H:
        while event := self._next_arrival():
            block(event, self._deadline)
        if not self._arrivals.ready:
            raise StopIteration
        return self._pop()

    def __aiter__(self) -> Self:
        if self._deadline is not None:
            raise ValueError("`async for` takes no timeout; use the event loop's own")
        return self

    async def __anext__(self) -> H:
        await suspend(self._next_arrival())
        while event := self._next_arrival():
            await suspend(event)
        if not self._arrivals.ready:
            raise StopAsyncIteration
        return self._pop()


def as_completed(handles: Iterable[H], timeout: float | None = None) -> Completions[H]:
    """Iterate, with `for` or `async for`, over `handles` as they settle.

    `timeout` is for the whole of a `for` loop. Failures are raised only when a handle is read.
    """
    return Completions(handles, timeout)


def wait(
    handles: Iterable[H], timeout: float | None = None, return_when: ReturnWhen = "ALL_COMPLETED"
) -> tuple[set[H], set[H]]:
    """Wait for `handles`, and return those that are done and those that are not.

    Raises `TimeoutError` after `timeout` seconds. Failures are raised only when a handle is read.
    """
    handles, enough = list(handles), _stop_rule(return_when)
    for handle in Completions(handles, timeout):
        if enough(handle):
            break
    return _split(handles)


async def wait_async(
    handles: Iterable[H], return_when: ReturnWhen = "ALL_COMPLETED"
) -> tuple[set[H], set[H]]:
    """`wait`, for trio and asyncio."""
    handles, enough = list(handles), _stop_rule(return_when)
    async for handle in Completions(handles, None):
        if enough(handle):
            break
    return _split(handles)


def _stop_rule(return_when: str) -> Callable[[Handle[Any]], bool]:
    rules: dict[str, Callable[[Handle[Any]], bool]] = {
        "ALL_COMPLETED": lambda handle: False,
        "FIRST_COMPLETED": lambda handle: True,
        "FIRST_EXCEPTION": lambda handle: not handle.status.ok,
    }
    if return_when not in rules:
        raise ValueError(f"return_when must be one of {', '.join(rules)}, not {return_when!r}")
    return rules[return_when]


def _split(handles: list[H]) -> tuple[set[H], set[H]]:
    for handle in handles:
        handle._hash_by_identity()
    done = {handle for handle in handles if handle.done()}
    return done, set(handles) - done
