"""Rules for linear algebra. docs/gradient-rules.md gives the conventions at singular points."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ... import ops
from ..._ir import Array, Op
from ...ops._array import MATMUL, conjugate
from ...ops._core import Tensor, apply, opaque
from ...ops.linalg import PINV, eig, eigh, inv, significant, solve, svd
from ...ops.linalg import _factorizations as lapack
from .._core import Like, differentiable, table
from ._spectra import first_order_only, is_null, is_repeated, is_used, turning

Gradients: TypeAlias = Sequence[Tensor | None]
"""One for each of several results. None is zero."""


def _adjoint(x: Tensor) -> Tensor:
    return conjugate(x).mT


def _or_zeros(g: Tensor | None, like: Tensor) -> Tensor:
    return ops.zeros_like(like) if g is None else g


def _lower_half(x: Tensor) -> Tensor:
    """The lower triangle, with its diagonal halved."""
    side, dtype = x.shape[-1], np.finfo(x.dtype).dtype
    return ops.multiply(x, np.tri(side, dtype=dtype) - np.eye(side, dtype=dtype) / 2)


def _folded(g: Tensor) -> Tensor:
    """From the gradient of a Hermitian matrix, that of the lower triangle which stood for it."""
    return _lower_half(g + _adjoint(g))


def _diagonal_matrix(values: Tensor) -> Tensor:
    return ops.where(np.eye(values.shape[-1], dtype=bool), values[..., None], 0)


def _skew(x: Tensor) -> Tensor:
    return (x - _adjoint(x)) * 0.5


def _matmul_left(g: Tensor, x_like: Like, y: Tensor) -> Tensor:
    y = conjugate(y)
    if y.ndim == 1:
        return g[..., None] * y
    if x_like.ndim == 1:
        return (y @ g[..., None])[..., 0] if y.ndim > 2 else y @ g
    return g @ y.mT


def _matmul_right(g: Tensor, x: Tensor, y_like: Like) -> Tensor:
    x = conjugate(x)
    if x.ndim == 1:
        return g * x if y_like.ndim == 1 else x[:, None] * g[..., None, :]
    if y_like.ndim == 1:
        return (g[..., None, :] @ x)[..., 0, :] if x.ndim > 2 else g @ x
    if y_like.ndim == 2 < x.ndim and x._spec.known and g._spec.known:
        rows = math.prod(x.shape[:-1])  # one product, instead of one for each batch and their sum
        x, g = ops.reshape(x, (rows, x.shape[-1])), ops.reshape(g, (rows, g.shape[-1]))
    return x.mT @ g


differentiable(MATMUL, "x, y", x=_matmul_left, y=_matmul_right, linear="separately")


def _solve_rule(g: Tensor, a: Tensor, b_like: Like, out: Tensor, needed: list[bool]) -> Gradients:
    if b_like.ndim == 1:
        g, out = g[..., None], out[..., None]
    gb = solve(_adjoint(a), g)
    return [-gb @ _adjoint(out) if needed[0] else None, gb[..., 0] if b_like.ndim == 1 else gb]


differentiable(lapack.SOLVE, "a, b", together=_solve_rule)
differentiable(lapack.INV, "x", x=lambda g, out: -(_adjoint(out) @ g @ _adjoint(out)))


def _adjugate(x: Array) -> Array:
    """`det(x) * inv(x)`, continued to singular matrices."""
    det = np.linalg.det(x)
    singular = (det == 0) & np.isfinite(x).all((-2, -1))
    regular = np.where((det == 0)[..., None, None], np.eye(x.shape[-1], dtype=x.dtype), x)
    result: Array = det[..., None, None] * np.linalg.inv(regular)
    if singular.any():
        u, s, vh = np.linalg.svd(x[singular])
        others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[:, None, :]).prod(-1)
        others = others * np.linalg.det(u @ vh)[:, None]
        result[singular] = ((u * others.conj()[:, None, :]) @ vh).conj().mT
    return result


ADJUGATE = opaque(
    "adjugate",
    _adjugate,
    lambda x: (x.shape, x.dtype),
    cost=lapack.INV.cost,
    example=lapack.INV.example,
)


def _adjugate_rule(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    inverse = _adjoint(inv(x))
    weight = ops.sum(conjugate(out) * g, axis=(-2, -1), keepdims=True)
    return weight * inverse - _adjoint(out) @ g @ inverse


def _slogdet_rule(g: Gradients, x: Tensor, out: Sequence[Tensor]) -> Tensor:
    weight = _or_zeros(g[1], out[1])
    if g[0] is not None and x.dtype.kind == "c":
        weight = weight + ops.imag(ops.conj(out[0]) * g[0]) * 1j
    return weight[..., None, None] * _adjoint(inv(x))


differentiable(ADJUGATE, "x", x=_adjugate_rule)
differentiable(lapack.DET, "x", x=lambda g, x: g[..., None, None] * _adjoint(apply(ADJUGATE, x)))
differentiable(lapack.SLOGDET, "x", x=_slogdet_rule)


def _cholesky_rule(g: Tensor, out: Tensor, upper: bool) -> Tensor:
    if upper:
        return _adjoint(_cholesky_rule(_adjoint(g), _adjoint(out), False))
    factor = _adjoint(out)
    return _folded(solve(factor, _adjoint(solve(factor, _lower_half(factor @ g)))))


def _eigh_rule(g: Gradients, out: Sequence[Tensor]) -> Tensor:
    values, vectors = out
    scaled = vectors * _or_zeros(g[0], values)[..., None, :]
    if g[1] is not None:
        pull = _skew(_adjoint(vectors) @ g[1])
        scaled = scaled + vectors @ turning(pull, values, is_used(values, g[0], g[1]))
    return _folded(scaled @ _adjoint(vectors))


def _eig_rule(g: Gradients, out: Sequence[Tensor]) -> Tensor:
    values, vectors = out
    back = _adjoint(vectors)
    core = _diagonal_matrix(_or_zeros(g[0], values))
    if g[1] is not None:
        lengthening = ops.real(ops.sum(ops.conj(vectors) * g[1], axis=-2, keepdims=True))
        pull = back @ (g[1] - vectors * lengthening)
        core = core + turning(pull, ops.conj(values), is_used(values, g[0], g[1]))
    return solve(back, core @ back)


def _eigvals_rule(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    again = eig(x)
    # LAPACK need not order them alike twice. Pair them by their ranks along a slanted line, on
    # which neither conjugates nor imaginary numbers tie.
    first, second = (ops.argsort(ops.real(each * (1 + 0.618j))) for each in (out, again[0]))
    pairing = ops.take_along_axis(first, ops.argsort(second))
    return _eig_rule((ops.take_along_axis(g, pairing), None), again)


def _enter_spectral(
    op: Op, rule: Callable[..., Tensor], troubled: Callable[[Tensor], Tensor], at: int | None = None
) -> None:
    """Enter `rule(g, x, out)` for an op that gives values, or has them `at` a place among vectors.

    There is no second derivative where a value is `troubled`.
    """

    def amend(tangents: Sequence[Tensor], x: Tensor, out: Any) -> list[Tensor]:
        marks = troubled(out if at is None else out[at])
        amended = [first_order_only(tangent, x, marks) for tangent in tangents]
        if at is None:
            return amended
        # Such values, with these vectors, cannot follow every change of `x`.
        repeats = ops.any(is_repeated(out[at]), axis=-1)[..., None, None]
        return [
            ops.where(marks if i == at else repeats, math.nan, t) for i, t in enumerate(amended)
        ]

    def gradient(g: Any, x: Tensor, out: Any) -> Tensor:
        return first_order_only(rule(g, x, out), x, troubled(out if at is None else out[at]))

    differentiable(op, "x", x=gradient)
    table[op].amend_tangents = amend


differentiable(lapack.CHOLESKY, "x", x=_cholesky_rule)
_enter_spectral(lapack.EIGH, lambda g, x, out: _eigh_rule(g, out), is_repeated, 0)
_enter_spectral(lapack.EIGVALSH, lambda g, x, out: _eigh_rule((g, None), eigh(x)), is_repeated)
_enter_spectral(lapack.EIG, lambda g, x, out: _eig_rule(g, out), is_repeated, 0)
_enter_spectral(lapack.EIGVALS, _eigvals_rule, is_repeated)


def _leading(basis: Tensor, g: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """The first columns and their gradient. The rest turn only as they must to stay orthogonal."""
    first = basis[..., :count]
    if g is None or basis.shape[-1] == count:
        return first, _or_zeros(g, first)
    return first, g[..., :count] - basis[..., count:] @ (_adjoint(g[..., count:]) @ first)


def _qr_rule(g: Gradients, out: Sequence[Tensor]) -> Tensor:
    side = min(out[1].shape[-2:])
    q, gq = _leading(out[0], g[0], side)
    r, gr = out[1][..., :side, :], _or_zeros(g[1], out[1])[..., :side, :]
    # In a wide matrix, the first columns settle `q`, and the rest of `r` follows from that.
    rest = gr[..., side:]
    if rest.size:
        gq = gq + q @ (r[..., side:] @ _adjoint(rest))
    r, gr = r[..., :side], gr[..., :side]
    half = _lower_half(r @ _adjoint(gr) - _adjoint(gq) @ q)
    first = _adjoint(solve(r, _adjoint(gq + q @ (half + _adjoint(half)))))
    return ops.concat([first, q @ rest], axis=-1) if rest.shape[-1] else first


def _svd_rule(g: Gradients, out: Sequence[Tensor]) -> Tensor:
    s = out[1]
    side, row = s.shape[-1], s[..., None, :]
    gs = ops.where(s == 0, 0, _or_zeros(g[1], s))  # as for `abs`
    if g[0] is None and g[2] is None:
        return (out[0][..., :side] * gs[..., None, :]) @ out[2][..., :side, :]
    u, gu = _leading(out[0], g[0], side)
    v, gv = _leading(_adjoint(out[2]), None if g[2] is None else _adjoint(g[2]), side)
    left, right = _adjoint(u) @ gu, _adjoint(v) @ gv
    # Turning both bases alike is resisted by differences of values, and oppositely by their sums.
    alike, sums = turning(_skew(left + right), s, is_used(s, g[1], gu, gv)), row + s[..., None]
    opposite = _skew(left - right) / ops.where(sums == 0, 1, sums)  # two zeros are repeated
    if g[1] is not None:  # through a zero the value may have a kink, or its vectors a jump
        gs = ops.where((s == 0) & (g[1] != 0), math.nan, gs)
    product = u @ (alike + opposite + _diagonal_matrix(gs))
    if u.shape[-2] > side:
        product = product + (gu - u @ left) / row
    result = product @ _adjoint(v)
    if v.shape[-2] > side:
        result = result + u @ _adjoint((gv - v @ right) / row)
    return result


def _svdvals_rule(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    return _svd_rule((None, g, None), svd(x, full_matrices=False))


def _is_repeated_or_null(s: Tensor) -> Tensor:
    return is_repeated(s) | is_null(s)


def _pinv_rule(g: Tensor, x: Tensor, rtol: Sequence[Any], out: Tensor) -> Tensor:
    """Not by way of `svd`, which has no derivative at repeated values, as those of the identity."""
    back = _adjoint(out)
    tall, wide = _adjoint(g) @ out @ back, back @ (out @ _adjoint(g))
    result = tall - x @ (out @ tall) + wide - (wide @ out) @ x - back @ g @ back
    if not rtol:
        return result
    # Values that were cut off need not be small, and then they pull on those that were kept.
    u, s, vh = svd(x, full_matrices=False)
    kept = significant(s, x, ops.asarray(rtol[0]))
    mixed = kept[..., None] != kept[..., None, :]
    low, high = (pick(s[..., None], s[..., None, :]) for pick in (ops.minimum, ops.maximum))
    core = _adjoint(u) @ result @ _adjoint(vh)
    weight = ops.where(mixed, low / ops.where(mixed, (high - low) * (high + low), 1), 0)
    return result + u @ ((core * low + _adjoint(core) * high) * weight) @ vh


differentiable(lapack.QR, "x", x=_qr_rule)
_enter_spectral(lapack.SVD, lambda g, x, out: _svd_rule(g, out), _is_repeated_or_null, 1)
_enter_spectral(lapack.SVDVALS, _svdvals_rule, _is_repeated_or_null)
differentiable(PINV, "x, *rtol", x=_pinv_rule)
