"""Encoding a program as a script, and binding and running a script from a client.

A script has no shapes. The worker binds it to the specs of the arrays that it really holds, so no
length, stride or offset that reaches the engine comes from the client.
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
    BareGraph,
    Call,
    Kind,
    Op,
    ParamItems,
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


def _decode_op(data: msgspec.Raw) -> tuple[Op, ParamItems]:
    if len(data) > MAX_OP_BYTES:
        raise MemoryError(f"an op and its attributes take more than {MAX_OP_BYTES:,} bytes")
    step = decode_step(msgspec.json.decode(data), 0, 0, _no_graph)
    op, params = step.op, step.params
    if op.kind is Kind.COMPOSITE or op.is_transfer or any(find(params, SizeExpr)):
        raise ValueError(f"{op.name} with these attributes is no op for a worker")
    if op.user_code and params:  # the key under which all clients' calls are cached
        plain = {key: value for key, value in params if key != "_spelling"}
        params = (*plain.items(), ("_spelling", repr(plain)))
    return op, params


class Bound(NamedTuple):
    program: Program | None  # None if lengths in it depend on data
    nbytes: int = 0
    cost: float = math.inf


def _decode_graph(script: Script) -> BareGraph:
    """Check a script's ops and slots. Steps with one op share their `params` object."""
    if len(script.steps) > MAX_PROGRAM_STEPS:
        raise MemoryError(f"a program may have {MAX_PROGRAM_STEPS:,} steps at most")
    ops, steps = list(map(_decode_op, script.ops)), []
    for at, (place, *slots) in enumerate(script.steps):
        if not 0 <= place < len(ops):
            raise ValueError(f"step {at} names op {place} of {len(ops)}")
        for slot in slots:
            decode_slot(slot, script.inputs, at)
        steps.append(Step(*ops[place], tuple(slots)))
    outputs = tuple(decode_slot(slot, script.inputs, len(steps)) for slot in script.outputs)
    return BareGraph(tuple(steps), outputs)


class ClientGraph:
    """A client's script as a graph, and its latest binding."""

    def __init__(self, encoded: bytes, max_bytes: int) -> None:
        script = _decode(encoded)
        self._graph, self._inputs, self._max_bytes = _decode_graph(script), script.inputs, max_bytes
        self.size = max(len(script.steps), len(encoded) // 64)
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
        known: dict[object, Call] = {}

        def bind_step(at: int, step: Step, inputs: tuple[Spec, ...]) -> Call:
            # By identity, since equal attributes may differ in type, and may be long.
            if (key := (step.op, id(step.params), inputs)) not in known:
                known[key] = self._call(step, inputs)
            return known[key]

        calls = list(
            itertools.takewhile(lambda x: x.output.known, self._graph.bind_steps(specs, bind_step))
        )
        if len(calls) < len(self._graph.steps):
            return Bound(None)
        program = Program.bound(self._graph, specs, calls)
        cost = sum(math.inf if call.op.user_code else call.cost for call in calls)
        return Bound(program, peak_bytes(program), cost)

    def _call(self, step: Step, specs: tuple[Spec, ...]) -> Call:
        op = step.op
        call = bind_untrusted(op, specs, step.params)
        try:
            check_size(call.output, self._max_bytes, op.kind is Kind.OPAQUE and op.name != "full")
        except ValueError as error:
            raise MemoryError(f"{op.name}: {error}") from None
        return call

    def run_stepwise(self, inputs: Sequence[Array], ledger: Ledger) -> list[Any]:
        """Bind each step, and find room for it, once the lengths of its operands are known."""

        def run(at: int, step: Step, charged: Sequence[tuple[Any, object]]) -> tuple[Any, object]:
            """Each value is paired with its charges, so that they end when it is dropped."""
            operands = [value for value, _ in charged]
            call = self._call(step, tuple(map(spec_like, operands)))
            alone = Program.of(call)
            nbytes = 0 if call.op is PART else peak_bytes(alone) + open_bytes(call, operands)
            _working = ledger.reserve(nbytes)
            value = call.run(*operands)
            return value, list(map(ledger.hold, arrays_in([value])))

        _reserved = ledger.reserve(ENTRY_BYTES * len(self._graph.outputs))
        return [value for value, _ in self._graph.evaluate([(x, None) for x in inputs], run)]


def arrays_in(outputs: Sequence[Any]) -> list[Array]:
    """The outputs, with each part of one that has several in its place."""
    return [part for value in outputs for part in (value if type(value) is tuple else (value,))]
