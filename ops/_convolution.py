"""Convolution and pooling over the last two axes of images laid out as (batch, channel, y, x)."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from .. import ops
from .._spec import Array, Shape
from ._axes import int_tuple
from ._conversion import copied
from ._declare import composite, view
from ._dispatch import Operand, apply
from ._examples import Example, Sampler
from ._layers import headroom, layer
from ._tensor import Tensor

Pair: TypeAlias = int | Sequence[int]
"""A value for y and one for x, or one for both."""

_PART_BYTES = 2**22
_MAX_PARTS = 16  # the engine joins no more in a batch
_MAX_UNROLLED = 8  # NumPy reduces shorter axes more slowly than it combines their slices


class _Slide(NamedTuple):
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
    slide, step = _Slide(size, stride, dilation), x.strides[axis]
    if axis < 0 or min(size, stride, dilation) < 1 or slide.span > x.shape[axis]:
        raise ValueError(f"a window that spans {slide.span} does not fit axis {axis} of {x.shape}")
    shape, strides = [*x.shape, size], [*x.strides, step * dilation]
    shape[axis], strides[axis] = slide.positions(x.shape[axis]), step * stride
    return as_strided(x, shape, strides, writeable=False)


def _windows_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(min_dims=1, min_side=3), draw.dtype())
    stride, dilation = draw.choice([1, 2]), draw.choice([1, 2])
    return [x], {"axis": draw.axis(x.shape), "size": 2, "stride": stride, "dilation": dilation}


WINDOWS = view("windows", _windows, example=_windows_example)
"""`axis` comes to count a window's positions, and a new last axis runs through the window."""


def _take_windows(x: Tensor, axis: int, slide: _Slide) -> Tensor:
    settings = {"size": slide.size, "stride": slide.stride, "dilation": slide.dilation}
    return apply(WINDOWS, x, axis=axis, **settings)


def _pair(name: str, value: Pair, least: int) -> Shape:
    pair = int_tuple(value)
    if len(pair) not in (1, 2) or min(pair) < least:
        raise ValueError(f"{name} must be one integer or two, of at least {least}, not {value!r}")
    return pair[0], pair[-1]


def _check_images(name: str, shape: Shape) -> None:
    if len(shape) not in (3, 4):
        raise ValueError(f"{name} needs axes ([batch,] channel, y, x), not shape {shape}")


def _padded(name: str, x: Tensor, slides: Sequence[_Slide], value: float) -> Tensor:
    if any(slide.positions(n) < 1 for slide, n in zip(slides, x.shape[-2:], strict=True)):
        spans = tuple(slide.span for slide in slides)
        raise ValueError(f"{name}: a window that spans {spans} does not fit shape {x.shape}")
    widths = _widths(x.ndim, slides)
    return ops.pad(x, widths, constant_values=value) if np.any(widths) else x


def _widths(ndim: int, slides: Sequence[_Slide]) -> list[tuple[int, int]]:
    return [(0, 0)] * (ndim - 2) + [(slide.before, slide.after) for slide in slides]


def _plain_patches(x: Array, slides: Sequence[_Slide], value: float) -> Array:
    x = np.pad(x, _widths(x.ndim, slides), constant_values=value)
    down, across = slides
    patches: Any = sliding_window_view(x, (down.span, across.span), (-2, -1))
    steps = down.stride, across.stride, down.dilation, across.dilation
    return np.asarray(patches[(..., *(slice(None, None, step) for step in steps))])


def _draw_images(draw: Sampler, channels: int) -> Array:
    side = max(round(math.sqrt((draw.size or 0) / (2 * channels))), 5)
    return draw.array((2, channels, side, side + 1), draw.dtype("f"))


