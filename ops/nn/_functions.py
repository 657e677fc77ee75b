"""The public functions of `nn`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ..._ir import Array, Op, Shape
from .. import _array as xp
from .._array import GELU_FLOAT32, erf
from .._core import (
    CHEAP,
    Example,
    Ints,
    Operand,
    Sampler,
    Tensor,
    apply,
    elementwise,
    one_axis,
    opaque,
    sorted_axes,
)
from ._convolution import conv2d
from ._layers import headroom, layer
from ._pooling import avg_pool2d, max_pool2d

__all__ = [
    "avg_pool2d",
    "conv2d",
    "cross_entropy",
    "gelu",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "max_pool2d",
    "relu",
    "sigmoid",
    "softmax",
    "softplus",
]

_SATURATED = 40.0  # from here on 1 + exp(x) is exp(x), even in float64; float32 holds exp(2 * 40)


def _special() -> Any:
    import scipy.special

    return scipy.special


def _activation_example(draw: Sampler) -> Example:
    return [draw.array(draw.shape(), draw.dtype("f"), -6, 6)], {}


def _relu_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(), draw.dtype("if"))
    return [x, np.zeros((), x.dtype)], {}


RELU = elementwise("relu", np.maximum, CHEAP, example=_relu_example)
"""`maximum(x, 0)`, but an op apart, because at a tie none of its gradient goes to `x`."""


def relu(x: Operand, /) -> Tensor:
    """`maximum(x, 0)`."""
    x = xp.asarray(x)
    if x.dtype.kind == "c":
        raise TypeError(f"relu is not defined for {x.dtype}")
    return apply(RELU, x, 0)


@layer("sigmoid", lambda x: _special().expit(x), _activation_example)
def SIGMOID(x: Tensor) -> Tensor:
    odds = xp.exp(xp.minimum(x, _SATURATED))
    return odds / (odds + 1)


def sigmoid(x: Operand, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply(SIGMOID, x)


@layer("softplus", lambda x: np.logaddexp(x, 0), _activation_example)
def SOFTPLUS(x: Tensor) -> Tensor:
    return xp.where(x > _SATURATED, x, xp.log1p(xp.exp(xp.minimum(x, 2 * _SATURATED))))


def softplus(x: Operand, /) -> Tensor:
    """`log(1 + exp(x))`."""
    return apply(SOFTPLUS, x)


def _plain_gelu(x: Array, *, approximate: bool) -> Any:
    if approximate:
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    return x * _special().ndtr(x)


@layer(
    "gelu",
    _plain_gelu,
    lambda draw: (_activation_example(draw)[0], {"approximate": draw.choice([False, True])}),
)
def GELU(x: Tensor, *, approximate: bool) -> Tensor:
    if x.dtype == np.float32 and not approximate:
        return apply(GELU_FLOAT32, x)
    x = xp.maximum(x, -_SATURATED)
    if approximate:
        near, slope = xp.minimum(x, _SATURATED), math.sqrt(2 / math.pi)
        step = xp.tanh(near * (near * near * (0.044715 * slope) + slope))
    else:
        step = erf(x * math.sqrt(0.5))
    return x * (step * 0.5 + 0.5)


def gelu(x: Operand, /, approximate: bool | Literal["none", "tanh"] = False) -> Tensor:
    """`x` times the normal distribution function of `x`; or if `approximate`, its tanh form."""
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"gelu: approximate must be a bool, 'none' or 'tanh', not {approximate!r}")
    return apply(GELU, x, approximate=approximate in (True, "tanh"))


def _below_peak(x: Tensor, peak: Tensor, factor: float = 1) -> Tensor:
    """`(x - peak) * factor`."""
    huge = float(np.finfo(x.dtype).max)  # stands in for infinity, whose differences are NaN
    x, peak = xp.minimum(x, huge), xp.maximum(xp.minimum(peak, huge), -huge)
    return x - peak if factor == 1 else x * factor - peak * factor


def _exponentials(x: Tensor, axis: Shape) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's peak, `x` less that peak, the exponentials of that, and each row's sum."""
    if all(x.shape[index] for index in axis):
        peak = xp.max(x, axis=axis, keepdims=True)
    else:
        peak = xp.sum(x, axis=axis, keepdims=True) - math.inf
    shifted = _below_peak(x, peak)
    powers = xp.exp(shifted)
    # A sum is at least 1, but for a row of -inf, where it is 0 and must not divide.
    return peak, shifted, powers, xp.maximum(xp.sum(powers, axis=axis, keepdims=True), 0.5)


