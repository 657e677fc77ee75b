"""Cutting a program into segments, and giving their values memory, whatever the device."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, Generic, TypeAlias, TypeVar

import attrs
import numpy as np

from .._ir import MAPS, Call, Kind, Program, Spec, spec_of, view_offset

T = TypeVar("T")

MIN_DONATED_BYTES = 2**17
"""Smaller results get new memory: that costs less than finding out whether an input is free."""

_MAX_CHOICES = 4  # of inputs that one result may be written over

Binding: TypeAlias = tuple[int, int]
"""One of a table's buffers, and how many bytes into it."""


@attrs.frozen
class Lowered:
    """What a back end makes of a group. Its operands, results and temporary are bound in turn."""

    stages: Sequence[Any]
    temporary_bytes: int = 0


@attrs.frozen
class Segment(Generic[T]):
    """Some instructions, and the table that computes them if the back end covers them.

    A table's buffers are `reads`, then `writes`, then the arena. `writes` and `arena` hold specs,
    which a back end may replace by what allocates them.
    """

    members: Sequence[int]
    results: Sequence[int]  # the members that are read afterwards
    dead: Sequence[int]  # slots that nothing reads afterwards
    table: T | None = None
    reads: Sequence[int] = ()
    writes: Sequence[tuple[int, Any]] = ()  # slots that get arrays of their own
    arena: Any = None  # holds the values that pass between stages and no further
    views: Sequence[int] = ()  # results that are views, to be taken of those arrays
    # In a program's last segment: for some of `writes`, inputs that are no longer read by then.
    donations: Mapping[int, Sequence[int]] = attrs.Factory(dict)


def segments_of(
    program: Program,
    covers: Callable[[Call], bool],
    with_table: Callable[[Segment[T], Program], Segment[T]],
) -> list[Segment[T]]:
    """A segment with a table for each run of covered calls, and one without for any other call."""
    last_uses = program.last_uses()

    def segment(members: list[int]) -> Segment[T]:
        results = [at for at in members if last_uses.get(at, at) > members[-1]]
        touched = {slot for at in members for slot in (at, *program.instructions[at][1])}
        dead = [slot for slot in touched if last_uses.get(slot, slot) <= members[-1]]
        return Segment(members, results, dead)

    segments = []
    for covered, run in groupby(enumerate(program.instructions), lambda each: covers(each[1][0])):
        members = dict(run)
        if covered and any(call.op.kind is not Kind.VIEW for call, _ in members.values()):
            segments.append(with_table(segment(list(members)), program))
        else:
            segments += [segment([at]) for at in members]
    return segments


