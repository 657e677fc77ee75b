"""Compiled code that walks a table without the GIL.

Everything here takes raw addresses. `_table` proves that a table stays inside buffers of given
layouts, and `_bind` checks each array against those layouts before anything is touched.

Only `_building` imports this, in a process of its own. `EXPORTS` become C functions.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from . import _layout as at

# NumPy 2's and CPython's C structures, from the end of an object's header.
_HEAD = object.__basicsize__
_TUPLE_ITEMS = tuple.__basicsize__
_DATA, _NDIM, _SHAPE, _STRIDES, _DTYPE, _FLAGS = (_HEAD + 8 * i for i in (0, 1, 2, 3, 5, 6))
_KIND, _ELSIZE = _HEAD + 8, _HEAD + 24
_ALIGNED, _WRITEABLE = 0x100, 0x400

_SPINS = 200_000  # about 100 us, which is twice what it takes to wake a pool thread
_IDLE_MICROSECONDS = 1_000_000
_CHUNKS = 32  # in each thread's share of a stage, so that an idle thread can take some over

_SHORT_RUN = 12  # shorter runs are copied a column at a time
_WIDE_SUM = 32  # columns, from which vectors beat keeping four sums in registers
_LEVELS = 128  # summed per pass of a narrow sum: few enough to stay in cache for all its columns

_WORD = ir.IntType(64)
_INT = numba.int64


def _operation(arity: int, emit: Callable[..., Any]) -> Any:
    """A Numba function of `arity` integers, for which `emit(builder, *values)` writes the code."""

    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        result = emit(builder, *values)
        if result.type == ir.VoidType():
            return _WORD(0)
        return result if result.type == _WORD else builder.sext(result, _WORD)

    typed = _INT(*[_INT] * arity), lower
    typers = {
        1: lambda context, a: typed,
        2: lambda context, a, b: typed,
        3: lambda context, a, b, c: typed,
        4: lambda context, a, b, c, d: typed,
        5: lambda context, a, b, c, d, e: typed,
        6: lambda context, a, b, c, d, e, f: typed,
    }
    return intrinsic(typers[arity])


def _pointer(builder: Any, address: Any, bits: int = 64) -> Any:
    return builder.inttoptr(address, ir.IntType(bits).as_pointer())


def _access(bits: int) -> tuple[Any, Any]:
    def narrow(builder: Any, value: Any) -> Any:
        return value if bits == 64 else builder.trunc(value, ir.IntType(bits))

    return (
        _operation(1, lambda b, address: b.load(_pointer(b, address, bits))),
        _operation(2, lambda b, to, value: b.store(narrow(b, value), _pointer(b, to, bits))),
    )


def _call_address(builder: Any, address: Any, *values: Any) -> Any:
    function = ir.FunctionType(ir.IntType(32), [_WORD] * len(values))
    return builder.call(builder.inttoptr(address, function.as_pointer()), values)


(_load8, _store8), (_load16, _store16) = _access(8), _access(16)
(_load32, _store32), (_load, _store) = _access(32), _access(64)
_peek = _operation(1, lambda b, address: b.load_atomic(_pointer(b, address), "seq_cst", 8))
_add = _operation(2, lambda b, to, value: b.atomic_rmw("add", _pointer(b, to), value, "seq_cst"))
_swap = _operation(2, lambda b, to, value: b.atomic_rmw("xchg", _pointer(b, to), value, "seq_cst"))
_call0, _call1, _call2, _call3, _call4, _call5 = (_operation(n, _call_address) for n in range(1, 7))


def _compiled(arity: int, compiler: Any = numba.njit, **options: Any) -> Callable[[Any], Any]:
    return compiler(_INT(*[_INT] * arity), error_model="numpy", **options)  # type: ignore[no-any-return]


_malloc = numba.types.ExternalFunction("malloc", _INT(_INT))
_free = numba.types.ExternalFunction("free", numba.void(_INT))


def _word_at(builder: Any, record: Any, index: Any) -> Any:
    return builder.load(_pointer(builder, builder.add(record, builder.shl(index, _WORD(3)))))


def _emit_prefetch(builder: Any, address: Any) -> Any:
    pointer, small = _pointer(builder, address, 8), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, small, small, small])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], signature)
    return builder.call(prefetch, [pointer, small(0), small(2), small(1)])  # read, to L2, data


def _emit_move(builder: Any, to: Any, source: Any, nbytes: Any) -> Any:
    cgutils.raw_memmove(builder, _pointer(builder, to, 8), _pointer(builder, source, 8), nbytes, 1)
    return nbytes


_word, _prefetch = _operation(2, _word_at), _operation(1, _emit_prefetch)
_move = _operation(3, _emit_move)


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _copy_items(load: Any, store: Any, size: int, source: int, step: int, to: int, n: int) -> None:
    if step == 0:
        value = load(source)
        for index in range(n):
            store(to + index * size, value)
    else:
        for index in range(n):
            store(to + index * size, load(source + index * step))


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _copy_down(load: Any, store: Any, source: int, down: int, to: int, gap: int, n: int) -> None:
    for index in range(n):
        store(to + index * gap, load(source + index * down))


@_compiled(5)
def _copy(table_row: int, source: int, to: int, runs: int, n: int) -> int:
    size, step = _word(table_row, at.CORE), _word(table_row, at.STEPS_AT)
    down, gap = _word(table_row, at.ROW_STEPS), _word(table_row, at.ROW_STEPS + 1)
    if n < min(runs, _SHORT_RUN) and (size == 4 or size == 8):
        for index in range(n):
            column = source + index * step
            if size == 4:
                _copy_down(_load32, _store32, column, down, to + 4 * index, gap, runs)
            else:
                _copy_down(_load, _store, column, down, to + 8 * index, gap, runs)
        return 0
    for _ in range(runs):
        if step == size:
            _move(to, source, n * size)
        elif size == 4:
            _copy_items(_load32, _store32, 4, source, step, to, n)
        elif size == 8:
            _copy_items(_load, _store, 8, source, step, to, n)
        elif size == 1:
            _copy_items(_load8, _store8, 1, source, step, to, n)
        elif size == 2:
            _copy_items(_load16, _store16, 2, source, step, to, n)
        else:
            for index in range(n):
                _store(to + 16 * index, _load(source + index * step))
                _store(to + 16 * index + 8, _load(source + index * step + 8))
        source += down
        to += gap
    return 0


def _pointer_to(item: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda context, address: (numba.types.CPointer(item)(_INT), lower))


_floats, _doubles = _pointer_to(numba.float32), _pointer_to(numba.float64)


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _sum_along(items: Any, table_row: int, total: int, source: int, runs: int, n: int) -> None:
    """NumPy's pairwise sum of under 16 numbers: the first eight as a tree, the rest in turn."""
    gap, down = _word(table_row, at.ROW_STEPS), _word(table_row, at.ROW_STEPS + 1)
    for run in range(runs):
        x, first = items(source + run * down), 1
        partial = x[0]
        if n >= 8:
            partial, first = ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])), 8
        while first < n:
            partial += x[first]
            first += 1
        items(total + run * gap)[0] += partial


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _sum_narrow(items: Any, sums: Any, top: int, depth: int, stride: int, n: int) -> None:
    """Add the levels in turn, four columns at a time. A short group repeats its last column."""
    for first in range(0, depth, _LEVELS):
        for i in range(0, n, 4):
            j, k, m = min(i + 1, n - 1), min(i + 2, n - 1), min(i + 3, n - 1)
            a, b, c, d = sums[i], sums[j], sums[k], sums[m]
            for level in range(first, min(first + _LEVELS, depth)):
                x = items(top + level * stride)
                a, b, c, d = a + x[i], b + x[j], c + x[k], d + x[m]
            sums[i], sums[j], sums[k], sums[m] = a, b, c, d


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _sum_wide(items: Any, sums: Any, top: int, depth: int, stride: int, n: int) -> None:
    """Add the levels in turn, four on each pass over the sums."""
    for level in range(0, depth - 3, 4):
        start = top + level * stride
        a, b = items(start), items(start + stride)
        c, d = items(start + 2 * stride), items(start + 3 * stride)
        for i in range(n):
            sums[i] = sums[i] + a[i] + b[i] + c[i] + d[i]
    for level in range(depth & ~3, depth):
        a = items(top + level * stride)
        for i in range(n):
            sums[i] += a[i]


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _sum_down(items: Any, table_row: int, total: int, source: int, runs: int, n: int) -> None:
    depth, stride = _word(table_row, at.DEPTH), _word(table_row, at.DEPTH_STRIDE)
    for run in range(runs):
        sums = items(total + run * _word(table_row, at.ROW_STEPS))
        top = source + run * _word(table_row, at.ROW_STEPS + 1)
        if n >= _WIDE_SUM:
            _sum_wide(items, sums, top, depth, stride, n)
        else:
            _sum_narrow(items, sums, top, depth, stride, n)


