"""Guards: checks that the Python state which a trace may have read is still as it was.

Before a function is traced, all that it can reach is walked: its globals and cells, the functions
and methods among those, and of each object the attributes that any of that code names. The walk
writes one function of straight-line comparisons, which takes some 20 ns for each.

The checks follow paths from the call's arguments, and refer to objects only weakly, so a trace
keeps no model alive. Clients run this.
"""

import collections
import functools
import io
import operator
import os
import pickle
import random
import sys
import types
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._api import Handle
from ..._base import compares_by_value, field_names, is_container, is_library
from ._bytecode import Chain, Key, Reads, Use, reads_of
from ._signatures import fingerprint

Uses: TypeAlias = frozenset[Use | Key]

_packages_with_ops: set[str] = set()
"""Installed packages that have applied ops in a trace. Their code is followed like the user's."""

_MISSING = object()
_WHOLE: Uses = frozenset({Use.WHOLE})
_MAX_ITEMS = 1024  # of a container whose items are walked, and not only compared by identity
_MAX_UNROLLED = 16
_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, range)
_MAPPINGS = (dict, types.MappingProxyType, collections.UserDict, collections.ChainMap, os._Environ)
_SEQUENCES = (list, tuple, collections.deque, collections.UserList)
_CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}
_LOOKUPS = {"__getattr__", "__getattribute__"}
_NEVER_TRACED = {"__repr__", "__del__", "__init_subclass__", "__getstate__", "__reduce__"}
_ENTROPY = {"default_rng", "RandomState", "Random", "SeedSequence", "PCG64"}  # unless seeded
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def is_followed(module: object) -> bool:
    """Whether a module's code is looked into. That of other people's packages mostly is not."""
    name = module or ""
    if type(name) is not str or is_library(name):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed or name.partition(".")[0] in _packages_with_ops


def note_applies_ops(module: str | None) -> None:
    if module and not is_library(module) and not is_followed(module):
        _packages_with_ops.add(module.partition(".")[0])


class Guard:
    """The state behind `roots`, which are a function and the objects among its arguments."""

    def __init__(self, roots: Sequence[Any], names: Sequence[str]) -> None:
        note_applies_ops(getattr(roots[0], "__module__", None))
        reads, packages, modules = Reads(), len(_packages_with_ops), len(sys.modules)
        while (walk := _Walk(reads, roots, names)).has_learnt:
            pass  # a name that one function loads may be an attribute of what came before
        self._walk, self._counts = walk, (packages, modules)
        self.first_change: Callable[[Sequence[Any]], int | None] = walk.compile()
        self.labels, self.identities = walk.labels, walk.identities

    def describe_change(self, roots: Sequence[Any]) -> "_Label":
        return self.labels[self.first_change(roots) or 0]

    def why_not_reusable(self, roots: Sequence[Any]) -> str | None:
        """After the function has run: what makes its next run differ, if anything does."""
        walk, (packages, modules) = self._walk, self._counts
        del self._walk
        if (change := self.first_change(roots)) is not None:
            return f"it changes {self.labels[change].text}, which it also reads"
        for label, generator, state in walk.generators:
            if _state_of(generator) != state:
                return f"it draws from {label}; `eg.random` draws afresh in one trace"
        has_imported = len(sys.modules) > modules and any(x in sys.modules for x in walk.unloaded)
        if walk.unrepeatable is None and (has_imported or len(_packages_with_ops) > packages):
            return ""  # the walk has missed some code, which the next one will see
        return walk.unrepeatable


class _Label(NamedTuple):
    """What a check is about."""

    text: str
    may_come_back: bool  # as a flag's old value does, so that the trace is worth keeping


