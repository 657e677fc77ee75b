"""What the soak's clients do. Each scenario is written once, for threads and for tasks."""

import io
import random
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

import eagerly as eg


class Injected(Exception):
    """A failure that a scenario asked for."""


class Wrong(Exception):
    """eagerly broke a promise."""


FAILURES = (Injected, IndexError, MemoryError)


def check(holds: object, complaint: str) -> None:
    if not holds:
        raise Wrong(complaint)


def same(got: Any, expected: Any) -> None:
    check(np.array_equal(got, expected), f"wrong value: {got} for {expected}")


@contextmanager
def raises(*kinds: type[BaseException]) -> Iterator[None]:
    with suppress(*kinds):
        yield
        raise Wrong(f"lost error: no {kinds[0].__name__} was raised")


def fail(kind: type[Exception] = Injected) -> None:
    raise kind


def formula(xp: Any, x: Any, steps: int, scale: Any) -> Any:
    for _ in range(steps):
        x = xp.tanh(x * scale + 1) - x
    return x - xp.max(x, axis=-1, keepdims=True)


def halve(x: Any) -> Any:
    if x.flat[0] < 0:
        raise MemoryError("injected")
    return x / 2


class Shared:
    """What all clients use at once."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        shapes = (4, 8), (64, 64), (300, 500), (700, 600)
        self.arrays = [rng.random(shape, np.float32) for shape in shapes]
        self.executors = [
            eg.Executor("roomy"),
            eg.Executor("short", in_flight_limit=8),
            eg.Executor("light", in_flight_bytes=2**22),
            eg.Executor("lenient", in_flight_limit=32, on_error="continue"),
        ]
        self.counter, self.additions = eg.Variable(np.zeros(100_000, np.int64)), 0
        self.lock = threading.Lock()  # guards `additions`
        self.traced = eg.function(lambda x, scale: formula(eg, x, 2, scale))
        self.halve = eg.define_op(halve)

    def check(self) -> None:
        """With all clients gone, no write is lost and nothing is left over."""
        for executor in self.executors:
            executor.sync()
            left = executor.statistics()
            check(not (left.in_flight or left.in_flight_bytes or left.waiting_for_room), str(left))
        same(np.unique(self.counter.numpy()), [self.additions])


class Client:
    """A thread, or a task of `library`. Its coroutines suspend only in a task."""

    def __init__(self, name: str, rng: random.Random, shared: Shared, library: Any) -> None:
        self.name, self.rng, self.shared, self.library = name, rng, shared, library
        self.is_interrupted = False  # Ctrl-C may strike it anywhere

    def executor(self) -> eg.Executor:
        return self.rng.choice(self.shared.executors)

    def strict_executor(self) -> eg.Executor:
        return self.rng.choice(self.shared.executors[:-1])

    def array(self) -> Any:
        return self.rng.choice(self.shared.arrays)

    async def read(self, handle: eg.Handle[Any]) -> Any:
        if self.library:
            return await handle
        return handle.result(self.rng.choice([None, 1e6]))  # only with None may it run the batch

    async def sync(self, executor: eg.Executor) -> None:
        await executor.drain() if self.library else executor.sync()

    async def read_briefly(self, handle: eg.Handle[Any]) -> None:
        """Start a wait, and have it cut short."""
        seconds = self.rng.uniform(0, 0.002)
        with suppress(TimeoutError):
            if self.library is None:
                handle.result(seconds)
            elif self.library.__name__ == "trio":
                with self.library.move_on_after(seconds):
                    await handle
            else:
                await self.library.wait_for(handle, seconds)

    async def finish(self) -> None:
        """A scenario has heard of each of its failures, so none may come again."""
        await self.sync(self.executor())
        for executor in self.shared.executors:
            check(executor.status.ok, f"reported twice: {executor.status}")

    def recover(self) -> None:
        """Take the failures of a scenario that was interrupted."""
        for executor in (*self.shared.executors, eg.current_executor()):
            with suppress(*FAILURES):
                executor.sync()


async def fused(c: Client) -> None:
    x, steps, scale = c.array(), c.rng.randint(1, 4), c.rng.random()
    with c.executor().scope():
        y = formula(eg, eg.asarray(x), steps, scale)
    with c.executor().scope():
        total, ordered = eg.sum(y * y), eg.sort(y, axis=0)
    await c.read_briefly(total)
    expected = formula(np, x, steps, scale)
    same(await c.read(ordered), np.sort(expected, axis=0))
    same(await c.read(total), np.sum(expected * expected))


async def traced(c: Client) -> None:
    x, scale = c.array(), np.float32(c.rng.random())
    with c.executor().scope():
        y = c.shared.traced(eg.asarray(x), eg.asarray(scale))
    same(await c.read(y), formula(np, x, 2, scale))


async def gradient(c: Client) -> None:
    x = c.array()
    with c.executor().scope():
        weights = eg.Variable(x[0])
        with eg.GradientTape() as tape:
            loss = eg.sum(eg.tanh(eg.asarray(x) @ weights / x.shape[1]))
        weights.assign_sub(tape.gradient(loss, weights))
    expected = x[0] - (1 - np.tanh(x @ x[0] / x.shape[1]) ** 2) @ x / x.shape[1]
    check(np.allclose(await c.read(weights), expected, atol=1e-4), "wrong gradient")


async def shared_writes(c: Client) -> None:
    if c.is_interrupted:
        return await fused(c)
    writes = []
    for _ in range(c.rng.randint(1, 4)):
        with c.executor().scope():
            writes.append(c.shared.counter.assign_add(1))
    c.rng.choice(writes).cancel()
    for write in writes:
        with suppress(eg.CancelledError):
            value = await c.read(write)
            same(value.min(), value.max())
            with c.shared.lock:
                c.shared.additions += 1


async def failure(c: Client) -> None:
    """It skips the client's effects and only those, and is raised once."""
    ex, x = c.strict_executor(), c.array()
    ran: list[int] = []
    causes: list[tuple[type[Exception], Callable[[], Any]]] = [
        (Injected, lambda: ex.submit(fail)),
        (MemoryError, lambda: ex.submit(fail, MemoryError)),
        (MemoryError, lambda: c.shared.halve(-1 - x) + 1),
        (MemoryError, lambda: eg.broadcast_to(eg.asarray(x)[0, 0], (2**28, 2**28)) + 1),
        (IndexError, lambda: eg.take(eg.asarray(x) + 1, eg.asarray([10**6]), axis=0) * 2),
    ]
    kind, cause = c.rng.choice(causes)
    variable = eg.Variable(x)
    with ex.scope():
        variable.assign_add(1)
        failed = cause()
        variable.assign_add(1)
        skipped, independent = ex.submit(ran.append, 1), eg.asarray(x) * 3
    same(await c.read(independent), x * 3)
    with raises(kind):
        await (c.read(failed) if c.rng.random() < 0.5 else c.sync(ex))
    with raises(eg.AbortedError):
        await c.read(skipped)
    await c.read(ex.submit(ran.append, 2))
    same(ran, [2])
    same(await c.read(variable), x + 1)


