"""Binding an op whose operands and attributes come from outside, as from a file.

Rules trust the public functions to have normalised attributes, and calls are cached on them where
`1 == 1.0 == True`. So each attribute of a built-in op is held to the form that goes with its name.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._ir import PART, Call, Kind, Op, ParamItems, Spec, registry, view_offset
from ._binding import bind

Form: TypeAlias = Callable[[Any], bool]

MAX_AXES = 64  # NumPy's limit
_MAX_ORDER = 4096  # of a difference, which is traced to as many steps

COPIED_VIEWS = {"view_copy": "view"}
"""Ops that may copy, and the views that they stand for in the path of an assignment."""


class Subgraph:
    """What may stand in an attribute for a branch or the body of a loop."""

    __slots__ = ()

    @property
    def has_user_code(self) -> bool:
        raise NotImplementedError


def _integer(low: int = -(2**63), high: int = 2**63 - 1) -> Form:
    return lambda value: type(value) is int and low <= value <= high


def _exactly(*kinds: type) -> Form:
    return lambda value: type(value) in kinds


def _among(*choices: str | None) -> Form:
    return lambda value: (value is None or type(value) is str) and value in choices


def _either(*forms: Form) -> Form:
    return lambda value: any(form(value) for form in forms)


def _several(form: Form, count: int | None = None) -> Form:
    return lambda value: (
        type(value) is tuple and count in (None, len(value)) and all(map(form, value))
    )


def _is_path(path: Any) -> bool:
    """Whether it names views, since assignment writes through whatever it names."""
    for name, params in path:
        op = registry[name]
        if op.kind is not Kind.VIEW and name not in COPIED_VIEWS:
            return False
        check_attributes(op, params)
    return True


_NONE, _FLAG, _FLOAT = _among(None), _exactly(bool), _exactly(float)
_ANY, _COUNT, _POSITIVE, _AXIS = _integer(), _integer(0), _integer(1), _integer(0, MAX_AXES - 1)
_SLICE = _several(lambda bound: bound is None or type(bound) is int, 3)
_WINDOW = _either(_POSITIVE, _several(_POSITIVE, 2))
_FLAGS = """approximate ceil_mode complete count_include_pad counts descending endpoint
    full_matrices holds include_initial indices inverse invert keepdims largest replace stable upper
    weighted"""
_WRITES = """assign add subtract multiply divide floor_divide remainder pow matmul bitwise_and
    bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"""

FORMS: dict[str, Form] = {
    **dict.fromkeys(_FLAGS.split(), _FLAG),
    **dict.fromkeys(["classes", "index", "length", "num"], _COUNT),
    **dict.fromkeys(["mode", "norm", "reduction", "side", "subscripts"], _exactly(str)),
    **dict.fromkeys(["dilation", "size", "stride"], _WINDOW),
    **dict.fromkeys(["reps", "shape"], _several(_COUNT)),
    **dict.fromkeys(["k", "offset"], _ANY),
    **dict.fromkeys(["correction", "eps"], _FLOAT),
    "axes": _several(_AXIS),
    "axis": _either(_NONE, _AXIS, _several(_AXIS)),
    "carried": _several(_several(_COUNT)),
    "keys": _several(_COUNT),
    **dict.fromkeys(["branches", "graphs"], _several(lambda x: isinstance(x, Subgraph), 2)),
    "count": _either(_NONE, _COUNT),
    "dtype": lambda value: isinstance(value, np.dtype),
    "groups": _POSITIVE,
    "how": _among(*_WRITES.split()),
    "key": _several(_either(_among(None, "...", "array"), _ANY, _SLICE)),
    "n": _either(_NONE, _ANY),
    "ord": _exactly(float, str),
    "padding": _either(_among("same", "valid"), _several(_COUNT, 2)),
    "path": _is_path,
    "shift": _several(_ANY),
    "value": _exactly(int, float),
    "widths": _several(_several(_COUNT, 2)),
    "cross.axis": _integer(-MAX_AXES, -1),
    "diff.n": _integer(0, _MAX_ORDER),
    "reshape.shape": _several(_integer(-1)),
    "reshape_copy.shape": _several(_integer(-1)),
    "slice.key": _several(_either(_among(None, "..."), _ANY, _SLICE)),
    "tensordot.axes": _several(_several(_AXIS), 2),
    "vecdot.axis": _integer(-MAX_AXES, -1),
}
"""By an attribute's name, or for an exception, by `op.name`."""


def check_attributes(op: Op, params: ParamItems) -> None:
    if op.user_code and registry.get(op.name) is op:
        return  # its own rule checks them, and its results are held to what that says
    for name, value in params:
        form = FORMS.get(f"{op.name}.{name}") or FORMS.get(name)
        if form is None or not form(value):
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
    check_attributes(op, params)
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
