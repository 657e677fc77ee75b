"""The public functions of `linalg`."""

import operator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.linalg import LinAlgError
from numpy.typing import DTypeLike

from ..._ir import Array, AxisFromEnd, Signed
from .. import _array as xp
from .._array import DIAGONAL, conjugate, matmul, matrix_transpose, tensordot, vecdot, viewable
from .._core import (
    Example,
    Operand,
    Sampler,
    Tensor,
    apply,
    apply_several,
    composite,
    copied,
    take_view,
)
from . import _factorizations as lapack
from ._factorizations import check_matrices, draw_matrices
from ._norms import largest, matrix_norm, norm, vector_norm

__all__ = [
    "EigResult",
    "EighResult",
    "LinAlgError",
    "QRResult",
    "SVDResult",
    "SlogdetResult",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ conj(L).mT == x`, or if `upper`, `conj(L).mT`."""
    return apply(lapack.CHOLESKY, x, upper=bool(upper))


def det(x: Operand, /) -> Tensor:
    """The determinant."""
    return apply(lapack.DET, x)


def slogdet(x: Operand, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude."""
    return SlogdetResult(*apply_several(lapack.SLOGDET, x))


def eig(x: Operand, /) -> EigResult:
    """Eigenvalues, and eigenvectors as columns. Both are always complex."""
    return EigResult(*apply_several(lapack.EIG, x))


def eigvals(x: Operand, /) -> Tensor:
    """Eigenvalues, which are always complex."""
    return apply(lapack.EIGVALS, x)


def eigh(x: Operand, /) -> EighResult:
    """Ascending eigenvalues, and eigenvectors as columns, from a Hermitian matrix's lower half."""
    return EighResult(*apply_several(lapack.EIGH, x))


def eigvalsh(x: Operand, /) -> Tensor:
    """Ascending eigenvalues, from a Hermitian matrix's lower half."""
    return apply(lapack.EIGVALSH, x)


def inv(x: Operand, /) -> Tensor:
    """The inverse."""
    return apply(lapack.INV, x)


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The `y` with `x1 @ y == x2`. `x2` is one vector, or else a stack of matrices."""
    return apply(lapack.SOLVE, x1, x2)


def qr(x: Operand, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Orthonormal columns `Q` and an upper triangular `R` with `Q @ R == x`."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: mode must be 'reduced' or 'complete', not {mode!r}")
    return QRResult(*apply_several(lapack.QR, x, complete=mode == "complete"))


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition, with the values `S` in descending order."""
    return SVDResult(*apply_several(lapack.SVD, x, full_matrices=bool(full_matrices)))


def svdvals(x: Operand, /) -> Tensor:
    """The singular values, in descending order."""
    return apply(lapack.SVDVALS, x)


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """A read-only view of each matrix's diagonal, or of the one `offset` places above it."""
    x = viewable(x)
    check_matrices("diagonal", x._spec.shape)
    axes = (x.ndim - 2, x.ndim - 1)
    return take_view(DIAGONAL, x, read_only=True, offset=operator.index(offset), axes=axes)


def trace(x: Operand, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of each matrix's diagonal, or of the one `offset` places above it."""
    return xp.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix of products `x1[i] * x2[j]` of two vectors."""
    x1, x2 = xp.asarray(x1), xp.asarray(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"outer needs two vectors, not shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


def _cross_example(draw: Sampler) -> Example:
    shape, dtype = draw.shape(min_dims=1, max_dims=3 if draw.size is None else 1), draw.dtype("ifc")
    axis = draw.choice([-1, -2])
    shape = (*shape, 3) if axis == -1 else (*shape[:-1], 3, shape[-1])
    return [draw.array(shape, dtype), draw.array(shape, dtype)], {"axis": axis}


@composite("cross", reference=np.linalg.cross, forms={"axis": AxisFromEnd}, example=_cross_example)
def CROSS(x1: Tensor, x2: Tensor, *, axis: int) -> Tensor:
    if any(x.shape[normalize_axis_index(axis, x.ndim, "cross")] != 3 for x in (x1, x2)):
        raise ValueError(f"cross: shapes {x1.shape} and {x2.shape} need length 3 on axis {axis}")
    a, b = xp.unstack(x1, axis=axis), xp.unstack(x2, axis=axis)
    return xp.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=axis)


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The cross product of the vectors of length 3 along `axis`."""
    return apply(CROSS, x1, x2, axis=operator.index(axis))


@composite(
    "matrix_power",
    reference=lambda x, *, n: np.linalg.matrix_power(x, n),
    example=lambda draw: ([draw_matrices(draw, square=True)], {"n": draw.choice(range(-2, 6))}),
)
def MATRIX_POWER(x: Tensor, *, n: Signed) -> Tensor:
    check_matrices("matrix_power", x.shape, square=True)
    if n == 0:
        return copied(xp.broadcast_to(xp.eye(x.shape[-1], dtype=x.dtype), x.shape))
    if n == 1:
        return copied(x)
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        if bit == "1":
            result = result @ base
    return result


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """`x @ x @ ...`, with `n` factors. A negative `n` takes powers of the inverse."""
    return apply(MATRIX_POWER, x, n=operator.index(n))


def significant(values: Tensor, x: Tensor, rtol: Tensor | None) -> Tensor:
    """Which of the singular values of `x` count as nonzero."""
    default = max(x.shape[-2:]) * float(np.finfo(values.dtype).eps)
    return values > largest(values, (-1,), True) * (default if rtol is None else rtol[..., None])


def _tolerance_example(draw: Sampler) -> Example:
    x = draw_matrices(draw)
    return draw.choice([[x], [x, np.asarray(0.4)]]), {}


def _numpy_rank(x: Array, rtol: Any = None) -> Any:
    return np.linalg.matrix_rank(x, rtol=rtol) if x.size else np.zeros(x.shape[:-2], np.int64)


@composite("matrix_rank", reference=_numpy_rank, example=_tolerance_example)
def MATRIX_RANK(x: Tensor, rtol: Tensor | None = None) -> Tensor:
    check_matrices("matrix_rank", x.shape)
    return xp.sum(significant(svdvals(x), x, rtol), axis=-1)


@composite(
    "pinv", reference=lambda x, rtol=None: np.linalg.pinv(x, rtol=rtol), example=_tolerance_example
)
def PINV(x: Tensor, rtol: Tensor | None = None) -> Tensor:
    check_matrices("pinv", x.shape)
    left, values, right = svd(x, full_matrices=False)
    reciprocals = 1 / xp.where(significant(values, x, rtol), values, np.inf)
    return conjugate(right).mT @ (reciprocals[..., None] * conjugate(left).mT)


def matrix_rank(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest; by default, `max(m, n) * eps`."""
    return apply(MATRIX_RANK, x) if rtol is None else apply(MATRIX_RANK, x, rtol)


def pinv(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """The pseudo-inverse, which ignores the singular values that `matrix_rank` does not count."""
    return apply(PINV, x) if rtol is None else apply(PINV, x, rtol)
