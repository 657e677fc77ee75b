"""`Variable`: a tensor whose value is replaced by writes, in the order that they were submitted.

Its source is its latest version: a value, or the write that makes it. Clients replace that under
LOCK, on the caller or by queueing a write, and read it with `Variable._read`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike

from ..._api import Handle
from ..._base import LOCK
from ..._devices import Resident
from ..._ir import Array, Op, Params
from ..._queues import Node, ambient, current_client, defaults, deliver, open_recorders, resolve
from ..._running import ReentryError, block, deadline_of, fetch, run_inline, suspend, wait_for
from .. import _array as xp
from .._array import ADD, SUBTRACT, as_operand, asarray
from .._core import (
    PACK,
    Example,
    Operand,
    Sampler,
    Tensor,
    apply,
    brought_to,
    composite,
    current_tracer,
    expire_views,
    prepare,
    promoted,
    replace_value,
    swap_source,
    up_to_date,
)
from ._operators import ARITHMETIC, check_storable, keeps_spec

__all__ = ["Variable"]

_WRITES = {"assign", *(function.__name__ for function, _ in ARITHMETIC.values())}
_PLAIN_OPS = {"add": ADD, "subtract": SUBTRACT}
_ambient_now, _new = ambient.get, object.__new__


def _plain_write(old: Array, value: Array, *, how: str) -> Array:
    new = value if how == "assign" else getattr(np, how)(old, value)
    return np.array(np.broadcast_to(new, old.shape), old.dtype, order="C")


def _write_example(draw: Sampler) -> Example:
    old = draw.array(draw.shape(), draw.dtype("ifc"))
    value = draw.array(draw.broadcastable(old.shape), old.dtype)
    return [old, value], {"how": draw.choice(["assign", "add", "multiply"])}


@composite(
    "write",
    reference=_plain_write,
    forms={"how": Annotated[str, lambda how: how in _WRITES]},
    example=_write_example,
    promote=lambda old, value: (old, promoted(old, value)),
)
def WRITE(old: Tensor, value: Tensor, *, how: str) -> Tensor:
    """`value`, or the function `how` of both operands, in the shape, dtype and layout of `old`."""
    if how != "assign":
        new = getattr(xp, how)(old, value)
    else:
        new = value if value.shape == old.shape else xp.broadcast_to(value, old.shape)
    check_storable(how, new, old)
    return apply(PACK, xp.astype(new, old.dtype, copy=False))


class Write(Handle[Array]):
    """The outcome of one write: the value that it left, or why it did not happen.

    Unlike the variable, it never falls back on an earlier value.
    """

    __slots__ = ()

    _present = staticmethod(Tensor._present)

    def _current(self) -> Any:
        return self._source

    def _on_host(self) -> Any:
        source = self._source
        return (
            fetch(source)
            if type(source) is Node and source.call and source.call.off_host
            else source
        )

    def result(self, timeout: float | None = None) -> Array:
        deadline = deadline_of(timeout)
        try:
            if type(self._source) is Node:
                block(self._source, deadline)
            value = self._outcome()
        except ReentryError:
            value = wait_for(self._source, deadline)
        return self._present(wait_for(fetch(value), deadline) if type(value) is Resident else value)

    async def _await(self, source: Any) -> Array:
        await suspend(source if type(source) is Node else None)
        value = self._outcome()
        return await super()._await(value) if type(value) is Resident else self._present(value)

    def _outcome(self) -> Any:
        source = self._source
        if type(source) is not Node:
            return source
        if source.failure is None:
            return source.value
        client = current_client()
        with LOCK:
            deliver(source.failure, client)
        raise source.failure.to_raise()


class Variable(Tensor):
    """A tensor of fixed shape and dtype that can be written to, from any thread and executor.

    Using it reads the value left by the writes submitted so far. A write that fails, is skipped or
    is cancelled leaves the last good value.

    Args:
        trainable: Whether tapes watch it unasked. By default, if its dtype is real or complex.
        name: For messages.
    """

    __slots__ = ("name", "trainable")

    def __init__(
        self,
        initial_value: Operand,
        /,
        *,
        dtype: DTypeLike | None = None,
        trainable: bool | None = None,
        name: str | None = None,
    ) -> None:
        if (tracer := current_tracer()) is not None:
            raise TypeError(f"a variable cannot be made while {tracer.scope.name} is traced")
        value = asarray(initial_value, dtype=dtype)
        if not value._spec.known:
            value._known_spec()
        if trainable and value.dtype.kind not in "fc":
            raise TypeError(f"a variable of {value.dtype} has no gradient, so cannot be trainable")
        if isinstance(initial_value, Tensor):  # which may be borrowed, or in another layout
            value = apply(PACK, value)
        super().__init__(value._source, value._spec)
        self.trainable = value.dtype.kind in "fc" if trainable is None else bool(trainable)
        self.name = name

    def _read(self) -> Tensor:
        source = self._source
        value = _new(Tensor)  # `Tensor(source, spec)` is 0.1 us slower
        value._source = resolve(source, math.inf) if type(source) is Node else source
        value._spec, value._aliases, value._history = self._spec, None, None
        return self._announce(value) if open_recorders or _ambient_now().interceptors else value

    def _announce(self, value: Tensor) -> Tensor:
        """Tell tapes and traces that `value` is a read of this variable."""
        current = _ambient_now()
        for interceptor in current.interceptors:
            interceptor.read_variable(self, value)
        if open_recorders and not current.recorders:
            for recorder in open_recorders.copy():
                recorder.read_elsewhere(self, value)
        return value

    def _write(self, op: Op, operands: Sequence[Any], params: Params) -> Write:
        """Make `op(latest version, *operands)` the next version. It must have the same spec."""
        operands = brought_to(self._spec.device, op, operands)
        current, write = _ambient_now(), Write()
        try:
            if current.interceptors and (tracer := current_tracer()) is not None:
                write._source = tracer.write_variable(self, op, up_to_date(operands), params)
            else:
                call, sources, ready = prepare(
                    op, (Tensor(self._source, self._spec), *operands), params
                )
                expire_views(self)  # first, since their references prevent an update in place
                write._source = replace_value(current, self, call, sources, ready, is_effect=True)
        finally:
            expire_views(self)
        return write

    def _combine(self, how: str, value: Any) -> Write:
        op, spec = _PLAIN_OPS.get(how), self._spec
        if op is not None and type(value) is Tensor:
            # An optimiser's update is inlined here, which saves a third on small tensors.
            values = self._source, value._source
            call, current = op.calls.get((spec, value._spec)), _ambient_now()
            ready = type(values[0]) is type(values[1]) is np.ndarray and not current.interceptors
            if ready and call is not None and call.output is spec and call.inline:
                write, queue = Write(), current.queue or defaults.queue
                write._source = new = run_inline(queue, call, call.run, values)
                if new is not None and swap_source(self, values[0], new):
                    if self._aliases is not None:
                        expire_views(self)
                    return write
            del values  # these references would prevent an update in place
        if type(value) is Tensor and value._aliases is not None:
            value._current()  # a view that is taken again may come in another layout
        kind: Any = value._spec if type(value) is Tensor else type(value)
        if op is not None and keeps_spec(op, spec, kind):
            return self._write(op, (value,), {})
        return self._write(WRITE, (value,), {"how": how})

    def _fitting(self, name: str, value: Operand) -> Any:
        """`value` as an operand. Broadcasting all but a scalar would hide mistakes."""
        if type(value) is Tensor and value._spec is self._spec:
            return value
        operand = as_operand(value)
        if isinstance(value, list | tuple) and (operand.dtype.kind, self.dtype.kind) == ("i", "u"):
            operand = asarray(value, dtype=self.dtype)  # Python's integers have no signedness
        if type(operand) is Tensor and operand.shape not in (self._spec.shape, ()):
            raise ValueError(f"{name}: a value of shape {operand.shape} does not fit {self._label}")
        return operand

    def assign(self, value: Operand, /) -> Handle[Array]:
        """Replace the value by one of the same shape, or by a scalar. Gives the write's handle."""
        return self._combine("assign", self._fitting("assign", value))

    def assign_add(self, delta: Operand, /) -> Handle[Array]:
        """Add to the value, in one step that no other write comes between."""
        return self._combine("add", self._fitting("assign_add", delta))

    def assign_sub(self, delta: Operand, /) -> Handle[Array]:
        """Subtract from the value, in one step that no other write comes between."""
        return self._combine("subtract", self._fitting("assign_sub", delta))

    def _current(self) -> Any:
        return self._read()._source

    __hash__ = object.__hash__

    def __copy__(self) -> "Variable":
        return Variable(self, trainable=self.trainable, name=self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Variable":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Variable, trainable=self.trainable, name=self.name), (self.result(),)

    @property
    def _label(self) -> str:
        return f"variable {'' if self.name is None else repr(self.name) + ' '}of {self._spec}"

    def __repr__(self) -> str:
        text = repr(Tensor(self._source, self._spec))
        text = text.replace("Tensor", "Variable", 1).replace("\n ", "\n   ")
        return text if self.name is None else f"{text[:-1]}, name={self.name!r}{text[-1]}"


def _in_place(how: str) -> Callable[[Variable, Operand], Variable]:
    def method(self: Variable, other: Operand, /) -> Variable:
        self._combine(how, as_operand(other))
        return self

    return method


for _operator, (_function, _) in ARITHMETIC.items():
    setattr(Variable, f"__i{_operator}__", _in_place(_function.__name__))
