"""The GPU back end. Importing it loads nothing: CuPy is imported when a `cuda:N` is first named."""

from functools import cache

from .._base import RLock
from .._ir import Device

_opening = RLock()  # two threads that name a device at once must get the same one


def open_device(name: str) -> Device:
    """The device `cuda:N`, or an error that says what is missing."""
    number = name.partition(":")[2]
    if not (number.isascii() and number.isdigit()):
        raise ValueError(f"there is no device {name!r}; GPUs are named cuda:0, cuda:1 and so on")
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            f"{name} needs CuPy, which cannot be imported; install `eagerly[cuda]`"
        ) from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"{name} needs an NVIDIA GPU and its driver; CUDA says {error}"
        ) from None
    if int(number) >= count:
        raise ValueError(f"there is no device {name!r}; the last GPU is cuda:{count - 1}")
    with _opening:
        return _gpu(int(number))


@cache
def _gpu(index: int) -> Device:
    from ._gpu import Gpu

    return Gpu(index)
