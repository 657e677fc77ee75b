"""Carrying out plans. Importing this loads LLVM, so only the loader does."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from .._base import forget_copies, is_private
from .._compiler import Segment
from .._ir import (
    HAND_OFF_NS,
    Array,
    Body,
    Call,
    Program,
    assign,
    count_owners,
    spec_like,
)
from ._loader import in_background
from ._planning import Plan, make_plan, plan
from ._running import DonatedInputs
from ._unsafe import _layout as at
from ._unsafe._loops import numpy_loop
from ._unsafe._pool import Native, Pool
from ._unsafe._table import Access, Grid, Port, Row, Stage, Table

# What each further result, and each return to Python between tables, adds to a hand-off.
_EXTRA_NS, _MAX_EXTRAS = 5000, 8


@lru_cache(maxsize=256)
def _body_of(call: Call) -> Body:
    return Body(Program.of(call), (), several=False)


def _take_donated(
    segment: Segment[Table], values: list[Any], donated: DonatedInputs
) -> dict[int, Array]:
    """The inputs that results are to be written over."""
    taken, left = {}, set(donated.slots)
    for slot, choices in segment.donations.items():
        for choice in choices:
            if choice in left and is_private(array := values[choice]):
                forget_copies(array)
                left.remove(choice)
                taken[slot] = array
                break
    return taken


class Engine:
    def __init__(self, code: bytes) -> None:
        self.pool = Pool(Native(code))

    def run(
        self, program: Program, inputs: Sequence[Any], threads: int, donated: DonatedInputs | None
    ) -> tuple[list[Any], int]:
        """The outputs, and how many instructions ran without the GIL."""
        return self._follow(plan(program), inputs, threads, None, donated)

    def run_call(
        self, call: Call, inputs: Sequence[Any], threads: int, donated: DonatedInputs | None = None
    ) -> tuple[Any, int]:
        """`run`, for one call. Later runs of it on a client's thread then use the engine too."""
        body = call.body or _body_of(call)
        prepared = body.plans.get(self)
        if prepared is None:  # a traced function's plan lasts as long as the function does
            prepared = make_plan(body.program, share=True) if body.origins else plan(body.program)
            body.plans[self] = prepared
        if call.fast_run is not call.run and prepared.covered:
            call.fast_run = partial(self._run_on_caller, prepared, body)
            extras = len(prepared.segments) + len(body.program.outputs) - 2
            hand_off = HAND_OFF_NS + _EXTRA_NS * min(extras, _MAX_EXTRAS)
            call.inline = call.inline or prepared.cost < hand_off
        outputs, covered = self._follow(
            prepared, (*inputs, *body.constants), threads, body, donated
        )
        return body.pack(outputs), min(covered, 1)

    def _run_on_caller(self, prepared: Plan, body: Body, *operands: Any) -> Any:
        return body.pack(self._follow(prepared, operands + body.constants, 1, body)[0])

    def _follow(
        self,
        prepared: Plan,
        inputs: Sequence[Any],
        threads: int,
        body: Body | None = None,
        donated: DonatedInputs | None = None,
    ) -> tuple[list[Any], int]:
        program, covered = prepared.program, prepared.covered
        values = [*prepared.blank, *reversed(inputs)]
        read = values.__getitem__  # before Python 3.12, a comprehension costs a call
        owners = count_owners(values, donated.writable) if donated else {}
        prepared.uses_left -= 1
        if prepared.uses_left < 0:
            in_background(prepared.merge)
        for segment in prepared.segments:
            if segment.table is None:
                (slot,) = segment.members
                call, operands = program.instructions[slot]
                try:
                    if call.op.overwrite and call.is_large_write and operands[0] in segment.dead:
                        values[slot] = assign(call, values, operands, owners)
                    else:
                        values[slot] = call.run(*map(read, operands))
                except Exception as error:
                    if body is not None:
                        reached = [values[output] for output in program.outputs]
                        body.halt(error, prepared.sources[slot], reached)
                    raise
            else:
                arrays, commit = [*map(read, segment.reads)], None
                taken = None
                if donated and segment.donations:
                    taken = _take_donated(segment, values, donated)
                for slot, allocate in segment.writes:
                    values[slot] = array = taken[slot] if taken and slot in taken else allocate()
                    arrays.append(array)
                if segment.arena is not None:
                    arrays.append(segment.arena())
                for slot in segment.views:
                    call, operands = program.instructions[slot]
                    values[slot] = call.run(values[operands[0]])
                if donated and taken:
                    commit = donated.prepare_commit([*map(read, program.outputs)])
                if not self.pool.run(segment.table, tuple(arrays), threads, commit):
                    # The table gave up on a value, as in a cast that overflows: use NumPy.
                    part, feeds = program.extract(segment.members, segment.results)
                    results = part.interpret([values[slot] for slot in feeds])
                    for slot, result in zip(segment.results, results, strict=True):
                        values[slot] = result
                    covered = 0
                del arrays
                array = None  # a reference would keep an assignment from being done in place
            for slot in segment.dead:
                values[slot] = None
        return [*map(read, program.outputs)], covered

    def check(self) -> None:
        """Raise unless NumPy's loops and arrays work as the engine assumes."""
        x, result = np.arange(6.0), np.zeros(6)
        operands = [Access(Port(source, 0, 8), 8) for source in (0, 0, 1)]
        add = Row(at.CALL, at.FLAT, operands, numpy_loop(np.add, (x.dtype, x.dtype)))
        stage = Stage(Grid((), 1, 6, 1, 6), [add])
        table = Table([spec_like(x)] * 2, 1, [(stage, [(0, 0), (1, 0)])])
        if not (self.pool.run(table, (x, result), 1) and np.array_equal(result, x + x)):
            raise RuntimeError("NumPy's arrays are not laid out as the engine expects")
