"""The ops that LAPACK computes. The rest of `linalg` is made of these and of ordinary ops."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError, _umath_linalg

from ..._base import strict_errstate
from ..._ir import Array, DType, Op, Shape, Spec
from .._core import Example, Sampler, opaque

_NUMPY_WRAPPER_NS = 4000
_KEEPS_GIL = 500  # NumPy holds the GIL in a gufunc that gives this many elements or fewer
_LONG_NS = 1e6  # too long to hold the GIL


def check_matrices(name: str, shape: Shape, square: bool = False) -> None:
    if len(shape) < 2 or (square and shape[-2] != shape[-1]):
        kind = "square matrices" if square else "matrices"
        raise LinAlgError(f"{name} needs {kind} in the last two axes, not shape {shape}")


def _lapack_dtype(name: str, *specs: Spec) -> DType:
    if any(spec.dtype == np.float16 for spec in specs):
        raise TypeError(f"{name} is not defined for float16; convert to float32 first")
    return np.result_type(*(spec.dtype if spec.dtype.kind in "fc" else float for spec in specs))


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _complex(dtype: DType) -> DType:
    return np.result_type(dtype, np.complex64)


def draw_matrices(draw: Sampler, square: bool = False) -> Array:
    """A stack of well-conditioned matrices, whose singular values are apart."""
    shape = draw.shape(min_dims=2)
    if square:
        shape = (*shape[:-1], shape[-2])
    dtype, side = draw.dtype("fc", half=False), max(*shape[-2:], 1)
    diagonal = np.eye(shape[-2], shape[-1]) * np.linspace(2, 6, shape[-1])
    return np.asarray(draw.array(shape, dtype, -1, 1) / (2 * side) + diagonal, dtype)


def _factorization(
    name: str,
    reference: Callable[..., Any],
    results: Callable[..., Any],
    work: float,
    *,
    square: bool = True,
    hermitian: bool = False,
    flags: Sequence[str] = (),
    gufunc: str = "",
) -> Op:
    """An op on a stack of m by n matrices, which takes `work` nanoseconds for each m n min(m, n).

    `results(m, n, dtype, **params)` is its rule for one matrix. `flags` names its params.
    `gufunc` names the one that `reference` calls, if large matrices can give small results.
    """

    def rule(x: Spec, **params: Any) -> Any:
        check_matrices(name, x.shape, square)
        each = results(*x.shape[-2:], _lapack_dtype(name, x), **params)
        if isinstance(each, list):
            return [(x.shape[:-2] + shape, dtype) for shape, dtype in each]
        return x.shape[:-2] + each[0], each[1]

    def cost(x: Spec, **params: Any) -> float:
        side = max(x.shape[-2:])
        size = x.size + math.prod(x.shape[:-2]) * side**2 * (True in params.values())
        # Small matrices run far below LAPACK's full speed.
        return _NUMPY_WRAPPER_NS + work * size * (min(x.shape[-2:]) + 200)

    def example(draw: Sampler) -> Example:
        x = draw_matrices(draw, square)
        params = {flag: draw.choice([False, True]) for flag in flags}
        return [(x + x.mT.conj()) / 2 if hermitian else x], params

    def shortcut(x: Spec) -> Callable[[Array], Any] | None:
        loops = getattr(_umath_linalg, gufunc, None)
        if loops is None or cost(x) < _LONG_NS:
            return None
        declared = rule(x)
        parts = declared if isinstance(declared, list) else [declared]
        is_small = math.prod(parts[0][0]) <= _KEEPS_GIL
        return partial(_without_gil, loops, reference, parts) if is_small else None

    options = {"shortcut": shortcut if gufunc else None, "forms": dict.fromkeys(flags, bool)}
    return opaque(name, reference, rule, cost=cost, example=example, **options)


def _without_gil(
    gufunc: np.ufunc, reference: Callable[..., Any], parts: list[tuple[Shape, DType]], x: Array
) -> Any:
    """As NumPy does, work in double precision. Whatever might raise is left to `reference`."""
    from ...cpu._gufuncs import call_released

    stack = np.ascontiguousarray(x, np.result_type(x.dtype, float)).reshape(-1, *x.shape[-2:])
    results = [np.empty(shape, np.result_type(dtype, float)) for shape, dtype in parts]
    stacked = [each.reshape(len(stack), *each.shape[x.ndim - 2 :]) for each in results]
    safe = strict_errstate() is None and np.isfinite(x).all()
    if not (safe and call_released(gufunc, stack, stacked)) or np.isnan(results[-1]).any():
        return reference(x)
    narrowed = [each.astype(dtype) for each, (_, dtype) in zip(results, parts, strict=True)]
    return narrowed if len(narrowed) > 1 else narrowed[0]


def _eig(x: Array) -> list[Array]:
    """NumPy gives real results when it can, but a dtype may not depend on data."""
    return [part.astype(_complex(part.dtype), copy=False) for part in np.linalg.eig(x)]


def _eigvals(x: Array) -> Array:
    values = np.linalg.eigvals(x)
    return values.astype(_complex(values.dtype), copy=False)


def _qr_results(m: int, n: int, dtype: DType, *, complete: bool) -> Any:
    k = m if complete else min(m, n)
    return [((m, k), dtype), ((k, n), dtype)]


def _svd_results(m: int, n: int, dtype: DType, *, full_matrices: bool) -> Any:
    k = min(m, n)
    left, right = ((m, m), (n, n)) if full_matrices else ((m, k), (k, n))
    return [(left, dtype), ((k,), _real(dtype)), (right, dtype)]


CHOLESKY = _factorization(
    "cholesky",
    np.linalg.cholesky,
    lambda m, n, dtype, upper: ((n, n), dtype),
    0.015,
    hermitian=True,
    flags=["upper"],
)
DET = _factorization("det", np.linalg.det, lambda m, n, dtype: ((), dtype), 0.02, gufunc="det")
SLOGDET = _factorization(
    "slogdet",
    np.linalg.slogdet,
    lambda m, n, dtype: [((), dtype), ((), _real(dtype))],
    0.02,
    gufunc="slogdet",
)
INV = _factorization("inv", np.linalg.inv, lambda m, n, dtype: ((n, n), dtype), 0.07)
EIG = _factorization(
    "eig", _eig, lambda m, n, dtype: [((n,), _complex(dtype)), ((n, n), _complex(dtype))], 2.0
)
EIGVALS = _factorization(
    "eigvals", _eigvals, lambda m, n, dtype: ((n,), _complex(dtype)), 1.0, gufunc="eigvals"
)
EIGH = _factorization(
    "eigh",
    np.linalg.eigh,
    lambda m, n, dtype: [((n,), _real(dtype)), ((n, n), dtype)],
    0.4,
    hermitian=True,
)
EIGVALSH = _factorization(
    "eigvalsh",
    np.linalg.eigvalsh,
    lambda m, n, dtype: ((n,), _real(dtype)),
    0.15,
    hermitian=True,
    gufunc="eigvalsh_lo",
)
QR = _factorization(
    "qr",
    lambda x, *, complete: np.linalg.qr(x, "complete" if complete else "reduced"),
    _qr_results,
    0.2,
    square=False,
    flags=["complete"],
)
SVD = _factorization("svd", np.linalg.svd, _svd_results, 0.8, square=False, flags=["full_matrices"])
SVDVALS = _factorization(
    "svdvals",
    np.linalg.svdvals,
    lambda m, n, dtype: ((min(m, n),), _real(dtype)),
    0.3,
    square=False,
    gufunc="svd",
)


def _solve_rule(a: Spec, b: Spec) -> tuple[Shape, DType]:
    check_matrices("solve", a.shape, square=True)
    shapes = f"solve: shapes {a.shape} and {b.shape}"
    if not b.ndim or b.shape[max(b.ndim - 2, 0)] != a.shape[-1]:
        raise ValueError(f"{shapes} differ in the number of equations")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"{shapes} have batch axes that cannot be broadcast together") from None
    return batch + b.shape[-2:], _lapack_dtype("solve", a, b)


def _solve_cost(a: Spec, b: Spec) -> float:
    side = a.shape[-1]
    size = a.size + math.prod(_solve_rule(a, b)[0])
    return _NUMPY_WRAPPER_NS + 0.04 * size * (side + 200)


def _solve_example(draw: Sampler) -> Example:
    a = draw_matrices(draw, square=True)
    several = (*draw.broadcastable(a.shape[:-2]), a.shape[-1], 2)
    return [a, draw.array(draw.choice([a.shape[-1:], several]), a.dtype)], {}


SOLVE = opaque("solve", np.linalg.solve, _solve_rule, cost=_solve_cost, example=_solve_example)
