"""A worker behind sockets. One trio run moves all bytes, and threads do what takes long."""

import logging
import math
import os
import secrets
import signal
import socket
import ssl
import stat
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import attrs
import msgspec
import trio

from .. import cpu
from . import _messages as m
from ._addresses import Address
from ._channel import BrokenError, Channel, ProtocolError, first_cause
from ._tokens import matches
from ._worker import Session, Worker

T = TypeVar("T")

logger = logging.getLogger("eagerly.service")

_MAX_HELLO = 4096
_MIN_BEAT_SECONDS = 0.02
_GOODBYE_SECONDS = 1.0
_RELEASE_SECONDS = 5.0
_IDLE_SECONDS = 1.0  # while draining, a client that asks nothing for this long has finished


class _Version(msgspec.Struct):
    """The part of a hello that is the same in every version."""

    version: int


_decode_version = msgspec.msgpack.Decoder(_Version).decode
_decode_hello = msgspec.msgpack.Decoder(m.Hello).decode
_decode_request = msgspec.msgpack.Decoder(m.AnyRequest).decode


class _DeniedError(ProtocolError):
    pass


class Server:
    def __init__(self, worker: Worker, token: str, tls: ssl.SSLContext | None) -> None:
        self._worker, self._limits, self._token, self._tls = worker, worker.limits, token, tls
        self._greetings: dict[trio.CancelScope, None] = {}  # under way, oldest first
        self._conversations: dict[int, _Conversation] = {}
        self._pulse = None
        if os.name == "posix":
            from . import _pulse

            self._pulse = _pulse.beat

    async def run(self, address: Address, on_ready: Callable[[str], object]) -> None:
        """Serve until SIGTERM or SIGINT, and then drain. A second signal ends the draining."""
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with _listening(address) as (listeners, bound), trio.open_nursery() as nursery:
                await nursery.start(trio.serve_listeners, self.serve_stream, listeners)
                nursery.start_soon(self._release_when_idle)
                logger.info("listening on %s", bound)
                on_ready(str(bound))
                await anext(signals)
                nursery.start_soon(self._drain, nursery.cancel_scope)
                await anext(signals)
                nursery.cancel_scope.cancel()
        logger.info("stopped")

    async def _release_when_idle(self) -> None:
        """Give the engine's pooled buffers back to the system."""
        while True:
            before = self._worker.counts["requests"]
            await trio.sleep(_RELEASE_SECONDS)
            if self._worker.counts["requests"] == before:
                cpu.release_memory()

    async def _drain(self, everything: trio.CancelScope) -> None:
        logger.info("draining %d clients", len(self._conversations))
        self._worker.draining, start = True, trio.current_time()
        with trio.move_on_after(self._limits.drain_seconds):
            while self._conversations:
                for each in self._conversations.values():
                    if trio.current_time() - max(each.idle_since, start) > _IDLE_SECONDS:
                        each.scope.cancel()
                await trio.sleep(0.05)
        everything.cancel()

    async def serve_stream(self, stream: trio.SocketStream) -> None:
        """One connection, from its first byte to its last. Nothing that it does reaches another."""
        channel = Channel(
            stream
            if self._tls is None
            else trio.SSLStream(stream, self._tls, server_side=True, https_compatible=True)
        )
        who, goodbye = "a connection", m.Goodbye("it is shutting down")
        session = None
        try:
            with suppress(OSError):
                peer = stream.socket.getpeername()
                who += f" from {Address(*peer[:2])}" if isinstance(peer, tuple) else ""
            hello = await self._greet(channel)
            if hello is None:
                goodbye = m.Goodbye("the report is complete")
                return
            beat_seconds = max(hello.beat_seconds, _MIN_BEAT_SECONDS)
            if hello.pulse_for is not None:
                await self._give_pulse(stream, hello.pulse_for, beat_seconds)
                return
            session = self._worker.open(hello.name)
            logger.info("%s is client %d, %r", who, session.number, hello.name)
            who, conversation = f"client {session.number}", _Conversation(channel, session)
            key = secrets.randbits(63)  # so that no other client can claim its pulse
            self._conversations[key] = conversation
            try:
                welcome = m.Welcome(self._limits, key if self._pulse else None)
                await conversation.run(welcome, beat_seconds)
            finally:
                self._conversations.pop(key).ended.set()
        except Exception as group:
            cause = first_cause(group)
            goodbye = m.Goodbye(str(cause), isinstance(cause, _DeniedError))
            if isinstance(cause, ProtocolError):
                self._worker.count("refusals")
                logger.warning("%s was refused: %r", who, str(cause))
            elif isinstance(cause, BrokenError):
                logger.info("%s has gone: %r", who, str(cause))
            else:
                logger.exception("%s met a fault of the worker", who)
        finally:
            if session is not None:
                session.close()
            with trio.move_on_after(_GOODBYE_SECONDS, shield=True), suppress(BrokenError):
                await channel.send(0, goodbye)
            await channel.close()

    async def _give_pulse(self, stream: trio.SocketStream, key: int, seconds: float) -> None:
        conversation = self._conversations.get(key)
        if self._pulse is None or conversation is None or conversation.has_pulse:
            raise ProtocolError("there is no such client that needs a pulse")
        conversation.has_pulse = True
        await self._pulse(stream.socket, seconds, conversation.ended)

    async def _greet(self, channel: Channel) -> m.Hello | None:
        """The hello of a client that may go on, or None if it has had its report."""
        with trio.move_on_after(self._limits.handshake_seconds) as scope:
            # The oldest gives way, so that connections which say nothing keep nobody out.
            if len(self._greetings) >= max(self._limits.connections, 128):
                oldest = next(iter(self._greetings))
                oldest.cancel()
                del self._greetings[oldest]
            self._greetings[scope] = None
            try:
                frame = await channel.receive(0, _MAX_HELLO)
                if (version := frame.decode(_decode_version).version) != m.VERSION:
                    raise ProtocolError(f"it speaks protocol version {m.VERSION}, not {version}")
                hello = frame.decode(_decode_hello)
                if not matches(hello.token, self._token):
                    raise _DeniedError("the token is wrong")
                if hello.wants_report:
                    await channel.send(0, self._worker.report())
                    return None
            finally:
                self._greetings.pop(scope, None)
            if hello.pulse_for is not None:
                return hello
            if self._worker.draining:
                raise ProtocolError("it is shutting down")
            if len(self._worker.sessions) >= self._limits.connections:
                raise ProtocolError(f"it has its limit of {self._limits.connections} connections")
            return hello
        raise ProtocolError(f"no hello came within {self._limits.handshake_seconds:g} seconds")


