"""From a program to a plan: tables for what the engine covers, and NumPy calls between them."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import attrs

from .._compiler import Segment, fuse, lay_out, segments_of
from .._ir import (
    PYTHON_CALL_NS,
    Kind,
    Program,
    allocator,
    arena_allocator,
    flatten,
    holds_devices,
    split_product,
)
from ._coverage import covers
from ._lowering import gathers, lower
from ._unsafe._compiling import compiles, has_room
from ._unsafe._table import Table

# Merging ops into compiled loops costs this much for a plan and for each instruction, and saves
# about half of what those ops are thought to cost.
_MERGE_NS, _REPLAN_NS = 10e6, 50e3


@attrs.define(eq=False)
class Plan:
    program: Program  # with no composites
    blank: Sequence[Any]  # the starting values of its slots, all but the inputs
    sources: tuple[int, ...]  # for each instruction, the original one that it comes from
    segments: Sequence[Segment[Table]]
    covered: int  # how many of the original instructions the tables stand for
    cost: float  # nanoseconds; infinite if it must not run on a caller
    uses_left: float  # until `merge` would have paid for itself

    def merge(self) -> None:
        """Replace the segments by faster ones that give the same bits."""
        self.uses_left = math.inf
        if has_room():
            self.segments = segments_of(self.program, covers, partial(_with_table, merge=True))


def make_plan(original: Program, share: bool = False) -> Plan:
    program, constants, sources = flatten(original, share)
    segments = segments_of(program, covers, _with_table)
    count = sum(covers(call) for call, _ in original.instructions)
    cost = sum(
        call.cost - covers(call) * 0.9 * PYTHON_CALL_NS if call.inline else math.inf
        for call, _ in program.instructions
    )
    count *= any(each.table for each in segments)
    uses = _uses_before_merging(program)
    return Plan(program, program.slots(constants), sources, segments, count, cost, uses)


plan = holds_devices(lru_cache(maxsize=128)(make_plan))


def _uses_before_merging(program: Program) -> float:
    instructions = program.instructions
    mergeable = {at for at, (call, _) in enumerate(instructions) if covers(call) and compiles(call)}
    joined = (instructions[at] for at in mergeable)
    saving = (
        sum(call.cost for call, slots in joined if not mergeable.isdisjoint(slots) or gathers(call))
        / 2
    )
    return (_MERGE_NS + _REPLAN_NS * len(instructions)) / saving if saving else math.inf


def _with_table(segment: Segment[Table], whole: Program, merge: bool = False) -> Segment[Table]:
    calls = (whole.instructions[at][0] for at in segment.members)
    products = (call for call in calls if call.op.kind is Kind.PRODUCT)
    beside_blas = any(split_product(*call.inputs).wakes_blas for call in products)
    order = _in_stretches if merge else lambda program, members: members
    segment = lay_out(
        segment,
        whole,
        lambda program: [order(program, group.members) for group in fuse(program)],
        lambda group: lower(group, beside_blas, merge),
        Table,
    )
    assert segment.table is not None
    return attrs.evolve(
        segment,
        writes=[(slot, allocator(spec)) for slot, spec in segment.writes],
        arena=segment.arena and arena_allocator(segment.arena),
        # If the table gives up, NumPy starts again from the inputs, so they must be intact.
        donations={} if segment.table.can_fail else segment.donations,
    )


def _in_stretches(program: Program, members: list[int]) -> list[int]:
    """Reorder a group so that ops which can merge are neighbours: others move ahead of them."""
    size = max(program.spec(at).size for at in members)
    order, stretch = list[int](), list[int]()
    for at in members:
        call, slots = program.instructions[at]
        if compiles(call) and call.output.size == size:
            stretch.append(at)
            continue
        if any(slot in stretch for slot in slots):
            order, stretch = order + stretch, []
        order.append(at)
    return order + stretch
