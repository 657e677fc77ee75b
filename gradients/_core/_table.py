"""The one table of derivatives, which both modes read.

    differentiable(SOLVE, "a, b", b=lambda g, a: solve(adjoint(a), g), a=...)
    pointwise(TANH, "x", x=lambda out: 1 - out * out)

The string names the op's operands, of which the last may be starred. A rule is a function, written
in public ops, that gives the gradient for one operand. A tape keeps only what the rules that it
needs ask for, and they ask by the names of their parameters:

    g         the gradient of the result. For several results it is a tuple, with None for a zero.
    out       the result, or a tuple of them
    x         the operand named `x`, which may be a Python scalar; a list, if it is starred
    x_like    its `shape`, `dtype`, `ndim` and `size`, without its value. See `zeros_as`.
    needed    for each operand, whether its gradient is wanted
    axis      any other name is an attribute of the op, and `**attrs` is all of them

A rule may give None for zero, and an operand with no rule has a zero gradient. What a rule gives is
summed, broadcast and cast to the shape and dtype of its operand, so rules leave that alone.

For complex values a rule is the adjoint of the derivative: `g * conj(f'(x))`, as in PyTorch.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from ..._ir import Op, Params

Linearity: TypeAlias = Literal["jointly", "separately"]

# A rule's arguments are picked from one list: these three, and then the operands.
_FIXED = {"g": 0, "out": 1, "needed": 2}
FIRST_OPERAND = len(_FIXED)

_MAX_CACHED_PLANS = 64  # for each op


class _Needs(NamedTuple):
    places: list[tuple[str, int | slice]]
    values: list[int | slice]  # the places whose values must be kept
    params: list[str] | None  # None stands for all


class Rule:
    """A function, and where to find what its parameters name."""

    def __init__(self, function: Callable[..., Any], operands: dict[str, int | slice]) -> None:
        self.function, self._operands = function, operands

    @cached_property
    def needs(self) -> _Needs:
        """Worked out on first use, since for all rules that would add 4 ms to the import."""
        params: list[str] = []
        operands, needs, takes_all = self._operands, _Needs([], [], params), False
        for name, parameter in inspect.signature(self.function).parameters.items():
            place = _FIXED.get(name, operands.get(name))
            if place is not None:
                needs.places.append((name, place))
                needs.values.append(place)
            elif name.removesuffix("_like") in operands:
                needs.places.append((name, operands[name.removesuffix("_like")]))
            elif parameter.kind is parameter.VAR_KEYWORD:
                takes_all = True
            elif parameter.default is parameter.empty:
                params.append(name)
        return needs._replace(params=None) if takes_all else needs

    def __call__(self, known: Sequence[Any], params: Params) -> Any:
        places, _, names = self.needs
        arguments = dict(params) if names is None else {}
        for name, place in places:
            arguments[name] = known[place]
        for name in names or ():
            arguments[name] = params[name]
        return self.function(**arguments)


class Plan(NamedTuple):
    """What to keep of one application of an op, given which of its operands are tracked."""

    keeps: tuple[int, ...]  # the operands whose values are needed
    keeps_out: bool


@attrs.define(eq=False)
class Derivative:
    """How to differentiate one op."""

    rules: tuple[Rule | None, ...]  # for each operand; the last serves all further ones
    together: Rule | None = None
    linear: Linearity | None = None
    pointwise: bool = False
    from_user: bool = False  # so it may not be made of ops
    only_saves_memory: bool = False  # it gives what the ops that it stands for would
    only_reverse: bool = False  # forward mode does better to go through the decomposition
    # From the attributes, for each of several results the operands that it depends on, as bits.
    reaches: Callable[..., Sequence[int]] | None = None
    # `(tangents, *operands, out)` gives what forward mode uses instead of the transposed rules'.
    amend_tangents: Callable[..., Sequence[Any]] | None = None
    # `(total, g, *further operands, **attrs)` gives the first operand's gradient so far plus this
    # op's share; or None if that costs no less than the rule and a sum.
    add_into: Callable[..., Any] | None = None
    # `(tangents, *operands, **attrs)` gives the result's tangent, or None to transpose the rules.
    tangent: Callable[..., Any] | None = None
    plans: dict[int, Plan] = attrs.Factory(dict)

    @property
    def traceable(self) -> bool:
        """Whether the ops that the rules apply depend on nothing but specs and attributes."""
        return not (self.from_user or self.only_saves_memory)

    def rule_for(self, position: int) -> Rule | None:
        return self.rules[min(position, len(self.rules) - 1)]

    def plan(self, tracked: int) -> Plan:
        """`tracked` is a 1, followed by a bit for each operand."""
        flags = f"{tracked:b}"[1:]
        positions = [position for position, flag in enumerate(flags) if flag == "1"]
        places, kept = range(FIRST_OPERAND + len(flags)), set[int]()
        for rule in {self.together} if self.together else set(map(self.rule_for, positions)):
            for place in rule.needs.values if rule else ():
                kept.update([place] if isinstance(place, int) else places[place])
        keeps = tuple([at for at in range(len(flags)) if at + FIRST_OPERAND in kept])
        if len(self.plans) >= _MAX_CACHED_PLANS:
            self.plans.clear()
        plan = self.plans[tracked] = Plan(keeps, _FIXED["out"] in kept)
        return plan


table: dict[Op, Derivative] = {}


def describe(
    operands: str,
    /,
    *,
    together: Callable[..., Any] | None = None,
    linear: Linearity | None = None,
    **rules: Callable[..., Any],
) -> Derivative:
    """The entry that `differentiable` makes."""
    places: dict[str, int | slice] = {}
    for at, name in enumerate(operands.split(", "), FIRST_OPERAND):
        places[name.lstrip("*")] = slice(at, None) if name.startswith("*") else at
    assert set(rules) <= set(places), f"rules for {set(rules)}, but operands {operands}"
    return Derivative(
        tuple(Rule(rules[name], places) if name in rules else None for name in places),
        together=together and Rule(together, places),
        linear=linear,
    )


def differentiable(
    op: Op,
    operands: str,
    /,
    *,
    together: Callable[..., Any] | None = None,
    linear: Linearity | None = None,
    **rules: Callable[..., Any],
) -> None:
    """Enter the rules of `op`, each under the name of its operand.

    Args:
        together: Instead, one rule that gives a list with a gradient for each operand, so that they
            can share work. The list may stop short.
        linear: Lets forward mode apply the op itself to tangents: "jointly" if it is linear in all
            its real and complex operands at once, as `concat` is, and "separately" if it is linear
            in each, as `matmul` is. Otherwise forward mode transposes the rules.
    """
    table[op] = describe(operands, together=together, linear=linear, **rules)


def pointwise(op: Op, operands: str, /, **rules: Callable[..., Any]) -> None:
    """Enter the rules of an elementwise op, which serve both modes.

    A rule with no parameter `g` gives the complex derivative, by which `g` is then scaled so that a
    zero beats an infinity or NaN. A rule with `g` must be its own transpose. Operands arrive as
    tensors, and numbers have the dtype of the result.
    """
    table[op] = describe(operands, together=None, linear=None, **rules)
    table[op].pointwise = True
