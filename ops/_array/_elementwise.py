"""The array API's elementwise functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, overload

import numpy as np
from numpy._core.umath import clip as clip_ufunc  # type: ignore[attr-defined]

from ..._ir import Array, DType, Kind, Op, Shape, Spec
from .._core import (
    ASTYPE,
    CHEAP,
    DEAR,
    LIGHT,
    MODERATE,
    Example,
    Length,
    Operand,
    Sampler,
    Tensor,
    apply,
    apply_binary,
    broadcast_shape,
    composite,
    declare,
    elementwise,
    iinfo,
    promoted,
    take_view,
)
from ._conversion import asarray, viewable
from ._creation import zeros_like
from ._reinterpreting import IMAG, REAL, complex_example

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "real",
    "reciprocal",
    "remainder",
    "round",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
    "where",
]


def _may_be_negative_power(base: Spec, exponent: Spec) -> bool:
    return exponent.dtype.kind == "i" and np.result_type(base.dtype, exponent.dtype).kind == "i"


ABS = elementwise("abs", np.absolute, CHEAP, exact=True)
ACOS = elementwise("acos", np.arccos, LIGHT, domain=(-0.9, 0.9))
ACOSH = elementwise("acosh", np.arccosh, DEAR, domain=(1.1, 4))
ADD = elementwise("add", np.add, CHEAP, exact=True)
ASIN = elementwise("asin", np.arcsin, LIGHT, domain=(-0.9, 0.9))
ASINH = elementwise("asinh", np.arcsinh, 2 * DEAR)
ATAN = elementwise("atan", np.arctan, DEAR)
ATAN2 = elementwise("atan2", np.arctan2, 3 * DEAR)
ATANH = elementwise("atanh", np.arctanh, 2 * DEAR, domain=(-0.9, 0.9))
BITWISE_AND = elementwise("bitwise_and", np.bitwise_and, CHEAP, exact=True)
BITWISE_INVERT = elementwise("bitwise_invert", np.invert, CHEAP, exact=True)
BITWISE_LEFT_SHIFT = elementwise(
    "bitwise_left_shift", np.left_shift, CHEAP, exact=True, domain=(0, 6)
)
BITWISE_OR = elementwise("bitwise_or", np.bitwise_or, CHEAP, exact=True)
BITWISE_RIGHT_SHIFT = elementwise(
    "bitwise_right_shift", np.right_shift, CHEAP, exact=True, domain=(0, 6)
)
BITWISE_XOR = elementwise("bitwise_xor", np.bitwise_xor, CHEAP, exact=True)
CEIL = elementwise("ceil", np.ceil, CHEAP, exact=True)
CONJ = elementwise("conj", np.conjugate, CHEAP, exact=True)
COPYSIGN = elementwise("copysign", np.copysign, 4 * CHEAP, exact=True)
COS = elementwise("cos", np.cos, MODERATE)
COSH = elementwise("cosh", np.cosh, DEAR)
DIVIDE = elementwise("divide", np.divide, CHEAP, exact=True, domain=(0.5, 4))
EQUAL = elementwise("equal", np.equal, CHEAP, exact=True)
EXP = elementwise("exp", np.exp, MODERATE)
EXPM1 = elementwise("expm1", np.expm1, DEAR, kinds="f")
FLOOR = elementwise("floor", np.floor, CHEAP, exact=True)
GREATER = elementwise("greater", np.greater, CHEAP, exact=True)
GREATER_EQUAL = elementwise("greater_equal", np.greater_equal, CHEAP, exact=True)
HYPOT = elementwise("hypot", np.hypot, LIGHT)
ISFINITE = elementwise("isfinite", np.isfinite, CHEAP, exact=True)
ISINF = elementwise("isinf", np.isinf, CHEAP, exact=True)
ISNAN = elementwise("isnan", np.isnan, CHEAP, exact=True)
LESS = elementwise("less", np.less, CHEAP, exact=True)
LESS_EQUAL = elementwise("less_equal", np.less_equal, CHEAP, exact=True)
LOG = elementwise("log", np.log, MODERATE, domain=(0.1, 4))
LOG10 = elementwise("log10", np.log10, LIGHT, domain=(0.1, 4))
LOG1P = elementwise("log1p", np.log1p, DEAR, domain=(-0.9, 4))
LOG2 = elementwise("log2", np.log2, MODERATE, domain=(0.1, 4))
LOGADDEXP = elementwise("logaddexp", np.logaddexp, 2 * DEAR)
LOGICAL_AND = elementwise("logical_and", np.logical_and, CHEAP, exact=True)
LOGICAL_NOT = elementwise("logical_not", np.logical_not, CHEAP, exact=True)
LOGICAL_OR = elementwise("logical_or", np.logical_or, CHEAP, exact=True)
LOGICAL_XOR = elementwise("logical_xor", np.logical_xor, CHEAP, exact=True)
MAXIMUM = elementwise("maximum", np.maximum, CHEAP, exact=True)
MINIMUM = elementwise("minimum", np.minimum, CHEAP, exact=True)
MULTIPLY = elementwise("multiply", np.multiply, CHEAP, exact=True)
NEGATIVE = elementwise("negative", np.negative, CHEAP, exact=True, kinds="iufc")
NEXTAFTER = elementwise("nextafter", np.nextafter, LIGHT, exact=True)
NOT_EQUAL = elementwise("not_equal", np.not_equal, CHEAP, exact=True)
POSITIVE = elementwise("positive", np.positive, CHEAP, exact=True)
POW = elementwise("pow", np.power, LIGHT, domain=(0.5, 3), can_fail=_may_be_negative_power)
RECIPROCAL = elementwise("reciprocal", np.reciprocal, CHEAP, exact=True, domain=(0.5, 4))
REMAINDER = elementwise("remainder", np.remainder, DEAR, exact=True, domain=(0.5, 9))
ROUND = elementwise("round", np.rint, CHEAP, exact=True)
SIGN = elementwise("sign", np.sign, CHEAP, exact=True)
SIGNBIT = elementwise("signbit", np.signbit, CHEAP, exact=True)
SIN = elementwise("sin", np.sin, MODERATE)
SINH = elementwise("sinh", np.sinh, 2 * DEAR)
SQRT = elementwise("sqrt", np.sqrt, 2 * CHEAP, exact=True, domain=(0.1, 4))
SQUARE = elementwise("square", np.square, CHEAP, exact=True)
SUBTRACT = elementwise("subtract", np.subtract, CHEAP, exact=True, kinds="iufc")
TAN = elementwise("tan", np.tan, DEAR, domain=(-1.3, 1.3))
TANH = elementwise("tanh", np.tanh, MODERATE)
TRUNC = elementwise("trunc", np.trunc, CHEAP, exact=True)
CLIP = elementwise("clip", clip_ufunc, 2 * CHEAP, kinds="iuf")
FLOOR_DIVIDE = elementwise("floor_divide", np.floor_divide, DEAR, exact=True, domain=(0.5, 9))


def abs(x: Operand, /) -> Tensor:
    """The absolute value; the modulus of a complex number."""
    return apply(ABS, x)


def acos(x: Operand, /) -> Tensor:
    """The inverse cosine, in radians."""
    return apply(ACOS, x)


def acosh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic cosine."""
    return apply(ACOSH, x)