class _Walk:
    def __init__(self, reads: Reads, roots: Sequence[Any], names: Sequence[str]) -> None:
        self._reads, self._size = reads, _size_of(reads)
        self._uses = defaultdict[str, set[Use | Key]](set)
        for name, use in reads.uses:
            self._uses[name].add(use)
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._seen: dict[tuple[int, Any], tuple[str, Any]] = {}  # each value's variable
        self._pending = collections.deque[Callable[[], None]]()
        self._arrays: list[tuple[str, Any]] = []
        self.labels = [_Label("something that it reads", False)]
        self.identities: set[int] = set()  # of the objects that the checks hold to
        self.generators: list[tuple[str, Any, Any]] = []
        self.unloaded: set[str] = set()
        self.unrepeatable: str | None = None
        for at, (root, name) in enumerate(zip(roots, names, strict=True)):
            self._visit_root(self._load(f"roots[{at}]"), root, name)
        while self._pending:
            with suppress(
                Exception
            ):  # a proxy may raise for any attribute; it is then out of sight
                self._pending.popleft()()

    @property
    def has_learnt(self) -> bool:
        return _size_of(self._reads) > self._size

    def compile(self) -> Callable[[Sequence[Any]], int | None]:
        """A function of the roots: the number of the first check that fails, or None."""
        for name, numbers in self._arrays:
            self._constants[name] = numbers.copy("K")
        body = "".join(f"        {line}\n" for line in self._lines)
        source = f"def check(roots):\n    try:\n{body}    except Exception:\n        return 0"
        exec(_compiled(source), names := {**_HELPERS, **self._constants})
        return names.pop("check")  # type: ignore[no-any-return]

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _load(self, expression: str) -> str:
        self._lines.append(f"{(variable := f'v{len(self._lines)}')} = {expression}")
        return variable

    def _fail_if(self, condition: str, label: str, may_come_back: bool = False) -> None:
        self._lines.append(f"if {condition}: return {len(self.labels)}")
        self.labels.append(_Label(f"`{label}`", may_come_back))

    def _uses_of(self, name: str) -> Uses:
        return frozenset(self._uses.get(name) or _WHOLE)

    def _visit_root(self, v: str, root: Any, label: str) -> None:
        """The signature has its identity or its value, and what it holds if it is a container."""
        if not is_container(type(root)):
            self._look_into(v, root, _WHOLE, label)
        elif field_names(type(root)) is not None:
            self._visit_class(type(root), is_called=True)
        else:
            self._visit_attributes(v, root, _WHOLE, label)

    def _visit(self, expression: str, value: Any, uses: Uses, label: str) -> None:
        if uses == {Use.COUNT} and isinstance(value, int | float):
            return
        if _is_atom(value):
            c = self._constant(value)
            condition = f"(x := {expression}) is not {c} and not same(x, {c})"
            return self._fail_if(condition, label, not isinstance(value, Handle))
        if (seen := self._seen.get((id(value), uses))) is not None:
            return self._fail_if(f"{expression} is not {seen[0]}", label)
        v = self._load(expression)
        self._seen[id(value), uses] = v, value
        kind = type(value)
        by_content = isinstance(value, (*_MAPPINGS, *_SEQUENCES, set, frozenset, np.ndarray))
        if by_content or (compares_by_value(kind) and is_followed(kind.__module__)):
            self._fail_if(f"type({v}) is not {self._constant(kind)}", label)
        elif kind.__weakrefoffset__:
            self._fail_if(f"{v} is not {self._constant(weakref.ref(value))}()", label, True)
            self.identities.add(id(value))
        elif hasattr(value, "__dict__") or is_followed(kind.__module__):  # it may lead to a root
            self._fail_if(
                f"id({v}) != {id(value)} or type({v}) is not {self._constant(kind)}", label
            )
        else:
            self._fail_if(f"{v} is not {self._constant(value)}", label, True)
        self._pending.append(lambda: self._look_into(v, value, uses, label))

    def _look_into(self, v: str, value: Any, uses: Uses, label: str) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(v, value, label)
        elif isinstance(value, type):
            self._visit_class(value, is_called=True)
        elif kind is types.ModuleType and not is_followed(value.__name__):
            self._watch_if_random(value, label)
        elif parts := _WRAPPERS.get(kind) or getattr(kind, "_wrapped_parts", None):
            for name in parts:
                self._visit(f"{v}.{name}", getattr(value, name), _WHOLE, label)
        elif kind is ContextVar:
            self._visit(f"{v}.get(None)", value.get(None), _WHOLE, label)
        elif not self._watch_if_random(value, label):
            self._visit_content(v, value, uses, label)
            if not str(kind.__module__).startswith("eagerly"):
                self._visit_attributes(v, value, uses, label)

    def _visit_content(self, v: str, value: Any, uses: Uses, label: str) -> None:
        if isinstance(value, np.ndarray) and uses <= {Use.LAYOUT, Use.LENGTH}:
            layout = self._constant((value.shape, value.dtype))
            self._fail_if(f"({v}.shape, {v}.dtype) != {layout}", label)
        elif (numbers := _as_array(value)) is not None:
            self._arrays.append((c := self._constant(None), numbers))
            self._fail_if(f"not same_array(as_array({v}), {c})", label)
        elif isinstance(value, (*_MAPPINGS, *_SEQUENCES, set, frozenset)):
            self._visit_items(v, value, uses - {Use.APPEND, Use.COUNT}, label)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            if "next" in self._reads.globals or "send" in self._reads.attributes:
                self.unrepeatable = f"it takes items from the iterator `{label}`"
        elif type(value) is types.BuiltinMethodType and not _is_atom(owner := value.__self__):
            is_append = value.__name__ in ("append", "extend", "add")
            if not isinstance(owner, types.ModuleType | type) and not is_append:
                self._visit(f"{v}.__self__", owner, _WHOLE, label)

    def _visit_items(self, v: str, container: Any, uses: Uses, label: str) -> None:
        is_mapping = isinstance(container, _MAPPINGS)
        if not uses:
            return
        if not is_mapping or not all(type(use) is Key for use in uses):
            self._fail_if(f"len({v}) != {len(container)}", label)
        if all(type(use) is Key or use is Use.LENGTH for use in uses):
            for (key,) in (use for use in uses if type(use) is Key):
                item = f"{v}.get({key!r}, MISSING)" if is_mapping else f"{v}[{key!r}]"
                if is_mapping:
                    self._visit(item, container.get(key, _MISSING), _WHOLE, f"{label}[{key!r}]")
                elif type(key) is int and -len(container) <= key < len(container):
                    self._visit(item, container[key], _WHOLE, f"{label}[{key}]")
            return
        views = ("keys", "values") if is_mapping else ("__iter__",)
        for view in views if len(container) else ():
            items, expression = tuple(getattr(container, view)()), f"{v}.{view}()"
            if len(items) > _MAX_ITEMS or all(map(_is_atom, items)):
                c = self._constant(items)
                identical = f"all(map(is_, {expression}, {c}))"
                if type(container) is list and 0 < len(items) <= _MAX_UNROLLED:
                    pairs = enumerate(map(self._constant, items))
                    identical = f"({' and '.join(f'{v}[{at}] is {item}' for at, item in pairs)})"
                self._fail_if(f"not {identical} and not all(map(same, {expression}, {c}))", label)
                continue
            listed = v if type(container) in (list, tuple) else self._load(f"tuple({expression})")
            for at, (key, item) in enumerate(zip(container, items, strict=False)):
                self._visit(
                    f"{listed}[{at}]", item, _WHOLE, f"{label}[{key if is_mapping else at}]"
                )

    def _visit_attributes(self, v: str, value: Any, uses: Uses, label: str) -> None:
        reads, kind = self._reads, type(value)
        own = getattr(value, "__dict__", None) if not isinstance(value, type) else None
        own = dict(own) if isinstance(own, dict) else {}
        inherited: dict[str, Any] = {}
        for base in reversed(kind.__mro__):
            is_own_class = is_followed(base.__module__) or "__slots__" in vars(base)
            inherited |= vars(base) if is_own_class else {}
        # A record's `__eq__` names all its fields, large arrays too, but reading one runs no code.
        members = [type(vars(x)[name]) for x in kind.__mro__ for name in self._wanted(vars(x))]
        runs_code = any(hasattr(each, "__get__") and each not in _SLOTS for each in members)
        runs_code = runs_code or reads.reflects or hasattr(kind, "__get__")
        if runs_code or uses != {Use.ATTRIBUTE} or not _LOOKUPS.isdisjoint(inherited):
            self._visit_class(kind, is_called=False)
        has_dict = isinstance(getattr(value, "__dict__", None), dict)
        if reads.reflects and has_dict and is_followed(kind.__module__):
            self._fail_if(f"len({v}.__dict__) != {len(own)}", label)
        for name in sorted(self._wanted({*own, *inherited}) | reads.optional):
            member = inherited.get(name, _MISSING)
            is_computed = hasattr(type(member), "__get__")
            if type(member) is types.MemberDescriptorType:
                if (held := getattr(value, name, _MISSING)) is not _MISSING:
                    self._visit(f"{v}.{name}", held, self._uses_of(name), f"{label}.{name}")
            elif name in own:
                path = f"{v}.__dict__[{name!r}]" if is_computed else f"{v}.{name}"
                self._visit(path, own[name], self._uses_of(name), f"{label}.{name}")
            elif member is not _MISSING and not is_computed:
                self._visit(f"{v}.{name}", member, self._uses_of(name), f"{label}.{name}")
            elif has_dict and not isinstance(member, property):
                self._fail_if(f"{name!r} in {v}.__dict__", f"{label}.{name}")

    def _wanted(self, names: Iterable[Any]) -> set[str]:
        wanted = (self._reads.attributes | {"__wrapped__"}).intersection(names)
        if self._reads.reflects:
            wanted.update(x for x in names if type(x) is str and x.isidentifier() and x[:2] != "__")
        return wanted

    def _visit_class(self, kind: type, is_called: bool) -> None:
        """Its methods; and if it is named itself, its constructors and its plain attributes."""
        for base in (*kind.__mro__, type(kind)):
            if not is_followed(base.__module__) or (id(base), is_called) in self._seen:
                continue
            self._seen[id(base), is_called] = "", base
            members = dict(vars(base))
            special = {x for x in members if x[:2] == "__" and callable(members[x])} - _NEVER_TRACED
            for name in sorted(
                self._wanted(members) | (special - _CONSTRUCTORS if not is_called else special)
            ):
                member = members[name]
                is_method = hasattr(type(member), "__get__")
                if (is_method or is_called) and not isinstance(member, _SLOTS):
                    path = f"{self._constant(vars(base))}[{name!r}]"
                    self._visit(path, member, self._uses_of(name), f"{base.__name__}.{name}")

    def _visit_function(self, v: str, function: Any, label: str) -> None:
        code, names = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        held = {name: (at, _content(cell)) for at, (name, cell) in enumerate(cells)}
        if not is_followed(names.get("__name__")):  # but it may be a decorator's wrapper
            held = {name: pair for name, pair in held.items() if callable(pair[1])}
            reads = Reads()
        else:
            reads = reads_of(code)
            self._learn(reads)
            for attribute in ("__defaults__", "__kwdefaults__"):
                if not _is_atom(defaults := getattr(function, attribute)):
                    self._visit(f"{v}.{attribute}", defaults, _WHOLE, f"the defaults of {label}")
            for name in sorted(self._wanted(vars(function))):
                self._visit(f"{v}.{name}", vars(function)[name], self._uses_of(name), name)
        for name, (at, content) in held.items():
            if content is not _MISSING:
                path = f"{v}.__closure__[{at}].cell_contents"
                self._visit(path, content, self._uses_of(name), name)
        for name in sorted(reads.globals & names.keys()):
            if self._seen.setdefault((id(names), name), (v, names))[0] is v:
                path = f"{self._constant(names)}[{name!r}]"
                self._visit(path, names[name], self._uses_of(name), name)
        for name in sorted(reads.imports):
            self._visit_import(name, names.get("__package__") or "")
        for chain in reads.chains:
            first = chain.names[0]
            self._follow_into_library(held[first][1] if first in held else names.get(first), chain)

    def _learn(self, reads: Reads) -> None:
        known = self._reads
        known.globals |= reads.globals & {"next"}
        known.attributes |= reads.attributes
        known.optional |= reads.optional
        known.uses |= reads.uses
        for name, use in reads.uses:
            self._uses[name].add(use)
        known.reflects |= reads.reflects

    def _visit_import(self, name: str, package: str) -> None:
        for each in {name, name.partition(".")[0], f"{package}.{name}".strip(".")}:
            if each in sys.modules:
                self._visit(self._constant(sys.modules[each]), sys.modules[each], _WHOLE, each)
            elif not is_library(each) or each == "numpy.random":
                self.unloaded.add(each)

    def _follow_into_library(self, value: Any, chain: Chain) -> None:
        """Libraries' attributes are taken to be constant, but some are sources of change."""
        label, rest = chain.names[0], list(chain.names[1:])
        while rest and type(value) is types.ModuleType and is_library(value.__name__):
            if value is np and rest[0] == "random":
                self._watch_if_random(np.random, f"{label}.random")
            value, label = vars(value).get(rest[0]), f"{label}.{rest.pop(0)}"
        if value is os.environ and len(chain.names) > 1:
            self._visit(self._constant(value), value, self._uses_of("environ"), label)
        is_maker = getattr(value, "__name__", None) in _ENTROPY and callable(value)
        if is_maker and chain.is_called_bare and not rest and value.__module__[:7] != "eagerly":
            self.unrepeatable = f"it draws from `{label}()`; `eg.random` draws afresh in one trace"

    def _watch_if_random(self, value: Any, label: str) -> bool:
        numpy_random: Any = sys.modules.get("numpy.random")
        if value is random or value is numpy_random:
            value = value.random
        if callable(value) and type(value).__name__ in _BOUND:
            value = getattr(value, "__self__", None)
        kinds = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
        if isinstance(value, random.SystemRandom):
            self.unrepeatable = f"it draws from `{label}`"
        elif isinstance(value, (random.Random, *kinds)):
            self.generators.append((f"`{label}`", value, _state_of(value)))
        else:
            return False
        return True


