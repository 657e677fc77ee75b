"""Values that are not in host memory, and copies between devices. Runners run this."""

import sys
import weakref
from typing import Any

import attrs
import numpy as np

from ._device import CPU, Device, serving
from ._spec import Array, Spec, placed, spec_of


@attrs.define(eq=False)
class Resident:
    """A value in a device's buffer. A value on a `cpu:N` is a plain array instead."""

    buffer: Any
    spec: Spec  # with its device, and the lengths that it turned out to have
    copies: dict[Device, Any] = attrs.Factory(dict)

    @classmethod
    def of(cls, buffer: Any, spec: Spec) -> Any:
        """The value of what a device gave for a result of `spec`."""
        if spec.parts:
            return tuple(cls.of(*pair) for pair in zip(buffer, spec.parts, strict=True))
        if not spec.known:
            spec = placed(spec_of(spec.device.shape_of(buffer), spec.dtype), spec.device)
        return cls(buffer, spec)

    def to_host(self, keep: bool = True) -> Array:
        """The value as an array in C order. This blocks."""
        array: Array | None = self.copies.get(CPU)
        if array is None:
            spec = self.spec
            array = np.require(spec.device.copy_out(self.buffer), requirements=["C", "A", "E"])
            if array.dtype != spec.dtype or array.shape != spec.shape:
                given = spec_of(array.shape, array.dtype)
                raise TypeError(f"{spec.device} gave {given} for a value of {spec}")
            if keep:
                self.copies[CPU] = array
        return array


_host_copies: dict[int, dict[Device, Resident]] = {}
"""`Resident.copies` for arrays, by their ids. An entry goes when its array does."""


def copies_of(array: Array) -> dict[Device, Resident]:
    """Start keeping copies with `array`, which must not change unless they are forgotten."""
    key = id(array)
    if key not in _host_copies:
        _host_copies[key] = {}
        weakref.finalize(array, _host_copies.pop, key, None).atexit = False
    return _host_copies[key]


def forget_copies(array: Array) -> None:
    """Call this before writing to an array in place."""
    if copies := _host_copies.get(id(array)):
        copies.clear()


def transfer(value: Any, device: Device, keep: bool) -> Any:
    """`value` on `device`, in C order if it had to move. With `keep`, it moves only once."""
    if type(value) is not Resident:
        return value if device.is_host else _copy_in(value, device, keep)
    if value.spec.device is device:
        return value
    if device.is_host:
        return value.to_host(keep)
    copy = value.copies.get(device)
    if copy is None:
        note_use(device)
        spec = placed(spec_of(value.spec.shape, value.spec.dtype), device)
        holders = sys.getrefcount(value)
        copy = Resident.of(device.copy_from(value), spec)
        if keep and sys.getrefcount(value) <= holders:  # or else they would hold each other
            value.copies[device] = copy
    return copy


def _copy_in(array: Array, device: Device, keep: bool) -> Resident:
    copies = _host_copies.get(id(array))
    if copies and (copy := copies.get(device)):
        return copy
    note_use(device)
    holders = sys.getrefcount(array)
    buffer = device.copy_in(array if array.flags.c_contiguous else array.copy())
    copy = Resident(buffer, placed(spec_of(array.shape, array.dtype), device))
    # Read-only memory is borrowed, and may change. A buffer that holds its source would pin it.
    if keep and (copies is not None or array.flags.writeable) and sys.getrefcount(array) <= holders:
        copies_of(array)[device] = copy
    return copy


def note_use(device: Device) -> None:
    """Have the executor that is being served wait for `device`, if that works in the background."""
    if device.in_background and (queue := serving.get()) is not None:
        queue.background[device] = None
