"""Loading the engine, and compiling for it, on a background thread. Any thread calls this."""

import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from .._base import RLock, own, spawn
from .._ir import _memory
from ._unsafe._loops import numpy_loop

if TYPE_CHECKING:
    from ._engine import Engine

loaded: "Engine | None" = None
_tried = False  # loading has been tried, and either worked or will never work
_is_busy = False  # a thread is loading the engine, or compiling for it
_loading = RLock()  # guards `loaded` and `_tried`


def engine_if_ready() -> "Engine | None":
    """The engine, or else None while it is loaded in the background."""
    if not (_is_busy or _tried):
        in_background(warm_up)
    return loaded


def in_background(job: Callable[[], object]) -> None:
    """Start `job`, unless another is under way or the process is exiting."""
    global _is_busy

    def run() -> None:
        global _is_busy
        try:
            job()
        finally:
            _is_busy = False

    if not _is_busy:
        is_started = False
        try:
            _is_busy = True
            is_started = spawn(run, "loader")
        finally:
            _is_busy = _is_busy and is_started


def warm_up() -> bool:
    """Load the batch engine now, and say whether it can be used.

    Otherwise it loads in the background when first wanted, and NumPy serves meanwhile, with the
    same results. Loading takes a tenth of a second, and some seconds the first time on a machine.
    """
    global loaded, _tried
    with _loading:
        if not _tried:
            try:
                loaded = _load()
            except Exception as error:
                logging.getLogger("eagerly").warning(
                    "the batch engine cannot be used, so ops run as NumPy calls: %r", error
                )
            _tried = True
    return loaded is not None


def _load() -> "Engine":
    if sys.maxsize < 2**32 or np.lib.NumpyVersion(np.__version__).major != 2:
        raise RuntimeError("it needs a 64-bit Python and NumPy 2")
    numpy_loop(np.add, (np.dtype(float),) * 2)
    with own.lock:  # neither a fork nor the exit may cut an import in half
        from ._engine import Engine
        from ._unsafe._building import object_code
    engine = Engine(object_code())
    engine.check()
    return engine


def forget_threads() -> None:
    """In a forked child, which has none of the parent's threads."""
    global _is_busy
    _memory.reset_lock()
    _loading._at_fork_reinit()
    _is_busy = False
    if loaded is not None:
        loaded.pool = type(loaded.pool)(loaded.pool.native)


def stop_threads() -> None:
    if loaded is not None:
        loaded.pool.stop()
