"""The error function, and the GELU that is built on it."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from .. import ops
from .._op import Kind, Op
from .._spec import Array, DType, Shape, Spec
from ._declare import DEAR, declare
from ._dispatch import Operand, apply
from ._examples import Example, Sampler
from ._tensor import Tensor

__all__ = ["erf"]

_FLOAT32 = np.dtype(np.float32)

# erf(x) = x P(x^2) / Q(x^2) up to 4, where it rounds to 1: a minimax fit of the relative error, by
# Lawson's iteration. In float32 it is within 7 ulp. Lowest degree first.
_P = (1.1283791, 0.19354583, 0.053101853, 0.0038833786, 0.00028456695, 1.9867796e-06)
_Q = (1.0, 0.5048581, 0.11535032, 0.0152073195, 0.0011855802, 3.7420203e-05)


def _formula(gelu: bool) -> Callable[[Any], Any]:
    """One text for both ops, since Numba cannot call one formula from another."""
    p0, p1, p2, p3, p4, p5 = map(np.float32, _P)
    q0, q1, q2, q3, q4, q5 = map(np.float32, _Q)
    half, one, edge, floor, root_half = map(np.float32, (0.5, 1, 4, -6, math.sqrt(0.5)))

    def formula(x: Any) -> Any:
        z = np.minimum(np.maximum(x * root_half if gelu else x, -edge), edge)
        t = z * z
        above = ((((p5 * t + p4) * t + p3) * t + p2) * t + p1) * t + p0
        below = ((((q5 * t + q4) * t + q3) * t + q2) * t + q1) * t + q0
        value = np.minimum(np.maximum(z * above / below, -one), one)
        # The second factor is 0 below `floor`, where an infinite first one would make a NaN.
        return np.maximum(x, floor) * (half * value + half) if gelu else value

    # Numba names machine code after its function, and two that are cached must not share a name.
    formula.__qualname__ = "gelu" if gelu else "erf"
    return formula


def _single_precision(name: str, gelu: bool) -> Op:
    def rule(x: Spec) -> tuple[Shape, DType]:
        if x.dtype != _FLOAT32:
            raise TypeError(f"{name} is not defined for {x.dtype}")
        return x.shape, x.dtype

    def example(draw: Sampler) -> Example:
        return [draw.array(draw.shape(), _FLOAT32, -5, 5)], {}

    # The cost is NumPy's, which makes many passes: long arrays are best left to the engine.
    formula = _formula(gelu)
    return declare(name, Kind.ELEMENTWISE, rule=rule, formula=formula, cost=DEAR, example=example)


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


ERF_FLOAT32 = _single_precision("erf_float32", gelu=False)
GELU_FLOAT32 = _single_precision("gelu_float32", gelu=True)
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
    x = ops.asarray(x)
    if x.dtype == _FLOAT32:
        return apply(ERF_FLOAT32, x)
    if x.dtype == np.float16:
        return ops.astype(apply(ERF_FLOAT32, ops.astype(x, _FLOAT32)), x.dtype)
    if x.dtype == np.complex64:
        return ops.astype(apply(ERF, ops.astype(x, np.complex128)), x.dtype)
    return apply(ERF, x if x.dtype.kind in "fc" else ops.astype(x, np.float64))
