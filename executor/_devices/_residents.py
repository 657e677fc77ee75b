"""Values that are not in host memory, and copies between devices. Runners run this."""

from typing import Any

import attrs
import numpy as np

from .._base import count_references, keep_copies, versions
from .._ir import Array, Device, Spec, Usage, placed, serving, spec_of


@attrs.define(eq=False)
class Resident:
    """A value in a device's buffer. A value on a `cpu:N` is a plain array instead."""

    buffer: Any
    spec: Spec  # with its device, and the lengths that it turned out to have
    on_host: Array | None = None  # once it has been read
    _usage: Usage = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._usage = self.spec.device._usage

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
        array = self.on_host
        if array is None:
            spec = self.spec
            array = np.require(spec.device.copy_out(self.buffer), requirements=["C", "A", "E"])
            if array.dtype != spec.dtype or array.shape != spec.shape:
                given = spec_of(array.shape, array.dtype)
                raise TypeError(f"{spec.device} gave {given} for a value of {spec}")
            if keep:
                self.on_host = array
        return array


def transfer(value: Any, device: Device, keep: bool) -> Any:
    """`value` on `device`, in C order if it had to move. With `keep`, it moves only once."""
    is_resident = type(value) is Resident
    if device.is_host:
        return value.to_host(keep) if is_resident else value
    if is_resident and value.spec.device is device:
        return value
    like = value.spec if is_resident else value
    spec = placed(spec_of(like.shape, like.dtype), device)
    return Resident.of(buffer_on(device, value, keep), spec)


def buffer_on(device: Device, value: Any, keep: bool) -> Any:
    """The buffer of `transfer`, for a device that is not the host."""
    is_resident = type(value) is Resident
    if is_resident and value.spec.device is device:
        return value.buffer
    copies, source = device._usage.copies, value if is_resident else versions.get(id(value))
    if source is not None and (buffer := copies.get(source)) is not None:
        return buffer
    note_use(device)
    holders = count_references([value])
    if is_resident:
        buffer = device.copy_from(value)
    else:
        buffer = device.copy_in(value if value.flags.c_contiguous else value.copy())
    # Read-only memory is borrowed, and may change. A buffer that holds its source would pin it.
    is_stable = source is not None or value.flags.writeable
    if keep and is_stable and count_references([value]) <= holders:
        copies[source or keep_copies(value)] = buffer
    return buffer


def note_use(device: Device) -> None:
    """Have the executor that is being served wait for `device`, if that works in the background."""
    device._usage.is_cached = True
    if device.in_background and (queue := serving.get()) is not None:
        queue.background[device] = None
