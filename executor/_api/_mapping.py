"""`Executor.map`. The thread that iterates runs this."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

from .._base import locked
from .._queues import Client, Life, Queue, deliver
from .._running import cancel
from ._functions import submit_function
from ._handle import Handle


def results(
    queue: Queue, function: Callable[..., Any], calls: Iterator[tuple[Any, ...]], ahead: int
) -> Generator[Any, None, None]:
    # The calls have a client of their own, or the failure of one that is ahead would skip what the
    # loop's body submits for the results before it.
    life = Life()
    client = Client(life)
    window = deque[Handle[Any]]()
    try:
        while True:
            try:
                arguments = next(calls, None)
                if arguments is None:
                    break
                window.append(submit_function(queue, function, arguments, {}, client))
            except Exception:
                yield from _flush(window)  # the error comes in its turn
                raise
            yield from _flush(window, leaving=ahead - 1)
        yield from _flush(window)
    finally:
        cancel([handle._source for handle in window])
        for handle in window:
            handle.add_done_callback(_discard)


def _take(window: deque[Handle[Any]]) -> Any:
    value = window[0].result()  # if this raises, it stays, to be cancelled with the rest
    window.popleft()
    return value


def _flush(window: deque[Handle[Any]], leaving: int = 0) -> Iterator[Any]:
    """Results in order, until at most `leaving` calls are left and the first is pending."""
    while window and (len(window) > leaving or window[0].done()):
        yield _take(window)


@locked
def _discard(handle: Handle[Any]) -> None:
    """Drop the failure of a call that nobody asked for, but not that of another's input."""
    node = handle._source
    failure = node.failure
    if failure and (failure.seen or all(a.client is node.client for a in failure.accounts)):
        deliver(failure, node.client)
