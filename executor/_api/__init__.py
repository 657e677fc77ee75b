"""What users hold: executors, handles and futures."""

from . import _futures, _lifecycle
from ._completion import as_completed
from ._executor import Executor, sync
from ._handle import Handle
