"""`Routine`: calling a graph, as one node that reads and writes all its variables in one step.

Clients run this. LOCK makes the writes of a call that runs on its caller one step.
"""

import bisect
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from itertools import repeat
from typing import Any

import attrs
from numpy import ndarray

from ..._base import LOCK, strict_errstate
from ..._ir import PART, Body, Call, Kind, Op, Params, Spec, Step
from ..._queues import (
    Access,
    Ambient,
    Parts,
    ambient,
    defaults,
    deferred,
    enter,
    is_observed,
    leave,
    open_recorders,
    resolve,
)
from ..._running import run_inline, submit
from .._array import asarray
from .._core import (
    Tensor,
    Unplaced,
    apply,
    apply_several,
    current_tracer,
    expire_views,
    new_node,
    prepare,
)
from .._state import Variable
from ..random import Generator, _next_key
from ._graph import Effect, Graph

# The gradient of a whole call computes the call again. If the mean step costs more than this, it
# is cheaper for a tape to record the steps one by one.
_CHEAP_STEP_NS = 20_000

_ambient_now = ambient.get


def detached(graph: Graph) -> Graph:
    """`graph` with all that it is fed as arguments. Caches may hold it: it pins no user's data."""
    inputs = [x if x.is_constant else attrs.evolve(x, source=None) for x in graph.inputs]
    return attrs.evolve(graph, inputs=tuple(inputs))


def body_of(graph: Graph, *specs: Spec) -> Body:
    """The bound graph, which names the line of an op that fails."""
    body, places = graph.bind(specs), {slot: at for at, slot in enumerate(graph.fed)}
    for effect, slot in zip(graph.effects, body.program.outputs[len(graph.outputs) :], strict=True):
        home, made = specs[places[effect.target]].device, body.program.spec(slot).device
        if home is not made and not (home.is_host and made.is_host):
            raise ValueError(
                f"{graph.name} would write a value on {made} to {graph.name_of(effect.target)}, "
                f"which is on {home}; trace it with its arguments on their devices"
            )
    return attrs.evolve(body, origins=[step.origin for step in graph.steps])


CALL = Op("call", Kind.COMPOSITE, rule=lambda *specs, graph: body_of(graph, *specs))
"""A detached graph on its operands, with no writes. It is how a tape sees a call as one op."""


_SOURCE, _ARRAYS, _TENSORS = repeat("_source"), frozenset({ndarray}), frozenset({Tensor})
_source_of, _spec_of = operator.attrgetter("_source"), operator.attrgetter("_spec")


