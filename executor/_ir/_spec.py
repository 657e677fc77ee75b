"""What is known of a value before it exists: shape, dtype, layout and device.

Layout is settled at dispatch because NumPy's bits depend on it: every path that computes a value
must lay it out as its `Spec` says.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import attrs
import numpy as np

from ._device import CPU, Device, holds_devices

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

UNKNOWN = -1
"""The length of an axis that depends on data."""


@attrs.frozen(eq=False)
class Spec:
    """Made by `spec_of`, which shares instances so that caches can key on identity."""

    shape: Shape
    dtype: DType
    strides: Shape  # in bytes; 0 on axes of length 1
    ndim: int
    size: int
    nbytes: int
    contiguous: bool
    known: bool  # no axis is UNKNOWN
    parts: tuple["Spec", ...] = ()  # for the tuple that an op with several results gives
    device: Device = CPU
    example: "Spec | None" = None  # if the lengths are symbols, the spec that is being traced

    def empty(self) -> Array:
        """A new array with this layout, which must be dense."""
        if self.contiguous:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, strides=self.strides)

    @property
    def weight(self) -> int:
        """What a value counts toward `in_flight_bytes`."""
        if self.parts:
            return sum(part.weight for part in self.parts)
        return math.ceil(self.nbytes * self.device.byte_weight)

    @property
    def dense(self) -> bool:
        """Whether the elements fill a block of memory, in some order of the axes."""
        return self.strides == dense_strides(self.shape, self.dtype.itemsize, self.axis_order)

    @property
    def axis_order(self) -> Shape:
        """The axes longer than 1, outermost in memory first."""
        axes = (axis for axis, length in enumerate(self.shape) if length > 1)
        return tuple(sorted(axes, key=lambda axis: -abs(self.strides[axis])))

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that the elements cover, relative to the first."""
        return span(zip(self.shape, self.strides, strict=True), self.dtype.itemsize)

    def __repr__(self) -> str:
        if self.parts:
            return repr(self.parts)
        lengths = ", ".join(str(n) if type(n) is int and n >= 0 else "?" for n in self.shape)
        return f"{self.dtype}[{lengths}]" + ("" if self.device is CPU else f" on {self.device}")


def span(axes: Iterable[tuple[int, int]], itemsize: int) -> tuple[int, int]:
    """The bytes covered by axes given as (length, stride), relative to the first element."""
    low, high = 0, itemsize
    for length, stride in axes:
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int]) -> Shape:
    """Strides that pack `shape` with the axes in `order`, outermost first."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        if shape[axis] > 1:
            strides[axis] = itemsize
            itemsize *= shape[axis]
    return tuple(strides)


@lru_cache(maxsize=8192)
def spec_of(shape: Shape, dtype: DType, strides: Shape | None = None) -> Spec:
    """The shared `Spec` for a layout; C order if no strides are given."""
    known = UNKNOWN not in shape
    size = math.prod(shape) if known else 0
    packed = dense_strides(shape, dtype.itemsize, range(len(shape)))
    if strides is not None:
        normal = tuple(s if n > 1 else 0 for n, s in zip(shape, strides, strict=True))
        if size == 0 or normal == packed:
            return spec_of(shape, dtype)
        if normal != strides:
            return spec_of(shape, dtype, normal)
    return Spec(
        shape, dtype, strides or packed, len(shape), size, size * dtype.itemsize, not strides, known
    )


@holds_devices
@lru_cache(maxsize=1024)
def spec_of_parts(parts: tuple[Spec, ...]) -> Spec:
    size, nbytes = sum(part.size for part in parts), sum(part.nbytes for part in parts)
    known = all(part.known for part in parts)
    return Spec((), np.dtype(object), (), 0, size, nbytes, True, known, parts)


_placed: WeakValueDictionary[tuple[Spec, str], Spec] = WeakValueDictionary()
"""Keeps a spec that is in use shared when the cache is emptied, so that traces still match."""


@holds_devices
@lru_cache(maxsize=8192)
def placed(spec: Spec, device: Device) -> Spec:
    """The shared `Spec` for the same layout on `device`."""
    if spec.parts:
        return spec_of_parts(tuple(placed(part, device) for part in spec.parts))
    if spec.device is not CPU:
        return placed(spec_of(spec.shape, spec.dtype, spec.strides), device)
    if device is CPU:
        return spec
    return _placed.setdefault((spec, device.name), attrs.evolve(spec, device=device))


def spec_like(value: Any) -> Spec:
    """The `Spec` of a value that exists. An array does not know which `cpu:N` it is on."""
    if isinstance(value, tuple):
        return spec_of_parts(tuple(map(spec_like, value)))
    if type(value) is np.ndarray or not hasattr(value, "spec"):
        return spec_of(value.shape, value.dtype, value.strides)
    return value.spec  # type: ignore[no-any-return]


def broadcast_strides(spec: Spec, ndim: int) -> Shape:
    """The strides with which `spec` is read when broadcast to `ndim` axes."""
    return (0,) * (ndim - spec.ndim) + spec.strides


def spec_following(shape: Shape, dtype: DType, operands: Sequence[Spec]) -> Spec:
    """The layout of an elementwise result: that of its full-size operands, if they agree."""
    orders = {
        operand.axis_order
        for operand in operands
        if operand.shape == shape and all(operand.strides[axis] for axis in operand.axis_order)
    }
    if len(orders) != 1:
        return spec_of(shape, dtype)
    return spec_of(shape, dtype, dense_strides(shape, dtype.itemsize, orders.pop()))
