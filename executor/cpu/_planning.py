"""From a program to a plan: tables for what the engine covers, and NumPy calls between them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import attrs

from .._call import PYTHON_CALL_NS
from .._fusion import fuse
from .._matmul import split_product
from .._op import Kind
from .._program import Program, flatten
from .._stages import Step, lay_out, steps_of
from ._coverage import covers
from ._lowering import lower
from ._memory import allocator, arena_allocator
from ._table import Table


@attrs.frozen
class Plan:
    program: Program  # with no composites
    blank: Sequence[Any]  # its slots, up to the constants that composites bring
    sources: tuple[int, ...]  # for each instruction, the original one that it comes from
    steps: Sequence[Step[Table]]
    covered: int  # how many of the original instructions the tables stand for
    cost: float  # nanoseconds; infinite if it must not run on a caller


def make_plan(original: Program, share: bool = False) -> Plan:
    program, constants, sources = flatten(original, share)
    steps = steps_of(program, covers, _with_table)
    count = sum(covers(call) for call, _ in original.instructions)
    cost = sum(
        call.cost - covers(call) * 0.9 * PYTHON_CALL_NS if call.inline else math.inf
        for call, _ in program.instructions
    )
    count *= any(each.table for each in steps)
    return Plan(program, program.slots(constants), sources, steps, count, cost)


plan = lru_cache(maxsize=128)(make_plan)


def _with_table(step: Step[Table], whole: Program) -> Step[Table]:
    calls = (whole.instructions[at][0] for at in step.members)
    products = (call for call in calls if call.op.kind is Kind.PRODUCT)
    beside_blas = any(split_product(*call.inputs).wakes_blas for call in products)
    step = lay_out(
        step,
        whole,
        lambda program: [group.members for group in fuse(program)],
        lambda group: lower(group, beside_blas),
        Table,
    )
    writes = [(slot, allocator(spec)) for slot, spec in step.writes]
    return attrs.evolve(step, writes=writes, arena=step.arena and arena_allocator(step.arena))
