"""Tracing once for many sizes.

The function runs at one size. A tensor that depends on a free axis gets a spec whose lengths are
`Length`s, and rules see only that spec's `example`. No rule needs to know: the formula of a length
is just "this axis of that value", and binding the graph works out the values in turn.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from attrs import evolve

from ..._base import user_line
from ..._ir import LENGTH, Call, Kind, Op, Params, SizeExpr, Spec, Step, find, substitute
from .._array import GUARD
from .._core import (
    NUMBER,
    Length,
    Symbol,
    Tensor,
    apply,
    prepare,
    present,
    relaxed_traces,
)
from .._graphs import Input
from ._recording import GraphTracer, graph_tracer


def _free_axes(spec: Spec) -> tuple[int, ...]:
    return tuple([axis for axis, length in enumerate(spec.shape) if type(length) is not int])


def _example(value: Any) -> Any:
    """An operand as it is in this run."""
    if type(value) is Tensor and value._spec.example is not None:
        return Tensor(value._source, value._spec.example)
    return present(value)


class RelaxedTracer(GraphTracer):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.depth: int = getattr(self.outer, "depth", 0) + 1
        self._assumed: set[SizeExpr] = set()
        # By the ids of the bases on both sides of a `reshape`: shapes that chose view or copy.
        self.reshaped: dict[int, list[tuple[Any, ...]]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        relaxed_traces.append(self)
        try:
            with super().recording():
                yield
        finally:
            relaxed_traces.remove(self)

    @property
    def is_current(self) -> bool:
        """Whether ops that are applied here go into this trace, or into one within it."""
        return self.encloses(graph_tracer())

    def encloses(self, tracer: GraphTracer | None) -> bool:
        while tracer is not None and tracer is not self:
            tracer = tracer.outer
        return tracer is self

    def argument(self, spec: Spec, name: str = "", free: tuple[int, ...] = ()) -> Tensor:
        free = free or _free_axes(spec)
        tensor = super().argument(spec.example or spec, name, free)
        self._relax(tensor, free)
        return tensor

    def _add(self, given: Input) -> Symbol:
        if (example := given.spec.example) is not None:  # captured from the trace around
            given = evolve(given, spec=example, free=_free_axes(given.spec))
        return super()._add(given)

    def _relax(self, tensor: Tensor, axes: Sequence[int]) -> None:
        spec = tensor._spec
        if axes and spec.known:
            alias = Tensor(tensor._source, spec)  # unaffected by assignments to `tensor`
            shape: list[Any] = list(spec.shape)
            for axis in axes:
                shape[axis] = Length(shape[axis], SizeExpr(LENGTH, alias, axis), self)
            with_lengths = tuple(shape)
            size = _product(with_lengths, self)
            tensor._spec = alias._spec = evolve(spec, shape=with_lengths, size=size, example=spec)

    def _slot(self, tensor: Any) -> int:
        return self.symbol(tensor).slot

    def assume(self, condition: SizeExpr) -> None:
        """Make the graph refuse sizes for which `condition` is false."""
        if self.scope.is_open:
            condition = condition.moved(self._slot)
            if condition not in self._assumed:
                self._assumed.add(condition)
                self.steps.append(Step(GUARD, (("holds", condition),), (), user_line()))
        elif self.outer is not None and self.outer.scope.is_open:
            raise TypeError(f"{user_line()} uses a length from inside {self.scope.name}")

    def before_assignment(self, tensor: Tensor) -> None:
        """A write shows whether a `reshape` copied, which depends on the axes of length 1."""
        super().before_assignment(tensor)
        for shape in self.reshaped.pop(id(tensor), ()):
            for length in shape:
                operator.eq(length, 1)  # which leaves a guard

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        def seen(length: Length) -> Any:
            return length if length.tracer.encloses(self) else length.fixed()

        param_items = substitute(tuple(params.items()), Length, seen)
        has_lengths = any(True for _ in find(param_items, Length))
        given, is_free = [], has_lengths
        for operand in operands:
            if type(operand) is Tensor and operand._spec.example is not None:
                operand, is_free = Tensor(self.symbol(operand), operand._spec.example), True
            given.append(operand)
        result = super().intercept(op, given, dict(substitute(param_items, Length, _example)))
        results = result if type(result) is tuple else (result,)
        if has_lengths:
            at = results[0]._source.slot - (type(result) is tuple)
            param_items = substitute(param_items, Length, lambda n: n.formula.moved(self._slot))
            self.steps[at] = self.steps[at]._replace(params=param_items)
        shaped = [x._spec for x in operands if type(x) is Tensor and x.ndim]
        if is_free and op.kind is Kind.ELEMENTWISE and len(shaped) == 1:
            # Sharing the operand's `Length`s saves guards when the two shapes are compared.
            spec, (model,) = result._spec, shaped
            result._spec = evolve(spec, shape=model.shape, size=model.size, example=spec)
            return result
        for tensor in results if is_free else ():
            self._relax(tensor, range(tensor.ndim))
        return result

    def lengths_as_tensors(self, op: Op, operands: Sequence[Any], params: Params) -> Sequence[Any]:
        """Each length among the operands gets the dtype that a Python number would."""
        if not any(type(operand) is Length for operand in operands):
            return operands
        call = prepare_example(op, operands, params)[0]
        return [
            apply(NUMBER, value=operand, dtype=spec.dtype) if type(operand) is Length else operand
            for operand, spec in zip(operands, call.inputs, strict=True)
        ]


def prepare_example(
    op: Op, operands: Sequence[Any], params: Params
) -> tuple[Call, list[Any], bool]:
    """`prepare`, at the sizes of this run."""
    for operand in operands:
        if type(operand) is Tensor:
            operand._current()
    param_items = dict(substitute(tuple(params.items()), Length, present))
    return prepare(op, list(map(_example, operands)), param_items)


def varies(operands: Sequence[Any], params: Params) -> bool:
    """Whether an op's sizes are not yet settled."""
    has_lengths = any(True for _ in find(tuple(params.values()), Length))
    return has_lengths or any(type(x) is Tensor and x._spec.example for x in operands)


def _product(shape: tuple[Any, ...], tracer: RelaxedTracer) -> Any:
    """`math.prod`, which also serves before the tracer has begun to record."""
    lengths = [each for each in shape if type(each) is Length]
    factor = math.prod(each for each in shape if type(each) is int)
    formula = lengths[0].formula if factor == 1 else SizeExpr("*", factor, lengths[0].formula)
    for length in lengths[1:]:
        formula = SizeExpr("*", formula, length.formula)
    return Length(math.prod(map(_example, shape)), formula, tracer, 2 * len(lengths))
