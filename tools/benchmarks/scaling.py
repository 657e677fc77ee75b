"""Peak memory, and whether memory and cost stay flat as work grows. Memory is read on Linux."""

import gc
import multiprocessing
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import eagerly as eg

from .expressions import EXPRESSIONS, LARGE
from .harness import OURS, Case, Line, Settings, Target, verdict
from .libraries import NUMPY, uniform

_FLAT_BYTES = 2e6  # the growth that counts as none: two bytes for each op
_FLAT_RATIO = 0.8  # the slowdown that counts as none
_BURST = 100


def _resident(field: str = "VmRSS") -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _peak(title: str, size: int) -> tuple[float, float]:
    """Bytes at the peak of an expression, inputs included, and the bytes allowed."""
    expression, count = EXPRESSIONS[title]
    arrays = uniform(count, size)

    def run(tensors: Sequence[eg.Tensor]) -> list[Any]:
        return [result.numpy() for result in expression(eg, *tensors)]

    tensors = list(map(eg.asarray, arrays))
    run([tensor[: size // 16] for tensor in tensors])  # loads code and starts threads
    inputs = sum(array.nbytes for array in arrays)
    before = _resident() - inputs
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    results = run(tensors)
    peak = _resident("VmHWM") - before
    np.testing.assert_allclose(results, expression(NUMPY, *arrays), atol=1e-4)
    return peak, 1.1 * (inputs + sum(result.nbytes for result in results))


def _count_up(executors: Sequence[eg.Executor], ops: int, queued: bool, fail: bool = False) -> Any:
    """Add 1 `ops` times, in bursts that go round the executors. Gives the total."""
    one, outside = eg.ones(16), eg.asarray([99])
    totals = [eg.zeros(16) for _ in executors]
    for burst in range(ops // _BURST):
        index = burst % len(executors)
        with executors[index].scope():
            if queued:
                executors[index].submit(int)  # small ops cannot run on the caller behind this
            for step in range(_BURST):
                totals[index] = totals[index] + one
                if fail and step % 10 == 0:
                    with suppress(IndexError):
                        eg.take(totals[index], outside).numpy()
    return sum(total.numpy() for total in totals)


def _growth(ops: int, queued: bool, fail: bool) -> tuple[float, float]:
    """Bytes gained over `ops` ops, after a tenth as many to warm up, and the bytes allowed."""
    resident = []
    with eg.Executor() as executor:
        for count in ops // 10, ops:
            total = _count_up([executor], count, queued, fail)
            np.testing.assert_array_equal(total, count // _BURST * _BURST)
            time.sleep(0.5)  # busy threads can hold up the scheduler's import of trio for long
            gc.collect()
            resident.append(_resident())
    return resident[1] - resident[0], _FLAT_BYTES


def memory(settings: Settings) -> Iterator[Line]:
    size, ops = settings.size(LARGE), settings.size(1_000_000)
    probes: dict[str, Callable[[], tuple[float, float]]] = {
        **{
            f"peak of {name}, float32[{size:,}]": partial(_peak, name, size) for name in EXPRESSIONS
        },
        f"growth over {ops:,} ops on the caller": partial(_growth, ops, False, False),
        f"growth over {ops:,} queued ops": partial(_growth, ops, True, False),
        f"growth over {ops:,} ops, a failure every 10": partial(_growth, ops, True, True),
    }
    for name, probe in probes.items():
        if settings.match in name:
            # A new process for each, or memory that one had freed would hide the next one's use.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), eg.warm_up) as pool:
                used, allowed = pool.submit(probe).result()
            yield Line(
                name,
                ours=f"{used / 1e6:.1f} MB",
                target=f"at most {allowed / 1e6:.1f} MB",
                verdict=verdict(allowed / max(used, 1)),
            )


def flatness(settings: Settings) -> Iterator[Case]:
    """Both sides of a case do the same number of ops, so that their times compare."""

    def in_runs(executors: Sequence[eg.Executor], runs: int, ops: int, queued: bool) -> Any:
        return sum(_count_up(executors, ops, queued) for _ in range(runs))

    def case(name: str, ours: Any, peer: str, theirs: Any, ops: int) -> Case:
        contenders, targets = {OURS: ours, peer: theirs}, [Target([peer], _FLAT_RATIO)]
        return Case(name, contenders, targets, lambda: np.full(16, ops), per=ops, rounds=3)

    thousands = settings.size(1000)
    with ExitStack() as stack:
        many = [eg.Executor() for _ in range(thousands)]
        for executor in many:
            stack.callback(executor.close)
        for queued, kind in (False, "ops on the caller"), (True, "queued ops"):
            ops = thousands * 1000
            long = partial(_count_up, many[:1], ops, queued)
            short = partial(in_runs, many[:1], thousands, 1000, queued)
            yield case(f"{ops:,} {kind}", long, "runs of 1,000", short, ops)
            ops = thousands * 2 * _BURST
            wide, narrow = (partial(_count_up, some, ops, queued) for some in (many, many[:1]))
            yield case(f"{kind}, {len(many):,} executors", wide, "one executor", narrow, ops)
