"""Tracing a graph again, to rewrite its steps or to add some."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import attrs

from ..._base import extend
from ..._ir import PART, Step
from .._array import GUARD, asarray
from .._core import Tensor, Unplaced
from .._graphs import Effect, Graph, GraphMethods
from ._relaxing import RelaxedTracer


class Retrace:
    """Applies the steps of a graph in a new trace, in which other ops may be applied too.

    Attributes:
        values: by the graph's slots, the traced tensors so far.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._tracer = graph, RelaxedTracer(graph.name)
        self._counts = [0]  # of new steps, after each number of old ones
        self.values: list[Any] = [None] * len(graph.steps)
        self.values += [self._tracer.argument(x.spec, x.name, x.free) for x in graph.inputs][::-1]

    @contextmanager
    def recording(self) -> Iterator[None]:
        with Unplaced(), self._tracer.recording():  # the steps say where they run
            yield

    def run(self, apply: Callable[[int, Step, Sequence[Any]], Any]) -> None:
        """Go through the steps. The ops that `apply` applies for one take its place."""
        graph, made = self._graph, self._tracer.steps
        inputs = [self.values[~index] for index in range(len(graph.inputs))]

        def visit(at: int, step: Step, operands: Sequence[Any]) -> Any:
            self.values[at] = apply(at, step, operands)
            for new in range(self._counts[-1], len(made)):
                made[new] = made[new]._replace(origin=step.origin)
            self._counts.append(len(made))
            return self.values[at]

        graph.evaluate(inputs, visit)

    def graph(self, extra: Sequence[Tensor] = (), names: Sequence[str] = ()) -> Graph:
        """The new graph, with `extra` outputs. They get `names` if the others have names."""
        old, tracer = self._graph, self._tracer

        def slot(at: int) -> int:
            value = self.values[at]
            return tracer.symbol(value).slot if type(value) is Tensor else value[0]._source.slot - 1

        outputs = (*map(slot, old.outputs), *(tracer.symbol(tensor).slot for tensor in extra))
        effects = tuple(Effect(a, slot(b), self._counts[n]) for a, b, n in old.effects)
        controls, moved = (
            tuple(map(slot, old.controls)),
            {at: slot(at) for at in old.labels if self.values[at] is not None},
        )
        new = tracer.graph(outputs)
        if new.effects:
            raise TypeError("ops that are added to a graph cannot write to a variable")
        added = [  # a tensor from outside is taken as it is now
            attrs.evolve(x, source=x.source.numpy()) if type(x.source) is Tensor else x
            for x in new.inputs[len(old.inputs) :]
        ]
        labels = {to: old.labels[at] for at, to in moved.items() if to >= 0}
        output_names = old.output_names and (*old.output_names, *names)
        parts = (*old.inputs, *added), new.steps, outputs, effects
        graph = Graph(*parts, old.name, output_names, controls, labels)
        graph.check()
        return graph


def _replace_step(
    graph: Graph, rule: Callable[..., Any], at: int, step: Step, operands: Sequence[Any]
) -> Any:
    """What `rule` gives for a step, checked against what the step gives; or else the latter."""
    is_internal = step.op is GUARD or step.op is PART
    result = None if is_internal else rule(step, *[operand._snapshot() for operand in operands])
    if result is None:
        return graph.dispatch(at, step, operands)
    spec = graph.specs[at]
    results = tuple(map(asarray, result if spec.parts else (result,)))
    for tensor in results:
        tensor._current()
    have = [each._spec.example or each._spec for each in results]
    want = list(spec.parts or (spec,))
    if list(map(repr, have)) != list(map(repr, want)):
        raise ValueError(f"{graph.name_of(at)} is {want}, and cannot be replaced by {have}")
    results = tuple(tensor._snapshot() for tensor in results)
    return results if spec.parts else results[0]


@extend(Graph)
class Rewriting(GraphMethods):
    def rewrite(self: Graph, rule: Callable[..., Any]) -> Graph:  # type: ignore[misc]
        """The graph with each step replaced by the ops that `rule(step, *operands)` applies.

        Operands are traced tensors. The rule returns the step's new result, or None to keep it.
        """
        trace = Retrace(self)
        with trace.recording():
            trace.run(partial(_replace_step, self, rule))
        return trace.graph()
