"""Views on top of values that never change. Clients run this.

A view remembers its base and how it was taken: a write through it is turned into a write to the
base (`_assigning`), and after any write it is taken again.
"""

import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
from numpy import ndarray

from .. import _probes, ops
from .._ambient import ambient, defaults, enter, leave
from .._call import bind
from .._checks import COPIED_VIEWS
from .._op import Op, registry
from .._spec import Array, Spec
from .._steps import Settings
from ._dispatch import apply, up_to_date
from ._symbols import current_tracer
from ._tensor import Tensor

ViewPath: TypeAlias = tuple[tuple[str, Settings], ...]
"""The name and the attributes of each view op that leads from a base to a view."""

STALE = object()
"""The source of a view whose base has been written to."""

_new, _ambient_now = object.__new__, ambient.get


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
    absent = [each for each in list(fresh._history or ()) if each not in active]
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


def take_again(x: Tensor, links: Sequence[View]) -> Tensor:
    """The view of `x` that `links` lead to."""
    for link in links:
        taken = apply(link.op, x, *link.indices, **link.settings)
        x = _tie(taken, x, link.op, link.settings, link.read_only, link.indices)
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
    if type(views) is Views and views.references:
        references, views.references = views.references, []
        for reference in references:
            view = reference()
            if view is not None:
                view._source = STALE
