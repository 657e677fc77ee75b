"""What a function's bytecode may read: which globals, cells and attributes, and how much."""

import dis
import enum
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import attrs


class Use(enum.Enum):
    """What code does with a value that it has loaded by name. A `Key` is another use."""

    WHOLE = enum.auto()  # anything at all
    ATTRIBUTE = enum.auto()
    LENGTH = enum.auto()
    LAYOUT = enum.auto()  # only an array's shape or dtype
    APPEND = enum.auto()  # a side effect, as on a log
    COUNT = enum.auto()  # a side effect too, as in `calls += 1`


class Key(NamedTuple):
    """Only one item, by a constant."""

    key: Any


class Chain(NamedTuple):
    """A global or a cell, and the attributes that are taken of it at once."""

    names: tuple[str, ...]
    is_called_bare: bool  # with no arguments


@attrs.define
class Reads:
    globals: set[str] = attrs.Factory(set)
    attributes: set[str] = attrs.Factory(set)
    optional: set[str] = attrs.Factory(set)  # attributes that `getattr` or `hasattr` ask for
    imports: set[str] = attrs.Factory(set)
    uses: set[tuple[str, Use | Key]] = attrs.Factory(set)
    chains: set[Chain] = attrs.Factory(set)
    reflects: bool = False  # it may read attributes that it does not name


_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_SKIPPED = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP")
_BY_ATTRIBUTE = {
    **dict.fromkeys(("append", "appendleft", "extend", "add"), Use.APPEND),
    **dict.fromkeys(("shape", "dtype", "ndim", "size"), Use.LAYOUT),
}
_REFLECTION = {
    "vars",
    "__dict__",
    "asdict",
    "astuple",
    "attrgetter",
    "methodcaller",
    "__match_args__",
}


class _Op(NamedTuple):
    name: str
    value: Any


@lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    """Of `code` and the functions that are defined in it. Branches that are not taken count too."""
    reads, ops = Reads(), _ops_of(code)
    for at, (name, value) in enumerate(ops):
        if name in _VARIABLES or name in _ATTRIBUTES:
            reads.uses.add((value, _use_at(ops, at)))
            reads.reflects |= value in _REFLECTION
        if name in _ATTRIBUTES:
            reads.attributes.add(value)
        elif name in _VARIABLES:
            end = _end_of_chain(ops, at)
            names = tuple([op.value for op in ops[at:end]])
            reads.chains.add(Chain(names, ops[end] == ("CALL", 0)))
            if name != "LOAD_DEREF":
                reads.globals.add(value)
            if value in ("getattr", "hasattr"):
                _note_lookup(reads, ops, at)
        elif name == "IMPORT_NAME":
            reads.imports.add(value)
        elif name == "MATCH_CLASS":
            reads.reflects = True
    for constant in code.co_consts:
        if type(constant) is CodeType:
            inner = reads_of(constant)
            for field in ("globals", "attributes", "optional", "imports", "uses", "chains"):
                getattr(reads, field).update(getattr(inner, field))
            reads.reflects |= inner.reflects
    return reads


def _ops_of(code: CodeType) -> list[_Op]:
    """The instructions, in one spelling for all versions of Python, and room to look ahead."""
    ops = []
    for each in dis.get_instructions(code):
        name, value = each.opname, each.argval
        if name == "BINARY_OP":
            name, value = ("BINARY_SUBSCR", None) if each.argrepr == "[]" else (name, each.argrepr)
        if name not in _SKIPPED:
            ops.append(_Op("LOAD_CONST" if name in _CONSTANTS else name, value))
    return ops + [_Op("", None)] * 8


def _end_of_chain(ops: list[_Op], at: int) -> int:
    at += 1
    while ops[at].name in _ATTRIBUTES:
        at += 1
    return at


def _use_at(ops: list[_Op], at: int) -> Use | Key:
    first, second, third = ops[at + 1 : at + 4]
    if first.name in _ATTRIBUTES:
        if first.value == "get" and second.name == "LOAD_CONST" and _is_argument(ops, at + 2):
            return Key(second.value)
        return _BY_ATTRIBUTE.get(first.value, Use.ATTRIBUTE)
    if first.name == "LOAD_CONST":
        if second == ("BINARY_OP", "+=") and (third.name == "SWAP" or third.value == ops[at].value):
            return Use.COUNT
        if second.name == "BINARY_SUBSCR" and type(first.value) in (int, str):
            return Key(first.value)
        after_item = [op.name for op in ops[at + 2 : at + 6]], ops[at + 6].value
        if after_item == (["COPY", "COPY", "BINARY_SUBSCR", "LOAD_CONST"], "+="):
            return Use.COUNT
    while ops[at].name in _ATTRIBUTES:
        at -= 1
    return (
        Use.LENGTH if first == ("CALL", 1) and ops[at - 1] == ("LOAD_GLOBAL", "len") else Use.WHOLE
    )


def _is_argument(ops: list[_Op], at: int) -> bool:
    """Whether a constant is a whole argument of a call, followed by at most a plain default."""
    after = _end_of_chain(ops, at + 1) if ops[at + 1].name.startswith("LOAD_") else at + 1
    is_plain = type(ops[at].value) in (int, str) and ops[at + 1].name not in _ATTRIBUTES
    return is_plain and ops[after].name == "CALL"


def _note_lookup(reads: Reads, ops: list[_Op], at: int) -> None:
    name = _end_of_chain(ops, at + 1)
    if ops[name].name == "LOAD_CONST" and _is_argument(ops, name):
        reads.attributes.add(ops[name].value)
        reads.optional.add(ops[name].value)
        reads.uses.add((ops[name].value, Use.WHOLE))
    else:
        reads.reflects = True
