"""Assignment and views on top of values that never change.

A write points the base tensor at a new value. A view remembers its base and how it was taken: a
write through it is turned into a write to the base, and after any write it is taken again.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import attrs
from numpy import ndarray

from .. import _kernels, _probes, cpu, ops
from .._ambient import ambient, defaults, enter, leave, quiet, strict_errstate
from .._call import HAND_OFF_NS, Call, bind
from .._checks import COPIED_VIEWS
from .._node import Node, count_references
from .._op import Attrs, Op, registry
from .._queue import Queue
from .._residents import forget_copies
from .._signals import is_interrupt
from .._spec import Array, Spec
from .._submitting import mark_update
from ._device import apply_on, brought_to, scopes
from ._dispatch import apply, prepare, up_to_date
from ._symbols import current_tracer
from ._tensor import Tensor

Step: TypeAlias = tuple[str, tuple[tuple[str, Any], ...]]
"""A view op's name and attributes."""

STALE = object()
"""The source of a view whose base has been written to."""

_new, _ambient_now = object.__new__, ambient.get


@attrs.define(eq=False)
class Overwriting:
    """The source of a tensor that a caller is writing in place, for other threads that read it."""

    array: Array
    lock: Any  # held until the write is over; `fork` waits for it too


@attrs.define(eq=False)
class Views:
    """The views of a base that hold its present value."""

    references: list[weakref.ref[Tensor]] = attrs.Factory(list)
    prune_at: int = 16
    variable: "ops.Variable | None" = None  # if the base is a read of one, which writes go to too


@attrs.define(eq=False)
class View:
    base: Tensor
    parent: "View | None"  # linked, so that `x = x[1:]` in a loop stays linear
    op: Op
    settings: dict[str, Any]
    read_only: bool
    indices: tuple[Tensor, ...]  # operands of `op`, which then copies: see `take_pick`
    picked: bool  # it, or a view that leads to it, has such operands

    def chain(self) -> "list[View]":
        """The views that lead here, from the base on."""
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain[::-1]


Aliases: TypeAlias = View | Views


def take_view(op: Op, x: Tensor, /, *, read_only: bool = False, **settings: Any) -> Tensor:
    """Apply a view op, and tie the result to `x` so that each sees writes to the other."""
    call, source, current = op.calls.get((x._spec, *settings.items())), x._source, _ambient_now()
    queue = current.queue or defaults.queue
    unobserved = not (current.interceptors or _probes.logs)
    if call is not None and call.inline and type(source) is ndarray and queue.idle and unobserved:
        result = _new(Tensor)  # it cannot fail, so it can do without dispatch, which saves 1.5 us
        result._source, result._spec, result._history = call.run(source), call.output, None
        queue.inline += 1
    else:
        result = apply(op, x, **settings)
    return _tie(result, x, op, settings, read_only, ())


def take_pick(op: Op, x: Tensor, indices: Sequence[Tensor], /, **settings: Any) -> Tensor:
    """`take_view` at a position that tensors give. It is a copy, which writes must put back."""
    frozen = tuple([index._snapshot() for index in up_to_date(indices)])
    return _tie(apply(op, x, *indices, **settings), x, op, settings, False, frozen)


def _tie(
    result: Tensor,
    x: Tensor,
    op: Op,
    settings: dict[str, Any],
    read_only: bool,
    indices: tuple[Tensor, ...],
) -> Tensor:
    parent = x._aliases
    if type(parent) is View:
        read_only, picked = read_only or parent.read_only, bool(indices) or parent.picked
        view = View(parent.base, parent, op, settings, read_only, indices, picked)
    else:
        view = View(x, None, op, settings, read_only, indices, bool(indices))
    result._aliases = view
    _enlist(result, view.base)
    return result


def _enlist(view: Tensor, base: Tensor) -> None:
    views = base._aliases
    if type(views) is not Views:
        views = base._aliases = Views()
    elif len(views.references) >= views.prune_at:
        views.references = [each for each in views.references if each() is not None]
        views.prune_at = 16 + 2 * len(views.references)
    views.references.append(weakref.ref(view))


def refresh(tensor: Tensor) -> None:
    """Take a stale view again."""
    view = tensor._aliases
    assert type(view) is View
    fresh, active = view.base, ambient.get().interceptors
    if leaves_trace := current_tracer() is not None and not fresh._is_traced():
        active = ()  # it is a captured view, which outlives the trace
    # A tape that follows the base follows its views, even if they are next used outside its block.
    absent = [each for each in tuple(fresh._history or ()) if each not in active]
    if absent or leaves_trace:
        enter(interceptors=(*active, *absent))
    try:
        for link in view.chain():
            fresh = apply(link.op, fresh, *link.indices, **link.settings)
    finally:
        if absent or leaves_trace:
            leave()
    tensor._become(fresh)
    _enlist(tensor, view.base)


def retrace(x: Tensor, links: Sequence[View]) -> Tensor:
    """The view of `x` that `links` lead to."""
    for link in links:
        taken = apply(link.op, x, *link.indices, **link.settings)
        x = _tie(taken, x, link.op, link.settings, link.read_only, link.indices)
    return x


def locate(tensor: Tensor) -> tuple[Tensor, tuple[Step, ...]]:
    """The tensor that a write to `tensor` goes to, and the views that lead from there to here."""
    view = tensor._aliases
    if type(view) is not View:
        return tensor, ()
    if view.read_only:
        raise ValueError("this view is read-only, as a broadcast is; assign to a copy")
    links = (view,) if view.parent is None else view.chain()
    return view.base, tuple([(link.op.name, tuple(link.settings.items())) for link in links])


def follow(array: Array, path: tuple[Step, ...]) -> Array:
    """The view of `array` that `path` leads to."""
    for name, settings in path:
        reference = registry[COPIED_VIEWS.get(name, name)].reference
        assert reference is not None
        array = reference(array, **dict(settings))
    return array


def spec_at(x: Spec, path: tuple[Step, ...]) -> Spec:
    """The shape and dtype of what `follow` gives."""
    for name, settings in path:
        x = bind(registry[name], (x,), settings).output
    return x


def detached(operand: Tensor, base: Tensor) -> Tensor:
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
    start, held = _probes.logs and _probes.clock(), Overwriting(base._source, _kernels.own.lock)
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


def expire_views(base: Tensor) -> None:
    """Have the views of `base` taken again when next used, since its value has changed."""
    views = base._aliases
    if type(views) is Views and views.references:
        references, views.references = views.references, []
        for reference in references:
            view = reference()
            if view is not None:
                view._source = STALE
