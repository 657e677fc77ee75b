"""Noting down the ops that a function applies, to learn what it read or to apply them again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ..._ir import Op, Params
from ..._queues import ambient, enter, leave
from ...ops._core import Tensor, apply
from ._recorder import Recorder
from ._table import Derivative


class Slot:
    """Stands for one value in a log."""

    __slots__ = ()


class Step(NamedTuple):
    run: Callable[..., Any]
    operands: list[Any]  # slots and Python scalars
    results: list[Slot]
    constant: bool  # no tape or accumulator followed it, as after `stop_gradient`


class Log(Recorder):
    """Its note on a value is a `Slot`. Of values, it keeps only those that came from outside."""

    def __init__(self, allows_conversions: bool) -> None:
        super().__init__()
        self.converted: list[Slot] | None = [] if allows_conversions else None
        self.inputs: dict[Slot, Tensor] = {}
        self.steps: list[Step] = []

    def slot(self, operand: Any) -> Any:
        if type(operand) is not Tensor:
            return operand
        slot = self.note_on(operand)
        if slot is None:
            self.mark(operand, slot := Slot())
            self.inputs[slot] = operand._snapshot()
        return slot

    def read_variable(self, variable: Tensor, tensor: Tensor) -> None:
        """A read comes from outside, so a replay sees the same value."""

    def start(self) -> None:
        enter(self, self._join)  # it is no concern of other threads

    def convert(self, value: Tensor, how: str) -> bool:
        if self.converted is not None:
            self.converted.append(self.slot(value))
        return self.converted is not None

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        result = apply(op, *operands, **params)
        self.add(partial(apply, op, **params), operands, result)
        return result

    def add(self, run: Callable[..., Any], operands: Sequence[Any], result: Any) -> None:
        results = result if type(result) is tuple else (result,)
        constant = not any(is_followed(each) for each in results)
        step = Step(run, list(map(self.slot, operands)), [Slot() for _ in results], constant)
        for each, slot in zip(results, step.results, strict=True):
            self.annotate(each, slot)
        self.steps.append(step)

    def needed_for(
        self, outputs: Sequence[Slot], *, constants: bool
    ) -> tuple[list[Step], list[Slot]]:
        """The steps and the inputs that lead to `outputs`; through constant steps only if asked."""
        needed, steps = set(outputs), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.results) and (constants or not step.constant):
                needed.update(slot for slot in step.operands if type(slot) is Slot)
                steps.append(step)
        return steps[::-1], [slot for slot in self.inputs if slot in needed]


@contextmanager
def new_log(allows_conversions: bool = False) -> Iterator[Log]:
    log = Log(allows_conversions)
    try:
        with log.recording():
            yield log
    finally:
        log.release()


def is_followed(tensor: Tensor) -> bool:
    return any(type(recorder) is not Log for recorder in list(tensor._history or ()))


def run_again(
    steps: Sequence[Step], inputs: Sequence[Slot], outputs: Sequence[Slot], *given: Tensor
) -> list[Tensor]:
    values = dict(zip(inputs, given, strict=True))
    last_reader = {x: step for step in steps for x in step.operands if type(x) is Slot}
    for step in steps:
        result = step.run(*[values[x] if type(x) is Slot else x for x in step.operands])
        for slot, each in zip(
            step.results, result if type(result) is tuple else (result,), strict=True
        ):
            if step.constant:
                each._history = None
            values[slot] = each
        for slot in step.operands:
            if last_reader.get(slot) is step and slot not in outputs:
                values.pop(slot, None)
    return [values[slot] for slot in outputs]


def override(derivative: Derivative, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The last `count` tensors, as the results of an op on the others that has `derivative`."""
    operands, values = tensors[: len(tensors) - count], tensors[len(tensors) - count :]
    results = tuple([Tensor(value._source, value._spec) for value in values])
    interceptors = ambient.get().interceptors
    for depth, recorder in enumerate(interceptors):
        if type(recorder) is Log:
            recorder.add(partial(override, derivative, count), tensors, results)
        elif isinstance(recorder, Recorder):
            enter(interceptors=interceptors[:depth])
            try:
                recorder.override(derivative, operands, values, results)
            finally:
                leave()
    return results
