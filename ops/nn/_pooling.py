"""Pooling: the maximum or the mean of each window of an image."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._ir import Array, Shape
from .. import _array as xp
from .._core import Example, Operand, Sampler, Tensor, apply, composite, copied
from ._layers import headroom, layer
from ._windows import (
    Pair,
    Slide,
    as_pair,
    check_images,
    draw_images,
    padded,
    plain_patches,
    take_windows,
)

_MAX_UNROLLED = 8  # NumPy reduces shorter axes more slowly than it combines their slices


def pooling_slides(
    shape: Shape, size: Shape, stride: Shape, dilation: Shape, padding: Shape, ceil_mode: bool
) -> list[Slide]:
    slides = list(map(Slide, size, stride, dilation, padding, padding))
    if any(2 * slide.before > slide.size for slide in slides):
        raise ValueError(f"padding {padding} must be at most half of the kernel size {size}")
    for axis, (slide, length) in enumerate(zip(slides, shape[-2:], strict=True)):
        lacking = -(length + 2 * slide.before - slide.span) % slide.stride
        # One more window may run over the end, provided that it starts before the padding there.
        if ceil_mode and slide.positions(length) * slide.stride < length + slide.before:
            slides[axis] = slide._replace(after=slide.after + lacking)
    return slides


def _pool(
    x: Tensor,
    slides: Sequence[Slide],
    combine: Callable[..., Tensor],
    reduce: Callable[..., Any],
    factor: float = 1,
) -> Tensor:
    """Down the image, then across it, which takes fewer passes than a window has elements.

    For a sum, elements are multiplied by `factor` as the first pass reads them.
    """
    for axis, slide, by in zip((x.ndim - 2, x.ndim - 1), slides, (factor, 1), strict=True):
        if slide.size > _MAX_UNROLLED:
            windows = take_windows(x, axis, slide)
            x = reduce(windows, axis=-1) if by == 1 else windows @ np.full(slide.size, by, x.dtype)
            continue
        extent = x.shape[axis] - slide.span + 1
        starts = range(0, slide.span, slide.dilation)
        keys = [(*[slice(None)] * axis, slice(i, i + extent, slide.stride)) for i in starts]
        x = functools.reduce(combine, [x[key] if by == 1 else x[key] * by for key in keys])
    return x


def _pooling_example(draw: Sampler, dilation: int = 1, **extra: Any) -> Example:
    params = {
        "size": draw.choice([(2, 2), (3, 2)]),
        "stride": draw.choice([(2, 2), (1, 3)]),
        "dilation": (dilation, 1),
        "padding": draw.choice([(0, 0), (1, 1)]),
        "ceil_mode": draw.choice([False, True]),
    }
    return [draw_images(draw, 3)], params | extra


def _plain_max_pool2d(x: Array, **params: Any) -> Any:
    return plain_patches(x, pooling_slides(x.shape, **params), -math.inf).max((-2, -1))


@composite(
    "max_pool2d",
    reference=_plain_max_pool2d,
    example=lambda draw: _pooling_example(draw, draw.choice([1, 2])),
)
def MAX_POOL2D(x: Tensor, *, ceil_mode: bool, **params: Any) -> Tensor:
    check_images("max_pool2d", x.shape)
    if x.dtype.kind not in "iuf":
        raise TypeError(f"max_pool2d is not defined for {x.dtype}")
    slides = pooling_slides(x.shape, ceil_mode=ceil_mode, **params)
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    result = _pool(padded("max_pool2d", x, slides, lowest), slides, xp.maximum, xp.max)
    return copied(result) if params["size"] == (1, 1) else result


def divisors(shape: Shape, slides: Sequence[Slide], count_include_pad: bool) -> Array:
    """How many elements count towards the mean of each window."""
    counts = []
    for slide, length in zip(slides, shape[-2:], strict=True):
        starts = np.arange(slide.positions(length)) * slide.stride - slide.before
        margin = slide.before * count_include_pad
        count = np.minimum(starts + slide.size, length + margin) - np.maximum(starts, -margin)
        counts.append(count[:1] if np.all(count == count[0]) else count)
    return np.outer(*counts)


def _plain_avg_pool2d(x: Array, *, count_include_pad: bool, **params: Any) -> Any:
    slides = pooling_slides(x.shape, **params)
    return plain_patches(x, slides, 0).sum((-2, -1)) / divisors(x.shape, slides, count_include_pad)


@layer(
    "avg_pool2d",
    _plain_avg_pool2d,
    lambda draw: _pooling_example(draw, count_include_pad=draw.choice([False, True])),
)
def AVG_POOL2D(x: Tensor, *, ceil_mode: bool, count_include_pad: bool, **params: Any) -> Tensor:
    check_images("avg_pool2d", x.shape)
    slides = pooling_slides(x.shape, ceil_mode=ceil_mode, **params)
    factor = headroom(math.prod(params["size"]))
    sums = _pool(padded("avg_pool2d", x, slides, 0), slides, xp.add, xp.sum, factor)
    return sums / (divisors(x.shape, slides, count_include_pad) * factor).astype(x.dtype)


def _pooling_params(
    size: Pair, stride: Pair | None, dilation: Pair, padding: Pair, ceil_mode: bool
) -> dict[str, Any]:
    return {
        "size": as_pair("kernel_size", size, 1),
        "stride": as_pair("stride", size if stride is None else stride, 1),
        "dilation": as_pair("dilation", dilation, 1),
        "padding": as_pair("padding", padding, 0),
        "ceil_mode": bool(ceil_mode),
    }


def max_pool2d(
    x: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window. Padding never wins.

    `stride` is by default `kernel_size`. With `ceil_mode`, a last window may run over the edge.
    """
    params = _pooling_params(kernel_size, stride, dilation, padding, ceil_mode)
    return apply(MAX_POOL2D, x, **params)


def avg_pool2d(
    x: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. Padding counts as zeros if `count_include_pad`, and else not at all.

    `stride` is by default `kernel_size`. With `ceil_mode`, a last window may run over the edge.
    """
    params = _pooling_params(kernel_size, stride, 1, padding, ceil_mode)
    return apply(AVG_POOL2D, x, **params, count_include_pad=bool(count_include_pad))
