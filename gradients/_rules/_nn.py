"""Rules for the activations, losses and norms of `nn`. `gelu` needs none of its own.

They are composites, whose guards against overflow make slow gradients, and wrong ones where they
take effect.
"""

from collections.abc import Sequence
from typing import Any

from ... import ops
from ..._ir import Shape
from ...ops import nn
from ...ops._core import Tensor, apply
from .._core import differentiable, pointwise, scale, widened
from ._reductions import with_axes


def _softmax_rule(g: Tensor, out: Tensor, axis: Shape) -> Tensor:
    return scale(g - ops.sum(widened(scale(g, out)), axis=axis, keepdims=True), out)


def _log_softmax_rule(g: Tensor, out: Tensor, axis: Shape) -> Tensor:
    return g - scale(ops.sum(widened(g), axis=axis, keepdims=True), ops.exp(out))


def _logsumexp_rule(g: Tensor, x: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    return scale(with_axes(g, axis, keepdims), apply(nn.SOFTMAX, x, axis=axis))


def _cross_entropy_rule(
    g: Tensor, logits: Tensor, labels: Any, axis: int, reduction: str
) -> Tensor:
    labels, g = ops.expand_dims(labels, axis=axis), widened(g)
    hot = nn.one_hot(labels, logits.shape[axis], axis)
    if reduction != "sum":
        g = g / labels.size if reduction == "mean" else ops.expand_dims(g, axis=axis)
    return scale(g, apply(nn.SOFTMAX, widened(logits), axis=(axis,)) - hot)


def _layer_norm_rule(
    g: Tensor, x: Tensor, affine: Sequence[Tensor], needed: list[bool], eps: float, weighted: bool
) -> list[Tensor | None]:
    if not x.shape[-1]:
        return []
    g = widened(g)
    standard, slope = nn.standardize(ops.astype(x, g.dtype, copy=False), eps)
    gx = None
    if needed[0]:
        inner = g * affine[0] if weighted else g
        along = ops.mean(inner * standard, axis=-1, keepdims=True)
        gx = (inner - ops.mean(inner, axis=-1, keepdims=True) - standard * along) * slope
    return [gx, g * standard if weighted and needed[1] else g, g]


pointwise(nn.SIGMOID, "x", x=lambda out: out * (1 - out))
pointwise(nn.SOFTPLUS, "x", x=lambda x: nn.sigmoid(x))
differentiable(nn.SOFTMAX, "x", x=_softmax_rule)
differentiable(nn.LOG_SOFTMAX, "x", x=_log_softmax_rule)
differentiable(nn.LOGSUMEXP, "x", x=_logsumexp_rule)
differentiable(nn.CROSS_ENTROPY, "logits, labels", logits=_cross_entropy_rule)
differentiable(nn.LAYER_NORM, "x, *affine", together=_layer_norm_rule)
