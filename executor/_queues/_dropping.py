"""Letting go of devices that their users have dropped. Any thread runs this.

Specs and calls hold their device, and caches hold those, so a drop is not noticed by itself. A
callback of the collector could empty the caches, but would now and then swallow a Ctrl-C.
"""

import sys
from weakref import WeakKeyDictionary

from .._ir import Device, Op, device_caches, known_devices, unregistered
from ._queue import living

ops_on_devices: WeakKeyDictionary[Op, None] = WeakKeyDictionary()
"""Those whose `calls` may hold a device."""


def release_dropped() -> None:
    """Empty the caches, if they may be all that holds some device. A live one refills them."""
    cached = [device for device in unregistered() if device._usage.is_cached]
    unused = [device for device in cached if sys.getrefcount(device._usage) <= 2]  # so no values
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
