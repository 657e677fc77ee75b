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

from ..._compiler import Binding
from ..._ir import DType, Shape, Spec, span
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


def port_on_grid(source: int, offset: int, itemsize: int, strides: Sequence[int]) -> Port:
    """A port with these strides, of which the last two are along a grid's rows and columns."""
    *outer, down, across = [0] * (2 - len(strides)) + list(strides)
    return Port(source, offset, itemsize, down, across, tuple(outer))


def immediate(value: Any, dtype: DType) -> Port:
    """A port that holds its one value, of at most eight bytes."""
    word = np.asarray(value).astype(dtype).tobytes().ljust(8, b"\0")
    return Port(at.IMMEDIATE, int(np.frombuffer(word, np.int64)[0]), dtype.itemsize)


class Access(NamedTuple):
    """How a table row walks one operand, from its port's address."""

    port: Port
    step: int  # within a run
    row_step: int = 0  # from run to run
    core: tuple[tuple[int, int], ...] = ()  # (length, stride) of each axis of a gufunc's operand


@attrs.frozen
class Row:
    """One row of a table: a loop call or a copy, done on each block. See `_layout`."""

    opcode: int
    extent: int
    operands: Sequence[Access]  # the results last, except for a guard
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
        if self.halvings:  # leaves of the pairwise tree start anywhere, and fit in a block
            across = {
                (0, self.block_columns),
                (self.columns - self.block_columns, self.block_columns),
            }
        return product(ends(self.rows, self.block_rows), across)


class Stage:
    """One sweep, encoded, with the range of bytes that it touches from each of its bindings."""

    def __init__(self, grid: Grid, table_rows: Sequence[Row], sharing: int = at.NOBODY) -> None:
        self.sharing = sharing if grid.blocks > 1 else at.NOBODY
        self.loops = [table_row.loop for table_row in table_rows]
        self.can_fail = any(
            each.opcode == at.GUARD or (each.loop and each.loop.can_fail) for each in table_rows
        )
        self.reach: dict[int, tuple[int, int]] = {}
        self.written: set[int] = set()
        for table_row in table_rows:
            self._note_reach(grid, table_row)
        used = dict.fromkeys(operand.port for each in table_rows for operand in each.operands)
        prefetched = _prefetched(grid, used) if grid.prefetch else {}
        ports = {port: index for index, port in enumerate({**prefetched, **used})}
        _require(len(ports) <= at.MAX_PORTS, "too many ports")
        axes = len(grid.outer)
        words = [grid.blocks, self.sharing, grid.halvings, grid.rows, grid.columns]
        words += [grid.block_rows, grid.block_columns, axes, len(ports), len(prefetched)]
        words += [len(table_rows), _is_direct(grid, table_rows), *grid.outer]
        for port in ports:
            words += [port.source, port.offset, port.row_stride, port.column_stride]
            ahead = prefetched.get(port, 0)
            words += [ahead, -(-ahead // (64 * len(table_rows)))]
            words += port.outer_strides or [0] * axes
        for table_row in table_rows:
            words += _encode(table_row, ports)
        self.words = np.array(words, np.int64)

    def _note_reach(self, grid: Grid, table_row: Row) -> None:
        operands = table_row.operands
        if table_row.loop is not None:
            sizes = [dtype.itemsize for dtype in table_row.loop.dtypes]
            _require(sizes == [operand.port.itemsize for operand in operands], "wrong itemsize")
            assumed = zip(table_row.loop.steps, operands, strict=False)
            _require(all(step in (None, x.step) for step, x in assumed), "wrong step")
        else:
            packed = operands[-1].step == operands[-1].port.itemsize
            _require(packed and table_row.core[0] == operands[0].port.itemsize, "wrong step")
        if table_row.opcode == at.SUM:
            total, size = operands[0], operands[0].port.itemsize
            steps = size if table_row.depth_stride else total.step, size
            _require((total.step, operands[1].step) == steps and total == operands[2], "wrong step")
        if table_row.opcode != at.GUARD:
            results = table_row.loop.results if table_row.loop else 1
            self.written.update(operand.port.source for operand in operands[-results:])
        for (row, rows), (column, columns) in grid.corners():
            runs = rows if table_row.extent == at.EACH_ROW else 1
            lengths = (columns - table_row.skip, rows * columns, rows, table_row.skip, 1)
            for index, (port, step, row_step, core) in enumerate(operands):
                if table_row.extent == at.STRIP and index != 1:
                    core = ((rows, core[0][1]), core[1])
                spans = [(lengths[table_row.extent], step), (runs, row_step), *core]
                if index == 1:
                    spans.append((table_row.depth, table_row.depth_stride))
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


def _is_direct(grid: Grid, table_rows: Sequence[Row]) -> bool:
    return (grid.blocks, grid.outer, grid.halvings) == (1, (), 0) and all(
        (each.opcode, each.depth) == (at.CALL, 1)
        and each.extent in (at.FLAT, at.DOWN)
        and all(operand.port.source != at.IMMEDIATE for operand in each.operands)
        for each in table_rows
    )


def _prefetched(grid: Grid, ports: Iterable[Port]) -> dict[Port, int]:
    """The ports that go straight through memory, and how many bytes they move for a block.

    Fetching their next block a little before each table row lets memory work while we compute.
    """
    length = grid.block_rows * grid.block_columns
    return {
        port: length * port.column_stride
        for port in ports
        if port.source >= 0
        and 0 < port.column_stride <= 32
        and (grid.block_rows == 1 or port.row_stride == grid.columns * port.column_stride)
    }


def _encode(table_row: Row, ports: dict[Port, int]) -> list[int]:
    operands = table_row.operands
    words = [0] * at.TABLE_ROW
    words[: at.OPERAND_PORTS] = (
        table_row.opcode,
        *(table_row.loop.pointers if table_row.loop else (0, 0, 0)),
        table_row.extent,
        table_row.skip,
        table_row.depth,
        table_row.depth_stride,
        len(operands),
        *table_row.core,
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
        for index, spec in enumerate(buffers):
            _require(spec.size > 0, "empty buffer")
            words += [spec.dtype.itemsize, ord(spec.dtype.kind), index >= inputs, spec.ndim]
            words += spec.shape + spec.strides
        words[at.BINDINGS_AT] = len(words)
        spans, firsts = [spec.span for spec in buffers], []
        for stage, bindings in steps:
            firsts.append((len(words) - words[at.BINDINGS_AT]) // 2)
            for source, (low, high) in stage.reach.items():
                buffer, offset = bindings[source]
                least, most = spans[buffer]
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
