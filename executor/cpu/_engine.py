"""Carrying out plans. Importing this loads Numba, so only the loader does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._call import Call
from .._program import Program
from .._spec import spec_like
from . import _layout as at
from . import _memory
from ._crew import Crew
from ._loops import numpy_loop
from ._planning import Segment, plan
from ._table import Grid, Instruction, Operand, Port, Stage, Table


class Engine:
    def __init__(self) -> None:
        self.crew = Crew()

    def run(self, program: Program, inputs: Sequence[Any], threads: int) -> tuple[list[Any], int]:
        """The outputs, and how many instructions ran without the GIL."""
        prepared = plan(program)
        values, covered = prepared.program.slots((*inputs, *prepared.constants)), prepared.covered
        for step in prepared.steps:
            operands = [values[slot] for slot in step.operands]
            if type(step.work) is Call:
                results = [step.work.run(*operands)]
            else:
                assert type(step.work) is Segment
                results = self._run_segment(step.work, operands, threads)
                if not results:
                    results, covered = step.work.program.interpret(operands), 0
            for slot, result in zip(step.results, results, strict=True):
                values[slot] = result
            for slot in step.dead:
                values[slot] = None
        return [values[slot] for slot in prepared.program.outputs], covered

    def _run_segment(self, segment: Segment, inputs: Sequence[Any], threads: int) -> list[Any]:
        """The outputs; or none, if the table met values that only NumPy can get right."""
        values = segment.program.slots(inputs)
        arrays = [values[slot] for slot in segment.reads]
        for slot, spec in segment.writes:
            values[slot] = array = _memory.allocate(spec)
            arrays.append(array)
        if not self.crew.run(segment.table, (*arrays, _memory.allocate(segment.arena)), threads):
            return []
        for slot in segment.views:
            call, (base,) = segment.program.instructions[slot]
            values[slot] = call.run(values[base])
        return [values[slot] for slot in segment.program.outputs]

    def check(self) -> None:
        """Raise unless NumPy's loops and arrays work as the engine assumes."""
        x, result = np.arange(6.0), np.zeros(6)
        operands = [Operand(Port(source, 0, 8), 8) for source in (0, 0, 1)]
        add = Instruction(at.CALL, at.FLAT, operands, numpy_loop(np.add, (x.dtype, x.dtype)))
        stage = Stage(Grid((), 1, 6, 1, 6), [add])
        table = Table([spec_like(x)] * 2, 1, [(stage, [(0, 0), (1, 0)])])
        if not (self.crew.run(table, (x, result), 1) and np.array_equal(result, x + x)):
            raise RuntimeError("NumPy's arrays are not laid out as the engine expects")
