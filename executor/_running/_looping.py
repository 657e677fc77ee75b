"""Nodes that may run for ever: between its turns, a loop can be stopped and gives way to others.

The runner of such a node runs this.
"""

import itertools
from collections.abc import Iterator

from .._base import CancelledError
from .._queues import looping_node
from ._policy import policy
from ._runner import yield_core


def turns() -> Iterator[int]:
    """0, 1, 2 and so on, until the node that is being computed is cancelled."""
    node = looping_node.get()
    for turn in itertools.count():
        owner = node
        while owner is not None:
            if owner.failure is not None:
                raise CancelledError("the loop was cancelled")
            owner = owner.parent
        if node is not None and policy.must_yield(node.queue):
            yield_core(node.queue)
        yield turn
