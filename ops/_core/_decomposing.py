"""Tracing a composite op's decomposition into a `Body`. Users' functions go by `_recording`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._devices import bind
from ..._ir import PART, Array, Body, Call, Instruction, Op, Params, Program, Spec
from ..._queues import Ambient, ambient
from ._dispatch import prepare
from ._symbols import Symbol
from ._tensor import Tensor


class Tracer:
    """The interceptor at the bottom of the stack while a decomposition is traced."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.arguments = [Tensor(Symbol(~index), spec) for index, spec in enumerate(specs)]
        self._inputs = list(specs)
        self._constants: list[Array] = []
        self._instructions: list[Instruction] = []

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        call, sources, _ = prepare(op, operands, params)
        result = self._record(call, tuple(map(self._slot, sources, call.inputs)))
        if not call.output.parts:
            return result
        return tuple(
            self._record(bind(PART, (call.output,), (("index", index),)), (result._source.slot,))
            for index in range(len(call.output.parts))
        )

    def read_variable(self, variable: Tensor, value: Tensor) -> None:
        raise TypeError("an op's decomposition cannot read a variable; pass it as an operand")

    def convert(self, value: Tensor, how: str) -> bool:
        return True

    def _record(self, call: Call, slots: tuple[int, ...]) -> Tensor:
        self._instructions.append((call, slots))
        return Tensor(Symbol(len(self._instructions) - 1), call.output)

    def _slot(self, source: Any, spec: Spec) -> int:
        if isinstance(source, Symbol):
            return source.slot
        self._constants.append(Tensor(source, spec).result())
        self._inputs.append(spec)
        return -len(self._inputs)

    def body(self, result: Tensor | Sequence[Tensor]) -> Body:
        results = [result] if isinstance(result, Tensor) else result
        outputs = tuple([self._slot(tensor._current(), tensor._spec) for tensor in results])
        program = Program(tuple(self._inputs), tuple(self._instructions), outputs)
        return Body(program, tuple(self._constants), several=not isinstance(result, Tensor))


def trace(function: Callable[..., Any], /, *specs: Spec, **params: Any) -> Body:
    """The program that `function` applies to tensors of `specs`."""
    tracer = Tracer(specs)
    token = ambient.set(Ambient(interceptors=(tracer,)))
    try:
        return tracer.body(function(*tracer.arguments, **params))
    finally:
        ambient.reset(token)
