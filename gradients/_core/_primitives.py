"""The few ops that differentiation itself needs."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from ... import ops
from ..._base import is_container, replace
from ..._ir import CPU, Array, Device, DType, Kind, Op, Shape, Spec, placed, spec_of
from ..._queues import ambient
from ...ops._core import (
    CHEAP,
    PACK,
    Example,
    Sampler,
    Tensor,
    Unplaced,
    apply,
    apply_binary,
    broadcast_shape,
    composite,
    current_tracer,
    declare,
    fixed,
    move,
    trace,
    view,
)
from ...ops._parallel import ParallelDevice, depth
from ._table import differentiable

_LONG_SUM = 4096  # terms, whose float32 sum in sequence may be off by 1e-4

Like: TypeAlias = Spec | Tensor
"""Stands for a value's shape and dtype. It is the tensor itself if its lengths depend on data."""


def like(x: Tensor) -> Like:
    return x._spec if x._spec.known else x._snapshot()


def widened(x: Tensor) -> Tensor:
    return ops.astype(x, np.result_type(x.dtype, np.float32), copy=False)


def laid_out_as(g: Tensor, model: Like) -> Tensor:
    """`g` packed, with its axes in memory in the order of the model's."""
    spec = model._spec if isinstance(model, Tensor) else model
    have, spec = g._spec.example or g._spec, spec.example or spec
    if spec.contiguous or 0 in (spec.strides[axis] for axis in spec.axis_order):
        return g if have.contiguous and not g._spec.example else apply(PACK, g)
    if have.strides == spec.strides and spec.dense:
        return g
    order = (*spec.axis_order, *(axis for axis in range(g.ndim) if axis not in spec.axis_order))
    back = sorted(range(g.ndim), key=order.__getitem__)
    return ops.permute_dims(apply(PACK, ops.permute_dims(g, order)), back)


def is_small_part(part: Spec, whole: Spec) -> bool:
    """Whether work on `part` alone costs far less than a pass over `whole`."""
    is_fixed = part.known and whole.known and not (part.example or whole.example)
    return is_fixed and 4 * part.size <= whole.size


