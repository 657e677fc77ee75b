"""Calls that involve a device other than `cpu:0`: where they run, and running them there.

A device only ever sees a call's `device_free` form, which is bound to specs that name no device.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from .._base import keep_copies_of
from .._ir import (
    CPU,
    Array,
    Device,
    Program,
    Spec,
    flatten,
    holds_devices,
    placed,
    spec_like,
    spec_of,
)
from ._residents import Resident, buffer_on, note_use

if TYPE_CHECKING:
    from .._ir import Call


def device_for(inputs: Sequence[Spec]) -> Device:
    """Where an op runs when it follows its operands."""
    return max((spec.device for spec in inputs), key=lambda each: each.precedence, default=CPU)


def local_spec(spec: Spec, device: Device) -> Spec:
    """An operand as `device` sees it: what has to be copied there arrives in C order."""
    stays = spec.device is device or (spec.device.is_host and device.is_host)
    return placed(spec, CPU) if stays else spec_of(spec.shape, spec.dtype)


def place(local: "Call", inputs: tuple[Spec, ...], bind: Callable[..., "Call"]) -> "Call":
    """The call that does what `device_free` does, on the device of `inputs`."""
    device = device_for(inputs)
    call = attrs.evolve(
        local, inputs=inputs, output=placed(local.output, device), device_free=local
    )
    if device.is_host:
        return call
    copy = attrs.evolve(call)  # with `call`, its `run` would make a cycle that pins the device
    copy.fast_run = copy.run
    alone = Program.of(copy)

    def run(*values: Any) -> Any:
        return run_on(device, alone, values)[0]

    def run_late(*values: Any) -> Any:
        specs = tuple(map(spec_like, values))
        if not all(spec.known for spec in specs):  # the components of a parallel value differ
            return run(*values)
        return bind(local.op, specs, tuple(local.attrs.items())).run(*values)

    known = all(spec.known for spec in inputs)
    call.run = call.fast_run = run if known else run_late
    call.device, call.off_host, call.inline = device if known else None, True, False
    return call


def run_on(device: Device, program: Program, inputs: Sequence[Any]) -> list[Any]:
    """Run calls that all have `device` as their site, after copying in what is elsewhere."""
    local, constants, outputs = _localized(program)
    small = device.min_kept_bytes
    buffers = [
        device.copy_in(value)
        if type(value) is np.ndarray and value.nbytes < small and value.flags.c_contiguous
        else buffer_on(device, value, keep=True)
        for value in (*inputs, *constants)
    ]
    note_use(device)
    made = dict(zip(local.outputs, device.run(local, buffers), strict=True))
    results = [tuple(map(made.get, at)) if type(at) is tuple else made[at] for at in outputs]
    return list(map(Resident.of, results, map(program.spec, program.outputs)))


@holds_devices
@lru_cache(maxsize=256)
def _localized(program: Program) -> tuple[Program, tuple[Array, ...], tuple[Any, ...]]:
    """What the device runs, its further inputs, and the slot or slots of each output."""
    instructions = tuple((call.device_free or call, slots) for call, slots in program.instructions)
    specs = {
        slot: spec
        for call, slots in instructions
        for slot, spec in zip(slots, call.inputs, strict=True)
    }
    inputs = tuple(specs[~at] for at in range(len(program.inputs)))
    local, constants, _ = flatten(Program(inputs, instructions, program.outputs))
    keep_copies_of(constants)
    outputs: tuple[Any, ...] = local.outputs
    slots = [slot for at in outputs for slot in (at if type(at) is tuple else (at,))]
    return local._replace(outputs=tuple(dict.fromkeys(slots))), constants, outputs
