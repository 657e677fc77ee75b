"""Declaring the composites of `nn`, which all treat dtypes alike."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from ..._ir import Op
from .. import _array as xp
from .._core import Example, Sampler, composite


def headroom(count: int) -> float:
    """A factor under which `count` finite terms have a finite sum.

    It is a power of two, so it changes no rounding unless it makes a term subnormal.
    """
    return 0.5 ** (count - 1).bit_length()


def layer(
    name: str,
    reference: Callable[..., Any],
    example: Callable[[Sampler], Example],
    floats: int | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """`composite`, where the function and `reference` get float32 or float64 operands, all alike.

    If `floats` is given, only so many of the first operands are converted.
    """

    def widened(function: Callable[..., Any], astype: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)  # whose annotations are the forms of the params
        def call(*operands: Any, **params: Any) -> Any:
            numbers: Sequence[Any] = operands[:floats]
            dtype = np.result_type(*(x.dtype for x in numbers), 1.0)
            if dtype.kind == "c":
                raise TypeError(f"{name} is not defined for {dtype}")
            wide = [astype(x, np.result_type(dtype, np.float32), copy=False) for x in numbers]
            return astype(function(*wide, *operands[len(wide) :], **params), dtype, copy=False)

        return call

    def decorate(function: Callable[..., Any]) -> Op:
        declare = composite(name, reference=widened(reference, np.astype), example=example)
        return declare(widened(function, lambda *args, copy: xp.astype(*args, copy=copy)))

    return decorate
