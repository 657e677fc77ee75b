"""The rows on `cuda:0`. A contender ends when the GPU has finished, and its result stays there."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import eagerly as eg

from . import libraries
from .expressions import EXPRESSIONS, Expression, chained_adds
from .harness import OURS, Case, Line, Row, Settings, Target
from .libraries import NUMPY, uniform


def _sample(values: Any) -> Any:
    """What is checked of a result. All of a large one would take a second each time."""
    return values[:: 61 if len(values) > 2**20 else 1]


class _OnGpu:
    """A result that is copied to the host only when it is checked."""

    def __init__(self, value: Any, get: Callable[[Any], Any]) -> None:
        self._value, self._get = value, get

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self._get(_sample(self._value))


def _contender(
    function: Callable[..., Any], inputs: Sequence[Any], sync: Callable[[], object], get: Any
) -> Callable[[], Any]:
    def run() -> list[_OnGpu]:
        results = function(*inputs)
        sync()
        return [_OnGpu(result, get) for result in results]

    return run


def _case(
    name: str, expression: Expression, arrays: Sequence[Any], targets: list[Target], per: int = 1
) -> Case:
    import cupy
    from cupyx.scipy.special import erf

    tensors = [eg.asarray(array, device="cuda:0") for array in arrays]
    contenders = {OURS: _contender(partial(expression, eg), tensors, eg.sync, eg.Tensor.numpy)}
    shared = [cupy.from_dlpack(tensor) for tensor in tensors]
    plain = partial(expression, SimpleNamespace(**vars(cupy), erf=erf))
    sync = cupy.cuda.Stream.null.synchronize
    contenders["CuPy"] = _contender(plain, shared, sync, cupy.asnumpy)
    if any("cupy.fuse" in target.peers for target in targets):
        fused = cupy.fuse(kernel_name="fused")(plain)
        contenders["cupy.fuse"] = _contender(fused, shared, sync, cupy.asnumpy)
    if libraries.installed("torch"):
        import torch

        contenders["PyTorch"] = _contender(
            partial(expression, torch),
            [torch.from_dlpack(tensor) for tensor in tensors],
            torch.cuda.synchronize,
            lambda result: result.numpy(force=True),
        )
    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    expected = partial(expression, NUMPY, *map(_sample, arrays))
    return Case(f"{name}, {card}", contenders, targets, expected, per, rounds=5)


def _needs_gpu(row: Row) -> Row:
    def checked(settings: Settings) -> Iterator[Case | Line]:
        try:
            eg.device("cuda:0")
        except (ImportError, RuntimeError):
            yield Line("cuda:0", verdict="no GPU")
        else:
            yield from row(settings)

    return checked


@_needs_gpu
def elementwise(settings: Settings) -> Iterator[Case]:
    size = settings.size(64_000_000)
    for title, (expression, count) in EXPRESSIONS.items():
        ratio = 10 if title == "tanh chain" else None  # the others have fewer ops for each byte
        targets = [Target(["PyTorch"], ratio), Target(["CuPy"]), Target(["cupy.fuse"])]
        if settings.match in (name := f"{title}, float32[{size:,}]"):
            yield _case(name, expression, uniform(count, size), targets)


@_needs_gpu
def dispatch(settings: Settings) -> Iterator[Case]:
    steps, targets = settings.size(2000), [Target(["PyTorch"], 2), Target(["CuPy"])]
    for size, dtype in (16, "float32"), (100, "float64"):
        name = f"{steps:,} chained adds, {dtype}[{size}]"
        yield _case(name, partial(chained_adds, steps), uniform(2, size, dtype), targets, steps)
