"""What tapes and accumulators share: following values from op to op.

A tensor is a name that assignment can point elsewhere, so what is followed is its `History`, which
goes with the value. Each recorder keeps its note on a value there, and refers to the history only
weakly: a note lasts while some tensor or later note needs it, and no longer than its recorder.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..._base import LOCK, Origin, line_outside_libraries, user_line
from ..._ir import PART, Body, Kind, Op, Params, Step
from ..._queues import Stack, ambient, enter, leave, open_recorders
from ...ops._core import (
    STALE,
    History,
    Tensor,
    Unplaced,
    apply,
    apply_binary,
    constant,
    is_watched_apart,
    live_views,
    prepare,
    prune_dead,
    relaxed_traces,
    stacked,
)
from ...ops._tracing import prepare_example, varies
from ._primitives import STOP_GRADIENT
from ._table import Derivative, describe, table

_MIN_PRUNE_AT = 256


class LostGradientError(TypeError):
    def __init__(self, action: str) -> None:
        super().__init__(
            f"a tape follows a tensor, but {line_outside_libraries()} {action}, where its gradient "
            "would be lost; use eagerly's ops in the tape's block, or make it a constant with "
            "`eg.stop_gradient`, `.numpy()` or `.item()`"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return TypeError, self.args


def _refuse_other_thread(line: Origin) -> None:
    raise NotImplementedError(
        f"the derivative leads through {line}, which another thread or task ran, so no tape "
        "recorded it; run it in the tape's block, or pass its result through `eg.stop_gradient`"
    )


_ELSEWHERE = describe("*operands", together=_refuse_other_thread)


def _note_unaware(tensor: Tensor, recorder: "Recorder") -> None:
    if (history := tensor._history) is not None:
        history.unaware = {*getattr(history, "unaware", ()), recorder}


class Fence:
    """Keeps what a recorder follows out of a submitted function, whenever that runs."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self.followed: dict[int, History] = {}  # by id: those that the recorder has released

    def fence(self) -> "Fence":
        return self

    def watches(self, variable: Any) -> bool:
        return self._recorder.watches(variable)

    def read_variable(self, variable: Tensor, value: Tensor) -> None:
        if self.watches(variable):
            value._history = value._history or History()
            value._history[self] = True

    def convert(self, value: Tensor, how: str) -> bool:
        history = value._history
        if history is not None and (
            self in history or self._recorder in history or id(history) in self.followed
        ):
            raise LostGradientError("uses it in a submitted function")
        return False

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        for operand in operands:
            if type(operand) is Tensor and op is not STOP_GRADIENT:
                self.convert(operand, "")
        return apply(op, *operands, **params)


