"""Running a table, with threads that share its large stages.

Members sleep and wake inside compiled code, so a busy Python thread cannot hold them up. There is
one crew: a runner that finds it taken works alone.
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

from .._base import own, spawn
from .._ir import Array, _memory
from . import _layout as at
from . import _llvm
from ._building import SYMBOL_PREFIX
from ._table import Table

_MAX_MEMBERS = 255


def _address(name: str, library: ctypes.CDLL = ctypes.pythonapi) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _held_lock() -> int:
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_address("PyThread_allocate_lock"))()
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(_address("PyThread_acquire_lock"))(lock, 0)
    return lock


def _blas_functions() -> tuple[int, int]:
    """How to run a function on the threads of the OpenBLAS in NumPy's wheels, and to count them.

    They spin for 100 ms after a product. The system then wakes a crew member on its leader's core,
    where it gains nothing, so between products the work goes to those threads instead.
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

    In a virtual machine Linux may take an idle core for a busy one, and keep waking a member on its
    leader's core, where the two are slower than the leader alone.
    """
    allowed = os.sched_getaffinity(0)
    with suppress(OSError):  # there is no other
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
        names = [SYMBOL_PREFIX + x for x in ("run", "rouse", "serve", "run_blocks", "visit")]
        run, rouse, serve, self.run_blocks, self.visit = _llvm.load_object(code, names)
        self.run = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 6)(run)  # which converts fastest
        self.rouse, self.serve = map(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3), (rouse, serve))


class Crew:
    def __init__(self, native: Native) -> None:
        self.native = native
        board = self._board = np.zeros(at.BOARD + at.SEAT * (_MAX_MEMBERS + 1), np.int64)
        self._address = board.ctypes.data
        board[at.ACQUIRE] = _address("PyThread_acquire_lock_timed")
        board[at.RELEASE] = _address("PyThread_release_lock")
        board[at.NAP] = _held_lock()
        board[at.BLAS_RUN], board[at.BLAS_COUNT] = _blas_functions()
        board[at.VISIT], board[at.RUN_BLOCKS] = native.visit, native.run_blocks
        board[at.NDARRAY] = id(np.ndarray)
        if hasattr(os, "sched_setaffinity"):
            board[at.WHICH_CORE] = _address("sched_getcpu", ctypes.CDLL(None))
        self._seats = board[at.BOARD :].reshape(-1, at.SEAT)
        self._seats[:, at.OWN_BOARD] = self._address
        self._workspaces: dict[int, _Workspace] = {}  # by seat
        self._members: dict[int, object] = {}  # the seats that have a thread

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
        members = min(threads - 1, _MAX_MEMBERS) if table.shared and threads > 1 else 0
        for seat in range(1, members + 1) if members else ():
            if seat not in self._members:
                self._hire(seat)
        addresses = table.address, id(arrays), _own_workspace.address, self._address
        try:
            with own.lock:
                if commit is None:
                    return not self.native.run(*addresses, members)
                # C goes from one call to the next, so Ctrl-C cannot come between them.
                calls: tuple[Any, ...] = partial(self.native.run, *addresses, members), commit
                return not any(map(operator.call, calls))
        except SystemError:  # a loop set an exception, as SciPy's do under its own `errstate`
            return False

    def _hire(self, seat: int) -> None:
        self._seats[seat, at.WORKSPACE] = self._workspaces.setdefault(seat, _Workspace()).address
        claim = object()  # several leaders may be here at once
        is_ours = not self._board[at.DISMISSED] and self._members.setdefault(seat, claim) is claim
        if is_ours and not spawn(partial(self._serve, seat), "crew"):
            del self._members[seat]  # the leader then does all the work

    def _serve(self, seat: int) -> None:
        try:
            self._seats[seat, at.ALARM] = self._seats[seat, at.ALARM] or _held_lock()
            while self.native.serve(self._address, seat):
                _leave_core(int(self._board[at.LEADER_CORE]))
        finally:
            del self._members[seat]
        _memory.release()  # large work has stopped, also where no scheduler runs to notice

    def dismiss(self) -> None:
        """End all members, for good."""
        self._board[at.DISMISSED] = 1
        self.native.rouse(self._address, _MAX_MEMBERS)
        deadline = time.monotonic() + 1  # Ctrl-C may have left a seat claimed, with no thread
        while self._members and time.monotonic() < deadline:
            time.sleep(1e-4)
