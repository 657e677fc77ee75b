"""Rules for sliding windows, and for the pooling that is made of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ..._ir import Array, Spec, dense_strides, spec_like, spec_of
from ...ops._array import SLICE
from ...ops._core import PACK, Example, Sampler, Tensor, apply, opaque, with_length
from ...ops.nn import (
    AVG_POOL2D,
    MAX_POOL2D,
    WINDOWS,
    Slide,
    divisors,
    pad_widths,
    pooling_slides,
    take_patches,
)
from .._core import Like, differentiable, widened
from ._reductions import attains, share_evenly
from ._structure import inside


def _overlap_add_rule(x: Spec, *, axis: int, length: int, **_: int) -> Spec:
    """`axis` goes outermost in memory, so that each addition runs over long blocks."""
    shape = with_length(x.shape[:-1], axis, length)
    order = [axis, *(each for each in x.axis_order if each not in (axis, x.ndim - 1))]
    return spec_of(shape, x.dtype, dense_strides(shape, x.dtype.itemsize, order))


def _overlap_add(x: Array, *, axis: int, length: int, stride: int, dilation: int) -> Array:
    spec = _overlap_add_rule(spec_like(x), axis=axis, length=length)
    result = spec.empty() if type(x) is np.ndarray else np.empty_like(x, shape=spec.shape)
    result.fill(0)
    for offset in range(x.shape[-1]):
        start = offset * dilation
        places = result[*[slice(None)] * axis, start : start + x.shape[axis] * stride : stride]
        part = np.empty_like(places)  # NumPy copies across layouts faster than it adds
        part[...] = x[..., offset]
        places += part
    return result


def _overlap_add_example(draw: Sampler) -> Example:
    x = draw.array((*draw.shape(min_dims=1, max_dims=3), 2), draw.dtype("fc"))
    axis, stride, dilation = draw.axis(x.shape[:-1]), draw.choice([1, 2]), draw.choice([1, 2])
    x = x if x.shape[axis] else draw.array(with_length(x.shape, axis, 1), x.dtype)
    length = x.shape[axis] * stride + dilation
    return [x], {"axis": axis, "length": length, "stride": stride, "dilation": dilation}


OVERLAP_ADD = opaque(
    "overlap_add", _overlap_add, _overlap_add_rule, cost=2.0, example=_overlap_add_example
)
"""The adjoint of `WINDOWS`: it lays the windows back along `axis`, adding where they overlap."""

differentiable(
    WINDOWS,
    "x",
    x=lambda g, x_like, axis, stride, dilation: apply(
        OVERLAP_ADD, g, axis=axis, length=x_like.shape[axis], stride=stride, dilation=dilation
    ),
    linear="jointly",
)
differentiable(
    OVERLAP_ADD,
    "x",
    x=lambda g, x_like, axis, stride, dilation: apply(
        WINDOWS, g, axis=axis, size=x_like.shape[-1], stride=stride, dilation=dilation
    ),
    linear="jointly",
)


def _patches(x: Tensor, slides: Sequence[Slide], padding: float) -> Tensor:
    """Each window's elements, on two new first axes, so that the long axes stay innermost."""
    patches = take_patches("pooling", x, slides, padding)
    return apply(PACK, ops.moveaxis(patches, (-2, -1), (0, 1)))


def _from_patches(g: Tensor, x_like: Like, slides: Sequence[Slide]) -> Tensor:
    g = ops.moveaxis(g, (0, 1), (-2, -1))
    for axis, slide in reversed(list(enumerate(slides, x_like.ndim - 2))):
        length = slide.before + x_like.shape[axis] + slide.after
        params = {"length": length, "stride": slide.stride, "dilation": slide.dilation}
        g = apply(OVERLAP_ADD, g, axis=axis, **params)
    return apply(SLICE, g, key=inside(pad_widths(g.ndim, slides)))


def _max_pool_rule(g: Tensor, x: Tensor, out: Tensor, **params: Any) -> Tensor:
    slides = pooling_slides(x.shape, **params)
    winners = attains(_patches(x, slides, -math.inf), out)
    if any(slide.before or slide.after for slide in slides):  # which ties with an image's own -inf
        image = ops.ones((1,) * (x.ndim - 2) + x.shape[-2:], dtype=bool)
        winners = winners & _patches(image, slides, False)
    return _from_patches(share_evenly(g, winners, (0, 1)), x, slides)


def _avg_pool_rule(g: Tensor, x_like: Like, count_include_pad: bool, **params: Any) -> Tensor:
    slides = pooling_slides(x_like.shape, **params)
    g = widened(g)
    g = g / divisors(x_like.shape, slides, count_include_pad).astype(g.dtype)
    return _from_patches(ops.broadcast_to(g, params["size"] + g.shape), x_like, slides)


differentiable(MAX_POOL2D, "x", x=_max_pool_rule)
differentiable(AVG_POOL2D, "x", x=_avg_pool_rule, linear="jointly")
