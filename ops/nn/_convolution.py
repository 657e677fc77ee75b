"""`conv2d`, as a copy of every window and a matrix product."""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ..._ir import Array, Positive, Shape
from .. import _array as xp
from .._core import Example, Operand, Sampler, Tensor, apply
from ._layers import layer
from ._windows import Pair, Slide, as_pair, check_images, draw_images, plain_patches, take_patches

_PART_BYTES = 2**22  # the target size of the patches of one part of a batch
_MAX_PARTS = 16  # the most that the engine concatenates in one batch


def in_parts(function: Callable[[Tensor], Tensor], images: Tensor, nbytes: int) -> Tensor:
    """`function(images)`, a few images at a time if it needs many `nbytes` on the way.

    Each part then uses the memory of the one before, which is still in the cache.
    """
    if type(nbytes) is not int or nbytes <= 2 * _PART_BYTES:  # never fix a symbolic size
        return function(images)
    count = images.shape[0]
    step = -(-count // min(nbytes // _PART_BYTES, _MAX_PARTS))
    parts = [function(images[start : start + step]) for start in range(0, count, step)]
    return xp.concat(parts) if len(parts) > 1 else parts[0]


def convolution_slides(kernel: Shape, stride: Shape, dilation: Shape, padding: Any) -> Any:
    slides = map(Slide, kernel[-2:], stride, dilation)
    if padding == "same":
        return [
            slide._replace(before=(slide.span - 1) // 2, after=slide.span // 2) for slide in slides
        ]
    return [slide._replace(before=n, after=n) for slide, n in zip(slides, padding, strict=True)]


def _plain_conv2d(x: Array, weight: Array, *bias: Array, groups: int, **params: Any) -> Any:
    patches = plain_patches(x, convolution_slides(weight.shape, **params), 0)
    pairs = zip(np.split(patches, groups, axis=-5), np.split(weight, groups), strict=True)
    parts = [np.einsum("...cyxij,ocij->...oyx", *pair, optimize=True) for pair in pairs]
    return sum((each[:, None, None] for each in bias), np.concatenate(parts, axis=-3))


def _conv2d_example(draw: Sampler) -> Example:
    groups, width = draw.choice([1, 2]), 2 if draw.size is None else 16
    x = draw_images(draw, groups * width)
    weight = draw.array((2 * width, width, draw.choice([1, 3]), 2), x.dtype)
    bias = draw.choice([[], [draw.array((2 * width,), x.dtype)]])
    stride, padding = draw.choice([((1, 1), "same"), ((1, 1), (0, 0)), ((2, 1), (1, 2))])
    params = {"stride": stride, "dilation": (draw.choice([1, 2]), 1), "padding": padding}
    return [x, weight, *bias], {**params, "groups": groups}


@layer("conv2d", _plain_conv2d, _conv2d_example)
def CONV2D(x: Tensor, weight: Tensor, *bias: Tensor, groups: Positive, **params: Any) -> Tensor:
    check_images("conv2d", x.shape)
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
    slides = convolution_slides(weight.shape, **params)
    patches = take_patches("conv2d", x, slides, 0)
    height, width = patches.shape[-4:-2]
    weight = xp.reshape(weight, (groups, filters // groups, depth))

    def convolve(some: Tensor) -> Tensor:
        # Positions go last: the one copy then moves whole rows, and the product needs no transpose.
        shape = (*some.shape[:-5], groups, depth, height * width)
        return weight @ xp.reshape(xp.moveaxis(some, (-2, -1), (-4, -3)), shape)

    result = in_parts(convolve, patches, math.prod(patches.shape) * x.itemsize if batch else 0)
    result = xp.reshape(result, (*batch, filters, height, width))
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
    stride, dilation = (
        as_pair("conv2d: stride", stride, 1),
        as_pair("conv2d: dilation", dilation, 1),
    )
    if operator.index(groups) < 1:
        raise ValueError(f"conv2d: groups must be at least 1, not {groups}")
    if not isinstance(padding, str):
        padding = as_pair("conv2d: padding", padding, 0)
    elif padding == "valid":
        padding = (0, 0)
    elif padding != "same" or stride != (1, 1):
        raise ValueError(f"conv2d: padding {padding!r} is not 'valid', or 'same' with stride 1")
    operands = (x, weight) if bias is None else (x, weight, bias)
    params = {"stride": stride, "dilation": dilation, "padding": padding}
    return apply(CONV2D, *operands, **params, groups=int(groups))