def as_one_op(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a part of a rule that applies many ops: a composite, so its Python runs only once.

    Tensors go by position, and attributes by name. A graph gets the ops, which have public names.
    """
    name = function.__name__.strip("_").replace("_", " ")
    op = Op(name, Kind.COMPOSITE, rule=partial(trace, function), decomposition=function)

    def run(*operands: Tensor, **params: Any) -> Tensor:
        if current_tracer() is not None:
            return function(*operands, **params)
        return apply(op, *operands, **params)

    return run


def _one_array(draw: Sampler) -> Example:
    return [draw.array(draw.shape(), draw.dtype("fc"))], {}


def _two_arrays(draw: Sampler) -> Example:
    shape, dtype = draw.shape(), draw.dtype("fc")
    return [draw.array(shape, dtype), draw.array(draw.broadcastable(shape), dtype)], {}


IDENTITY = view("identity", lambda x: x[...], example=_one_array)
STOP_GRADIENT = view("stop_gradient", lambda x: x[...], example=_one_array)
differentiable(IDENTITY, "x", x=lambda g: g, linear="jointly")


def stop_gradient(x: Any, /) -> Any:
    """The same values, as constants to every tape and accumulator. `x` may be nested."""
    if is_container(type(x)):
        return replace(x, Tensor, stop_gradient)
    return apply(STOP_GRADIENT, x)


def isolated(x: Tensor) -> Tensor:
    """A value equal to `x` that can be watched apart from it, and still leads back to it."""
    x = x._read()
    x._current()
    return apply(IDENTITY, x) if x._history else Tensor(x._snapshot()._source, x._spec)


def _scale_one(a: Any, b: Any) -> Any:
    product = a * b
    return np.where((product != product) & ((a == 0) | (b == 0)), 0, product)


def _scale_all(a: Array, b: Array) -> Any:
    product = np.multiply(a, b, out=...)
    if not product.size:
        return product
    peak = product.item(product.argmax())  # the cheapest way to find a NaN
    if peak != peak:
        product[np.isnan(product) & ((a == 0) | (b == 0))] = 0
    return product


def _scale_rule(a: Spec, b: Spec) -> tuple[Shape, DType]:
    if a.dtype != b.dtype or a.dtype.kind not in "fc":
        raise TypeError(f"scale is not defined for {a.dtype} and {b.dtype}")
    return broadcast_shape("scale", a, b), a.dtype


SCALE = declare(
    "scale",
    Kind.ELEMENTWISE,
    rule=_scale_rule,
    reference=_scale_one,
    shortcut=lambda *_: _scale_all,
    cost=2 * CHEAP,
    example=_two_arrays,
)


def scale(g: Tensor, factor: Tensor) -> Tensor:
    """`g * factor`, except that zero times anything is zero, so a branch not taken adds nothing."""
    if g._spec.dtype != factor._spec.dtype:
        dtype = np.result_type(g.dtype, factor.dtype)
        g, factor = ops.astype(g, dtype, copy=False), ops.astype(factor, dtype, copy=False)
    return apply_binary(SCALE, g, factor)


def _plain_after(value: Array, other: Array) -> Any:
    return np.where(True, value, other)


@composite("after", reference=_plain_after, example=_two_arrays)
def AFTER(value: Tensor, other: Tensor) -> Tensor:
    """`value`, broadcast against `other`, which it depends on: if that fails, so does this."""
    return ops.where(True, value, other)


differentiable(AFTER, "value, other", value=lambda g: g, linear="jointly")


def is_settled(x: Tensor) -> bool:
    """Whether `x` can no longer fail, and nothing is recording what depends on it."""
    return type(x._source) is np.ndarray and not ambient.get().interceptors


def after(derivative: Tensor, value: Tensor) -> Tensor:
    """Make `derivative` fail if `value` does, and be found connected to it by outer tapes."""
    if is_settled(value):
        return derivative
    with Unplaced():
        return apply(AFTER, derivative, value)


def _sum(g: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    """NumPy adds in sequence, and so loses digits, unless the axes are innermost in memory."""
    spec = g._spec
    is_pairwise = spec.contiguous and axis == tuple(range(axis[0], spec.ndim))
    is_long = not is_pairwise and math.prod(spec.shape[at] for at in axis) > _LONG_SUM
    dtype = np.result_type(spec.dtype, np.float64 if is_long else np.float32)
    return ops.sum(g, axis=axis, keepdims=keepdims, dtype=dtype)


def _fit_known(g: Tensor, shape: Shape, dtype: DType) -> Tensor:
    if g._spec.dtype.kind == "c" and dtype.kind != "c":
        g = ops.real(g)
    have = g._spec.shape
    if have != shape:
        if extra := tuple(range(len(have) - len(shape))):
            g = _sum(g, extra, False)
            have = g._spec.shape
        lengths = zip(have, shape[len(shape) - len(have) :], strict=True)
        if stretched := tuple([at for at, (n, want) in enumerate(lengths) if want == 1 != n]):
            g = _sum(g, stretched, True)
    if g._spec.dtype != dtype:
        g = ops.astype(g, dtype)
    return g if g._spec.shape == shape else ops.broadcast_to(g, shape)


def _plain_fit(g: Array, like: Array) -> Any:
    shape = (1,) * (g.ndim - like.ndim) + like.shape
    return g.sum(tuple(at for at, n in enumerate(shape) if n == 1)).reshape(like.shape)


@composite("fit", shaped_like=1, reference=_plain_fit, example=_two_arrays)
def FIT(g: Tensor, like: Tensor) -> Tensor:
    """For lengths that depend on data: a composite is traced only once they are known."""
    return apply(PACK, _fit_known(g, like.shape, like.dtype))


differentiable(FIT, "gradient, like", gradient=lambda g: g, linear="jointly")


def _now(spec: Spec) -> Shape:
    return (spec.example or spec).shape


def fit(g: Tensor, like: Like) -> Tensor:
    """`g` summed, broadcast and cast to the shape, dtype and device of `like`. It never waits."""
    have, want = g._spec, like if type(like) is Spec else like._spec  # type: ignore[union-attr]
    if have is want and have.known:
        return g
    with Unplaced():
        known = have.known and want.known
        if (have.example or want.example) and _now(have) != _now(want):
            known = False  # which axes to sum depends on which have length 1
        g = _fit_known(g, want.shape, want.dtype) if known else _fit_late(g, like, want)
        return _collect(g, want.device)


def _collect(g: Tensor, device: Device) -> Tensor:
    """`g` on `device`. What was copied to every component has the sum of their gradients."""
    source = g._spec.device
    if isinstance(source, ParallelDevice) and depth(source) > depth(device):
        return reduce(ops.add, [_collect(part, device) for part in source.unpack(g)])
    return move(g, device)


def _fit_late(g: Tensor, like: Like, want: Spec) -> Tensor:
    model = ops.broadcast_to(ops.zeros((), dtype=want.dtype), want.shape) if want.known else like
    result = apply(FIT, g, model)  # type: ignore[arg-type]
    if want.known and not result._spec.known:
        result._spec = placed(spec_of(tuple(map(fixed, want.shape)), want.dtype), result.device)
    return result


def zeros_as(like: Like) -> Tensor:
    """Zeros of the shape and dtype of `like`. Unlike `like.shape`, it never waits."""
    if isinstance(like, Tensor):
        return ops.zeros_like(like)
    return ops.zeros(
        like.shape, dtype=like.dtype, device=None if like.device is CPU else like.device
    )
