"""Dispatch: from an op and its operands to a tensor, through the interceptors if there are any.

Clients run this.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, cast

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from ..._base import (
    ONE,
    ROUNDS_DOWN,
    ROUNDS_UP,
    TINY,
    is_interrupt,
    numpy_errstate,
    quiet,
    strict_errstate,
)
from ..._devices import Resident, bind
from ..._ir import Array, Call, Op, Params, Spec, spec_like, spec_of
from ..._queues import (
    Ambient,
    Node,
    Parts,
    _failures,
    _probes,
    ambient,
    current_client,
    defaults,
    looping_node,
    open_recorders,
)
from ..._running import run_inline, submit
from ._lengths import relaxed_traces
from ._policy import check_operands
from ._symbols import Symbol, current_tracer
from ._tensor import Role, Tensor

Operand: TypeAlias = Tensor | ArrayLike

PYTHON_SCALARS = frozenset({bool, int, float, complex})
_VALUES = (Resident, ndarray)
_NO_ATTRS: Params = {}
_MAX_CACHED_CALLS = 1024  # for each op
# Python builds a bound method for each call on an imported name, at 40 ns apiece.
_new, _ambient_now, _errstate_now = object.__new__, ambient.get, numpy_errstate.get
_set_ambient, _reset_ambient = ambient.set, ambient.reset


class Interceptor(Protocol):
    """A tape, a tracer or a device scope. Push one with `_ambient.enter`."""

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        """Give the op's result. Ops applied meanwhile see only the interceptors below this one.

        Each operand is a Python scalar or an up-to-date tensor.
        """

    def read_variable(self, variable: Any, value: Tensor, /) -> None:
        """Hear that `value` is what has just been read from `variable`."""

    def convert(self, value: Tensor, how: str, /) -> bool:
        """Hear of an implicit conversion, or refuse it. True keeps it from those below."""


def apply(op: Op, /, *operands: Operand, **params: Any) -> Tensor:
    """Run `op` now, if that is cheaper than a hand-off and breaks no order, or else queue it."""
    current = _ambient_now()
    if current.interceptors or (open_recorders and not open_recorders <= current.recorders):
        return _intercept(current, op, operands, params)  # type: ignore[no-any-return]
    call, sources, ready = prepare(op, operands, params)
    return _launch(current, call, sources, ready)


apply_several = cast("Callable[..., tuple[Tensor, ...]]", apply)
"""`apply`, for an op whose rule declares several results."""


def apply_binary(op: Op, left: Any, right: Any) -> Tensor:
    """`apply` for two operands and one result.

    It spells out the run on the caller, which halves what dispatch adds to a small `a + b`.
    """
    current = _ambient_now()
    if current.interceptors or (open_recorders and not open_recorders <= current.recorders):
        return _intercept(current, op, (left, right), _NO_ATTRS)  # type: ignore[no-any-return]
    left_kind: object
    right_kind: object
    if type(left) is Tensor:
        first, left_kind = left._source, left._spec
    else:
        first, left_kind = left, type(left)
    if type(right) is Tensor:
        second, right_kind = right._source, right._spec
    else:
        second, right_kind = right, type(right)
    call = op.calls.get((left_kind, right_kind))
    if call is None:
        return _launch(current, *prepare(op, (left, right), _NO_ATTRS))
    if first is left:
        first = scalar_array(left, call.inputs[0])
    if second is right:
        second = scalar_array(right, call.inputs[1])
    if type(first) is ndarray and type(second) is ndarray:
        queue = current.queue or defaults.queue
        # With no error state set, the default makes this one test turn away profiled calls too.
        is_plain = call.inline and queue.idle and _errstate_now(_probes.logs) is None
        if (
            is_plain and TINY + TINY > 0.0 and ONE + ROUNDS_UP > ONE + ROUNDS_DOWN
        ):  # `is_default_mode`
            tensor = _new(Tensor)  # `Tensor(value, spec)` is 0.1 us slower
            try:
                tensor._source = quiet().run(call.fast_run, first, second)
            except Exception as error:
                if is_interrupt(error):
                    raise
                return apply(op, left, right)
            tensor._spec = call.output
            tensor._aliases = tensor._history = None
            queue.inline += 1
            return tensor
        return _launch(current, call, (first, second), True)
    # Queueing is spelt out too, which takes a quarter off an op on a GPU, where every op is queued.
    since = _failures.last_delivery  # an older node may stand on a write that has been undone
    if (
        (not first.done and first.seq > since if type(first) is Node else type(first) in _VALUES)
        and (
            not second.done and second.seq > since
            if type(second) is Node
            else type(second) in _VALUES
        )
        and call.output.known
    ):
        queue = current.queue or defaults.queue
        node = Node(queue, current_client(), current.work, (first, second), call.nbytes, call)
        if _errstate_now(None) is not None:
            node.errstate = strict_errstate()
        submit(node)
        tensor = _new(Tensor)
        tensor._source, tensor._spec = node, call.output
        tensor._aliases = tensor._history = None
        return tensor
    return apply(op, left, right)


def _launch(current: Ambient, call: Call, sources: Sequence[Any], ready: bool) -> Tensor:
    if ready and call.inline:
        value = run_inline(current.queue or defaults.queue, call, call.fast_run, sources)
        if value is not None:
            spec = call.output
            if spec.parts:
                return tuple(map(Tensor, value, spec.parts))  # type: ignore[return-value]
            tensor = _new(Tensor)
            tensor._source, tensor._spec = value, spec
            tensor._aliases = tensor._history = None
            return tensor
    node = new_node(current, call, sources)
    if specs := call.output.parts:
        parts = Parts(node, len(specs))
        submit(node)
        return tuple(map(Tensor, parts.results, specs))  # type: ignore[return-value]
    submit(node)
    return Tensor(node, call.output)


def new_node(current: Ambient, call: Call, sources: Sequence[Any]) -> Node:
    for source in sources:
        if type(source) is Symbol:
            raise source.misplaced()
    queue = current.queue or defaults.queue
    node = Node(queue, current_client(), current.work, tuple(sources), call.nbytes, call)
    if _errstate_now(None) is not None:
        node.errstate = strict_errstate()
    if call.loops:
        node.parent = looping_node.get()
    return node


def prepare(op: Op, operands: Sequence[Any], params: Params) -> tuple[Call, list[Any], bool]:
    """The call, its operands' sources, and whether those are all values. Raises on a mistake."""
    key: list[Any] = []
    sources = []
    ready, has_scalars = True, False
    for operand in operands:
        if type(operand) is not Tensor:
            if type(operand) in PYTHON_SCALARS:
                key.append(type(operand))
                sources.append(operand)
                has_scalars = True
                continue
            operand = operand._read() if isinstance(operand, Tensor) else Tensor._convert(operand)
        source = operand._source
        if type(source) is not ndarray or not operand._spec.known:
            if type(source) is not Node or source.done or source.seq < _failures.last_delivery:
                source = operand._current()
            ready = ready and type(source) is ndarray
        key.append(operand._spec)
        sources.append(source)
    if params:
        key += params.items()
    call = op.calls.get(tuple(key))
    if call is None:
        try:
            call = _bind(op, key[: len(operands)], params)
        except Exception:
            unknown = [x for x in operands if isinstance(x, Tensor) and not x._spec.known]
            if not unknown:
                raise
            for tensor in unknown:  # the rule cannot do without their lengths
                tensor._known_spec()
            return prepare(op, operands, params)
        # A call that copies an operand is not cached, so that it meets the policy each time.
        if not check_operands(call, key):
            if len(op.calls) >= _MAX_CACHED_CALLS:
                op.calls.clear()
            op.calls[tuple(key)] = call
    if has_scalars:
        for index, source in enumerate(sources):
            if type(source) in PYTHON_SCALARS:
                sources[index] = scalar_array(source, call.inputs[index])
    return call, sources, ready


