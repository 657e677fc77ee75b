"""An op applied to operands of given specs: its result's spec, its cost and its plain form."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from attrs import define, field
from numpy.lib.stride_tricks import as_strided

from ._device import Device
from ._lowerings import Lowering
from ._op import Op, Params
from ._program import Body
from ._spec import Array, Spec

HAND_OFF_NS = 110_000
"""About what it costs to wake a thread and hear back. Cheaper ops run on the caller."""


PYTHON_CALL_NS = 500
COPY_BYTES = 2**17  # copying this much takes about as long as queueing an op


@define(eq=False, repr=False)
class Call:
    """Never changed, except that a back end may speed up `fast_run`, and so make it `inline`."""

    op: Op
    attrs: Params
    inputs: tuple[Spec, ...]
    output: Spec
    run: Callable[..., Any]  # the plain path: arrays in, a value laid out as `output` out
    cost: float  # nanoseconds, roughly
    inline: bool  # cheap enough to run on the caller
    batchable: bool  # cannot fail, so it may be fused or dropped
    body: Body | None = None
    # For a call placed on a device: the same call on specs that name no device.
    device_free: "Call | None" = None
    device: Device | None = None  # the device whose `run` computes it, unless that is the host
    off_host: bool = False  # it involves such a device, so it may block and must use `run`
    lowering: Lowering | None = None
    nbytes: int = field(init=False)  # of the operands and the result, as `Spec.weight`
    fast_run: Callable[..., Any] = field(init=False)  # what a caller runs instead of `run`
    loops: bool = field(init=False)  # it has a loop, so it may be cancelled while it runs

    # For a body: each input slot that a large assignment writes to, and that assignment's slot.
    targets: dict[int, int] = field(init=False)

    @targets.default
    def _written_inputs(self) -> dict[int, int]:
        instructions = self.body.program.instructions if self.body else ()
        writes = (at for at, (call, _) in enumerate(instructions) if call.is_large_write)
        return {slot: at for at in writes if (slot := instructions[at][1][0]) < 0}

    @loops.default
    def _has_loop(self) -> bool:
        if self.body is not None:
            return any(call.loops for call, _ in self.body.program.instructions)
        return self.op.loops is not None and self.op.loops(**self.attrs)

    @fast_run.default
    def _first_fast_run(self) -> Callable[..., Any]:
        return self.run

    @nbytes.default
    def _total_bytes(self) -> int:
        return sum(spec.weight for spec in (*self.inputs, self.output))

    @property
    def has_user_code(self) -> bool:
        inner = self.body.program.instructions if self.body else ()
        return self.op.user_code or any(call.has_user_code for call, _ in inner)

    @property
    def overwrites(self) -> bool:
        """Whether `op.overwrite` can compute it, which leaves the operand's layout as it is."""
        if self.op.overwrite is None or self.off_host:
            return False
        return not self.output.known or self.inputs[0].strides == self.output.strides

    @property
    def is_large_write(self) -> bool:
        """Whether it is an assignment that would cost far more as a copy than in place."""
        return self.overwrites and self.lowering is None and self.output.nbytes > COPY_BYTES

    @property
    def nonblocking(self) -> bool:
        """Whether it only starts work on a device, and so takes no time to speak of."""
        return self.batchable and self.device is not None and self.device.prompt

    def __repr__(self) -> str:
        params = (f"{name}={value!r}" for name, value in self.attrs.items())
        return f"{self.op.name}({', '.join([*map(repr, self.inputs), *params])})"


@lru_cache(maxsize=1024)
def stand_in(spec: Spec) -> Array:
    """An array with `spec`'s strides and items of no bytes, so nothing can be read through it."""
    return as_strided(np.empty(1, np.dtype([])), spec.shape, spec.strides, writeable=False)


@lru_cache(maxsize=4096)
def view_offset(call: Call) -> int:
    """How many bytes into its operand a view starts."""
    if call.op.rule is not None:
        return int(call.op.rule(*call.inputs, **call.attrs)[1])
    base = stand_in(call.inputs[0])
    return int(call.run(base).ctypes.data - base.ctypes.data)
