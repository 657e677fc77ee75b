"""What the rules of `eig`, `eigh` and `svd` do at repeated values.

Turning two vectors is resisted by the gap between their values, so the gradient has a quotient that
is 0 / 0 there. Its limit depends on the function of the results, of which a rule sees only the
gradient. So the limit is given where that gradient shows it, and is otherwise NaN.
"""

import math

import numpy as np

from .. import ops
from ..ops._norms import largest
from ..ops._tensor import Tensor
from ._primitives import as_one_op, scale, stop_gradient

_ROUNDING = 8  # in units of the last place of the largest eigenvalue or singular value
_STEEPNESS = 8  # how many times as fast as `f` the ratio of `f'` to `f` may change


def gaps_of(values: Tensor) -> Tensor:
    return values[..., None, :] - values[..., None]


def column_sizes(g: Tensor) -> Tensor:
    """For each vector, the size of its gradient, against which rounding error is judged."""
    return largest(ops.abs(stop_gradient(g)), (g.ndim - 2,), False)


def pair_sizes(sizes: Tensor) -> Tensor:
    return sizes[..., None, :] + sizes[..., None]


def _is_zero(gaps: Tensor, values: Tensor) -> Tensor:
    """Which of a matrix of `gaps` are no more than the rounding error of `values`."""
    peak = largest(ops.abs(values), (values.ndim - 1,), True)[..., None]
    return ops.abs(gaps) <= peak * (_ROUNDING * float(np.finfo(gaps.dtype).eps))


def _has_cancelled(rest: Tensor, size: Tensor) -> Tensor:
    return ops.abs(rest) <= size * math.sqrt(np.finfo(rest.dtype).eps)


def is_null(values: Tensor) -> Tensor:
    return _is_zero(values[..., None], values)[..., 0]


def is_repeated(values: Tensor) -> Tensor:
    return ops.sum(_is_zero(gaps_of(values), values), axis=-1) > 1


def quotient(pull: Tensor, gaps: Tensor, values: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """`pull / gaps`, but 0 where both are rounding error; and where that is."""
    lost = _is_zero(gaps, values) & _has_cancelled(pull, size)
    return ops.where(lost, 0, pull * (1 / ops.where(lost, 1, gaps))), lost


def turning(
    pull: Tensor, stretch: Tensor, sizes: Tensor, values: Tensor, g: Tensor | None
) -> Tensor:
    """The gradient's part off the diagonal, in the basis of the vectors.

    Args:
        pull: The gradient for turning each pair of vectors.
        stretch: That for stretching and shearing them, which they cannot do.
        sizes: The `column_sizes` of the vectors' gradient.
        g: The gradient of `values`.
    """
    diagonal = np.eye(values.shape[-1], dtype=bool)
    pull = ops.where(diagonal, 0, pull)  # that is a phase
    result, lost = quotient(pull, gaps_of(values), values, pair_sizes(sizes))
    if g is None:  # a function of the space that they span, for which the limit is 0
        return result
    limit = _limit(lost, sizes, *stop_gradient((pull, stretch, values, g)))
    return ops.where(lost & ~diagonal, limit, result)


@as_one_op
def _limit(
    lost: Tensor, sizes: Tensor, pull: Tensor, stretch: Tensor, values: Tensor, g: Tensor
) -> Tensor:
    """The limits of the quotients that are `lost`.

    If `G` is the gradient of `V @ diag(f(w)) @ V.T`, in the basis `V`, they are `f' * G`. Now
    `stretch` is `2 * f * G` and `g` is the diagonal of `f' * G`, so the diagonals give the ratio.
    """

    def total(terms: Tensor, among: Tensor = lost) -> Tensor:
        """For each value, a sum over those that equal it."""
        return ops.sum(ops.where(among, ops.abs(terms), 0), axis=-1, keepdims=True)

    own = ops.real(ops.linalg.diagonal(stretch))
    row, slopes = own[..., None, :], g[..., None, :]
    weight, movement = total(row), total(slopes)
    has_ratio = ~_has_cancelled(weight, total(sizes[..., None, :]))
    signed = ops.sum(ops.where(lost, slopes * ops.sign(row), 0), axis=-1, keepdims=True)
    ratio = ops.where(has_ratio, signed / weight, 0)
    is_flat, is_unsheared = movement == 0, _has_cancelled(stretch, pair_sizes(sizes))
    # An even diagonal would fit a ratio whatever the function, so it proves nothing.
    is_proof = is_flat | is_unsheared | ~_has_cancelled(total(gaps_of(own)), weight)
    # If `f` is steep enough to tell equal values apart, their ratios differ by as much.
    equal = _is_zero(gaps_of(values), values)
    slack = _STEEPNESS * total(pull, equal) / total(stretch, equal) * movement
    misfit = total(slopes - ratio * row)
    fits = (_has_cancelled(misfit, movement) | (misfit <= slack)) & is_proof
    # Otherwise the vectors must be unused, and the values too, but for a sum over a null space.
    is_sum = is_null(values)[..., None] & _has_cancelled(total(gaps_of(g)), movement)
    is_known = ops.where(has_ratio, fits, is_unsheared & (is_flat | is_sum))
    return ops.where(is_known, ratio * stretch, math.nan)


def first_order_only(derivative: Tensor, x: Tensor, troubled: Tensor) -> Tensor:
    """`derivative`, whose own derivative is NaN for each matrix `x` with a `troubled` value."""
    slope = ops.astype(ops.where(ops.any(troubled, axis=-1), math.nan, 0), x.dtype)
    zero = ops.sum(scale(x - stop_gradient(x), slope[..., None, None]), axis=(-2, -1))
    key = (..., *[None] * (derivative.ndim - zero.ndim))
    # Zero beats NaN in `scale`. Spreading it first leaves a gradient no sum in which to cancel.
    zeros = scale(ops.broadcast_to(zero[key], derivative.shape), slope[key])
    return derivative + (zeros if derivative.dtype.kind == "c" else ops.real(zeros))
