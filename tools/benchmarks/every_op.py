"""Every op in the registry, on its own example, beside its NumPy reference.

Ops are applied as their public functions apply them, so the functions' own checks are not timed.
There are over a thousand cases, so each is timed briefly, and only counts and the worst cases are
shown. With `--match`, all the matching ones are.
"""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import eagerly as eg
from eagerly._ir._call import Call
from eagerly._ir._op import Kind, Op, registry
from eagerly.ops._core._dispatch import apply, prepare
from eagerly.ops._core._examples import Sampler

from .harness import OURS, Line, Settings, _check, _duration, verdict
from .one_op import NO_SLOWER, SPLIT, SPLIT_FROM
from .report import failure

_SIZES = (16, 10_000, 250_000, SPLIT_FROM)
_LONGEST_NS = 60e6  # an op that would take longer is left out at that size
_WARM_CALLS = 20  # after which a small composite has its plan
_TURN_SECONDS, _CASE_SECONDS = 0.001, 0.04
_SLOW_SECONDS = 0.008  # beside a call this long, cold caches do not matter
_WORST = 8  # of each size


def _reference(op: Op, attributes: dict[str, Any], result: Any) -> Callable[..., Any]:
    if op.kind is Kind.CAST:
        shape, dtype = result.shape, result.dtype
        return lambda x: (x if x.shape == shape else np.broadcast_to(x, shape)).astype(dtype, "C")
    if op.kind is Kind.PRODUCT:
        return np.matmul
    ufunc = op.ufunc.reduce if op.ufunc and op.kind is Kind.REDUCTION else op.ufunc
    function = op.reference or ufunc
    assert function is not None, f"{op.name} has no reference"
    return partial(function, **attributes)


def _strided(asarray: Callable[[Any], Any], array: Any) -> Any:
    """The same values, in every second place along the last axis."""
    return asarray(np.repeat(array, 2, -1))[..., ::2] if array.ndim else asarray(array)


def _can_be_split(call: Call) -> bool:
    """Views have no work to share, and BLAS shares a product for NumPy too."""
    calls = [each for each, _ in call.body.program.instructions] if call.body else [call]
    kinds = {each.op.kind for each in calls} - {Kind.VIEW}
    return call.batchable and bool(kinds) and Kind.PRODUCT not in kinds


def _turn(contender: Callable[[], Any], calls: int) -> float:
    """Seconds for a call, once the caches hold its data and not the other contender's."""
    seconds = timeit.timeit(contender, number=1)
    return seconds if seconds > _SLOW_SECONDS else timeit.timeit(contender, number=calls) / calls


def _medians(*contenders: Callable[[], Any]) -> list[float]:
    """Seconds for a call of each, from turns that they take in up to five rounds."""
    calls = []
    for contender in contenders:
        seconds = timeit.timeit(contender, number=1)
        if seconds < _TURN_SECONDS / 2:
            seconds = min(timeit.repeat(contender, repeat=_WARM_CALLS, number=1))
        calls.append(math.ceil(_TURN_SECONDS / seconds))
    rounds, end = list[list[float]](), time.perf_counter() + _CASE_SECONDS
    while len(rounds) < 5 and (not rounds or time.perf_counter() < end):
        rounds.append(list(map(_turn, contenders, calls)))
    return list(map(statistics.median, zip(*rounds, strict=True)))


def _measure(name: str, op: Op, example: Any, size: int, strided: bool) -> Iterator[Line]:
    drawn, attributes = example
    arrays = [_strided(np.asarray, x) if strided else x for x in map(np.asarray, drawn)]
    tensors = [_strided(eg.asarray, x) if strided else eg.asarray(x) for x in arrays]
    call = prepare(op, tensors, attributes)[0]
    ignores_size = size > _SIZES[0] and call.nbytes < size
    if ignores_size or _LONGEST_NS < call.cost < np.inf:
        return
    launch: Callable[[], Any] = partial(apply, op, *tensors, **attributes)

    def ours() -> Any:
        result = launch()
        return tuple(map(eg.Tensor.numpy, result)) if type(result) is tuple else result.numpy()

    reference = partial(_reference(op, attributes, call.output), *arrays)
    _check(OURS, ours(), reference(), 1e-3)
    own, peer = _medians(ours, reference)
    target = SPLIT if size >= SPLIT_FROM and _can_be_split(call) else NO_SLOWER
    assert target.ratio is not None
    margin = (peer / target.ratio + target.allowance) / own
    wanted = f"{target.ratio:.3g}x"
    wanted += f", {_duration(target.allowance)} allowed" if target.allowance else ""
    times = _duration(own), f"NumPy {_duration(peer)}", f"{peer / own:.2f}x"
    yield Line(name, *times, wanted, verdict(margin), margin=margin)


def _lines(size: int, match: str) -> Iterator[Line]:
    # An op that runs users' code always goes to a worker, and NumPy has nothing like it.
    for op in [op for op in registry.values() if not op.user_code]:
        example = None
        for strided in False, True:
            name = f"{op.name}, {size:,} elements" + (", strided" if strided else "")
            if match in name and op.example is not None:
                draw = Sampler(np.random.default_rng(0), [np.dtype("f4")], size)
                example = example or op.example(draw)
                try:
                    yield from _measure(name, op, example, size, strided)
                except Exception as error:
                    yield failure(name, error)


def every_op(settings: Settings) -> Iterator[Line]:
    with np.errstate(all="ignore"):
        for size in _SIZES[:1] if settings.quick else _SIZES:
            lines = sorted(_lines(size, settings.match), key=lambda line: line.margin)
            if not settings.match:
                met = sum(line.margin >= 1 for line in lines)
                yield Line(f"all ops, {size:,} elements", verdict=f"{met} of {len(lines)} met")
                lines = [line for at, line in enumerate(lines) if at < _WORST or not line.ours]
            yield from lines
