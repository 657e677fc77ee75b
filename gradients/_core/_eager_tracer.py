"""Tracing a function while it runs, to learn what it read or to apply its ops again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..._ir import PART, GraphBuilder, Kind, Op, Params, Step, live_slots, pruned
from ..._queues import ambient, enter, leave
from ...ops._core import Tensor, apply
from ._recorder import Recorder
from ._table import Derivative

_OVERRIDE = Op("override", Kind.OPAQUE)  # stands for a call of `override`, and is never bound


class EagerTracer(Recorder, GraphBuilder[Any]):
    """Builds a graph of the ops that pass through it. Its note on a value is that value's slot.

    Of values, it keeps only the graph's inputs: tensors from outside, and Python scalars.
    """

    def __init__(self, allows_conversions: bool) -> None:
        Recorder.__init__(self)
        GraphBuilder.__init__(self)
        self.converted: list[int] | None = [] if allows_conversions else None
        self._constant: set[int] = set()  # steps that no tape followed, as after `stop_gradient`

    def slot(self, operand: Any) -> int:
        if type(operand) is not Tensor:
            return self.add_input(operand)
        if (slot := self.note_on(operand)) is None:
            self.mark(operand, slot := self.add_input(None))
            self.inputs[~slot] = operand._snapshot()
        return slot  # type: ignore[no-any-return]

    def read_variable(self, variable: Tensor, tensor: Tensor) -> None:
        """A read is an input of the graph, so recomputing sees the same value."""

    def start(self) -> None:
        enter(self, self._join)  # unlike a tape, it ignores other threads' ops

    def convert(self, value: Tensor, how: str) -> bool:
        if self.converted is not None:
            self.converted.append(self.slot(value))
        return self.converted is not None

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        result = apply(op, *operands, **params)
        self.add(op, operands, params, result)
        return result

    def add(self, op: Op, operands: Sequence[Any], params: Params, result: Any) -> None:
        at = self.add_step(Step(op, tuple(params.items()), tuple(map(self.slot, operands))))
        results = result if type(result) is tuple else (result,)
        slots = self.add_parts(at, len(results)) if type(result) is tuple else [at]
        if not any(map(is_followed, results)):
            self._constant.update(slots)
        for each, slot in zip(results, slots, strict=True):
            self.annotate(each, slot)

    def sources_of(self, outputs: Sequence[int]) -> list[int]:
        """The slots of the tensors from outside that a derivative of `outputs` could reach."""
        reads = [() if at in self._constant else x.operands for at, x in enumerate(self.steps)]
        return self._tensors_among(live_slots(reads, outputs))

    def _tensors_among(self, live: set[int]) -> list[int]:
        return [~at for at, x in enumerate(self.inputs) if ~at in live and type(x) is Tensor]

    def as_function(self, outputs: Sequence[int]) -> tuple[Callable[..., Any], list[Tensor]]:
        """A function that computes `outputs` again, and its arguments, which it does not hold."""
        live = live_slots([step.operands for step in self.steps], outputs)
        graph, slots = pruned(self.steps, outputs, live), self._tensors_among(live)
        is_constant = [at in self._constant for at in sorted(live) if at >= 0]
        scalars = [None if type(x) is Tensor else x for x in self.inputs]

        def dispatch(at: int, step: Step, operands: Sequence[Any]) -> Any:
            op, params = step.op, step.attrs
            result: Any
            if op is PART:
                result = operands[0][params["index"]]
            elif op is _OVERRIDE:
                result = override(params["derivative"], params["count"], *operands)
            else:
                result = apply(op, *operands, **params)
            if is_constant[at]:
                result._history = None
            return result

        def again(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(slots, tensors, strict=True))
            return graph.evaluate([given.get(~at, x) for at, x in enumerate(scalars)], dispatch)

        return again, [self.inputs[~slot] for slot in slots]


@contextmanager
def traced_eagerly(allows_conversions: bool = False) -> Iterator[EagerTracer]:
    tracer = EagerTracer(allows_conversions)
    try:
        with tracer.recording():
            yield tracer
    finally:
        tracer.release()


def is_followed(tensor: Tensor) -> bool:
    return any(type(recorder) is not EagerTracer for recorder in list(tensor._history or ()))


def override(derivative: Derivative, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The last `count` tensors, as the results of an op on the others that has `derivative`."""
    operands, values = tensors[: len(tensors) - count], tensors[len(tensors) - count :]
    results = tuple([Tensor(value._source, value._spec) for value in values])
    interceptors = ambient.get().interceptors
    for depth, recorder in enumerate(interceptors):
        if type(recorder) is EagerTracer:
            recorder.add(_OVERRIDE, tensors, {"derivative": derivative, "count": count}, results)
        elif isinstance(recorder, Recorder):
            enter(interceptors=interceptors[:depth])
            try:
                recorder.override(derivative, operands, values, results)
            finally:
                leave()
    return results
