"""Backward passes that recur, as in a training loop, become one composite op each.

On small tensors the rules' Python takes three times as long as their arithmetic. The composite is
a trace of those very rules, so it gives the same bits.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..._ir import Kind, Op, Spec, holds_devices
from ...ops._core import Tensor, apply_several, prepare, trace
from ._record import Record, Records, Seeds

Gradients: TypeAlias = dict[Record, Any]
Walk: TypeAlias = Callable[[Records, Seeds, Sequence[Record], bool], Gradients]

_USES_BEFORE_TRACING = 4
_MAX_STEPS = 256
_MAX_BYTES = 2**21  # of saved values, which the composite holds until it ends
_MAX_PASSES = 64


class _Traced(NamedTuple):
    op: Op
    results: dict[int, int | None]  # for each source that is reached, its result, unless it is zero


# By signature: the uses so far, or the trace.
_passes: dict[tuple[Any, ...], int | _Traced] = holds_devices({})


def run_if_repeated(
    walk: Walk, steps: Records, seeds: Seeds, sources: Sequence[Record]
) -> Gradients | None:
    """What `walk` would give, or None if this pass is new, large or not made of built-in rules."""
    described = _describe(steps, seeds, sources) if len(steps) <= _MAX_STEPS else None
    if described is None:
        return None
    signature, tensors = described
    traced = _passes.get(signature, 0)
    if isinstance(traced, int):
        if not traced and not _is_traceable(steps, tensors):
            return None
        if len(_passes) >= _MAX_PASSES:
            _passes.clear()
        if traced < _USES_BEFORE_TRACING:
            _passes[signature] = traced + 1
            return None
        traced = _passes[signature] = _trace(walk, steps, seeds, sources, tensors)
    results = apply_several(traced.op, *tensors)
    return {sources[at]: to if to is None else results[to] for at, to in traced.results.items()}


def _describe(
    steps: Records, seeds: Seeds, sources: Sequence[Record]
) -> tuple[tuple[Any, ...], list[Tensor]] | None:
    """All that decides which ops the pass applies, and the values that it applies them to."""
    number: dict[Record | None, int] = dict(zip(sources, itertools.count()))
    number_of = number.get
    signature: list[Any] = [len(sources), *map(number_of, sources)]
    tensors: list[Tensor] = []
    for record, _ in steps:
        out = record.out
        if type(out) is Tensor:
            tensors.append(out)
            out = (out._spec,)
        elif type(out) is not Spec:
            return None
        signature += record.derivative, number.setdefault(record, ~len(number)), out
        for parent in record.parents:
            signature.append(number_of(parent))
        if record.attrs:
            signature += record.attrs.items()
        for operand in record.operands:
            if type(operand) is Spec:
                signature.append(operand)
            elif type(operand) is Tensor:
                signature.append((operand._spec,))
                tensors.append(operand)
            else:
                signature.append(repr(operand))  # which tells 1 from 1.0, and 0.0 from -0.0
    for record, seed in seeds:
        signature += number_of(record), seed._spec
        tensors.append(seed)
    return tuple(signature), tensors


def _is_traceable(steps: Records, tensors: Sequence[Tensor]) -> bool:
    for record, _ in steps:
        is_known = type(record.out) is Tensor or record.out.known
        if not (is_known and record.derivative and record.derivative.traceable):
            return False
    specs = [tensor._spec for tensor in tensors]
    return all(spec.known for spec in specs) and sum(spec.nbytes for spec in specs) < _MAX_BYTES


def _trace(
    walk: Walk, steps: Records, seeds: Seeds, sources: Sequence[Record], tensors: list[Tensor]
) -> _Traced:
    results: dict[int, int | None] = {}

    def backward(*symbols: Tensor) -> list[Tensor]:
        remaining = iter(symbols)
        copies: dict[Record | None, Record] = {source: Record() for source in sources}
        for record, _ in steps:
            saved = record.out, *record.operands
            out, *operands = [next(remaining) if type(x) is Tensor else x for x in saved]
            parents = list(map(copies.get, record.parents))
            copies[record] = Record(record.derivative, parents, (), operands, record.attrs, out)
        copied_steps: Records = [(copies[record], None) for record, _ in steps]
        copied_seeds = [(copies.get(record) or Record(), next(remaining)) for record, _ in seeds]
        found = walk(copied_steps, copied_seeds, [copies[source] for source in sources], True)
        outputs: list[Tensor] = []
        for at, source in enumerate(sources):
            if copies[source] in found:
                gradient = found[copies[source]]
                results[at] = None if gradient is None else len(outputs)
                outputs += [] if gradient is None else [gradient]
        return outputs or [symbols[-1]]  # an op needs a result, even if all gradients are zero

    body = trace(backward, *[tensor._spec for tensor in tensors])
    op = Op("backward pass", Kind.COMPOSITE, rule=lambda *specs: body)
    # If each of its ops would have run on the caller, so does the whole.
    prepare(op, tensors, {})[0].inline = all(call.inline for call, _ in body.program.instructions)
    return _Traced(op, results)
