"""What a view knows of its base, and a base of its views. Clients run this."""

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from ..._base import LOCK
from ..._devices import COPIED_VIEWS, bind
from ..._ir import Array, Op, ParamItems, Spec, registry
from ._keys import joined

if TYPE_CHECKING:
    from ._tensor import Tensor

ViewPath: TypeAlias = tuple[tuple[str, ParamItems], ...]
"""The name and the attributes of each view op that leads from a base to a view."""


STALE = object()
"""The source of a view whose base has been written to."""


_LONG_CHAIN = 8


@attrs.define(eq=False)
class Views:
    """The views of a base that hold its present value.

    `writes` changes with each write, and is odd while the views are being expired. So a thread
    that takes a view can tell, with no lock, that another's write has passed that view by.
    """

    references: list[weakref.ref["Tensor"]] = attrs.Factory(list)
    prune_at: int = 16
    writes: int = 0


@attrs.define(eq=False)
class View:
    base: "Tensor"  # which may be a variable
    parent: "View | None"  # linked, so that `x = x[1:]` in a loop stays linear
    op: Op
    params: dict[str, Any]
    read_only: bool
    indices: tuple["Tensor", ...]  # operands of `op`, which then copies: see `take_pick`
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
    first, second, params = last.params, link.params, None
    match last.op.name, link.op.name:
        case "slice", "slice" if None not in (*first["key"], *second["key"]):
            params = {"key": joined(last.operand.shape, first["key"], second["key"])}
        case "permute_dims", "permute_dims":
            params = {"axes": tuple([first["axes"][axis] for axis in second["axes"]])}
        case "reshape", "reshape":
            params = second
        case "permute_dims", "slice" if None not in second["key"]:
            picks = dict(zip(first["axes"], joined(link.operand.shape, second["key"]), strict=True))
            if all(type(pick) is tuple for pick in picks.values()):
                key = {"key": tuple([picks[axis] for axis in sorted(picks)])}
                chain.pop()
                _append_joined(chain, attrs.evolve(link, params=key, operand=last.operand))
                sliced = bind(link.op, (last.operand,), tuple(key.items())).output
                return chain.append(attrs.evolve(last, operand=sliced))
    if params is None:
        return chain.append(link)
    chain[-1] = attrs.evolve(last, params=params)


def prune_dead(references: list[weakref.ref[Any]]) -> int:
    """Drop the dead ones, and say at what length to do so again. Needs LOCK."""
    count = len(references)  # other threads may append meanwhile
    references[:count] = [each for each in references[:count] if each() is not None]
    return 16 + 2 * len(references)


def live_views(base: "Tensor") -> Iterator["Tensor"]:
    views = base._aliases
    references = views.references[:] if type(views) is Views else ()
    return (view for reference in references if (view := reference()) is not None)


def locate(tensor: "Tensor") -> tuple["Tensor", ViewPath]:
    """The tensor that a write to `tensor` goes to, and the views that lead from there to here."""
    view = tensor._aliases
    if type(view) is not View:
        return tensor, ()
    if view.read_only:
        raise ValueError("this view is read-only, as a broadcast is; assign to a copy")
    links = (view,) if view.parent is None else view.chain()
    return view.base, tuple([(link.op.name, tuple(link.params.items())) for link in links])


def follow(array: Array, path: ViewPath) -> Array:
    """The view of `array` that `path` leads to."""
    for name, params in path:
        reference = registry[COPIED_VIEWS.get(name, name)].reference
        assert reference is not None
        array = reference(array, **dict(params))
    return array


def spec_at(x: Spec, path: ViewPath) -> Spec:
    """The shape and dtype of what `follow` gives."""
    for name, params in path:
        x = bind(registry[name], (x,), params).output
    return x


def expire_views(base: "Tensor") -> None:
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
