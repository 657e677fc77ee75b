"""Streams, and the buffers that pass between them. Any thread runs this.

CuPy's pool gives freed memory only to the stream that it was allocated on, behind that stream's
own work. So a stream that reads another's memory holds on to it until it has done so.
"""

import math
import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import attrs
import cupy

from .._base import RLock
from .._ir import Array, Spec, serving
from . import _driver

T = TypeVar("T")

_MAX_HOLDS = 256  # for each stream; beyond it, a runner waits for the GPU to catch up
_POLL_SECONDS = 0.001  # a thread that sleeps on an event is slow to wake


@attrs.define(eq=False)
class Block:
    """An allocation."""

    memory: Any  # CuPy's pointer, which frees it
    stream: "Stream | None"  # None if it is another library's
    written: Any  # an event; None once it is known to have passed
    nbytes: int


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
    if passes_soon(event):
        return
    if threading.current_thread() is not threading.main_thread():
        event.synchronize()
    while not event.done:  # which Ctrl-C can end
        time.sleep(_POLL_SECONDS)


class _Hold(NamedTuple):
    """Objects that must stay alive until the GPU has passed an event."""

    until: Any  # an event
    things: object
    borrowed: int = 0  # bytes that its stream had borrowed in all, up to that event


class Stream:
    """A CUDA stream. Only a function that `run` calls may use its other methods."""

    def __init__(self, gpu: "GpuStreams") -> None:
        self.gpu = gpu
        with cupy.cuda.Device(gpu.index):
            self.raw = cupy.cuda.Stream(non_blocking=True)
        self.last: Any = None  # the event behind all that has been run
        self.graphs: OrderedDict[object, Any] = OrderedDict()
        self._lock = RLock()  # guards the stream, the graphs and the three below
        self._ending: Any = None
        self._borrowed = 0  # bytes, over all its calls
        self._held: list[object] = []

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function(stream, *arguments)` with this as CuPy's current stream."""
        with self._lock, cupy.cuda.Device(self.gpu.index):
            cupy.cuda.runtime.setDevice(self.gpu.index)  # a new thread has no context yet
            with self.raw:
                self.gpu.release()
                self._ending, self._held = new_event(), []
                try:
                    return function(self, *arguments)
                finally:
                    self._ending.record(self.raw)
                    self.last = self._ending
                    held, self._held = self._held, []
                    if held:
                        self.gpu.hold(self, _Hold(self._ending, held, self._borrowed))

    def hold(self, thing: object) -> None:
        """Keep `thing` alive until the GPU has done the present call's work."""
        self._held.append(thing)

    def borrow(self, buffer: Buffer) -> None:
        """Make it safe for this stream to read `buffer`. The host does not wait."""
        block = buffer.block
        if block is not None and block.stream is not self:
            self._held.append(block)
            self._borrowed += block.nbytes
            if (written := block.written) is not None:
                if written.done:
                    block.written = None
                else:
                    self.raw.wait_event(written)

    def allocate(self, spec: Spec) -> Buffer:
        return self.adopt(self.gpu.with_memory(cupy.cuda.alloc, spec.nbytes), spec)

    def adopt(self, memory: Any, spec: Spec, foreign: bool = False) -> Buffer:
        """A buffer of memory that the present call's work makes ready."""
        block = Block(memory, None if foreign else self, self._ending, spec.nbytes)
        return Buffer(spec, block, memory.ptr)


Pair: TypeAlias = tuple[Stream, Stream]


class GpuStreams:
    """The streams of one GPU: for each executor, one that computes and one that copies."""

    def __init__(self, index: int, byte_weight: float) -> None:
        self.index, self._byte_weight, self._pid = index, byte_weight, os.getpid()
        # For each executor or thread: its streams, and a finalizer that returns them to `_unused`.
        self._pairs = weakref.WeakKeyDictionary[object, tuple[Pair, Callable[[], object]]]()
        # Streams outlive their executors, since the pool keeps memory for each stream that it saw.
        self._unused: list[Pair] = []
        self._all: list[Stream] = []
        self._holds: dict[Stream | None, deque[_Hold]] = {}
        self._lock = RLock()  # guards those four
        self.returned: deque[object] = deque()  # blocks that other libraries may still be reading

    def pair(self) -> Pair:
        """The compute and copy streams of the executor being served, or else of this thread."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"cuda:{self.index} cannot be used after fork; start the process with `spawn`"
            )
        owner = serving.get() or threading.current_thread()
        if (owned := self._pairs.get(owner)) is None:
            with self._lock:
                owned = self._pairs.get(owner) or self._give_pair(owner)
        return owned[0]

    def _give_pair(self, owner: object) -> tuple[Pair, Callable[[], object]]:
        if not self._unused:
            self._all += (pair := (Stream(self), Stream(self)))
            self._unused.append(pair)
        pair = self._unused.pop()
        give_back = weakref.finalize(owner, self._unused.append, pair)
        give_back.atexit = False
        self._pairs[owner] = pair, give_back
        return pair, give_back

    def finish(self, passes: Callable[[Any], bool | None]) -> bool:
        """Call `passes` on the last event of each of the executor's streams; False if it says so.

        A closed executor with no work left then gives its streams back.
        """
        queue = serving.get()
        if queue is None or os.getpid() != self._pid:  # the work is the parent's
            return True
        pair, give_back = self._pairs.get(queue) or ((), None)
        if any(stream.last is not None and passes(stream.last) is False for stream in pair):
            return False
        if give_back is not None and queue.closed and not queue.nodes:
            self._pairs.pop(queue, None)
            give_back()
        self.release()
        return True

    def hold(self, stream: Stream, hold: _Hold) -> None:
        """Add a hold. Nodes settle before the GPU runs them, so wait if too much is held."""
        queue = serving.get()
        limit = ((queue and queue.byte_limit) or math.inf) / self._byte_weight
        with self._lock:
            holds = self._holds.setdefault(stream, deque())
            holds.append(hold)
            last_due = None
            for at, each in enumerate(holds):
                if len(holds) - at <= _MAX_HOLDS and hold.borrowed - each.borrowed <= limit:
                    break
                last_due = each.until
        if last_due is not None:
            wait(last_due)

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
                self._holds.setdefault(None, deque()).append(_Hold(event, blocks))
            self._drop_finished_holds()

    def _drop_finished_holds(self) -> None:
        for stream, holds in tuple(self._holds.items()):
            while holds and holds[0].until.done:
                holds.popleft()
            if not holds:
                del self._holds[stream]

    def with_memory(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`; and if memory runs out, once more when no stream or graph holds any."""
        for is_last in False, True:
            try:
                return function(*arguments)
            except cupy.cuda.memory.OutOfMemoryError as error:
                message = str(error)  # as a context, its frames would pin the operands
            if not is_last:
                self._release_all()
        raise MemoryError(f"cuda:{self.index}: {message}")

    def _release_all(self) -> None:
        self.release()
        with self._lock:
            events = [holds[-1].until for holds in filter(None, self._holds.values())]
            for stream in self._all:
                stream.graphs = OrderedDict()  # its runner may be using the old one
        for event in events:
            wait(event)
        self.release()
