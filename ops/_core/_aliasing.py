"""Views on top of values that never change. Clients run this.

A view remembers its base and how it was taken: a write through it is turned into a write to the
base (`_assigning`), and after any write it is taken again.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from numpy import ndarray

from ..._base import LOCK, extend
from ..._ir import Op
from ..._queues import _probes, ambient, defaults, enter, leave, open_recorders
from ._dispatch import apply, up_to_date
from ._symbols import Symbol, current_tracer
from ._tensor import Tensor
from ._views import STALE, View, Views, prune_dead

_new, _ambient_now = object.__new__, ambient.get


def take_view(op: Op, x: Tensor, /, *, read_only: bool = False, **params: Any) -> Tensor:
    """Apply a view op, and tie the result to `x` so that each sees writes to the other."""
    if not x._spec.ndim and x._is_scalar():
        x = x._snapshot()._as_array()
    views = _views_of_base(x)
    writes = views.writes
    call, source, current = op.calls.get((x._spec, *params.items())), x._source, _ambient_now()
    queue = current.queue or defaults.queue
    unobserved = not (current.interceptors or open_recorders or _probes.logs)
    if call is not None and call.inline and type(source) is ndarray and queue.idle and unobserved:
        result = _new(Tensor)  # it cannot fail, so it can do without dispatch, which saves 1.5 us
        result._source, result._spec, result._history = call.run(source), call.output, None
        queue.inline += 1
    else:
        result = apply(op, x, **params)
    result._aliases = _link(x, op, params, read_only, ())
    _enlist(result, views, writes)
    return result


def take_pick(op: Op, x: Tensor, indices: Sequence[Tensor], /, **params: Any) -> Tensor:
    """`take_view` at a position that tensors give. It is a copy, which writes must put back."""
    views = _views_of_base(x)
    frozen, writes = tuple([index._snapshot() for index in up_to_date(indices)]), views.writes
    result = apply(op, x, *indices, **params)
    result._aliases = _link(x, op, params, False, frozen)
    _enlist(result, views, writes)
    return result


def _link(
    x: Tensor, op: Op, params: dict[str, Any], read_only: bool, indices: tuple[Tensor, ...]
) -> View:
    parent = x._aliases
    if type(parent) is View:
        read_only, picked = read_only or parent.read_only, bool(indices) or parent.picked
        view = View(parent.base, parent, op, params, read_only, indices, picked, x._spec)
        view.hidden_from = parent.hidden_from
    else:
        view = View(x, None, op, params, read_only, indices, bool(indices), x._spec)
    if open_recorders and type(view.base) is not Tensor:
        current = _ambient_now()
        view.hidden_from |= current.recorders.difference(current.interceptors)
    return view


def _views_of_base(x: Tensor) -> Views:
    views: Any = x._aliases
    if views is None:
        new = Views()
        if x._aliases is None:  # no other thread can run between this test and the store
            x._aliases = new
        views = x._aliases
    return views if type(views) is Views else views.base._aliases


def _enlist(view: Tensor, views: Views, writes: int) -> None:
    """Have `view` expire with the next write. It was taken when the count stood at `writes`."""
    if len(views.references) >= views.prune_at:
        with LOCK:
            views.prune_at = prune_dead(views.references)
    views.references.append(weakref.ref(view))
    if views.writes != writes or writes & 1:
        view._source = STALE


def is_watched_apart(view: Tensor, base: Tensor) -> bool:
    """Whether some tape follows `view` that would not if it were taken again."""
    return bool(view._history and not view._history.keys() <= (base._history or {}).keys())


def refresh(tensor: Tensor) -> Tensor:
    """Take a stale view again. Gives its present value, which another thread cannot expire."""
    view, views = tensor._aliases, _views_of_base(tensor)
    assert type(view) is View
    fresh, active, writes = view.base, ambient.get().interceptors, views.writes
    is_traced, of_variable = current_tracer() is not None, type(fresh) is not Tensor
    stack = active
    if is_traced and not of_variable and not fresh._is_traced():
        stack = ()  # it is a captured view, which outlives the trace
    # A tape that follows the base follows its views, even if they are next used outside its block.
    stack += tuple([each for each in list(fresh._history or ()) if each not in stack])
    if view.hidden_from:
        stack = tuple([each for each in stack if each not in view.hidden_from])
    if stack != active:
        enter(interceptors=stack, recorders=ambient.get().recorders.union(stack))
    try:
        for link in view.chain():
            fresh = apply(link.op, fresh, *link.indices, **link.params)
    finally:
        if stack != active:
            leave()
    if not (is_traced and of_variable):  # that value belongs to one place in one trace
        with LOCK:
            tensor._spec = fresh._spec
            if views.writes == writes:
                tensor._become(fresh)
                _enlist(tensor, views, writes)
    return fresh


def read_view_of_variable(tensor: Tensor) -> Tensor:
    """Its value, taken again for a tape or a trace that has begun since it was last taken."""
    view: Any = tensor._aliases
    source, followers = tensor._source, tensor._history or ()
    if (tracer := current_tracer()) is not None and (
        type(source) is not Symbol or source.scope is not tracer.scope
    ):
        return refresh(tensor)
    current = _ambient_now()
    for each in (*current.interceptors, *(open_recorders - current.recorders)):
        missed = each not in followers and each not in view.hidden_from
        if missed and hasattr(each, "watches") and each.watches(view.base):
            return refresh(tensor)
    if source is STALE:
        return refresh(tensor)
    value = Tensor(tensor._current(), tensor._spec)
    value._history = tensor._history
    return value


def take_again(x: Tensor, links: Sequence[View]) -> Tensor:
    """The view of `x` that `links` lead to."""
    for link in links:
        if link.indices:
            x = take_pick(link.op, x, link.indices, **link.params)
        else:
            x = take_view(link.op, x, read_only=link.read_only, **link.params)
    return x


@extend(Tensor)
class ViewMethods:
    __slots__ = ()

    _refresh: ClassVar[Callable[[Any], Tensor]] = refresh
    _read_view_of_variable: ClassVar[Callable[[Any], Tensor]] = read_view_of_variable
