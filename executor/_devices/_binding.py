"""Binding an op to its operands' specs: inference, cost, placement and the plain form.

A `Call` is worked out once and cached, so none of this runs per op. Any thread runs this.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from .. import cpu
from .._base import guarded
from .._ir import (
    COPY_BYTES,
    CPU,
    HAND_OFF_NS,
    MAPS,
    PART,
    PYTHON_CALL_NS,
    UNKNOWN,
    Array,
    Body,
    Call,
    Kind,
    Op,
    Params,
    Spec,
    conform,
    holds_devices,
    placed,
    plain_form,
    spec_following,
    spec_like,
    spec_of,
    spec_of_parts,
    stand_in,
)
from ._placement import device_for, local_spec, place
from ._splitting import split_by_device

_FUSING_NS = 60_000  # an elementwise op is queued sooner, since it may then be fused
_MAY_THREAD_BYTES = 2**14  # BLAS and LAPACK keep smaller operands to one thread


@holds_devices
@lru_cache(maxsize=8192)
def bind(op: Op, inputs: tuple[Spec, ...], param_items: tuple[tuple[str, Any], ...] = ()) -> Call:
    """Apply `op`'s rule, which raises if the operands or params are wrong."""
    if op.is_transfer:
        return _bind_transfer(op, inputs, dict(param_items))
    # A decomposition is the same on every device, but a graph may put its ops on several.
    one_device = op.kind is not Kind.COMPOSITE or op.decomposition is not None
    if one_device and (device := device_for(inputs)) is not CPU:
        local = bind(op, tuple(local_spec(spec, device) for spec in inputs), param_items)
        call = place(local, inputs, bind)
        return _sped_up_when_hot(call) if device.is_host else call
    if not all(spec.known for spec in inputs):
        return _bind_late(op, inputs, param_items)
    params = dict(param_items)
    if op.kind is Kind.COMPOSITE:
        assert op.rule is not None
        return _bind_body(op, inputs, params, op.rule(*inputs, **params))
    output = _infer(op, inputs, params)
    if op.kind is Kind.VIEW:
        cost = 0.0
    elif callable(op.cost):
        cost = op.cost(*inputs, **params)
    else:
        cost = op.cost * max(spec.nbytes for spec in (*inputs, output)) / 4
    lowering = op.lowering(*inputs, **params) if op.lowering and output.size else None
    opaque = op.kind is Kind.OPAQUE and lowering is None
    can_fail = opaque or (op.can_fail is not None and op.can_fail(*inputs))
    run = itemgetter(params["index"]) if op is PART else plain_form(op, inputs, params, output)
    may_use_blas = (opaque or op.kind is Kind.PRODUCT) and not op.user_code
    if may_use_blas and sum(spec.nbytes for spec in (*inputs, output)) >= _MAY_THREAD_BYTES:
        run = guarded(run)
    inline = cost < (_FUSING_NS if op.kind in MAPS else HAND_OFF_NS) and not op.user_code
    if op.overwrite is not None and output.nbytes > (16 * HAND_OFF_NS if lowering else COPY_BYTES):
        inline = False  # the caller would copy the operand, where a runner may write in place
    cost += PYTHON_CALL_NS
    call = Call(op, params, inputs, output, run, cost, inline, not can_fail, lowering=lowering)
    return _sped_up_when_hot(call)


def _sped_up_when_hot(call: Call) -> Call:
    if call.body is not None or call.op.scalar_fn is not None:
        call.fast_run = cpu.engine_when_hot(call)
    return call


def _bind_body(op: Op, inputs: tuple[Spec, ...], params: Params, body: Body) -> Call:
    calls = [call for call, _ in body.program.instructions]
    cost = sum(call.cost for call in calls)
    inline = cost < HAND_OFF_NS and all(call.inline for call in calls)
    batchable = not body.several and all(call.batchable for call in calls)
    call = Call(op, params, inputs, body.output, body.interpret, cost, inline, batchable, body)
    _sped_up_when_hot(call)
    if any(each.off_host for each in calls):
        call.run = call.fast_run = split_by_device(body)
        call.off_host, call.batchable = True, False
    elif inline and op.shortcut and (shortcut := op.shortcut(*inputs, **params)):
        call.run = call.fast_run = partial(_by_shortcut, shortcut, body, body.output, op)
    return call


def _by_shortcut(
    shortcut: Callable[..., Any], body: Body, spec: Spec, op: Op, *arrays: Array
) -> Any:
    value = shortcut(*arrays)
    return body.interpret(*arrays) if value is None else conform(value, spec, op)


def _bind_transfer(op: Op, inputs: tuple[Spec, ...], params: Params) -> Call:
    assert op.reference is not None and not callable(op.cost)
    output = _infer(op, inputs, params)
    off_host = not all(spec.device.is_host for spec in (*inputs, output))
    run, cost = partial(op.reference, **params), op.cost * output.nbytes / 4 + PYTHON_CALL_NS
    inline = not off_host and output.known and cost < HAND_OFF_NS
    return Call(op, params, inputs, output, run, cost, inline, False, off_host=off_host)


def _bind_late(op: Op, inputs: tuple[Spec, ...], params: tuple[tuple[str, Any], ...]) -> Call:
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
            return arrays[0][dict(params)["index"]]
        specs = map(placed, map(spec_like, arrays), (spec.device for spec in inputs))
        return bind(op, tuple(specs), params).run(*arrays)

    if op is PART:
        output = _infer(op, inputs, dict(params))
        return Call(op, dict(params), inputs, output, run, PYTHON_CALL_NS, True, False)
    model = bind(op, tuple(map(assume_ones, inputs)), params)
    like = 0 if op.overwrite is not None else op.shaped_like
    is_known = like is not None and inputs[like].known
    output = model.output if is_known else forget_lengths(model.output)
    return Call(
        op, dict(params), inputs, output, run, math.inf, False, False, off_host=model.off_host
    )


def _infer(op: Op, inputs: tuple[Spec, ...], params: Params) -> Spec:
    if op.kind is Kind.VIEW:
        if op.rule is not None:
            return op.rule(*inputs, **params)[0]  # type: ignore[no-any-return]
        assert op.reference is not None
        view = op.reference(stand_in(inputs[0]), **params)
        return spec_of(view.shape, inputs[0].dtype, view.strides)

    def to_spec(result: Any) -> Spec:
        if isinstance(result, Spec):
            return result
        if isinstance(result, list):
            return spec_of_parts(tuple(map(to_spec, result)))
        shape, dtype = tuple(result[0]), np.dtype(result[1])
        return spec_following(shape, dtype, inputs) if op.kind in MAPS else spec_of(shape, dtype)

    assert op.rule is not None
    return to_spec(op.rule(*inputs, **params))
