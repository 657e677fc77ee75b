"""Running a cheap op on its caller, with no node. Clients run this.

An op that finds its queue idle comes after all earlier nodes, and a node that another thread
submits meanwhile has no order with respect to it, so no lock is needed.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._base import (
    ONE,
    ROUNDS_DOWN,
    ROUNDS_UP,
    TINY,
    is_interrupt,
    lenient_errstates,
    numpy_errstate,
    quiet,
    strict_errstate,
)
from .._ir import Call
from .._queues import Queue, _probes

_errstate_now = numpy_errstate.get


def run_inline(
    queue: Queue, call: Call, compute: Callable[..., Any], values: Sequence[Any], once: bool = False
) -> Any:
    """`compute(*values)`, which stands for `call`; or None if that has to be queued.

    An op that fails is queued too: it fails again as a node, and so becomes a late error. Not so
    one that may run only `once`, whose exception is raised here.
    """
    # `is_default_mode`, whose call would add 3% to a small op.
    if not (queue.idle and TINY + TINY > 0.0 and ONE + ROUNDS_UP > ONE + ROUNDS_DOWN):
        return None
    errstate = _errstate_now(None)
    if errstate is not None and errstate is not lenient_errstates[0] and strict_errstate():
        return None
    start = _probes.logs and _probes.clock()
    try:
        result = quiet().run(compute, *values)
    except Exception as error:
        if once or is_interrupt(error):
            raise
        return None
    queue.inline += 1
    if start:
        _probes.ran_on_caller(call, queue, start)
    return result
