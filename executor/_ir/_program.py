"""`Program`: a pointer-free list of calls, which is what a device runs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import attrs

from .._base import (
    Origin,
    add_note,
    count_references,
    forget_copies,
    is_interrupt,
    may_overwrite,
    own,
)
from ._device import holds_devices
from ._graph import BareGraph, live_slots, pruned
from ._spec import Array, Spec, spec_of_parts
from ._steps import Step

if TYPE_CHECKING:
    from ._call import Call

Instruction: TypeAlias = tuple["Call", tuple[int, ...]]
"""A call and the slots of its operands."""

Schedule: TypeAlias = list[tuple[int, Callable[..., Any] | None, tuple[int, ...], list[int]]]
"""For each instruction that matters: its slot, what runs it, its operands, and which then die.

Nothing runs an assignment that may be done in place, which is left to `assign`.
"""


_NONE: Mapping[int, int] = {}
_MAX_SHARED_BYTES = 2**18  # beyond the caches, computing again in one sweep beats keeping a value


class Halt(Exception):
    """A traced function stopped because instruction `at` raised. Users only ever see `error`."""

    def __init__(self, error: Exception, at: int, outputs: Sequence[Any]) -> None:
        self.error, self.at = error, at
        self.outputs = outputs  # None for those that were not reached


class Program(NamedTuple):
    """Slot `i` is the result of instruction `i`, and slot `~i` is input `i`.

    Programs that do the same thing to the same specs are equal, so plans are cached on them.
    """

    inputs: tuple[Spec, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def of(call: "Call") -> "Program":
        """One call, on inputs of its own."""
        return Program(call.inputs, ((call, tuple(~at for at in range(len(call.inputs)))),), (0,))

    @staticmethod
    def bound(graph: BareGraph, specs: Sequence[Spec], calls: Iterable["Call"]) -> "Program":
        """`graph` for inputs of `specs`, given the calls from its `bind_steps`."""
        instructions = zip(calls, [step.operands for step in graph.steps], strict=True)
        return Program(tuple(specs), tuple(instructions), graph.results)

    def steps(self) -> list[Step]:
        """The instructions without their specs."""
        return [Step(x.op, tuple(x.attrs.items()), slots) for x, slots in self.instructions]

    def live(self) -> set[int]:
        """The slots that matter: for the outputs, or because they can fail."""
        fallible = [at for at, (call, _) in enumerate(self.instructions) if not call.batchable]
        return live_slots([slots for _, slots in self.instructions], [*self.outputs, *fallible])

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
            (
                at,
                None if call.is_large_write and last_uses[slots[0]] == at else call.run,
                slots,
                [slot for slot in slots if last_uses[slot] == at],
            )
            for at, (call, slots) in enumerate(self.instructions)
            if at in last_uses or not call.batchable
        ]

    def interpret(
        self, inputs: Sequence[Any], body: "Body | None" = None, writable: Collection[int] = ()
    ) -> list[Any]:
        """The plain path: one NumPy call for each instruction, freeing values as they die.

        An assignment may write to one of the `writable` inputs, which nothing else can see.
        """
        values = self.slots(inputs)
        read, owners = values.__getitem__, count_owners(values, writable) if writable else _NONE
        for at, run, slots, dead in _recent_schedule(self) if body is None else body.schedule:
            try:
                if run is None:
                    values[at] = assign(self.instructions[at][0], values, slots, owners)
                else:
                    values[at] = run(*map(read, slots))
            except Exception as error:
                if body is not None:
                    body.halt(error, at, [*map(read, self.outputs)])
                raise
            for slot in dead:
                values[slot] = None
        return [*map(read, self.outputs)]


# A loop makes the same batches again, and for small ops scheduling costs much of what running does.
_recent_schedule = holds_devices(lru_cache(maxsize=16)(Program.schedule))


def count_owners(values: list[Any], writable: Collection[int]) -> dict[int, int]:
    """For each donated input, how many references it has before the program makes any."""
    return dict(zip(writable, count_references([values[slot] for slot in writable]), strict=True))


def assign(call: "Call", values: list[Any], slots: Sequence[int], owners: Mapping[int, int]) -> Any:
    """Run an assignment that is its target's last reader: in place, if nothing else sees that."""
    target, read = slots[0], values.__getitem__
    allowed = owners.get(target, -1) if target < 0 else 1  # an intermediate has only `values`
    if slots.count(target) > 1 or not may_overwrite([values[target]], allowed):
        return call.run(*map(read, slots))
    assert call.op.overwrite is not None
    forget_copies(values[target])
    with own.lock:  # or a forked child could get half of the write
        return call.op.overwrite(*map(read, slots), **call.attrs)


