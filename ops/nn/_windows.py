"""Windows that slide over the last two axes of images laid out as ([batch,] channel, y, x)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from ..._ir import Array, Shape
from .. import _array as xp
from .._core import Sampler, Tensor, apply, int_tuple, one_operand, view

Pair: TypeAlias = int | Sequence[int]
"""A value for y and one for x, or one for both."""


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    before: int = 0  # padding
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: int) -> int:
        return (length + self.before + self.after - self.span) // self.stride + 1


def _windows(x: Array, *, axis: int, size: int, stride: int, dilation: int) -> Array:
    slide, step = Slide(size, stride, dilation), x.strides[axis]
    if axis < 0 or min(size, stride, dilation) < 1 or slide.span > x.shape[axis]:
        raise ValueError(f"a window that spans {slide.span} does not fit axis {axis} of {x.shape}")
    shape, strides = [*x.shape, size], [*x.strides, step * dilation]
    shape[axis], strides[axis] = slide.positions(x.shape[axis]), step * stride
    return as_strided(x, shape, strides, writeable=False)


_example = one_operand("biufc", 1, 3, axis=Sampler.axis, size=[2], stride=[1, 2], dilation=[1, 2])
WINDOWS = view("windows", _windows, example=_example)
"""`axis` comes to count a window's positions, and a new last axis runs through the window."""


def take_windows(x: Tensor, axis: int, slide: Slide) -> Tensor:
    params = {"size": slide.size, "stride": slide.stride, "dilation": slide.dilation}
    return apply(WINDOWS, x, axis=axis, **params)


def as_pair(name: str, value: Pair, least: int) -> Shape:
    pair = int_tuple(value)
    if len(pair) not in (1, 2) or min(pair) < least:
        raise ValueError(f"{name} must be one integer or two, of at least {least}, not {value!r}")
    return pair[0], pair[-1]


def check_images(name: str, shape: Shape) -> None:
    if len(shape) not in (3, 4):
        raise ValueError(f"{name} needs axes ([batch,] channel, y, x), not shape {shape}")


def padded(name: str, x: Tensor, slides: Sequence[Slide], value: float) -> Tensor:
    if any(slide.positions(n) < 1 for slide, n in zip(slides, x.shape[-2:], strict=True)):
        spans = tuple(slide.span for slide in slides)
        raise ValueError(f"{name}: a window that spans {spans} does not fit shape {x.shape}")
    widths = pad_widths(x.ndim, slides)
    return xp.pad(x, widths, constant_values=value) if np.any(widths) else x


def take_patches(name: str, x: Tensor, slides: Sequence[Slide], value: float) -> Tensor:
    """A view of `x`, padded with `value`, that has each window's elements on two new last axes."""
    patches = padded(name, x, slides, value)
    for axis, slide in enumerate(slides, x.ndim - 2):
        patches = take_windows(patches, axis, slide)
    return patches


def pad_widths(ndim: int, slides: Sequence[Slide]) -> list[tuple[int, int]]:
    return [(0, 0)] * (ndim - 2) + [(slide.before, slide.after) for slide in slides]


def plain_patches(x: Array, slides: Sequence[Slide], value: float) -> Array:
    """`take_patches` in NumPy, for the references that tests use."""
    x = np.pad(x, pad_widths(x.ndim, slides), constant_values=value)
    down, across = slides
    patches: Any = sliding_window_view(x, (down.span, across.span), (-2, -1))
    steps = down.stride, across.stride, down.dilation, across.dilation
    return np.asarray(patches[(..., *(slice(None, None, step) for step in steps))])


def draw_images(draw: Sampler, channels: int) -> Array:
    side = max(round(math.sqrt((draw.size or 0) / (2 * channels))), 5)
    return draw.array((2, channels, side, side + 1), draw.dtype("f"))
