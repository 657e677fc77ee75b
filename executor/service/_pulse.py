"""Beats that need no GIL, on a connection of their own. Importing this loads LLVM.

Some calls, such as a user's op or `det` of a matrix with a NaN, keep the GIL while they run, which
stops the server's loop. Without these beats, every client would then take the worker for frozen.
"""

import ctypes
import select
import socket
import struct
from contextlib import suppress
from functools import partial

import trio

from ..cpu._unsafe._llvm import compile_function
from ._channel import PULSE

# Until the socket, which never blocks, is readable: write the beat, and wait.
_SOURCE = """
declare i64 @write(i32, ptr, i64)
declare i32 @poll(ptr, i64, i32)
define void @main(i32 %descriptor, ptr %watched, ptr %beat, i32 %length, i32 %milliseconds) {
entry:
  %size = zext i32 %length to i64
  br label %again
again:
  call i64 @write(i32 %descriptor, ptr %beat, i64 %size)
  %ready = call i32 @poll(ptr %watched, i64 1, i32 %milliseconds)
  %is_readable = icmp sgt i32 %ready, 0
  br i1 %is_readable, label %done, label %again
done:
  ret void
}
"""
_INT, _BYTES = ctypes.c_int, ctypes.c_char_p
_beat_until_readable = ctypes.CFUNCTYPE(None, _INT, _BYTES, _BYTES, _INT, _INT)(
    compile_function(_SOURCE)
)


async def beat(connection: trio.socket.SocketType, seconds: float, ended: trio.Event) -> None:
    """Until `ended` is set or the peer closes. The socket must stay open until this returns."""
    descriptor = connection.fileno()
    pollfd = ctypes.create_string_buffer(struct.pack("ihh", descriptor, select.POLLIN, 0))
    milliseconds = int(min(seconds, 3600) * 1000)

    async def stop_the_thread() -> None:
        try:
            await ended.wait()
        finally:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop_the_thread)
        run = partial(_beat_until_readable, descriptor, pollfd, PULSE, len(PULSE), milliseconds)
        await trio.to_thread.run_sync(run, limiter=trio.CapacityLimiter(1))
        nursery.cancel_scope.cancel()
