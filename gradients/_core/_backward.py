"""Reverse mode: the notes that a tape makes, and the backward pass over them."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ... import ops
from ..._ir import DType, Op, Params, Spec, spec_of
from ..._queues import ambient
from ...ops._array import ADD
from ...ops._core import ASTYPE, History, Tensor, View, apply, apply_binary, scalar_array
from ._primitives import fit, is_small_part, isolated, like, scale, widened
from ._record import Record, Records, Seeds
from ._recorder import Recorder
from ._repeats import run_if_repeated
from ._table import FIRST_OPERAND, Derivative, Rule


class Tape(Recorder):
    """The recorder behind a `GradientTape`. Its note on a value is a `Record`."""

    def __init__(self, watches_variables: bool = False) -> None:
        super().__init__()
        self.watches_variables = watches_variables
        self.variables: dict[Tensor, Record] = {}  # all reads of one share a record
        self.only_read_elsewhere: set[Tensor] = set()

    def watch(self, tensor: Tensor) -> Record:
        record: Record | None = self.note_on(tensor)
        if record is None:
            self.follow(tensor, record := Record())
        return record

    def watches(self, variable: Any) -> bool:
        return variable in self.variables or (self.watches_variables and variable.trainable)

    def read_variable(self, variable: Any, tensor: Tensor) -> None:
        record = self.variables.get(variable)
        if record is None:
            if not (self.watches_variables and variable.trainable):
                return
            record = self.variables.setdefault(variable, Record())
        if self.only_read_elsewhere:
            self.only_read_elsewhere.discard(variable)
        self.annotate(tensor, record)

    def read_elsewhere(self, variable: Any, value: Tensor) -> None:
        is_unread_here = variable not in self.variables or variable in self.only_read_elsewhere
        super().read_elsewhere(variable, value)
        if is_unread_here and variable in self.variables:
            self.only_read_elsewhere.add(variable)

    def record(
        self,
        derivative: Derivative,
        op: Op | None,
        operands: Sequence[Any],
        params: Params,
        result: Any,
    ) -> None:
        parents, histories, saved = [], [], []
        tracked = 1  # followed by a bit for each operand
        for operand in operands:
            tracked += tracked
            parent = None
            if type(operand) is Tensor:
                history = operand._history
                if history is not None and (parent := history.get(self)) is not None:
                    tracked += 1
                    histories.append(history)
                operand = operand._spec if operand._spec.known else operand._snapshot()
            parents.append(parent)
            saved.append(operand)
        plan = derivative.plans.get(tracked) or derivative.plan(tracked)
        for at in plan.keeps:
            if type(saved[at]) is Spec:
                kept = operands[at]
                saved[at] = kept._snapshot() if kept._aliases is None else _kept(kept)
        record = Record(derivative, parents, histories, saved, params)
        if type(result) is Tensor:
            record.out = Tensor(result._source, result._spec) if plan.keeps_out else result._spec
            self.annotate(result, record)
            return
        whole = self.annotate(Tensor(None, result[0]._spec), record)
        for index, part in enumerate(result):
            if part._spec.dtype.kind in "fc":
                self.annotate(part, Record(None, (record,), (whole,), (), index))
        # Higher orders need each result's history, even if the user drops it, despite the cycle.
        record.out = tuple([part._snapshot() if plan.keeps_out else None for part in result])

    def backward(
        self, seeds: Seeds, sources: Sequence[Record | None], keep: bool
    ) -> dict[Record, Any]:
        """The gradient of each source that the seeds lead to; None where it is zero.

        Unless told to `keep` them, it frees each record as soon as it is done with it.
        """
        wanted = [source for source in sources if source is not None]
        needed = set(wanted)
        steps: Records = []
        histories = list(map(operator.call, self.histories[:])) if keep else self.take_histories()
        for history in histories:
            if history is not None:
                record = history.get(self) if keep else history.pop(self, None)
                if record is not None and not needed.isdisjoint(record.parents):
                    needed.add(record)
                    steps.append((record, history))
        if seeds and not ambient.get().interceptors:
            found = run_if_repeated(_walk, steps, seeds, wanted)
            if found is not None:
                return found
        del needed, histories
        return _walk(steps, seeds, wanted, keep)


def _kept(operand: Tensor) -> Tensor:
    """Its value, for a rule. Holding a small view would make each write to the base copy that."""
    view = operand._aliases
    if type(view) is not View or not is_small_part(operand._spec, view.base._spec):
        return operand._snapshot()
    was_written = view.base._aliases.writes  # type: ignore[union-attr]
    value = apply(ASTYPE, operand, dtype=operand.dtype) if was_written else operand._snapshot()
    value._history = operand._history
    return value


def _walk(steps: Records, seeds: Seeds, sources: Sequence[Record], keep: bool) -> dict[Record, Any]:
    """The backward pass, which uses up `steps`."""
    wanted = set(sources)
    needed = wanted.union([record for record, _ in steps])
    gradients = _Totals()
    for record, seed in seeds:
        gradients.add(record, seed)
    while steps:
        record, history = steps.pop()
        if record in gradients:
            gradients.finish(record)
            g = gradients[record] if record in wanted else gradients.pop(record)
            _propagate(record, history, g, needed, gradients)
            del g  # so that its memory can be reused
        if not keep:
            record.operands = record.parents = record.histories = ()
            record.out = record.derivative = None
    for record in list(gradients.halves):
        gradients.finish(record)
    return gradients


class _Totals(dict[Record, Any]):
    """The gradient of each value so far: a tensor, None for zero, or a dict for several results."""

    def __init__(self) -> None:
        self.halves: set[Record] = set()  # float16 values, whose sums are in float32 meanwhile

    def so_far(self, record: Record) -> Tensor:
        total: Tensor = self[record]
        if total._spec.dtype.char == "e":
            self.halves.add(record)
            total = self[record] = widened(total)
        return total

    def add(self, record: Record, g: Tensor | None) -> None:
        if self.get(record) is None:
            self[record] = g
        elif g is not None:
            self[record] = apply_binary(ADD, self.so_far(record), g)

    def finish(self, record: Record) -> None:
        if record in self.halves:
            self.halves.remove(record)
            self[record] = ops.astype(self[record], np.float16)


def differentiate(
    function: Callable[..., Sequence[Tensor | None]],
    operands: Sequence[Any],
    needed: Sequence[bool],
    gs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Given a gradient for each result of `function(*operands)`, one for each needed operand."""
    operands = [isolated(x) if wanted else x for x, wanted in zip(operands, needed, strict=True)]
    tape = Tape()
    sources = [
        tape.watch(x) if wanted else None for x, wanted in zip(operands, needed, strict=True)
    ]
    try:
        with tape.recording():
            results = function(*operands)
        seeds = (
            (record, fit(g, like(result)))
            for result, g in zip(results, gs, strict=True)
            if result is not None and g is not None and (record := tape.note_on(result))
        )
        found = tape.backward([*seeds], sources, keep=False)
    finally:
        tape.release()
    return [None if source is None else found.get(source) for source in sources]


