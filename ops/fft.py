"""Discrete Fourier transforms, as the array API standard has them.

`n` (or `s`, for several axes) is the length of the signal: the input is cut or padded with zeros to
fit. `norm` says which direction is divided by that length; "ortho" divides both by its root.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from .._ir import Array, DType, Lines, Op, Shape, Spec
from . import _array as xp
from ._array import ROLL, conjugate
from ._core import (
    Example,
    Operand,
    Sampler,
    Tensor,
    apply,
    int_tuple,
    opaque,
    sorted_axes,
    with_length,
)

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Norm: TypeAlias = Literal["backward", "ortho", "forward"]
Ints: TypeAlias = Sequence[int] | None

_OPPOSITE: dict[str | None, Norm] = {
    "backward": "forward",
    "ortho": "ortho",
    "forward": "backward",
    None: "forward",
}


class _GufuncProbe:
    """Given as a transform's `out`, it is told which gufunc NumPy would call, and with what."""

    def __array_ufunc__(
        self, gufunc: np.ufunc, method: str, x: Array, factor: Any, **params: Any
    ) -> Lines:
        kind = int if type(factor) is int else factor.dtype
        dtypes = gufunc.resolve_dtypes((x.dtype, kind, None))
        return Lines(gufunc, dtypes, factor, params["axes"][0][0])


def _transform(name: str) -> Op:
    """NumPy's transform of this name along one axis. `n` is None for the input's own length."""

    def transform(x: Array, *, n: int | None, axis: int, norm: Norm) -> Any:
        return getattr(np.fft, name)(x, n, axis, norm)

    def rule(x: Spec, *, n: int | None, axis: int, norm: Norm) -> tuple[Shape, DType]:
        if name == "rfft" and x.dtype.kind == "c":
            raise TypeError(f"rfft needs real numbers, not {x.dtype}; use fft")
        if n is None:
            n = 2 * (x.shape[axis] - 1) if name == "irfft" else x.shape[axis]
        if n < 1:
            raise ValueError(f"{name} of shape {x.shape} along axis {axis} would have {n} points")
        if name == "irfft" and not x.shape[axis]:  # NumPy would read memory that was never set
            raise ValueError(f"irfft of shape {x.shape} has no frequencies along axis {axis}")
        shape = with_length(x.shape, axis, n // 2 + 1 if name == "rfft" else n)
        return shape, transform(np.zeros(2, x.dtype), n=None, axis=0, norm=norm).dtype

    def lowering(x: Spec, *, n: int | None, axis: int, norm: Norm) -> Lines:
        stand_in = np.broadcast_to(np.zeros((), x.dtype), x.shape)
        lines: Lines = getattr(np.fft, name)(stand_in, n, axis, norm, _GufuncProbe())
        return lines

    def cost(x: Spec, **params: Any) -> float:
        shape, _ = rule(x, **params)
        return 3000 + 0.6 * math.prod(shape) * math.log2(2 * shape[params["axis"]])

    def example(draw: Sampler) -> Example:
        x = draw.array(draw.shape(1, min_side=2), draw.dtype("f" if name == "rfft" else "c"))
        n = None if draw.size else draw.choice([None, None, 1, 4, 7])
        norm = draw.choice(["backward", "ortho", "forward"])
        return [x], {"n": n, "axis": draw.axis(x.shape), "norm": norm}

    return opaque(name, transform, rule, lowering=lowering, cost=cost, example=example)


FFT, IFFT, RFFT, IRFFT = map(_transform, ["fft", "ifft", "rfft", "irfft"])


def _opposite(norm: Norm) -> Norm:
    if norm not in _OPPOSITE:
        raise ValueError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    return _OPPOSITE[norm]


def _along(op: Op, x: Operand, n: int | None, axis: int, norm: Norm) -> Tensor:
    x = xp.asarray(x)
    axis = normalize_axis_index(axis, x.ndim, op.name)
    n = None if n is None else operator.index(n)
    return apply(op, x, n=n, axis=axis, norm=_OPPOSITE[_opposite(norm)])


def fft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform along one axis."""
    return _along(FFT, x, n, axis, norm)


def ifft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _along(IFFT, x, n, axis, norm)


def rfft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform of a real signal: only its `n // 2 + 1` frequencies from 0 up."""
    return _along(RFFT, x, n, axis, norm)


def irfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `rfft`. Without `n`, the signal's length is taken to be even."""
    return _along(IRFFT, x, n, axis, norm)


def hfft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real transform of a signal with Hermitian symmetry, given its first half."""
    return _along(IRFFT, conjugate(xp.asarray(x)), n, axis, _opposite(norm))


def ihfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `hfft`."""
    return xp.conj(_along(RFFT, x, n, axis, _opposite(norm)))


def _over_axes(
    name: str, last: Op, rest: Op, x: Operand, s: Ints, axes: Ints, norm: Norm
) -> Tensor:
    """Apply `last` along the last of the axes and `rest` along the others, in NumPy's order."""
    x = xp.asarray(x)
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(s), 0)
    axes = tuple([normalize_axis_index(axis, x.ndim, name) for axis in int_tuple(axes)])
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{name}: s={tuple(s)} and axes={axes} differ in length")
    if not axes:
        if last is not rest:
            raise ValueError(f"{name} needs at least one axis")
        return xp.astype(x, np.result_type(x.dtype, 1j))
    steps = [
        (last if index == len(axes) - 1 else rest, axis, None if s is None else s[index])
        for index, axis in enumerate(axes)
    ]
    for op, axis, n in steps if last is IRFFT else reversed(steps):
        x = _along(op, x, x.shape[axis] if n == -1 else n, axis, norm)
    return x


