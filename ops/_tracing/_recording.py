"""Recording a user's function as a `Graph`: its ops, what it captures, its draws and its writes."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import attrs
import numpy as np

from ..._base import Origin, numpy_errstate, strict_errstate, user_frame, user_line
from ..._devices import bind
from ..._ir import Array, Op, Params, Spec, spec_like
from ..._queues import enter, leave
from .._core import (
    Example,
    Sampler,
    Symbol,
    Tensor,
    TraceFrame,
    Tracer,
    apply,
    composite,
    current_tracer,
    open_traces,
    prepare,
    scopes,
)
from .._graphs import Effect, Graph, Input
from .._state import Variable
from ..random import KEY_SPEC, Generator
from ._guards import note_applies_ops, same_array

# Caches of calls and plans outlive a function, and with them its constants. So larger arrays are
# operands, which only the function holds.
_MAX_CONSTANT_BYTES = 1024


def _two_alike(draw: Sampler) -> Example:
    shape, dtype = draw.shape(), draw.dtype("fc")
    return [draw.array(shape, dtype), draw.array(shape, dtype)], {}


@composite("reread", reference=lambda value, variable: value, example=_two_alike)
def REREAD(value: Tensor, variable: Tensor) -> Tensor:
    """A read of what was written to a variable. Its gradient goes to the variable."""
    return value


@composite("custom_result", reference=lambda value, *operands: value, example=_two_alike)
def CUSTOM_RESULT(value: Tensor, *operands: Tensor) -> Tensor:
    """A result of a function with a custom gradient, so not to be differentiated op by op."""
    return value


def graph_tracer() -> "GraphTracer | None":
    return cast("GraphTracer | None", current_tracer())


class Read:
    """The value of a tensor from outside, as a function read it while it was traced."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._value = tensor, tensor._current()
        is_borrowed = type(self._value) is np.ndarray and not self._value.flags.writeable
        self._copy = self._value.copy("K") if is_borrowed else None
        self.conversion: str | None = None  # how it was converted, if that was implicit

    def still_holds(self) -> bool:
        if self.conversion is not None:
            self._tensor._check_conversion(self.conversion)
        is_same = self._tensor._current() is self._value
        return is_same and (self._copy is None or same_array(self._value, self._copy))


