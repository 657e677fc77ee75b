"""An op applied to operands of given specs: its result's spec, its cost and its plain form.

A `Call` is worked out once and cached, so none of this runs per op. Any thread runs this.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np
from attrs import define, field
from numpy.lib.stride_tricks import as_strided

from . import cpu
from ._device import CPU, Device, holds_devices
from ._fork_guard import guarded
from ._op import MAPS, Attrs, Kind, Op, register
from ._outlines import Outline
from ._placement import device_for, local_spec, place
from ._plain import conform, plain_form
from ._program import Body
from ._spec import (
    UNKNOWN,
    Array,
    Spec,
    placed,
    spec_following,
    spec_like,
    spec_of,
    spec_of_parts,
)
from ._splitting import split_by_device

HAND_OFF_NS = 110_000
"""About what it costs to wake a thread and hear back. Cheaper ops run on the caller."""

_FUSING_NS = 60_000  # an elementwise op is queued sooner, since it may then be fused

PYTHON_CALL_NS = 500
_COPY_BYTES = 2**17  # cost about as much to copy as an op does to queue
_MAY_THREAD_BYTES = 2**14  # BLAS and LAPACK keep smaller operands to one thread


@define(eq=False, repr=False)
class Call:
    """Never changed, except that a back end may speed up `quick`, and so make it `inline`."""

    op: Op
    attrs: Attrs
    inputs: tuple[Spec, ...]
    output: Spec
    run: Callable[..., Any]  # the plain path: arrays in, a value laid out as `output` out
    cost: float  # nanoseconds, roughly
    inline: bool  # cheap enough to run on the caller
    batchable: bool  # cannot fail, so it may be fused or dropped
    body: Body | None = None
    local: "Call | None" = None  # the same call with no devices, if it follows its operands to one
    site: Device | None = None  # the device whose `run` computes it, unless that is the host
    away: bool = False  # it involves such a device, so it may block and only `run` can compute it
    outline: Outline | None = None
    nbytes: int = field(init=False)  # of the operands and the result, as `Spec.weight`
    quick: Callable[..., Any] = field(init=False)  # what a caller runs instead of `run`
    loops: bool = field(init=False)  # so it may never end, and can be cancelled while it runs

    # For a body: the inputs that a large write starts from, each with that write's slot.
    targets: dict[int, int] = field(init=False)

    @targets.default
    def _written_inputs(self) -> dict[int, int]:
        instructions = self.body.program.instructions if self.body else ()
        writes = (at for at, (call, _) in enumerate(instructions) if call.is_large_write)
        return {slot: at for at in writes if (slot := instructions[at][1][0]) < 0}

    @loops.default
    def _has_loop(self) -> bool:
        if self.body is not None:
            return any(call.loops for call, _ in self.body.program.instructions)
        return self.op.loops is not None and self.op.loops(**self.attrs)

    @quick.default
    def _first_quick(self) -> Callable[..., Any]:
        many_steps = self.body is not None or self.op.formula is not None
        return cpu.quicken_when_hot(self) if many_steps else self.run

    @nbytes.default
    def _total_bytes(self) -> int:
        return sum(spec.weight for spec in (*self.inputs, self.output))

    @property
    def has_user_code(self) -> bool:
        inner = self.body.program.instructions if self.body else ()
        return self.op.user_code or any(call.has_user_code for call, _ in inner)

    @property
    def overwrites(self) -> bool:
        """Whether `op.overwrite` can compute it, which leaves the operand's layout as it is."""
        if self.op.overwrite is None or self.away:
            return False
        return not self.output.known or self.inputs[0].strides == self.output.strides

    @property
    def is_large_write(self) -> bool:
        """Whether it is an assignment that would cost far more as a copy than in place."""
        return self.overwrites and self.outline is None and self.output.nbytes > _COPY_BYTES

    @property
    def prompt(self) -> bool:
        """Whether it only starts work on a device, and so takes no time to speak of."""
        return self.batchable and self.site is not None and self.site.prompt

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in self.attrs.items())
        return f"{self.op.name}({', '.join([*map(repr, self.inputs), *settings])})"


@holds_devices
@lru_cache(maxsize=8192)
def bind(op: Op, inputs: tuple[Spec, ...], settings: tuple[tuple[str, Any], ...] = ()) -> Call:
    """Apply `op`'s rule, which raises if the operands or attributes are wrong."""
    if op.crosses:
        return _bind_crossing(op, inputs, dict(settings))
    # A decomposition is the same on every device, but a graph may put its ops on several.
    one_device = op.kind is not Kind.COMPOSITE or op.decomposition is not None
    if one_device and (device := device_for(inputs)) is not CPU:
        local = bind(op, tuple(local_spec(spec, device) for spec in inputs), settings)
        return place(local, inputs, bind)
    if not all(spec.known for spec in inputs):
        return _bind_late(op, inputs, settings)
    attributes = dict(settings)
    if op.kind is Kind.COMPOSITE:
        assert op.rule is not None
        return _bind_body(op, inputs, attributes, op.rule(*inputs, **attributes))
    output = _infer(op, inputs, attributes)
    if op.kind is Kind.VIEW:
        cost = 0.0
    elif callable(op.cost):
        cost = op.cost(*inputs, **attributes)
    else:
        cost = op.cost * max(spec.nbytes for spec in (*inputs, output)) / 4
    outline = op.outline(*inputs, **attributes) if op.outline and output.size else None
    opaque = op.kind is Kind.OPAQUE and outline is None
    can_fail = opaque or (op.can_fail is not None and op.can_fail(*inputs))
    run = (
        itemgetter(attributes["index"])
        if op is PART
        else plain_form(op, inputs, attributes, output)
    )
    may_use_blas = (opaque or op.kind is Kind.PRODUCT) and not op.user_code
    if may_use_blas and sum(spec.nbytes for spec in (*inputs, output)) >= _MAY_THREAD_BYTES:
        run = guarded(run)
    inline = cost < (_FUSING_NS if op.kind in MAPS else HAND_OFF_NS) and not op.user_code
    if op.overwrite is not None and output.nbytes > (16 * HAND_OFF_NS if outline else _COPY_BYTES):
        inline = False  # on its caller it copies its operand, which a runner may not have to
    cost += PYTHON_CALL_NS
    return Call(op, attributes, inputs, output, run, cost, inline, not can_fail, outline=outline)


