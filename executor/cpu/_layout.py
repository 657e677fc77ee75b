"""The layout of a table: the words that `_table` writes and `_native` reads.

A table is a header, a record for each buffer, the bindings, the schedule and the stages. A stage
walks `outer axes x rows x columns` in blocks, and runs its instructions on each block. An
instruction's operands are ports, which move with the block.
"""

# Header. The `_AT` words are offsets into the table.
BUFFERS, BINDINGS, STEPS, BINDINGS_AT, SCHEDULE_AT, HEADER = range(6)

# Buffer record, followed by the shape and then the strides.
ITEMSIZE, DTYPE_KIND, WRITTEN, NDIM, BUFFER = range(5)

# A binding is (buffer, byte offset). A step of the schedule is (stage's offset, first binding).

# Stage, followed by the lengths of its outer axes, its ports and its instructions.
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
    STREAMS,  # how many of the first ports are prefetched
    INSTRUCTIONS,
    DIRECT,  # one block, no outer axes or immediates, and one call of a loop for each instruction
    STAGE,
) = range(13)

# Who shares a stage with its runner.
NOBODY, CREW, BLAS_THREADS = range(3)

# Port, followed by its strides on the outer axes.
SOURCE, OFFSET, ROW_STRIDE, COLUMN_STRIDE, PREFETCH_AHEAD, PREFETCH_LINES, PORT = range(7)
SCRATCH = -1  # a SOURCE that is not a binding: OFFSET is into the thread's scratch memory
IMMEDIATE = -2  # OFFSET is the value itself

# Instruction.
MAX_OPERANDS = 24
OPCODE, LOOP, CONTEXT, AUXILIARY, EXTENT, SKIP, DEPTH, DEPTH_STRIDE, OPERANDS, CORE = range(10)
OPERAND_PORTS = CORE + 3
ROW_STEPS = OPERAND_PORTS + MAX_OPERANDS
STEPS_AT = ROW_STEPS + MAX_OPERANDS  # the strides as NumPy's loops take them; a product has nine
INSTRUCTION = STEPS_AT + MAX_OPERANDS

# Opcodes.
CALL = 0  # a NumPy loop, DEPTH times over, with its second operand moving by DEPTH_STRIDE
COPY = 1  # from the first operand to the second; CORE is the itemsize
GUARD = 2  # give up on the table if any byte of the operand is set
SUM = 3  # the CALL of a float sum, done in line: along short runs, or of whole runs

# Extents: how an instruction covers a block of r rows and c columns.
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

# The board through which a leader shares a stage with the crew, followed by a seat for each thread.
(
    TAKEN,
    ROUND,  # odd while a stage is on offer
    INSIDE,
    FAILED,
    SHARED_STAGE,
    SHARED_BINDINGS,
    SEATED,  # how many threads the stage is divided among
    DISMISSED,
    ACQUIRE,  # the addresses of CPython's lock functions, which need no GIL
    RELEASE,
    NAP,  # a lock that is never released
    BLAS_RUN,  # the addresses of OpenBLAS's functions to run ours on its threads and count them
    BLAS_COUNT,
    VISIT,  # and of the function that we give it
    WHICH_CORE,  # the address of `sched_getcpu`, where there is one
    LEADER_CORE,
    RUN_BLOCKS,
    NDARRAY,  # the type
    BOARD,
) = range(19)
ASLEEP, ALARM, WORKSPACE, OWN_BOARD, NEXT_BLOCK = range(5)
SEAT = 16  # words, so that seats share no cache line; seat 0 is the leader's

# What running a table returns. Only the first is false.
DONE, GAVE_UP, MISMATCH = range(3)
