"""Nodes that may run for ever: between its turns, a loop can be stopped and gives way to others.

The runner of such a node runs this.
"""

import itertools
import time
from collections.abc import Iterator

from .._base import CancelledError
from .._queues import looping_node
from ._runner import yield_core

_SLICE_SECONDS = 0.01


def turns() -> Iterator[int]:
    """0, 1, 2 and so on, until the node that is being computed is cancelled."""
    node, slice_end = looping_node.get(), time.monotonic() + _SLICE_SECONDS
    for turn in itertools.count():
        owner = node
        while owner is not None:
            if owner.failure is not None:
                raise CancelledError("the loop was cancelled")
            owner = owner.parent
        if node is not None and time.monotonic() > slice_end:
            yield_core(node.queue)
            slice_end = time.monotonic() + _SLICE_SECONDS
        yield turn