class GraphTracer(Tracer[Input]):
    """The interceptor at the bottom of the stack while a function, branch or loop is traced."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.scope = TraceFrame(name)
        self.outer = graph_tracer()
        self.has_custom_gradient = False
        self._effects: list[Effect] = []
        self.reads: dict[int, Read] = {} if self.outer is None else self.outer.reads
        self._arguments: dict[int, Tensor] = {}  # this and the next two are keyed by id
        self._captured: dict[int, Symbol] = {}  # of tensors that inputs hold
        self._made_here: dict[int, object] = {}
        self._versions: dict[Variable, tuple[Symbol, Symbol]] = {}  # the first and the latest
        self._scalars: dict[tuple[Spec, bytes], int] = {}
        self._errstate = numpy_errstate.get(None)

    @contextmanager
    def recording(self) -> Iterator[None]:
        enter(interceptors=(self, *scopes()))  # a device scope's copies become steps
        try:
            open_traces.add(self.scope)
            yield
        finally:
            open_traces.discard(self.scope)
            leave()
            self.scope.is_open = False

    def argument(self, spec: Spec, name: str = "", free: tuple[int, ...] = ()) -> Tensor:
        tensor = Tensor(self._add(Input(spec, None, name, free)), spec)._as_array()
        self._arguments[id(tensor)] = tensor
        return tensor

    def variable_argument(self, like: Variable, name: str = "") -> Variable:
        """Stands for whichever variable each call passes."""
        variable = object.__new__(Variable)
        Tensor.__init__(variable, symbol := self._add(Input(like._spec, None, name)), like._spec)
        variable.trainable, variable.name = like.trainable, like.name
        self._versions[variable] = symbol, symbol
        return variable

    def _add(self, given: Input) -> Symbol:
        return Symbol(self.add_input(given), self.scope)

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        if numpy_errstate.get(None) is not self._errstate and strict_errstate():
            raise NotImplementedError(
                f"{self.scope.name} cannot be traced with `np.errstate` inside it, at "
                f"{user_line()}; put that around the call"
            )
        symbols = [self.symbol(x) if type(x) is Tensor else None for x in operands]
        call, sources, _ = prepare(op, operands, params)
        slots = [
            self._scalar(source) if symbol is None else symbol.slot
            for symbol, source in zip(symbols, sources, strict=True)
        ]
        frame = user_frame()
        origin = Origin(frame.f_code.co_filename, frame.f_lineno)
        note_applies_ops(frame.f_globals.get("__name__"))
        return self.add_call(call, slots, self.scope, origin)

    def _scalar(self, value: Array) -> int:
        key = spec_like(value), value.tobytes()
        if key not in self._scalars:
            self._scalars[key] = self._add(Input(key[0], value)).slot
        return self._scalars[key]

    def symbol(self, tensor: Tensor) -> Symbol:
        """What stands for `tensor` in this trace. One from outside is captured."""
        source = tensor._source
        if type(source) is Symbol:
            if source.scope is self.scope:
                return source
            self._check_visible(source)
        elif not tensor._spec.known:
            tensor._known_spec()
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = self._add(Input(tensor._spec, tensor))
        return self._captured[id(tensor)]

    def _check_visible(self, symbol: Symbol) -> None:
        if self.outer is None:
            raise symbol.misplaced()
        if symbol.scope is not self.outer.scope:
            self.outer._check_visible(symbol)

    def note_made(self, made: object) -> None:
        """Note a constant or a generator that the function itself has made."""
        self._made_here[id(made)] = made

    def has_made(self, made: object) -> bool:
        return id(made) in self._made_here or (self.outer is not None and self.outer.has_made(made))

    def note_read(self, tensor: Tensor) -> None:
        """Note that Python has read the value of `tensor`, which the trace then depends on."""
        if not self.has_made(tensor) and id(tensor) not in self.reads:
            self.reads[id(tensor)] = Read(tensor)

    def convert(self, value: Tensor, how: str) -> bool:
        value.result()
        if id(value) in self.reads:
            self.reads[id(value)].conversion = how
        return True

    def before_assignment(self, tensor: Tensor) -> None:
        """Refuse to write to a tensor that the caller can see."""
        source = tensor._source
        if type(source) is Symbol and source.scope is self.scope:
            if id(tensor) not in self._arguments:
                return
        elif id(tensor) in self._made_here:
            if symbol := self._captured.pop(id(tensor), None):  # earlier steps read the old value
                self._replace(symbol.slot, Tensor(source, tensor._spec))
            tensor._source = self._add(Input(tensor._spec, Tensor(source, tensor._spec)))
            return
        raise TypeError(
            f"{user_line()} assigns to a tensor from outside {self.scope.name}, or to a view of "
            "one, which a trace cannot do; work on a `copy()` and return it, or use a variable"
        )

    def _replace(self, slot: int, source: Any) -> None:
        self.inputs[~slot] = attrs.evolve(self.inputs[~slot], source=source)

    def key_from(self, generator: Generator) -> Tensor:
        return Tensor(self._add(Input(KEY_SPEC, generator)), KEY_SPEC)

    def versions_of(self, variable: Variable) -> tuple[Symbol, Symbol]:
        if variable not in self._versions:
            if type(variable._source) is Symbol:
                self._check_visible(variable._source)
            symbol = self._add(Input(variable._spec, variable, variable.name or ""))
            self._versions[variable] = symbol, symbol
        return self._versions[variable]

    @property
    def written(self) -> list[Variable]:
        return [each for each, (first, latest) in self._versions.items() if latest is not first]

    def note_custom_gradient(self, value: Tensor, operands: Sequence[Tensor]) -> Tensor:
        self.has_custom_gradient = True
        return apply(CUSTOM_RESULT, value, *operands)

    def read_variable(self, variable: Variable, value: Tensor) -> None:
        first, latest = self.versions_of(variable)
        if latest is not first and variable.dtype.kind in "fc":
            call = bind(REREAD, (variable._spec,) * 2)
            latest = self.add_call(call, (latest.slot, first.slot), self.scope, user_line())._source
        value._source = latest

    def write_variable(
        self, variable: Variable, op: Op, operands: Sequence[Any], params: Params
    ) -> Symbol:
        first, latest = self.versions_of(variable)
        old = Tensor(latest, variable._spec)
        latest = self.symbol(self.intercept(op, (old, *operands), params))
        self._versions[variable] = first, latest
        self._effects.append(Effect(first.slot, latest.slot, len(self.steps)))
        return latest

    def graph(self, outputs: tuple[int, ...]) -> Graph:
        """End the trace. A small captured tensor that nothing else holds becomes a constant."""
        self._made_here.clear()
        for slot in range(-len(self.inputs), 0):
            tensor = self.inputs[~slot].source
            if type(tensor) is Tensor and _could_be_constant(tensor):
                value, reference = tensor._source, weakref.ref(tensor)
                self._replace(slot, value)
                del tensor
                if (alive := reference()) is not None:
                    self._replace(slot, alive)
        if self.outer is not None and self.has_custom_gradient:
            self.outer.has_custom_gradient = True
        steps, effects = tuple(self.steps), tuple(self._effects)
        return Graph(tuple(self.inputs), steps, outputs, effects, self.scope.name)


def _could_be_constant(tensor: Tensor) -> bool:
    value = tensor._source
    is_own = type(value) is np.ndarray and value.flags.writeable  # and not borrowed
    return is_own and value.nbytes <= _MAX_CONSTANT_BYTES and not tensor._history
