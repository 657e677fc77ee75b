"""Beats that need no GIL, on a connection of their own. Importing this loads Numba.

Some calls, such as a user's op or `det` of a matrix with a NaN, keep the GIL while they run, which
stops the server's loop. Without these beats, every client would then take the worker for frozen.
"""

import select
import socket
import struct
from contextlib import suppress
from functools import partial

import numba
import numpy as np
import trio
from numba import types

from .._spec import Array
from ..cpu._loops import compile_cached
from ._channel import PULSE

_poll = types.ExternalFunction("poll", types.intc(types.uintp, types.uintp, types.intc))
_write = types.ExternalFunction("write", types.intp(types.intc, types.uintp, types.uintp))


def _beat_until_readable(descriptor: int, watched: Array, beat: Array, milliseconds: int) -> None:
    while True:
        _write(descriptor, beat.ctypes.data, beat.size)  # the socket never blocks
        if _poll(watched.ctypes.data, 1, milliseconds) > 0:
            return


_signature = types.void(types.intc, types.uint8[::1], types.uint8[::1], types.intc)
_native = compile_cached(partial(numba.njit, _signature, nogil=True), _beat_until_readable)


async def beat(connection: trio.socket.SocketType, seconds: float, ended: trio.Event) -> None:
    """Until `ended` is set or the peer closes. The socket must stay open until this returns."""
    descriptor = connection.fileno()
    watched = struct.pack("ihh", descriptor, select.POLLIN, 0)  # a `struct pollfd`
    arrays = [np.frombuffer(bytearray(data), np.uint8) for data in (watched, PULSE)]

    async def stop_the_thread() -> None:
        try:
            await ended.wait()
        finally:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop_the_thread)
        run = partial(_native, descriptor, *arrays, int(min(seconds, 3600) * 1000))
        await trio.to_thread.run_sync(run, limiter=trio.CapacityLimiter(1))
        nursery.cancel_scope.cancel()
