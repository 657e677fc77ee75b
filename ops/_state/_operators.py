"""Python's operators on tensors. Importing this module puts them on `Tensor`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ..._base import strict_errstate
from ..._ir import Op, Spec, holds_devices, registry
from ..._queues import Node
from .._array import MATMUL, matmul
from .._array import _elementwise as ew
from .._core import (
    Length,
    Tensor,
    Unplaced,
    View,
    adopt_update,
    apply,
    apply_binary,
    combine_in_place,
    current_tracer,
    locate,
    prepare,
    update,
)

Binary: TypeAlias = Callable[[Any, Any], Any]

_COMMON = frozenset({Tensor, bool, int, float, complex, np.ndarray, list, tuple})

ARITHMETIC: dict[str, tuple[Binary, Op | None]] = {
    "add": (ew.add, ew.ADD),
    "sub": (ew.subtract, ew.SUBTRACT),
    "mul": (ew.multiply, ew.MULTIPLY),
    "truediv": (ew.divide, ew.DIVIDE),
    "floordiv": (ew.floor_divide, None),
    "mod": (ew.remainder, ew.REMAINDER),
    "pow": (ew.pow, None),
    "matmul": (matmul, MATMUL),
    "and": (ew.bitwise_and, ew.BITWISE_AND),
    "or": (ew.bitwise_or, ew.BITWISE_OR),
    "xor": (ew.bitwise_xor, ew.BITWISE_XOR),
    "lshift": (ew.bitwise_left_shift, ew.BITWISE_LEFT_SHIFT),
    "rshift": (ew.bitwise_right_shift, ew.BITWISE_RIGHT_SHIFT),
}
"""Each operator's function and op. With no op, the function chooses one from its operands."""


def _is_foreign(other: object) -> bool:
    """Whether to leave the operation to `other`, which Python then asks."""
    if isinstance(other, Tensor):
        return False
    kind = type(other)
    if getattr(kind, "__array_ufunc__", True) is None:  # NumPy's way for a type to opt out
        return True
    if isinstance(other, int | float | complex | list | tuple | range | memoryview):
        return False
    return isinstance(other, str) or not hasattr(kind, "__array__")


def _direct(op: Op) -> Binary:
    """The method for a plain op. It skips the public function, which saves a call on each use."""

    def method(self: Tensor, other: Any, /) -> Any:
        if type(other) not in _COMMON and _is_foreign(other):
            return NotImplemented
        return apply_binary(op, self, other)

    return method


def _forward(function: Binary) -> Binary:
    def method(self: Tensor, other: Any, /) -> Any:
        if type(other) not in _COMMON and _is_foreign(other):
            return NotImplemented
        return function(self, other)

    return method


def _reflected(function: Binary) -> Binary:
    return _forward(lambda self, other: function(other, self))


def _in_place(function: Binary, op: Op | None) -> Binary:
    def assign(self: Tensor, other: Any) -> Tensor:
        if not self._spec.ndim and self._is_scalar():
            return _next_scalar(self, function(self, other), op)
        if op is not None:
            other = ew.as_operand(other)
            if combine_in_place(op, self, other):
                return self
            kind: Any = other._spec if type(other) is Tensor else type(other)
            if type(self._aliases) is not View and keeps_spec(op, self._spec, kind):
                update(self, op, other)
                return self
        # A function that chooses its op gives the shape and dtype that the one of its name does.
        check_ahead(op or registry[function.__name__], (self, other), [self])
        store(function.__name__, function(self, other), self)
        return self

    return _forward(assign)


def _next_scalar(old: Tensor, result: Tensor, op: Op | None) -> Tensor:
    """`+=` on a scalar gives a new tensor, which falls back on `old` if the op fails."""
    if op is not None and type(result._source) is Node and result._spec is old._spec:
        adopt_update(old._snapshot(), old, result)
    return result


@holds_devices
@lru_cache(maxsize=1024)
def keeps_spec(op: Op, target: Spec, other: Spec | type) -> bool:
    """Whether the result can simply take the target's place."""
    if not target.known or (isinstance(other, Spec) and not other.known):
        return False
    if isinstance(other, Spec) and other.device is not target.device:
        return False
    if target.example or getattr(other, "example", None) or other is Length:
        return False  # at other sizes it may not
    operand = Tensor(None, other) if isinstance(other, Spec) else other()
    output = prepare(op, (Tensor(None, target), operand), {})[0].output
    return all(
        getattr(output, key) == getattr(target, key) for key in ("dtype", "shape", "strides")
    )


def check_ahead(
    op: Op, operands: Sequence[Any], targets: Sequence[Tensor], *, broadcasts: bool = False
) -> None:
    """Raise the errors of `store` before queueing an `op` that may fail, so no failure is left."""
    if (op.can_fail is not None or strict_errstate()) and current_tracer() is None:
        with Unplaced():
            output = prepare(op, operands, {})[0].output
        for spec, target in zip(output.parts or [output], targets, strict=True):
            locate(target)
            check_storable(op.name, Tensor(None, spec), target, broadcasts)


def store(name: str, result: Tensor, target: Tensor, *, broadcasts: bool = False) -> None:
    """Assign an op's result to `target`, by NumPy's rules for `out=`."""
    check_storable(name, result, target, broadcasts)
    target[...] = result


def check_storable(name: str, result: Tensor, target: Tensor, broadcasts: bool = False) -> None:
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"{name} gives {result.dtype}, which cannot be stored in {target.dtype}")
    exact = not broadcasts and result._spec.known and target._spec.known
    if result.ndim > target.ndim or (exact and result.shape != target.shape):
        raise ValueError(f"{name} gives {result._spec}, which does not fit in {target._spec}")


def _unary(op: Op) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor, /) -> Tensor:
        return apply(op, self)

    return method


def _divmod(x1: Any, x2: Any) -> tuple[Tensor, Tensor]:
    return ew.floor_divide(x1, x2), ew.remainder(x1, x2)


def _define(name: str, method: Callable[..., Any]) -> None:
    method.__name__, method.__qualname__ = f"__{name}__", f"Tensor.__{name}__"
    setattr(Tensor, method.__name__, method)


def _define_all() -> None:
    comparisons = {
        "eq": ew.equal,
        "ne": ew.not_equal,
        "lt": ew.less,
        "le": ew.less_equal,
        "gt": ew.greater,
        "ge": ew.greater_equal,
    }
    unary = {"abs": ew.ABS, "invert": ew.BITWISE_INVERT, "neg": ew.NEGATIVE, "pos": ew.POSITIVE}

    for name, (function, op) in ARITHMETIC.items():
        _define(name, _forward(function) if op is None else _direct(op))
        _define(f"r{name}", _reflected(function))
        _define(f"i{name}", _in_place(function, op))
    for name, function in comparisons.items():
        _define(name, _forward(function))
    for name, op in unary.items():
        _define(name, _unary(op))
    _define("divmod", _forward(_divmod))
    _define("rdivmod", _reflected(_divmod))


_define_all()