def _rows_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1, min_side=1), draw.dtype("f"))
    return [x], {"axis": draw.choice([(x.ndim - 1,), draw.axes(x.shape) or (0,)])}


def _logsumexp_example(draw: Sampler) -> Example:
    operands, params = _rows_example(draw)
    return operands, {**params, "keepdims": draw.choice([False, True])}


@layer("softmax", lambda x, axis: _special().softmax(x, axis), _rows_example)
def SOFTMAX(x: Tensor, *, axis: Shape) -> Tensor:
    _, _, powers, total = _exponentials(x, axis)
    return powers / total


@layer("log_softmax", lambda x, axis: _special().log_softmax(x, axis), _rows_example)
def LOG_SOFTMAX(x: Tensor, *, axis: Shape) -> Tensor:
    _, shifted, _, total = _exponentials(x, axis)
    return shifted - xp.log(total)


@layer("logsumexp", lambda x, **params: _special().logsumexp(x, **params), _logsumexp_example)
def LOGSUMEXP(x: Tensor, *, axis: Shape, keepdims: bool) -> Tensor:
    peak, _, _, total = _exponentials(x, axis)
    # The branch gives a row of -inf a gradient of 0.
    result = xp.where(peak == -math.inf, -math.inf, peak + xp.log(total))
    return result if keepdims else xp.squeeze(result, axis=axis)


def _over(op: Op, x: Operand, axis: Ints | None, **params: Any) -> Tensor:
    x = xp.asarray(x)
    return apply(op, x, axis=sorted_axes(op.name, axis, x.ndim), **params)


