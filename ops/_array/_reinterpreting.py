"""Views with another dtype: the parts of complex numbers, and `Tensor.view`."""

from operator import attrgetter

import numpy as np
from numpy.typing import DTypeLike

from ..._ir import Array, DType, Op, Shape, Spec, spec_of
from .._core import (
    CHEAP,
    ELLIPSIS,
    Example,
    Sampler,
    Tensor,
    as_dtype,
    opaque,
    take_view,
    view,
)
from ._conversion import viewable
from ._shapes import SLICE


def complex_example(draw: Sampler) -> Example:
    return [draw.array(draw.shape(), draw.dtype("c"))], {}


def _part(name: str, index: int) -> Op:
    def rule(x: Spec) -> tuple[Spec, int]:
        if x.dtype.kind != "c":
            raise TypeError(f"{name} takes a part of complex numbers, not of {x.dtype}")
        dtype = np.finfo(x.dtype).dtype
        return spec_of(x.shape, dtype, x.strides), index * dtype.itemsize

    return view(
        f"{name}_view",
        getattr(np, name),
        rule=rule,
        shortcut=lambda _: attrgetter(name),
        example=complex_example,
    )


REAL, IMAG = _part("real", 0), _part("imag", 1)


def _resized(x: Spec, dtype: DType) -> Shape:
    """The shape that the bytes of `x` have as `dtype`."""
    if dtype.kind == "b":  # kernels take every boolean for 0 or 1
        raise TypeError(f"view: not every {x.dtype} is a valid bool; use `x != 0`")
    if dtype.itemsize == x.dtype.itemsize:
        return x.shape
    if not x.ndim or (nbytes := x.shape[-1] * x.dtype.itemsize) % dtype.itemsize:
        raise ValueError(f"view: {x} needs a last axis that divides into items of {dtype}")
    return (*x.shape[:-1], nbytes // dtype.itemsize)


def _stays_aligned(source: DType, target: DType) -> bool:
    return target.itemsize <= source.itemsize and target.alignment <= source.alignment


def _view_rule(x: Spec, *, dtype: DType) -> tuple[Spec, int]:
    shape, strides = _resized(x, dtype), x.strides
    if not _stays_aligned(x.dtype, dtype):
        raise TypeError(f"view: {x.dtype} may not be aligned for {dtype}")
    if dtype.itemsize != x.dtype.itemsize:
        if x.size and x.shape[-1] > 1 and strides[-1] != x.dtype.itemsize:
            raise ValueError(f"view: the last axis of {x} must be contiguous to become {dtype}")
        strides = (*strides[:-1], dtype.itemsize)
    return spec_of(shape, dtype, strides), 0


def _view_example(draw: Sampler) -> Example:
    x = draw.array((*draw.shape(max_dims=3), 1), draw.dtype("c"))  # which works in every layout
    return [x], {"dtype": x.real.dtype}


def _view_copy(x: Array, *, dtype: DType) -> Array:
    return (x if x.flags.c_contiguous else x.copy()).view(dtype)


def _view_copy_example(draw: Sampler) -> Example:
    dtype = draw.dtype("c")
    return [draw.array((*draw.shape(max_dims=3), 2), np.finfo(dtype).dtype)], {"dtype": dtype}


VIEW = view("view", lambda x, *, dtype: x.view(dtype), rule=_view_rule, example=_view_example)
VIEW_COPY = opaque(
    "view_copy",
    _view_copy,
    lambda x, *, dtype: (_resized(x, dtype), dtype),
    cost=lambda x, **_: 0.0 if x.contiguous else CHEAP * x.nbytes / 4,
    example=_view_copy_example,
)
"""For wider items. Kernels need them aligned, which no spec can promise, so it may have to copy."""


def view_as(x: Tensor, dtype: DTypeLike | None) -> Tensor:
    x = viewable(x)
    dtype = x.dtype if dtype is None else as_dtype(dtype)
    if dtype == x.dtype:
        return take_view(SLICE, x, key=(ELLIPSIS,))
    x._current()  # a view that is taken again may come in another layout
    if not x._spec.known and dtype.itemsize != x.itemsize:
        x._known_spec()  # whether there is a view depends on the lengths
    if _stays_aligned(x.dtype, dtype):
        return take_view(VIEW, x, dtype=dtype)
    # A packed copy of anything else has views that its base lacks, so writes could not be put back.
    return take_view(VIEW_COPY, x, read_only=not x._spec.contiguous, dtype=dtype)