@_compiled(5)
def _sum(table_row: int, total: int, source: int, runs: int, n: int) -> int:
    single = _word(table_row, at.STEPS_AT + 1) == 4
    if _word(table_row, at.DEPTH_STRIDE):
        if single:
            _sum_down(_floats, table_row, total, source, runs, n)
        else:
            _sum_down(_doubles, table_row, total, source, runs, n)
    elif single:
        _sum_along(_floats, table_row, total, source, runs, n)
    else:
        _sum_along(_doubles, table_row, total, source, runs, n)
    return 0


@_compiled(4, forceinline=True)
def _execute(table_row: int, workspace: int, rows: int, columns: int) -> int:
    """Run one table row on the current block. Returns 0 unless the table must be given up."""
    extent, runs = _word(table_row, at.EXTENT), 1
    if extent == at.FLAT:
        n = rows * columns
    elif extent == at.EACH_ROW:
        runs, n = rows, columns - _word(table_row, at.SKIP)
    else:
        n = rows if extent == at.DOWN else _word(table_row, at.SKIP)
    operands, opcode = _word(table_row, at.OPERANDS), _word(table_row, at.OPCODE)
    for index in range(operands):
        port = _word(table_row, at.OPERAND_PORTS + index)
        _store(workspace + 8 * index, _word(workspace + at.PORTS_AT, port))
    if opcode == at.COPY:
        return _copy(table_row, _word(workspace, 0), _word(workspace, 1), runs, n)  # type: ignore[no-any-return]
    if opcode == at.SUM:
        return _sum(table_row, _word(workspace, 0), _word(workspace, 1), runs, n)  # type: ignore[no-any-return]
    if opcode == at.GUARD:
        flags, seen = _word(workspace, 0), 0
        for index in range(n):
            seen |= _load8(flags + index)
        return seen
    lengths = workspace + 8 * at.MAX_OPERANDS
    _store(lengths, n)
    for index in range(3):
        _store(lengths + 8 + 8 * index, _word(table_row, at.CORE + index))
    if extent == at.STRIP:
        _store(lengths + 8, rows)
    loop, context = _word(table_row, at.LOOP), _word(table_row, at.CONTEXT)
    auxiliary, steps = _word(table_row, at.AUXILIARY), table_row + 8 * at.STEPS_AT
    # Some loops advance the pointers that they are given, so each call gets a fresh copy.
    arguments = lengths + 32
    for run in range(runs):
        for level in range(_word(table_row, at.DEPTH)):
            for index in range(operands):
                address = _word(workspace, index) + run * _word(table_row, at.ROW_STEPS + index)
                _store(arguments + 8 * index, address)
            _store(arguments + 8, _word(arguments, 1) + level * _word(table_row, at.DEPTH_STRIDE))
            if _call5(loop, context, arguments, lengths, steps, auxiliary):
                return 1
    return 0


