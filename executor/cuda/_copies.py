"""Values to and from the host, CuPy's arrays and other layouts, inside `Stream.run`."""

from collections import deque
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from .._devices import bind
from .._ir import Array, Kind, Op, Program, Spec, spec_like, spec_of
from ._kernels import lower
from ._streams import Buffer, Stream, new_event, wait
from ._table import Table

# A copy goes through pinned memory in pieces, so the host fills one while the bus moves another.
_PIECE, _PIECES = 2**22, 2

_RELAY = Op("relay", Kind.CAST, rule=lambda x, *, to: to)


def by_value(scalar: Array) -> Buffer:
    words = memoryview(scalar.tobytes().ljust(16, b"\0")).cast("q")
    return Buffer(spec_of((), scalar.dtype), None, 0, scalar.copy(), tuple(words))


def _pinned(size: int) -> Array:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _move(stream: Stream, target: int, source: int, size: int, event: Any) -> None:
    """The pinned memory must be held already, since Ctrl-C may strike as this returns."""
    runtime = cupy.cuda.runtime
    runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.raw.ptr)
    event.record(stream.raw)


def upload(stream: Stream, array: Array) -> Buffer:
    """A copy in C order. It returns once `array` has been read, which is before the copy ends."""
    buffer = stream.allocate(spec_of(array.shape, array.dtype))
    source, moving = _bytes_of(np.ascontiguousarray(array)), deque[tuple[Any, Array]]()
    stream.hold(moving)
    for start in range(0, source.size, _PIECE):
        if len(moving) == _PIECES:
            wait(moving[0][0])
            moving.popleft()
        piece = _pinned(min(_PIECE, source.size - start))
        piece[:] = source[start : start + _PIECE]
        moving.append((event := new_event(), piece))
        _move(stream, buffer.address + start, piece.ctypes.data, piece.size, event)
    return buffer


def download(stream: Stream, buffer: Buffer) -> Array:
    """A copy in C order. This blocks."""
    spec = spec_of(buffer.shape, buffer.spec.dtype)
    if buffer.scalar is not None:
        return np.full(spec.shape, buffer.scalar)
    stream.borrow(buffer)
    packed, array = laid_out(stream, buffer, spec), spec.empty()
    target, moving = _bytes_of(array), deque[tuple[Any, Array, int]]()
    stream.hold(moving)
    for start in range(0, target.size, _PIECE):
        piece = _pinned(min(_PIECE, target.size - start))
        moving.append((event := new_event(), piece, start))
        _move(stream, piece.ctypes.data, packed.address + start, piece.size, event)
        while moving and (len(moving) == _PIECES or start + _PIECE >= target.size):
            event, piece, at = moving[0]
            wait(event)
            target[at : at + _PIECE] = piece
            moving.popleft()
    return array


def laid_out(stream: Stream, buffer: Buffer, spec: Spec) -> Buffer:
    """`buffer`, or else a copy, in memory with the strides of `spec`."""
    if buffer.spec.strides == spec.strides and buffer.block is not None:
        return buffer
    return copied(stream, buffer, spec)


def copied(stream: Stream, buffer: Buffer, spec: Spec | None = None) -> Buffer:
    """A copy that is laid out as `spec`, or else in C order."""
    spec = spec or spec_of(buffer.shape, buffer.spec.dtype)
    result = stream.allocate(spec)
    _relay(buffer.spec, spec).run(stream, [buffer, result], None)
    return result


@lru_cache(maxsize=256)
def _relay(source: Spec, target: Spec) -> Table:
    call = bind(_RELAY, (source,), (("to", target),))
    kernels = lower(Program.of(call)).stages
    return Table([source, target], 1, [(kernel, [(0, 0), (1, 0)]) for kernel in kernels])


def to_cupy(stream: Stream, buffer: Buffer) -> Any:
    """CuPy's view of a buffer, which keeps its block alive."""
    if buffer.block is None:
        buffer = copied(stream, buffer)
    return cupy_view(buffer, buffer.block, stream.gpu.index)


def cupy_view(buffer: Buffer, owner: object, index: int) -> Any:
    spec, cuda = buffer.spec, cupy.cuda
    if not spec.size:
        return cupy.empty(spec.shape, spec.dtype)
    low, high = spec.span
    memory = cuda.UnownedMemory(buffer.address + low, high - low, owner, index)
    strides = None if spec.contiguous else spec.strides
    return cupy.ndarray(spec.shape, spec.dtype, cuda.MemoryPointer(memory, -low), strides)


def from_cupy(stream: Stream, array: Any, foreign: bool = False) -> Buffer:
    return stream.adopt(array.data, spec_like(array), foreign)
