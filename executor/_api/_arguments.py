"""A submitted function's arguments as they are at the submit: handles' sources, and array copies.

The containers around those are copied too. Calls may use one as shared state, so each call's edits
go back to the original, and into the copies of the calls that were submitted meanwhile. One that a
pending function can change directly (`_reach`) stays shared.

A client takes the snapshot, and the function's thread does the rest. LOCK guards the loans.
"""

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np

from .._base import LOCK, _trees
from ._handle import Handle
from ._reach import is_shared, share

PLAIN_DATA = frozenset({int, float, str, bytes, bool, type(None)})
_LEAVES = (Handle, np.ndarray)


@attrs.define(eq=False)
class _Entry:
    """A link in the list of a container's edits. The last one is empty."""

    edit: _trees.Edit = None
    originals: dict[int, Any] = attrs.Factory(dict)  # by id, of the copies that the edit holds
    next: "_Entry | None" = None


class _Loan:
    """A container that pending calls have copies of. It ends with the last of them."""

    __slots__ = ("__weakref__", "container", "last")

    def __init__(self, container: Any) -> None:
        self.container, self.last = container, _Entry()


_loans: dict[int, weakref.ref[_Loan]] = {}


def _loan_of(container: Any) -> _Loan:
    key = id(container)
    if (reference := _loans.get(key)) is None or (loan := reference()) is None:
        loan = _Loan(container)
        _loans[key] = weakref.ref(loan, partial(_loans.pop, key))  # runs no Python code
    return loan


class _Input(NamedTuple):
    """Stands for a handle until its value exists."""

    position: int
    present: Callable[[Any], Any]