class Recorder:
    """An interceptor that differentiates. Any thread may run it."""

    is_forward = False
    stand_in: Callable[[Op], Derivative]  # set by `_stand_ins`, which needs tapes

    def __init__(self) -> None:
        self.histories: list[weakref.ref[History]] = []  # in the order of their values
        self.is_spent = False  # it will give no more derivatives
        self._prune_at = _MIN_PRUNE_AT
        self._blocks = 0  # how many are open
        self._fences: weakref.WeakSet[Fence] | None = None

    def start(self) -> None:
        if self in ambient.get().interceptors:
            raise RuntimeError("this tape or accumulator is already recording here")
        self._blocks += 1
        open_recorders.add(self)
        enter(self, self._join)

    def _join(self, around: Stack) -> Stack:
        return stacked(around, self)

    def stop(self) -> None:
        leave(self)
        self._blocks -= 1
        if self._blocks <= 0:
            open_recorders.discard(self)

    def watches(self, variable: Any) -> bool:
        """Whether it would follow a read of `variable`."""
        return False

    def convert(self, value: Tensor, how: str) -> bool:
        if self.note_on(value) is not None and self in open_recorders and not self.is_spent:
            raise LostGradientError(f"converts it {how}")
        return False

    def read_elsewhere(self, variable: Any, value: Tensor) -> None:
        """Hear of a read by another thread or task, which may have nothing to do with this tape."""
        if self.watches(variable):
            self.read_variable(variable, value)
            _note_unaware(value, self)

    def applied_elsewhere(self, op: Op, operands: Sequence[Any], result: Any) -> None:
        """Hear of another thread's or task's op. No derivative may be taken through its result."""
        followed = [x for x in operands if type(x) is Tensor and self.note_on(x) is not None]
        results = [x for x in (result if type(result) is tuple else (result,)) if is_inexact(x)]
        if followed and results and op is not STOP_GRADIENT:
            self.record(_ELSEWHERE, None, operands, {"line": user_line()}, result)
            if all(self in getattr(x._history, "unaware", ()) for x in followed):
                for each in results:
                    _note_unaware(each, self)

    def fence(self) -> "Fence":
        """The interceptor for a function that is submitted while this records."""
        if self._fences is None:
            self._fences = weakref.WeakSet()
        self._fences.add(fence := Fence(self))
        return fence

    def take_histories(self) -> list[History]:
        """The histories that it has notes on. The caller removes those notes."""
        references, self.histories = self.histories, []
        histories = [history for reference in references if (history := reference())]
        for fence in self._fences or ():
            fence.followed.update(zip(map(id, histories), histories, strict=True))
        return histories

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    def value_of(self, tensor: Tensor) -> Tensor:
        """The present value of a tensor or a variable, as this recorder would see it."""
        value = tensor._read()
        if type(tensor) is not Tensor:
            self.read_variable(tensor, value)
        value._current()
        return value._snapshot()

    def note_on(self, tensor: Tensor) -> Any:
        history = tensor._history
        return None if history is None else history.get(self)

    def follow(self, tensor: Tensor, note: Any) -> None:
        """Start following `tensor`. Its existing views expire, so that they are followed too."""
        for view in live_views(tensor):
            if not is_watched_apart(view, tensor):
                view._source = STALE
        self.mark(tensor, note)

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
            with LOCK:
                self._prune_at = _MIN_PRUNE_AT + prune_dead(self.histories)
        return history

    def release(self) -> None:
        """Remove its note from every history."""
        for history in self.take_histories():
            history.pop(self, None)

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        tracked = False
        for operand in operands:
            if type(operand) is Tensor and (history := operand._history) and self in history:
                tracked = True
                break
        derivative = table.get(op)
        has_none = derivative is None or (derivative.only_reverse and self.is_forward)
        if has_none and tracked and op.kind is Kind.COMPOSITE:
            is_free = bool(relaxed_traces) and varies(operands, params)
            call, sources, _ = (prepare_example if is_free else prepare)(op, operands, params)
            pairs = zip(operands, sources, strict=True)
            operands = [x if type(x) is Tensor else constant(source) for x, source in pairs]
            if call.body is not None and is_free:
                return self._decompose(op, operands, params)
            if call.body is not None:
                with Unplaced():  # its constants are not the user's to move
                    return self._replay(call.body, operands)
        if op.ufunc is not None and len(operands) == 2 and not params:
            result: Any = apply_binary(op, operands[0], operands[1])
        else:
            result = apply(op, *operands, **params)
        if not tracked or op is STOP_GRADIENT:
            return result
        if type(result) is tuple or result._spec.dtype.kind in "fc":
            self.record(derivative or self.stand_in(op), op, operands, params, result)
        return result

    def _replay(self, body: Body, operands: Sequence[Tensor]) -> Any:
        """Follow a composite op through the ops of its body."""
        inputs = [*operands, *map(constant, body.constants)]
        return body.pack([x._snapshot() for x in body.graph.evaluate(inputs, self._follow_step)])

    def _follow_step(self, at: int, step: Step, operands: Sequence[Any]) -> Any:
        op, params, _, _ = step
        if op is PART:
            return operands[0][params[0][1]]
        return self.intercept(op, operands, dict(params))

    def _decompose(self, op: Op, operands: Sequence[Tensor], params: Params) -> Any:
        """A body holds for one size only, so follow the code that it would be traced from."""
        assert op.decomposition is not None
        with self.recording():
            result = op.decomposition(*[x._snapshot() for x in operands], **params)
            results = [result] if isinstance(result, Tensor) else result
            values = tuple(map(self.value_of, results))
        return values[0] if isinstance(result, Tensor) else values

    def record(
        self,
        derivative: Derivative,
        op: Op | None,
        operands: Sequence[Any],
        params: Params,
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
