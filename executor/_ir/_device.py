"""The `Device` protocol, the CPU behind it, and the names by which devices are found."""

import abc
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

if TYPE_CHECKING:
    from ._program import Program
    from ._spec import Array, Shape, Spec

T = TypeVar("T")

DLPACK_CUDA = 2

serving: ContextVar[Any] = ContextVar("eagerly.serving", default=None)
"""Inside a device's method, the executor that it works for; None when a client reads a value."""


class Usage:
    """What eagerly keeps for a device. Each value there holds it, and so can be counted."""

    def __init__(self) -> None:
        self.copies = WeakKeyDictionary[object, Any]()  # buffers of implicit copies, by source
        self.is_cached = False  # it has run something since the caches were last emptied


class Device(abc.ABC):
    """A place where values live and ops run. A *buffer* is whatever it keeps a value in.

    Its methods are called on worker threads, several at once, and may block. What one raises is a
    late error of the node that it was called for. Buffers never change, and are freed by dropping.
    """

    name: str
    is_host = False  # its buffers are NumPy arrays, and the engine runs its ops
    in_background = False  # its work outlasts its calls, so `sync`, `drain` and `close` `finish` it
    prompt = False  # `run` hardly blocks on ops that cannot fail, so a waiting client may call it
    byte_weight = 1.0  # what a byte of its memory counts toward `in_flight_bytes`
    dlpack_device: tuple[int, int] | None = None  # if `to_dlpack` and `from_dlpack` share memory
    precedence = 2  # an op runs on the device of the first operand for which this is highest
    min_kept_bytes = 0  # smaller host operands are cheaper to copy in for each use than to keep

    @abc.abstractmethod
    def copy_in(self, array: "Array", /) -> Any:
        """A buffer with a copy of `array`, which is in C order, and no hold on it."""

    @abc.abstractmethod
    def copy_out(self, buffer: Any, /) -> "Array":
        """The buffer's value as a NumPy array, in any layout."""

    @abc.abstractmethod
    def run(self, program: "Program", inputs: Sequence[Any], /) -> Sequence[Any]:
        """A buffer for each of the program's outputs, given one for each of its inputs.

        A call with several results has a tuple of buffers. The program's specs name no device.
        """

    def shape_of(self, buffer: Any, /) -> "Shape":
        """Asked only of a result whose lengths depend on data."""
        return tuple(buffer.shape)

    def copy_from(self, value: Any, /) -> Any:
        """A buffer, in C order, with another device's value. By default it goes by the host."""
        return self.copy_in(value.to_host(keep=False))

    def check_source(self, source: "Device", /) -> None:  # noqa: B027
        """Raise, at the call, if no value can be copied here from `source`."""

    def pack(self, tensors: Sequence[Any], /) -> Any:
        """One tensor made of several, for a device that has components. Clients call this."""
        raise TypeError(f"{self} has no components to pack")

    def finish(self) -> None:  # noqa: B027
        """Wait for the work that earlier calls for the same executor left running."""

    def finishes_soon(self) -> bool:
        """`finish`, for at most a moment; says if that was enough. It saves `sync` a thread."""
        return False

    def to_dlpack(self, buffer: Any, /, *, copy: bool, **options: Any) -> Any:
        """A capsule, as from `__dlpack__`. Clients call this."""
        raise BufferError(f"{self} does not export its memory")

    def from_dlpack(self, producer: Any, /, *, copy: bool) -> tuple[Any, "Spec"]:
        """A buffer of a producer's memory on this device, and its layout. Clients call this."""
        raise BufferError(f"{self} does not import memory")

    @cached_property
    def _usage(self) -> Usage:
        return Usage()

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


DeviceLike: TypeAlias = Device | str | None


class Host(Device):
    """`cpu:N`. All of them share the machine's memory and the engine's threads."""

    is_host = True
    run_on_engine: ClassVar[Callable[["Program", Sequence[Any]], Sequence[Any]]]  # `cpu` sets it

    def __init__(self, index: int) -> None:
        self.name, self.precedence = f"cpu:{index}", min(index, 1)

    def copy_in(self, array: "Array", /) -> "Array":
        return array.copy()

    def copy_out(self, buffer: "Array", /) -> "Array":
        return buffer

    def run(self, program: "Program", inputs: Sequence[Any], /) -> Sequence[Any]:
        return Host.run_on_engine(program, inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return find_device, (self.name,)


_known: WeakValueDictionary[str, Device] = WeakValueDictionary()
_registered: list[Device] = []

families: dict[str, Callable[[str], Device]] = {}
"""For names such as "cuda:0", by what comes before the colon: makes the device when first named."""


device_caches: list[Any] = []


def holds_devices(cache: T) -> T:
    """Mark a dict or an `lru_cache` of specs or calls, which must not pin a dropped device."""
    device_caches.append(cache)
    return cache


def enlist(device: Device) -> None:
    """Make `device` known for as long as it lives. Calls are cached by name, so never reuse one."""
    name = getattr(device, "name", None)
    if not isinstance(device, Device) or not isinstance(name, str):
        raise TypeError(f"a device must subclass Device and have a `name`; got {type(device)}")
    if name == "cpu" or _known.setdefault(name, device) is not device:
        raise ValueError(f"a device named {name!r} already exists; choose another name")
    _ = device._usage  # before threads can race to make it


def register_device(device: Device, /) -> Device:
    """Make `device` known by its `name`, for the life of the process, and return it."""
    enlist(device)
    if device not in _registered:
        _registered.append(device)
    return device


def find_device(device: Device | str) -> Device:
    """The device that has this name. One that is given itself is registered if it is new."""
    if isinstance(device, Device):
        return device if _known.get(device.name) is device else register_device(device)
    if not isinstance(device, str):
        raise TypeError(f"a device is a Device or its name, not {type(device).__name__}")
    name = device if ":" in device or device in _known else f"{device}:0"
    if (found := _known.get(name)) is not None:
        return found
    if (make := families.get(name.partition(":")[0])) is not None:
        return register_device(make(name))
    raise ValueError(f"there is no device {device!r}; there are {', '.join(_known)}")


def known_devices() -> tuple[Device, ...]:
    return tuple(_known.values())


def unregistered() -> list[Device]:
    """The devices that end when they are dropped."""
    known = [reference() for reference in _known.valuerefs()]  # as others may be added meanwhile
    return [device for device in known if device is not None and device not in _registered]


CPU, *_ = [register_device(Host(index)) for index in range(max(os.cpu_count() or 1, 8))]