def softmax(x: Operand, /, axis: Ints | None = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`. A row that is all -inf gives zeros."""
    return _over(SOFTMAX, x, axis)


def log_softmax(x: Operand, /, axis: Ints | None = -1) -> Tensor:
    """`log(softmax(x))`, which stays finite where `softmax` rounds to 0."""
    return _over(LOG_SOFTMAX, x, axis)


def logsumexp(x: Operand, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, or over all axes."""
    return _over(LOGSUMEXP, x, axis, keepdims=bool(keepdims))


def _plain_layer_norm(x: Array, *affine: Array, eps: float, weighted: bool) -> Any:
    result = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return _scale_and_shift(result, affine, weighted)


def _scale_and_shift(x: Any, affine: Sequence[Any], weighted: bool) -> Any:
    return functools.reduce(operator.add, affine[weighted:], x * affine[0] if weighted else x)


def _layer_norm_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1, min_side=3), draw.dtype("f"))
    weighted, biased = draw.choice([False, True]), draw.choice([False, True])
    affine = [draw.array(x.shape[-1:], x.dtype) for _ in range(weighted + biased)]
    return [x, *affine], {"eps": 1e-5, "weighted": weighted}


@layer("layer_norm", _plain_layer_norm, _layer_norm_example)
def LAYER_NORM(x: Tensor, *affine: Tensor, eps: float, weighted: bool) -> Tensor:
    if not x.ndim or any(each.shape != x.shape[-1:] for each in affine):
        shapes = [each.shape for each in affine]
        raise ValueError(f"layer_norm: shape {x.shape} needs a last axis to match each of {shapes}")
    if not x.shape[-1]:
        return x * 1
    result: Tensor = _scale_and_shift(standardize(x, eps)[0], affine, weighted)
    return result


def standardize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each row less its mean and times `1 / sqrt(variance + eps)`, and that factor."""
    # Centre on the middle of each row's range, so that a constant row is exactly 0, and shrink rows
    # whose squares could overflow. Those still dwarf `eps`, so the result is the same.
    top = xp.max(x, axis=-1, keepdims=True) * 0.5
    bottom = xp.min(x, axis=-1, keepdims=True) * 0.5
    count, limit = x.shape[-1], float(np.finfo(x.dtype).max) ** 0.3
    shrink = limit / xp.maximum(top - bottom, limit)
    if not eps:  # then nothing hides squares that underflow, so enlarge their rows
        bits = np.finfo(x.dtype).maxexp
        shrink = xp.where(top - bottom < 2 ** (-0.4 * bits), 2 ** (0.75 * bits), shrink)
    x = (x - (top + bottom)) * shrink
    x = x - xp.sum(x, axis=-1, keepdims=True) / count
    scale = 1 / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) / count + eps)
    return x * scale, shrink * scale


def layer_norm(
    x: Operand, /, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis."""
    if not eps >= 0:
        raise ValueError(f"layer_norm: eps must not be negative, but is {eps}")
    affine = [each for each in (weight, bias) if each is not None]
    return apply(LAYER_NORM, x, *affine, eps=float(eps), weighted=weight is not None)


def _check_labels(labels: Array, *, classes: int) -> Array:
    indices = labels.astype(np.int64)
    unsigned = indices.view(np.uint64)  # negatives look huge
    if labels.size and unsigned.item(unsigned.argmax()) >= classes:  # quicker than `max`
        label = labels[(labels < 0) | (labels >= classes)][0]
        raise IndexError(f"label {label} is out of range for {classes} classes")
    return indices


CHECK_LABELS = opaque(
    "check_labels",
    _check_labels,
    lambda labels, *, classes: (labels.shape, np.int64),
    example=lambda draw: ([draw.array(draw.shape(), draw.dtype("iu"), 0, 3)], {"classes": 4}),
)

_REDUCTIONS = ("mean", "sum", "none")
_MAX_MASKED = 32  # classes; with more, looking each label up beats comparing it with them all


def one_hot(labels: Tensor, classes: int, axis: int) -> Tensor:
    """Whether each place along `axis`, on which `labels` has length 1, is the label's."""
    return labels == np.arange(classes).reshape((-1,) + (1,) * (labels.ndim - axis - 1))


def _plain_cross_entropy(logits: Array, labels: Array, *, axis: int, reduction: str) -> Any:
    logs = _special().log_softmax(logits, axis)
    losses = -np.take_along_axis(logs, np.expand_dims(labels, axis), axis).squeeze(axis)
    return losses if reduction == "none" else getattr(np, reduction)(losses)


def _cross_entropy_example(draw: Sampler) -> Example:
    logits = draw.array(draw.shape(min_dims=1, min_side=1), draw.dtype("f"))
    labels = draw.array(logits.shape[:-1], np.dtype(np.int64), 0, logits.shape[-1] - 1)
    return [logits, labels], {"axis": logits.ndim - 1, "reduction": draw.choice(_REDUCTIONS)}


@layer("cross_entropy", _plain_cross_entropy, _cross_entropy_example, floats=1)
def CROSS_ENTROPY(logits: Tensor, labels: Tensor, *, axis: int, reduction: str) -> Tensor:
    if labels.dtype.kind not in "iu":
        raise TypeError(f"cross_entropy needs integer labels, not {labels.dtype}")
    if labels.shape != (expected := logits.shape[:axis] + logits.shape[axis + 1 :]):
        raise ValueError(
            f"cross_entropy: logits of shape {logits.shape}, with classes on axis {axis}, need "
            f"labels of shape {expected}, not {labels.shape}"
        )
    indices = xp.expand_dims(apply(CHECK_LABELS, labels, classes=logits.shape[axis]), axis=axis)
    peak, _, _, total = _exponentials(logits, (axis,))
    if 0 < logits.shape[axis] <= _MAX_MASKED:  # then it fuses with the rest
        chosen = xp.where(one_hot(indices, logits.shape[axis], axis), logits, 0)
        picked = xp.sum(chosen, axis=axis, keepdims=True)
    else:
        picked = xp.take_along_axis(logits, indices, axis=axis)
    if reduction == "mean":  # which may be finite although a loss, or their sum, is not
        factor = headroom(labels.size)
        return xp.mean(xp.log(total) * factor - _below_peak(picked, peak, factor)) / factor
    losses = xp.log(total) - _below_peak(picked, peak)
    return xp.squeeze(losses, axis=axis) if reduction == "none" else xp.sum(losses)


def cross_entropy(
    logits: Operand,
    labels: Operand,
    /,
    *,
    axis: int = -1,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """`-log_softmax(logits)` at each integer label, with the classes along `axis`.

    A label that is negative or too large is an `IndexError`, which arrives late.
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}")
    logits = xp.asarray(logits)
    axis = one_axis("cross_entropy", axis, logits.ndim)
    return apply(CROSS_ENTROPY, logits, labels, axis=axis, reduction=reduction)
