"""Backward passes that recur, as in a training loop, become one composite op each.

On small tensors the rules' Python takes three times as long as their arithmetic. The composite is
a trace of those very rules, so it gives the same bits.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from .._op import Kind, Op
from .._spec import Spec
from ..ops._dispatch import apply_several, prepare
from ..ops._tensor import Tensor
from ..ops._tracing import trace
from ._record import Record, Seeds, Steps

Gradients: TypeAlias = dict[Record, Any]
Walk: TypeAlias = Callable[[Steps, Seeds, Sequence[Record], bool], Gradients]

_USES_BEFORE_TRACING = 4
_MAX_STEPS = 256
_MAX_BYTES = 2**21  # of saved values, which the composite holds until it ends
_MAX_PASSES = 64


@attrs.frozen
class _Traced:
    op: Op
    results: dict[int, int | None]  # for each source that is reached, its result, unless it is zero


_passes: dict[tuple[Any, ...], int | _Traced] = {}  # by signature: the uses so far, or the trace


def run_if_repeated(
    walk: Walk, steps: Steps, seeds: Seeds, sources: Sequence[Record]
) -> Gradients | None:
    """What `walk` would give, or None if this pass is new, large or not made of built-in rules."""
    described = _describe(steps, seeds, sources) if len(steps) <= _MAX_STEPS else None
    if described is None:
        return None
    signature, tensors = described
    traced = _passes.get(signature, 0)
    if isinstance(traced, int):
        if len(_passes) >= _MAX_PASSES:
            _passes.clear()
        if traced < _USES_BEFORE_TRACING:
            _passes[signature] = traced + 1
            return None
        traced = _passes[signature] = _trace(walk, steps, seeds, sources, tensors)
    results = apply_several(traced.op, *tensors)
    return {sources[at]: to if to is None else results[to] for at, to in traced.results.items()}


def _describe(
    steps: Steps, seeds: Seeds, sources: Sequence[Record]
) -> tuple[tuple[Any, ...], list[Tensor]] | None:
    """All that decides which ops the pass applies, and the values that it applies them to."""
    number: dict[Record | None, int] = {source: at for at, source in enumerate(sources)}
    signature: list[Any] = [len(sources), *map(number.get, sources)]
    tensors: list[Tensor] = []
    for record, _ in steps:
        derivative, out = record.derivative, record.out
        if type(out) is not Tensor or derivative is None or not derivative.traceable:
            return None
        own = number.setdefault(record, ~len(number))
        signature += derivative, own, out._spec
        for parent in record.parents:
            signature.append(number.get(parent))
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
        if out._source is not None:
            signature.append(True)
            tensors.append(out)
        elif not out._spec.known:
            return None
    for record, seed in seeds:
        signature += number.get(record), seed._spec
        tensors.append(seed)
    nbytes = 0
    for tensor in tensors:
        nbytes += tensor._spec.nbytes if tensor._spec.known else _MAX_BYTES
    return (tuple(signature), tensors) if nbytes < _MAX_BYTES else None


def _trace(
    walk: Walk, steps: Steps, seeds: Seeds, sources: Sequence[Record], tensors: list[Tensor]
) -> _Traced:
    results: dict[int, int | None] = {}

    def backward(*symbols: Tensor) -> list[Tensor]:
        remaining = iter(symbols)
        twins: dict[Record | None, Record] = {source: Record() for source in sources}
        for record, _ in steps:
            operands = [next(remaining) if type(x) is Tensor else x for x in record.operands]
            out = record.out if record.out._source is None else next(remaining)
            parents = list(map(twins.get, record.parents))
            twins[record] = Record(record.derivative, parents, (), operands, record.attrs, out)
        twin_steps: Steps = [(twins[record], None) for record, _ in steps]
        twin_seeds = [(twins.get(record) or Record(), next(remaining)) for record, _ in seeds]
        found = walk(twin_steps, twin_seeds, [twins[source] for source in sources], True)
        outputs: list[Tensor] = []
        for at, source in enumerate(sources):
            if twins[source] in found:
                gradient = found[twins[source]]
                results[at] = None if gradient is None else len(outputs)
                outputs += [] if gradient is None else [gradient]
        return outputs or [symbols[-1]]  # an op needs a result, even if all gradients are zero

    body = trace(backward, *[tensor._spec for tensor in tensors])
    op = Op("backward pass", Kind.COMPOSITE, rule=lambda *specs: body)
    # If each of its ops would have run on the caller, so does the whole.
    prepare(op, tensors, {})[0].inline = all(call.inline for call, _ in body.program.instructions)
    return _Traced(op, results)
