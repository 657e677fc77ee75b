"""Writing to a tensor, whose values never change. Clients run this.

A write points the tensor at a new value. The caller may reuse the old value's memory for it, if
nothing else can see that.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numpy import ndarray

from ..._base import LOCK, _fork_guard, forget_copies, may_overwrite
from ..._compiler import MIN_DONATED_BYTES
from ..._ir import HAND_OFF_NS, Call, Op, Params, Spec
from ..._queues import (
    Ambient,
    Node,
    Overwriting,
    Queue,
    ambient,
    defaults,
    is_observed,
    open_recorders,
)
from ..._running import cancel, mark_update, run_inline, submit
from ._aliasing import is_watched_apart
from ._casts import ASTYPE
from ._dispatch import apply, new_node, prepare
from ._scopes import apply_on, brought_to, scopes
from ._symbols import current_tracer
from ._tensor import History, Tensor
from ._views import View, expire_views, live_views

_ambient_now = ambient.get


def copied_if_view(operand: Tensor, base: Tensor) -> Tensor:
    """`operand`, copied if it is a view of `base`: its hold would make a write copy all of that."""
    view = operand._aliases
    return _copy(operand) if type(view) is View and view.base is base else operand


def detach_latest(base: Tensor, parent: View | None, **params: Any) -> None:
    """Make a copy of the last view that was taken of `base`, if it was taken in this way."""
    views: Any = base._aliases
    latest = views.references[-1]() if views.references else None
    if latest is not None and (latest._aliases.parent, latest._aliases.params) == (
        parent,
        params,
    ):
        views.references.pop()
        latest._become(_copy(latest))
        latest._aliases = None


def _copy(x: Tensor) -> Tensor:
    if scopes():  # it stays on its device
        return apply_on(x.device, ASTYPE, x, dtype=x.dtype)._like(x)
    return apply(ASTYPE, x, dtype=x.dtype)._like(x)


def update(base: Tensor, op: Op, /, *given: Any, **params: Any) -> None:
    """Point `base` at `op(base, *operands)`, which must have its shape, dtype and layout.

    If that fails, reading `base` raises until the failure is delivered, then gives the old value.
    """
    if type(base) is not Tensor:  # a variable
        base._write(op, given, params)  # type: ignore[attr-defined]
        return
    if (tracer := current_tracer()) is not None:
        tracer.before_assignment(base)
    operands, current = brought_to(base._spec.device, op, given), _ambient_now()
    if base._aliases is not None and current.interceptors:
        _merge_watched_views(base)
    if not ((spec := base._spec).contiguous or spec.dense):
        _pack(base, spec)
    expire_views(base)  # first, because a view's hold on the buffer prevents writing in place
    try:
        if is_observed(current):
            _update_observed(base, op, operands, params)
        else:
            call, sources, ready = prepare(op, (base, *operands), params)
            if not (ready and op.overwrite is not None and _assign_now(base, call, sources)):
                ready = ready and type(sources[0]) is ndarray
                replace_value(current, base, call, sources, ready, is_effect=False)
            base._history = None
    finally:
        expire_views(base)  # an operand may have been taken again


def _pack(base: Tensor, strided: Spec) -> None:
    """Give `base` a dense layout, which its old value must have too, since that may come back."""
    packed = _copy(base)
    with LOCK:
        if base._spec is strided:  # or another thread has done it, and may have written since
            base._become(packed)


def replace_value(
    current: Ambient, target: Tensor, call: Call, sources: list[Any], ready: bool, is_effect: bool
) -> Any:
    """Make `call` on the latest value of `target` its next, in one step. Gives the new source."""
    if ready and call.inline:
        value = run_inline(current.queue or defaults.queue, call, call.run, sources)
        if value is not None and swap_source(target, sources[0], value):
            return value
    sources[0] = value = None  # queueing fills it in, and a hold would prevent overwriting
    node = new_node(current, call, sources)
    node.target, node.is_update, node.is_effect = target, True, is_effect
    submit(node)
    return node


def swap_source(target: Tensor, old: Any, new: Any) -> bool:
    """Replace the source of `target`, unless another write has come first."""
    if LOCK._is_owned():  # a handler's write must be queued, for the code below it to notice
        return False
    with LOCK:
        latest = target._source
        is_old = latest is old or (type(latest) is Node and latest.done and latest.value is old)
        if not is_old or target._source is not latest:
            return False
        target._source = new
    return True


def _update_observed(base: Tensor, op: Op, operands: Sequence[Any], params: Params) -> None:
    """Interceptors need the old value beforehand, so if another write comes first, go again."""
    while True:
        before = base._current()
        old = Tensor(before, base._spec)
        old._history = base._history
        if scopes():  # it stays on its device
            result = apply_on(base.device, op, old, *operands, **params)
        else:
            result = apply(op, old, *operands, **params)
        expire_views(base)
        if adopt_update(base, old, result):
            return
        if type(result._source) is Node:
            cancel([result._source])


def adopt_update(target: Tensor, old: Tensor, result: Tensor) -> bool:
    """Point `target` at what an op made of its `old` value, if that is still its value."""
    source = result._source
    with LOCK:
        if Tensor(latest := target._source, old._spec)._current() is not old._current():
            return False
        if type(source) is Node:
            mark_update(source, old._source)
            if (history := result._history) is not None:
                history.previous, history.written_at = _for_undoing(old), source.seq
                if old._history and type(old._source) is not Node:
                    old._history.previous = None  # the write that made it has succeeded
        if old._spec.known and not result._spec.known:
            result._spec = old._spec  # only an operand's length depends on data
        if target._source is not latest:  # a signal's handler has written
            return False
        target._source, target._spec, target._history = source, result._spec, result._history
    return True


def _for_undoing(old: Tensor) -> History | None:
    """The history to go back to if a write fails. A large tangent is not kept for that: in a loop,
    each would have to be a copy.
    """
    history = old._history or None
    has_only_tangents = history and all(getattr(each, "is_forward", False) for each in history)
    if history is None or not has_only_tangents or old._spec.nbytes < MIN_DONATED_BYTES:
        return history
    lost = NotImplementedError("the tangent of this tensor was lost with a write that failed")
    return History(dict.fromkeys(history, lost))


def _merge_watched_views(base: Tensor) -> None:
    """Write views that are watched apart from `base` into it, so they stay so when taken again."""
    watched = [
        (view, view._snapshot())
        for view in live_views(base)
        if is_watched_apart(view, base) and not view._aliases.read_only  # type: ignore[union-attr]
    ]
    if watched:
        expire_views(base)
    for view, value in watched:
        view[...] = value


def _assign_now(base: Tensor, call: Call, sources: list[Any]) -> bool:
    assert call.op.overwrite is not None
    if (queue := free_queue()) is None:
        return False
    sources[0] = None  # a hold would prevent overwriting
    if overwrite_now(queue, call, base, partial(call.op.overwrite, **call.attrs), *sources[1:]):
        return True
    sources[0] = base._current()
    return False


def free_queue() -> Queue | None:
    """The current queue, if the caller may read or write in place, with no node."""
    current = _ambient_now()
    queue = current.queue or defaults.queue
    observed = current.interceptors or (open_recorders and is_observed(current))
    return queue if queue.idle and not observed else None


def overwrite_now(
    queue: Queue, call: Call, base: Tensor, write: Callable[..., Any], *operands: Any
) -> bool:
    """Do `call` as `write(the array of base, *operands)`, on the caller, if nobody could tell."""
    if call.cost >= HAND_OFF_NS and not queue.synchronous:
        return False
    if not (base._spec.contiguous or base._spec.dense):
        return False  # `update` packs it, and a layout must not depend on timing
    held = Overwriting(None, _fork_guard.own.lock)
    try:
        with LOCK:
            held.lock.acquire()
            if type(base._source) is not ndarray:
                return False
            held.array, base._source = base._source, held
        if not may_overwrite([held.array], holders=1):  # which is `held`
            return False
        forget_copies(held.array)
        once = call.op.overwrite is None
        if run_inline(queue, call, write, (held.array, *operands), once) is None:
            return False
        if base._source is not held and not held.is_copied:
            return False  # a signal's handler has made a later version, without this write
    finally:
        if base._source is held:
            base._source = held.array
        try:  # noqa: SIM105
            held.lock.release()
        except RuntimeError:
            pass  # Ctrl-C came first
    base._history = None
    expire_views(base)
    return True
