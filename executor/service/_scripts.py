"""Programs as they travel, and running one that came from a client.

A script has no shapes. The worker binds it to the specs of the arrays that it really holds, so no
length, stride or offset that reaches the engine is a client's word.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import msgspec

from .._devices import bind_untrusted, check_size, decode_slot, decode_step, encode_step
from .._ir import (
    PART,
    Array,
    Call,
    Instruction,
    Kind,
    Program,
    SizeExpr,
    Spec,
    Step,
    find,
    spec_like,
)
from ._ledger import ENTRY_BYTES, Ledger, open_bytes, peak_bytes
from ._limits import MAX_IDS, MAX_OP_BYTES, MAX_PROGRAM_STEPS, MAX_PROGRAMS
from ._messages import Script

_numbers = itertools.count()
_decode = msgspec.json.Decoder(Script).decode  # msgpack has no integers beyond 64 bits


def _no_graph(*_: object) -> NoReturn:
    raise ValueError("a graph cannot be an attribute in a program for a worker")


@lru_cache(maxsize=MAX_PROGRAMS)
def script_of(program: Program) -> tuple[int, bytes]:
    """A number that no other program of this process has, and the encoded script."""
    places: dict[Call, int] = {}
    steps = [[places.setdefault(call, len(places)), *slots] for call, slots in program.instructions]
    if len(program.inputs) > MAX_IDS:
        raise MemoryError(f"a program for a worker may have {MAX_IDS:,} inputs at most")
    ops = [encode_step(Step(call.op, tuple(call.attrs.items()), ()), _no_graph) for call in places]
    encoded = [msgspec.Raw(msgspec.json.encode(op)) for op in ops]
    script = Script(len(program.inputs), encoded, steps, list(program.outputs))
    return next(_numbers), msgspec.json.encode(script)


def _decode_op(data: msgspec.Raw) -> Step:
    if len(data) > MAX_OP_BYTES:
        raise MemoryError(f"an op and its attributes take more than {MAX_OP_BYTES:,} bytes")
    step = decode_step(msgspec.json.decode(data), 0, 0, _no_graph)
    op, params = step.op, step.params
    if op.kind is Kind.COMPOSITE or op.is_transfer or any(find(params, SizeExpr)):
        raise ValueError(f"{op.name} with these attributes is no op for a worker")
    if op.user_code and params:  # the key under which all clients' calls are cached
        plain = {key: value for key, value in params if key != "_spelling"}
        params = (*plain.items(), ("_spelling", repr(plain)))
    return Step(op, params, ())


class Bound(NamedTuple):
    program: Program | None  # None if lengths in it depend on data
    nbytes: int = 0
    cost: float = math.inf


class Recipe:
    """A script whose ops and slots have been checked."""

    def __init__(self, encoded: bytes, max_bytes: int) -> None:
        script = _decode(encoded)
        count, self._max_bytes = script.inputs, max_bytes
        self.size = max(len(script.steps), len(encoded) // 64)
        if len(script.steps) > MAX_PROGRAM_STEPS:
            raise MemoryError(f"a program may have {MAX_PROGRAM_STEPS:,} steps at most")
        self._inputs, self._ops = count, list(map(_decode_op, script.ops))
        self._steps = [(step[0], tuple(step[1:])) for step in script.steps]
        for at, (place, slots) in enumerate(self._steps):
            if not 0 <= place < len(self._ops):
                raise ValueError(f"step {at} names op {place} of {len(self._ops)}")
            for slot in slots:
                decode_slot(slot, count, at)
        self._outputs = tuple(decode_slot(at, count, len(self._steps)) for at in script.outputs)
        self.last_ns = 0  # how long it really took, which an op's cost only guesses
        self._last: tuple[tuple[Spec, ...], Bound] | None = None

    def bound_already(self, specs: tuple[Spec, ...]) -> Bound | None:
        last = self._last
        return last[1] if last is not None and last[0] == specs else None

    def bind(self, specs: tuple[Spec, ...]) -> Bound:
        bound = self.bound_already(specs) or self._bind(specs)
        self._last = specs, bound
        return bound

    def _bind(self, specs: tuple[Spec, ...]) -> Bound:
        if len(specs) != self._inputs:
            raise ValueError(f"the program takes {self._inputs} inputs, not {len(specs)}")
        known: list[Any] = [None] * len(self._steps) + [*reversed(specs)]
        instructions: list[Instruction] = []
        call_of, cost = lru_cache(None)(self._call), 0.0
        for at, (place, slots) in enumerate(self._steps):
            call = call_of(place, *[known[slot] for slot in slots])
            if not call.output.known:
                return Bound(None)
            known[at] = call.output
            cost += math.inf if call.op.user_code else call.cost
            instructions.append((call, slots))
        program = Program(specs, tuple(instructions), self._outputs)
        return Bound(program, peak_bytes(program), cost)

    def _call(self, place: int, *specs: Spec) -> Call:
        op, params, _, _ = self._ops[place]
        call = bind_untrusted(op, specs, params)
        try:
            check_size(call.output, self._max_bytes, op.kind is Kind.OPAQUE and op.name != "full")
        except ValueError as error:
            raise MemoryError(f"{op.name}: {error}") from None
        return call

    def run_stepwise(self, inputs: Sequence[Array], ledger: Ledger) -> list[Any]:
        """Bind each step, and find room for it, once the lengths of its operands are known."""
        _room = ledger.reserve(ENTRY_BYTES * len(self._outputs))
        values: list[Any] = [None] * len(self._steps) + [*reversed(inputs)]
        charges: list[Any] = [None] * len(values)
        last_uses = {slot: at for at, (_, slots) in enumerate(self._steps) for slot in slots}
        last_uses |= dict.fromkeys(self._outputs, -1)
        for at, (place, slots) in enumerate(self._steps):
            operands = [values[slot] for slot in slots]
            call = self._call(place, *map(spec_like, operands))
            alone = Program.of(call)
            nbytes = 0 if call.op is PART else peak_bytes(alone) + open_bytes(call, operands)
            charges[at] = ledger.reserve(nbytes)
            values[at] = call.run(*operands)
            charges[at] = list(map(ledger.hold, arrays_in([values[at]])))
            for slot in slots:
                if last_uses[slot] == at:
                    values[slot] = charges[slot] = None
        return [values[slot] for slot in self._outputs]


def arrays_in(outputs: Sequence[Any]) -> list[Array]:
    """The outputs, with each part of one that has several in its place."""
    return [part for value in outputs for part in (value if type(value) is tuple else (value,))]