_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_BOUND = ("method", "builtin_function_or_method")


def _size_of(reads: Reads) -> int:
    return (
        sum(map(len, (reads.globals, reads.attributes, reads.optional)))
        + len(reads.uses)
        + reads.reflects
    )


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been assigned yet
        return _MISSING


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(False) if is_legacy else generator.bit_generator.state)


def _is_atom(value: Any) -> bool:
    """Whether it holds nothing that can change. A tensor's value is read by each call."""
    if type(value) is tuple or type(value) is frozenset:
        return all(map(_is_atom, value))
    return value is _MISSING or (
        isinstance(value, (*_ATOMS, Handle)) and is_library(type(value).__module__)
    )


def _as_array(value: Any) -> Any:
    """The numbers in an array of NumPy's or of a library such as pandas; or None."""
    if isinstance(value, np.ndarray):
        return value
    is_foreign = hasattr(type(value), "__array__") and not is_followed(type(value).__module__)
    try:
        return np.asarray(value) if is_foreign or isinstance(value, bytearray | array) else None
    except Exception:  # it is on a GPU, say
        return None


def same_array(first: Any, second: Any) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.nbytes < 2**16 or first.dtype.hasobject or first.itemsize not in (1, 2, 4, 8):
        return bool(first.tobytes() == second.tobytes())
    return bool((first.view(bits := f"u{first.itemsize}") == second.view(bits)).all())


def _same(first: Any, second: Any) -> bool:
    return first is second or (_is_atom(first) and fingerprint(first) == fingerprint(second))


_compiled = functools.lru_cache(maxsize=256)(
    functools.partial(compile, filename="<guard>", mode="exec")
)
_HELPERS = {
    "MISSING": _MISSING,
    "as_array": _as_array,
    "is_": operator.is_,
    "same": _same,
    "same_array": same_array,
}