def in_parts(function: Callable[[Tensor], Tensor], images: Tensor, nbytes: int) -> Tensor:
    """`function(images)`, a few images at a time if it needs many `nbytes` on the way.

    Each part then uses the memory of the one before, which is still in the cache.
    """
    if type(nbytes) is not int or nbytes <= 2 * _PART_BYTES:  # a free length must stay free
        return function(images)
    count = images.shape[0]
    step = -(-count // min(nbytes // _PART_BYTES, _MAX_PARTS))
    parts = [function(images[start : start + step]) for start in range(0, count, step)]
    return ops.concat(parts) if len(parts) > 1 else parts[0]


def _convolution_slides(kernel: Shape, stride: Shape, dilation: Shape, padding: Any) -> Any:
    slides = map(_Slide, kernel[-2:], stride, dilation)
    if padding == "same":
        return [
            slide._replace(before=(slide.span - 1) // 2, after=slide.span // 2) for slide in slides
        ]
    return [slide._replace(before=n, after=n) for slide, n in zip(slides, padding, strict=True)]


def _plain_conv2d(x: Array, weight: Array, *bias: Array, groups: int, **attrs: Any) -> Any:
    patches = _plain_patches(x, _convolution_slides(weight.shape, **attrs), 0)
    pairs = zip(np.split(patches, groups, axis=-5), np.split(weight, groups), strict=True)
    parts = [np.einsum("...cyxij,ocij->...oyx", *pair, optimize=True) for pair in pairs]
    return sum((each[:, None, None] for each in bias), np.concatenate(parts, axis=-3))


def _conv2d_example(draw: Sampler) -> Example:
    groups, width = draw.choice([1, 2]), 2 if draw.size is None else 16
    x = _draw_images(draw, groups * width)
    weight = draw.array((2 * width, width, draw.choice([1, 3]), 2), x.dtype)
    bias = draw.choice([[], [draw.array((2 * width,), x.dtype)]])
    stride, padding = draw.choice([((1, 1), "same"), ((1, 1), (0, 0)), ((2, 1), (1, 2))])
    attrs = {"stride": stride, "dilation": (draw.choice([1, 2]), 1), "padding": padding}
    return [x, weight, *bias], {**attrs, "groups": groups}


@layer("conv2d", _plain_conv2d, _conv2d_example)
def CONV2D(x: Tensor, weight: Tensor, *bias: Tensor, groups: int, **attrs: Any) -> Tensor:
    _check_images("conv2d", x.shape)
    *batch, channels, _, _ = x.shape
    if (
        weight.ndim != 4
        or weight.shape[1] * groups != channels
        or weight.shape[0] % groups
        or 0 in weight.shape[2:]
    ):
        raise ValueError(
            f"conv2d: shape {x.shape} in {groups} groups needs a weight of shape (a multiple of "
            f"{groups}, {channels / groups:g}, height, width), not {weight.shape}"
        )
    filters, depth = weight.shape[0], math.prod(weight.shape[1:])
    if bias and bias[0].shape != (filters,):
        raise ValueError(f"conv2d: bias must have shape {(filters,)}, not {bias[0].shape}")
    slides = _convolution_slides(weight.shape, **attrs)
    patches = _padded("conv2d", x, slides, 0)
    for axis, slide in enumerate(slides, x.ndim - 2):
        patches = _take_windows(patches, axis, slide)
    height, width = patches.shape[-4:-2]
    weight = ops.reshape(weight, (groups, filters // groups, depth))

    def convolve(some: Tensor) -> Tensor:
        # Positions go last: the one copy then moves whole rows, and the product needs no transpose.
        shape = (*some.shape[:-5], groups, depth, height * width)
        return weight @ ops.reshape(ops.moveaxis(some, (-2, -1), (-4, -3)), shape)

    result = in_parts(convolve, patches, math.prod(patches.shape) * x.itemsize if batch else 0)
    result = ops.reshape(result, (*batch, filters, height, width))
    return result + bias[0][:, None, None] if bias else result


def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair | Literal["same", "valid"] = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate `x`, of shape ([batch,] channels, y, x), with each filter in `weight`.

    `weight` has shape (filters, channels / groups, height, width), and `bias` (filters,). Padding
    is with zeros; "same" keeps the size of the image, and needs a stride of 1.
    """
    stride, dilation = _pair("conv2d: stride", stride, 1), _pair("conv2d: dilation", dilation, 1)
    if operator.index(groups) < 1:
        raise ValueError(f"conv2d: groups must be at least 1, not {groups}")
    if not isinstance(padding, str):
        padding = _pair("conv2d: padding", padding, 0)
    elif padding == "valid":
        padding = (0, 0)
    elif padding != "same" or stride != (1, 1):
        raise ValueError(f"conv2d: padding {padding!r} is not 'valid', or 'same' with stride 1")
    operands = (x, weight) if bias is None else (x, weight, bias)
    attrs = {"stride": stride, "dilation": dilation, "padding": padding}
    return apply(CONV2D, *operands, **attrs, groups=int(groups))


def _pooling_slides(
    shape: Shape, size: Shape, stride: Shape, dilation: Shape, padding: Shape, ceil_mode: bool
) -> list[_Slide]:
    slides = list(map(_Slide, size, stride, dilation, padding, padding))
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
    slides: Sequence[_Slide],
    combine: Callable[..., Tensor],
    reduce: Callable[..., Any],
    factor: float = 1,
) -> Tensor:
    """Down the image, then across it, which takes fewer passes than a window has elements.

    For a sum, elements are multiplied by `factor` as the first pass reads them.
    """
    for axis, slide, by in zip((x.ndim - 2, x.ndim - 1), slides, (factor, 1), strict=True):
        if slide.size > _MAX_UNROLLED:
            windows = _take_windows(x, axis, slide)
            x = reduce(windows, axis=-1) if by == 1 else windows @ np.full(slide.size, by, x.dtype)
            continue
        extent = x.shape[axis] - slide.span + 1
        starts = range(0, slide.span, slide.dilation)
        keys = [(*[slice(None)] * axis, slice(i, i + extent, slide.stride)) for i in starts]
        x = functools.reduce(combine, [x[key] if by == 1 else x[key] * by for key in keys])
    return x


def _pooling_example(draw: Sampler, dilation: int = 1, **extra: Any) -> Example:
    attrs = {
        "size": draw.choice([(2, 2), (3, 2)]),
        "stride": draw.choice([(2, 2), (1, 3)]),
        "dilation": (dilation, 1),
        "padding": draw.choice([(0, 0), (1, 1)]),
        "ceil_mode": draw.choice([False, True]),
    }
    return [_draw_images(draw, 3)], attrs | extra


def _plain_max_pool2d(x: Array, **attrs: Any) -> Any:
    return _plain_patches(x, _pooling_slides(x.shape, **attrs), -math.inf).max((-2, -1))


@composite(
    "max_pool2d",
    reference=_plain_max_pool2d,
    example=lambda draw: _pooling_example(draw, draw.choice([1, 2])),
)
def MAX_POOL2D(x: Tensor, **attrs: Any) -> Tensor:
    _check_images("max_pool2d", x.shape)
    if x.dtype.kind not in "iuf":
        raise TypeError(f"max_pool2d is not defined for {x.dtype}")
    slides = _pooling_slides(x.shape, **attrs)
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    result = _pool(_padded("max_pool2d", x, slides, lowest), slides, ops.maximum, ops.max)
    return copied(result) if attrs["size"] == (1, 1) else result


def _divisors(shape: Shape, slides: Sequence[_Slide], count_include_pad: bool) -> Array:
    """How many elements count towards the mean of each window."""
    counts = []
    for slide, length in zip(slides, shape[-2:], strict=True):
        starts = np.arange(slide.positions(length)) * slide.stride - slide.before
        margin = slide.before * count_include_pad
        count = np.minimum(starts + slide.size, length + margin) - np.maximum(starts, -margin)
        counts.append(count[:1] if np.all(count == count[0]) else count)
    return np.outer(*counts)


def _plain_avg_pool2d(x: Array, *, count_include_pad: bool, **attrs: Any) -> Any:
    slides = _pooling_slides(x.shape, **attrs)
    return _plain_patches(x, slides, 0).sum((-2, -1)) / _divisors(
        x.shape, slides, count_include_pad
    )


@layer(
    "avg_pool2d",
    _plain_avg_pool2d,
    lambda draw: _pooling_example(draw, count_include_pad=draw.choice([False, True])),
)
def AVG_POOL2D(x: Tensor, *, count_include_pad: bool, **attrs: Any) -> Tensor:
    _check_images("avg_pool2d", x.shape)
    slides = _pooling_slides(x.shape, **attrs)
    factor = headroom(math.prod(attrs["size"]))
    sums = _pool(_padded("avg_pool2d", x, slides, 0), slides, ops.add, ops.sum, factor)
    return sums / (_divisors(x.shape, slides, count_include_pad) * factor).astype(x.dtype)


def _pooling_attrs(
    size: Pair, stride: Pair | None, dilation: Pair, padding: Pair, ceil_mode: bool
) -> dict[str, Any]:
    return {
        "size": _pair("kernel_size", size, 1),
        "stride": _pair("stride", size if stride is None else stride, 1),
        "dilation": _pair("dilation", dilation, 1),
        "padding": _pair("padding", padding, 0),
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
    return apply(MAX_POOL2D, x, **_pooling_attrs(kernel_size, stride, dilation, padding, ceil_mode))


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
    attrs = _pooling_attrs(kernel_size, stride, 1, padding, ceil_mode)
    return apply(AVG_POOL2D, x, **attrs, count_include_pad=bool(count_include_pad))
