"""Binding an op whose operands and params come from outside, as from a file.

Rules trust the public functions to have normalised params, and calls are cached on them where
`1 == 1.0 == True`. So each param of a built-in op is held to its entry in `Op.forms`.
"""

import math
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from .._ir import MAX_AXES, PART, Call, Kind, Op, ParamItems, Spec, registry, view_offset
from ._binding import bind

COPIED_VIEWS = {"view_copy": "view"}
"""Ops that may copy, and the views that they stand for in the path of an assignment."""


class Subgraph:
    """A param that is a branch, or the test or body of a loop."""

    __slots__ = ()

    @property
    def has_user_code(self) -> bool:
        raise NotImplementedError


def _has_form(value: Any, form: Any) -> bool:
    origin, parts = get_origin(form), get_args(form)
    if origin is Annotated:
        return type(value) is parts[0] and parts[1](value)
    if origin is Literal:
        return type(value) is str and value in parts
    if origin in (Union, UnionType):
        return any(_has_form(value, part) for part in parts)
    if origin is tuple and type(value) is tuple:
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(value) == len(parts) and all(map(_has_form, value, parts))
    if form is np.dtype:
        return isinstance(value, np.dtype)
    return type(value) is form and (form is not int or 0 <= value < 2**63)


def is_view_path(path: Any) -> bool:
    """Whether it names only views, since assignment writes through whatever it names."""
    for name, params in path:
        op = registry[name]
        if op.kind is not Kind.VIEW and name not in COPIED_VIEWS:
            return False
        _check_params(op, params)
    return True


def _check_params(op: Op, params: ParamItems) -> None:
    if op.user_code and registry.get(op.name) is op:
        return  # its own rule checks them, and its results are held to what that says
    forms = op.forms if params and not op.is_transfer else {}
    for name, value in params:
        if not _has_form(value, forms.get(name)):
            raise ValueError(f"{op.name} cannot have the attribute {name}={value!r}")


def check_size(spec: Spec, max_bytes: int, may_index: bool = True) -> None:
    """An op may make an index along any axis, and an empty axis does not excuse the others."""
    for part in spec.parts or (spec,):
        lengths = [max(length, 1) for length in part.shape]
        if part.ndim > MAX_AXES or math.prod(lengths) * part.dtype.itemsize > max_bytes:
            raise ValueError(f"{part} is larger than the limit of {max_bytes:,} bytes")
        if (may_index or not part.size) and max(lengths, default=0) * 8 > max_bytes:
            raise ValueError(
                f"an index along {part} is larger than the limit of {max_bytes:,} bytes"
            )


def bind_untrusted(op: Op, inputs: tuple[Spec, ...], params: ParamItems) -> Call:
    """`bind`, which also refuses all that the public functions could not have asked for."""
    _check_params(op, params)
    if any(bool(spec.parts) != (op is PART) for spec in inputs):
        raise ValueError("`part`, and no other op, takes the results of an op that has several")
    if op.kind in (Kind.VIEW, Kind.REDUCTION) and len(inputs) != 1:
        raise ValueError(f"{op.name} takes one operand, not {len(inputs)}")
    if op.kind is Kind.REDUCTION:
        axes = dict(params).get("axis")
        if type(axes) is not tuple or [*axes] != [n for n in range(inputs[0].ndim) if n in axes]:
            raise ValueError(f"{op.name}: {axes} are not axes of {inputs[0]}, in order")
    call = bind(op, inputs, params)
    if op.kind is Kind.VIEW and call.output.size:
        (start, end), (low, high) = call.output.span, inputs[0].span
        offset = view_offset(call)
        if not inputs[0].size or offset + start < low or offset + end > high:
            raise ValueError(f"{call} reaches outside its operand")
    return call