@attrs.define(eq=False)
class _Copy:
    """Stands for a container. A tuple has no loan."""

    template: Any
    children: _trees.Children
    loan: _Loan | None = None
    unseen: _Entry | None = None  # the first edit that came after the submit
    shared: _trees.Children | None = None  # or, if it is changed directly, what it held then


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.inputs: list[Any] = []
        self.nbytes = 0
        self.pinned: list[Any] = []  # arrays that were copied, and that their containers keep alive
        self.direct: list[Any] = []  # the objects that the function gets themselves
        self._originals: dict[int, Any] = {}  # by the id of the copy
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._stand_ins: dict[int, _Copy] = {}  # likewise
        self._filled: list[tuple[_Loan, Any, _trees.Children]] = []
        self._args = [self._snapshot(each, (), True) for each in args]
        self._kwargs = {name: self._snapshot(each, (), True) for name, each in kwargs.items()}

    def _snapshot(self, item: Any, inside: tuple[Any, ...], copies_arrays: bool) -> Any:
        if isinstance(item, np.ndarray):
            is_file = isinstance(item, np.memmap)
            return self._freeze(item, inside) if copies_arrays and not is_file else item
        if isinstance(item, Handle):
            item._check_conversion("as an argument of `submit`")
            self.inputs.append(item._on_host())
            self.nbytes += item._nbytes()
            return _Input(len(self.inputs) - 1, item._present)
        if type(item) in PLAIN_DATA or any(each is item for each in inside):
            return item
        if id(item) in self._stand_ins:
            return self._stand_ins[id(item)]
        if _trees.is_container(type(item)) and _trees.holds(item, _LEAVES):
            stand_in = self._stand_in(item, (*inside, item), copies_arrays)
            if stand_in is not None:
                return stand_in
        self.direct.append(item)
        return item

    def _stand_in(self, item: Any, inside: tuple[Any, ...], copies_arrays: bool) -> _Copy | None:
        """None if the container holds nothing that has to be replaced."""
        if isinstance(item, tuple):
            copy = _Copy(item, dict(enumerate(item)))
        else:
            is_direct = not copies_arrays or is_shared(item)
            with LOCK:
                held, loan = _trees.children(item) or {}, _loan_of(item)
                template = (
                    item
                    if type(item) is dict or isinstance(item, list)
                    else _trees.refill(item, held)
                )
                copy = _Copy(template, held, loan, loan.last, held if is_direct else None)
            copies_arrays = not is_direct
        old = copy.children
        copy.children = {key: self._snapshot(x, inside, copies_arrays) for key, x in old.items()}
        if all(map(operator.is_, copy.children.values(), old.values())):
            return None
        if copy.loan is not None:
            self._stand_ins[id(item)] = copy
        return copy

    def _freeze(self, array: Any, inside: tuple[Any, ...]) -> Any:
        if id(array) in self._copies:
            return self._copies[id(array)]
        frozen = array.copy("K")
        frozen.flags.writeable = False  # a write would be lost, so make it an error
        self.nbytes += array.nbytes
        if not all(isinstance(each, tuple) for each in inside):
            self.nbytes += array.nbytes
            self.pinned.append(array)
            self._pair(array, frozen)
        return frozen

    def _pair(self, original: Any, copy: Any) -> None:
        self._originals[id(copy)], self._copies[id(original)] = original, copy

    def fill(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, given the values of `inputs`."""
        args = self._args = [self._fill(each, values) for each in self._args]
        kwargs = self._kwargs = {name: self._fill(x, values) for name, x in self._kwargs.items()}
        stand_ins, self._stand_ins = self._stand_ins, {}  # lets go of the edits
        for key, stand_in in stand_ins.items():
            assert stand_in.loan is not None
            self._catch_up(container := self._copies[key], stand_in)
            self._filled.append((stand_in.loan, container, _trees.children(container) or {}))
        return args, kwargs

    def _fill(self, item: Any, values: Sequence[Any]) -> Any:
        if type(item) is _Input:
            return item.present(values[item.position])
        if type(item) is not _Copy:
            return item
        if item.loan is not None and id(item.loan.container) in self._copies:
            return self._copies[id(item.loan.container)]
        children = {key: self._fill(child, values) for key, child in item.children.items()}
        container = _trees.refill(item.template, children)
        if item.loan is not None:
            self._pair(item.loan.container, container)
        return container

    def _catch_up(self, container: Any, stand_in: _Copy) -> None:
        """Make in our copy the edits that earlier calls have made since the submit."""
        loan, entry = stand_in.loan, stand_in.unseen
        assert loan is not None and entry is not None
        if stand_in.shared is not None:
            if (edit := _trees.edit_since(stand_in.shared, loan.container)) is not None:
                _trees.apply_edit(container, edit, partial(self._as_ours, {}))
            return
        while entry.next is not None:
            _trees.apply_edit(container, entry.edit, partial(self._as_ours, entry.originals))
            entry = entry.next

    def _as_ours(self, originals: dict[int, Any], child: Any) -> Any:
        """Our copy of a child that another call has put in a container, if we have one."""
        original = originals.get(id(child), child)
        return self._copies.get(id(original), original)

    def write_back(self) -> None:
        for loan, container, before in self._filled:
            if (edit := _trees.edit_since(before, container)) is not None:
                now = Counter(map(id, (_trees.children(container) or {}).values()))
                self._publish(loan, edit, {id(x) for x in before.values() if now[id(x)] == 1})

    def _publish(self, loan: _Loan, edit: _trees.Edit, moved: set[int]) -> None:
        """An array that is only moved is the caller's again. One stored anew stays a copy."""
        originals: dict[int, Any] = {}

        def as_original(child: Any) -> Any:
            is_container = _trees.is_container(type(child))
            if id(child) in self._originals and (is_container or id(child) in moved):
                return originals.setdefault(id(child), self._originals[id(child)])
            if is_container:
                share(child)
            return child

        with LOCK:
            _trees.apply_edit(loan.container, edit, as_original)
            entry, loan.last = loan.last, _Entry()
            entry.edit, entry.originals, entry.next = edit, originals, loan.last
