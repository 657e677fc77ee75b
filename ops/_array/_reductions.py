"""Reductions, running totals, and the statistics made of them."""

import math
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from ..._ir import DType, Op, Shape, Spec
from .._core import (
    FLAG,
    Example,
    Ints,
    Operand,
    Sampler,
    Tensor,
    apply,
    as_dtype,
    composite,
    one_axis,
    one_operand,
    opaque,
    reduction,
    sorted_axes,
    with_length,
)
from ._conversion import asarray, astype, castable
from ._elementwise import add, divide, imag, real, sqrt, square, subtract
from ._shapes import expand_dims

__all__ = [
    "all",
    "any",
    "cumulative_prod",
    "cumulative_sum",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]

SUM = reduction("sum", np.add)
PROD = reduction("prod", np.multiply, cost=1.0)
MAX = reduction("max", np.maximum)
MIN = reduction("min", np.minimum)
ALL = reduction("all", np.logical_and)
ANY = reduction("any", np.logical_or)

_BOOL = np.dtype(bool)
_WIDENED: dict[str, DType] = {"b": np.dtype(int), "i": np.dtype(int), "u": np.dtype(np.uint)}


def _reduce(op: Op, x: Tensor, axis: Ints | None, keepdims: bool, dtype: DType) -> Tensor:
    axes = sorted_axes(op.name, axis, x._spec.ndim)
    return apply(op, castable(x, dtype), axis=axes, keepdims=bool(keepdims), dtype=dtype)


def _total_dtype(given: DType, asked: DTypeLike | None) -> DType:
    """The dtype in which sums and products are formed: small integers widen unless told not to."""
    return _WIDENED.get(given.kind, given) if asked is None else as_dtype(asked)


