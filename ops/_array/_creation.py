"""Tensors made from a shape and a few numbers."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..._ir import CPU, Array, DeviceLike, DType, Kind, Shape, Spec, spec_of
from ..._queues import ambient
from .._core import (
    CHEAP,
    DTYPES,
    Example,
    Length,
    Operand,
    Sampler,
    Tensor,
    apply_on,
    as_dtype,
    as_shape,
    broadcast_shape,
    check_cast,
    chosen_device,
    constant,
    declare,
    fixed,
    float64,
    int64,
    opaque,
    relaxed_traces,
    result_type,
)
from ._conversion import asarray

__all__ = [
    "arange",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]

_ONE = {dtype: constant(np.ones((), dtype)) for dtype in DTYPES}


def _one(dtype: DType) -> Tensor:
    """A new constant under a tracer, which treats a shared one as an input that may change."""
    return constant(np.ones((), dtype)) if ambient.get().interceptors else _ONE[dtype]


def _new_spec(name: str, shape: Shape, dtype: DType) -> Spec:
    try:
        np.broadcast_to(np.empty((), dtype), shape)  # checks the size, and allocates nothing
    except ValueError as error:
        raise ValueError(f"{name}: no array can have shape {shape}: {error}") from None
    return spec_of(shape, dtype)


def _full_rule(value: Spec, *, shape: Shape) -> Spec:
    spec = _new_spec("full", shape, value.dtype)
    if value.ndim and broadcast_shape("full", value, spec) != shape:
        raise ValueError(f"full: a value of shape {value.shape} does not fit shape {shape}")
    return spec


FULL = declare(
    "full",
    Kind.CAST,
    rule=_full_rule,
    cost=CHEAP,
    example=lambda draw: ([draw.array((), draw.dtype())], {"shape": draw.shape()}),
)


def full(
    shape: int | Sequence[int],
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """A tensor with `fill_value` everywhere."""
    return apply_on(
        device, FULL, asarray(fill_value, dtype=dtype, device=device), shape=as_shape(shape)
    )._as_array()


def ones(
    shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: DeviceLike = None
) -> Tensor:
    """A tensor of ones, float64 by default."""
    return apply_on(device, FULL, _one(as_dtype(dtype)), shape=as_shape(shape))._as_array()


def zeros(
    shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: DeviceLike = None
) -> Tensor:
    """A tensor of zeros, float64 by default."""
    # A traced program should hold an op, not a large constant; and a device can fill its own.
    if device is not None or ambient.get().interceptors:
        return full(shape, 0, dtype=as_dtype(dtype), device=device)
    # The system hands out zeroed pages as they are touched, so there is no work to queue.
    return constant(np.zeros(as_shape(shape), as_dtype(dtype)))


def empty(
    shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: DeviceLike = None
) -> Tensor:
    """A tensor to assign to. It holds zeros, so that no result depends on what memory held."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Operand, /, fill_value: Operand, *, dtype: DTypeLike | None = None, device: DeviceLike = None
) -> Tensor:
    """`full`, with the shape of `x` and by default its dtype."""
    x = asarray(x)
    device = _device_like(x, device)
    if dtype is None and isinstance(fill_value, Tensor):
        check_cast(fill_value.dtype, x.dtype)
    value = asarray(fill_value, dtype=x.dtype if dtype is None else dtype, device=device)
    if x._spec.known:
        return apply_on(device, FULL, value, shape=x._spec.shape)._as_array()
    return apply_on(device, FULL_LIKE, x, value)


def _device_like(x: Tensor, device: DeviceLike) -> DeviceLike:
    """With neither `device=` nor a scope, a new tensor goes on the device of `x`."""
    return device if x._spec.device is CPU else chosen_device(device, x._spec.device)


def _full_like_example(draw: Sampler) -> Example:
    return [draw.array(draw.shape(), draw.dtype()), draw.array((), draw.dtype())], {}


FULL_LIKE = opaque(
    "full_like",
    lambda x, value: np.full(x.shape, value),
    lambda x, value: _full_rule(value, shape=x.shape),
    cost=CHEAP,
    example=_full_like_example,
)
"""For an `x` whose shape depends on data, and so cannot be a param."""


def ones_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: DeviceLike = None
) -> Tensor:
    """`ones`, with the shape of `x` and by default its dtype."""
    x = asarray(x)
    one = _one(as_dtype(x.dtype if dtype is None else dtype))
    return full_like(x, one, dtype=one.dtype, device=device)


def zeros_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: DeviceLike = None
) -> Tensor:
    """`zeros`, with the shape of `x` and by default its dtype."""
    x = asarray(x)
    if not x._spec.known:
        return full_like(x, 0, dtype=dtype, device=device)
    device = _device_like(x, device)
    return zeros(x.shape, dtype=x.dtype if dtype is None else dtype, device=device)


