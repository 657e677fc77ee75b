"""Public functions, each called alone and waited for, over a range of sizes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import eagerly as eg

from .harness import OURS, Case, Settings, Target
from .libraries import NUMPY, uniform

NO_SLOWER = Target(["NumPy"], 1 / 1.1, allowance=5e-6)
SPLIT, SPLIT_FROM = Target(["NumPy"], 1.4), 4_000_000

_SPLITTABLE: dict[str, Callable[[Any, Any, Any], Any]] = {
    "add": lambda xp, x, y: xp.add(x, y),
    "times a scalar": lambda xp, x, y: x * 2.5,
    "add a row": lambda xp, x, y: x + y[0, :],
    "add a transpose": lambda xp, x, y: x + y.T,
    "less": lambda xp, x, y: x < y,
    "exp": lambda xp, x, y: xp.exp(x),
    "tanh": lambda xp, x, y: xp.tanh(x),
    "astype": lambda xp, x, y: xp.astype(x, xp.float64),
    "clip": lambda xp, x, y: xp.clip(x, 0.3, 0.7),
    "sum": lambda xp, x, y: xp.sum(x),
    "sum of columns": lambda xp, x, y: xp.sum(x, axis=0),
    "max of rows": lambda xp, x, y: xp.max(x, axis=-1),
    "mean": lambda xp, x, y: xp.mean(x),
    "var": lambda xp, x, y: xp.var(x, axis=-1),
    "softmax": lambda xp, x, y: xp.nn.softmax(x, axis=-1),
    "gelu": lambda xp, x, y: xp.nn.gelu(x),
}
_OTHERS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "matmul": lambda xp, x, y: x @ y,  # BLAS splits it for NumPy too
    "argmax": lambda xp, x, y: xp.argmax(x, axis=-1),
    "cumulative_sum": lambda xp, x, y: xp.cumulative_sum(x, axis=-1),
    "sort": lambda xp, x, y: xp.sort(x),
    "concat": lambda xp, x, y: xp.concat([x, y]),
    "reshape": lambda xp, x, y: xp.reshape(x, (-1,)),
    "slice": lambda xp, x, y: x[1:, ::2],
}


def any_one_op(settings: Settings) -> Iterator[Case]:
    def case(name: str, function: Callable[..., Any], x: Any, y: Any, split: bool) -> Case:
        tensor_x, tensor_y = eg.asarray(x), eg.asarray(y)
        contenders = {
            OURS: lambda: function(eg, tensor_x, tensor_y).numpy(),
            "NumPy": lambda: function(NUMPY, x, y),
        }
        return Case(name, contenders, [SPLIT if split else NO_SLOWER], rounds=5)

    for size in (16, 10_000) if settings.quick else (16, 10_000, 100_000, 1_000_000, SPLIT_FROM):
        side = math.isqrt(size)
        x, y = uniform(2, (side, side))
        for title, function in (_SPLITTABLE | _OTHERS).items():
            split = title in _SPLITTABLE and size >= SPLIT_FROM
            yield case(f"{title}, {side}x{side}", function, x, y, split)
