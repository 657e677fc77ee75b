"""`Routine`: calling a graph, as one node that reads and writes all its variables in one step.

Clients run this. LOCK makes the writes of a call that runs on its caller one step.
"""

import bisect
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import attrs
from numpy import ndarray

from .. import _probes
from .._ambient import Ambient, ambient, defaults, enter, leave, quiet, strict_errstate
from .._call import PART, Call
from .._node import LOCK, resolve
from .._op import Attrs, Kind, Op
from .._parts import Access, Parts
from .._program import Body
from .._signals import is_interrupt
from .._spec import Spec
from .._submitting import submit
from ._conversion import asarray
from ._device import Unplaced
from ._dispatch import apply, apply_several, constant, new_node, prepare
from ._graph import Effect, Graph
from ._symbols import current_tracer
from ._tensor import Tensor
from ._variable import Variable
from .random import Generator, _next_key

# The gradient of a whole call computes the call again. With steps dearer than this, it is cheaper
# for a tape to follow them one by one.
_LIGHT_STEP_NS = 20_000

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


def has_user_code(body: Body) -> bool:
    return any(call.has_user_code for call, _ in body.program.instructions)


class Routine:
    """A graph, ready to be called. `strict` prepares it for calls in which any op may fail."""

    def __init__(self, graph: Graph, strict: bool = False) -> None:
        self.graph, self._strict = graph, strict
        body, fed = graph.bind(), graph.fed
        effects = graph.effects if strict else _lasting(graph.effects, body)
        self._pure = attrs.evolve(detached(graph), effects=effects)
        rule = partial(body_of, self._pure)
        self.op = Op(graph.name, Kind.COMPOSITE, rule=rule, user_code=has_user_code(body))
        self._count = len(graph.outputs)
        self._sources = [graph.inputs[~slot].source for slot in fed]
        self._places = [at for at, source in enumerate(self._sources) if source is None]
        self._draws = [at for at, x in enumerate(self._sources) if isinstance(x, Generator)]
        self._writes = bool(effects)
        cost = sum(call.cost for call, _ in body.program.instructions)
        self._is_light = cost < _LIGHT_STEP_NS * len(graph.steps) and not self.op.user_code
        self._accesses = _accesses(graph, effects)

    @cached_property
    def _strictly(self) -> "Routine":
        return Routine(self.graph, strict=True)

    def __call__(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs, given a tensor or a variable for each argument. No variable comes twice."""
        current, errstate = _ambient_now(), strict_errstate()
        if errstate is not None and self._writes and not self._strict:
            return self._strictly(arguments)
        operands = self._sources.copy()
        for at, argument in zip(self._places, arguments):  # noqa: B905
            operands[at] = argument
        for at in self._draws:
            operands[at] = _next_key(operands[at])
        if current.interceptors:
            with Unplaced():  # the graph has the copies that a scope made while it was traced
                current = _ambient_now()
                if current.interceptors:
                    return self._intercepted(current, operands)
        return self._launch(current, operands, errstate is None)[0]

    def _launch(
        self, current: Ambient, operands: list[Any], lenient: bool
    ) -> tuple[list[Tensor], Sequence[Any]]:
        """The results, and the sources that they are computed from."""
        variables, versions, key, sources, ready = [], [], [], [], True
        for operand, access in zip(operands, self._accesses):  # noqa: B905
            source = operand._source
            if type(operand) is not Tensor:
                variables.append((operand, access))
                versions.append(source)
                if type(source) is not ndarray:
                    source = resolve(source, math.inf)
            elif type(source) is not ndarray:
                source = operand._current()
            ready = ready and type(source) is ndarray
            key.append(operand._spec)
            sources.append(source)
        call = self.op.calls.get(tuple(key))
        if call is None:
            call = prepare(self.op, [Tensor(None, spec) for spec in key], {})[0]
        queue, specs = current.queue or defaults.queue, call.output.parts
        if not current.interceptors:  # only a tape needs what is written
            specs = specs[: self._count]
        if ready and lenient and call.inline and queue.idle:
            start = _probes.logs and _probes.clock()
            values = _run_now(call, sources, variables, versions)
            if values is not None:
                queue.inline += 1
                if start:
                    _probes.ran_on_caller(call, queue, start)
                return list(map(Tensor, values, specs)), sources
        node = new_node(current, call, sources)
        parts = Parts(node, len(specs), variables)
        submit(node)
        queued, parts.versions = parts.versions, ()  # a hold would prevent overwriting
        return list(map(Tensor, parts.results, specs)), queued or sources

    def _intercepted(self, current: Ambient, operands: list[Any]) -> Sequence[Tensor]:
        if current_tracer() is not None:
            return self._inline(operands)
        if not (self._writes or self._is_light):
            return apply_several(self.op, *operands)[: self._count] if self._count else ()
        # Only the launch can tell which versions the writes build on, so tapes hear afterwards.
        results, sources = self._launch(current, operands, strict_errstate() is None)
        for at, operand in enumerate(operands):
            if type(operand) is not Tensor:
                operands[at] = Tensor(sources[at], operand._spec)
                for interceptor in current.interceptors:
                    interceptor.read_variable(operand, operands[at])
        enter(interceptors=(_Launched(self._pure, tuple(results)), *current.interceptors))
        try:
            return apply_several(CALL, *operands, graph=self._pure)[: self._count]
        finally:
            leave()

    def _inline(self, operands: list[Any]) -> Sequence[Tensor]:
        """Apply the steps one by one, so that they become part of the trace under way."""
        graph, fed = self.graph, dict(zip(self.graph.fed, operands, strict=True))
        values: dict[int, Any] = {
            ~index: constant(each.source) if each.is_constant else asarray(fed[~index])
            for index, each in enumerate(graph.inputs)
        }
        effects = list(reversed(graph.effects))
        for at in range(len(graph.steps) + 1):
            while effects and effects[-1].after <= at:
                target, value, _ = effects.pop()
                fed[target].assign(values[value])
            if at < len(graph.steps):
                values[at] = graph.apply_step(at, values)
        return [values[slot]._snapshot() for slot in graph.outputs]


def _run_now(
    call: Call, sources: list[Any], variables: list[tuple[Variable, Access]], versions: list[Any]
) -> Any:
    """Compute and write on the caller. None if it fails, or if another write came first."""
    try:
        values = quiet().run(call.quick, *sources)
    except Exception as error:
        if is_interrupt(error):
            raise
        return None  # it fails again as a node, and then takes the way of every late error
    if variables:
        with LOCK:
            for (variable, _), version in zip(variables, versions):  # noqa: B905
                if variable._source is not version:
                    return None
            for variable, access in variables:
                if access.writes:
                    variable._source = values[access.writes[-1][1]]
    return values


@attrs.frozen(eq=False)
class _Launched:
    """The interceptor below the tapes while they hear of a call that has been made."""

    graph: Graph
    results: tuple[Tensor, ...]

    def intercept(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        return self.results if attrs.get("graph") is self.graph else apply(op, *operands, **attrs)

    def read_variable(self, variable: Variable, value: Tensor) -> None:
        pass


def _lasting(effects: Sequence[Effect], body: Body) -> tuple[Effect, ...]:
    """The writes that can be a variable's last: no other follows, or something may fail first."""
    calls = [call for call, _ in body.program.instructions]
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
