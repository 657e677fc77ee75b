"""Forward mode: each value carries its tangent. The rules are those of reverse mode."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Self

from .. import ops
from .._base import leaves, leaves_as, rebuild
from .._ir import Op, Params
from .._queues import open_recorders
from ..ops._core import Tensor, Unplaced, apply
from ._core import (
    Derivative,
    LostGradientError,
    Recorder,
    after,
    apply_pointwise,
    differentiate,
    fit,
    is_inexact,
    laid_out_as,
    like,
    pull_back,
    unify,
    zeros_as,
)
from ._tape import (
    Unconnected,
    as_direction,
    check_differentiable,
    check_unconnected,
    path_to,
    unconnected_error,
    zeros_after,
)

ZERO = object()
"""The tangent of a value that depends on the primals, but does not change with them."""


class Accumulator(Recorder):
    """Its note on a value is a tangent, `ZERO`, or the error that says why there is none."""

    is_forward = True

    def __init__(self) -> None:
        super().__init__()
        self.variables: dict[Tensor, Tensor] = {}

    def watches(self, variable: Any) -> bool:
        return variable in self.variables

    def read_variable(self, variable: Tensor, tensor: Tensor) -> None:
        if variable in self.variables:
            self.annotate(tensor, self.variables[variable])

    def override(
        self,
        derivative: Derivative,
        operands: Sequence[Tensor],
        values: Sequence[Tensor],
        results: tuple[Tensor, ...],
    ) -> None:
        if not derivative.only_saves_memory:
            return super().override(derivative, operands, values, results)
        for note, result in zip(map(self.note_on, values), results, strict=True):
            if note is not None:
                self.annotate(result, note)

    def record(
        self,
        derivative: Derivative,
        op: Op | None,
        operands: Sequence[Any],
        params: Params,
        result: Any,
    ) -> None:
        results = result if type(result) is tuple else (result,)
        notes = [self.note_on(x) if type(x) is Tensor else None for x in operands]
        tangents = [note if type(note) is Tensor else None for note in notes]
        error = next((note for note in notes if isinstance(note, Exception)), None)
        found: Sequence[Any] = [error] * len(results)
        if error is None and any(tangent is not None for tangent in tangents):
            try:
                with Unplaced():
                    found = _push_forward(derivative, op, operands, tangents, params, result)
            except (NotImplementedError, LostGradientError) as missing:
                # The error is raised only if this tangent is asked for.
                found = [NotImplementedError(*missing.args)] * len(results)
        noted = sum(1 << at for at, note in enumerate(notes) if note is not None)
        reached = derivative.reaches(**params) if derivative.reaches else [noted] * len(results)
        for part, tangent, bits in zip(results, found, reached, strict=True):
            if is_inexact(part) and bits & noted:
                note = fit(tangent, like(part)) if type(tangent) is Tensor else tangent or ZERO
                self.annotate(part, note)


def _push_forward(
    derivative: Derivative,
    op: Op | None,
    operands: Sequence[Any],
    tangents: list[Any],
    params: Params,
    result: Any,
) -> Sequence[Tensor | None]:
    """The tangent of each result."""
    joint = derivative.together is not None
    varies = [joint or derivative.rule_for(at) is not None for at in range(len(operands))]
    moving = [at for at, tangent in enumerate(tangents) if tangent is not None and varies[at]]
    if not moving:
        return [None] * (len(result) if type(result) is tuple else 1)
    if derivative.pointwise:
        known = [None, result, None, *operands]
        unify(known, result.dtype)
        terms = []
        for at in moving:
            known[0] = tangents[at]
            terms.append(apply_pointwise(derivative.rule_for(at), known, params, adjoint=False))  # type: ignore[arg-type]
        return [reduce(ops.add, terms)]
    if (
        derivative.tangent
        and (own := derivative.tangent(tangents, *operands, **params)) is not None
    ):
        return [own]
    # With one rule for all operands, nothing says whether an integer is a value or an index.
    if op is None or type(result) is tuple or (joint and not all(map(is_inexact, operands))):
        pass
    elif derivative.linear == "separately":
        choices = ([*operands[:at], tangents[at], *operands[at + 1 :]] for at in moving)
        return [reduce(ops.add, [apply(op, *each, **params) for each in choices])]
    elif derivative.linear == "jointly":
        replaced = [
            tangents[at] if at in moving else _zero(x) if varies[at] else x
            for at, x in enumerate(operands)
        ]
        return [apply(op, *replaced, **params)]
    found = _transpose(derivative, operands, tangents, params, result)
    amend = derivative.amend_tangents
    return found if amend is None else amend(found, *operands, result)


def _zero(operand: Any) -> Any:
    return zeros_as(like(operand)) if type(operand) is Tensor else type(operand)()


def _transpose(
    derivative: Derivative,
    operands: Sequence[Any],
    tangents: list[Any],
    params: Params,
    result: Any,
) -> Sequence[Tensor | None]:
    """The rules are linear in `g`, so their own gradient at any `g` is the tangent."""
    needed = [tangent is not None for tangent in tangents]
    several = type(result) is tuple

    def rules(*gs: Tensor | None) -> list[Tensor | None]:
        shares = pull_back(derivative, gs if several else gs[0], result, operands, needed, params)
        if derivative.from_user and any(s is not None and not s._history for s in shares):
            raise NotImplementedError(
                "forward mode needs a custom gradient to be computed from `g` by tensor ops; "
                "give None for a gradient that is zero"
            )
        return shares

    parts = result if several else (result,)
    gs = [zeros_as(like(part)) if is_inexact(part) else None for part in parts]
    return differentiate(rules, gs, [g is not None for g in gs], tangents)


class ForwardAccumulator:
    """Carries `tangents` along with `primals` through the ops inside its `with` block.

    It keeps no record of the ops, and never waits for a value.

    Args:
        primals: A tensor or a variable, or lists, tuples and dicts of them.
        tangents: The direction in which they move, nested as they are.
    """

    def __init__(self, primals: Any, tangents: Any) -> None:
        self._accumulator = accumulator = Accumulator()
        pairs = zip(leaves(primals), leaves_as(primals, tangents, "tangents"), strict=True)
        for primal, given in pairs:
            check_differentiable(primal, "a primal")
            is_listed = type(primal) is not Tensor and accumulator.watches(primal)
            if is_listed or accumulator.note_on(primal) is not None:
                raise ValueError("a primal is listed twice; add its tangents instead")
            tangent = as_direction(given, primal, "a tangent")
            if type(primal) is Tensor:
                primal._current()
                accumulator.follow(primal, tangent)
            else:
                accumulator.variables[primal] = tangent

    def __del__(self) -> None:
        if hasattr(self, "_accumulator"):
            open_recorders.discard(self._accumulator)
            self._accumulator.release()

    def __enter__(self) -> Self:
        self._accumulator.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._accumulator.stop()

    def jvp(self, targets: Any, *, unconnected: Unconnected = "error") -> Any:
        """The tangent of each of `targets`, nested as they are.

        Args:
            unconnected: What to give for a target that depends on no primal.
        """
        check_unconnected(unconnected)
        tangents: list[Any] = []
        for target in leaves(targets):
            check_differentiable(target, "a target")
            value = self._accumulator.value_of(target)
            note = self._accumulator.note_on(value)
            if isinstance(note, Exception):
                raise NotImplementedError(*note.args)
            if type(note) is Tensor:
                tangents.append(laid_out_as(after(note, value), value)._snapshot())
            elif note is ZERO or unconnected == "zeros":
                tangents.append(zeros_after(value, [value]))
            elif unconnected == "none":
                tangents.append(None)
            else:
                path = path_to(targets, len(tangents), "targets")
                raise unconnected_error(f"{path} ({value._spec}) depends on no primal")
        return rebuild(targets, tangents)
