"""Stages and tables as data, and the proof that they stay inside their buffers.

This and `_native._bind` are the engine's one boundary: a `Table` cannot be made unless every byte
that it touches lies inside buffers of given layouts, and it runs only on arrays of those layouts.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import attrs
import numpy as np

from .._compiler import Binding
from .._ir import DType, Shape, Spec, span
from . import _layout as at
from ._loops import Loop


class Port(NamedTuple):
    """Where an operand is for each block."""

    source: int  # the index of one of the stage's bindings, SCRATCH or IMMEDIATE
    offset: int
    itemsize: int
    row_stride: int = 0
    column_stride: int = 0
    outer_strides: Shape = ()


def immediate(value: Any, dtype: DType) -> Port:
    """A port that holds its one value, of at most eight bytes."""
    word = np.asarray(value).astype(dtype).tobytes().ljust(8, b"\0")
    return Port(at.IMMEDIATE, int(np.frombuffer(word, np.int64)[0]), dtype.itemsize)


class Operand(NamedTuple):
    """How an instruction moves from a port's address."""

    port: Port
    step: int  # within a run
    row_step: int = 0  # from run to run
    core: tuple[
        tuple[int, int], ...
    ] = ()  # a product's matrix or a line: (length, stride) for each axis


@attrs.frozen
class Instruction:
    opcode: int
    extent: int
    operands: Sequence[Operand]  # the results last, except for a guard
    loop: Loop | None = None
    skip: int = 0
    depth: int = 1
    depth_stride: int = 0
    core: Shape = (0, 0, 0)