def add(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 + x2`."""
    return apply_binary(ADD, x1, x2)


def asin(x: Operand, /) -> Tensor:
    """The inverse sine, in radians."""
    return apply(ASIN, x)


def asinh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic sine."""
    return apply(ASINH, x)


def atan(x: Operand, /) -> Tensor:
    """The inverse tangent, in radians."""
    return apply(ATAN, x)


def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """The angle of the point with y = `x1` and x = `x2`, in radians."""
    return apply_binary(ATAN2, x1, x2)


def atanh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic tangent."""
    return apply(ATANH, x)


def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 & x2`."""
    return apply_binary(BITWISE_AND, x1, x2)


def bitwise_invert(x: Operand, /) -> Tensor:
    """`~x`."""
    return apply(BITWISE_INVERT, x)


def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 << x2`."""
    return apply_binary(BITWISE_LEFT_SHIFT, x1, x2)


def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 | x2`."""
    return apply_binary(BITWISE_OR, x1, x2)


def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >> x2`."""
    return apply_binary(BITWISE_RIGHT_SHIFT, x1, x2)


def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ^ x2`."""
    return apply_binary(BITWISE_XOR, x1, x2)


def ceil(x: Operand, /) -> Tensor:
    """The least whole number that is not below `x`."""
    return apply(CEIL, x)


def conj(x: Operand, /) -> Tensor:
    """The complex conjugate."""
    return apply(CONJ, x)


def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    return apply_binary(COPYSIGN, x1, x2)


def cos(x: Operand, /) -> Tensor:
    """The cosine of an angle in radians."""
    return apply(COS, x)


def cosh(x: Operand, /) -> Tensor:
    """The hyperbolic cosine."""
    return apply(COSH, x)


def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 / x2`. Integers give floats."""
    return apply_binary(DIVIDE, x1, x2)


def exp(x: Operand, /) -> Tensor:
    """`e` to the power `x`."""
    return apply(EXP, x)


def floor(x: Operand, /) -> Tensor:
    """The greatest whole number that is not above `x`."""
    return apply(FLOOR, x)


def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, with no overflow on the way."""
    return apply_binary(HYPOT, x1, x2)


def isfinite(x: Operand, /) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return apply(ISFINITE, x)


def isinf(x: Operand, /) -> Tensor:
    """Whether each element is infinite."""
    return apply(ISINF, x)


def isnan(x: Operand, /) -> Tensor:
    """Whether each element is NaN."""
    return apply(ISNAN, x)


def log(x: Operand, /) -> Tensor:
    """The natural logarithm."""
    return apply(LOG, x)


def log10(x: Operand, /) -> Tensor:
    """The logarithm to base 10."""
    return apply(LOG10, x)


def log1p(x: Operand, /) -> Tensor:
    """`log(1 + x)`, accurate near zero."""
    return apply(LOG1P, x)


def log2(x: Operand, /) -> Tensor:
    """The logarithm to base 2."""
    return apply(LOG2, x)


def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, with no overflow on the way."""
    return apply_binary(LOGADDEXP, x1, x2)


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether both are true."""
    return apply_binary(LOGICAL_AND, x1, x2)


def logical_not(x: Operand, /) -> Tensor:
    """Whether each element is false."""
    return apply(LOGICAL_NOT, x)


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether either is true."""
    return apply_binary(LOGICAL_OR, x1, x2)


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether exactly one is true."""
    return apply_binary(LOGICAL_XOR, x1, x2)


def maximum(x1: Operand, x2: Operand, /) -> Tensor:
    """The greater of each pair, or NaN if either is."""
    return apply_binary(MAXIMUM, x1, x2)


def minimum(x1: Operand, x2: Operand, /) -> Tensor:
    """The lesser of each pair, or NaN if either is."""
    return apply_binary(MINIMUM, x1, x2)


def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 * x2`."""
    return apply_binary(MULTIPLY, x1, x2)


def negative(x: Operand, /) -> Tensor:
    """`-x`."""
    return apply(NEGATIVE, x)


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The next float after `x1` in the direction of `x2`."""
    return apply_binary(NEXTAFTER, x1, x2)


def positive(x: Operand, /) -> Tensor:
    """`+x`."""
    return apply(POSITIVE, x)


def reciprocal(x: Operand, /) -> Tensor:
    """`1 / x`, in the dtype of `x`."""
    return apply(RECIPROCAL, x)


def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 % x2`, which has the sign of `x2`."""
    return apply_binary(REMAINDER, x1, x2)


def sign(x: Operand, /) -> Tensor:
    """-1, 0 or 1; `x / abs(x)` for a complex number other than 0."""
    x = asarray(x)
    return apply(COMPLEX_SIGN if x._spec.dtype.kind == "c" else SIGN, x)


def signbit(x: Operand, /) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0."""
    return apply(SIGNBIT, x)


def sin(x: Operand, /) -> Tensor:
    """The sine of an angle in radians."""
    return apply(SIN, x)


def sinh(x: Operand, /) -> Tensor:
    """The hyperbolic sine."""
    return apply(SINH, x)


def sqrt(x: Operand, /) -> Tensor:
    """The principal square root."""
    return apply(SQRT, x)


def square(x: Operand, /) -> Tensor:
    """`x * x`."""
    return apply(SQUARE, x)


def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 - x2`."""
    return apply_binary(SUBTRACT, x1, x2)


def tan(x: Operand, /) -> Tensor:
    """The tangent of an angle in radians."""
    return apply(TAN, x)


def tanh(x: Operand, /) -> Tensor:
    """The hyperbolic tangent."""
    x = asarray(x)
    return apply(COMPLEX_TANH if x._spec.dtype.kind == "c" else TANH, x)


def trunc(x: Operand, /) -> Tensor:
    """`x` rounded toward zero."""
    return apply(TRUNC, x)


def compare(op: Op, x1: Operand, x2: Operand) -> Tensor:
    """Apply a comparison, which unlike arithmetic takes a Python int that the dtype cannot hold."""
    try:
        return apply_binary(op, x1, x2)
    except OverflowError:
        left, right = _infinite_if_outside(x1, x2), _infinite_if_outside(x2, x1)
        if left is x1 and right is x2:
            raise  # an earlier node's, which a submit can deliver
    return apply(op, left, right)


def _infinite_if_outside(number: Operand, other: Operand) -> Operand:
    if type(number) is not int:
        return number
    dtype = np.result_type(asarray(other).dtype, 0)
    if dtype.kind not in "iu" or iinfo(dtype).min <= number <= iinfo(dtype).max:
        return number
    return math.inf if number > 0 else -math.inf


def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 == x2`."""
    return compare(EQUAL, x1, x2)


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 > x2`."""
    return compare(GREATER, x1, x2)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >= x2`."""
    return compare(GREATER_EQUAL, x1, x2)


def less(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 < x2`."""
    return compare(LESS, x1, x2)


def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 <= x2`."""
    return compare(LESS_EQUAL, x1, x2)


def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 != x2`."""
    return compare(NOT_EQUAL, x1, x2)


def round(x: Operand, /) -> Tensor:
    """The nearest whole number, and the even one of two that are as near."""
    x = asarray(x)
    return apply(POSITIVE if x.dtype.kind in "iu" else ROUND, x)


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ** x2`. An integer to a negative integer power is an error."""
    if type(x2) is int:
        x1 = asarray(x1)
        if x2 == 2 and x1.dtype.kind != "b":
            return apply(SQUARE, x1)  # as NumPy's operator does; it cannot fail, so it fuses
        if x2 < 0 and x1.dtype.kind in "biu":
            raise ValueError(f"pow: {x1.dtype} to the negative power {x2}; make either a float")
    elif type(x2) is not float or x2 == 0.5:
        x1, x2 = as_operand(x1), as_operand(x2)
        if _is_float(x1) and _is_float(x2) and _may_repeat(x2, x1):
            return apply(POW_HALF, x1) if type(x2) is float else apply(STANDARD_POW, x1, x2)
    return apply_binary(POW, x1, x2)


def _may_repeat(x: Tensor | complex, other: Tensor | complex) -> bool:
    """Whether NumPy's inner loop may see one element of `x` throughout."""
    if not isinstance(x, Tensor) or x._spec.example or x._spec.size <= 1 or not x._spec.contiguous:
        return True
    return isinstance(other, Tensor) and other.ndim > 0 and other._spec.shape != x._spec.shape


def _float_and_scalar(draw: Sampler) -> Example:
    dtype = draw.dtype("f")
    return [draw.array(draw.shape(), dtype, 0.5, 9), np.array(draw.choice([0.5, 1.7]), dtype)], {}


def _ufunc_if_ordinary(ufunc: np.ufunc, is_ordinary: Callable[..., Any]) -> Callable[..., Any]:
    """The shortcut of a composite that only corrects the special cases of `ufunc`."""

    def compute(*arrays: Array) -> Any:
        return ufunc(*arrays) if is_ordinary(*arrays) else None

    def shortcut(x: Spec, *others: Spec) -> Any:
        return compute if x.contiguous and x.size and not any(y.ndim for y in others) else None

    return shortcut


def _has_no_sign(x: Array) -> bool:
    return not np.count_nonzero(np.signbit(x))


def _is_finite(x: Array) -> Any:
    return np.count_nonzero(np.isfinite(x)) == x.size  # quicker than `all`


@composite(
    "pow_half",
    reference=np.sqrt,
    shortcut=_ufunc_if_ordinary(np.sqrt, _has_no_sign),
    example=lambda draw: (_float_and_scalar(draw)[0][:1], {}),
)
def POW_HALF(x: Tensor) -> Tensor:
    """`STANDARD_POW` for the Python float 0.5, in half the steps."""
    return sqrt(where(x == -math.inf, math.inf, x + 0.0))


@composite(
    "standard_pow",
    reference=np.power,
    shortcut=_ufunc_if_ordinary(np.power, lambda x, y: y.item() != 0.5 or _has_no_sign(x)),
    promote=POW.promote,
    example=_float_and_scalar,
)
def STANDARD_POW(x1: Tensor, x2: Tensor) -> Tensor:
    """For a repeated exponent of 0.5 NumPy takes a square root, which is wrong at -inf and -0."""
    is_root, x1_like = x2 == 0.5, partial(asarray, dtype=x1.dtype)
    base = where(x1 == where(is_root, x1_like(-math.inf), math.nan), math.inf, x1)
    return apply(POW, base + where(is_root, x1_like(0.0), -0.0), x2)


@composite(
    "standard_floor_divide",
    reference=lambda a, b: np.where(np.isinf(a) | np.isinf(b), a / b, a // b),
    promote=FLOOR_DIVIDE.promote,
    example=_float_and_scalar,
)
def STANDARD_FLOOR_DIVIDE(x1: Tensor, x2: Tensor) -> Tensor:
    """NumPy gives NaN for `inf // 1` and -1 for `1 // -inf`. The standard wants the quotient."""
    floored = apply(FLOOR_DIVIDE, x1, x2)
    return where(logical_or(isinf(x1), isinf(x2)), divide(x1, x2), floored)


def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 // x2`. If either is infinite, it is `x1 / x2`."""
    x1, x2 = as_operand(x1), as_operand(x2)
    has_float = _is_float(x1) or _is_float(x2)
    return apply_binary(STANDARD_FLOOR_DIVIDE if has_float else FLOOR_DIVIDE, x1, x2)


def as_operand(x: Operand) -> Any:
    """A tensor, or a Python scalar, whose dtype is still open."""
    return x if type(x) in (Tensor, bool, int, float, complex, Length) else asarray(x)


def _is_float(x: Tensor | complex) -> bool:
    return x.dtype.kind == "f" if isinstance(x, Tensor) else isinstance(x, float)


@composite(
    "complex_expm1",
    reference=np.expm1,
    shortcut=_ufunc_if_ordinary(
        np.expm1, lambda x: _is_finite(x) and np.count_nonzero(x) == x.size
    ),
    example=complex_example,
)
def COMPLEX_EXPM1(x: Tensor) -> Tensor:
    """NumPy misses the standard's values at zero, infinity and NaN, which `exp` has right."""
    return where(logical_and(isfinite(x), x != 0), apply(EXPM1, x), exp(x) - 1)


@composite(
    "complex_tanh",
    reference=np.tanh,
    shortcut=_ufunc_if_ordinary(np.tanh, _is_finite),
    example=complex_example,
)
def COMPLEX_TANH(x: Tensor) -> Tensor:
    """At infinity the standard gives the imaginary zero the operand's sign, and NumPy may not."""
    result = apply(TANH, x)
    flipped = signbit(apply(IMAG, result)) != signbit(apply(IMAG, x))
    return where(isinf(apply(REAL, x)) & flipped, conj(result), result)


@composite(
    "complex_sign",
    reference=np.sign,
    shortcut=_ufunc_if_ordinary(np.sign, _is_finite),
    example=complex_example,
)
def COMPLEX_SIGN(x: Tensor) -> Tensor:
    """NumPy lets an infinite part hide a NaN in the other, and the standard does not."""
    return where(isnan(x), complex(math.nan, math.nan), apply(SIGN, x))


def expm1(x: Operand, /) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""
    x = asarray(x)
    return apply(COMPLEX_EXPM1 if x.dtype.kind == "c" else EXPM1, x)


def real(x: Operand, /) -> Tensor:
    """The real part. As in NumPy, it is a view."""
    x = viewable(x)
    return take_view(REAL, x) if x.dtype.kind == "c" else x


def imag(x: Operand, /) -> Tensor:
    """The imaginary part. As in NumPy, it is a view if `x` is complex."""
    x = viewable(x)
    return take_view(IMAG, x) if x.dtype.kind == "c" else zeros_like(x)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` kept between `min` and `max`. It keeps its dtype, unless floats bound integers."""
    x = asarray(x)
    return clip_promoting(x, _fit_bound(min, x.dtype), _fit_bound(max, x.dtype))


def _fit_bound(bound: Operand | None, dtype: DType) -> Operand | None:
    if bound is None or type(bound) in (int, float):
        return bound
    bound = asarray(bound)
    if bound.dtype == dtype or dtype.kind == "b":
        return bound
    if dtype.kind in "iu" and bound.dtype.kind in "iu":
        bound = clip_promoting(bound, iinfo(dtype).min, iinfo(dtype).max)
    elif not np.can_cast(bound.dtype, dtype, "same_kind"):
        return bound
    return apply(ASTYPE, bound, dtype=dtype)


def clip_promoting(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    """NumPy's `clip`, where bounds take part in type promotion."""
    if x.dtype.kind in "iu":
        limits = iinfo(x.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is None:
        return apply(ASTYPE, x, dtype=x.dtype) if high is None else apply(MINIMUM, x, high)
    return apply(MAXIMUM, x, low) if high is None else apply(CLIP, x, low, high)


def _where_rule(condition: Spec, x1: Spec, x2: Spec) -> tuple[Shape, DType]:
    return broadcast_shape("where", condition, x1, x2), np.result_type(x1.dtype, x2.dtype)


def _promote_branches(condition: Any, *branches: Any) -> tuple[DType, ...]:
    dtype = promoted(*branches)
    return np.dtype(bool), dtype, dtype


def _where_example(draw: Sampler) -> Example:
    shape, dtype = draw.shape(), draw.dtype()
    branches = [draw.array(draw.broadcastable(shape), dtype) for _ in range(2)]
    return [draw.array(shape, np.dtype(bool)), *branches], {}


WHERE = declare(
    "where",
    Kind.SELECT,
    rule=_where_rule,
    reference=np.where,
    promote=_promote_branches,
    example=_where_example,
)


@overload
def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor: ...
@overload
def where(condition: Operand, /) -> tuple[Tensor, ...]: ...
def where(condition: Operand, x1: Any = None, x2: Any = None, /) -> Tensor | tuple[Tensor, ...]:
    """`x1` where `condition` is true, and `x2` elsewhere. With neither, `nonzero(condition)`."""
    if x1 is None and x2 is None:
        return asarray(condition).nonzero()
    return apply(WHERE, condition, x1, x2)
