"""Frames on a stream of bytes, and keep-alive. Both ends run this, under trio."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec
import numpy as np
import trio

from .._ir import Array, allocate, spec_of
from ._limits import MAX_HEADER
from ._messages import Message, Payload

T = TypeVar("T")

PREFIX = struct.Struct("<4sIIQ")  # the mark, the request's number, header and payload lengths
MARK = b"egly"
PULSE = b"beat"  # all that a pulse connection carries, with no frames and no TLS
BEATS = 5  # in the time after which silence means that the peer is gone

_BEAT = PREFIX.pack(MARK, 0, 0, 0)
_READ_BYTES = 1 << 16
_TLS_CHUNK = 1 << 18  # TLS encrypts all that it is given before it sends any

encode = msgspec.msgpack.Encoder().encode


class BrokenError(Exception):
    """The connection can carry no more."""


class ProtocolError(BrokenError):
    """The peer sent what the protocol does not allow."""


class Frame(NamedTuple):
    number: int
    header: bytes
    nbytes: int  # of the payload, which is next on the stream

    def decode(self, decode: Callable[[bytes], T]) -> T:
        try:
            return decode(self.header)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise ProtocolError(f"a message is malformed: {error!s:.200}") from None


class Channel:
    def __init__(self, stream: trio.SocketStream | trio.SSLStream[Any]) -> None:
        self._stream, self._buffer = stream, bytearray()
        self._sending = trio.StrictFIFOLock()  # guards the stream's sending side, and `_torn`
        self._silent_beats, self._torn = 0, False

    async def send(self, number: int, message: Message | bytes, payload: Payload = None) -> None:
        header = message if isinstance(message, bytes) else encode(message)
        data = memoryview(b"") if payload is None else payload.data
        start = PREFIX.pack(MARK, number, len(header), len(data)) + header
        await (self._write(start + data) if len(data) < _READ_BYTES else self._write(start, data))

    async def _write(self, *pieces: bytes | memoryview) -> None:
        try:
            self._sending.acquire_nowait()  # unlike `acquire`, it does not yield to trio
        except trio.WouldBlock:
            await self._sending.acquire()
        try:
            if self._torn:
                raise BrokenError("a message was cut short")
            self._torn = True
            for piece in pieces:
                step = _TLS_CHUNK if isinstance(self._stream, trio.SSLStream) else len(piece)
                for at in range(0, len(piece), step):
                    await self._stream.send_all(piece[at : at + step])
            self._torn = False
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            raise _broken(error) from None
        finally:
            self._sending.release()

    async def receive(self, max_payload: int, max_header: int = MAX_HEADER) -> Frame:
        """The next frame that is no beat. Its payload has to be taken or skipped."""
        while True:
            mark, number, length, nbytes = PREFIX.unpack(await self._take(PREFIX.size))
            if mark != MARK:
                raise ProtocolError("the peer does not speak eagerly's protocol")
            for size, limit in (length, max_header), (nbytes, max_payload):
                if size > limit:
                    raise ProtocolError(f"{size:,} bytes are more than the limit of {limit:,}")
            if length or nbytes:
                return Frame(number, await self._take(length), nbytes)

    async def payload(self, nbytes: int) -> Array:
        # From the pool, since new pages cost more than the copy.
        array = allocate(spec_of((nbytes,), np.dtype(np.uint8)))
        view = array.data
        while view:
            if self._buffer or isinstance(self._stream, trio.SSLStream):
                count = len(data := await self._take_some(len(view)))
                view[:count] = data
            else:
                try:
                    count = self._heard(await self._stream.socket.recv_into(view))
                except (OSError, trio.ClosedResourceError) as error:
                    raise _broken(error) from None
            view = view[count:]
        return array

    async def skip(self, nbytes: int) -> None:
        while nbytes:
            nbytes -= len(await self._take_some(nbytes))

    async def _take_some(self, most: int) -> bytes:
        if not self._buffer:
            await self._fill()
        return await self._take(min(most, len(self._buffer)))

    async def _take(self, count: int) -> bytes:
        while len(self._buffer) < count:
            await self._fill()
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    async def _fill(self) -> None:
        try:
            data = await self._stream.receive_some(_READ_BYTES)
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            raise _broken(error) from None
        self._heard(len(data))
        self._buffer += data

    def _heard(self, count: int) -> int:
        if not count:
            raise BrokenError("the connection was closed")
        self._silent_beats = 0
        return count

    async def beat(self, seconds: float) -> NoReturn:
        """Show the peer that this end lives, however long its work takes."""
        while True:
            await trio.sleep(seconds)
            await self._write(_BEAT)

    def hear_pulse(self) -> None:
        self._silent_beats = 0

    async def watch(self, seconds: float) -> NoReturn:
        """Raise within `seconds` of the last byte from the peer.

        It counts sleeps and not the time, so that a pause of this process is not held against it.
        """
        self._silent_beats = 0
        while self._silent_beats < BEATS:
            await trio.sleep(seconds / BEATS)
            self._silent_beats += 1
        raise BrokenError(f"nothing was heard for {seconds:g} seconds")

    async def close(self) -> None:
        await trio.aclose_forcefully(self._stream)


def _broken(error: Exception) -> BrokenError:
    return BrokenError(f"the connection broke: {error.__cause__ or error}")


def first_cause(group: BaseException) -> BaseException:
    while isinstance(group, BaseExceptionGroup):
        group = group.exceptions[0]
    return group
