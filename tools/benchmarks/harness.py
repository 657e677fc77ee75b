"""Timing contenders side by side. A row yields `Case`s, and `measure` turns each into `Line`s."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

OURS = "eagerly"
PRODUCTS = "its products alone"
"""A contender that only makes a case's BLAS calls, to show its floor. It has no result to check."""

_TURN_SECONDS = 0.02  # a quick contender is called again and again for about this long
_SLOW_SECONDS = 0.3  # beside a call this long, cold caches and sleeping threads do not matter
_QUIET_SECONDS = 0.01  # longer than the tick at which the system charges threads for time


@attrs.frozen
class Settings:
    quick: bool = False  # small inputs and one round: it shows that rows work, and no more
    match: str = ""  # only the cases whose names hold this

    def size(self, full: int) -> int:
        return max(full // 64, 1) if self.quick else full


@attrs.frozen
class Target:
    """Our time is at most the fastest of `peers` over `ratio`, plus `allowance` seconds."""

    peers: Sequence[str]
    ratio: float | None = None  # None only shows the peer, for scale
    allowance: float = 0.0


@attrs.frozen
class Case:
    """One piece of work. A contender does all of it, waits, and returns NumPy data."""

    name: str
    contenders: Mapping[str, Callable[[], Any]]
    targets: Sequence[Target]
    expected: Callable[[], Any] | None = None  # by default, the contender "NumPy"
    per: int = 1  # times are shown for one of this many steps
    tolerance: float = 1e-4
    rounds: int = 7


@attrs.frozen
class Line:
    """A line of the table."""

    case: str
    ours: str = ""
    against: str = ""
    ratio: str = ""
    target: str = ""
    verdict: str = ""
    first_call: str = ""
    margin: float = 0.0  # what the target allows over what we took: below 1 is a miss


Row: TypeAlias = Callable[[Settings], Iterator[Case | Line]]


def verdict(margin: float) -> str:
    return "met" if margin >= 1 else "**missed**"


def measure(case: Case, settings: Settings) -> Iterator[Line]:
    """Raises if any contender's result is not NumPy's, on its first call or once it is warm."""
    first: dict[str, float] = {}
    results = {}
    for name, contender in case.contenders.items():
        start = time.perf_counter()
        results[name] = contender()
        first[name] = time.perf_counter() - start
    expected = case.expected() if case.expected else results["NumPy"]
    while results:
        _check(*results.popitem(), expected, case.tolerance)

    samples: dict[str, list[float]] = {name: [] for name in case.contenders}
    for _ in range(1 if settings.quick else case.rounds):
        for name, contender in case.contenders.items():
            if not settings.quick:
                _wait_for_quiet()
            slow = min(samples[name], default=first[name]) > _SLOW_SECONDS
            seconds, result = _turn(contender, once=slow or settings.quick)
            samples[name].append(seconds)
            _check(name, result, expected, case.tolerance)
            del result

    medians = {name: statistics.median(times) for name, times in samples.items()}

    def summary(name: str) -> str:
        low, high = np.percentile(samples[name], [25, 75])
        return f"{_duration(medians[name] / case.per)} ±{(high - low) / 2 / medians[name]:.0%}"

    for target in case.targets:
        wanted = "" if target.ratio is None else f"{target.ratio:.3g}x"
        wanted += f", {_duration(target.allowance)} allowed" if target.allowance else ""
        present = [name for name in target.peers if name in medians]
        if not present:
            peers = " or ".join(target.peers)
            yield Line(case.name, summary(OURS), peers, "", wanted, "peer not installed")
            continue
        peer = min(present, key=medians.__getitem__)
        margin = (medians[peer] / (target.ratio or 1) + target.allowance) / medians[OURS]
        yield Line(
            case.name,
            summary(OURS),
            f"{peer} {summary(peer)}",
            f"{medians[peer] / medians[OURS]:.2f}x",
            wanted,
            verdict(margin) if wanted else "",
            f"{_duration(first[OURS] / case.per)} / {_duration(first[peer] / case.per)}",
            margin,
        )


def _turn(contender: Callable[[], Any], once: bool) -> tuple[float, Any]:
    """Seconds for one call, and its result. Unless `once`, after warming up."""
    calls = 1
    if not once:
        calls, end = 0, time.perf_counter() + _TURN_SECONDS
        while time.perf_counter() < end:
            contender()
            calls += 1
    start = time.perf_counter()
    for _ in range(calls - 1):
        contender()
    result = contender()
    return (time.perf_counter() - start) / max(calls, 1), result


def _wait_for_quiet() -> None:
    """BLAS and OpenMP threads spin for a while after their work, and would slow whoever is next."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - used < 0.03 * _QUIET_SECONDS:
            return


def _check(name: str, result: Any, expected: Any, tolerance: float) -> None:
    if name == PRODUCTS:
        return
    if isinstance(expected, tuple | list):
        for pair in zip(result, expected, strict=True):
            _check(name, *pair, tolerance)
    elif not np.array_equal(result := np.asarray(result), expected):
        message = f"{name} differs from NumPy"
        assert np.shape(result) == np.shape(expected), f"{message} in shape"
        np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=message)


def _duration(seconds: float) -> str:
    scale, unit = (
        (1, "s") if seconds >= 0.999 else (1e3, "ms") if seconds >= 999e-6 else (1e6, "us")
    )
    return f"{seconds * scale:.3g} {unit}"
