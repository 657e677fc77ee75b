"""`Variable`: a tensor whose value is replaced by writes, in the order that they were submitted.

Its source is its latest version: a value, or the write that makes it. Clients replace that under
LOCK, in `_write_now` or by queueing a write, and read it with `Variable._read`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import _probes, ops
from .._ambient import Ambient, ambient, defaults, quiet, strict_errstate
from .._call import Call
from .._clients import current_client
from .._failures import deliver
from .._handle import Handle, fetch, wait_for
from .._node import LOCK, Node, resolve
from .._op import Attrs, Op
from .._residents import Resident
from .._signals import is_interrupt
from .._spec import Array
from .._submitting import submit
from .._waiting import block, deadline_of, suspend
from ._aliasing import Views
from ._conversion import PACK, asarray
from ._declare import composite, promoted
from ._device import brought_to
from ._dispatch import Operand, apply, new_node, prepare, up_to_date
from ._elementwise import ADD, SUBTRACT, as_operand
from ._examples import Example, Sampler
from ._operators import check_storable, keeps_spec
from ._symbols import current_tracer
from ._tensor import Tensor

__all__ = ["Variable"]

_IN_PLACE = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_VIEW_MEMBERS = (
    *("__getitem__", "__iter__", "T", "mT", "real", "imag", "conj", "conjugate"),
    *("reshape", "ravel", "squeeze", "swapaxes", "transpose", "view"),
)
_PLAIN_OPS = {"add": ADD, "subtract": SUBTRACT}
_ambient_now = ambient.get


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
    example=_write_example,
    promote=lambda old, value: (old, promoted(old, value)),
)
def WRITE(old: Tensor, value: Tensor, *, how: str) -> Tensor:
    """`value`, or the function `how` of both operands, in the shape, dtype and layout of `old`."""
    if how != "assign":
        new = getattr(ops, how)(old, value)
    else:
        new = value if value.shape == old.shape else ops.broadcast_to(value, old.shape)
    check_storable(how, new, old)
    return apply(PACK, ops.astype(new, old.dtype, copy=False))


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
            fetch(source) if type(source) is Node and source.call and source.call.away else source
        )

    def result(self, timeout: float | None = None) -> Array:
        deadline = deadline_of(timeout)
        if type(self._source) is Node:
            block(self._source, deadline)
        value = self._outcome()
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
        value = Tensor(resolve(source, math.inf) if type(source) is Node else source, self._spec)
        for interceptor in _ambient_now().interceptors:
            interceptor.read_variable(self, value)
        return value

    def _write(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Write:
        """Make `op(latest version, *operands)` the next version. It must have the same spec."""
        operands = brought_to(self._spec.device, op, operands)
        current, latest = _ambient_now(), self._source
        if current.interceptors and (tracer := current_tracer()) is not None:
            write = Write()
            write._source = tracer.write_variable(self, op, up_to_date(operands), attrs)
            return write
        call, sources, ready = prepare(op, (Tensor(latest, self._spec), *operands), attrs)
        if ready and (done := self._write_now(current, call, latest, sources)) is not None:
            return done
        write = Write()
        node = new_node(current, call, sources)
        sources[0] = latest = None  # queueing fills it in, and a hold would prevent overwriting
        node.inputs = tuple(sources)
        node.is_effect = node.is_update = True
        node.variable, write._source = self, node
        submit(node)
        return write

    def _write_now(
        self, current: Ambient, call: Call, latest: Any, values: Sequence[Array]
    ) -> Write | None:
        """Write on the caller, unless the write has to be queued."""
        queue = current.queue or defaults.queue
        if not (call.inline and queue.idle) or strict_errstate() is not None:
            return None
        write, start = Write(), _probes.logs and _probes.clock()
        try:
            write._source = quiet().run(call.run, *values)
        except Exception as error:
            if is_interrupt(error):
                raise
            return None  # it fails again as a node, and then takes the way of every late error
        with LOCK:
            if self._source is not latest:  # another write came first
                return None
            self._source = write._source
            queue.inline += 1
            if start:
                _probes.ran_on_caller(call, queue, start)
        return write

    def _combine(self, how: str, value: Any) -> Write:
        op, spec = _PLAIN_OPS.get(how), self._spec
        if op is not None and type(value) is Tensor:
            # An optimiser's step, spelt out: that takes a third off it on small tensors.
            values = self._source, value._source
            call, current = op.calls.get((spec, value._spec)), _ambient_now()
            ready = type(values[0]) is type(values[1]) is np.ndarray and not current.interceptors
            if ready and call is not None and call.output is spec:
                done = self._write_now(current, call, values[0], values)
                if done is not None:
                    return done
            del values  # a hold would prevent overwriting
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

    def _read_for_view(self) -> Tensor:
        """A read that nobody else holds. Writes through its views reach this variable."""
        value = self._read()
        value._aliases = Views(variable=self)
        return value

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


for _operator, _how in _IN_PLACE.items():
    setattr(Variable, f"__i{_operator}__", _in_place(_how))


def _on_a_read(name: str) -> Any:
    member = getattr(Tensor, name)
    if isinstance(member, property):
        return property(
            lambda self: getattr(self._read_for_view(), name),
            member.fset and (lambda self, value: setattr(self._read_for_view(), name, value)),
            doc=member.__doc__,
        )

    @wraps(member)
    def method(self: Variable, /, *args: Any, **kwargs: Any) -> Any:
        return member(self._read_for_view(), *args, **kwargs)

    return method


for _name in _VIEW_MEMBERS:
    setattr(Variable, _name, _on_a_read(_name))
