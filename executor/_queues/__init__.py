"""The state that LOCK guards: queues, their nodes and their failures."""

from . import _ambient, _failures, _probes
from ._ambient import (
    Ambient,
    Stack,
    ambient,
    defaults,
    enter,
    is_observed,
    leave,
    looping_node,
    open_recorders,
)
from ._clients import Client, Life, current_client, delegate, loop_library, this_thread
from ._dropping import devices, ops_on_devices, release_dropped
from ._failures import (
    Failure,
    deliver,
    deliver_read,
    inherit_failure,
    logger,
    overflow,
    record,
    report,
    skip,
)
from ._node import Event, Node, Overwriting, awaited_by, last_good, now, ran_ahead, resolve
from ._parts import Access, Parts
from ._probes import Log, Outcome, Record, Wait, clock, following
from ._queue import (
    ALL_SYNCHRONOUS,
    Queue,
    ScopeState,
    Ticket,
    active,
    deferred,
    enter_deferred,
    living,
    on_submit,
)
