"""Which thread runs what, and when."""

from . import _cancelling
from ._cancelling import cancel
from ._inline import run_inline
from ._jobs import CoroutineJob, Job, aside, name_of
from ._looping import turns
from ._policy import policy
from ._reading import fetch, read_settled, wait_for
from ._reentry import sync_ahead
from ._runner import call_back, catch_up, workers
from ._scheduler import scheduler
from ._submitting import closed_error, mark_update, refuse_work, reserve, submit, withdraw
from ._waiting import (
    AnyOf,
    ReentryError,
    block,
    call_soon,
    coroutine_nodes,
    deadline_of,
    is_run_here,
    prerequisites,
    suspend,
)
from ._workers import Home
