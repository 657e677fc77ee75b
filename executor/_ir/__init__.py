"""What is computed: specs, ops, calls and programs, and their plain NumPy form."""

from . import _memory
from ._call import COPY_BYTES, HAND_OFF_NS, PYTHON_CALL_NS, Call, stand_in, view_offset
from ._device import (
    CPU,
    DLPACK_CUDA,
    Device,
    DeviceLike,
    Host,
    Usage,
    device_caches,
    enlist,
    find_device,
    holds_devices,
    known_devices,
    serving,
    unregistered,
)
from ._graph import BareGraph, GraphBuilder, live_slots, pruned
from ._lowerings import Box, Boxes, Lines, framed
from ._matmul import split_product
from ._memory import allocate, allocator, arena_allocator
from ._op import (
    MAPS,
    MAX_AXES,
    Axis,
    AxisFromEnd,
    Kind,
    Op,
    Params,
    Positive,
    Signed,
    register,
    registry,
)
from ._plain import conform, plain_form
from ._program import Body, Halt, Instruction, Program, assign, count_owners, flatten
from ._spec import (
    UNKNOWN,
    Array,
    DType,
    Shape,
    Spec,
    broadcast_strides,
    dense_strides,
    placed,
    span,
    spec_following,
    spec_like,
    spec_of,
    spec_of_parts,
)
from ._steps import ARITHMETIC, LENGTH, PART, ParamItems, SizeExpr, Step, find, substitute
