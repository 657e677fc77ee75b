"""`BareGraph`: steps that are not yet bound to shapes. Bound, they are a `Program`.

Whatever goes through a graph is one of three walks: `bind_steps`, `evaluate` and `live_slots`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import attrs

from ._spec import Spec
from ._steps import PART, Step

if TYPE_CHECKING:
    from ._call import Call

T = TypeVar("T")

Visitor: TypeAlias = Callable[[int, Step, Any], T]
"""Takes a step's slot, the step with numbers in place of its size expressions, and its operands."""


def live_slots(reads: Sequence[Iterable[int]], roots: Iterable[int]) -> set[int]:
    """`roots` and all that they depend on, given the slots that each step reads."""
    live = set(roots)
    for at in reversed(range(len(reads))):
        if at in live:
            live.update(reads[at])
    return live


@attrs.frozen(eq=False, repr=False, slots=False)
class BareGraph:
    """Slot `i` is the result of step `i`, and slot `~i` is input `i`.

    A step with several results is followed by `part` steps. The public `Graph` adds names, captured
    values, writes and size expressions.
    """

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @cached_property
    def results(self) -> tuple[int, ...]:
        """The slots whose values `evaluate` gives."""
        return self.outputs

    @cached_property
    def size_dependent(self) -> Collection[int]:
        """The steps that have a `SizeExpr` among their attributes."""
        return ()

    def _reads(self) -> list[tuple[int, ...]]:
        """For each step, the slots whose values or lengths it needs."""
        reads = [step.operands for step in self.steps]
        for at in self.size_dependent:
            reads[at] += tuple(self.steps[at].measured())
        return reads

    def bind_steps(self, specs: Sequence[Spec], bind: "Visitor[Call]") -> Iterator["Call"]:
        """The call of each step in turn, for inputs of `specs`."""
        known: list[Any] = [None] * len(self.steps) + [*reversed(specs)]
        read, size_dependent = known.__getitem__, self.size_dependent
        for at, step in enumerate(self.steps):
            step = step.resolved(known) if at in size_dependent else step
            call = bind(at, step, tuple(map(read, step.operands)))
            known[at] = call.output
            yield call

    def evaluate(self, inputs: Sequence[Any], apply: Visitor[Any]) -> list[Any]:
        """The results, with each step's value from `apply`. Values are dropped as they die."""
        values: list[Any] = [None] * len(self.steps) + [*reversed(inputs)]
        read, size_dependent = values.__getitem__, self.size_dependent
        for at, step, dead in self._schedule:
            step = step.resolved(values) if at in size_dependent else step
            values[at] = apply(at, step, [*map(read, step.operands)])
            for slot in dead:
                values[slot] = None
        return [*map(read, self.results)]

    @cached_property
    def _schedule(self) -> list[tuple[int, Step, list[int]]]:
        """Each step, with the slots that it is the last to read."""
        reads = self._reads()
        last_uses = {slot: at for at, slots in enumerate(reads) for slot in slots}
        last_uses |= dict.fromkeys(self.results, len(reads))
        return [
            (at, step, [slot for slot in reads[at] if last_uses[slot] == at])
            for at, step in enumerate(self.steps)
        ]


def pruned(steps: Sequence[Step], outputs: Sequence[int], live: Iterable[int]) -> BareGraph:
    """The graph of the `live` steps, renumbered. Inputs keep their slots."""
    places = {at: place for place, at in enumerate(sorted(at for at in live if at >= 0))}

    def move(slot: int) -> int:
        return places.get(slot, slot)

    return BareGraph(tuple([steps[at].moved(move) for at in places]), tuple(map(move, outputs)))


class GraphBuilder(Generic[T]):
    """A graph under construction, by a tracer or an editor. `T` is what describes an input."""

    def __init__(self) -> None:
        self.inputs: list[T] = []
        self.steps: list[Step] = []

    def add_input(self, given: T) -> int:
        self.inputs.append(given)
        return -len(self.inputs)

    def add_step(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def add_parts(self, whole: int, count: int) -> list[int]:
        """Add a `part` step for each result of a step that has several."""
        origin = self.steps[whole].origin
        return [self.add_step(Step(PART, (("index", i),), (whole,), origin)) for i in range(count)]
