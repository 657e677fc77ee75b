"""`Length`: what a shape holds while a function is traced for many sizes.

It has the value that it has in this run, and a formula for all others. Arithmetic extends the
formula. Any other use tells the trace what it took for granted, as a guard: so a use that nothing
here foresees costs another trace, and is never wrong.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._base import OUR_PACKAGES
from ..._ir import ARITHMETIC, SizeExpr
from ._symbols import SizeTracer

relaxed_traces: list[SizeTracer] = []
"""Those under way, in any thread. While there is none, wrappers need not look for lengths."""

_MAX_TERMS = 48  # bounds the size of a formula that a Python loop builds
_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


class Length:
    """Passes for an int, or after true division for a float. Its formula's slots are tensors."""

    __slots__ = ("formula", "terms", "tracer", "value")

    def __init__(self, value: Any, formula: SizeExpr, tracer: SizeTracer, terms: int = 1):
        self.value, self.formula, self.tracer, self.terms = value, formula, tracer, terms

    # Not a subclass of int, since C code would read its value and leave no guard.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @property
    def is_live(self) -> bool:
        return self.tracer.is_current

    def fixed(self) -> Any:
        """The value, to which the trace is from now on bound."""
        self.tracer.assume(SizeExpr("==", self.formula, self.value))
        return self.value

    def __bool__(self) -> bool:
        return bool(_combine("!=", self, 0))

    def __neg__(self) -> Any:
        return _combine("*", -1, self)

    def __pos__(self) -> "Length":
        return self

    def __abs__(self) -> Any:
        return -self if _combine("<", self, 0) else self

    def __divmod__(self, other: Any) -> Any:
        return _combine("//", self, other), _combine("%", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return divmod(other, self.fixed())

    def __hash__(self) -> int:
        if sys._getframe(1).f_globals.get("__package__") in OUR_PACKAGES:
            # Differs from the plain integer's, so that our caches keep the two apart.
            return hash((self.tracer.scope, self.value))
        return hash(self.fixed())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map(fixed, inputs), **kwargs)  # as a weak scalar

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"a length has no attribute {name!r}")
        return getattr(self.fixed(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.fixed(),)

    def __repr__(self) -> str:
        return f"<any length, now {self.value}>"


def fixed(value: Any) -> Any:
    return value.fixed() if type(value) is Length else value


def present(value: Any) -> Any:
    """The value in this run, for a choice that the graph makes again at other sizes."""
    return value.value if type(value) is Length else value


def as_index(value: Any) -> int:
    """`operator.index`, which leaves a length free."""
    if type(value) is Length and type(value.value) is int and value.is_live:
        return value  # type: ignore[return-value]
    return operator.index(value)


def _combine(sign: str, left: Any, right: Any) -> Any:
    sides = [fixed(x) if type(x) is Length and not x.is_live else x for x in (left, right)]
    lengths = [side for side in sides if type(side) is Length]
    terms = 1 + sum(length.terms for length in lengths)
    if not all(type(side) in (Length, int, float) for side in sides):
        if all(isinstance(side, int | float | complex) for side in sides) or not lengths:
            return ARITHMETIC[sign](*map(fixed, sides))
        other = sides[type(left) is Length]
        if hasattr(other, "_spec") or (sign in ("==", "!=") and isinstance(other, str | None)):
            return NotImplemented  # a tensor takes a length as an operand
        return ARITHMETIC[sign](*map(fixed, sides))
    # The type of a power depends on the sign of its exponent, and for a root of its base.
    if sign == "**" and (type(sides[1]) is Length or (type(sides[1]) is float and sides[0] < 0)):
        terms = _MAX_TERMS + 1
    if not lengths or terms > _MAX_TERMS:
        return ARITHMETIC[sign](*map(fixed, sides))
    if sign == "*" and type(sides[0]) is int and sides[0] == 1:
        return sides[1]
    value = ARITHMETIC[sign](*(x.value if type(x) is Length else x for x in sides))
    formulas = [side.formula if type(side) is Length else side for side in sides]
    tracer = max((length.tracer for length in lengths), key=lambda each: each.depth)
    if sign not in _OPPOSITE:
        return Length(value, SizeExpr(sign, *formulas), tracer, terms)
    always = sides[0] is sides[1] or (
        terms == 2 and type(sides[1]) is int and sides[1] < (sign in ("<", ">="))
    )  # a plain length is never negative
    if not always:
        tracer.assume(SizeExpr(sign if value else _OPPOSITE[sign], *formulas))
    return value


def _define_methods() -> None:
    def symbolic(sign: str, reflected: bool) -> Callable[..., Any]:
        if reflected:
            return lambda self, other: _combine(sign, other, self)
        return lambda self, other: _combine(sign, self, other)

    def fixing(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values: function(*map(fixed, values))

    for sign, function in ARITHMETIC.items():
        setattr(Length, f"__{function.__name__}__", symbolic(sign, False))
        if sign not in _OPPOSITE:
            setattr(Length, f"__r{function.__name__}__", symbolic(sign, True))
    others: list[Any] = [operator.index, operator.invert, math.ceil, math.floor, math.trunc]
    others += [int, float, complex, round, str, format]
    for other in others:
        setattr(Length, f"__{other.__name__}__", fixing(other))
    for name in ("and", "or", "xor", "lshift", "rshift"):
        function = getattr(operator, f"__{name}__")
        setattr(Length, f"__{name}__", fixing(function))
        setattr(Length, f"__r{name}__", fixing(lambda a, b, f=function: f(b, a)))


_define_methods()
