"""Views on top of values that never change. Clients run this.

A view remembers its base and how it was taken: a write through it is turned into a write to the
base (`_assigning`), and after any write it is taken again.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import attrs
from numpy import ndarray

from .. import _failures, _probes
from .._ambient import ambient, defaults, enter, leave, open_recorders
from .._call import bind
from .._checks import COPIED_VIEWS
from .._node import LOCK, Node
from .._op import Op, registry
from .._spec import Array, Spec
from .._steps import Settings
from ._dispatch import apply, up_to_date
from ._keys import joined
from ._symbols import Symbol, current_tracer
from ._tensor import Tensor

ViewPath: TypeAlias = tuple[tuple[str, Settings], ...]
"""The name and the attributes of each view op that leads from a base to a view."""

STALE = object()
"""The source of a view whose base has been written to."""

_new, _ambient_now = object.__new__, ambient.get


_LONG_CHAIN = 8


@attrs.define(eq=False)
class Views:
    """The views of a base that hold its present value.

    `writes` changes with each write, and is odd while the views are being expired. So a thread
    that takes a view can tell, with no lock, that another's write has passed that view by.
    """

    references: list[weakref.ref[Tensor]] = attrs.Factory(list)
    prune_at: int = 16
    writes: int = 0


@attrs.define(eq=False)
class View:
    base: Tensor  # which may be a variable
    parent: "View | None"  # linked, so that `x = x[1:]` in a loop stays linear
    op: Op
    settings: dict[str, Any]
    read_only: bool
    indices: tuple[Tensor, ...]  # operands of `op`, which then copies: see `take_pick`
    picked: bool  # it, or a view that leads to it, has such operands
    operand: Spec  # of `op`
    hidden_from: frozenset[Any] = frozenset()  # for a variable's: tapes that had stopped recording
    shortcut: "list[View] | None" = None  # stands for a long chain

    def chain(self) -> "list[View]":
        """The views that lead here, from the base on; or fewer that come to the same."""
        links, link = [], self
        while link.shortcut is None and link.parent is not None:
            links.append(link)
            link = link.parent
        chain = [*(link.shortcut or [link]), *reversed(links)]
        if len(chain) > _LONG_CHAIN and links:
            chain = self.shortcut = _shortened(chain)
        return chain


Aliases: TypeAlias = View | Views


def _shortened(chain: Sequence[View]) -> list[View]:
    short: list[View] = []
    for link in chain:
        _append_joined(short, link)
    return short


def _append_joined(chain: list[View], link: View) -> None:
    """Add `link`, as part of the last one where it can be. Slices move ahead of transposes."""
    last = chain[-1] if chain else None
    if last is None or last.operand.example or not last.operand.known:
        return chain.append(link)
    first, second, settings = last.settings, link.settings, None
    match last.op.name, link.op.name:
        case "slice", "slice" if None not in (*first["key"], *second["key"]):
            settings = {"key": joined(last.operand.shape, first["key"], second["key"])}
        case "permute_dims", "permute_dims":
            settings = {"axes": tuple([first["axes"][axis] for axis in second["axes"]])}
        case "reshape", "reshape":
            settings = second
        case "permute_dims", "slice" if None not in second["key"]:
            picks = dict(zip(first["axes"], joined(link.operand.shape, second["key"]), strict=True))
            if all(type(pick) is tuple for pick in picks.values()):
                key = {"key": tuple([picks[axis] for axis in sorted(picks)])}
                chain.pop()
                _append_joined(chain, attrs.evolve(link, settings=key, operand=last.operand))
                sliced = bind(link.op, (last.operand,), tuple(key.items())).output
                return chain.append(attrs.evolve(last, operand=sliced))
    if settings is None:
        return chain.append(link)
    chain[-1] = attrs.evolve(last, settings=settings)


def take_view(op: Op, x: Tensor, /, *, read_only: bool = False, **settings: Any) -> Tensor:
    """Apply a view op, and tie the result to `x` so that each sees writes to the other."""
    if not x._spec.ndim and x._is_scalar():
        x = x._snapshot()._as_array()
    views = _views_of_base(x)
    writes = views.writes
    call, source, current = op.calls.get((x._spec, *settings.items())), x._source, _ambient_now()
    queue = current.queue or defaults.queue
    unobserved = not (current.interceptors or open_recorders or _probes.logs)
    if call is not None and call.inline and type(source) is ndarray and queue.idle and unobserved:
        result = _new(Tensor)  # it cannot fail, so it can do without dispatch, which saves 1.5 us
        result._source, result._spec, result._history = call.run(source), call.output, None
        queue.inline += 1
    else:
        result = apply(op, x, **settings)
    result._aliases = _link(x, op, settings, read_only, ())
    _enlist(result, views, writes)
    return result


def take_pick(op: Op, x: Tensor, indices: Sequence[Tensor], /, **settings: Any) -> Tensor:
    """`take_view` at a position that tensors give. It is a copy, which writes must put back."""
    views = _views_of_base(x)
    frozen, writes = tuple([index._snapshot() for index in up_to_date(indices)]), views.writes
    result = apply(op, x, *indices, **settings)
    result._aliases = _link(x, op, settings, False, frozen)
    _enlist(result, views, writes)
    return result


def _link(
    x: Tensor, op: Op, settings: dict[str, Any], read_only: bool, indices: tuple[Tensor, ...]
) -> View:
    parent = x._aliases
    if type(parent) is View:
        read_only, picked = read_only or parent.read_only, bool(indices) or parent.picked
        view = View(parent.base, parent, op, settings, read_only, indices, picked, x._spec)
        view.hidden_from = parent.hidden_from
    else:
        view = View(x, None, op, settings, read_only, indices, bool(indices), x._spec)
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


def prune_dead(references: list[weakref.ref[Any]]) -> int:
    """Drop the dead ones, and say at what length to do so again. Needs LOCK."""
    count = len(references)  # other threads may append meanwhile
    references[:count] = [each for each in references[:count] if each() is not None]
    return 16 + 2 * len(references)


def live_views(base: Tensor) -> Iterator[Tensor]:
    views = base._aliases
    references = views.references[:] if type(views) is Views else ()
    return (view for reference in references if (view := reference()) is not None)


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
            fresh = apply(link.op, fresh, *link.indices, **link.settings)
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


def notice_undone_writes(tensor: Tensor, source: Node) -> None:
    """Expire a view whose value is not there, if a write to its base may have been undone since."""
    base = tensor._aliases.base  # type: ignore[union-attr]
    if type(base) is Tensor:
        base._current()
    elif source.failure is not None or (not source.done and source.seq < _failures.last_delivery):
        tensor._source = STALE


def take_again(x: Tensor, links: Sequence[View]) -> Tensor:
    """The view of `x` that `links` lead to."""
    for link in links:
        if link.indices:
            x = take_pick(link.op, x, link.indices, **link.settings)
        else:
            x = take_view(link.op, x, read_only=link.read_only, **link.settings)
    return x


def locate(tensor: Tensor) -> tuple[Tensor, ViewPath]:
    """The tensor that a write to `tensor` goes to, and the views that lead from there to here."""
    view = tensor._aliases
    if type(view) is not View:
        return tensor, ()
    if view.read_only:
        raise ValueError("this view is read-only, as a broadcast is; assign to a copy")
    links = (view,) if view.parent is None else view.chain()
    return view.base, tuple([(link.op.name, tuple(link.settings.items())) for link in links])


def follow(array: Array, path: ViewPath) -> Array:
    """The view of `array` that `path` leads to."""
    for name, settings in path:
        reference = registry[COPIED_VIEWS.get(name, name)].reference
        assert reference is not None
        array = reference(array, **dict(settings))
    return array


def spec_at(x: Spec, path: ViewPath) -> Spec:
    """The shape and dtype of what `follow` gives."""
    for name, settings in path:
        x = bind(registry[name], (x,), settings).output
    return x


def expire_views(base: Tensor) -> None:
    """Have the views of `base` taken again when next used, since its value has changed."""
    views = base._aliases
    if type(views) is not Views:
        return
    views.writes += 2
    if views.references:
        with LOCK:
            _expire(views)


def _expire(views: Views) -> None:
    views.writes |= 1
    for reference in views.references:
        view = reference()
        if view is not None:
            view._source = STALE
    views.references = []
    views.writes += 1
