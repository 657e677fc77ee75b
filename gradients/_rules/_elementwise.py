"""Rules for the elementwise ops and casts."""

import math

from ... import ops
from ...ops._array import ERF, ERF_FLOAT32, FULL, FULL_LIKE, GELU_FLOAT32, IMAG, REAL
from ...ops._array import _elementwise as ew
from ...ops._core import ASTYPE, PACK, Tensor
from ...ops.nn import RELU
from .._core import SCALE, differentiable, pointwise, scale


def _same(g: Tensor) -> Tensor:
    return g


def _negated(g: Tensor) -> Tensor:
    return -g


for _op in (ASTYPE, PACK, FULL, ew.POSITIVE):
    differentiable(_op, "x", x=_same, linear="jointly")
differentiable(FULL_LIKE, "model, value", value=_same, linear="jointly")
for _op in (ew.CEIL, ew.FLOOR, ew.ROUND, ew.TRUNC):
    pointwise(_op, "x")
for _op in (ew.FLOOR_DIVIDE, ew.STANDARD_FLOOR_DIVIDE):
    pointwise(_op, "x, y")

pointwise(ew.ADD, "x, y", x=_same, y=_same)
pointwise(ew.SUBTRACT, "x, y", x=_same, y=_negated)
pointwise(ew.NEGATIVE, "x", x=_negated)
pointwise(ew.NEXTAFTER, "x, y", x=_same)
for _op in (ew.MULTIPLY, SCALE):
    pointwise(_op, "x, y", x=lambda y: y, y=lambda x: x)
