"""The error function, and the GELU that is built on it."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ..._ir import Array, DType, Kind, Op, Shape, Spec
from .._core import DEAR, MODERATE, Example, Operand, Sampler, Tensor, apply, declare
from ._conversion import asarray, astype

__all__ = ["erf"]

_FLOAT32 = np.dtype(np.float32)

# erf(x) = x P(x^2) / Q(x^2) up to 4, where it rounds to 1: a minimax fit of the relative error, by
# Lawson's iteration. In float32 it is within 7 ulp. Lowest degree first.
_P = (1.1283791, 0.19354583, 0.053101853, 0.0038833786, 0.00028456695, 1.9867796e-06)
_Q = (1.0, 0.5048581, 0.11535032, 0.0152073195, 0.0011855802, 3.7420203e-05)


def _polynomial(coefficients: Sequence[float], t: Any) -> Any:
    return reduce(lambda total, coefficient: total * t + coefficient, reversed(coefficients))


def _erf(x: Any) -> Any:
    z = np.minimum(np.maximum(x, -4), 4)
    t = z * z
    return np.minimum(np.maximum(z * _polynomial(_P, t) / _polynomial(_Q, t), -1), 1)


def _gelu(x: Any) -> Any:
    # The second factor is 0 below -6, where an infinite first one would make a NaN.
    return np.maximum(x, -6) * (0.5 * _erf(x * math.sqrt(0.5)) + 0.5)


def _single_precision(name: str, function: Callable[[Any], Any]) -> Op:
    def rule(x: Spec) -> tuple[Shape, DType]:
        if x.dtype != _FLOAT32:
            raise TypeError(f"{name} is not defined for {x.dtype}")
        return x.shape, x.dtype

    def example(draw: Sampler) -> Example:
        return [draw.array(draw.shape(), _FLOAT32, -5, 5)], {}

    options = {"rule": rule, "example": example, "cost": MODERATE}  # its cost on the engine
    return declare(name, Kind.ELEMENTWISE, reference=function, **options)


class _SciPyErf:
    """Stands for SciPy's ufunc until it is used, as that takes longer to import than eagerly."""

    @cached_property
    def _ufunc(self) -> Any:
        from scipy.special import erf

        return erf

    def __call__(self, *operands: Array, **options: Any) -> Any:
        return self._ufunc(*operands, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ufunc, name)


ERF_FLOAT32 = _single_precision("erf_float32", _erf)
GELU_FLOAT32 = _single_precision("gelu_float32", _gelu)
ERF = declare(
    "erf",
    Kind.ELEMENTWISE,
    ufunc=_SciPyErf(),
    rule=lambda x: (x.shape, x.dtype),
    cost=DEAR,
    example=lambda draw: ([draw.array(draw.shape(), np.dtype(draw.choice("dD")))], {}),
)
"""For float64 and the complex dtypes."""


def erf(x: Operand, /) -> Tensor:
    """The error function. Integers give float64."""
    x = asarray(x)
    if x.dtype == _FLOAT32:
        return apply(ERF_FLOAT32, x)
    if x.dtype == np.float16:
        return astype(apply(ERF_FLOAT32, astype(x, _FLOAT32)), x.dtype)
    if x.dtype == np.complex64:
        return astype(apply(ERF, astype(x, np.complex128)), x.dtype)
    return apply(ERF, x if x.dtype.kind in "fc" else astype(x, np.float64))
