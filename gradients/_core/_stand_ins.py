"""Derivatives for ops that have no entry in the table."""

from functools import lru_cache, partial
from typing import Any

from ..._ir import Kind, Op
from ...ops._core import PACK, Tensor, apply, apply_several, trace
from ._backward import differentiate
from ._primitives import zeros_as
from ._recorder import Recorder
from ._table import Derivative, describe


@lru_cache(maxsize=256)
def stand_in(op: Op) -> Derivative:
    """For an op with no rule. It raises, or differentiates a composite, only when it is used."""

    def missing() -> None:
        remedy = "give it one with `define_gradient`, or " if op.user_code else ""
        raise NotImplementedError(
            f"{op.name} has no gradient rule; {remedy}pass its operands through `stop_gradient`"
        )

    def late(g: Any, needed: list[bool], operands: list[Tensor], **params: Any) -> list[Any]:
        gs = g if type(g) is tuple else (g,)
        gradient = _gradient_op(op, tuple(needed), tuple([each is not None for each in gs]))
        given = [each for each in gs if each is not None]
        shares = iter(apply_several(gradient, *operands, *given, **params))
        return [next(shares) if wanted else None for wanted in needed]

    return describe("*operands", together=late if op.kind is Kind.COMPOSITE else missing)


@lru_cache(maxsize=256)
def _gradient_op(op: Op, needed: tuple[bool, ...], given: tuple[bool, ...]) -> Op:
    """While lengths depend on data a composite has no body, so its gradient is a composite too."""

    def forward(*operands: Tensor, **params: Any) -> Any:
        result: Any = apply(op, *operands, **params)
        return result if type(result) is tuple else (result,)

    def gradients(*tensors: Tensor, **params: Any) -> list[Tensor]:
        operands, rest = tensors[: len(needed)], iter(tensors[len(needed) :])
        gs = [next(rest) if present else None for present in given]
        shares = differentiate(partial(forward, **params), operands, needed, gs)
        return [
            zeros_as(operand._spec) if share is None else apply(PACK, share)
            for share, operand, wanted in zip(shares, operands, needed, strict=True)
            if wanted
        ]

    name, rule = f"gradient of {op.name}", partial(trace, gradients)
    return Op(name, Kind.COMPOSITE, rule=rule, decomposition=gradients, forms=op.forms)


Recorder.stand_in = staticmethod(stand_in)