pointwise(ew.DIVIDE, "x, y", x=lambda y: ops.reciprocal(y), y=lambda y, out: scale(-out, 1 / y))
pointwise(ew.RECIPROCAL, "x", x=lambda out: -(out * out))
pointwise(ew.REMAINDER, "x, y", x=_same, y=lambda x, y: -(x // y))
pointwise(ew.SQUARE, "x", x=lambda x: x + x)
pointwise(ew.SQRT, "x", x=lambda out: 0.5 / out)
for _op in (ew.POW, ew.STANDARD_POW):
    pointwise(
        _op, "x, y", x=lambda x, y: scale(y, x ** (y - 1)), y=lambda x, out: scale(out, ops.log(x))
    )
pointwise(ew.HYPOT, "x, y", x=lambda x, out: _ratio(x, out), y=lambda y, out: _ratio(y, out))

pointwise(ew.EXP, "x", x=lambda out: out)
for _op in (ew.EXPM1, ew.COMPLEX_EXPM1):
    pointwise(_op, "x", x=lambda x: ops.exp(x))  # `out + 1` loses its digits far below zero
pointwise(ew.LOG, "x", x=lambda x: ops.reciprocal(x))
pointwise(ew.LOG1P, "x", x=lambda x: ops.reciprocal(x + 1))
pointwise(ew.LOG2, "x", x=lambda x: math.log2(math.e) / x)
pointwise(ew.LOG10, "x", x=lambda x: math.log10(math.e) / x)
pointwise(ew.LOGADDEXP, "x, y", x=lambda x, y: _weight(x, y), y=lambda x, y: _weight(y, x))

pointwise(ew.SIN, "x", x=lambda x: ops.cos(x))
pointwise(ew.COS, "x", x=lambda x: -ops.sin(x))
pointwise(ew.TAN, "x", x=lambda out: 1 + out * out)
pointwise(ew.SINH, "x", x=lambda x: ops.cosh(x))
pointwise(ew.COSH, "x", x=lambda x: ops.sinh(x))
for _op in (ew.TANH, ew.COMPLEX_TANH):
    pointwise(_op, "x", x=lambda out: 1 - out * out)
pointwise(ew.ASIN, "x", x=lambda x: 1 / ops.sqrt((1 - x) * (1 + x)))
pointwise(ew.ACOS, "x", x=lambda x: -1 / ops.sqrt((1 - x) * (1 + x)))
pointwise(ew.ATAN, "x", x=lambda x: 1 / (1 + x * x))
pointwise(
    ew.ASINH, "x", x=lambda x: 1 / (ops.sqrt(1 + x * x) if x.dtype.kind == "c" else ops.hypot(x, 1))
)
pointwise(ew.ACOSH, "x", x=lambda x: 1 / (ops.sqrt(x - 1) * ops.sqrt(x + 1)))
pointwise(ew.ATANH, "x", x=lambda x: 1 / ((1 - x) * (1 + x)))
pointwise(ew.ATAN2, "y, x", y=lambda x, y: _turn(x, y), x=lambda x, y: -_turn(y, x))
for _op in (ERF, ERF_FLOAT32):
    pointwise(_op, "x", x=lambda x: ops.exp(-(x * x)) * (2 / math.sqrt(math.pi)))
pointwise(GELU_FLOAT32, "x", x=lambda x: _gelu_slope(x))

pointwise(RELU, "x, y", x=lambda out, y: out > y, y=lambda out, y: out <= y)
pointwise(ew.MAXIMUM, "x, y", x=lambda x, y: _share(x, y), y=lambda x, y: _share(y, x))
pointwise(ew.MINIMUM, "x, y", x=lambda x, y: _share(y, x), y=lambda x, y: _share(x, y))
pointwise(
    ew.CLIP,
    "x, low, high",
    x=lambda x, low, high: _share(x, low) * _share(high, ops.maximum(x, low)),
    low=lambda x, low, high: _share(low, x) * _share(high, ops.maximum(x, low)),
    high=lambda x, low, high: _share(ops.maximum(x, low), high),
)
pointwise(ew.COPYSIGN, "x, y", x=lambda x, out: ops.sign(x) * ops.sign(out))
differentiable(
    ew.WHERE,
    "condition, x, y",
    x=lambda g, condition: ops.where(condition, g, 0),
    y=lambda g, condition: ops.where(condition, 0, g),
    linear="jointly",
)

# These have no complex derivative.
pointwise(ew.CONJ, "x", x=lambda g: ops.conj(g))
differentiable(REAL, "x", x=_same, linear="jointly")
differentiable(IMAG, "x", x=lambda g: g * 1j, linear="jointly")
differentiable(ew.ABS, "x", x=lambda g, x: scale(g, ops.sign(x)))
differentiable(ew.SIGN, "x", x=lambda g, x: _across(g, x) if x.dtype.kind == "c" else None)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    """`part / whole`, which is 0 if both are."""
    return part / ops.where(whole == 0, 1, whole)


def _turn(x: Tensor, y: Tensor) -> Tensor:
    """`x / (x**2 + y**2)`, with no overflow on the way."""
    radius = ops.hypot(x, y)
    return _ratio(_ratio(x, radius), radius)


def _weight(x: Tensor, y: Tensor) -> Tensor:
    """`exp(x) / (exp(x) + exp(y))`. As in `logsumexp`, -inf has none."""
    gap = ops.where(ops.isinf(x) & (x == y), ops.minimum(x, 0), x - y)
    return ops.nn.sigmoid(gap)


def _gelu_slope(x: Tensor) -> Tensor:
    density = ops.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return ops.erf(x * math.sqrt(0.5)) * 0.5 + 0.5 + scale(x, density)


def _share(x: Tensor, y: Tensor) -> Tensor:
    """How much of `maximum(x, y)` is owed to `x`: half, at a tie. A NaN passes gradients on."""
    return (ops.astype(~(x < y), x.dtype) + ~(x <= y)) * 0.5


def _across(g: Tensor, x: Tensor) -> Tensor:
    """The part of `g` at right angles to `x`, over `abs(x)`."""
    unit = ops.sign(x)
    return scale(_ratio(ops.imag(g * ops.conj(unit)), ops.abs(x)), unit * 1j)
