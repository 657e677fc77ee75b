"""Running a table, with threads that share its large stages.

The pool's threads sleep and wake inside compiled code, so a busy Python thread cannot hold them up.
There is one pool: a caller that finds it busy works alone.
"""

import ctypes
import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..._base import own, spawn
from ..._ir import Array, _memory
from . import _layout as at
from . import _llvm
from ._building import SYMBOL_PREFIX
from ._table import Table

_MAX_THREADS = 255


def _address(name: str, library: ctypes.CDLL = ctypes.pythonapi) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _held_lock() -> int:
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_address("PyThread_allocate_lock"))()
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(_address("PyThread_acquire_lock"))(lock, 0)
    return lock


def _blas_functions() -> tuple[int, int]:
    """How to run a function on the threads of the OpenBLAS in NumPy's wheels, and to count them.

    They spin on the other cores for 100 ms after a product, so the system would wake a pool thread
    on the caller's core, where it gains nothing. Between products, they get the work instead.
    """
    try:
        numpy = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
        return _address("gotoblas_pthread", numpy), _address(
            "scipy_openblas_get_num_threads64_", numpy
        )
    except (AttributeError, OSError):
        return 0, 0


def _leave_core(core: int) -> None:
    """Move this thread off `core`, and leave it free to move again.

    In a virtual machine Linux may take an idle core for a busy one, and keep waking a pool thread
    on the caller's core, where the two are slower than the caller alone.
    """
    allowed = os.sched_getaffinity(0)
    with suppress(OSError):  # no other core is allowed
        os.sched_setaffinity(0, allowed - {core})
        os.sched_setaffinity(0, allowed)


class _Workspace:
    def __init__(self) -> None:
        self._memory = np.empty(at.SCRATCH_AT + at.SCRATCH_BYTES + 64, np.uint8)
        self.address = -(-self._memory.ctypes.data // 64) * 64


class _OwnWorkspace(_Workspace, threading.local):
    pass


_own_workspace = _OwnWorkspace()


class Native:
    """The exports of `_native`, loaded from their object code. Calls release the GIL."""

    def __init__(self, code: bytes) -> None:
        names = [SYMBOL_PREFIX + x for x in ("run", "wake", "serve", "run_blocks", "run_chunks")]
        run, wake, serve, run_blocks, run_chunks = _llvm.load_object(code, names)
        self.addresses = {at.WAKE: wake, at.RUN_BLOCKS: run_blocks, at.RUN_CHUNKS: run_chunks}
        self.run = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 6)(run)  # ctypes converts those fastest
        self.wake, self.serve = map(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3), (wake, serve))


class Pool:
    def __init__(self, native: Native) -> None:
        self.native = native
        state = self._state = np.zeros(at.STATE + at.SLOT * (_MAX_THREADS + 1), np.int64)
        self._address = state.ctypes.data
        state[at.ACQUIRE] = _address("PyThread_acquire_lock_timed")
        state[at.RELEASE] = _address("PyThread_release_lock")
        state[at.SLEEP_LOCK] = _held_lock()
        state[at.BLAS_RUN], state[at.BLAS_COUNT] = _blas_functions()
        state[list(native.addresses)] = list(native.addresses.values())
        state[at.NDARRAY] = id(np.ndarray)
        if hasattr(os, "sched_setaffinity"):
            state[at.WHICH_CORE] = _address("sched_getcpu", ctypes.CDLL(None))
        self._slots = state[at.STATE :].reshape(-1, at.SLOT)
        self._slots[:, at.SLOT_STATE] = self._address
        self._workspaces: dict[int, _Workspace] = {}  # by slot
        self._threads: dict[int, object] = {}  # the slots that have a thread

    def run(
        self,
        table: Table,
        arrays: tuple[Array, ...],
        threads: int,
        commit: Callable[[], object] | None = None,
    ) -> bool:
        """Run `table` on up to `threads` threads. If it returns False, no result is valid.

        Otherwise it has called `commit`, which must be a C function.
        """
        helpers = min(threads - 1, _MAX_THREADS) if table.shared and threads > 1 else 0
        for slot in range(1, helpers + 1) if helpers else ():
            if slot not in self._threads:
                self._spawn(slot)
        addresses = table.address, id(arrays), _own_workspace.address, self._address
        try:
            with own.lock:
                if commit is None:
                    return not self.native.run(*addresses, helpers)
                # `any` and `map` make both calls from C, so Ctrl-C cannot come between them.
                calls: tuple[Any, ...] = partial(self.native.run, *addresses, helpers), commit
                return not any(map(operator.call, calls))
        except SystemError:  # a loop set an exception, as SciPy's do under its own `errstate`
            return False

    def _spawn(self, slot: int) -> None:
        self._slots[slot, at.WORKSPACE] = self._workspaces.setdefault(slot, _Workspace()).address
        claim = object()  # several callers may be here at once
        is_ours = not self._state[at.STOPPED] and self._threads.setdefault(slot, claim) is claim
        if is_ours and not spawn(partial(self._serve, slot), "pool"):
            del self._threads[slot]  # the caller then does all the work

    def _serve(self, slot: int) -> None:
        try:
            self._share_stages(slot)
        finally:
            del self._threads[slot]
        _memory.release()  # large work has stopped, and no scheduler may be running to notice

    def _share_stages(self, slot: int) -> None:
        self._slots[slot, at.WAKE_LOCK] = self._slots[slot, at.WAKE_LOCK] or _held_lock()
        while self.native.serve(self._address, slot):
            _leave_core(int(self._state[at.CALLER_CORE]))

    def stop(self) -> None:
        """End the pool's threads, for good."""
        self._state[at.STOPPED] = 1
        self.native.wake(self._address, _MAX_THREADS)
        deadline = time.monotonic() + 1  # Ctrl-C may have left a slot claimed, with no thread
        while self._threads and time.monotonic() < deadline:
            time.sleep(1e-4)
