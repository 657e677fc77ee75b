"""Rules for reductions and running totals. None divides by an element, which may be zero."""

import math

from ... import ops
from ..._ir import Shape
from ...ops._array import CUMULATIVE_PROD, CUMULATIVE_SUM, MAX, MIN, PROD, SUM, conjugate
from ...ops._core import Tensor
from .._core import differentiable, scale, widened
from ._structure import span


def with_axes(reduced: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    """The result of a reduction, or its gradient, in a shape that broadcasts to the operand's."""
    return reduced if keepdims else ops.expand_dims(reduced, axis=axis)


def attains(x: Tensor, extreme: Tensor) -> Tensor:
    """Where `x` has the value of its maximum or minimum, which is NaN if any element is."""
    return (x == extreme) | (x != x)


def share_evenly(g: Tensor, winners: Tensor, axis: Shape) -> Tensor:
    shares = ops.astype(winners, ops.result_type(g, ops.float32))
    return scale(g / ops.sum(shares, axis=axis, keepdims=True), shares)


def _sum_rule(g: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    leading = axis == tuple(range(len(axis)))  # broadcasting puts those back
    return g if keepdims or leading else ops.expand_dims(g, axis=axis)


def _extreme_rule(g: Tensor, x: Tensor, out: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    winners = attains(x, with_axes(out, axis, keepdims))
    return share_evenly(with_axes(g, axis, keepdims), winners, axis)


def _product_before(x: Tensor, axis: int) -> Tensor:
    return span(ops.cumulative_prod(x, axis=axis, include_initial=True), axis, None, -1)


def _prod_rule(g: Tensor, x: Tensor, axis: Shape, keepdims: bool) -> Tensor:
    last, ends = x.ndim - len(axis), range(-len(axis), 0)
    moved = ops.moveaxis(ops.astype(x, g.dtype, copy=False), axis, ends)
    rows = ops.reshape(moved, (*moved.shape[:last], math.prod(moved.shape[last:])))
    after = ops.flip(_product_before(ops.flip(rows, axis=last), last), axis=last)
    others = ops.reshape(scale(_product_before(rows, last), after), moved.shape)
    return scale(with_axes(g, axis, keepdims), conjugate(ops.moveaxis(others, ends, axis)))


def _cumulative_sum_rule(g: Tensor, axis: int, include_initial: bool) -> Tensor:
    backwards = ops.flip(span(g, axis, 1, None) if include_initial else g, axis=axis)
    return ops.flip(ops.cumulative_sum(widened(backwards), axis=axis), axis=axis)


def _cumulative_prod_rule(g: Tensor, x: Tensor, axis: int, include_initial: bool) -> Tensor:
    x = conjugate(ops.astype(x, g.dtype, copy=False))
    # Solve total[i] = g[i] + x[i + 1] * total[i + 1], doubling the reach of each sum at each step.
    total = span(g, axis, 1, None) if include_initial else g
    links, reach = span(x, axis, 1, None), 1
    while reach < x.shape[axis]:
        extended = span(total, axis, None, -reach) + scale(span(total, axis, reach, None), links)
        total = ops.concat([extended, span(total, axis, -reach, None)], axis=axis)
        links = scale(span(links, axis, None, -reach), span(links, axis, reach, None))
        reach *= 2
    return scale(total, _product_before(x, axis))


differentiable(SUM, "x", x=_sum_rule, linear="jointly")
differentiable(MAX, "x", x=_extreme_rule)
differentiable(MIN, "x", x=_extreme_rule)
differentiable(PROD, "x", x=_prod_rule)
differentiable(CUMULATIVE_SUM, "x", x=_cumulative_sum_rule, linear="jointly")
differentiable(CUMULATIVE_PROD, "x", x=_cumulative_prod_rule)