@_compiled(5, numba.cfunc)  # called by address, or Numba would compile it again in every caller
def run_blocks(stage: int, bindings: int, workspace: int, first: int, stop: int) -> int:
    all_rows, all_columns = _word(stage, at.ROWS), _word(stage, at.COLUMNS)
    block_rows, block_columns = _word(stage, at.BLOCK_ROWS), _word(stage, at.BLOCK_COLUMNS)
    halvings, axes = _word(stage, at.HALVINGS), _word(stage, at.OUTER_AXES)
    ports, port_bytes = stage + 8 * (at.STAGE + axes), 8 * (at.PORT + axes)
    table_rows = ports + port_bytes * _word(stage, at.PORTS)
    for block in range(first, stop):
        outer = row = column = 0
        if halvings:
            row, rows, columns = block, 1, all_columns
            for level in range(halvings - 1, -1, -1):
                half = (columns >> 4) << 3
                column, columns = (
                    (column + half, columns - half) if block >> level & 1 else (column, half)
                )
        else:
            if block:
                outer, column = divmod(block, (all_columns - 1) // block_columns + 1)
                outer, row = divmod(outer, (all_rows - 1) // block_rows + 1)
                row, column = row * block_rows, column * block_columns
            rows, columns = (
                min(block_rows, all_rows - row),
                min(block_columns, all_columns - column),
            )
        for index in range(_word(stage, at.PORTS)):
            port = ports + index * port_bytes
            source, address = _word(port, at.SOURCE), _word(port, at.OFFSET)
            if source == at.SCRATCH:
                address += workspace + at.SCRATCH_AT
            elif source == at.IMMEDIATE:
                address = port + 8 * at.OFFSET
            else:
                address += _word(bindings, source) + row * _word(port, at.ROW_STRIDE)
                address += column * _word(port, at.COLUMN_STRIDE)
            _store(workspace + at.PORTS_AT + 8 * index, address)
        for axis in range(axes - 1, -1, -1):
            outer, position = divmod(outer, _word(stage, at.STAGE + axis))
            for index in range(_word(stage, at.PORTS)):
                cell, port = workspace + at.PORTS_AT + 8 * index, ports + index * port_bytes
                _store(cell, _load(cell) + position * _word(port, at.PORT + axis))
        for index in range(_word(stage, at.TABLE_ROWS)):
            for fetched in range(_word(stage, at.PREFETCHED)):
                port = ports + fetched * port_bytes
                lines, ahead = _word(port, at.PREFETCH_LINES), _word(port, at.PREFETCH_AHEAD)
                ahead += _word(workspace + at.PORTS_AT, fetched) + index * lines * 64
                for line in range(lines):
                    _prefetch(ahead + 64 * line)
            if _execute(table_rows + 8 * at.TABLE_ROW * index, workspace, rows, columns):
                return 1
    return 0


@_compiled(3, forceinline=True)
def _run_direct(stage: int, bindings: int, workspace: int) -> int:
    """`run_blocks`, for one block whose table rows are each one call of a loop."""
    rows, columns = _word(stage, at.ROWS), _word(stage, at.COLUMNS)
    ports, lengths = stage + 8 * at.STAGE, workspace + 8 * at.MAX_OPERANDS
    table_row = ports + 8 * at.PORT * _word(stage, at.PORTS)
    for _ in range(_word(stage, at.TABLE_ROWS)):
        for index in range(_word(table_row, at.OPERANDS)):
            port = ports + 8 * at.PORT * _word(table_row, at.OPERAND_PORTS + index)
            source = _word(port, at.SOURCE)
            base = workspace + at.SCRATCH_AT if source < 0 else _word(bindings, source)
            _store(workspace + 8 * index, base + _word(port, at.OFFSET))
        _store(lengths, rows * columns if _word(table_row, at.EXTENT) == at.FLAT else rows)
        for index in range(3):
            _store(lengths + 8 + 8 * index, _word(table_row, at.CORE + index))
        loop, context = _word(table_row, at.LOOP), _word(table_row, at.CONTEXT)
        auxiliary, steps = _word(table_row, at.AUXILIARY), table_row + 8 * at.STEPS_AT
        if _call5(loop, context, workspace, lengths, steps, auxiliary):
            return 1
        table_row += 8 * at.TABLE_ROW
    return 0


@_compiled(1, numba.cfunc)
def run_chunks(slot: int) -> int:
    """Run this slot's share of the blocks, which its caches may still hold; then help others."""
    state, workspace = _word(slot, at.SLOT_STATE), _word(slot, at.WORKSPACE)
    stage, bindings = _word(state, at.SHARED_STAGE), _word(state, at.SHARED_BINDINGS)
    blocks, threads = _word(stage, at.BLOCKS), _word(state, at.THREADS)
    slots, chunk = state + 8 * at.STATE, blocks // (_CHUNKS * threads) + 1
    for turn in range(threads):
        owner = ((slot - slots) // (8 * at.SLOT) + turn) % threads
        start, stop = blocks * owner // threads, blocks * (owner + 1) // threads
        while True:
            first = start + _add(slots + 8 * (at.SLOT * owner + at.NEXT_BLOCK), chunk)
            if first >= stop:
                break
            end = min(first + chunk, stop)
            if _call5(_word(state, at.RUN_BLOCKS), stage, bindings, workspace, first, end):
                _swap(state + 8 * at.FAILED, 1)
    return 0


@_compiled(2, numba.cfunc)
def wake(state: int, helpers: int) -> int:
    for helper in range(1, helpers + 1):
        slot = state + 8 * (at.STATE + at.SLOT * helper)
        if _swap(slot + 8 * at.ASLEEP, 0):
            _call1(_word(state, at.RELEASE), _word(slot, at.WAKE_LOCK))
    return 0


@_compiled(2)
def _run_with_pool(state: int, helpers: int) -> int:
    """Run the shared stage with the pool threads that join before its chunks run out."""
    if _word(state, at.WHICH_CORE):
        _store(state + 8 * at.CALLER_CORE, _call0(_word(state, at.WHICH_CORE)))
    _add(state + 8 * at.ROUND, 1)
    _call2(_word(state, at.WAKE), state, helpers)
    _call1(_word(state, at.RUN_CHUNKS), state + 8 * at.STATE)
    _add(state + 8 * at.ROUND, 1)
    spins = 0
    while _peek(state + 8 * at.ACTIVE):
        spins += 1
        if spins > _SPINS:  # a pool thread was preempted in its chunk: sleep, to free a core
            _call3(_word(state, at.ACQUIRE), _word(state, at.SLEEP_LOCK), 20, 0)
    return 0


@_compiled(5)
def _share(state: int, helpers: int, stage: int, bindings: int, workspace: int) -> int:
    slots = state + 8 * at.STATE
    _store(slots + 8 * at.WORKSPACE, workspace)
    _store(state + 8 * at.SHARED_STAGE, stage)
    _store(state + 8 * at.SHARED_BINDINGS, bindings)
    _store(state + 8 * at.THREADS, helpers + 1)
    for helper in range(helpers + 1):
        _store(slots + 8 * (at.SLOT * helper + at.NEXT_BLOCK), 0)
    _store(state + 8 * at.FAILED, 0)
    threads = 0
    if _word(stage, at.SHARING) == at.BLAS_THREADS and _word(state, at.BLAS_RUN):
        threads = min(_call0(_word(state, at.BLAS_COUNT)), helpers + 1)
    if threads > 1:
        _call4(_word(state, at.BLAS_RUN), threads, _word(state, at.RUN_CHUNKS), slots, 8 * at.SLOT)
    else:
        _run_with_pool(state, helpers)
    failed: int = _peek(state + 8 * at.FAILED)
    _swap(state + 8 * at.BUSY, 0)
    return failed


@_compiled(2, numba.cfunc)
def serve(state: int, helper: int) -> int:
    """A pool thread's loop. Returns 0 if stopped or long idle, and 1 if on the caller's core."""
    slot, seen = state + 8 * (at.STATE + at.SLOT * helper), 0
    acquire, wake_lock = _word(state, at.ACQUIRE), _word(slot, at.WAKE_LOCK)
    while True:
        for _ in range(_SPINS):
            if _peek(state + 8 * at.ROUND) > seen:
                break
        else:
            _swap(slot + 8 * at.ASLEEP, 1)
            # A round that opened just before ASLEEP was set woke nobody, so look again.
            wanted = _peek(state + 8 * at.ROUND) > seen or _peek(state + 8 * at.STOPPED)
            if not _call3(acquire, wake_lock, 0 if wanted else _IDLE_MICROSECONDS, 0):
                if not _swap(slot + 8 * at.ASLEEP, 0):
                    _call3(acquire, wake_lock, -1, 0)  # a caller cleared ASLEEP: take its release
                elif not wanted:
                    return 0
        if _peek(state + 8 * at.STOPPED):
            return 0
        which_core = _word(state, at.WHICH_CORE)
        if seen and which_core and _call0(which_core) == _word(state, at.CALLER_CORE):
            return 1
        # Count this thread before reading ROUND, or the caller could close the round, see no
        # active thread, and free the buffers while this one starts on them.
        _add(state + 8 * at.ACTIVE, 1)
        seen = _peek(state + 8 * at.ROUND)
        if seen & 1 and helper < _word(state, at.THREADS):
            _call1(_word(state, at.RUN_CHUNKS), slot)
        _add(state + 8 * at.ACTIVE, -1)
        seen += seen & 1


@_compiled(4)
def _bind(table: int, arrays: int, ndarray: int, addresses: int) -> int:
    """Note where each array's data is. Returns 0 only if all are laid out as the table assumes."""
    if _load(arrays + _HEAD) != _word(table, at.BUFFERS):
        return 1
    record = table + 8 * at.HEADER
    for index in range(_word(table, at.BUFFERS)):
        array, ndim = _word(arrays + _TUPLE_ITEMS, index), _word(record, at.NDIM)
        if _load(array + _HEAD - 8) != ndarray or _load32(array + _NDIM) != ndim:
            return 1
        dtype, needed = _load(array + _DTYPE), _ALIGNED | _WRITEABLE * _word(record, at.WRITTEN)
        if (
            _load(dtype + _ELSIZE) != _word(record, at.ITEMSIZE)
            or _load8(dtype + _KIND) != _word(record, at.DTYPE_KIND)
            or _load32(array + _FLAGS) & needed != needed
        ):
            return 1
        for axis in range(ndim):
            length, stride = _word(record, at.BUFFER + axis), _word(record, at.BUFFER + ndim + axis)
            if _word(_load(array + _SHAPE), axis) != length:
                return 1
            if length > 1 and _word(_load(array + _STRIDES), axis) != stride:
                return 1
        _store(addresses + 8 * index, _load(array + _DATA))
        record += 8 * (at.BUFFER + 2 * ndim)
    return 0


@_compiled(5, forceinline=True)
def _run_steps(table: int, addresses: int, workspace: int, state: int, helpers: int) -> int:
    buffers, pairs = _word(table, at.BUFFERS), table + 8 * _word(table, at.BINDINGS_AT)
    for index in range(_word(table, at.BINDINGS)):
        base = _word(addresses, _word(pairs, 2 * index))
        _store(addresses + 8 * (buffers + index), base + _word(pairs, 2 * index + 1))
    schedule = table + 8 * _word(table, at.SCHEDULE_AT)
    for step in range(_word(table, at.STEPS)):
        stage = table + 8 * _word(schedule, 2 * step)
        bindings = addresses + 8 * (buffers + _word(schedule, 2 * step + 1))
        if _word(stage, at.DIRECT):
            failed = _run_direct(stage, bindings, workspace)
        elif helpers and _word(stage, at.SHARING) and not _swap(state + 8 * at.BUSY, 1):
            failed = _share(state, helpers, stage, bindings, workspace)
        else:
            blocks = _word(stage, at.BLOCKS)
            failed = _call5(_word(state, at.RUN_BLOCKS), stage, bindings, workspace, 0, blocks)
        if failed:
            return 1
    return 0


@_compiled(5, numba.cfunc)
def run(table: int, arrays: int, workspace: int, state: int, helpers: int) -> int:
    """Run a table on the tuple at `arrays`, with `helpers` pool threads. Returns 0 on success."""
    addresses = _malloc(8 * (_word(table, at.BUFFERS) + _word(table, at.BINDINGS)))
    if not addresses:
        return 1
    failed: int = _bind(table, arrays, _word(state, at.NDARRAY), addresses)
    if not failed:
        failed = _run_steps(table, addresses, workspace, state, helpers)
    _free(addresses)
    return failed


EXPORTS = run, run_blocks, wake, serve, run_chunks
