"""What tapes and accumulators share: following values from op to op.

A tensor is a name that assignment can point elsewhere, so what is followed is its `History`, which
goes with the value. Each recorder keeps its note on a value there, and refers to the history only
weakly: a note lasts while some tensor or later note needs it, and no longer than its recorder.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .. import ops
from .._ambient import Stack, ambient, enter, leave
from .._node import LOCK
from .._op import Attrs, Kind, Op
from ..ops._device import Unplaced, stacked
from ..ops._dispatch import apply, apply_binary, constant, prepare
from ..ops._lengths import relaxed_traces
from ..ops._relaxing import prepare_example, varies
from ..ops._tensor import History, Tensor
from ._primitives import STOP_GRADIENT
from ._replay import replay
from ._stand_ins import stand_in
from ._table import Derivative, table

_MIN_PRUNE_AT = 256


class Recorder:
    """An interceptor that differentiates. Any thread may run it."""

    is_forward = False

    def __init__(self) -> None:
        self.histories: list[weakref.ref[History]] = []  # in the order of their values
        self._prune_at = _MIN_PRUNE_AT

    def start(self) -> None:
        if self in ambient.get().interceptors:
            raise RuntimeError("this tape or accumulator is already recording here")
        enter(self, self._join)

    def _join(self, around: Stack) -> Stack:
        return stacked(around, self)

    def stop(self) -> None:
        leave(self)

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    def value_of(self, tensor: Tensor) -> Tensor:
        """The present value of a tensor or a variable, as this recorder would see it."""
        value = ops.asarray(tensor)
        if type(tensor) is not Tensor:
            self.read_variable(tensor, value)
        value._current()
        return value._snapshot()

    def note_on(self, tensor: Tensor) -> Any:
        history = tensor._history
        return None if history is None else history.get(self)

    def mark(self, tensor: Tensor, note: Any) -> History:
        """`annotate` a tensor that other threads may be marking too."""
        with LOCK:
            if tensor._history is None:
                tensor._history = History()
        return self.annotate(tensor, note)

    def annotate(self, tensor: Tensor, note: Any) -> History:
        history = tensor._history
        if history is None:
            history = tensor._history = History()
        history[self] = note
        self.histories.append(weakref.ref(history))
        if len(self.histories) > self._prune_at:
            self._prune()
        return history

    def _prune(self) -> None:
        with LOCK:
            count = len(self.histories)  # another thread may append meanwhile
            self.histories[:count] = [each for each in self.histories[:count] if each()]
        self._prune_at = _MIN_PRUNE_AT + 2 * len(self.histories)

    def release(self) -> None:
        """Take back every note."""
        references, self.histories = self.histories, []
        for reference in references:
            if history := reference():
                history.pop(self, None)

    def intercept(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        tracked = False
        for operand in operands:
            if type(operand) is Tensor and (history := operand._history) and self in history:
                tracked = True
                break
        derivative = table.get(op)
        has_none = derivative is None or (derivative.only_reverse and self.is_forward)
        if has_none and tracked and op.kind is Kind.COMPOSITE:
            is_free = bool(relaxed_traces) and varies(operands, attrs)
            call, sources, _ = (prepare_example if is_free else prepare)(op, operands, attrs)
            pairs = zip(operands, sources, strict=True)
            operands = [x if type(x) is Tensor else constant(source) for x, source in pairs]
            if call.body is not None and is_free:
                return self._decompose(op, operands, attrs)
            if call.body is not None:
                with Unplaced():  # its constants are not the user's to move
                    return replay(call.body, operands, self.intercept)
        if op.ufunc is not None and len(operands) == 2 and not attrs:
            result: Any = apply_binary(op, operands[0], operands[1])
        else:
            result = apply(op, *operands, **attrs)
        if not tracked or op is STOP_GRADIENT:
            return result
        if type(result) is tuple or result._spec.dtype.kind in "fc":
            self.record(derivative or stand_in(op), op, operands, attrs, result)
        return result

    def _decompose(self, op: Op, operands: Sequence[Tensor], attrs: Attrs) -> Any:
        """A body holds for one size only, so follow the code that it would be traced from."""
        assert op.decomposition is not None
        with self.recording():
            result = op.decomposition(*[x._snapshot() for x in operands], **attrs)
            results = [result] if isinstance(result, Tensor) else result
            values = tuple(map(self.value_of, results))
        return values[0] if isinstance(result, Tensor) else values

    def record(
        self,
        derivative: Derivative,
        op: Op | None,
        operands: Sequence[Any],
        attrs: Attrs,
        result: Any,
    ) -> None:
        """Annotate `result`, a tensor or a tuple of them, given that some operand has a note."""
        raise NotImplementedError

    def override(
        self,
        derivative: Derivative,
        operands: Sequence[Tensor],
        values: Sequence[Tensor],
        results: tuple[Tensor, ...],
    ) -> None:
        """`results` are `values`, but are to be differentiated as `derivative` of `operands`."""
        if results and any(self.note_on(operand) is not None for operand in operands):
            self.record(derivative, None, operands, {}, results)

    def read_variable(self, variable: Tensor, tensor: Tensor) -> None:
        raise NotImplementedError


def is_inexact(value: Any) -> bool:
    return type(value) is Tensor and value._spec.dtype.kind in "fc"