class _Conversation:
    """A client's requests. With too many unanswered, no more are read, which stalls only it."""

    def __init__(self, channel: Channel, session: Session) -> None:
        self._channel, self._session = channel, session
        self._unanswered, self._answered_at = 0, trio.current_time()
        self._threads = trio.CapacityLimiter(math.inf)  # the limit on requests bounds them
        self.scope, self.ended, self.has_pulse = trio.CancelScope(), trio.Event(), False

    @property
    def idle_since(self) -> float:
        return math.inf if self._unanswered else self._answered_at

    async def run(self, welcome: m.Welcome, beat_seconds: float) -> None:
        channel, limits = self._channel, welcome.limits
        room = trio.Semaphore(limits.requests)
        with self.scope:
            await channel.send(0, welcome)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(channel.watch, limits.keep_alive_seconds)
                nursery.start_soon(channel.beat, beat_seconds)
                while True:
                    frame = await channel.receive(limits.message_bytes)
                    await room.acquire()
                    self._unanswered += 1
                    request = frame.decode(_decode_request)
                    if frame.nbytes and not isinstance(request, m.Put):
                        raise ProtocolError("only Put has a payload")
                    answer = None
                    if frame.nbytes:
                        answer = await _clearing_frames(self._put(request, frame.nbytes))
                    nursery.start_soon(self._answer, frame.number, request, answer, room)

    async def _put(self, request: m.AnyRequest, nbytes: int) -> m.Answer:
        """The payload is charged to the client before any of it is read."""
        room = self._session.admit(request, nbytes)
        if isinstance(room, m.Failed):
            await self._channel.skip(nbytes)
            return room, None
        payload = await self._channel.payload(nbytes)
        del room
        return self._session.handle(request, payload)

    async def _handle(self, request: m.AnyRequest) -> m.Answer:
        if (answer := self._session.handle_nowait(request)) is not None:
            return answer
        return await trio.to_thread.run_sync(
            self._session.handle, request, abandon_on_cancel=True, limiter=self._threads
        )

    async def _answer(
        self, number: int, request: m.AnyRequest, answer: m.Answer | None, room: trio.Semaphore
    ) -> None:
        await _clearing_frames(self._channel.send(number, *(answer or await self._handle(request))))
        self._unanswered, self._answered_at = self._unanswered - 1, trio.current_time()
        room.release()


async def _clearing_frames(work: Awaitable[T]) -> T:
    """trio keeps exceptions in cycles, where their frames' arrays would wait for the collector."""
    try:
        return await work
    except (trio.Cancelled, BrokenError) as error:
        link: BaseException | None = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__cause__ or link.__context__
        error.__traceback__ = error.__context__ = None
        raise


@asynccontextmanager
async def _listening(address: Address) -> AsyncIterator[tuple[list[trio.SocketListener], Address]]:
    if not address.path:
        with address.binding():
            listeners = await trio.open_tcp_listeners(address.port, host=address.target)
        yield listeners, attrs.evolve(address, port=listeners[0].socket.getsockname()[1])
        return
    with trio.socket.socket(socket.AF_UNIX) as listener:
        with address.binding():
            _remove_if_stale(address.path)
            await listener.bind(address.path)
        try:
            os.chmod(address.path, 0o600)  # before anyone can connect
            listener.listen(socket.SOMAXCONN)
            yield [trio.SocketListener(listener)], address
        finally:
            with suppress(FileNotFoundError):
                os.unlink(address.path)


def _remove_if_stale(path: str) -> None:
    """A killed worker leaves its socket's file behind."""
    if os.path.exists(path) and stat.S_ISSOCK(os.lstat(path).st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)