def lay_out(
    segment: Segment[T],
    whole: Program,
    group: Callable[[Program], Sequence[Sequence[int]]],
    lower: Callable[[Program], Lowered],
    make_table: Callable[[list[Spec], int, list[tuple[Any, list[Binding]]]], T],
) -> Segment[T]:
    """Give `segment` a table, by `make_table(buffer specs, number of inputs, bound stages)`."""
    program, feeds = whole.extract(segment.members, segment.results)
    outer = [*segment.members, *reversed(feeds)]  # by slot
    roots, offsets = resolve_views(program)
    groups = group(program)
    home = {at: position for position, members in enumerate(groups) for at in members}
    last_reader: dict[int, int] = {}  # for each value that must reach memory
    for position, members in enumerate(groups):
        for at in members:
            for slot in program.instructions[at][1]:
                root = roots.get(slot, slot)
                if home.get(root) != position:
                    last_reader[root] = position
    reads = [slot for slot in last_reader if slot < 0]
    kept = [root for root in dict.fromkeys(roots.get(s, s) for s in program.outputs) if root >= 0]
    places: dict[int, Binding] = {slot: (index, 0) for index, slot in enumerate(reads + kept)}
    arena, arena_buffer = _Arena(), len(places)
    stages = []
    for position, members in enumerate(groups):
        results = [at for at in members if at in last_reader or at in places]
        part, operands = program.extract(members, results)
        lowered = lower(part)
        for at in results:
            if at not in places:
                places[at] = arena_buffer, arena.take(program.spec(at).nbytes, last_reader[at])
        bindings = []
        for slot in operands + results:
            buffer, offset = places[roots.get(slot, slot)]
            bindings.append((buffer, offset + offsets.get(slot, 0)))
        if lowered.temporary_bytes:
            bindings.append((arena_buffer, arena.take(lowered.temporary_bytes, position)))
        stages += [(stage, bindings) for stage in lowered.stages]
        arena.finish(position)
    arenas = [spec_of((arena.size,), np.dtype(np.uint8))] if arena.size else []
    views = [outer[slot] for slot in _views_needed(program)]
    held = {*feeds, *views, *(outer[slot] for slot in kept)}
    donations = {}
    # Only the last segment overwrites inputs: if a later one failed, they would be needed again.
    if segment.members[-1] == len(whole.instructions) - 1:
        viewed = {roots.get(slot) for slot in program.outputs}
        ending = {slot for slot in segment.dead if slot < 0}
        ending -= _maybe_viewed(whole, segment.members[0])
        unread = [slot for slot in reads if outer[slot] in ending and slot not in viewed]
        donations = _donations(program, groups, roots, kept, unread)
    return attrs.evolve(
        segment,
        donations={outer[at]: [outer[slot] for slot in slots] for at, slots in donations.items()},
        dead=[slot for slot in segment.dead if slot in held],
        table=make_table([*map(program.spec, reads + kept), *arenas], len(reads), stages),
        reads=[outer[slot] for slot in reads],
        writes=[(outer[slot], program.spec(slot)) for slot in kept],
        arena=arenas[0] if arenas else None,
        views=views,
    )


def _maybe_viewed(program: Program, stop: int) -> set[int]:
    """The slots whose memory may be shared by a value from before instruction `stop`."""
    copying = (*MAPS, Kind.REDUCTION, Kind.PRODUCT)
    earlier = program.instructions[:stop]
    return {slot for call, slots in earlier if call.op.kind not in copying for slot in slots}


def _donations(
    program: Program,
    groups: Sequence[Sequence[int]],
    roots: dict[int, int],
    results: Sequence[int],
    inputs: Sequence[int],
) -> dict[int, list[int]]:
    """For each large result, some of `inputs` that it could be written over, latest read first."""

    def read_by(*members: int) -> list[int]:
        return [roots.get(x, x) for at in members for x in program.instructions[at][1]]

    large = {slot for slot in inputs if program.spec(slot).nbytes >= MIN_DONATED_BYTES}
    if not large:
        return {}
    last_reader = {slot: at for members in groups for at in members for slot in read_by(at)}
    unread: defaultdict[Spec, list[int]] = defaultdict(list)
    donations, wanted = {}, set(results)
    for members in groups:
        # Blocks run in any order, so an input that is read through a view cannot be overwritten.
        shifted = {roots[x] for at in members for x in program.instructions[at][1] if x in roots}
        for at in members:
            call = program.instructions[at][0]
            for slot in dict.fromkeys(read_by(at)):
                if slot in large and last_reader[slot] == at:
                    unread[program.spec(slot)].append(slot)
            if at not in wanted:
                continue
            if call.op.kind not in MAPS:
                barred = set(read_by(*members))
            elif call.op.ufunc is None or (call.op.exact and call.output.dtype.kind != "c"):
                barred = shifted
            else:  # NumPy might choose another loop for a result that lies on its operand
                barred = shifted.union(read_by(at))
            if choices := [x for x in unread[call.output][-_MAX_CHOICES:] if x not in barred]:
                donations[at] = choices[::-1]
    return donations


def resolve_views(program: Program) -> tuple[dict[int, int], dict[int, int]]:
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
