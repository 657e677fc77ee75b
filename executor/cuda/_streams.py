"""Streams, and the buffers that pass between them. Any thread runs this.

CuPy's pool gives freed memory only to the stream that it was allocated on, behind that stream's
own work. So a stream that reads another's memory holds on to it until it has done so.
"""

import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import cupy

from .._device import serving
from .._spec import Array, Spec
from . import _driver

T = TypeVar("T")

_MAX_HOLDS = 256  # for each stream; beyond it, a runner waits for the GPU to catch up
_POLL_SECONDS = 0.001  # a thread that sleeps on an event is slow to wake


@attrs.define(eq=False)
class Block:
    """An allocation."""

    memory: Any  # CuPy's pointer, which frees it
    lane: "Lane | None"  # None if it is another library's
    written: Any  # an event; None once it is known to have passed


@attrs.define(eq=False)
class Buffer:
    """A value laid out as `spec` says. A scalar from the host has no block, and goes by value."""

    spec: Spec
    block: Block | None = None
    address: int = 0
    scalar: Array | None = None
    words: tuple[int, ...] = (0, 0)  # the scalar's bytes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape


def new_event() -> Any:
    return cupy.cuda.Event(block=True, disable_timing=True)


def passes_soon(event: Any) -> bool:
    deadline = time.perf_counter() + _POLL_SECONDS
    while not event.done:
        if time.perf_counter() > deadline:
            return False
    return True


def wait(event: Any) -> None:
    if not passes_soon(event):
        event.synchronize()


class Lane:
    """A stream. Its other methods are for the function that `run` calls."""

    def __init__(self, lanes: "Lanes") -> None:
        self.lanes = lanes
        with cupy.cuda.Device(lanes.index):
            self.stream = cupy.cuda.Stream(non_blocking=True)
        self.last: Any = None  # the event behind all that has been run
        self.graphs: OrderedDict[object, Any] = OrderedDict()
        self._lock = threading.Lock()  # guards the stream, the graphs and the two below
        self._ending: Any = None
        self._held: list[object] = []

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function(lane, *arguments)` with this as CuPy's current stream."""
        with self._lock, cupy.cuda.Device(self.lanes.index):
            cupy.cuda.runtime.setDevice(self.lanes.index)  # a new thread has no context yet
            with self.stream:
                self.lanes.release()
                self._ending, self._held = new_event(), []
                try:
                    return function(self, *arguments)
                finally:
                    self._ending.record(self.stream)
                    self.last = self._ending
                    if self._held:
                        self.lanes.hold(self, self._ending, self._held)
                    self._held = []

    def hold(self, thing: object) -> None:
        """Keep `thing` alive until the GPU has done the present call's work."""
        self._held.append(thing)

    def borrow(self, buffer: Buffer) -> None:
        """Make it safe for this stream to read `buffer`. The host does not wait."""
        block = buffer.block
        if block is not None and block.lane is not self:
            self._held.append(block)
            if (written := block.written) is not None:
                if written.done:
                    block.written = None
                else:
                    self.stream.wait_event(written)

    def allocate(self, spec: Spec) -> Buffer:
        return self.adopt(self.lanes.with_memory(cupy.cuda.alloc, spec.nbytes), spec)

    def adopt(self, memory: Any, spec: Spec, foreign: bool = False) -> Buffer:
        """A buffer of memory that the present call's work makes ready."""
        return Buffer(spec, Block(memory, None if foreign else self, self._ending), memory.ptr)


class Lanes:
    """The streams of one GPU: for each executor, one that computes and one that copies."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._pairs = weakref.WeakKeyDictionary[object, tuple[Lane, Lane]]()
        # Streams outlive their executors, since the pool keeps memory for each stream that it saw.
        self._spare: list[tuple[Lane, Lane]] = []
        self._holds: dict[Lane | None, deque[tuple[Any, object]]] = {}
        self._lock = threading.RLock()  # guards those three
        self.returned: deque[object] = deque()  # blocks that other libraries may still be reading

    def pair(self) -> tuple[Lane, Lane]:
        """Those of the executor that is being served, or else of this thread."""
        owner = serving.get() or threading.current_thread()
        if (pair := self._pairs.get(owner)) is None:
            with self._lock:
                pair = self._spare.pop() if self._spare else (Lane(self), Lane(self))
                pair = self._pairs.setdefault(owner, pair)
            weakref.finalize(owner, self._spare.append, pair).atexit = False
        return pair

    def hold(self, lane: Lane | None, until: Any, things: object) -> None:
        with self._lock:
            holds = self._holds.setdefault(lane, deque())
            holds.append((until, things))
            oldest = holds[0][0] if len(holds) > _MAX_HOLDS else None
        if oldest is not None:
            wait(oldest)

    def release(self) -> None:
        """Let go of what no stream reads any more."""
        if not (self._holds or self.returned):
            return
        with self._lock:
            if count := len(self.returned):
                with cupy.cuda.Device(self.index):
                    cupy.cuda.runtime.setDevice(self.index)
                    _driver.record_behind_every_stream(event := new_event())
                blocks = [self.returned.popleft() for _ in range(count)]
                self._holds.setdefault(None, deque()).append((event, blocks))
            for lane, holds in tuple(self._holds.items()):
                while holds and holds[0][0].done:
                    holds.popleft()
                if not holds:
                    del self._holds[lane]

    def with_memory(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`; and if memory runs out, once more when no stream holds any."""
        try:
            return function(*arguments)
        except cupy.cuda.memory.OutOfMemoryError:
            self.release()
            with self._lock:
                events = [holds[-1][0] for holds in self._holds.values() if holds]
        for event in events:
            wait(event)
        self.release()
        try:
            return function(*arguments)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise MemoryError(f"cuda:{self.index}: {error}") from None