def fftn(x: Operand, /, *, s: Ints = None, axes: Ints = None, norm: Norm = "backward") -> Tensor:
    """The transform along several axes; by default, all."""
    return _over_axes("fftn", FFT, FFT, x, s, axes, norm)


def ifftn(x: Operand, /, *, s: Ints = None, axes: Ints = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _over_axes("ifftn", IFFT, IFFT, x, s, axes, norm)


def rfftn(x: Operand, /, *, s: Ints = None, axes: Ints = None, norm: Norm = "backward") -> Tensor:
    """`fftn` of a real signal, halved along the last of the axes as by `rfft`."""
    return _over_axes("rfftn", RFFT, FFT, x, s, axes, norm)


def irfftn(x: Operand, /, *, s: Ints = None, axes: Ints = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfftn`."""
    return _over_axes("irfftn", IRFFT, IFFT, x, s, axes, norm)


def _frequencies(
    compute: Callable[..., Array], n: int, d: float, dtype: DTypeLike | None, device: Any
) -> Tensor:
    if operator.index(n) < 1 or d == 0 or np.dtype(dtype).kind != "f":
        given = f"n={n}, d={d} and {np.dtype(dtype)}"
        raise ValueError(f"{compute.__name__} needs n > 0, d != 0 and a float dtype, not {given}")
    with np.errstate(all="ignore"):
        return xp.asarray(compute(n, d), dtype=dtype, device=device)


def fftfreq(
    n: int, /, *, d: float = 1.0, dtype: DTypeLike | None = None, device: Any = None
) -> Tensor:
    """The frequencies that `fft` gives for `n` samples spaced by `d`."""
    return _frequencies(np.fft.fftfreq, n, d, dtype, device)


def rfftfreq(
    n: int, /, *, d: float = 1.0, dtype: DTypeLike | None = None, device: Any = None
) -> Tensor:
    """The frequencies that `rfft` gives for `n` samples spaced by `d`."""
    return _frequencies(np.fft.rfftfreq, n, d, dtype, device)


def _roll_halves(x: Operand, axes: int | Ints, sign: int) -> Tensor:
    x = xp.asarray(x)
    chosen, shape = sorted_axes("fftshift", axes, x.ndim), x.shape
    return apply(ROLL, x, shift=tuple([sign * (shape[axis] // 2) for axis in chosen]), axis=chosen)


def fftshift(x: Operand, /, *, axes: int | Ints = None) -> Tensor:
    """Move frequency 0 to the middle of each of `axes`; by default, of all."""
    return _roll_halves(x, axes, 1)


def ifftshift(x: Operand, /, *, axes: int | Ints = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _roll_halves(x, axes, -1)
