"""Steps and their attributes as plain data that JSON can hold, and back.

Decoding trusts nothing. It checks names, slots and nesting, and `bind_untrusted` the rest.
"""

import math
import ntpath
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._base import Origin
from .._ir import ARITHMETIC, LENGTH, DType, Op, SizeExpr, Step, registry
from ._checks import Subgraph

T = TypeVar("T")

MAX_NESTING = 80  # of tuples, formulas and graphs within each other

_CODES = "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
_DTYPES = {dtype.name: dtype for dtype in map(np.dtype, _CODES.split())}

with_subgraphs: dict[str, tuple[Op, Op]] = {}
"""The ops whose attributes are graphs: the form for built-in ops, and that for users' code."""

RETIRED_OPS = {"real": "real_view", "imag": "imag_view"}
"""Ops that only stored graphs have, each a packed copy of a view. No other op may take the name."""


def _is_private(op: Op) -> bool:
    """Whether it means something only in this process: it takes an object, or names a device."""
    return op.name == "asarray" or op.is_transfer


def expect(value: Any, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise ValueError(f"{what} must be of type {kind.__name__}, not {value!r:.80}")
    return value


def decode_dtype(name: Any) -> DType:
    if expect(name, str, "a dtype") not in _DTYPES:
        raise ValueError(f"there is no dtype {name!r:.80}")
    return _DTYPES[name]


def decode_slot(slot: Any, inputs: int, steps: int) -> int:
    """A slot among so many inputs and earlier steps, which rules out cycles."""
    if not -inputs <= expect(slot, int, "a slot") < steps:
        raise ValueError(f"slot {slot} is neither an input nor an earlier step")
    return int(slot)


def encode_step(step: Step, encode_graph: Callable[[Any], Any]) -> dict[str, Any]:
    name = step.op.name
    if _is_private(step.op) or step.op not in with_subgraphs.get(name, (registry.get(name),)):
        raise ValueError(
            f"the op {name!r} cannot be stored: it belongs to this process, or was defined again"
        )

    def encode(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(encode, value))
        if isinstance(value, np.dtype):
            return {"dtype": decode_dtype(value.name).name}
        if isinstance(value, SizeExpr):
            return {"formula": encode((value.sign, value.left, value.right))}
        if isinstance(value, Subgraph):
            return {"graph": encode_graph(value)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise ValueError(f"{name} has an attribute that cannot be stored: {value!r}")

    data = {
        "op": name,
        "attrs": {key: encode(value) for key, value in step.params},
        "operands": list(step.operands),
    }
    if step.origin is not None:
        data["origin"] = [ntpath.basename(step.origin.filename), step.origin.lineno]  # no folders
    return data


def _current_link(link: Any) -> Any:
    """In the path of an assignment, a retired op stands for its view."""
    match link:
        case [str(name), params]:
            return [RETIRED_OPS.get(name, name), params]
    return link


def decode_step(
    data: Any, inputs: int, at: int, decode_graph: Callable[[Any, int], Any], depth: int = 0
) -> Step:
    """Step number `at` of a program with so many inputs, nested `depth` deep."""

    def decode(value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"attributes are nested more than {MAX_NESTING} deep")
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list():
                return tuple([decode(item, depth + 1) for item in value])
            case {"dtype": name}:
                return decode_dtype(name)
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"graph": graph}:
                return decode_graph(graph, depth + 2)
            case {"formula": [sign, slot, axis]} if sign == LENGTH:
                return SizeExpr(LENGTH, decode_slot(slot, inputs, at), expect(axis, int, "an axis"))
            case {"formula": [str(sign), _, _] as items} if sign in ARITHMETIC:
                sides = [decode(side, depth + 1) for side in items[1:]]
                if all(type(side) in (SizeExpr, int, float) for side in sides):
                    return SizeExpr(sign, *sides)
        raise ValueError(f"{value!r:.80} is no attribute")

    name = expect(expect(data, dict, "a step")["op"], str, "an op's name")
    if name in registry and _is_private(registry[name]):
        raise ValueError(f"the op {name!r} is private")
    if name not in registry and name not in with_subgraphs:
        raise ValueError(
            f"there is no op {name!r:.80}: define it with `define_op` first, or upgrade eagerly"
        )
    params = expect(data["attrs"], dict, "the attributes")
    operands = [
        decode_slot(slot, inputs, at) for slot in expect(data["operands"], list, "operands")
    ]
    origin = None
    if "origin" in data:
        filename, lineno = data["origin"]
        origin = Origin(expect(filename, str, "a file name"), expect(lineno, int, "a line number"))
    if type(params.get("path")) is list and name in registry and not registry[name].user_code:
        params = {**params, "path": list(map(_current_link, params["path"]))}
    param_items = tuple([(key, decode(value, depth)) for key, value in params.items()])
    if name not in with_subgraphs:
        return Step(registry[name], param_items, tuple(operands), origin)
    nested = [x for _, value in param_items if type(value) is tuple for x in value]
    user_code = any(isinstance(each, Subgraph) and each.has_user_code for each in nested)
    return Step(with_subgraphs[name][user_code], param_items, tuple(operands), origin)
