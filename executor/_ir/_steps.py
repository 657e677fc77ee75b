"""`Step`: an op on numbered values, before sizes are settled. A `Program` has calls instead."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from .._base import Origin
from ._op import Kind, Op, register
from ._spec import UNKNOWN

ParamItems: TypeAlias = tuple[tuple[str, Any], ...]

ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
LENGTH = "length"
_MAX_EXPONENT, _MAX_BITS = 1024, 1024  # a formula may come from a file, and must be quick


@attrs.frozen(repr=False)
class SizeExpr:
    """A number that follows from the sizes which a graph is bound to. It stands in attributes.

    `sign` is in `ARITHMETIC`, and each side is a formula or a number. Or it is `LENGTH`, for the
    length of the value in slot `left` along axis `right`.
    """

    sign: str
    left: Any
    right: Any

    def evaluate(self, length: Callable[[int, int], int]) -> Any:
        if self.sign == LENGTH:
            return length(self.left, self.right)
        sides = (x.evaluate(length) if type(x) is SizeExpr else x for x in (self.left, self.right))
        left, right = sides
        if self.sign == "**" and abs(right) > _MAX_EXPONENT:
            raise OverflowError(f"the exponent in {self} is too large")
        result = ARITHMETIC[self.sign](left, right)
        if type(result) is int and result.bit_length() > _MAX_BITS:
            raise OverflowError(f"{self} is too large")
        return result

    def lengths(self) -> Iterator["SizeExpr"]:
        if self.sign == LENGTH:
            yield self
        for side in (self.left, self.right):
            if type(side) is SizeExpr:
                yield from side.lengths()

    def moved(self, move: Callable[[int], int]) -> "SizeExpr":
        if self.sign == LENGTH:
            return SizeExpr(LENGTH, move(self.left), self.right)
        sides = (x.moved(move) if type(x) is SizeExpr else x for x in (self.left, self.right))
        return SizeExpr(self.sign, *sides)

    def describe(self, name: Callable[[int], str]) -> str:
        if self.sign == LENGTH:
            return f"{name(self.left)}.shape[{self.right}]"
        left, right = (
            x.describe(name) if type(x) is SizeExpr else repr(x) for x in (self.left, self.right)
        )
        return f"({left} {self.sign} {right})"

    def __repr__(self) -> str:
        return self.describe("%{}".format)


def substitute(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """An attribute, with `change` applied to each `kind` in it."""
    if type(value) is tuple:
        return tuple([substitute(item, kind, change) for item in value])
    return change(value) if type(value) is kind else value


def find(value: Any, kind: type) -> Iterator[Any]:
    """Each `kind` in an attribute."""
    if type(value) is kind:
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from find(item, kind)


class Step(NamedTuple):
    """Slot `i` is the result of step `i`, and slot `~i` is input `i`."""

    op: Op
    params: ParamItems  # the attributes, which may hold formulas and graphs
    operands: tuple[int, ...]
    origin: Origin | None = None

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(self.params)

    def measured(self) -> list[int]:
        """The slots whose lengths the attributes depend on."""
        return [leaf.left for formula in find(self.params, SizeExpr) for leaf in formula.lengths()]

    def resolved(self, values: Sequence[Any]) -> "Step":
        """The step with numbers for its size expressions, given a spec or a tensor by slot."""

        def length(slot: int, axis: int) -> Any:
            if type(n := values[slot].shape[axis]) is int and n == UNKNOWN:
                raise ValueError("the graph needs a length that depends on data")
            return n

        return self._replace(params=substitute(self.params, SizeExpr, lambda x: x.evaluate(length)))

    def moved(self, move: Callable[[int], int]) -> "Step":
        """The same step on renumbered slots."""
        params = self.params and substitute(self.params, SizeExpr, lambda f: f.moved(move))
        return Step(self.op, params, tuple(map(move, self.operands)), self.origin)


PART = register(
    Op(
        "part",
        Kind.OPAQUE,
        rule=lambda whole, *, index: whole.parts[index],
        reference=lambda whole, *, index: whole[index],
        cost=0.0,
        forms={"index": int},
    )
)
"""Takes one result of an op that has several."""
