"""The layout of a table: the words that `_table` writes and `_native` reads.

A table is a header, a record for each buffer, the bindings, the schedule and the stages. A stage
walks a grid of `outer axes x rows x columns` in blocks, and runs its table rows on each block. A
table row is one loop call or copy. Its operands are ports: addresses that move with the block.

A plain "row" is one of the grid's. The last name of each `range` below is its record's length.
"""

# Header. The `_AT` words are offsets into the table.
BUFFERS, BINDINGS, STEPS, BINDINGS_AT, SCHEDULE_AT, HEADER = range(6)

# Buffer record, followed by the shape and then the strides.
ITEMSIZE, DTYPE_KIND, WRITTEN, NDIM, BUFFER = range(5)

# A binding is (buffer, byte offset). A step of the schedule is (stage's offset, first binding).

# Stage, followed by the lengths of its outer axes, its ports and its table rows.
(
    BLOCKS,
    SHARING,
    HALVINGS,  # if not 0, block i is leaf i of NumPy's pairwise tree over the columns, and row i
    ROWS,
    COLUMNS,
    BLOCK_ROWS,
    BLOCK_COLUMNS,
    OUTER_AXES,
    PORTS,
    PREFETCHED,  # how many of the first ports are prefetched
    TABLE_ROWS,
    DIRECT,  # one block, no outer axes or immediates, and one call of a loop for each table row
    STAGE,
) = range(13)

# Which threads help the caller to run a stage.
NOBODY, POOL, BLAS_THREADS = range(3)

# Port, followed by its strides on the outer axes.
SOURCE, OFFSET, ROW_STRIDE, COLUMN_STRIDE, PREFETCH_AHEAD, PREFETCH_LINES, PORT = range(7)
SCRATCH = -1  # a SOURCE that is not a binding: OFFSET is into the thread's scratch memory
IMMEDIATE = -2  # OFFSET is the value itself

# Table row.
MAX_OPERANDS = 24
OPCODE, LOOP, CONTEXT, AUXILIARY, EXTENT, SKIP, DEPTH, DEPTH_STRIDE, OPERANDS, CORE = range(10)
OPERAND_PORTS = CORE + 3
ROW_STEPS = OPERAND_PORTS + MAX_OPERANDS
STEPS_AT = ROW_STEPS + MAX_OPERANDS  # the strides as NumPy's loops take them; a product has nine
TABLE_ROW = STEPS_AT + MAX_OPERANDS

# Opcodes.
CALL = 0  # a NumPy loop, DEPTH times over, with its second operand moving by DEPTH_STRIDE
COPY = 1  # from the first operand to the second; CORE is the itemsize
GUARD = 2  # give up on the table if any byte of the operand is set
SUM = 3  # a float sum that `_native` adds itself: along short rows, or down an outer axis

# Extents: how a table row covers a block of r rows and c columns.
EACH_ROW = 0  # r runs of c - SKIP elements
FLAT = 1  # one run of r * c
DOWN = 2  # one run of r
FIXED = 3  # one run of SKIP
STRIP = 4  # one product, of r rows of the left matrix

# A thread's workspace, in bytes: a call's arguments, the ports' addresses, then scratch memory.
MAX_PORTS = 1000
PORTS_AT = 16 * MAX_OPERANDS + 64
SCRATCH_AT = 8704
SCRATCH_BYTES = 2**22 - 2**16  # from 4 MiB on, NumPy would ask for huge pages

# The state that a caller shares with the pool's threads, followed by a slot for each thread.
(
    BUSY,  # a caller is using the pool
    ROUND,  # odd while threads may join the shared stage
    ACTIVE,  # how many pool threads have joined it and not yet left
    FAILED,
    SHARED_STAGE,
    SHARED_BINDINGS,
    THREADS,  # how many threads the stage is divided among
    STOPPED,
    ACQUIRE,  # the addresses of CPython's lock functions, which need no GIL
    RELEASE,
    SLEEP_LOCK,  # never released, so a timed wait for it is a sleep
    BLAS_RUN,  # the addresses of OpenBLAS's functions to run ours on its threads and count them
    BLAS_COUNT,
    WHICH_CORE,  # the address of `sched_getcpu`, where there is one
    CALLER_CORE,
    RUN_BLOCKS,  # the addresses of `_native`'s own exports
    RUN_CHUNKS,
    WAKE,
    NDARRAY,  # the address of the type `np.ndarray`
    STATE,
) = range(20)
ASLEEP, WAKE_LOCK, WORKSPACE, SLOT_STATE, NEXT_BLOCK = range(5)
SLOT = 16  # words, so that slots share no cache line; slot 0 is the caller's
