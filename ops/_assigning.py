"""Writing to a tensor, whose values never change. Clients run this.

A write points the tensor at a new value. The caller may reuse the old value's memory for it, if
nothing else can see that.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs

from .. import _fork_guard, _probes, cpu, ops
from .._ambient import ambient, defaults, quiet, strict_errstate
from .._call import HAND_OFF_NS, Call
from .._node import Node, count_references
from .._op import Attrs, Op
from .._queue import Queue
from .._residents import forget_copies
from .._signals import is_interrupt
from .._spec import Array
from .._submitting import mark_update
from ._aliasing import View, Views, expire_views
from ._device import apply_on, brought_to, scopes
from ._dispatch import apply, prepare
from ._symbols import current_tracer
from ._tensor import Tensor

_ambient_now = ambient.get


@attrs.define(eq=False)
class Overwriting:
    """The source of a tensor that a caller is writing in place, for other threads that read it."""

    array: Array
    lock: Any  # held until the write is over; `fork` waits for it too


def copied_if_view(operand: Tensor, base: Tensor) -> Tensor:
    """`operand`, copied if it is a view of `base`: its hold would make a write copy all of that."""
    view = operand._aliases
    return _copy(operand) if type(view) is View and view.base is base else operand


def _copy(x: Tensor) -> Tensor:
    return ops.astype(x, x.dtype, device=x.device if scopes() else None)


def update(base: Tensor, op: Op, /, *given: Any, **settings: Any) -> None:
    """Point `base` at `op(base, *operands)`, which must have its shape, dtype and layout.

    If that fails, reading `base` raises until the failure is delivered, then gives the old value.
    """
    if isinstance(base, ops.Variable):
        base._write(op, given, settings)
        return
    if (tracer := current_tracer()) is not None:
        tracer.before_assignment(base)
    if type(base._aliases) is Views and (variable := base._aliases.variable) is not None:
        variable._write(op, given, settings)
        base._become(variable._read())  # a write of its own would fail a second time
        expire_views(base)
        return
    operands = brought_to(base._spec.device, op, given)
    if base._aliases is not None and ambient.get().interceptors:
        _merge_watched_views(base)
    if not (base._spec.contiguous or base._spec.dense):
        base._become(_copy(base))  # so that the old value, which may come back, has the new layout
    expire_views(base)  # first, because a view's hold on the buffer prevents writing in place
    if not _assign_now(base, op, operands, settings):
        if ambient.get().interceptors and scopes():  # it stays on its device
            result = apply_on(base.device, op, base, *operands, **settings)
        else:
            result = apply(op, base, *operands, **settings)
        if type(result._source) is Node:
            mark_update(result._source, base._source)
            if (history := result._history) is not None:
                history.previous, history.written_at = base._history or None, result._source.seq
        if base._spec.known and not result._spec.known:
            result._spec = base._spec  # only an operand's length depends on data
        base._become(result)
    expire_views(base)  # an operand may have been taken again


def _merge_watched_views(base: Tensor) -> None:
    """Write views that are watched apart from `base` into it, so they stay so when taken again."""
    views = base._aliases
    followers = (base._history or {}).keys()
    watched = [
        (view, view._snapshot())
        for reference in (views.references if type(views) is Views else ())
        if (view := reference()) is not None
        and view._history
        and not view._history.keys() <= followers
        and not view._aliases.read_only  # type: ignore[union-attr]
    ]
    if watched:
        expire_views(base)
    for view, value in watched:
        view[...] = value


def _assign_now(base: Tensor, op: Op, operands: Sequence[Any], settings: Attrs) -> bool:
    if op.overwrite is None or (queue := free_queue()) is None:
        return False
    call, sources, ready = prepare(op, (base, *operands), settings)
    del sources[0]
    return ready and overwrite_now(queue, call, base, partial(op.overwrite, **settings), *sources)


def free_queue() -> Queue | None:
    """The current queue, if the caller may write in place with no node and no interceptor."""
    current = _ambient_now()
    queue = current.queue or defaults.queue
    return queue if queue.idle and not current.interceptors and not strict_errstate() else None


def overwrite_now(
    queue: Queue, call: Call, base: Tensor, write: Callable[..., object], *operands: Any
) -> bool:
    """Do `call` as `write(the array of base, *operands)`, on the caller, if nobody could tell."""
    if call.cost >= HAND_OFF_NS and not queue.synchronous:
        return False
    if not (base._spec.contiguous or base._spec.dense):
        return False  # `update` packs it, and a layout must not depend on timing
    start, held = _probes.logs and _probes.clock(), Overwriting(base._source, _fork_guard.own.lock)
    with held.lock:
        try:
            base._source = held
            if count_references([held.array])[0] > 1 or not cpu.is_private(held.array):
                return False
            forget_copies(held.array)
            quiet().run(write, held.array, *operands)
        except Exception as error:
            if call.op.overwrite is None or is_interrupt(error):  # an operator cannot be repeated
                raise
            return False  # it fails again as a node, and then takes the way of every late error
        finally:
            base._source = held.array
    base._history = None
    queue.inline += 1
    if start:
        _probes.ran_on_caller(call, queue, start)
    return True