def _bind_body(op: Op, inputs: tuple[Spec, ...], attributes: Attrs, body: Body) -> Call:
    calls = [call for call, _ in body.program.instructions]
    cost = sum(call.cost for call in calls)
    inline = cost < HAND_OFF_NS and all(call.inline for call in calls)
    batchable = not body.several and all(call.batchable for call in calls)
    call = Call(op, attributes, inputs, body.output, body.interpret, cost, inline, batchable, body)
    if any(each.away for each in calls):
        call.run = call.quick = split_by_device(body)
        call.away, call.batchable = True, False
    elif inline and op.shortcut and (shortcut := op.shortcut(*inputs, **attributes)):
        call.run = call.quick = partial(_by_shortcut, shortcut, body, body.output, op)
    return call


def _by_shortcut(
    shortcut: Callable[..., Any], body: Body, spec: Spec, op: Op, *arrays: Array
) -> Any:
    value = shortcut(*arrays)
    return body.interpret(*arrays) if value is None else conform(value, spec, op)


def _bind_crossing(op: Op, inputs: tuple[Spec, ...], attributes: Attrs) -> Call:
    assert op.reference is not None and not callable(op.cost)
    output = _infer(op, inputs, attributes)
    away = not all(spec.device.is_host for spec in (*inputs, output))
    run, cost = partial(op.reference, **attributes), op.cost * output.nbytes / 4 + PYTHON_CALL_NS
    inline = not away and output.known and cost < HAND_OFF_NS
    return Call(op, attributes, inputs, output, run, cost, inline, False, away=away)


def _bind_late(op: Op, inputs: tuple[Spec, ...], settings: tuple[tuple[str, Any], ...]) -> Call:
    """Some lengths depend on data: learn only ranks and dtypes now, and bind again at run time."""

    def assume_ones(spec: Spec) -> Spec:
        shape = tuple(1 if n == UNKNOWN else n for n in spec.shape)
        return placed(spec_of(shape, spec.dtype), spec.device)

    def forget_lengths(spec: Spec) -> Spec:
        if spec.parts:
            return spec_of_parts(tuple(map(forget_lengths, spec.parts)))
        return placed(spec_of((UNKNOWN,) * spec.ndim, spec.dtype), spec.device)

    def run(*arrays: Array) -> Any:
        if op is PART:
            return arrays[0][dict(settings)["index"]]
        specs = map(placed, map(spec_like, arrays), (spec.device for spec in inputs))
        return bind(op, tuple(specs), settings).run(*arrays)

    if op is PART:
        output = _infer(op, inputs, dict(settings))
        return Call(op, dict(settings), inputs, output, run, PYTHON_CALL_NS, True, False)
    model = bind(op, tuple(map(assume_ones, inputs)), settings)
    like = 0 if op.overwrite is not None else op.shaped_like
    is_known = like is not None and inputs[like].known
    output = model.output if is_known else forget_lengths(model.output)
    return Call(op, dict(settings), inputs, output, run, math.inf, False, False, away=model.away)


def _infer(op: Op, inputs: tuple[Spec, ...], attributes: Attrs) -> Spec:
    if op.kind is Kind.VIEW:
        if op.rule is not None:
            return op.rule(*inputs, **attributes)[0]  # type: ignore[no-any-return]
        assert op.reference is not None
        view = op.reference(stand_in(inputs[0]), **attributes)
        return spec_of(view.shape, inputs[0].dtype, view.strides)

    def to_spec(result: Any) -> Spec:
        if isinstance(result, Spec):
            return result
        if isinstance(result, list):
            return spec_of_parts(tuple(map(to_spec, result)))
        shape, dtype = tuple(result[0]), np.dtype(result[1])
        return spec_following(shape, dtype, inputs) if op.kind in MAPS else spec_of(shape, dtype)

    assert op.rule is not None
    return to_spec(op.rule(*inputs, **attributes))


@lru_cache(maxsize=1024)
def stand_in(spec: Spec) -> Array:
    """An array with `spec`'s strides and items of no bytes, so nothing can be read through it."""
    return as_strided(np.empty(1, np.dtype([])), spec.shape, spec.strides, writeable=False)


@lru_cache(maxsize=4096)
def view_offset(call: Call) -> int:
    """How many bytes into its operand a view starts."""
    if call.op.rule is not None:
        return int(call.op.rule(*call.inputs, **call.attrs)[1])
    base = stand_in(call.inputs[0])
    return int(call.run(base).ctypes.data - base.ctypes.data)


PART = register(
    Op(
        "part",
        Kind.OPAQUE,
        rule=lambda whole, *, index: whole.parts[index],
        reference=lambda whole, *, index: whole[index],
        cost=0.0,
    )
)
"""Takes one result of an op that has several."""
