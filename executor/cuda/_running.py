"""Running a program on a stream: by our kernels if they cover a call, else by CuPy or the host."""

import logging
from collections.abc import Sequence
from functools import lru_cache, partial
from types import MethodDescriptorType
from typing import Any

import cupy
import numpy as np

from .._base import strict_errstate
from .._compiler import Segment, lay_out, resolve_views, segments_of
from .._ir import (
    PART,
    UNKNOWN,
    Array,
    Call,
    Kind,
    Program,
    Spec,
    holds_devices,
    registry,
    spec_like,
    spec_of,
    split_product,
    view_offset,
)
from ._copies import copied, download, from_cupy, laid_out, to_cupy, upload
from ._guarded import Guarded, NeedsHost
from ._kernels import covers, groups_of, lower
from ._streams import Buffer, Stream
from ._table import Table

logger = logging.getLogger("eagerly.cuda")


@holds_devices
@lru_cache(maxsize=256)
def _plan(program: Program, strict: bool) -> tuple[list[Segment[Table]], set[int]]:
    """The segments, and the inputs that are viewed as another dtype.

    With `strict`, floating-point errors must raise, and a GPU keeps no flags for them.
    """
    with_table = partial(lay_out, group=groups_of, lower=lower, make_table=Table)
    roots = resolve_views(program)[0].items()
    retyped = {x for at, x in roots if x < 0 and program.spec(at).dtype != program.spec(x).dtype}
    return segments_of(program, (lambda call: False) if strict else covers, with_table), retyped


def run(stream: Stream, program: Program, inputs: Sequence[Any]) -> list[Any]:
    for buffer in inputs:
        stream.borrow(buffer)
    values, strict = program.slots(inputs), strict_errstate() is not None
    segments, retyped = _plan(program, strict)
    for slot in retyped:
        values[slot] = _in_memory(stream, values[slot])
    for segment in segments:
        if segment.table is not None:
            for slot, spec in segment.writes:
                values[slot] = stream.allocate(spec)
            slots = [*segment.reads, *(slot for slot, _ in segment.writes)]
            segment.table.run(stream, [values[slot] for slot in slots], segment.arena)
        for at in segment.members if segment.table is None else segment.views:
            call, operands = program.instructions[at]
            values[at] = _run_call(stream, call, [values[slot] for slot in operands], strict)
        for slot in segment.dead:
            values[slot] = None
    return [values[slot] for slot in program.outputs]


def _in_memory(stream: Stream, x: Buffer) -> Buffer:
    """A scalar that goes by value has no address, at which a view could find a part of it."""
    if x.scalar is None:
        return x
    stored = upload(stream, x.scalar)
    return Buffer(x.spec, stored.block, stored.address)


def _run_call(stream: Stream, call: Call, operands: list[Any], strict: bool) -> Any:
    op = call.op
    if op.kind is Kind.VIEW:
        (x,) = operands
        offset = view_offset(call) if call.output.size else 0
        return Buffer(call.output, x.block, x.address + offset, x.scalar, x.words)
    if op is PART:
        return call.run(*operands)
    reason: object = "there is no kernel for it"
    declared = op.kind is Kind.OPAQUE and not op.user_code and registry.get(op.name) is op
    if not strict and (declared or op.kind is Kind.PRODUCT):
        try:
            return stream.gpu.with_memory(_on_cupy, stream, call, operands)
        except MemoryError:
            raise
        except Exception as error:
            reason = repr(error)
    logger.debug("%s runs on the host: %s", call, reason)
    arrays = [_with_layout(download(stream, x), x.spec) for x in operands]
    return _stored(stream, call.run(*arrays), call.output)


def _with_layout(array: Array, spec: Spec) -> Array:
    """A copy with the strides of `spec`, which the views in a call's body rely on."""
    if spec.contiguous:
        return array
    low, high = spec.span
    memory = np.empty(high - low, np.uint8)
    strided: Array = np.ndarray(spec.shape, spec.dtype, memory, -low, spec.strides)
    strided[...] = array
    return strided


def _on_cupy(stream: Stream, call: Call, operands: list[Buffer]) -> Any:
    if call.op.kind is Kind.PRODUCT:
        left, right = (to_cupy(stream, x).astype(call.output.dtype, copy=False) for x in operands)
        if (split := split_product(*call.inputs)).folded:
            left = left.reshape(split.rows, split.inner)
        return _stored(stream, Guarded((left @ right).reshape(call.output.shape)), call.output)
    arrays = [
        x.scalar if x.scalar is not None and not x.shape else Guarded(to_cupy(stream, x))
        for x in operands
    ]
    reference = call.op.reference
    assert reference is not None
    if type(reference) is MethodDescriptorType:  # an `ndarray` method refuses other arrays
        reference = getattr(arrays.pop(0), reference.__name__)
    return _stored(stream, reference(*arrays, **call.attrs), call.output)


def _stored(stream: Stream, value: Any, spec: Spec) -> Any:
    """A result of NumPy's or CuPy's, in memory of its own that is laid out as `spec` says."""
    if spec.parts:
        return tuple(_stored(stream, *pair) for pair in zip(value, spec.parts, strict=True))
    array = value.array if type(value) is Guarded else np.asarray(value)
    lengths = zip(spec.shape, array.shape, strict=True)
    if array.dtype != spec.dtype or any(want not in (UNKNOWN, got) for want, got in lengths):
        raise NeedsHost(f"it gave {spec_like(array)} for {spec}")
    spec = spec if spec.known and spec.dense else spec_of(array.shape, array.dtype)
    if type(value) is not Guarded:
        return laid_out(stream, upload(stream, array), spec)
    shows_operand = isinstance(value.array.data.mem, cupy.cuda.UnownedMemory)
    return (copied if shows_operand else laid_out)(stream, from_cupy(stream, array), spec)