def sum(
    x: Operand,
    /,
    *,
    axis: Ints | None = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """The sum over `axis`, or over all axes. Booleans and small integers are summed in 64 bits."""
    x = asarray(x)
    return _reduce(SUM, x, axis, keepdims, _total_dtype(x._spec.dtype, dtype))


def prod(
    x: Operand,
    /,
    *,
    axis: Ints | None = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """The product over `axis`, or over all axes. Booleans and small integers widen to 64 bits."""
    x = asarray(x)
    return _reduce(PROD, x, axis, keepdims, _total_dtype(x._spec.dtype, dtype))


def max(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The greatest element over `axis`, or over all axes; NaN if there is one."""
    x = asarray(x)
    return _reduce(MAX, x, axis, keepdims, x._spec.dtype)


def min(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The least element over `axis`, or over all axes; NaN if there is one."""
    x = asarray(x)
    return _reduce(MIN, x, axis, keepdims, x._spec.dtype)


def all(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis`, or over all axes, is nonzero."""
    return _reduce(ALL, asarray(x), axis, keepdims, _BOOL)


def any(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis`, or over all axes, is nonzero."""
    return _reduce(ANY, asarray(x), axis, keepdims, _BOOL)


def _divide_by_count(total: Tensor, count: float) -> Tensor:
    """NumPy divides in double precision. For a count that the dtype holds, that changes no bit."""
    dtype = total.dtype
    if dtype.kind == "f" and count <= 2 ** np.finfo(dtype).nmant and count % 1 == 0:
        return divide(total, count)
    wide = astype(total, np.result_type(dtype, np.float64), copy=False)
    return astype(divide(wide, count), dtype, copy=False)


def _divide_parts(total: Tensor, count: int) -> Tensor:
    """Scale each part alone, since a complex division would spread a NaN from one to the other."""
    parts = total[..., None].view(np.finfo(total.dtype).dtype)
    scaled = astype(parts, np.float64, copy=False) * (1 / count if count else math.nan)
    return astype(scaled, parts.dtype, copy=False).view(total.dtype)[..., 0]


def _count(x: Tensor, axis: Shape) -> int:
    return math.prod(x.shape[index] for index in axis)


def _inexact(dtype: DType) -> DType:
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def _spread_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1, min_side=2), draw.dtype())
    axis = draw.axes(x.shape) or (0,)
    correction = draw.choice([0.0, 0.5, 1.0])
    return [x], {"axis": axis, "keepdims": draw.choice([False, True]), "correction": correction}


@composite(
    "mean", reference=np.mean, example=one_operand(min_side=1, axis=Sampler.axes, keepdims=FLAG)
)
def MEAN(x: Tensor, *, axis: Shape, keepdims: bool) -> Tensor:
    half = x.dtype == np.float16
    total = sum(x, axis=axis, keepdims=keepdims, dtype=np.float32 if half else _inexact(x.dtype))
    if x.dtype.kind == "c":
        return _divide_parts(total, _count(x, axis))
    if half and not total.ndim:
        total = astype(total, np.float64)  # NumPy rounds a scalar once, and an array twice
    return astype(_divide_by_count(total, _count(x, axis)), _inexact(x.dtype), copy=False)


@composite("var", reference=np.var, example=_spread_example)
def VAR(x: Tensor, *, axis: Shape, keepdims: bool, correction: float) -> Tensor:
    count = _count(x, axis)
    centre = _divide_by_count(sum(x, axis=axis, keepdims=True, dtype=_inexact(x.dtype)), count)
    offset = subtract(x, centre)
    if x.dtype.kind == "c":
        squares = add(square(real(offset)), square(imag(offset)))
    else:
        squares = square(offset)
    freedom = count - correction if count > correction else math.nan
    return _divide_by_count(sum(squares, axis=axis, keepdims=keepdims), freedom)


@composite("std", reference=np.std, example=_spread_example)
def STD(x: Tensor, *, axis: Shape, keepdims: bool, correction: float) -> Tensor:
    return sqrt(apply(VAR, x, axis=axis, keepdims=keepdims, correction=correction))


def mean(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean over `axis`, or over all axes. That of integers is a float64."""
    x = asarray(x)
    return apply(MEAN, x, axis=sorted_axes("mean", axis, x.ndim), keepdims=bool(keepdims))


def _spread(op: Op, x: Tensor, axis: Ints | None, correction: float, keepdims: bool) -> Tensor:
    axes = sorted_axes(op.name, axis, x.ndim)
    return apply(op, x, axis=axes, keepdims=bool(keepdims), correction=float(correction))


def var(
    x: Operand, /, *, axis: Ints | None = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The variance of `n` elements, with divisor `n - correction`; NaN unless that is positive."""
    return _spread(VAR, asarray(x), axis, correction, keepdims)


def std(
    x: Operand, /, *, axis: Ints | None = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The standard deviation: the square root of `var`."""
    return _spread(STD, asarray(x), axis, correction, keepdims)


def _running_rule(
    x: Spec, *, axis: int, dtype: DType, include_initial: bool
) -> tuple[Shape, DType]:
    return with_length(x.shape, axis, x.shape[axis] + include_initial), dtype


def _running_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1), draw.dtype(), -1.5, 1.5)
    return [x], {
        "axis": draw.axis(x.shape),
        "dtype": _total_dtype(x.dtype, None),
        "include_initial": draw.choice([False, True]),
    }


def _running(name: str, ufunc: np.ufunc) -> Op:
    def shortcut(x: Spec, *, axis: int, dtype: DType, include_initial: bool) -> Any:
        return None if include_initial else lambda array: ufunc.accumulate(array, axis, dtype)

    return opaque(
        name,
        getattr(np, name),
        _running_rule,
        cost=lambda x, **_: 4.0 * x.size,
        shortcut=shortcut,
        example=_running_example,
    )


CUMULATIVE_SUM = _running("cumulative_sum", np.add)
CUMULATIVE_PROD = _running("cumulative_prod", np.multiply)


def _accumulate(
    op: Op, x: Tensor, axis: SupportsIndex | None, dtype: Any, include_initial: bool
) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ValueError(f"{op.name} needs `axis` for an array with {x.ndim} axes")
    x = x if x.ndim else expand_dims(x)
    dtype = _total_dtype(x.dtype, dtype)
    return apply(
        op,
        castable(x, dtype),
        axis=0 if axis is None else one_axis(op.name, axis, x.ndim),
        dtype=dtype,
        include_initial=bool(include_initial),
    )


def cumulative_sum(
    x: Operand,
    /,
    *,
    axis: SupportsIndex | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sum along `axis` (optional for a vector); from 0 if `include_initial`."""
    return _accumulate(CUMULATIVE_SUM, asarray(x), axis, dtype, include_initial)


def cumulative_prod(
    x: Operand,
    /,
    *,
    axis: SupportsIndex | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running product along `axis` (optional for a vector); from 1 if `include_initial`."""
    return _accumulate(CUMULATIVE_PROD, asarray(x), axis, dtype, include_initial)
