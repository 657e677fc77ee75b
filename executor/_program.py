"""`Program`: a pointer-free list of calls, which is what a device runs."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import attrs

from ._spec import Array, Spec, spec_of_parts

if TYPE_CHECKING:
    from ._call import Call

Instruction: TypeAlias = tuple["Call", tuple[int, ...]]
"""A call and the slots of its operands."""

Schedule: TypeAlias = list[tuple[int, Callable[..., Any], tuple[int, ...], list[int]]]


class Program(NamedTuple):
    """Slot `i` is the result of instruction `i`, and slot `~i` is input `i`.

    Programs that do the same thing to the same specs are equal, so plans are cached on them.
    """

    inputs: tuple[Spec, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def spec(self, slot: int) -> Spec:
        return self.inputs[~slot] if slot < 0 else self.instructions[slot][0].output

    def slots(self, inputs: Sequence[Any]) -> list[Any]:
        """A list to index by slot, with the inputs in place."""
        return [None] * len(self.instructions) + [*reversed(inputs)]

    def last_uses(self) -> dict[int, int]:
        """For each slot that is read, its last reader; past the end for an output."""
        uses = {slot: at for at, (_, slots) in enumerate(self.instructions) for slot in slots}
        return uses | dict.fromkeys(self.outputs, len(self.instructions))

    def extract(
        self, members: Sequence[int], outputs: Sequence[int]
    ) -> tuple["Program", list[int]]:
        """Some instructions as a program of their own, and the slots that feed its inputs."""
        moved: dict[int, int] = {}
        feeds: list[int] = []
        instructions: list[Instruction] = []
        for at in members:
            call, slots = self.instructions[at]
            for slot in slots:
                if slot not in moved:
                    moved[slot] = ~len(feeds)
                    feeds.append(slot)
            moved[at] = len(instructions)
            instructions.append((call, tuple([moved[slot] for slot in slots])))
        inputs = tuple(map(self.spec, feeds))
        return Program(inputs, tuple(instructions), tuple([moved[at] for at in outputs])), feeds

    def schedule(self) -> "Schedule":
        """The instructions that matter, each with the slots that nothing reads after it."""
        last_uses = self.last_uses()
        return [
            (at, call.run, slots, [slot for slot in slots if last_uses[slot] == at])
            for at, (call, slots) in enumerate(self.instructions)
            if at in last_uses or not call.batchable
        ]

    def interpret(self, inputs: Sequence[Any], schedule: "Schedule | None" = None) -> list[Any]:
        """The plain path: one NumPy call for each instruction, freeing values as they die."""
        values = self.slots(inputs)
        read = values.__getitem__
        for at, run, slots, dead in schedule or self.schedule():
            values[at] = run(*map(read, slots))
            for slot in dead:
                values[slot] = None
        return [*map(read, self.outputs)]


@attrs.frozen(eq=False)
class Body:
    """What a composite op stands for. The program's inputs are the operands, then the constants."""

    program: Program
    constants: tuple[Array, ...]
    several: bool  # whether the op gives a tuple

    @property
    def output(self) -> Spec:
        specs = tuple(map(self.program.spec, self.program.outputs))
        return spec_of_parts(specs) if self.several else specs[0]

    def pack(self, outputs: Sequence[Any]) -> Any:
        return tuple(outputs) if self.several else outputs[0]

    def interpret(self, *operands: Array) -> Any:
        return self.pack(self.program.interpret(operands + self.constants, self._schedule))

    @cached_property
    def _schedule(self) -> Schedule:
        return self.program.schedule()


def flatten(program: Program) -> tuple[Program, tuple[Array, ...]]:
    """Replace composites by their bodies and drop what nothing needs.

    Also gives the bodies' constants, which become further inputs.
    """
    inputs, constants = list(program.inputs), list[Array]()
    instructions: list[Instruction] = []

    def splice(part: Program, operands: Sequence[int]) -> list[int]:
        moved, needed = part.slots(operands), _needed(part)
        for at, (call, slots) in enumerate(part.instructions):
            if at not in needed:
                continue
            here = [moved[slot] for slot in slots]
            if call.body is None or call.body.several:
                moved[at] = len(instructions)
                instructions.append((call, tuple(here)))
                continue
            added = call.body.program.inputs[len(here) :]
            here += [~index for index in range(len(inputs), len(inputs) + len(added))]
            inputs.extend(added)
            constants.extend(call.body.constants)
            (moved[at],) = splice(call.body.program, here)
        return [moved[slot] for slot in part.outputs]

    outputs = splice(program, [~index for index in range(len(inputs))])
    return Program(tuple(inputs), tuple(instructions), tuple(outputs)), tuple(constants)


def _needed(program: Program) -> set[int]:
    needed = set(program.outputs)
    for at in reversed(range(len(program.instructions))):
        call, slots = program.instructions[at]
        if at in needed or not call.batchable:
            needed.add(at)
            needed.update(slots)
    return needed
