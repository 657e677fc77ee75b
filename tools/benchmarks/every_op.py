"""Every op in the registry, on its own example, beside its NumPy reference.

Ops are applied as their public functions apply them, so the functions' own checks are not timed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import eagerly as eg
from eagerly._op import Kind, Op, registry
from eagerly.ops._dispatch import apply
from eagerly.ops._examples import Sampler

from .harness import OURS, Case, Settings
from .one_op import NO_SLOWER


def _reference(op: Op, attributes: dict[str, Any], result: Any) -> Callable[..., Any]:
    if op.kind is Kind.CAST:
        shape, dtype = result.shape, result.dtype
        return lambda x: (x if x.shape == shape else np.broadcast_to(x, shape)).astype(dtype, "C")
    if op.kind is Kind.PRODUCT:
        return np.matmul
    ufunc = op.ufunc.reduce if op.ufunc and op.kind is Kind.REDUCTION else op.ufunc
    function = op.reference or ufunc or op.formula
    assert function is not None, f"{op.name} has no reference"
    return partial(function, **attributes)


def _strided(asarray: Callable[[Any], Any], array: Any) -> Any:
    """The same values, in every second place along the last axis."""
    return asarray(np.repeat(array, 2, -1))[..., ::2] if array.ndim else asarray(array)


def _case(name: str, op: Op, size: int, strided: bool) -> Case:
    assert op.example is not None
    drawn, attributes = op.example(Sampler(np.random.default_rng(0), [np.dtype("f4")], size))
    arrays = [_strided(np.asarray, x) if strided else x for x in map(np.asarray, drawn)]
    tensors = [_strided(eg.asarray, x) if strided else eg.asarray(x) for x in arrays]
    launch: Callable[[], Any] = partial(apply, op, *tensors, **attributes)
    reference = partial(_reference(op, attributes, launch()), *arrays)
    eg.sync()

    def ours() -> Any:
        result = launch()
        return tuple(map(eg.Tensor.numpy, result)) if type(result) is tuple else result.numpy()

    return Case(name, {OURS: ours, "NumPy": reference}, [NO_SLOWER], tolerance=1e-3, rounds=3)


def every_op(settings: Settings) -> Iterator[Case]:
    with np.errstate(all="ignore"):
        for op in [op for op in registry.values() if op.example is not None]:
            for size in (16,) if settings.quick else (16, 1_000_000):
                for strided in False, True:
                    name = f"{op.name}, {size:,} elements" + (", strided" if strided else "")
                    if settings.match in name:
                        yield _case(name, op, size, strided)
