"""What executors add to NumPy, and what they cost: overlap, streams, submit, await and start."""

import asyncio
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import trio

import eagerly as eg

from .harness import OURS, Case, Settings, Target
from .libraries import uniform


def _spin_until_done(future: Any) -> Any:
    """Keep the app's thread busy in Python, and so in want of the GIL."""
    while not future.done():
        for _ in range(1000):
            pass
    return future.result()


def overlap(settings: Settings) -> Iterator[Case]:
    steps = settings.size(300)

    def chain(xp: Any, x: Any, m: Any) -> Any:
        for _ in range(steps):
            x = xp.tanh(x @ m + m)
        return x

    def case(side: int, thread: ThreadPoolExecutor) -> Case:
        x, m = uniform(2, (side, side))
        m = (m - 0.55) / side**0.5  # small enough that rounding errors die out
        ours = partial(chain, eg, eg.asarray(x), eg.asarray(m))
        contenders = {
            OURS: lambda: _spin_until_done(ours()),
            "NumPy on a thread": lambda: _spin_until_done(thread.submit(chain, np, x, m)),
            "eagerly, app idle": lambda: ours().numpy(),
        }
        targets = [Target(["NumPy on a thread"], 15), Target(["eagerly, app idle"], 1 / 3)]
        name = f"{steps} steps of tanh(x@m + m), {side}x{side}, app busy"
        return Case(name, contenders, targets, partial(chain, np, x, m), rounds=5)

    with ThreadPoolExecutor(1) as thread:
        yield case(256, thread)
        yield case(96, thread)


def streams(settings: Settings) -> Iterator[Case]:
    def on_executors(executors: Sequence[eg.Executor], tensors: list[eg.Tensor]) -> Any:
        pending = []
        for index, tensor in enumerate(tensors):
            with executors[index % len(executors)].scope():
                pending.append(eg.sort(tensor))
        return tuple(tensor.numpy() for tensor in pending)

    def sort_all(mapper: Callable[..., Iterator[Any]], arrays: list[Any]) -> Any:
        return tuple(mapper(np.sort, arrays))

    targets = [Target(["two NumPy threads"], 0.95), Target(["NumPy"])]
    with eg.Executor() as left, eg.Executor() as right, ThreadPoolExecutor(2) as threads:
        for size, dtype in (1_000_000, "float32"), (300_000, "float64"):
            arrays = uniform(16, settings.size(size), dtype)
            contenders = {
                OURS: partial(on_executors, [left, right], list(map(eg.asarray, arrays))),
                "two NumPy threads": partial(sort_all, threads.map, arrays),
                "NumPy": partial(sort_all, map, arrays),
            }
            yield Case(f"16 sorts of {dtype}[{arrays[0].size:,}]", contenders, targets)


def _identity(value: int) -> int:
    return value


def submit(settings: Settings) -> Iterator[Case]:
    count = settings.size(5000)

    def run(executor: Any) -> Any:
        for index in range(count):
            last = executor.submit(_identity, index)
        if isinstance(executor, eg.Executor):
            executor.sync()
        return last.result()  # one thread keeps the order, so the pool has finished too

    with eg.Executor() as executor, ThreadPoolExecutor(1) as pool:
        contenders = {OURS: partial(run, executor), "ThreadPoolExecutor": partial(run, pool)}
        targets = [Target(["ThreadPoolExecutor"], 2)]
        yield Case(f"{count:,} no-op functions", contenders, targets, lambda: count - 1, per=count)


def awaiting(settings: Settings) -> Iterator[Case]:
    count = settings.size(2000)
    x, y = uniform(2, 16)
    tensor_x, tensor_y = eg.asarray(x), eg.asarray(y)

    async def repeat(step: Callable[[], Awaitable[Any]]) -> Any:
        for _ in range(count):
            result = await step()
        return result

    def add() -> Any:
        return x + y

    loops: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "trio": (lambda step: trio.run(repeat, step), trio.to_thread.run_sync),
        "asyncio": (lambda step: asyncio.run(repeat(step)), asyncio.to_thread),
    }
    executor = eg.current_executor()
    works: list[tuple[str, Callable[[], Any], float]] = [
        ("one small op", lambda: tensor_x + tensor_y, 2),
        ("a user function", partial(executor.submit, add), 1),
    ]
    for loop, (run, to_thread) in loops.items():
        peer = f"{loop}.to_thread"
        for work, step, ratio in works:
            contenders = {OURS: partial(run, step), peer: partial(run, partial(to_thread, add))}
            yield Case(f"{work}, {loop}", contenders, [Target([peer], ratio)], add, per=count)


def start(settings: Settings) -> Iterator[Case]:
    def python(imports: str, expression: str) -> float:
        code = f"import {imports}; print(float({expression}))"
        return float(subprocess.check_output([sys.executable, "-c", code]))

    contenders = {
        OURS: partial(python, "eagerly", "eagerly.tanh(eagerly.asarray(0.5)).numpy()"),
        "numpy and trio": partial(python, "numpy, trio", "numpy.tanh(numpy.asarray(0.5))"),
    }
    targets = [Target(["numpy and trio"], 1 / 1.3)]
    yield Case("import, one op, exit", contenders, targets, lambda: np.tanh(0.5), rounds=11)