def _propagate(
    record: Record, history: History | None, g: Any, needed: set[Record], gradients: _Totals
) -> None:
    """Add the record's share to the gradient of each parent that is needed."""
    derivative, parents, out = record.derivative, record.parents, record.out
    wanted = [parent in needed for parent in parents]
    shares: Sequence[Any] = [None] * len(parents)
    if derivative is None:
        gradients.setdefault(parents[0], {})[record.attrs] = g  # type: ignore[arg-type]
        return
    if type(out) is tuple:
        if derivative.reaches is not None:
            bits = reduce(operator.or_, map(derivative.reaches(**record.attrs).__getitem__, g))
            wanted = [each and bool(bits >> at & 1) for at, each in enumerate(wanted)]
        if any(wanted) and any(each is not None for each in g.values()):
            gs = tuple(map(g.get, range(len(out))))
            shares = pull_back(derivative, gs, out, record.operands, wanted, record.attrs)
    elif g is not None:
        first: Any = parents[0]
        if derivative.add_into is not None and gradients.get(first) is not None:
            rest = record.operands[1:]
            total = derivative.add_into(gradients.so_far(first), g, *rest, **record.attrs)
            if total is not None:
                gradients[first] = total
                return
        if type(out) is Spec:
            out = Tensor(None, out)
        elif history:
            out = out._snapshot()
            out._history = history
        shares = pull_back(derivative, g, out, record.operands, wanted, record.attrs)
    for parent, is_wanted, share in zip(parents, wanted, shares):  # noqa: B905
        if is_wanted:
            gradients.add(parent, share)  # type: ignore[arg-type]


def pull_back(
    derivative: Derivative,
    g: Any,
    out: Any,
    operands: Sequence[Any],
    needed: list[bool],
    params: Params,
) -> list[Tensor | None]:
    """The gradient of each operand that is needed, in its shape and dtype."""
    known = [g, out, needed, *operands]
    if derivative.pointwise:
        unify(known, out._spec.dtype)
    joint = None if derivative.together is None else derivative.together(known, params)
    shares: list[Tensor | None] = [None] * len(needed)
    # The first operand's rule may overwrite `g`, so it goes last.
    for position in range(len(needed) - 1, -1, -1):
        if not needed[position]:
            continue
        if joint is not None:
            share = joint[position] if position < len(joint) else None
        elif (rule := derivative.rule_for(position)) is None:
            continue
        elif derivative.pointwise:
            share = apply_pointwise(rule, known, params, adjoint=True)
        else:
            share = rule(known, params)
        if share is not None:
            shares[position] = fit(share, operands[position])
    return shares


def unify(known: list[Any], dtype: DType) -> None:
    """Make the operands of an elementwise op tensors of `dtype`, as its inner loop saw them."""
    for at in range(FIRST_OPERAND, len(known)):
        operand = known[at]
        if type(operand) is Tensor:
            if operand._spec.dtype != dtype and np.can_cast(operand.dtype, dtype, "same_kind"):
                known[at] = ops.astype(operand, dtype)
        elif type(operand) is not Spec:
            spec = spec_of((), dtype)
            known[at] = Tensor(scalar_array(operand, spec), spec)


def apply_pointwise(rule: Rule, known: list[Any], params: Params, *, adjoint: bool) -> Any:
    result = rule(known, params)
    if 0 in rule.needs.values:  # it took `g`
        return result
    return scale(known[0], ops.conj(result) if adjoint and result.dtype.kind == "c" else result)
