"""From a program to a plan: tables for what the engine covers, and NumPy calls between them."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import attrs
import numpy as np

from .._call import Call, view_offset
from .._fusion import fuse
from .._matmul import split_product
from .._op import Kind
from .._program import Program, flatten
from .._spec import Array, Spec, spec_of
from ._coverage import covers
from ._lowering import lower
from ._table import Binding, Table


@attrs.frozen
class Segment:
    """A program that one table computes. Its buffers are `reads`, then `writes`, then an arena."""

    program: Program
    table: Table
    reads: Sequence[int]  # input slots
    writes: Sequence[tuple[int, Spec]]  # slots that get arrays of their own
    arena: Spec  # holds the values that pass between stages and no further
    views: Sequence[int]  # instructions that are run afterwards, to make the outputs


@attrs.frozen
class Step:
    work: Segment | Call
    operands: Sequence[int]
    results: Sequence[int]
    dead: Sequence[int]  # slots that nothing reads afterwards


@attrs.frozen
class Plan:
    program: Program  # with no composites
    constants: tuple[Array, ...]
    steps: Sequence[Step]
    covered: int  # how many of the original instructions the tables stand for


@lru_cache(maxsize=128)
def plan(original: Program) -> Plan:
    program, constants = flatten(original)
    last_uses = program.last_uses()
    steps = []

    def add(work: Segment | Call, operands: Sequence[int], results: Sequence[int], at: int) -> None:
        dead = [slot for slot in (*operands, *results) if last_uses.get(slot, at) <= at]
        steps.append(Step(work, operands, results, dead))

    for covered, run in groupby(enumerate(program.instructions), lambda each: covers(each[1][0])):
        members = dict(run)
        if covered and any(call.op.kind is not Kind.VIEW for call, _ in members.values()):
            end = max(members)
            results = [at for at in members if last_uses[at] > end]
            part, feeds = program.extract(list(members), results)
            add(_segment(part), feeds, results, end)
        else:
            for at, (call, slots) in members.items():
                add(call, slots, [at], at)
    has_table = any(isinstance(step.work, Segment) for step in steps)
    return Plan(
        program,
        constants,
        steps,
        has_table * sum(covers(call) for call, _ in original.instructions),
    )


def _segment(program: Program) -> Segment:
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
        part, feeds = program.extract(group.members, results)
        lowered = lower(part, beside_blas)
        for at in results:
            if at not in places:
                places[at] = arena_buffer, arena.take(program.spec(at).nbytes, last_reader[at])
        bindings = []
        for slot in feeds + results:
            buffer, offset = places[roots.get(slot, slot)]
            bindings.append((buffer, offset + offsets.get(slot, 0)))
        if lowered.temporary_bytes:
            bindings.append((arena_buffer, arena.take(lowered.temporary_bytes, group.position)))
        steps += [(stage, bindings) for stage in lowered.stages]
        arena.finish(group.position)
    arena_spec = spec_of((max(arena.size, 1),), np.dtype(np.uint8))
    table = Table([*map(program.spec, reads + kept), arena_spec], len(reads), steps)
    writes = [(slot, program.spec(slot)) for slot in kept]
    return Segment(program, table, reads, writes, arena_spec, _views_needed(program))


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
