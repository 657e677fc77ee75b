"""Letting go of devices that their users have dropped. Any thread runs this.

Specs and calls hold their device, and caches hold those, so a drop is not noticed by itself. A
callback of the collector could empty the caches, but would now and then swallow a Ctrl-C.
"""

from weakref import WeakKeyDictionary

from .._base import count_references
from .._ir import Device, Op, device_caches, known_devices, unregistered
from ._queue import living

ops_on_devices: WeakKeyDictionary[Op, None] = WeakKeyDictionary()
"""Those whose `calls` may hold a device."""


def release_dropped() -> None:
    """Empty the caches, if they may be all that holds some device. A live one refills them."""
    cached = [device for device in unregistered() if device._usage.is_cached]
    holders = count_references([device._usage for device in cached])  # itself, and its values
    unused = [device for device, count in zip(cached, holders, strict=True) if count == 1]
    if not unused:
        return
    for device in cached:
        device._usage.is_cached = False
    for reference in ops_on_devices.keyrefs():
        if (op := reference()) is not None:
            op.calls.clear()
    for cache in device_caches:
        (cache.clear if isinstance(cache, dict) else cache.cache_clear)()
    for owner in living.copy():
        if (queue := owner()) is not None and queue.background:
            for device in unused:
                queue.background.pop(device, None)


def devices() -> tuple[Device, ...]:
    """Every device that is known."""
    release_dropped()
    return known_devices()
