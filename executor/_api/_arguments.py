"""A submitted function's arguments as they are at the submit: handles' sources, and array copies.

The containers around those are copied too. Calls may use one as shared state, so each call's edits
go back to the original, and into the copies of the calls that were submitted meanwhile.

A client takes the snapshot, and the function's thread does the rest. LOCK guards the loans.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from .._base import LOCK, _trees
from ._handle import Handle

_LEAVES = (Handle, np.ndarray)


@attrs.define(eq=False)
class _Entry:
    """A link in the list of a container's edits. The last one is empty."""

    edit: _trees.Edit = None
    originals: dict[int, Any] = attrs.Factory(dict)  # by id, of the copies that the edit holds
    loans: list["_Loan"] = attrs.Factory(list)  # of the containers that it adds
    next: "_Entry | None" = None


class _Loan:
    """A container that pending calls have. It ends with the last of them."""

    __slots__ = ("__weakref__", "container", "last")

    def __init__(self, container: Any) -> None:
        self.container, self.last = container, _Entry()


_copied: dict[int, weakref.ref[_Loan]] = {}
_direct: dict[int, weakref.ref[_Loan]] = {}  # calls have these themselves, so a copy would go stale


def _loan_of(container: Any, loans: dict[int, weakref.ref[_Loan]]) -> _Loan:
    key = id(container)
    with LOCK:
        if (reference := loans.get(key)) is None or (loan := reference()) is None:
            loan = _Loan(container)
            loans[key] = weakref.ref(loan, partial(loans.pop, key))  # runs no Python code
    return loan


@attrs.frozen(eq=False)
class _Input:
    """Stands for a handle until its value exists."""

    position: int
    present: Callable[[Any], Any]


@attrs.frozen(eq=False)
class _Copy:
    """Stands for a container. A tuple has no loan."""

    template: Any
    children: _trees.Children
    loan: _Loan | None
    unseen: _Entry | None  # the first edit that came after the submit


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.inputs: list[Any] = []
        self.nbytes = 0
        self.pinned: list[Any] = []  # arrays that were copied, and that their containers keep alive
        self._loans: list[_Loan] = []
        self._originals: dict[int, Any] = {}  # by the id of the copy
        self._copies: dict[int, Any] = {}  # by the id of the original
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
        if not _trees.is_container(type(item)) or any(each is item for each in inside):
            return item
        if _trees.may_hold(item, _LEAVES):
            template: Any
            if isinstance(item, tuple):
                template, old, loan, unseen = item, dict(enumerate(item)), None, None
            else:
                loan = _loan_of(item, _copied)
                with LOCK:
                    old = _trees.children(item) or {}
                    template = item if isinstance(item, list) else _trees.refill(item, old)
                    unseen = loan.last
                copies_arrays = copies_arrays and id(item) not in _direct
            inside = (*inside, item)
            new = {key: self._snapshot(x, inside, copies_arrays) for key, x in old.items()}
            if any(new[key] is not child for key, child in old.items()):
                return _Copy(template, new, loan, unseen)
        if not isinstance(item, tuple):
            self._loans.append(_loan_of(item, _direct))
        return item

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
        made: list[tuple[_Copy, Any]] = []
        args = [self._fill(each, values, made) for each in self._args]
        kwargs = {name: self._fill(each, values, made) for name, each in self._kwargs.items()}
        for stand_in, container in made:
            assert stand_in.loan is not None and stand_in.unseen is not None
            entry = stand_in.unseen
            while entry.next is not None:
                _trees.apply_edit(container, entry.edit, partial(self._as_ours, entry.originals))
                self._loans += entry.loans
                entry = entry.next
            self._filled.append((stand_in.loan, container, _trees.children(container) or {}))
        self._args, self._kwargs = args, kwargs  # lets go of the edits
        return args, kwargs

    def _fill(self, item: Any, values: Sequence[Any], made: list[tuple[_Copy, Any]]) -> Any:
        if type(item) is _Input:
            return item.present(values[item.position])
        if type(item) is not _Copy:
            return item
        children = {key: self._fill(x, values, made) for key, x in item.children.items()}
        container = _trees.refill(item.template, children)
        if item.loan is not None:
            self._pair(item.loan.container, container)
            made.append((item, container))
        return container

    def _as_ours(self, originals: dict[int, Any], child: Any) -> Any:
        """Our copy of a child that another call has put in a container, if we have one."""
        original = originals.get(id(child), child)
        return self._copies.get(id(original), original)

    def write_back(self) -> None:
        for loan, container, before in self._filled:
            if (edit := _trees.edit_since(before, container)) is not None:
                self._publish(loan, edit)
        self._loans.clear()  # they must end before anyone hears that the call has

    def _publish(self, loan: _Loan, edit: _trees.Edit) -> None:
        originals: dict[int, Any] = {}
        loans: list[_Loan] = []

        def as_original(child: Any) -> Any:
            if id(child) in self._originals:
                return originals.setdefault(id(child), self._originals[id(child)])
            if _trees.is_container(type(child)) and not isinstance(child, tuple):
                loans.append(_loan_of(child, _direct))
            return child

        with LOCK:
            _trees.apply_edit(loan.container, edit, as_original)
            entry, loan.last = loan.last, _Entry()
            entry.edit, entry.originals, entry.loans, entry.next = edit, originals, loans, loan.last
