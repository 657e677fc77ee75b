"""From a program to a plan: tables for what the engine covers, and NumPy calls between them."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeAlias

import attrs
import numpy as np

from .._call import PYTHON_CALL_NS, view_offset
from .._fusion import fuse
from .._matmul import split_product
from .._op import Kind
from .._program import Program, flatten
from .._spec import Array, spec_of
from ._coverage import covers
from ._lowering import lower
from ._memory import allocator, arena_allocator
from ._table import Binding, Table

Allocator: TypeAlias = Callable[[], Array]


@attrs.frozen
class Step:
    """Some instructions, and the table that computes them if the engine covers them.

    A table's buffers are `reads`, then `writes`, then the arena.
    """

    members: Sequence[int]
    results: Sequence[int]  # the members that are read afterwards
    dead: Sequence[int]  # slots that are not
    table: Table | None = None
    reads: Sequence[int] = ()
    writes: Sequence[tuple[int, Allocator]] = ()  # slots that get arrays of their own
    arena: Allocator | None = None  # holds the values that pass between stages and no further
    views: Sequence[int] = ()  # results that are then taken of those arrays


@attrs.frozen
class Plan:
    program: Program  # with no composites
    blank: Sequence[Any]  # its slots, up to the constants that composites bring
    sources: tuple[int, ...]  # for each instruction, the original one that it comes from
    steps: Sequence[Step]
    covered: int  # how many of the original instructions the tables stand for
    cost: float  # nanoseconds; infinite if it must not run on a caller


def make_plan(original: Program, share: bool = False) -> Plan:
    program, constants, sources = flatten(original, share)
    last_uses = program.last_uses()

    def step(members: list[int]) -> Step:
        results = [at for at in members if last_uses.get(at, at) > members[-1]]
        touched = {slot for at in members for slot in (at, *program.instructions[at][1])}
        dead = [slot for slot in touched if last_uses.get(slot, slot) <= members[-1]]
        return Step(members, results, dead)

    steps = []
    for covered, run in groupby(enumerate(program.instructions), lambda each: covers(each[1][0])):
        members = dict(run)
        if covered and any(call.op.kind is not Kind.VIEW for call, _ in members.values()):
            steps.append(_with_table(step(list(members)), program))
        else:
            steps += [step([at]) for at in members]
    count = sum(covers(call) for call, _ in original.instructions)
    cost = sum(
        call.cost - covers(call) * 0.9 * PYTHON_CALL_NS if call.inline else math.inf
        for call, _ in program.instructions
    )
    count *= any(each.table for each in steps)
    return Plan(program, program.slots(constants), sources, steps, count, cost)


plan = lru_cache(maxsize=128)(make_plan)


def _with_table(step: Step, whole: Program) -> Step:
    program, feeds = whole.extract(step.members, step.results)
    outer = [*step.members, *reversed(feeds)]  # by slot
    roots, offsets = _resolve_views(program)
    groups = fuse(program)
    products = (call for call, _ in program.instructions if call.op.kind is Kind.PRODUCT)
    beside_blas = any(split_product(*call.inputs).wakes_blas for call in products)
    position = {at: group.position for group in groups for at in group.members}
    last_reader: dict[int, int] = {}  # for each value that must reach memory
    for group in groups:
        for at in group.members:
            for slot in program.instructions[at][1]:
                root = roots.get(slot, slot)
                if position.get(root) != group.position:
                    last_reader[root] = group.position
    reads = [slot for slot in last_reader if slot < 0]
    kept = [root for root in dict.fromkeys(roots.get(s, s) for s in program.outputs) if root >= 0]
    places: dict[int, Binding] = {slot: (index, 0) for index, slot in enumerate(reads + kept)}
    arena, arena_buffer = _Arena(), len(places)
    steps = []
    for group in groups:
        results = [at for at in group.members if at in last_reader or at in places]
        part, operands = program.extract(group.members, results)
        lowered = lower(part, beside_blas)
        for at in results:
            if at not in places:
                places[at] = arena_buffer, arena.take(program.spec(at).nbytes, last_reader[at])
        bindings = []
        for slot in operands + results:
            buffer, offset = places[roots.get(slot, slot)]
            bindings.append((buffer, offset + offsets.get(slot, 0)))
        if lowered.temporary_bytes:
            bindings.append((arena_buffer, arena.take(lowered.temporary_bytes, group.position)))
        steps += [(stage, bindings) for stage in lowered.stages]
        arena.finish(group.position)
    arenas = [spec_of((arena.size,), np.dtype(np.uint8))] if arena.size else []
    views = [outer[slot] for slot in _views_needed(program)]
    held = {*feeds, *views, *(outer[slot] for slot in kept)}
    return attrs.evolve(
        step,
        dead=[slot for slot in step.dead if slot in held],
        table=Table([*map(program.spec, reads + kept), *arenas], len(reads), steps),
        reads=[outer[slot] for slot in reads],
        writes=[(outer[slot], allocator(program.spec(slot))) for slot in kept],
        arena=arena_allocator(arenas[0]) if arenas else None,
        views=views,
    )


def _resolve_views(program: Program) -> tuple[dict[int, int], dict[int, int]]:
    """For each view, the value whose memory it shares and how many bytes in it starts."""
    roots, offsets = dict[int, int](), dict[int, int]()
    for at, (call, slots) in enumerate(program.instructions):
        if call.op.kind is Kind.VIEW:
            roots[at] = roots.get(slots[0], slots[0])
            offsets[at] = offsets.get(slots[0], 0) + view_offset(call)
    return roots, offsets


def _views_needed(program: Program) -> list[int]:
    views: set[int] = set()
    for slot in program.outputs:
        while (
            slot >= 0 and slot not in views and program.instructions[slot][0].op.kind is Kind.VIEW
        ):
            views.add(slot)
            slot = program.instructions[slot][1][0]
    return sorted(views)


class _Arena:
    """Places values in one block of memory, each in the first gap left by dead ones."""

    def __init__(self) -> None:
        self.size = 0
        self._live: list[tuple[int, int]] = []
        self._dying: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def take(self, nbytes: int, until: int) -> int:
        nbytes, start = (nbytes // 64 + 2) * 64, 0  # aligned, and never touching a neighbour
        for begin, end in self._live:
            if begin - start >= nbytes:
                break
            start = end
        bisect.insort(self._live, (start, start + nbytes))
        self._dying[until].append((start, start + nbytes))
        self.size = max(self.size, start + nbytes)
        return start

    def finish(self, position: int) -> None:
        for span in self._dying.pop(position, ()):
            self._live.remove(span)