def _bind(op: Op, operands: list[Any], params: Params) -> Call:
    """Give Python scalars, which stand in `operands` as their types, dtypes; then bind."""
    kinds = [x.dtype if isinstance(x, Spec) else np.dtype(x) if x is bool else x for x in operands]
    if op.promote is not None and not all(isinstance(x, Spec) for x in operands):
        kinds = list(op.promote(*kinds))
    specs = [
        x if isinstance(x, Spec) else spec_of((), np.dtype(kind))
        for x, kind in zip(operands, kinds, strict=True)
    ]
    return bind(op, tuple(specs), tuple(params.items()))


def scalar_array(value: complex, spec: Spec) -> Array:
    if -65504 <= value.real <= 65504 and not value.imag:  # no float dtype overflows, and so warns
        return np.array(value, spec.dtype)
    return quiet().run(np.array, value, spec.dtype)


def up_to_date(operands: Sequence[Any]) -> list[Any]:
    """Operands as interceptors get them."""
    tensors = []
    for x in operands:
        if type(x) is not Tensor:
            if type(x) in PYTHON_SCALARS:
                tensors.append(x)
                continue
            x = x._read() if isinstance(x, Tensor) else Tensor._convert(x)
        elif x._aliases is not None:
            x = x._read()
        if type(x._source) is not ndarray or not x._spec.known:
            x._current()
        tensors.append(x)
    return tensors


def _intercept(current: Ambient, op: Op, operands: Sequence[Any], params: Params) -> Any:
    if relaxed_traces and (tracer := current_tracer()) in relaxed_traces:
        operands = tracer.lengths_as_tensors(op, operands, params)
    tensors = up_to_date(operands)
    if not (current.interceptors and open_recorders <= current.recorders):
        return _apply_elsewhere(current, op, tensors, params)
    token = _set_ambient(current.below or current.peeled())
    try:
        return current.interceptors[-1].intercept(op, tensors, params)
    finally:
        _reset_ambient(token)


def _apply_elsewhere(current: Ambient, op: Op, operands: Sequence[Any], params: Params) -> Any:
    """Apply an op while other threads or tasks have tapes open, which cannot record it."""
    others = open_recorders - current.recorders
    known = current.recorders | others
    token = _set_ambient(
        Ambient(current.queue, current.work, current.interceptors, current.node, known)
    )
    try:
        result = apply(op, *operands, **params)
        for recorder in others:
            recorder.applied_elsewhere(op, operands, result)
    finally:
        _reset_ambient(token)
    return result


def constant(array: Array) -> Tensor:
    """A tensor of an array that nothing else will write to."""
    tensor = Tensor(array, spec_like(array))
    tensor._role = Role.ARRAY
    if (tracer := current_tracer()) is not None:
        tracer.note_made(tensor)
    return tensor