class Routine:
    """A graph, ready to be called. `strict` prepares it for calls in which any op may fail."""

    def __init__(self, graph: Graph, strict: bool = False) -> None:
        self.graph, self._strict = graph, strict
        calls = graph._traced_calls
        effects = graph.effects if strict else _observable_writes(graph.effects, calls)
        self._pure = attrs.evolve(detached(graph), effects=effects)
        rule = partial(body_of, self._pure)
        self.op = Op(graph.name, Kind.COMPOSITE, rule=rule, user_code=graph.has_user_code)
        self._count = len(graph.outputs)
        self._sources = [each.source for each in graph.fed_inputs]
        self._places = [at for at, source in enumerate(self._sources) if source is None]
        self._draws = [at for at, x in enumerate(self._sources) if isinstance(x, Generator)]
        self._writes = bool(effects)
        cost = sum(call.cost for call in calls)
        self._is_cheap = cost < _CHEAP_STEP_NS * len(graph.steps) and not self.op.user_code
        self._accesses = _accesses(graph, effects)
        last = {x.position: x.writes[-1][1] for x in self._accesses if x.writes}
        self._written, self._last_values = _items_getter(last), _items_getter(last.values())

    @cached_property
    def _strictly(self) -> "Routine":
        return Routine(self.graph, strict=True)

    def __call__(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs, given a tensor or a variable for each argument. No variable comes twice."""
        current = _ambient_now()
        if self._writes and not self._strict and strict_errstate() is not None:
            return self._strictly(arguments)
        operands = self._sources.copy()
        for at, argument in zip(self._places, arguments):  # noqa: B905
            operands[at] = argument
        for at in self._draws:
            operands[at] = _next_key(operands[at])
        if current.interceptors or open_recorders:
            with Unplaced():  # the graph has the copies that a scope made while it was traced
                current = _ambient_now()
                if is_observed(current):
                    return self._intercepted(current, operands)
        return self._launch(current, operands, self._count)[0]

    def _launch(
        self, current: Ambient, operands: list[Any], count: int | None
    ) -> tuple[list[Tensor], Sequence[Any]]:
        """The first `count` results, and the sources that they are computed from."""
        sources = versions = list(map(_source_of, operands))
        if not (ready := _ARRAYS.issuperset(map(type, sources))):
            sources = list(map(_latest, operands, versions))
            ready = _ARRAYS.issuperset(map(type, sources))
            versions = list(map(_version, operands, versions, sources))
        call = self.op.calls.get(key := tuple(map(_spec_of, operands)))
        if call is None:
            call = prepare(self.op, [Tensor(None, spec) for spec in key], {})[0]
        queue, specs = current.queue or defaults.queue, call.output.parts[:count]
        values = run_inline(queue, call, call.fast_run, sources) if ready and call.inline else None
        is_pure = not self._writes and _TENSORS.issuperset(map(type, operands))
        if values is not None and (is_pure or self._write_now(values, operands, versions)):
            return list(map(Tensor, values, specs)), sources
        pairs = zip(operands, self._accesses)  # noqa: B905
        variables = () if is_pure else [pair for pair in pairs if type(pair[0]) is not Tensor]
        node = new_node(current, call, sources)
        parts = Parts(node, len(specs), variables)
        try:
            submit(node)
        finally:
            for variable, access in variables:
                if access.writes:
                    expire_views(variable)
        queued, parts.versions = parts.versions, ()  # a reference would prevent donation
        return list(map(Tensor, parts.results, specs)), queued or sources

    def _write_now(self, values: Sequence[Any], operands: list[Any], versions: list[Any]) -> bool:
        """Make the writes of a call that ran on its caller, unless another write has come first."""
        written = self._written(operands)
        stores = map(setattr, written, _SOURCE, self._last_values(values))
        if written and LOCK._is_owned():  # in a signal's handler, so the write must be queued
            return False
        with LOCK:
            if any(map(operator.is_not, map(_source_of, operands), versions)) or deferred:
                return False
            any(stores)  # one call into C, so that Ctrl-C cannot come between two stores
        for variable in written:
            if variable._aliases is not None:
                expire_views(variable)
        return True

    def _intercepted(self, current: Ambient, operands: list[Any]) -> Sequence[Tensor]:
        if current_tracer() is not None:
            return self._inline(operands)
        if not (self._writes or self._is_cheap):
            return apply_several(self.op, *operands)[: self._count] if self._count else ()
        # Only the launch can tell which versions the writes build on, so tapes record after it.
        results, sources = self._launch(current, operands, None)
        for at, operand in enumerate(operands):
            if type(operand) is not Tensor:
                operands[at] = operand._announce(Tensor(sources[at], operand._spec))
        enter(interceptors=(_Launched(self._pure, tuple(results)), *current.interceptors))
        try:
            return apply_several(CALL, *operands, graph=self._pure)[: self._count]
        finally:
            leave()

    def _inline(self, operands: list[Any]) -> Sequence[Tensor]:
        """Apply the steps one by one, so that they become part of the trace under way."""
        graph, fed = self.graph, dict(zip(self.graph.fed, operands, strict=True))
        inputs = graph._with_constants(map(asarray, operands))
        values = {~index: tensor for index, tensor in enumerate(inputs)}
        effects = list(reversed(graph.effects))

        def write_up_to(count: int) -> None:
            while effects and effects[-1].after <= count:
                target, value, _ = effects.pop()
                fed[target].assign(values[value])

        def dispatch(at: int, step: Step, given: Sequence[Any]) -> Any:
            write_up_to(at)
            values[at] = graph.dispatch(at, step, given)
            return values[at]

        results = graph.evaluate(inputs, dispatch)
        write_up_to(len(graph.steps))
        return [tensor._snapshot() for tensor in results[: self._count]]


def _items_getter(places: Collection[int]) -> Callable[[Any], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(first := min(places, default=0), first + len(places)))


def _version(operand: Tensor, version: Any, source: Any) -> Any:
    return source if type(operand) is Tensor else version


def _latest(operand: Tensor, version: Any) -> Any:
    return operand._current() if type(operand) is Tensor else resolve(version, math.inf)


@attrs.frozen(eq=False)
class _Launched:
    """Sits below the tapes while they record a submitted call, and gives that call's results."""

    graph: Graph
    results: tuple[Tensor, ...]

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        return self.results if params.get("graph") is self.graph else apply(op, *operands, **params)

    def read_variable(self, variable: Variable, value: Tensor) -> None:
        pass

    def convert(self, value: Tensor, how: str) -> bool:
        return False


def _observable_writes(effects: Sequence[Effect], calls: Sequence[Call]) -> tuple[Effect, ...]:
    """The writes that may be a variable's last: no other follows before a step that can fail."""
    fallible = [at for at, call in enumerate(calls) if not call.batchable and call.op is not PART]
    last = {(each.target, bisect.bisect_left(fallible, each.after)): each for each in effects}
    return tuple(sorted(last.values(), key=lambda effect: effect.after))


def _accesses(graph: Graph, effects: Sequence[Effect]) -> list[Access]:
    """For each input that is fed, what a call does with it if it is a variable."""
    readers = Counter([*graph.outputs, *(slot for step in graph.steps for slot in step.operands)])
    readers.subtract(
        target
        for target, value, _ in graph.effects
        if value >= 0 and graph.steps[value].operands[:1] == (target,)
    )
    writes: dict[int, list[tuple[int, int]]] = {slot: [] for slot in graph.fed}
    for index, effect in enumerate(effects, len(graph.outputs)):
        writes[effect.target].append((effect.after, index))
    return [
        Access(position, readers[slot] > 0 or not made, tuple(made))
        for position, (slot, made) in enumerate(writes.items())
    ]