@attrs.frozen
class Grid:
    """The space that a stage walks, and the size of its blocks."""

    outer: Shape
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    halvings: int = 0
    prefetch: bool = False

    @property
    def blocks(self) -> int:
        if self.halvings:
            return self.rows
        down, across = -(-self.rows // self.block_rows), -(-self.columns // self.block_columns)
        return math.prod(self.outer) * down * across

    def corners(self) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        """The blocks that reach furthest, as (first, count) of their rows and their columns."""

        def ends(length: int, size: int) -> set[tuple[int, int]]:
            last = (length - 1) // size * size
            return {(first, min(size, length - first)) for first in (0, max(last - size, 0), last)}

        across = ends(self.columns, self.block_columns)
        if self.halvings:  # a leaf may start anywhere, and is no longer than a block
            across = {
                (0, self.block_columns),
                (self.columns - self.block_columns, self.block_columns),
            }
        return product(ends(self.rows, self.block_rows), across)


def coalesce(lengths: Sequence[int], strides: Sequence[Shape]) -> tuple[list[int], list[list[int]]]:
    """Merge neighbouring axes that every operand walks as one."""
    merged, kept = list[int](), list[int]()
    for axis, length in enumerate(lengths):
        if length == 1:
            continue
        if kept and all(each[kept[-1]] == each[axis] * length for each in strides):
            merged[-1] *= length
            kept[-1] = axis
        else:
            merged.append(length)
            kept.append(axis)
    return merged, [[each[axis] for axis in kept] for each in strides]


class Stage:
    """One sweep, encoded, with the range of bytes that it touches from each of its bindings."""

    def __init__(
        self,
        grid: Grid,
        instructions: Sequence[Instruction],
        sharing: int = at.NOBODY,
    ) -> None:
        self.sharing = sharing if grid.blocks > 1 else at.NOBODY
        self.loops = [instruction.loop for instruction in instructions]
        self.can_fail = any(
            each.opcode == at.GUARD or (each.loop and each.loop.can_fail) for each in instructions
        )
        self.reach: dict[int, tuple[int, int]] = {}
        self.written: set[int] = set()
        for instruction in instructions:
            self._note_reach(grid, instruction)
        used = dict.fromkeys(operand.port for each in instructions for operand in each.operands)
        streams = _streams(grid, used) if grid.prefetch else {}
        ports = {port: index for index, port in enumerate({**streams, **used})}
        _require(len(ports) <= at.MAX_PORTS, "too many ports")
        axes = len(grid.outer)
        words = [grid.blocks, self.sharing, grid.halvings, grid.rows, grid.columns]
        words += [grid.block_rows, grid.block_columns, axes, len(ports), len(streams)]
        words += [len(instructions), _is_direct(grid, instructions), *grid.outer]
        for port in ports:
            words += [port.source, port.offset, port.row_stride, port.column_stride]
            ahead = streams.get(port, 0)
            words += [ahead, -(-ahead // (64 * len(instructions)))]
            words += port.outer_strides or [0] * axes
        for instruction in instructions:
            words += _encode(instruction, ports)
        self.words = np.array(words, np.int64)

    def _note_reach(self, grid: Grid, instruction: Instruction) -> None:
        operands = instruction.operands
        if instruction.loop is not None:
            sizes = [dtype.itemsize for dtype in instruction.loop.dtypes]
            _require(sizes == [operand.port.itemsize for operand in operands], "wrong itemsize")
            assumed = zip(instruction.loop.steps, operands, strict=False)
            _require(all(step in (None, x.step) for step, x in assumed), "wrong step")
        else:
            packed = operands[-1].step == operands[-1].port.itemsize
            _require(packed and instruction.core[0] == operands[0].port.itemsize, "wrong step")
        if instruction.opcode == at.SUM:
            total, size = operands[0], operands[0].port.itemsize
            steps = size if instruction.depth_stride else total.step, size
            _require((total.step, operands[1].step) == steps and total == operands[2], "wrong step")
        if instruction.opcode != at.GUARD:
            results = instruction.loop.results if instruction.loop else 1
            self.written.update(operand.port.source for operand in operands[-results:])
        for (row, rows), (column, columns) in grid.corners():
            runs = rows if instruction.extent == at.EACH_ROW else 1
            lengths = (columns - instruction.skip, rows * columns, rows, instruction.skip, 1)
            for index, (port, step, row_step, core) in enumerate(operands):
                if instruction.extent == at.STRIP and index != 1:
                    core = ((rows, core[0][1]), core[1])
                spans = [(lengths[instruction.extent], step), (runs, row_step), *core]
                if index == 1:
                    spans.append((instruction.depth, instruction.depth_stride))
                start = port.offset if port.source != at.IMMEDIATE else 0
                if port.source >= 0:
                    start += row * port.row_stride + column * port.column_stride
                    spans += zip(grid.outer, port.outer_strides, strict=False)
                low, high = span(spans, port.itemsize)
                low, high = low + start, high + start
                if port.source >= 0:
                    before = self.reach.get(port.source, (low, high))
                    self.reach[port.source] = min(before[0], low), max(before[1], high)
                else:
                    size = at.SCRATCH_BYTES if port.source == at.SCRATCH else 8
                    _require(low >= 0 and high <= size, "past the scratch memory")


def _is_direct(grid: Grid, instructions: Sequence[Instruction]) -> bool:
    return (grid.blocks, grid.outer, grid.halvings) == (1, (), 0) and all(
        (each.opcode, each.depth) == (at.CALL, 1)
        and each.extent in (at.FLAT, at.DOWN)
        and all(operand.port.source != at.IMMEDIATE for operand in each.operands)
        for each in instructions
    )


def _streams(grid: Grid, ports: Iterable[Port]) -> dict[Port, int]:
    """The ports that go straight through memory, and how many bytes they move for a block.

    Fetching their next block a little before each instruction lets memory work while we compute.
    """
    length = grid.block_rows * grid.block_columns
    return {
        port: length * port.column_stride
        for port in ports
        if port.source >= 0
        and 0 < port.column_stride <= 32
        and (grid.block_rows == 1 or port.row_stride == grid.columns * port.column_stride)
    }


def _encode(instruction: Instruction, ports: dict[Port, int]) -> list[int]:
    operands = instruction.operands
    words = [0] * at.INSTRUCTION
    words[: at.OPERAND_PORTS] = (
        instruction.opcode,
        *(instruction.loop.pointers if instruction.loop else (0, 0, 0)),
        instruction.extent,
        instruction.skip,
        instruction.depth,
        instruction.depth_stride,
        len(operands),
        *instruction.core,
    )
    _require(len(operands) <= at.MAX_OPERANDS, "too many operands")
    for index, operand in enumerate(operands):
        words[at.OPERAND_PORTS + index] = ports[operand.port]
        words[at.ROW_STEPS + index] = operand.row_step
    steps = [x.step for x in operands] + [stride for x in operands for _, stride in x.core]
    words[at.STEPS_AT : at.STEPS_AT + len(steps)] = steps
    return words


class Table:
    """Stages in order, each bound to places in buffers. The first `inputs` are only read."""

    def __init__(
        self, buffers: Sequence[Spec], inputs: int, steps: Sequence[tuple[Stage, Sequence[Binding]]]
    ) -> None:
        words = [0] * at.HEADER
        extents = []
        for index, spec in enumerate(buffers):
            _require(spec.size > 0, "empty buffer")
            words += [spec.dtype.itemsize, ord(spec.dtype.kind), index >= inputs, spec.ndim]
            words += spec.shape + spec.strides
            extents.append(span([*zip(spec.shape, spec.strides, strict=True)], spec.dtype.itemsize))
        words[at.BINDINGS_AT] = len(words)
        firsts = []
        for stage, bindings in steps:
            firsts.append((len(words) - words[at.BINDINGS_AT]) // 2)
            for source, (low, high) in stage.reach.items():
                buffer, offset = bindings[source]
                least, most = extents[buffer]
                _require(least <= offset + low and offset + high <= most, "past a buffer")
                _require(buffer >= inputs or source not in stage.written, "writes to an input")
            for binding in bindings:
                words += binding
        words[at.SCHEDULE_AT] = len(words)
        words[at.BINDINGS] = (len(words) - words[at.BINDINGS_AT]) // 2
        words[at.BUFFERS], words[at.STEPS] = len(buffers), len(steps)
        self._stages: dict[Stage, int] = {}  # these own the loops that the table points at
        end = len(words) + 2 * len(steps)
        for (stage, _), first in zip(steps, firsts, strict=True):
            if stage not in self._stages:
                self._stages[stage] = end
                end += len(stage.words)
            words += self._stages[stage], first
        self._words = np.concatenate([words, *(stage.words for stage in self._stages)])
        self.address: int = self._words.ctypes.data
        self.shared = any(stage.sharing for stage in self._stages)
        self.can_fail = any(stage.can_fail for stage in self._stages)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise RuntimeError(f"the engine planned an unsafe table ({fault}); please report this")
