"""What the rules of `eig`, `eigh` and `svd` do at repeated values.

Turning two vectors is resisted by the gap between their values, so the gradient has a quotient that
is 0 / 0 there. Its limit depends on the function of the results, which a rule cannot see. So it is
NaN.
"""

import math
from functools import reduce

import numpy as np

from ... import ops
from ...ops._core import Tensor
from ...ops.linalg import largest
from .._core import scale, stop_gradient

_ROUNDING = 8  # in units of the last place of the largest eigenvalue or singular value


def gaps_of(values: Tensor) -> Tensor:
    return values[..., None, :] - values[..., None]


def is_used(values: Tensor, g: Tensor | None, *vectors: Tensor) -> Tensor:
    """Whether any gradient reaches each value or its column of `vectors`."""
    used = ops.zeros(values.shape, dtype=bool) if g is None else g != 0
    return reduce(ops.logical_or, [ops.any(each != 0, axis=-2) for each in vectors], used)


def _is_zero(gaps: Tensor, values: Tensor) -> Tensor:
    """Which of a matrix of `gaps` are no more than the rounding error of `values`."""
    peak = largest(ops.abs(values), (values.ndim - 1,), True)[..., None]
    return ops.abs(gaps) <= peak * (_ROUNDING * float(np.finfo(gaps.dtype).eps))


def is_null(values: Tensor) -> Tensor:
    return _is_zero(values[..., None], values)[..., 0]


def is_repeated(values: Tensor) -> Tensor:
    return ops.sum(_is_zero(gaps_of(values), values), axis=-1) > 1


def turning(pull: Tensor, values: Tensor, used: Tensor) -> Tensor:
    """The gradient's part off the diagonal, in the basis of the vectors.

    Values that differ only by rounding, as the zeros of a covariance do, harm nothing if unused.

    Args:
        pull: The gradient for turning each pair of vectors. Its diagonal is a phase.
    """
    diagonal, gaps = np.eye(values.shape[-1], dtype=bool), gaps_of(values)
    is_lost = (gaps == 0) | (_is_zero(gaps, values) & (used[..., None, :] | used[..., None]))
    inverse = ops.where(is_lost, math.nan, 1 / ops.where(is_lost, 1, gaps))
    return pull * ops.where(diagonal, 0, inverse)


def first_order_only(derivative: Tensor, x: Tensor, troubled: Tensor) -> Tensor:
    """`derivative`, whose own derivative is NaN for each matrix `x` with a `troubled` value."""
    slope = ops.astype(ops.where(ops.any(troubled, axis=-1), math.nan, 0), x.dtype)
    zero = ops.sum(scale(x - stop_gradient(x), slope[..., None, None]), axis=(-2, -1))
    key = (..., *[None] * (derivative.ndim - zero.ndim))
    # Zero beats NaN in `scale`. Spreading it first leaves a gradient no sum in which to cancel.
    zeros = scale(ops.broadcast_to(zero[key], derivative.shape), slope[key])
    return derivative + (zeros if derivative.dtype.kind == "c" else ops.real(zeros))
