"""Draw the Mandelbrot set on two executors, and check and time it against NumPy."""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

import eagerly as eg

_ROWS, _COLUMNS = 22, 76  # of the printed picture
_SHADES = " .:-=+*%#"
_STEPS = 60


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--detail",
        type=int,
        choices=range(1, 101),
        default=36,
        metavar="1..100",
        help="points computed along each side of a printed character (default: %(default)s)",
    )
    parser.set_defaults(run=lambda options: run(options.detail))


def run(detail: int) -> int:
    xs = np.linspace(-2.2, 0.8, _COLUMNS * detail, dtype=np.float32)
    ys = np.linspace(-1.15, 1.15, _ROWS * detail, dtype=np.float32)
    halves = [(xs, half[:, None]) for half in np.array_split(ys, 2)]

    print("Loading the engine, which is compiled on the first run only...", flush=True)
    _, loading = _timed(eg.warm_up)

    def compute(xp: Any, *scopes: AbstractContextManager[Any]) -> NDArray[np.float32]:
        return np.concatenate([np.asarray(half) for half in _escape_times(xp, halves, scopes)])

    # Each runs twice, since a first run also pays for starting threads and filling caches.
    with eg.Executor("top") as top, eg.Executor("bottom") as bottom:
        (_, our_first), (ours, our_time) = (
            _timed(compute, eg, top.scope(), bottom.scope()) for _ in range(2)
        )
    with np.errstate(all="ignore"):  # points that have escaped overflow
        (_, numpy_first), (expected, numpy_time) = (
            _timed(compute, np, nullcontext(), nullcontext()) for _ in range(2)
        )

    print(_picture(ours, detail))
    print(f"{ours.size:,} points, {_STEPS} steps, the same array code for both:")
    print(f"  NumPy    {numpy_time:5.2f} s  (first run {numpy_first:.2f} s)")
    print(
        f"  eagerly  {our_time:5.2f} s  (first run {our_first:.2f} s, "
        f"after {loading:.2f} s to load the engine)"
    )
    print(f"  {numpy_time / our_time:.1f}x NumPy's speed")
    for executor in (top, bottom):
        counts = executor.statistics()
        print(
            f"  executor {executor.name!r}: {counts.engine} ops in the engine, "
            f"{counts.plain} as NumPy calls, {counts.inline} on the caller"
        )
    wrong = np.count_nonzero(ours != expected)
    print(f"{wrong:,} points differ from NumPy's." if wrong else "The results are identical.")
    return 1 if wrong else 0


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def _escape_times(
    xp: Any, regions: Sequence[tuple[Any, Any]], scopes: Sequence[AbstractContextManager[Any]]
) -> list[Any]:
    """For each point c of each region, for how many steps of z = z*z + c it stays within 2."""
    points = [(xp.asarray(x), xp.asarray(y)) for x, y in regions]
    states = [(x, y, xp.asarray(0, dtype=xp.float32)) for x, y in points]
    # Steps alternate between the regions, so that one full queue does not starve the other.
    for _ in range(_STEPS):
        for index, scope in enumerate(scopes):
            with scope:
                states[index] = _step(*points[index], *states[index])
    return [count for _, _, count in states]


def _step(x: Any, y: Any, real: Any, imag: Any, count: Any) -> tuple[Any, Any, Any]:
    real2, imag2 = real * real, imag * imag
    return real2 - imag2 + x, 2 * real * imag + y, count + (real2 + imag2 <= 4)


def _picture(counts: NDArray[np.float32], detail: int) -> str:
    cells = counts.reshape(_ROWS, detail, _COLUMNS, detail).mean(axis=(1, 3))
    levels = (cells / _STEPS * (len(_SHADES) - 1)).round().astype(int)
    return "\n".join("".join(_SHADES[level] for level in row).rstrip() for row in levels)
