"""Calling a graph, and tracing one again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs

from .._encoding import with_subgraphs
from .._steps import Step
from ._control import COND, WHILE_LOOP
from ._conversion import asarray, numbers_fit
from ._device import Unplaced, brought_to, scopes
from ._graph import Effect, Graph
from ._graph_ops import GUARD
from ._relaxing import RelaxedTracer
from ._routine import Routine
from ._tensor import Tensor
from ._tensor_spec import TensorSpec
from ._variable import Variable

with_subgraphs.update({forms[0].name: forms[:2] for forms in (COND, WHILE_LOOP)})


def as_argument(value: Any, wanted: TensorSpec, owner: str, name: str) -> Tensor:
    """A tensor or variable that `wanted` admits. Only Python's numbers and lists are converted."""
    if not isinstance(value, Tensor):
        value = asarray(value) if hasattr(value, "dtype") else _from_python(value, wanted)
    if type(value) is Tensor:
        value._current()
        if not value._spec.known and not value._is_traced():
            value._known_spec()
    if not wanted.admits(value._spec):
        kind = ValueError if value.dtype == wanted.dtype else TypeError
        raise kind(f"{owner} takes {wanted} as {name}, not {value._spec}")
    return value  # type: ignore[no-any-return]


def _from_python(value: Any, wanted: TensorSpec) -> Tensor:
    plain = asarray(value)
    return asarray(value, dtype=wanted.dtype) if numbers_fit(plain, wanted.dtype) else plain


class Caller:
    """Checks the arguments of a call to a graph, and makes the call."""

    def __init__(self, graph: Graph) -> None:
        self._name, self._arguments = graph.name, graph.arguments
        self._written = {graph.name_of(effect.target) for effect in graph.effects}
        self._variables = list(graph.variables.values())
        self._routine = Routine(graph)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Tensor]:
        names = list(self._arguments)
        if len(args) > len(names) or set(names[len(args) :]) != set(kwargs):
            raise TypeError(
                f"{self._name} takes the arguments {names}, and was given {len(args)} by position"
                + f" and {list(kwargs)} by name" * bool(kwargs)
            )
        given = dict(zip(names, args, strict=False), **kwargs)
        tensors = [as_argument(given[x], self._arguments[x], self._name, x) for x in names]
        variables = self._variables + [x for x in tensors if isinstance(x, Variable)]
        if len(set(variables)) < len(variables):
            raise ValueError(f"{self._name} would get one variable twice; trace it for that case")
        for name, tensor in zip(names, tensors, strict=True):
            if name in self._written and not isinstance(tensor, Variable):
                raise TypeError(f"{self._name} writes to {name}, so that must be a variable")
        for scope in scopes():  # the steps follow their operands there
            tensors = [
                x if isinstance(x, Variable) else brought_to(scope.device, self._routine.op, [x])[0]
                for x in tensors
            ]
        return self._routine(tensors)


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

    def steps(self, rule: Callable[..., Any] | None = None) -> Iterator[int]:
        """Apply each step, or what `rule` gives for it, and yield its slot."""
        made = self._tracer._steps
        for at, step in enumerate(self._graph.steps):
            self.values[at] = self._ruled(at, step, rule) if rule else None
            if self.values[at] is None:
                self.values[at] = self._graph.apply_step(at, self.values)
            for new in range(self._counts[-1], len(made)):
                made[new] = made[new]._replace(origin=step.origin)
            self._counts.append(len(made))
            yield at

    def _ruled(self, at: int, step: Step, rule: Callable[..., Any]) -> Any:
        operands, spec = [self.values[slot] for slot in step.operands], self._graph.specs[at]
        if any(type(operand) is tuple for operand in operands):
            return None
        if step.op is GUARD:
            return None
        step = step._replace(settings=self._graph.settings_of(at, self.values))
        result = rule(step, *[operand._snapshot() for operand in operands])
        if result is None:
            return None
        results = tuple(map(asarray, result if spec.parts else (result,)))
        for tensor in results:
            tensor._current()
        have = [each._spec.example or each._spec for each in results]
        want = list(spec.parts or (spec,))
        if list(map(repr, have)) != list(map(repr, want)):
            raise ValueError(
                f"{self._graph.name_of(at)} is {want}, and cannot be replaced by {have}"
            )
        results = tuple(tensor._snapshot() for tensor in results)
        return results if spec.parts else results[0]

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


def retrace(graph: Graph, rule: Callable[..., Any]) -> Graph:
    trace = Retrace(graph)
    with trace.recording():
        for _ in trace.steps(rule):
            pass
    return trace.graph()
