"""From one fused group to the stages that compute it.

A group is a `Program`. Its stages' bindings are its inputs, then its outputs, then a temporary.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import attrs
import numpy as np

from .._compiler import Lowered, Role, coalesce, operand, sweep_of, term_of
from .._ir import Call, DType, Kind, Program, Shape, Spec, broadcast_strides
from ._coverage import fold_shape, is_sequential
from ._opaque import stages_of
from ._products import product_stage
from ._unsafe import _layout as at
from ._unsafe._compiling import StrideKind, compile_loop, compiles, conversion
from ._unsafe._loops import Loop, numpy_loop
from ._unsafe._table import Access, Grid, Port, Row, Stage, immediate, port_on_grid

_BLOCK_BYTES = 8192  # of one value
# A sweep over more than the caches hold, with work enough to hide it behind, prefetches. That took
# Adam's update on 4M floats from 7.0 ms to 4.8, and slowed a sweep of two ops.
_PREFETCH_BYTES, _PREFETCH_CALLS = 2**25, 5
_SHORT_ROW = 48  # below this, copying a broadcast out beats calling a loop for each row
_SHORT_SUM = 16  # from here on, NumPy adds along a row in another order than the opcode SUM
_TILE_COLUMNS = 128  # where an operand is transposed, a squarer block reads whole cache lines
_SHARE_NS = 70_000  # a stage that takes this long is worth waking the thread pool for
_SHARE_WITH_BLAS_NS = 200_000  # more, as a BLAS thread that has lost its core must be waited for
_MAX_KEPT = 8  # roughly, how many gathered operands stay in scratch memory for later readers
_MAX_KEPT_BYTES = at.SCRATCH_BYTES // 8  # leaves room for a loop that gathers twenty long rows
_SLOW_WITH_SCALARS = (np.maximum, np.minimum)  # by several times, in NumPy's loops


@lru_cache(maxsize=1024)
def lower(group: Program, beside_blas: bool, merge: bool) -> Lowered:
    """`beside_blas` says that the group is among products that keep BLAS's threads awake.

    With `merge`, ops that follow each other are compiled into one loop where they can be.
    """
    calls = [call for call, _ in group.instructions]
    cost = sum(call.cost for call in calls)
    if calls[0].op.kind is Kind.PRODUCT:
        return Lowered([product_stage(group, shared=cost > _SHARE_NS)])
    if beside_blas:
        sharing = at.BLAS_THREADS if cost > _SHARE_WITH_BLAS_NS else at.NOBODY
    else:
        sharing = at.POOL if cost > _SHARE_NS else at.NOBODY
    if calls[0].lowering is not None:
        sources = [~slot for slot in group.instructions[0][1]]
        return Lowered(stages_of(calls[0], sources, len(group.inputs), sharing))
    sweep = _Sweep(group, merge)
    stages = [Stage(sweep.grid, sweep.table_rows, sharing)]
    if sweep.ending:
        stages.append(Stage(Grid((), 1, 1, 1, 1), sweep.ending))
    return Lowered(stages, sweep.temporary_bytes)


@attrs.frozen
class _Value:
    port: Port
    dtype: DType
    narrow: bool  # one element for each row


def gathers(call: Call) -> bool:
    """Whether a loop of our own would spare this call the copying of a strided operand."""
    if not compiles(call) or not (order := call.output.axis_order):
        return False
    steps = (
        broadcast_strides(x, call.output.ndim)[order[-1]] / x.dtype.itemsize for x in call.inputs
    )
    return any(step not in (0, 1) for step in steps)


def _operands_of(group: Program, run: range) -> list[int]:
    """The slots that some instructions read and do not make."""
    read = (slot for at in run for slot in group.instructions[at][1] if slot < run[0])
    return [*dict.fromkeys(read)]


class _Sweep:
    """Lowers elementwise ops and reductions that share a shape."""

    def __init__(self, group: Program, merge: bool) -> None:
        self.group = group
        self.table_rows: list[Row] = []
        self.ending: list[Row] = []  # runs once, after all blocks
        self.temporary_bytes = 0
        self._values: dict[int, _Value] = {}
        self._bindings = {~index: index for index in range(len(group.inputs))}
        self._bindings |= {slot: len(group.inputs) + i for i, slot in enumerate(group.outputs)}
        self._depth, self._depth_stride = 0, 0  # of a reduction that is not along the rows
        self._lay_out()
        self._scratch_bytes = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # registers' offsets, by size
        self._held: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by last reader
        self._forms: dict[tuple[int, DType, bool], _Value] = {}
        runs = [*self._runs(merge)]
        self._last_uses = {s: run[-1] for run in runs for s in _operands_of(group, run)}
        for run in runs:
            self._now = run[-1]
            call, slots = group.instructions[self._now]
            if call.op.kind is Kind.REDUCTION:
                self._reduce(call, slots[0])
            elif len(run) > 1 or self._needs_own_loop(call) or (merge and gathers(call)):
                self._compile(run)
            else:
                self._map(call, slots)
            for size, offset in self._held.pop(self._now, ()):
                self._free[size].append(offset)

    def _runs(self, merge: bool) -> Iterator[range]:
        """The instructions, in runs of neighbours that each become one loop."""
        calls, last_uses = [call for call, _ in self.group.instructions], self.group.last_uses()

        def is_one_loop(run: range) -> bool:
            first, last = calls[run[0]], calls[run[-1]]
            alike = compiles(first) and compiles(last) and first.output.shape == last.output.shape
            results = sum(last_uses[slot] > run[-1] for slot in run)
            return alike and len(_operands_of(self.group, run)) + results <= at.MAX_OPERANDS

        start = 0
        for stop in range(1, len(calls) + 1):
            if not (merge and stop < len(calls) and is_one_loop(range(start, stop + 1))):
                yield range(start, stop)
                start = stop

    @staticmethod
    def _needs_own_loop(call: Call) -> bool:
        if call.op.kind is Kind.CAST:
            return False
        has_scalar = any(spec.size < call.output.size for spec in call.inputs)
        slow = call.op.ufunc in _SLOW_WITH_SCALARS and has_scalar and call.cost > _SHARE_NS / 4
        return call.op.ufunc is None or (slow and compiles(call))

    def _lay_out(self) -> None:
        """Choose the grid, and give each value that is in memory its port."""
        calls = [call for call, _ in self.group.instructions]
        specs = [self.group.spec(slot) for slot in self._bindings]
        reduction = next((call for call in calls if call.op.kind is Kind.REDUCTION), None)
        sweep = sweep_of(reduction or calls[0])
        self._shape = sweep.shape
        if reduction is not None and sweep.role is Role.ALONE:
            lengths, strides = self._lay_out_fold(reduction, specs[0].dtype.itemsize)
        else:
            walked = [
                self._walk(slot, spec, sweep.order)
                for slot, spec in zip(self._bindings, specs, strict=True)
            ]
            lengths, strides = coalesce([sweep.shape[axis] for axis in sweep.order], walked)
            if sweep.role is Role.ROWS:  # the last axis stays whole, and apart
                lengths, strides = coalesce(
                    [sweep.shape[axis] for axis in sweep.order[:-1]], walked
                )
                lengths.append(sweep.shape[-1])
                strides = [[*each, full[-1]] for each, full in zip(strides, walked, strict=True)]
        *outer, rows, columns = [1] * (2 - len(lengths)) + lengths
        for (slot, source), spec, each in zip(self._bindings.items(), specs, strides, strict=True):
            port = port_on_grid(source, 0, spec.dtype.itemsize, each)
            self._values[slot] = _Value(port, spec.dtype, False)
        self._by_rows = sweep.role is Role.ROWS
        self._widest = max(x.dtype.itemsize for call in calls for x in (*call.inputs, call.output))
        self.grid = self._choose_blocks(tuple(outer), rows, columns, calls)

    def _walk(self, slot: int, spec: Spec, order: Shape) -> Shape:
        if slot >= 0 and spec.ndim < len(self._shape):  # a reduction that dropped its axes
            strides = spec.strides + (0,) * (len(self._shape) - spec.ndim)
        else:
            strides = broadcast_strides(spec, len(self._shape))
        return tuple(strides[axis] for axis in order)

    def _lay_out_fold(self, call: Call, itemsize: int) -> tuple[list[int], list[list[int]]]:
        folding = fold_shape(call)
        assert folding is not None
        rows, depth, columns = folding
        result = call.output.dtype.itemsize
        if rows == columns == 1:  # row stride 0: the grid counts pairwise leaves as rows
            return [depth], [[itemsize], [0]]
        if columns == 1:
            return [rows, depth], [[depth * itemsize, itemsize], [result, 0]]
        self._depth, self._depth_stride = depth, columns * itemsize
        return [rows, columns], [[depth * columns * itemsize, itemsize], [columns * result, result]]

    def _choose_blocks(self, outer: Shape, rows: int, columns: int, calls: Sequence[Call]) -> Grid:
        nbytes = sum(self.group.spec(slot).nbytes for slot in self._bindings)
        prefetch = nbytes > _PREFETCH_BYTES and len(calls) >= _PREFETCH_CALLS
        size = _BLOCK_BYTES // self._widest // (2 if prefetch else 1)
        if len(calls) == 1:  # nothing passes through the cache, so only the calls' overhead counts
            size *= 4
        folds = [call for call in calls if call.op.kind is Kind.REDUCTION]
        if self._depth:
            # Wide blocks read memory fastest, but threads need at least two to share.
            across = columns if rows > 1 or columns < 256 else -(-columns // 2)
            return Grid(
                outer, rows, columns, max(size // (columns * self._depth), 1), min(across, size)
            )
        in_one_run = self._by_rows or any(map(is_sequential, folds))
        if folds and rows == 1 and columns > size and not in_one_run:
            halvings = ((columns - 1) // size).bit_length()
            return Grid((), 2**halvings, columns, 1, (columns >> halvings) + 16, halvings)
        across = columns if folds else min(columns, size)
        ports = [value.port for value in self._values.values()]
        if not folds and any(0 < abs(x.row_stride) < abs(x.column_stride) for x in ports):
            across = min(columns, max(_TILE_COLUMNS, size // rows))
        return Grid(outer, rows, columns, max(min(size // across, rows), 1), across, 0, prefetch)

    def _register(self, dtype: DType, narrow: bool, until: int) -> _Value:
        """Scratch memory for a block, up to and including the op at `until`."""
        itemsize, across = dtype.itemsize, 1 if narrow else self.grid.block_columns
        # The gap keeps NumPy from taking neighbours to overlap, and cache sets from clashing.
        size = self.grid.block_rows * across * itemsize // 64 * 64 + 192
        if not self._free[size]:
            self._free[size].append(self._scratch_bytes)
            self._scratch_bytes += size
        offset = self._free[size].pop()
        self._held[until].append((size, offset))
        port = Port(at.SCRATCH, offset, itemsize, across * itemsize, 0 if narrow else itemsize)
        return _Value(port, dtype, narrow)

    def _result(self, slot: int, narrow: bool) -> _Value:
        if slot in self._bindings:
            self._values[slot] = attrs.evolve(self._values[slot], narrow=narrow)
        else:
            dtype = self.group.spec(slot).dtype
            self._values[slot] = self._register(dtype, narrow, self._last_uses[slot])
        return self._values[slot]

    def _emit(
        self,
        operands: Sequence[_Value],
        results: Sequence[_Value],
        loop_for: Callable[[list[StrideKind]], Loop | None] | None = None,
    ) -> None:
        """Add a copy, or a call of the loop for operands that move as these do."""
        ports, grid, count = [x.port for x in (*operands, *results)], self.grid, len(operands)
        if results[0].narrow:
            extent, walks = at.DOWN, [Access(port, port.row_stride) for port in ports]
        else:
            whole_rows = grid.block_columns == grid.columns
            flat = whole_rows and all(x.row_stride == x.column_stride * grid.columns for x in ports)
            extent = at.FLAT if flat or grid.block_rows == 1 else at.EACH_ROW
            walks = [Access(port, port.column_stride, port.row_stride) for port in ports]
        # NumPy's loops choose a code path by their strides, so pass the ones that NumPy would:
        # the itemsize for a result, even of one element, and 0 for an operand of one element.
        walks[count:] = [each._replace(step=each.port.itemsize) for each in walks[count:]]
        if grid.columns == 1:
            walks[:count] = [each._replace(step=0) for each in walks[:count]]
        kinds = [StrideKind.of(x.step, x.port.itemsize) for x in walks[:count]]
        loop = loop_for and loop_for(kinds)
        opcode, core = at.COPY if loop is None else at.CALL, (ports[0].itemsize, 0, 0)
        self.table_rows.append(Row(opcode, extent, walks, loop, core=core))

    def _operand(self, slot: int, dtype: DType, narrow: bool) -> _Value:
        """`_fetch` a value, and keep the copy for its later readers if scratch memory allows."""
        key = slot, dtype, narrow
        if key not in self._forms:
            has_room = len(self._held) < _MAX_KEPT and self._scratch_bytes < _MAX_KEPT_BYTES
            until = self._last_uses[slot] if has_room else self._now
            value = self._fetch(self._values[slot], dtype, narrow, until)
            if until == self._now:
                return value
            self._forms[key] = value
        return self._forms[key]

    def _fetch(self, value: _Value, dtype: DType, narrow: bool, until: int) -> _Value:
        """`value` as a loop should see it: of `dtype`, and in unit steps or none."""
        port, grid = value.port, self.grid
        step = port.row_stride if narrow else port.column_stride
        if value.dtype != dtype:
            # What is the same all along a row is converted once for the row.
            converted = self._register(dtype, narrow or not step, until)
            self._convert(value, converted)
            if converted.narrow and not port.row_stride:
                converted = _Value(converted.port._replace(row_stride=0), dtype, False)
            return self._fetch(converted, dtype, narrow, until)
        flat = narrow or grid.block_rows == 1 or port.row_stride == step * grid.columns
        if step in (port.itemsize, 0) and (flat or grid.columns >= _SHORT_ROW):
            return value
        copy = self._register(dtype, narrow, until)
        self._emit([value], [copy])
        return copy

    def _convert(self, value: _Value, result: _Value) -> None:
        if value.dtype == result.dtype:
            self._emit([value], [result])
        else:
            value = self._fetch(value, value.dtype, result.narrow, self._now)
            dtypes = value.dtype, result.dtype
            self._emit([value], [result], lambda kinds: conversion(*dtypes, *kinds))

    def _is_narrow(self, call: Call) -> bool:
        return self._by_rows and call.output.shape != self._shape

    def _map(self, call: Call, slots: Sequence[int]) -> None:
        result = self._result(self._now, narrow := self._is_narrow(call))
        if call.op.kind is Kind.CAST:
            self._convert(self._values[slots[0]], result)
            return
        loop = numpy_loop(call.op.ufunc, tuple(spec.dtype for spec in call.inputs))
        assert loop is not None
        operands = [self._operand(*pair, narrow) for pair in zip(slots, loop.dtypes, strict=False)]
        self._emit(operands, [result], lambda kinds: loop)

    def _compile(self, run: range) -> None:
        narrow = self._is_narrow(self.group.instructions[run[0]][0])
        slots = _operands_of(self.group, run)
        dtypes = [self.group.spec(slot).dtype for slot in slots]
        terms = dict(zip(slots, map(operand, range(len(slots)), dtypes), strict=True))
        for slot in run:
            call, reads = self.group.instructions[slot]
            terms[slot] = term_of(call, [terms[each] for each in reads])
        kept = [slot for slot in run if slot in self._bindings or slot in self._last_uses]
        results = [self._result(slot, narrow) for slot in kept]
        long_rows = self.grid.columns >= _SHORT_ROW and not narrow  # the loop reads those in place
        operands = [
            self._values[slot] if long_rows else self._operand(slot, dtype, narrow)
            for slot, dtype in zip(slots, dtypes, strict=True)
        ]
        self._emit(operands, results, partial(compile_loop, dtypes, [terms[x] for x in kept]))

    def _reduce(self, call: Call, slot: int) -> None:
        ufunc, dtype = call.op.ufunc, call.output.dtype
        assert ufunc is not None
        loop = numpy_loop(ufunc, (dtype, dtype))
        result = self._result(self._now, narrow=not self._depth)
        value = self._values[slot]
        if value.dtype != dtype:
            value = self._operand(slot, dtype, narrow=False)
        total = result.port
        if self.grid.halvings:
            total = Port(len(self._bindings), self.temporary_bytes, dtype.itemsize, dtype.itemsize)
            self.temporary_bytes += -(-self.grid.rows * dtype.itemsize // 64) * 64
            self._join_leaves(ufunc, total, result)
        # As NumPy does: start from the identity or, if there is none, from the first element.
        first, skip = value.port, int(ufunc.identity is None)
        if not skip:
            first = immediate(ufunc.identity, dtype)
        self._emit([_Value(first, dtype, False)], [attrs.evolve(result, port=total)])
        rest = value.port._replace(
            offset=value.port.offset + skip * (self._depth_stride or dtype.itemsize)
        )
        operands = [
            Access(port, port.column_stride, port.row_stride) for port in (total, rest, total)
        ]
        if self._depth:
            fold = {"depth": self._depth - skip, "depth_stride": self._depth_stride}
        else:
            fold = {"skip": skip}
        in_line = bool(self._depth) or self.grid.columns < _SHORT_SUM
        in_line = in_line and rest.column_stride == dtype.itemsize
        opcode = at.SUM if in_line and ufunc is np.add and dtype.kind == "f" else at.CALL
        self.table_rows.append(Row(opcode, at.EACH_ROW, operands, loop, **fold))  # type: ignore[arg-type]

    def _join_leaves(self, ufunc: np.ufunc, leaves: Port, result: _Value) -> None:
        """Combine the blocks' totals pairwise, as NumPy's own recursion would."""
        dtype, size = result.dtype, result.dtype.itemsize

        def call(function: np.ufunc, count: int, *operands: Access) -> None:
            loop = numpy_loop(function, (dtype, dtype))
            self.ending.append(Row(at.CALL, at.FIXED, operands, loop, skip=count))

        for level in range(self.grid.halvings):
            count, gap = self.grid.rows >> (level + 1), size << level
            left = Access(leaves, 2 * gap)
            right = Access(leaves._replace(offset=leaves.offset + gap), 2 * gap)
            call(ufunc, count, left, right, left if count > 1 else Access(result.port, size))
        if ufunc.identity is None and dtype.kind == "f":
            # Whether the greatest of 0.0 and -0.0 has a sign depends on the order of comparing.
            flag, zero = Access(Port(at.SCRATCH, 0, 1), 1), Access(Port(at.IMMEDIATE, 0, size), 0)
            call(np.equal, 1, Access(result.port, 0), zero, flag)
            self.ending.append(Row(at.GUARD, at.FIXED, [flag], skip=1, core=(1, 0, 0)))