async def orphan(c: Client) -> None:
    """The failure of a client that has ended is raised by the next one to sync."""
    if c.is_interrupted:  # an interrupt would leave the failure with no reader
        return await failure(c)
    ex = eg.Executor("orphanage")
    thread = threading.Thread(target=ex.submit, args=(fail,))
    thread.start()
    thread.join()
    with raises(Injected):
        await c.sync(ex)
    await c.sync(ex)


async def cancellation(c: Client) -> None:
    ex, x = c.executor(), c.array()
    ran: list[int] = []
    with ex.scope() as work:
        ex.submit(time.sleep, c.rng.uniform(0, 0.002))
        y = formula(eg, eg.asarray(x), 1, 2)
        z = c.executor().submit(np.negative, y)
        effects = [ex.submit(ran.append, n) for n in range(3)]
    await c.read_briefly(z)
    c.rng.choice([work.cancel, y.cancel, effects[1].cancel])()
    with suppress(eg.CancelledError):
        same(await c.read(z), -formula(np, x, 1, 2))
    await c.sync(ex)
    same(ran, [n for n, effect in enumerate(effects) if effect.status.ok])


async def functions(c: Client) -> None:
    """A function that computes, a coroutine, and an order that `after` keeps."""
    x, first = c.array(), c.executor()
    order: list[int] = []

    async def double(value: Any) -> Any:
        order.append(2)
        return await (eg.asarray(value) * 2)

    total = first.submit(lambda a: eg.sum(c.shared.halve(a)).numpy(), x)
    first.submit(order.append, 1)
    own = eg.Executor("own")  # a loop that blocks for room must not be needed to make it
    own.after(first)
    same(await c.read(own.submit(double, total)), np.sum(x / 2) * 2)
    same(order, [1, 2])


async def room(c: Client) -> None:
    ex, handles = c.executor(), []
    for n in range(12):
        if c.library:
            async with ex.scope(reserve=2):
                handles.append((n, ex.submit(int, n)))
        else:
            with suppress(eg.QueueFullError), ex.scope(block=n % 2 == 0):
                handles.append((n, ex.submit(int, n)))
    for n, handle in handles:
        same(await c.read(handle), n)


async def mapping(c: Client) -> None:
    if c.is_interrupted:
        return await room(c)
    ex, stop = c.executor(), c.rng.randint(0, 12)
    got = []
    with suppress(Injected):
        for value in ex.map(lambda n: fail() if n == 8 else n, range(20), ahead=5):
            got.append(value)
            if value == stop:
                break
    same(got, range(min(stop + 1, 8)))
    with ex.as_pool() as pool:
        futures: list[Future[Any]] = [pool.submit(fail), pool.submit(int, 1), pool.submit(int, 2)]
        futures[1].cancel()
    check(isinstance(futures[0].exception(), Injected), "a future lost its error")
    same(futures[2].result(), 2)


async def watched(c: Client) -> None:
    """A profile and a dump, of whatever all clients are doing."""
    if c.is_interrupted:  # an interrupt could keep the profile from being closed
        return await traced(c)
    with eg.profile(max_spans=200) as profile:
        await fused(c)
        eg.dump(io.StringIO())
    check(profile.summary() and all(span.duration >= 0 for span in profile.spans()), "bad spans")


ALL: list[Callable[[Client], Awaitable[None]]] = [
    fused,
    traced,
    gradient,
    shared_writes,
    failure,
    orphan,
    cancellation,
    functions,
    room,
    mapping,
    watched,
]
