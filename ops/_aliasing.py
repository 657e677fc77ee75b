"""Assignment and views on top of values that never change.

A write points the base tensor at a new value. A view remembers its base and how it was taken: a
write through it is turned into a write to the base, and after any write it is taken again.
"""

import weakref
from typing import Any, TypeAlias

import attrs

from .._node import Node
from .._op import Op
from .._submitting import mark_update
from ._dispatch import apply
from ._tensor import Tensor

Step: TypeAlias = tuple[str, tuple[tuple[str, Any], ...]]
"""A view op's name and attributes."""

STALE = object()
"""The source of a view whose base has been written to."""


@attrs.define(eq=False)
class Views:
    """The views of a base that hold its present value."""

    references: list[weakref.ref[Tensor]] = attrs.Factory(list)
    prune_at: int = 16


@attrs.define(eq=False)
class View:
    base: Tensor
    parent: "View | None"  # linked, so that `x = x[1:]` in a loop stays linear
    op: Op
    settings: dict[str, Any]
    read_only: bool

    def chain(self) -> "list[View]":
        """The views that lead here, from the base on."""
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain[::-1]


Aliases: TypeAlias = View | Views


def take_view(op: Op, x: Tensor, /, *, read_only: bool = False, **settings: Any) -> Tensor:
    """Apply a view op, and tie the result to `x` so that each sees writes to the other."""
    result = apply(op, x, **settings)
    parent = x._aliases
    if type(parent) is View:
        view = View(parent.base, parent, op, settings, read_only or parent.read_only)
    else:
        view = View(x, None, op, settings, read_only)
    result._aliases = view
    _enlist(result, view.base)
    return result


def _enlist(view: Tensor, base: Tensor) -> None:
    views = base._aliases
    if type(views) is not Views:
        views = base._aliases = Views()
    if len(views.references) >= views.prune_at:
        views.references = [reference for reference in views.references if reference() is not None]
        views.prune_at = 16 + 2 * len(views.references)
    views.references.append(weakref.ref(view))


def refresh(tensor: Tensor) -> None:
    """Take a stale view again."""
    view = tensor._aliases
    assert type(view) is View
    fresh = view.base
    for link in view.chain():
        fresh = apply(link.op, fresh, **link.settings)
    tensor._become(fresh)
    _enlist(tensor, view.base)


def locate(tensor: Tensor) -> tuple[Tensor, tuple[Step, ...]]:
    """The tensor that a write to `tensor` goes to, and the views that lead from there to here."""
    view = tensor._aliases
    if type(view) is not View:
        return tensor, ()
    if view.read_only:
        raise ValueError("this view is read-only, as a broadcast is; assign to a copy")
    return view.base, tuple((link.op.name, tuple(link.settings.items())) for link in view.chain())


def update(base: Tensor, op: Op, /, *operands: Any, **settings: Any) -> None:
    """Point `base` at `op(base, *operands)`, which must have its shape, dtype and layout.

    If that fails, `base` raises when read until the failure is delivered, and then has its old value.
    """
    if type(base._aliases) is Views:
        # First, because a view's hold on the buffer would stop it from being written in place.
        keep = {id(operand) for operand in operands}
        _expire(base._aliases, keep)
    result = apply(op, base, *operands, **settings)
    if type(result._source) is Node:
        mark_update(result._source)
    base._become(result)
    if type(base._aliases) is Views:
        _expire(base._aliases, set())


def _expire(views: Views, keep: set[int]) -> None:
    references, views.references = views.references, []
    for reference in references:
        view = reference()
        if id(view) in keep:
            views.references.append(reference)
        elif view is not None:
            view._source = STALE
