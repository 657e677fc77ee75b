"""`cuda:N` behind the `Device` protocol. A node settles once its work is on a stream."""

import weakref
from collections.abc import Sequence
from typing import Any

import cupy

from .._ir import DLPACK_CUDA, Array, Device, Program, Spec, find_device
from . import _copies, _running
from ._streams import Buffer, GpuStreams, Stream, passes_soon, wait


class Gpu(Device):
    in_background = prompt = True

    def __init__(self, index: int) -> None:
        self.name, self.dlpack_device = f"cuda:{index}", (DLPACK_CUDA, index)
        # So the default `in_flight_bytes` is a quarter of the card's memory.
        self.byte_weight = min(2**32 / cupy.cuda.Device(index).mem_info[1], 1)
        self._streams = GpuStreams(index, self.byte_weight)

    def copy_in(self, array: Array, /) -> Buffer:
        if not array.ndim:
            return _copies.by_value(array)
        return self._streams.pair()[1].run(_copies.upload, array)

    def copy_out(self, buffer: Buffer, /) -> Array:
        stream = self._streams.pair()[1]
        array = stream.run(_copies.download, buffer)
        wait(stream.last)
        self._streams.release()  # or the last value to be read would outlive its tensor
        return array

    def run(self, program: Program, inputs: Sequence[Any], /) -> Sequence[Any]:
        return self._streams.pair()[0].run(_running.run, program, inputs)

    def finish(self) -> None:
        self._streams.finish(wait)

    def finishes_soon(self) -> bool:
        return self._streams.finish(passes_soon)

    def to_dlpack(self, buffer: Buffer, /, *, copy: bool, **options: Any) -> Any:
        if not copy and min(buffer.spec.strides, default=0) < 0:  # which PyTorch cannot take
            raise BufferError("a tensor with negative strides cannot be exported without a copy")

        def export(stream: Stream) -> Any:
            stream.borrow(shared := buffer)
            if copy or buffer.block is None:
                shared = _copies.copied(stream, buffer)
            loan = _Loan()
            weakref.finalize(loan, self._streams.returned.append, shared.block).atexit = False
            # CuPy makes the consumer's stream wait for the current one.
            return _copies.cupy_view(shared, loan, self._streams.index).__dlpack__(**options)

        return self._streams.pair()[1].run(export)

    def from_dlpack(self, producer: Any, /, *, copy: bool) -> tuple[Buffer, Spec]:
        def adopt(stream: Stream) -> Buffer:
            array = cupy.from_dlpack(capsule)
            if array.dtype.kind not in "biufc":
                raise TypeError(f"from_dlpack: a tensor cannot have the dtype {array.dtype}")
            # A kernel that met it would end the CUDA context, for every library in the process.
            if array.data.ptr % array.dtype.alignment:
                raise BufferError(f"from_dlpack: the memory is not aligned for {array.dtype}")
            buffer = _copies.from_cupy(stream, array, foreign=True)
            if not copy:
                return buffer
            stream.hold(buffer)
            return _copies.copied(stream, buffer)

        stream = self._streams.pair()[1]
        # Outside `run`: the producer makes our stream wait for the current one, the caller's.
        capsule = producer.__dlpack__(stream=stream.raw.ptr)
        buffer = stream.run(adopt)
        if copy:
            wait(stream.last)  # the producer may write to its memory as soon as this returns
        return buffer, buffer.spec

    def __reduce__(self) -> tuple[Any, ...]:
        return find_device, (self.name,)


class _Loan:
    """Lives for as long as another library has one of our buffers."""
