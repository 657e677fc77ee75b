"""The gradients of `conv2d`, which keep its operands and not the patches that it copies out.

All images of a channel are laid end to end in one long line, with their padding between them. One
element of the kernel then sees that line shifted, so every copy and sum runs over long stretches.
A stride splits the line into phases, one for each remainder of a pixel's coordinates.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from ... import ops
from ..._ir import Shape
from ...ops._core import PACK, Tensor, apply
from ...ops.nn import CONV2D, Slide, convolution_slides, in_parts
from .._core import Like, as_one_op, differentiable, differentiate, table, widened
from ._structure import span

_MAX_WASTE = 2.5  # places in a line for each result; beyond it, going back through patches wins
_MIN_CHANNELS = 16  # for a product of its own for each element of the kernel to pay


class _Lines:
    """Where a convolution's images, and the gradient of its result, go in their lines."""

    def __init__(self, images: Shape, weight: Shape, groups: int, **params: Any) -> None:
        self.images, self.groups = images, groups
        self.slides: Sequence[Slide] = convolution_slides(weight, **params)
        self.strides = down, across = params["stride"]
        self.grid = rows, columns = tuple(map(_pitch, self.slides, images[2:]))
        self.length = images[0] * rows * columns
        offsets = product(*[range(0, slide.span, slide.dilation) for slide in self.slides])
        # For each element of the kernel, the phase that it reads and how far ahead.
        self.taps = [
            (y % down * across + x % across, y // down * columns + x // across) for y, x in offsets
        ]
        self.reach = self.taps[-1][1]
        self.spare = -(-self.reach // (rows * columns))  # empty images, for the taps to run into

    def suit(self, g: Tensor, weight: Shape) -> bool:
        is_dense = math.prod(self.grid) <= _MAX_WASTE * math.prod(g.shape[2:])
        return is_dense and 0 not in (*self.images, *weight)

    def of_gradient(self, g: Tensor) -> Tensor:
        """(group, filter, place), with `reach` zeros ahead of the first image."""
        gaps = [(0, pitch - n) for pitch, n in zip(self.grid, g.shape[2:], strict=True)]
        padded = ops.pad(ops.moveaxis(g, 1, 0), [(0, 0), (self.spare, 0), *gaps])
        lines = ops.reshape(padded, (self.groups, g.shape[1] // self.groups, -1))
        return span(lines, 2, lines.shape[2] - self.length - self.reach, None)

    def of_images(self, x: Tensor) -> Tensor:
        """(phase, group, channel, place)."""
        (rows, columns), (down, across) = self.grid, self.strides
        gaps = [
            (slide.before, pitch * slide.stride - slide.before - n)
            for slide, pitch, n in zip(self.slides, self.grid, x.shape[2:], strict=True)
        ]
        padded = ops.pad(ops.moveaxis(x, 1, 0), [(0, 0), (0, self.spare), *gaps])
        phases = ops.moveaxis(ops.reshape(padded, (-1, down, columns, across)), (1, 3), (0, 1))
        phases = phases if down == across == 1 else apply(PACK, phases)
        channels, count = x.shape[1] // self.groups, x.shape[0] + self.spare
        return ops.reshape(phases, (down * across, self.groups, channels, count * rows * columns))

    def to_images(self, phases: Sequence[Tensor]) -> Tensor:
        """The images, of a (group, channel, place) for each phase."""
        (batch, channels, *lengths), (rows, columns) = self.images, self.grid
        down, across = self.strides
        x = phases[0] if len(phases) == 1 else ops.stack(phases)
        x = ops.moveaxis(ops.reshape(x, (down, across, -1, columns)), (0, 1), (1, 3))
        x = ops.reshape(x, (channels, batch, rows * down, columns * across))
        for axis, (slide, n) in enumerate(zip(self.slides, lengths, strict=True), 2):
            x = span(x, axis, slide.before, slide.before + n)
        return apply(PACK, ops.moveaxis(x, 0, 1))


def _pitch(slide: Slide, length: int) -> int:
    """The places for a row or column. A window may run over into the next one's padding."""
    positions, stride = slide.positions(length), slide.stride
    overrun = (slide.span - 1) // stride - slide.before // stride
    return max(positions, positions + overrun, -(-(slide.before + length) // stride))


def _through_patches(g: Tensor, x: Tensor, weight: Tensor, at: int, **params: Any) -> Tensor:
    def convolve(*operands: Tensor) -> list[Tensor]:
        return [CONV2D.decomposition(*operands, **params)]  # type: ignore[misc]

    share = differentiate(convolve, (x, weight), (at == 0, at == 1), [g])[at]
    assert share is not None
    return share


@as_one_op
def _image_gradient(g: Tensor, weight: Tensor, *, shape: Shape, **params: Any) -> Tensor:
    def of_some(g: Tensor) -> Tensor:
        return _gather(g, weight, (g.shape[0], *shape[1:]), **params)

    places = g.shape[0] * math.prod(g.shape[2:])
    return in_parts(of_some, g, places * shape[1] * math.prod(weight.shape[2:]) * g.itemsize)


def _gather(g: Tensor, weight: Tensor, shape: Shape, **params: Any) -> Tensor:
    lines = _Lines(shape, weight.shape, **params)
    if not lines.suit(g, weight.shape):
        return _through_patches(g, ops.broadcast_to(g.dtype.type(), shape), weight, 0, **params)
    g, (groups, channels) = lines.of_gradient(g), (lines.groups, weight.shape[1])
    weight = ops.reshape(weight, (groups, g.shape[1], channels, len(lines.taps)))
    weight = ops.permute_dims(weight, (0, 3, 2, 1))
    if is_mixed := g.shape[1] > 1:  # or else it takes no product, and fuses with the sum
        mixed = ops.reshape(weight, (groups, -1, g.shape[1])) @ g
        g = ops.reshape(mixed, (*weight.shape[:3], -1))
    phases: list[list[Tensor]] = [[] for _ in range(math.prod(lines.strides))]
    for tap, (phase, ahead) in enumerate(lines.taps):
        seen = span(g, g.ndim - 1, lines.reach - ahead, lines.reach - ahead + lines.length)
        phases[phase].append(seen[:, tap] if is_mixed else seen * weight[:, tap])
    unseen = ops.broadcast_to(g.dtype.type(), (groups, channels, lines.length))
    return lines.to_images([reduce(ops.add, terms) if terms else unseen for terms in phases])


@as_one_op
def _weight_gradient(g: Tensor, x: Tensor, *, shape: Shape, **params: Any) -> Tensor:
    lines = _Lines(x.shape, shape, **params)
    if not lines.suit(g, shape):
        return _through_patches(g, x, ops.broadcast_to(g.dtype.type(), shape), 1, **params)
    g, x = span(lines.of_gradient(g), 2, lines.reach, None).mT, lines.of_images(x)
    seen = [span(x[phase], 2, ahead, ahead + lines.length) for phase, ahead in lines.taps]
    if shape[1] < _MIN_CHANNELS and shape[1] * g.shape[2] > 1:
        seen = [ops.concat(seen, axis=1)]
    taps = ops.concat([each @ g for each in seen], axis=1)
    taps = ops.reshape(taps, (lines.groups, len(lines.taps), shape[1], -1))
    return ops.reshape(apply(PACK, ops.permute_dims(taps, (0, 3, 2, 1))), shape)


def _batched(x: Tensor, g: Tensor) -> Tensor:
    """`x` with a batch axis, and in the dtype that the convolution was computed in."""
    x = ops.astype(x, np.result_type(g.dtype, np.float32), copy=False)
    return x if x.ndim == 4 else x[None]


def _image_rule(g: Tensor, x_like: Like, weight: Tensor, **params: Any) -> Tensor:
    shape = (1, *x_like.shape)[-4:]
    result = _image_gradient(_batched(g, g), _batched(weight, g), shape=shape, **params)
    return result if g.ndim == 4 else result[0]


def _weight_rule(g: Tensor, x: Tensor, weight_like: Like, **params: Any) -> Tensor:
    return _weight_gradient(_batched(g, g), _batched(x, g), shape=weight_like.shape, **params)


differentiable(
    CONV2D,
    "x, weight, *bias",
    x=_image_rule,
    weight=_weight_rule,
    bias=lambda g: ops.sum(widened(g), axis=(-2, -1)),
)
table[CONV2D].only_reverse = True
