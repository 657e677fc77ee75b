"""A `Link` over a socket. Each has a thread with a trio run, which alone touches the socket."""

import itertools
import os
import socket
import ssl
import sys
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import msgspec
import trio

from .._base import RLock
from . import _messages as m
from . import _tokens
from ._addresses import Address, Trust, client_tls
from ._channel import BEATS, PULSE, BrokenError, Channel, ProtocolError, encode, first_cause
from ._limits import MAX_HEADER
from ._messages import Answer
from ._remote import Link, unavailable

_decode_greeting = msgspec.msgpack.Decoder(m.Welcome | m.Report | m.Goodbye).decode
_decode_reply = msgspec.msgpack.Decoder(m.Reply | m.Goodbye).decode
_MAX_REPORT = 1 << 26

_links: "weakref.WeakSet[SocketLink]" = weakref.WeakSet()


class SocketLink(Link):
    """Making one connects. With `wants_report`, the worker gives its `greeting` and no session."""

    def __init__(
        self, address: str, token: str | None, tls: Trust, timeout: float, wants_report: bool
    ) -> None:
        if not 0.1 <= timeout <= 1e6:
            raise ValueError(f"the timeout must be 0.1 to 1,000,000 seconds, not {timeout}")
        self._address, self._timeout = Address.parse(address), timeout
        self._tls, self.label = client_tls(self._address, tls), str(self._address)
        self._lock = RLock()  # guards `failure` against `_futures`
        self._futures: set[Future[Answer]] = set()
        self._waiters: dict[int, tuple[trio.Event, list[Answer]]] = {}
        self._numbers = (number % (1 << 32) for number in itertools.count(1))
        self._sockets: list[trio.socket.SocketType] = []
        self._trio: trio.lowlevel.TrioToken | None = None
        name = f"{os.path.basename(sys.argv[0])!s:.64} (pid {os.getpid()})"
        hello = m.Hello(
            m.VERSION,
            _tokens.for_client(token, self._address),
            name.encode(errors="replace").decode(),
            timeout / BEATS,
            wants_report,
        )
        greeted: Future[m.Welcome | m.Report] = Future()
        _links.add(self)
        self._thread = threading.Thread(
            None, trio.run, "eagerly link", (self._main, hello, greeted), daemon=True
        )
        self._thread.start()
        try:
            self.greeting = greeted.result()
        except BaseException:
            self._stop("connecting was given up")
            raise

    def send(self, request: m.AnyRequest, payload: Any = None) -> Future[Answer]:
        header, future = encode(request), Future[Answer]()
        nbytes = 0 if payload is None else len(payload)
        for size, limit in (len(header), MAX_HEADER), (nbytes, self.greeting.limits.message_bytes):
            if size > limit:
                raise MemoryError(
                    f"a message of {size:,} bytes is past the limit of {limit:,} "
                    f"of the worker at {self.label}"
                )
        with self._lock:
            if self.failure is not None or self._trio is None:
                raise unavailable(self)
            self._futures.add(future)
            self._trio.run_sync_soon(self._start, header, [payload], future)
        return future

    def close(self) -> None:
        self._stop("this client closed the connection")
        self._thread.join()

    def _stop(self, reason: str) -> None:
        with self._lock:
            if self.failure is None:
                self.failure = reason
                if self._trio is not None:
                    self._trio.run_sync_soon(self._scope.cancel)

    async def _main(self, hello: m.Hello, greeted: "Future[m.Welcome | m.Report]") -> None:
        kind: type[OSError] = ConnectionError
        try:
            with trio.CancelScope() as self._scope:
                with self._lock:
                    self._trio = trio.lowlevel.current_trio_token()
                if self.failure is None:
                    await self._connect(hello, greeted)
        except Exception as group:
            cause = first_cause(group)
            kind = PermissionError if isinstance(cause, _DeniedError) else kind
            self._stop(str(cause.__cause__ or cause) or repr(cause))
        self._stop("the connection was closed")
        if not greeted.done():
            greeted.set_exception(kind(f"cannot use the worker at {self.label}: {self.failure}"))
        while self._futures:
            self._futures.pop().set_exception(unavailable(self))

    async def _connect(self, hello: m.Hello, greeted: "Future[m.Welcome | m.Report]") -> None:
        channel = None
        try:
            with trio.move_on_after(self._timeout) as deadline:
                _, channel = await self._dial()
                try:
                    await channel.send(0, hello)
                    greeting = (await channel.receive(0, _MAX_REPORT)).decode(_decode_greeting)
                except BrokenError as error:
                    hint = "; if it uses TLS, pass `tls`" * (self._tls is None)
                    raise BrokenError(f"{error}{hint}") from None
            if deadline.cancelled_caught or channel is None:
                raise BrokenError(f"it did not answer in {self._timeout:g} seconds")
            if isinstance(greeting, m.Goodbye):
                raise (_DeniedError if greeting.denied else BrokenError)(greeting.reason)
            limits = greeting.limits
            self._channel, self._room = channel, trio.Semaphore(limits.requests)
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(channel.watch, self._timeout)
                self._nursery.start_soon(channel.beat, limits.keep_alive_seconds / BEATS)
                if isinstance(greeting, m.Welcome) and greeting.pulse_for is not None:
                    hello = msgspec.structs.replace(hello, pulse_for=greeting.pulse_for)
                    with trio.move_on_after(self._timeout):
                        await self._nursery.start(self._receive_pulse, hello)
                greeted.set_result(greeting)
                while True:
                    await self._receive(limits.client_bytes)
        finally:
            while self._sockets:
                self._sockets.pop().close()

    async def _receive_pulse(self, hello: m.Hello, task_status: trio.TaskStatus[None]) -> None:
        """Receive, on a second connection, beats that need no GIL. The session works without."""
        started = False
        with suppress(OSError, BrokenError):
            connection, channel = await self._dial()
            await channel.send(0, hello)
            while data := await connection.recv(4096):
                self._channel.hear_pulse()
                if not started and PULSE in data:
                    started = True
                    task_status.started()
        if not started:
            task_status.started()

    async def _dial(self) -> tuple[trio.socket.SocketType, Channel]:
        address = self._address
        if address.path:
            stream = await trio.open_unix_socket(address.path)
        else:
            stream = await trio.open_tcp_stream(address.target, address.port)
        self._sockets.append(stream.socket)
        if self._tls is None:
            return stream.socket, Channel(stream)
        return stream.socket, Channel(_secured(stream, self._tls, address.host or "localhost"))

    async def _receive(self, max_payload: int) -> None:
        frame = await self._channel.receive(max_payload)
        reply = frame.decode(_decode_reply)
        if isinstance(reply, m.Goodbye):
            raise BrokenError(reply.reason)
        if frame.number not in self._waiters:
            raise ProtocolError(f"it answered request {frame.number}, which was not made")
        answered, box = self._waiters.pop(frame.number)
        box.append((reply, await self._channel.payload(frame.nbytes) if frame.nbytes else None))
        answered.set()

    def _start(self, header: bytes, payloads: list[m.Payload], future: Future[Answer]) -> None:
        with suppress(RuntimeError):  # the nursery has closed, and `_main` fails the future
            self._nursery.start_soon(self._exchange, header, payloads, future)

    async def _exchange(
        self, header: bytes, payloads: list[m.Payload], future: Future[Answer]
    ) -> None:
        try:
            self._room.acquire_nowait()  # unlike `acquire`, it does not yield to trio
        except trio.WouldBlock:
            await self._room.acquire()
        number = next(each for each in self._numbers if each not in self._waiters)
        answered, box = self._waiters[number] = trio.Event(), list[Answer]()
        await self._channel.send(number, header, payloads.pop())
        await answered.wait()
        self._room.release()
        self._futures.discard(future)
        future.set_result(box.pop())


class _DeniedError(BrokenError):
    pass


def _secured(stream: trio.SocketStream, tls: ssl.SSLContext, host: str) -> trio.SSLStream[Any]:
    # Frames have lengths, so a cut needs no help from TLS to be noticed.
    return trio.SSLStream(stream, tls, server_hostname=host, https_compatible=True)


def _after_fork() -> None:
    """Let go of the parent's sockets, or its sessions would last as long as the child does."""
    for link in list(_links):
        link.failure = link.failure or "the connection belongs to the parent process"
        while link._sockets:
            socket.close(link._sockets.pop().detach())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
