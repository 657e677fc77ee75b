"""The device that stands for a worker. It knows no transport. Runners call it, several at once."""

import abc
import itertools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeAlias

from .._api import sync
from .._base import strict_errstate
from .._devices import Resident
from .._ir import Array, Device, DType, Program, Shape, enlist
from .._queues import release_dropped
from . import _messages as m
from ._errors import rebuild
from ._limits import MAX_HEADER, MAX_IDS, MAX_INLINE, MAX_PROGRAMS
from ._messages import Answer
from ._scripts import script_of

_FREE_AFTER_SECONDS, _IDLE_SECONDS = 0.02, 10.0
_INLINE_BUDGET = MAX_HEADER // 2  # the rest is for the script and for ids
_MAX_OPERAND_BYTES = 2 * MAX_INLINE
_numbers = itertools.count()


class Link(abc.ABC):
    """A transport's end of one session on a worker."""

    label: str  # names the worker in errors
    failure: str | None = None  # why it can carry no more, if so

    @abc.abstractmethod
    def send(self, request: m.AnyRequest, payload: Any = None) -> Future[Answer]:
        """Start a request. If the worker is lost, the future has a `ConnectionError`.

        By the time that it is done, the link must not hold on to `payload`.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """End the session, and set `failure`."""

    def export(self, request: m.Get, target: "Link") -> Any:
        """A reference to the payload of the reply, which `target.send` takes as a payload.

        None if values can only get there by way of this process.
        """
        return None


class _Session:
    """Sends requests, each with the ids of dropped values. It does not keep its device alive."""

    def __init__(self, link: Link) -> None:
        self.link, self._pid, self._abandoned = link, os.getpid(), False
        # Ids stay here until the worker has answered, so that no request can overtake a free.
        self._dropped: set[int] = set()
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # safe to use from `__del__`
        threading.Thread(target=self._free_when_idle, name="eagerly frees", daemon=True).start()

    def exchange(self, request: m.AnyRequest, payload: Any = None) -> tuple[Any, m.Payload]:
        self.check_usable()
        request.free = free = list(itertools.islice(self._dropped.copy(), MAX_IDS))
        future = self.link.send(request, payload)
        del payload
        try:
            reply, data = future.result()
        except BaseException:  # as on Ctrl-C: free the values that the request still makes
            future.add_done_callback(self._discard)
            del future  # its exception would hold this frame, and so itself
            raise
        self._dropped.difference_update(free)
        if isinstance(reply, m.Failed):
            raise rebuild(reply, f"the worker at {self.link.label}")
        return reply, data

    def _discard(self, future: Future[Answer]) -> None:
        if future.exception() is None and isinstance(reply := future.result()[0], m.Done):
            for key in reply.values:
                self.drop(key)

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise ConnectionError(
                f"the connection to the worker at {self.link.label} belongs to the parent process; "
                "connect again after fork"
            )
        if self.link.failure is not None:
            raise unavailable(self.link)

    def drop(self, key: int) -> None:
        if self.link.failure is None:
            self._dropped.add(key)
            if self._wakeups.empty():
                self._wakeups.put(None)

    def _free_when_idle(self) -> None:
        while self.link.failure is None:
            try:
                self._wakeups.get(timeout=_IDLE_SECONDS)  # so the thread notices a lost link
            except Empty:
                release_dropped()
                continue
            if self._abandoned:
                self.close()
            before = self._dropped.copy()
            time.sleep(_FREE_AFTER_SECONDS)
            with suppress(ConnectionError):
                while not before.isdisjoint(self._dropped.copy()):  # no request took them along
                    self.exchange(m.Free())
            if self._dropped and self._wakeups.empty():
                self._wakeups.put(None)
        self._dropped.clear()

    def abandon(self) -> None:
        """Close soon. A finalizer calls this, on a thread that may hold any lock."""
        self._abandoned = True
        self._wakeups.put(None)

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.link.close()
            self._wakeups.put(None)


class Remote:
    """A buffer: the id of a value on the worker. Dropping it frees the value."""

    __slots__ = ("_session", "data", "dtype", "key", "shape")

    def __init__(self, session: _Session, key: int, shape: Shape, dtype: DType) -> None:
        self._session, self.key, self.shape, self.dtype = session, key, shape, dtype
        self.data: bytes | None = None  # if the worker sent it unasked

    def __del__(self) -> None:
        self._session.drop(self.key)


Buffer: TypeAlias = Remote | m.Inline
"""A small array from the host stays here, and is sent inside each request that needs it."""


def operand_of(buffer: Buffer) -> m.Operand:
    return buffer.key if isinstance(buffer, Remote) else buffer


def _size_in_message(inline: m.Inline) -> int:
    return len(inline.data) + len(inline.shape) + 20  # the dtype's name, and MessagePack's marks


@lru_cache(maxsize=32)
def _name_of(dtype: DType) -> str:
    return dtype.name  # which takes microseconds


class RemoteDevice(Device):
    """One session on a worker. Once that is lost, so is the device: connect again for a new one."""

    min_kept_bytes = MAX_INLINE + 1

    def __init__(self, link: Link) -> None:
        self.link, self.name = link, f"worker:{next(_numbers)}@{link.label}"
        self._session = _Session(link)
        self._sent: set[int] = set()  # the programs that the worker probably remembers
        weakref.finalize(self, self._session.abandon).atexit = False
        release_dropped()
        enlist(self)

    def copy_in(self, array: Array, /) -> Buffer:
        if array.nbytes <= MAX_INLINE:
            if self.link.failure is not None:
                raise unavailable(self.link)
            return m.Inline(_name_of(array.dtype), array.shape, array.tobytes())
        return self._put(array, m.payload_of(array))

    def _put(self, like: Array | Remote, payload: Any) -> Remote:
        return self.make(m.Put(_name_of(like.dtype), like.shape), [like.dtype], payload)[0]

    def copy_out(self, buffer: Buffer, /) -> Array:
        self._session.check_usable()
        if isinstance(buffer, m.Inline):
            return m.array_of(buffer.data, buffer.dtype, buffer.shape)
        payload = buffer.data or self._session.exchange(m.Get(buffer.key))[1]
        return m.array_of(b"" if payload is None else payload, _name_of(buffer.dtype), buffer.shape)

    def copy_from(self, value: Resident, /) -> Buffer:
        source, buffer = value.spec.device, value.buffer
        if isinstance(source, RemoteDevice) and isinstance(buffer, Remote):
            source._session.check_usable()
            reference = source.link.export(m.Get(buffer.key), self.link)
            if reference is not None:
                return self._put(buffer, reference)
        return self.copy_in(value.to_host(keep=False))

    def run(self, program: Program, inputs: Sequence[Any], /) -> list[Any]:
        key, script = script_of(program)
        if len(inputs) * _MAX_OPERAND_BYTES > _INLINE_BUDGET:
            inputs = self._fitted(inputs)
        operands = list(map(operand_of, inputs))
        request = m.Run(key, operands, None if key in self._sent else script, strict_errstate())  # type: ignore[arg-type]
        reply = self.ask(request)
        if isinstance(reply, m.Forgotten):
            request.script = script
            reply = self.ask(request)
        if len(self._sent) >= 4 * MAX_PROGRAMS:
            self._sent.clear()
        self._sent.add(key)
        specs = list(map(program.spec, program.outputs))
        dtypes = [part.dtype for spec in specs for part in spec.parts or (spec,)]
        made = iter(self._buffers(reply, dtypes))
        return [tuple([next(made) for _ in x.parts]) if x.parts else next(made) for x in specs]

    def _fitted(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        """Send ahead the small arrays for which one message has no room."""
        fitted, room = list(buffers), _INLINE_BUDGET
        for at, each in enumerate(buffers):
            if isinstance(each, m.Inline) and (room := room - _size_in_message(each)) < 0:
                array = m.array_of(each.data, each.dtype, each.shape)
                fitted[at] = self._put(array, m.payload_of(array))
        return fitted

    def ask(self, request: m.AnyRequest) -> Any:
        """Wait for the reply to a request, and raise what the worker raised."""
        return self._session.exchange(request)[0]

    def make(
        self, request: m.AnyRequest, dtypes: Sequence[DType], payload: Any = None
    ) -> list[Remote]:
        """`ask`, for a request that makes values of these dtypes."""
        return self._buffers(self._session.exchange(request, payload)[0], dtypes)

    def _buffers(self, reply: m.Done, dtypes: Sequence[DType]) -> list[Remote]:
        made = zip(reply.values, reply.shapes, dtypes, strict=True)
        buffers = [Remote(self._session, *each) for each in made]
        if buffers:
            buffers[-1].data = reply.last
        return buffers

    def close(self) -> None:
        """Free all that this client has on the worker. Ops that are still pending there fail."""
        self._session.close()
        self._usage.copies.clear()
        self._usage.is_cached = False  # what is left of it is not worth emptying the caches for

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Unless an exception is leaving, first `sync` the current executor."""
        try:
            if kind is None:
                sync()
        finally:
            self.close()


def unavailable(link: Link) -> ConnectionError:
    return ConnectionError(
        f"the worker at {link.label} is unavailable: {link.failure}. "
        "Its tensors are lost; connect again for a new device"
    )
