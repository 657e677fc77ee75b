"""`Tracer`, which records ops as the steps of a graph, and its use on composite ops."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..._base import Origin
from ..._devices import bind
from ..._ir import BareGraph, Body, Call, GraphBuilder, Op, Params, Program, Spec, Step
from ..._queues import Ambient, ambient
from ._dispatch import prepare
from ._symbols import Symbol, TraceFrame
from ._tensor import Tensor

T = TypeVar("T")


class Tracer(GraphBuilder[T]):
    """An interceptor that builds a graph. Subclasses say what becomes of tensors from outside."""

    def add_call(
        self,
        call: Call,
        operands: Sequence[int],
        scope: TraceFrame | None = None,
        origin: Origin | None = None,
    ) -> Any:
        """Record a call without running it. Gives a traced tensor, or a tuple of them."""
        slot = self.add_step(Step(call.op, tuple(call.attrs.items()), tuple(operands), origin))
        if not (specs := call.output.parts):
            return Tensor(Symbol(slot, scope, origin), call.output)
        symbols = [Symbol(part, scope, origin) for part in self.add_parts(slot, len(specs))]
        return tuple(map(Tensor, symbols, specs))


class _Decomposer(Tracer[Tensor]):
    """Traces a composite op. Tensors from outside become constants."""

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        call, sources, _ = prepare(op, operands, params)
        return self.add_call(call, [*map(self.slot, sources, call.inputs)])

    def read_variable(self, variable: Tensor, value: Tensor) -> None:
        raise TypeError("an op's decomposition cannot read a variable; pass it as an operand")

    def convert(self, value: Tensor, how: str) -> bool:
        return True

    def slot(self, source: Any, spec: Spec) -> int:
        return source.slot if isinstance(source, Symbol) else self.add_input(Tensor(source, spec))


def bind_program(graph: BareGraph, specs: Sequence[Spec]) -> Program:
    """`graph` for inputs of `specs`. Its steps must not come from outside the process."""
    calls = graph.bind_steps(specs, lambda _, step, inputs: bind(step.op, inputs, step.params))
    return Program.bound(graph, specs, calls)


def trace(function: Callable[..., Any], /, *specs: Spec, **params: Any) -> Body:
    """The program that `function` applies to tensors of `specs`."""
    tracer = _Decomposer()
    arguments = [Tensor(Symbol(tracer.add_input(Tensor(None, spec))), spec) for spec in specs]
    token = ambient.set(Ambient(interceptors=(tracer,)))
    try:
        return _body(tracer, len(specs), function(*arguments, **params))
    finally:
        ambient.reset(token)


def _body(tracer: _Decomposer, count: int, result: Tensor | Sequence[Tensor]) -> Body:
    results = [result] if isinstance(result, Tensor) else result
    outputs = tuple([tracer.slot(tensor._current(), tensor._spec) for tensor in results])
    specs = [tensor._spec for tensor in tracer.inputs]
    constants = tuple([tensor.result() for tensor in tracer.inputs[count:]])
    program = bind_program(BareGraph(tuple(tracer.steps), outputs), specs)
    return Body(program, constants, several=not isinstance(result, Tensor))
