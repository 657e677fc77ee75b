"""Running a table, with threads that share its large stages.

Members sleep and wake inside compiled code, so a busy Python thread cannot hold them up. There is
one crew: a runner that finds it taken works alone.
"""

import ctypes
import threading
from typing import Any

import numpy as np

from .._spec import Array
from . import _layout as at
from . import _native
from ._table import Table

_MAX_MEMBERS = 255


def _address(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def _held_lock() -> int:
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_address("PyThread_allocate_lock"))()
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(_address("PyThread_acquire_lock"))(lock, 0)
    return lock


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.memory = np.empty(at.SCRATCH_AT + at.SCRATCH_BYTES + 64, np.uint8)
        self.address = -(-self.memory.ctypes.data // 64) * 64


_workspace = _Workspace()


class Crew:
    def __init__(self) -> None:
        self._board = np.zeros(at.BOARD + at.SEAT * _MAX_MEMBERS, np.int64)
        self._board[at.ACQUIRE] = _address("PyThread_acquire_lock_timed")
        self._board[at.RELEASE] = _address("PyThread_release_lock")
        self._board[at.NAP] = _held_lock()
        self._address = self._board.ctypes.data
        self._members: dict[int, threading.Thread] = {}  # by seat

    def run(self, table: Table, arrays: tuple[Array, ...], threads: int) -> bool:
        """Run `table` on up to `threads` threads. If it returns False, no result is valid."""
        members = min(threads - 1, _MAX_MEMBERS) if table.parallel and threads > 1 else 0
        for seat in range(members):
            if seat not in self._members:
                self._hire(seat)
        outcome: Any = _native.run(
            table.address, id(arrays), id(np.ndarray), _workspace.address, self._address, members
        )
        return bool(outcome == at.DONE)

    def _hire(self, seat: int) -> None:
        thread = threading.Thread(None, self._serve, "eagerly crew", (seat,), daemon=True)
        if not self._board[at.DISMISSED] and self._members.setdefault(seat, thread) is thread:
            try:
                thread.start()
            except RuntimeError:  # the leader then does all the work
                del self._members[seat]

    def _serve(self, seat: int) -> None:
        try:
            alarm = at.BOARD + at.SEAT * seat + at.ALARM
            self._board[alarm] = self._board[alarm] or _held_lock()
            _native.serve(self._address, seat, _workspace.address)
        finally:
            del self._members[seat]

    def dismiss(self) -> None:
        """End all members, for good."""
        self._board[at.DISMISSED] = 1
        _native.rouse(self._address, _MAX_MEMBERS)
        for thread in tuple(self._members.values()):
            if thread.is_alive():
                thread.join()
