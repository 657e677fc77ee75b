"""Calls that involve a device other than `cpu:0`: where they run, and running them there.

A device only ever sees a call's `local` twin, which is bound to specs that name no device.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from ._device import CPU, Device
from ._program import Body, Program, flatten
from ._residents import Resident, copies_of, note_use, transfer
from ._spec import Array, Spec, placed, spec_like, spec_of

if TYPE_CHECKING:
    from ._call import Call


def device_for(inputs: Sequence[Spec]) -> Device:
    """Where an op runs when it follows its operands."""
    return max((spec.device for spec in inputs), key=lambda each: each.precedence, default=CPU)


def local_spec(spec: Spec, device: Device) -> Spec:
    """An operand as `device` sees it: what has to be copied there arrives in C order."""
    stays = spec.device is device or (spec.device.is_host and device.is_host)
    return placed(spec, CPU) if stays else spec_of(spec.shape, spec.dtype)


def place(local: "Call", inputs: tuple[Spec, ...], bind: Callable[..., "Call"]) -> "Call":
    """The call that does what `local` does, on the device of `inputs`."""
    device = device_for(inputs)
    call = attrs.evolve(local, inputs=inputs, output=placed(local.output, device), local=local)
    if device.is_host:
        return call
    alone = Program(inputs, ((call, tuple(~at for at in range(len(inputs)))),), (0,))

    def run(*values: Any) -> Any:
        return run_on(device, alone, values)[0]

    def run_late(*values: Any) -> Any:
        specs = tuple(map(spec_like, values))
        if not all(spec.known for spec in specs):  # the components of a parallel value differ
            return run(*values)
        return bind(call.op, specs, tuple(call.attrs.items())).run(*values)

    known = all(spec.known for spec in inputs)
    call.run = call.quick = run if known else run_late
    call.site, call.away, call.inline = device if known else None, True, False
    return call


def run_on(device: Device, program: Program, inputs: Sequence[Any]) -> list[Any]:
    """Run calls that all have `device` as their site, after copying in what is elsewhere."""
    local, constants, outputs = _localized(program)
    small = device.min_kept_bytes
    buffers = [
        device.copy_in(value)
        if type(value) is np.ndarray and value.nbytes < small and value.flags.c_contiguous
        else transfer(value, device, keep=True).buffer
        for value in (*inputs, *constants)
    ]
    note_use(device)
    made = dict(zip(local.outputs, device.run(local, buffers), strict=True))
    results = [tuple(map(made.get, at)) if type(at) is tuple else made[at] for at in outputs]
    return list(map(Resident.of, results, map(program.spec, program.outputs)))


@lru_cache(maxsize=256)
def _localized(program: Program) -> tuple[Program, tuple[Array, ...], tuple[Any, ...]]:
    """What the device runs, its further inputs, and the slot or slots of each output."""
    instructions = tuple((call.local or call, slots) for call, slots in program.instructions)
    specs = {
        slot: spec
        for call, slots in instructions
        for slot, spec in zip(slots, call.inputs, strict=True)
    }
    inputs = tuple(specs[~at] for at in range(len(program.inputs)))
    local, constants, _ = flatten(Program(inputs, instructions, program.outputs))
    _keep_copies(constants)
    outputs: tuple[Any, ...] = local.outputs
    slots = [slot for at in outputs for slot in (at if type(at) is tuple else (at,))]
    return local._replace(outputs=tuple(dict.fromkeys(slots))), constants, outputs


def _keep_copies(constants: Sequence[Any]) -> None:
    for constant in constants:
        if type(constant) is np.ndarray:
            copies_of(constant)


class _Part(NamedTuple):
    """A run of a body's calls that are on one device."""

    compute: Callable[[Sequence[Any]], Sequence[Any]]
    members: list[int]
    feeds: list[int]
    results: list[int]
    dead: list[int]


def split_by_device(body: Body) -> Callable[..., Any]:
    """The plain form of a body that leaves the host: it runs in parts, a device at a time."""
    program = body.program
    parts = cache(partial(_parts, program))
    _keep_copies(body.constants)

    def run_part(part: _Part, values: list[Any]) -> None:
        try:
            outputs = part.compute([values[slot] for slot in part.feeds])
        except Exception as error:
            if len(part.members) == 1:
                if not _is_early_copy(*program.instructions[at := part.members[0]]):
                    body.halt(error, at, [values[slot] for slot in program.outputs])
                raise
        else:
            for slot, value in zip(part.results, outputs, strict=True):
                values[slot] = value
            return
        for at in part.members:  # to find the one to blame, and the writes that come before it
            run_part(_part(program, [at], [at], []), values)

    def run(*operands: Any) -> Any:
        values = program.slots(operands + body.constants)
        for part in parts():
            run_part(part, values)
            for slot in part.dead:
                values[slot] = None
        return body.pack([values[slot] for slot in program.outputs])

    return run


def _is_early_copy(call: "Call", slots: tuple[int, ...]) -> bool:
    """Implicit copies of a body's inputs are made first, so that they do not cut its runs."""
    return call.op.crosses and call.attrs.get("keep", False) and slots[0] < 0


def _parts(program: Program) -> list[_Part]:
    def group_of(at: int) -> object:
        call = program.instructions[at][0]
        alone = call.op.user_code or (call.away and call.site is None)  # and so never run twice
        return at if alone else call.site

    early = {at for at, each in enumerate(program.instructions) if _is_early_copy(*each)}
    rest = [at for at in range(len(program.instructions)) if at not in early]
    last_uses, parts = program.last_uses(), [_part(program, [at], [at], []) for at in sorted(early)]
    for _, run in groupby(rest, group_of):
        members = list(run)
        read = {slot for at in members for slot in program.instructions[at][1]}
        results = [at for at in members if last_uses.get(at, at) > members[-1]]
        dead = [slot for slot in read if last_uses[slot] <= members[-1]]
        parts.append(_part(program, members, results, dead))
    return parts


def _part(program: Program, members: list[int], results: list[int], dead: list[int]) -> _Part:
    part, feeds = program.extract(members, results)
    call = part.instructions[0][0]
    plain = call.away or any(program.spec(at).parts for at in results)
    compute: Callable[..., Any] = part.interpret if plain else partial(CPU.run, part)
    if call.site is not None:
        compute = partial(run_on, call.site, part)
    return _Part(compute, members, feeds, results, dead)
