"""Running a body that leaves the host: in parts, each on one device. Runners run this.

Devices that block work side by side, in waves. Only parts with no effects ever run out of turn,
and after a failure the rest run in order, so the outcome is that of running them one by one.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base import keep_copies_of
from .._ir import CPU, Body, Device, Program
from ._placement import device_for, run_on

if TYPE_CHECKING:
    from .._ir import Call


class _Part(NamedTuple):
    """A run of a body's calls that are on one device."""

    compute: Callable[[Sequence[Any]], Sequence[Any]]
    members: list[int]
    feeds: list[int]
    results: list[int]


class _Plan(NamedTuple):
    parts: list[_Part]
    readers: dict[int, set[int]]  # for each value that passes between parts and is no output
    waves: list[list[list[int]]]  # for each device its parts; none if nothing would overlap


def split_by_device(body: Body) -> Callable[..., Any]:
    """The plain form of such a body."""
    plan = cache(partial(_plan, body.program))
    keep_copies_of(body.constants)

    def run(*operands: Any) -> Any:
        this = SplitRun(body, plan(), operands)
        del operands  # a failure's traceback leads to this frame
        return this.finish()

    return run


class SplitRun:
    side_by_side: Callable[[list[Callable[[], None]]], None]  # set by the package that has threads

    def __init__(self, body: Body, plan: _Plan, operands: tuple[Any, ...]) -> None:
        self._body, self._plan = body, plan
        self._values = body.program.slots(operands + body.constants)
        self._done: set[int] = set()
        self._errors: dict[int, Exception] = {}

    def finish(self) -> Any:
        try:
            self._run_parts()
            return self._body.pack(self._outputs())
        finally:  # a failure's frames hold this, and must not pin the devices' memory
            self._errors.clear()
            self._values.clear()

    def _run_parts(self) -> None:
        for wave in self._plan.waves:
            self.side_by_side([partial(self._attempt, indices) for indices in wave])
            if self._errors:
                break
        for index, part in enumerate(self._plan.parts):
            if index not in self._done and index not in self._errors:
                self._attempt([index])
            if index in self._errors:
                self._blame(part, self._errors.pop(index))

    def _attempt(self, indices: list[int]) -> None:
        parts, readers, _ = self._plan
        for index in indices:
            try:
                self._compute(parts[index])
            except Exception as error:
                self._errors[index] = error
                return
            self._done.add(index)
            for slot in parts[index].feeds:
                if slot in readers and readers[slot] <= self._done:
                    self._values[slot] = None

    def _compute(self, part: _Part) -> None:
        outputs = part.compute([self._values[slot] for slot in part.feeds])
        for slot, value in zip(part.results, outputs, strict=True):
            self._values[slot] = value

    def _blame(self, part: _Part, error: Exception) -> None:
        """Find the call that fails, and make the writes before it. Alone, all may succeed."""
        program = self._body.program
        try:
            if len(part.members) == 1:
                if not _is_early_copy(*program.instructions[at := part.members[0]]):
                    self._body.halt(error, at, self._outputs())
                raise error
        finally:
            del error  # it would hold this frame, and so itself
        for at in part.members:
            try:
                self._compute(alone := _part(program, [at], [at]))
            except Exception as own:
                self._blame(alone, own)

    def _outputs(self) -> list[Any]:
        return [self._values[slot] for slot in self._body.program.outputs]


def _is_early_copy(call: "Call", slots: tuple[int, ...]) -> bool:
    """Implicit copies of a body's inputs are made first, so that they do not cut its runs."""
    return call.op.is_transfer and call.attrs.get("keep", False) and slots[0] < 0


def _plan(program: Program) -> _Plan:
    def group_of(at: int) -> object:
        call = program.instructions[at][0]
        alone = call.op.user_code or (
            call.off_host and call.device is None
        )  # and so never run twice
        return at if alone else call.device

    early = {at for at, each in enumerate(program.instructions) if _is_early_copy(*each)}
    rest = [at for at in range(len(program.instructions)) if at not in early]
    last_uses, parts = program.last_uses(), [_part(program, [at], [at]) for at in sorted(early)]
    for _, run in groupby(rest, group_of):
        members = list(run)
        results = [at for at in members if last_uses.get(at, at) > members[-1]]
        parts.append(_part(program, members, results))
    readers = defaultdict[int, set[int]](set)
    for index, part in enumerate(parts):
        for slot in part.feeds:
            if slot >= 0 and last_uses[slot] < len(program.instructions):
                readers[slot].add(index)
    return _Plan(parts, dict(readers), _waves(program, parts))


def _part(program: Program, members: list[int], results: list[int]) -> _Part:
    part, feeds = program.extract(members, results)
    call = part.instructions[0][0]
    plain = call.off_host or any(program.spec(at).parts for at in results)
    compute: Callable[..., Any] = part.interpret if plain else partial(CPU.run, part)
    if call.device is not None:
        compute = partial(run_on, call.device, part)
    return _Part(compute, members, feeds, results)


def _waves(program: Program, parts: list[_Part]) -> list[list[list[int]]]:
    """A device does all that it can in a wave, and sees the others' results in the next."""
    waves: list[dict[Device, list[int]]] = []
    makers: dict[int, tuple[int, Device]] = {}
    latest: dict[Device, int] = {}
    first = 0  # the wave after the last that may have had an effect
    for index, part in enumerate(parts):
        call = program.instructions[part.members[0]][0]
        device = call.device or device_for([call.output, *call.inputs])
        device = CPU if device.is_host or device.prompt else device
        made = [makers[slot] for slot in part.feeds if slot >= 0]
        wave = max(first, latest.get(device, 0), *(at + (by is not device) for at, by in made))
        if any(program.instructions[at][0].has_user_code for at in part.members):
            wave, first = len(waves), len(waves) + 1
        if wave == len(waves):
            waves.append({})
        waves[wave].setdefault(device, []).append(index)
        latest[device] = wave
        makers.update(dict.fromkeys(part.results, (wave, device)))
    overlaps = any(len(wave.keys() - {CPU}) > 1 for wave in waves)
    return [list(wave.values()) for wave in waves] if overlaps else []
