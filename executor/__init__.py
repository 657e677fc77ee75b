"""eagerly: an asynchronous eager executor for array code."""

import sys as _sys

# First, since at some depths of Python's stack its import takes 25 ms longer.
import numpy as _numpy  # noqa: F401

if not getattr(_sys, "_is_gil_enabled", lambda: True)():
    raise ImportError(
        "eagerly needs Python's GIL, without which it would lose writes; use the default build of "
        "Python, or set PYTHON_GIL=1"
    )

from . import _base, cuda, ops
from ._api import _lifecycle
from ._api._completion import as_completed as as_completed
from ._api._completion import wait as wait
from ._api._completion import wait_async as wait_async
from ._api._executor import Executor as Executor
from ._api._executor import Scope as Scope
from ._api._executor import Statistics as Statistics
from ._api._executor import current_executor as current_executor
from ._api._executor import drain as drain
from ._api._executor import sync as sync
from ._api._handle import Handle as Handle
from ._base._status import AbortedError as AbortedError
from ._base._status import CancelledError as CancelledError
from ._base._status import ClosedError as ClosedError
from ._base._status import Code as Code
from ._base._status import DeadlockError as DeadlockError
from ._base._status import Origin as Origin
from ._base._status import QueueFullError as QueueFullError
from ._base._status import Status as Status
from ._ir import _device
from ._ir._device import Device as Device
from ._ir._device import register_device as register_device
from ._profiling._profile import Profile as Profile
from ._profiling._profile import Span as Span
from ._profiling._profile import profile as profile
from ._queues._dropping import devices as devices
from ._running._explaining import dump as dump
from .cpu import set_num_threads as set_num_threads
from .cpu import warm_up as warm_up
from .gradients import *  # noqa: F403
from .ops import *  # noqa: F403
from .ops._array._inspection import __array_api_version__ as __array_api_version__
from .ops._array._inspection import __array_namespace_info__ as __array_namespace_info__

__version__ = "0.1.0"

# So that `import eagerly.nn` and `from eagerly.linalg import solve` work.
for _name in ("cluster", "fft", "linalg", "nn", "random"):
    _sys.modules[f"{__name__}.{_name}"] = globals()[_name]

_device.families["cuda"] = cuda.open_device
_lifecycle.install()
_base.OUR_PACKAGES.update(
    name
    for name, module in _sys.modules.copy().items()
    if name.partition(".")[0] == __name__ and module.__package__ == name
)

# The first pickles of tensors and variables name these modules.
_sys.modules[f"{__name__}.ops._conversion"] = _sys.modules[f"{__name__}.ops._variable"] = ops

# Pickles, reprs and tracebacks then name nothing that is private.
for _public in [_value for _name, _value in globals().items() if not _name.startswith("_")]:
    if callable(_public) and getattr(_public, "__module__", "").startswith(f"{__name__}."):
        _public.__module__ = __name__
for _name in ("cluster", "fft", "linalg", "nn", "random"):
    for _public in vars(globals()[_name]).values():
        if isinstance(_public, type) and _public.__name__ in globals()[_name].__all__:
            _public.__module__ = f"{__name__}.{_name}"