@attrs.frozen(eq=False)
class Body:
    """What a composite op stands for. The program's inputs are the operands, then the constants."""

    program: Program
    constants: tuple[Array, ...]
    several: bool  # whether the op gives a tuple
    origins: Sequence[Origin | None] = ()  # for a traced function, the line of each instruction
    plans: dict[object, Any] = attrs.field(factory=dict, init=False)  # each back end's, for it

    @property
    def output(self) -> Spec:
        specs = tuple(map(self.program.spec, self.program.outputs))
        return spec_of_parts(specs) if self.several else specs[0]

    def pack(self, outputs: Sequence[Any]) -> Any:
        return tuple(outputs) if self.several else outputs[0]

    def interpret(self, *operands: Array) -> Any:
        return self.pack(self.program.interpret(operands + self.constants, self))

    def halt(self, error: Exception, at: int, outputs: Sequence[Any]) -> None:
        """If this is a traced function, raise `Halt`, and note on `error` where it comes from."""
        if self.origins and not is_interrupt(error):
            error = error.error if isinstance(error, Halt) else error
            call, origin = self.program.instructions[at][0], self.origins[at]
            shapes = ", ".join(str(spec.shape) for spec in call.inputs)
            place = f", traced at {origin}" if origin else ""
            add_note(error, f"in {call.op.name} with input shapes {shapes}{place}")
            raise Halt(error, at, outputs)

    @cached_property
    def schedule(self) -> Schedule:
        return self.program.schedule()

    @cached_property
    def graph(self) -> BareGraph:
        return pruned(self.program.steps(), self.program.outputs, self.program.live())


class Flat(NamedTuple):
    program: Program
    constants: tuple[Array, ...]  # the bodies', which have become further inputs
    sources: tuple[int, ...]  # for each instruction, the original one that it comes from


def flatten(program: Program, share: bool = False) -> Flat:
    """Replace composites by their bodies and drop what nothing needs.

    With `share`, a small value that several bodies compute, such as an op's and its gradient's, is
    computed once.
    """
    inputs, constants, sources = list(program.inputs), list[Array](), list[int]()
    instructions: list[Instruction] = []
    known: dict[object, int] = {}

    def add_constant(value: Array, spec: Spec) -> int:
        key = (spec, value.tobytes() if spec.size == 1 else id(value))
        if not share or key not in known:
            known[key] = ~len(inputs)
            inputs.append(spec)
            constants.append(value)
        return known[key]

    def add(instruction: Instruction, source: int) -> int:
        call = instruction[0]
        is_shared = share and call.batchable and call.nbytes < _MAX_SHARED_BYTES
        if is_shared and known.setdefault(instruction, len(instructions)) < len(instructions):
            return known[instruction]
        instructions.append(instruction)
        sources.append(source)
        return len(instructions) - 1

    def splice(part: Program, operands: Sequence[int], source: int | None) -> list[int]:
        moved, needed = part.slots(operands), part.live()
        for at, (call, slots) in enumerate(part.instructions):
            if at not in needed:
                continue
            here, body = [moved[slot] for slot in slots], call.body
            if here and type(here[0]) is tuple:  # it takes one result of a body that was spliced
                moved[at] = here[0][call.attrs["index"]]
            elif body is None or (body.origins and not call.batchable):  # it reports its own errors
                moved[at] = add((call, tuple(here)), at if source is None else source)
            else:
                here += map(add_constant, body.constants, body.program.inputs[len(here) :])
                moved[at] = body.pack(splice(body.program, here, at if source is None else source))
        return [moved[slot] for slot in part.outputs]

    outputs = splice(program, [~index for index in range(len(inputs))], None)
    flat = Program(tuple(inputs), tuple(instructions), tuple(outputs))
    return _without_dead_code(Flat(flat, tuple(constants), tuple(sources)))


def _without_dead_code(flat: Flat) -> Flat:
    """A body may ignore an operand, as an assignment does the old value, so more may have died."""
    program = flat.program
    read = (x for each in program.outputs for x in (each if isinstance(each, tuple) else (each,)))
    live = sorted(at for at in program._replace(outputs=tuple(read)).live() if at >= 0)
    if len(live) == len(program.instructions):
        return flat
    place = {at: index for index, at in enumerate(live)}

    def moved(slots: Any) -> Any:
        return tuple(map(moved, slots)) if isinstance(slots, tuple) else place.get(slots, slots)

    kept = (program.instructions[at] for at in live)
    instructions = tuple((call, moved(slots)) for call, slots in kept)
    program = Program(program.inputs, instructions, moved(program.outputs))
    return Flat(program, flat.constants, tuple(flat.sources[at] for at in live))
