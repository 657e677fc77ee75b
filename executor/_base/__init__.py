"""Python itself: threads, locks, frames, statuses and nests. It knows no op or queue."""

from . import _fork_guard, _trees
from ._errstate import lenient_errstates, numpy_errstate, quiet, strict_errstate
from ._extending import Extended, extend
from ._files import write_atomically
from ._float_mode import ONE, ROUNDS_DOWN, ROUNDS_UP, TINY, in_default_mode, is_default_mode
from ._fork_guard import guarded, own
from ._frames import (
    OUR_PACKAGES,
    is_library,
    line_outside_libraries,
    user_frame,
    user_line,
    warn_user,
)
from ._host import usable_cores, usable_memory
from ._locks import LOCK, RLock, acquire_politely, locked
from ._ownership import (
    count_references,
    forget_copies,
    is_private,
    keep_copies,
    keep_copies_of,
    may_overwrite,
    pool_lock,
    pooled,
    versions,
)
from ._signals import is_interrupt
from ._status import (
    OK,
    AbortedError,
    CancelledError,
    ClosedError,
    Code,
    DeadlockError,
    Origin,
    QueueFullError,
    Status,
    add_note,
)
from ._threads import spawn
from ._trees import (
    Edit,
    apply_edit,
    children,
    compares_by_value,
    containers,
    edit_since,
    field_names,
    is_container,
    leaves,
    leaves_as,
    map_leaves,
    rebuild,
    replace,
    walk,
)