def empty_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: DeviceLike = None
) -> Tensor:
    """`empty`, with the shape of `x` and by default its dtype."""
    return zeros_like(x, dtype=dtype, device=device)


def _eye_example(draw: Sampler) -> Example:
    return [], {"shape": draw.shape(2, 2), "k": draw.choice([-2, 0, 0, 1]), "dtype": draw.dtype()}


EYE = opaque(
    "eye",
    lambda *, shape, k, dtype: np.eye(shape[0], shape[1], k, dtype),
    lambda *, shape, k, dtype: _new_spec("eye", shape, dtype),
    cost=CHEAP,
    example=_eye_example,
)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """A matrix with ones on the `k`th diagonal above the main one, and zeros elsewhere."""
    shape = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    return apply_on(device, EYE, shape=shape, k=operator.index(k), dtype=as_dtype(dtype))


def _arange(start: Array, stop: Array, step: Array, *, length: int, dtype: DType) -> Array:
    return np.arange(start.item(), stop.item(), step.item(), dtype=dtype)


def _arange_example(draw: Sampler) -> Example:
    length, step = draw.size or draw.choice([0, 1, 7]), draw.choice([1, 3])
    bounds = [np.array(bound) for bound in (2, 2 + length * step, step)]
    return bounds, {"length": length, "dtype": draw.dtype("iuf")}


ARANGE = opaque(
    "arange",
    _arange,
    lambda start, stop, step, *, length, dtype: _new_spec("arange", (length,), dtype),
    cost=2 * CHEAP,
    example=_arange_example,
)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """From `start` up to but not including `stop`, `step` apart; or from 0 up to `start`."""
    if stop is None:
        start, stop = 0, start
    if relaxed_traces:
        bounds = start, stop, step
        if all(isinstance(bound, int) for bound in bounds) and step > 0:
            count: Any = (stop - start + step - 1) // step
            if type(count) is Length and bool(count >= 0):  # type: ignore[operator]
                dtype = int64 if dtype is None else as_dtype(dtype)
                return apply_on(device, ARANGE, *bounds, length=count, dtype=dtype)
        start, stop, step = map(fixed, bounds)
    start, stop, step = _real_number(start), _real_number(stop), _real_number(step)
    span = stop - start
    steps = span / step if step else math.nan
    if not math.isfinite(steps):
        raise ValueError(f"arange cannot get from {start} to {stop} in steps of {step}")
    # `steps` may have underflowed to 0.
    length = (math.ceil(steps) or 1) if span and (span > 0) == (step > 0) else 0
    dtype = (int64 if type(span + step) is int else float64) if dtype is None else as_dtype(dtype)
    if dtype.kind == "b" and length > 2:
        raise TypeError(f"arange: bool has two values, and {length} were asked for")
    if dtype.kind in "iu" and not (0 <= start < 64 and 0 < step < 64):
        np.array((start, start + step)[:length], dtype)  # raises if they do not fit
    operands = [x if -(2**63) <= x < 2**63 else _wide(x) for x in (start, stop, step)]
    return apply_on(device, ARANGE, *operands, length=length, dtype=dtype)


def _real_number(value: Any) -> float:
    if type(value) is int or type(value) is float:
        return value
    number = asarray(value)
    if number.ndim or number.dtype.kind == "c":
        raise TypeError(f"arange takes real numbers, not {number._spec}")
    return float(number) if number.dtype.kind == "f" else int(number)


def _wide(value: float) -> Operand:
    return np.uint64(value) if type(value) is int and 0 < value < 2**64 else float(value)


def _linspace_rule(start: Spec, stop: Spec, *, num: int, endpoint: bool, dtype: DType) -> Spec:
    if "c" in (start.dtype.kind, stop.dtype.kind) and dtype.kind != "c":
        raise TypeError(f"linspace: complex ends cannot give {dtype}")
    return _new_spec("linspace", (num, *broadcast_shape("linspace", start, stop)), dtype)


def _linspace_example(draw: Sampler) -> Example:
    dtype, num = draw.dtype("fc"), draw.size or draw.choice([0, 1, 6])
    ends = [draw.array((), dtype), draw.array((), dtype)]
    return ends, {"num": num, "endpoint": draw.choice([False, True]), "dtype": dtype}


LINSPACE = opaque("linspace", np.linspace, _linspace_rule, example=_linspace_example)


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, which is the last if `endpoint`."""
    ends: list[Any]
    if isinstance(start, (int, float)) and isinstance(stop, (int, float)):
        ends, working = [float(start), float(stop)], float64
    else:
        given = fixed(start), fixed(stop)
        ends = [x if type(x) in (int, float, complex) else asarray(x) for x in given]
        working = result_type(*ends, 1.0)
        ends = [asarray(x, dtype=working) for x in ends]
    (num,) = as_shape(num)
    dtype = working if dtype is None else as_dtype(dtype)
    return apply_on(device, LINSPACE, *ends, num=num, endpoint=bool(endpoint), dtype=dtype)
