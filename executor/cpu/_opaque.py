"""From the lowering of an opaque call to the stages that compute it."""

import operator
from collections.abc import Iterator, Sequence

import numpy as np

from .._compiler import coalesce
from .._ir import Box, Boxes, Call, DType, Lines, Spec, broadcast_strides
from ._unsafe import _layout as at
from ._unsafe._compiling import conversion
from ._unsafe._loops import is_compilable, numpy_loop
from ._unsafe._table import Access, Grid, Port, Row, Stage, immediate, port_on_grid

_MAX_BOXES = 16  # each is a stage to plan
_COPY_BYTES = 2**16  # in a block
_TILE_COLUMNS = 128  # so that a transposed operand is read in whole cache lines
_CLASHING_COLUMNS = 16  # if those lines are whole pages apart, and so compete for one cache set
_SHARE_BYTES = 2**19  # a box this large is worth dividing among threads
# An FFT does lines in vector-wide sets and the remainder one by one, with other bits. Blocks that
# are a multiple of the widest vector leave the same remainder as NumPy's single call does.
_LINES = 16
_LINES_BYTES = 2**19  # in a block: a transform works out its tables anew for each call
_MAX_LINE_BYTES = at.SCRATCH_BYTES // (2 * _LINES) - 64


def covers_lowering(call: Call) -> bool:
    lowering, output = call.lowering, call.output
    if isinstance(lowering, Boxes):
        alike = all(call.inputs[box.operand].dtype == output.dtype for box in lowering.boxes)
        fits = output.contiguous and output.dtype.itemsize <= 16
        return alike and fits and len(lowering.boxes) <= _MAX_BOXES
    assert lowering is not None
    if len(_across_lines(call, lowering.axis)[0]) > 1 or min(call.inputs[0].strides) < 0:
        return False
    for spec, dtype in _ends(call, lowering):
        if spec.shape[lowering.axis] * dtype.itemsize > _MAX_LINE_BYTES:
            return False
        if not is_compilable(_real(spec.dtype), _real(dtype)) or spec.dtype.kind != dtype.kind:
            return False
        if spec.dtype != dtype and spec.strides[lowering.axis] != spec.dtype.itemsize:
            return False
    return numpy_loop(lowering.gufunc, lowering.dtypes[:-1]) is not None


def stages_of(call: Call, sources: Sequence[int], target: int, sharing: int) -> list[Stage]:
    """`sources` are the bindings of the operands, and `target` is that of the result."""
    if isinstance(call.lowering, Lines):
        return [_transform(call, call.lowering, sources[0], target, sharing)]
    assert call.lowering is not None
    return [_copy(call, box, sources[box.operand], target, sharing) for box in call.lowering.boxes]


def _copy(call: Call, box: Box, source: int, target: int, sharing: int) -> Stage:
    size, ndim = call.output.dtype.itemsize, call.output.ndim
    read = broadcast_strides(call.inputs[box.operand], ndim)
    written = call.output.strides
    lengths, strides = coalesce(box.shape, [read[len(read) - ndim :], written])
    if not lengths or strides[1][-1] != size:  # a run is written in unit steps
        lengths, strides = [*lengths, 1], [[*each, size] for each in strides]
    *outer, rows, columns = [1] * (2 - len(lengths)) + lengths
    offsets = [sum(map(operator.mul, *each)) for each in ((box.source, read), (box.start, written))]
    operands = []
    for binding, offset, each in zip((source, target), offsets, strides, strict=True):
        port = port_on_grid(binding, offset, size, each)
        operands.append(Access(port, port.column_stride, port.row_stride))
    transposed = 0 < abs(operands[0].row_step) < abs(operands[0].step)
    tile = _TILE_COLUMNS if operands[0].step % 4096 else _CLASHING_COLUMNS
    across = min(columns, tile if transposed else _COPY_BYTES // size)
    grid = Grid(tuple(outer), rows, columns, min(rows, _COPY_BYTES // size // across), across)
    copy = Row(at.COPY, at.EACH_ROW, operands, core=(size, 0, 0))
    return Stage(grid, [copy], sharing if grid.blocks * _COPY_BYTES >= _SHARE_BYTES else at.NOBODY)


def _real(dtype: DType) -> DType:
    return np.empty(0, dtype).real.dtype


def _ends(call: Call, lines: Lines) -> Iterator[tuple[Spec, DType]]:
    """The operand and the result, each with the dtype that the loop wants for it."""
    return zip((call.inputs[0], call.output), lines.dtypes[::2], strict=True)


def _across_lines(call: Call, axis: int) -> tuple[list[int], list[list[int]]]:
    lengths = [1 if index == axis else n for index, n in enumerate(call.output.shape)]
    return coalesce(lengths, [call.inputs[0].strides, call.output.strides])


def _transform(call: Call, lines: Lines, source: int, target: int, sharing: int) -> Stage:
    counts, strides = _across_lines(call, lines.axis)
    lengths = [spec.shape[lines.axis] for spec, _ in _ends(call, lines)]
    longest = max(n * dtype.itemsize for n, dtype in zip(lengths, lines.dtypes[::2], strict=True))
    rows, columns = counts[0] if counts else 1, 2 * max(lengths)
    vectors = max(min(_LINES_BYTES // longest, rows // 4) // _LINES, 1)
    grid = Grid((), rows, columns, min(vectors * _LINES, rows), columns)
    operands, conversions = list[Access](), list[list[Row]]()
    for binding, (spec, dtype), down in zip(
        (source, target), _ends(call, lines), strides, strict=True
    ):
        length, step = spec.shape[lines.axis], spec.strides[lines.axis]
        port = Port(binding, 0, spec.dtype.itemsize, down[0] if down else 0)
        conversions.append([])
        if spec.dtype != dtype:  # the loop works on a copy, in its own half of the scratch memory
            step, offset = dtype.itemsize, len(operands) * at.SCRATCH_BYTES // 2
            copy = Port(at.SCRATCH, offset, step, length * step)
            ends = [(port, _real(spec.dtype)), (copy, _real(dtype))][:: -1 if operands else 1]
            reals = length * (2 if dtype.kind == "c" else 1)
            conversions[-1].append(_conversion(ends, skip=columns - reals))
            port = copy
        operands.append(Access(port, port.row_stride, 0, ((length, step),)))
    operands.insert(1, Access(immediate(lines.scalar, lines.dtypes[1]), 0))
    loop = numpy_loop(lines.gufunc, lines.dtypes[:-1])
    transform = Row(at.CALL, at.DOWN, operands, loop, core=(*lengths, 0))
    return Stage(grid, [*conversions[0], transform, *conversions[1]], sharing)


def _conversion(ends: Sequence[tuple[Port, DType]], skip: int) -> Row:
    operands = [
        Access(port._replace(itemsize=dtype.itemsize), dtype.itemsize, port.row_stride)
        for port, dtype in ends
    ]
    loop = conversion(ends[0][1], ends[1][1])
    return Row(at.CALL, at.EACH_ROW, operands, loop, skip=skip)
