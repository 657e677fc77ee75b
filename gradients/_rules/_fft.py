"""Rules for Fourier transforms. The adjoint of each is the opposite one, scaled the other way."""

from functools import partial

import numpy as np

from ... import ops
from ..._ir import Op
from ...ops._core import Tensor, apply
from ...ops.fft import FFT, IFFT, IRFFT, RFFT, Norm, _opposite
from .._core import Like, differentiable
from ._structure import span


def _resized(g: Tensor, like: Like, axis: int) -> Tensor:
    """Undo the cutting or padding by which the operand was brought to `n` points."""
    lacking = like.shape[axis] - g.shape[axis]
    if lacking <= 0:
        return span(g, axis, None, lacking) if lacking else g
    return ops.pad(g, [(0, lacking * (each == axis)) for each in range(g.ndim)])


def _rule(opposite: Op, g: Tensor, x_like: Like, n: int | None, axis: int, norm: Norm) -> Tensor:
    points = x_like.shape[axis] if n is None else n
    return _resized(apply(opposite, g, n=points, axis=axis, norm=_opposite(norm)), x_like, axis)


def _irfft_rule(g: Tensor, x_like: Like, axis: int, norm: Norm) -> Tensor:
    points = g.shape[axis]
    uses = np.ones((points // 2 + 1,) + (1,) * (g.ndim - axis - 1), g.dtype)
    uses[1 : (points + 1) // 2] = 2  # these frequencies stand for their negatives too
    return _resized(ops.fft.rfft(g, axis=axis, norm=_opposite(norm)) * uses, x_like, axis)


for _op, _other in ((FFT, IFFT), (RFFT, IFFT), (IFFT, FFT)):
    differentiable(_op, "x", x=partial(_rule, _other), linear="jointly")
differentiable(IRFFT, "x", x=_irfft_rule, linear="jointly")
