"""Gradients of traced functions and of `cond`. Each is traced too, and computes its own forward."""

import operator
from functools import lru_cache, partial, reduce
from typing import Any

from ..._ir import Spec, holds_devices
from ...ops._core import Tensor
from ...ops._graphs import CALL, Graph
from ...ops._tracing import CUSTOM_RESULT, REREAD, GraphTracer, Trace
from ...ops._transforms import COND, cond, split_operands
from .._core import STOP_GRADIENT, differentiable, differentiate, like, table, zeros_as


@holds_devices
@lru_cache(maxsize=256)
def _backward(graph: Graph, needed: tuple[bool, ...], specs: tuple[Spec | None, ...]) -> Trace:
    """A function of the operands and then the results' gradients, of which `specs` has some."""
    tracer = GraphTracer(f"the gradient of {graph.name}")
    given: list[Any] = [spec and tracer.argument(spec) for spec in specs]
    count = len(needed)
    return Trace(tracer, partial(differentiate, graph.apply, given[:count], needed, given[count:]))


def _call_rule(g: Any, needed: list[bool], operands: list[Tensor], graph: Graph) -> Any:
    given = [*operands, *g]
    specs = tuple([None if each is None else each._spec for each in given])
    return _backward(graph, tuple(needed), specs)([each for each in given if each is not None])


@holds_devices
@lru_cache(maxsize=256)
def _reaches(graph: Graph) -> list[int]:
    """`Derivative.reaches`: a tape would lose the way at the same steps if they were eager."""
    bits = {slot: 1 << at for at, slot in enumerate(graph.fed)}
    for at, step in enumerate(graph.steps):
        spec = graph.specs[at]
        if step.op is not STOP_GRADIENT and (spec.parts or spec.dtype.kind in "fc"):
            operands = step.operands[1:] if step.op is REREAD else step.operands
            bits[at] = reduce(operator.or_, [bits.get(slot, 0) for slot in operands], 0)
    return [bits.get(slot, 0) for slot in graph.results]


def _cond_rule(g: Any, needed: list[bool], operands: list[Any], branches: tuple[Graph, ...]) -> Any:
    def backward(taken: int) -> list[Tensor | None]:
        found: list[Any] = [[None] * len(each) for each in split_operands(branches, needed[1:])]
        own, wanted = (split_operands(branches, each[1:])[taken] for each in (operands, needed))
        found[taken] = differentiate(branches[taken].apply, own, wanted, g)
        return [
            zeros_as(like(operand)) if wanted and share is None else share
            for operand, wanted, share in zip(
                operands, needed, [None, *found[0], *found[1]], strict=True
            )
        ]

    return cond(operands[0], partial(backward, 0), partial(backward, 1))


def _refuse_custom() -> None:
    raise NotImplementedError(
        "a custom gradient is Python code, which a graph does not hold; differentiate the "
        "function itself, and keep the custom gradient out of a traced `cond`"
    )


differentiable(CALL, "*operands", together=_call_rule)
table[CALL].reaches = _reaches
for _form in COND:
    differentiable(_form, "*operands", together=_cond_rule)
differentiable(REREAD, "value, variable", variable=lambda g: g)
differentiable(CUSTOM_RESULT, "*operands", together=_refuse_custom)
