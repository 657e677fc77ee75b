"""`Graph`: the form of a program that does not depend on sizes. `bind` makes a `Body` of it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from ..._base import Extended
from ..._devices import Subgraph, bind, bind_untrusted
from ..._ir import (
    PART,
    UNKNOWN,
    BareGraph,
    Body,
    Call,
    Op,
    ParamItems,
    Program,
    SizeExpr,
    Spec,
    Step,
    find,
    live_slots,
    spec_of,
)
from .. import _array as xp
from .._array import GUARD, RESHAPE, RESHAPE_COPY, SizeError
from .._core import Tensor, TensorSpec, apply, constant
from .._state import Variable

__all__ = ["Graph"]

Value: TypeAlias = str | int
"""A value of a graph, by its name or its slot."""

Binder: TypeAlias = Callable[[Op, tuple[Spec, ...], ParamItems], Call]


@attrs.frozen(eq=False)
class Input:
    """A value that no step makes.

    Attributes:
        spec: as it was traced.
        source: None for an argument; an array for a constant; or what each call takes a fresh
            value from: a `Variable`, a `random.Generator` (its next key) or a captured tensor.
        free: the axes that may have any length.
    """

    spec: Spec
    source: Any = None
    name: str = ""
    free: tuple[int, ...] = ()

    @property
    def is_constant(self) -> bool:
        return type(self.source) is np.ndarray

    @property
    def declared(self) -> TensorSpec:
        lengths = enumerate(self.spec.shape)
        shape = [None if axis in self.free or n == UNKNOWN else n for axis, n in lengths]
        return TensorSpec(shape, self.spec.dtype)


class Effect(NamedTuple):
    """A write to a variable."""

    target: int  # the slot of the input that holds the variable's value before the call
    value: int  # the slot of its new value
    after: int  # how many steps come before it, and so skip it if they fail


if TYPE_CHECKING:
    from .._tracing import Rewriting
else:
    Rewriting = Extended


@attrs.frozen(eq=False, repr=False, slots=False)
class Graph(Rewriting, BareGraph, Subgraph):
    """A traced computation. It never changes: editing gives a new one.

    Slot `i` is the result of step `i`, and slot `~i` is input `i`. Inputs of all kinds may come in
    any order. A step with several results is followed by `part` steps.

    Attributes:
        output_names: one for each output, or none.
        controls: slots that are computed although no output needs them.
        labels: names that were given to steps.
    """

    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    effects: tuple[Effect, ...] = ()
    name: str = "graph"
    output_names: tuple[str, ...] = ()
    controls: tuple[int, ...] = ()
    labels: Mapping[int, str] = attrs.Factory(dict)

    # Binding

    @property
    def fed(self) -> list[int]:
        """The slots of the inputs that are not constants: the operands of the bound body."""
        return [~index for index, each in enumerate(self.inputs) if not each.is_constant]

    @property
    def fed_inputs(self) -> list[Input]:
        return [each for each in self.inputs if not each.is_constant]

    def _fed_specs(self, arguments: Iterable[Spec]) -> list[Spec]:
        """The spec of each of `fed`, for a call with these arguments."""
        given = iter(arguments)
        return [next(given) if each.source is None else each.spec for each in self.fed_inputs]

    @cached_property
    def results(self) -> tuple[int, ...]:
        """The outputs, then the value of each effect."""
        return (*self.outputs, *(effect.value for effect in self.effects))

    @cached_property
    def is_relaxed(self) -> bool:
        return any(each.free for each in self.inputs)

    @cached_property
    def size_dependent(self) -> Collection[int]:
        steps = enumerate(self.steps)
        return {at for at, step in steps if step.params and any(find(step.params, SizeExpr))}

    def calls(
        self, specs: Sequence[Spec] | None = None, binder: Binder = bind, guarded: bool = True
    ) -> list[Call]:
        """The call of each step, for operands of `specs`; by default, as traced."""
        given, size_dependent = [each.spec for each in self.inputs], self.size_dependent
        for slot, spec in () if specs is None else zip(self.fed, specs, strict=True):
            if spec is not given[~slot] and not (takes := self.inputs[~slot].declared).admits(spec):
                raise SizeError(f"{self.name} takes {takes} as {self.name_of(slot)}, not {spec}")
            given[~slot] = spec

        def bind_step(at: int, step: Step, inputs: tuple[Spec, ...]) -> Call:
            op, params, _, _ = step
            # No public function has checked the values that size expressions take.
            how = bind_untrusted if at in size_dependent and binder is bind else binder
            if op is GUARD and params != (("holds", True),):
                if guarded:
                    raise self._broken_guard(at)
                params = (("holds", True),)
            try:
                return how(op, inputs, params)
            except ValueError:
                if op is not RESHAPE:
                    raise
                return how(RESHAPE_COPY, inputs, params)  # this layout has no such view

        calls: list[Call] = []
        try:
            calls += self.bind_steps(given, bind_step)  # which keeps those before a failure
        except Exception as error:
            origin = self.steps[at := len(calls)].origin
            error.add_note(f"in step {at} of {self.name}" + f", from {origin}" * bool(origin))
            raise
        if self.effects:
            self._check_writes([call.output for call in calls] + given[::-1])
        return calls

    def _check_writes(self, known: Sequence[Spec]) -> None:
        """A variable's shape, dtype and layout never change, and the engine relies on that."""
        versions = {(target, target) for target, _, _ in self.effects}
        for target, value, _ in self.effects:
            old, new = known[target], known[value]
            if new.known:
                fits = (new.shape, new.dtype, new.strides) == (old.shape, old.dtype, old.strides)
            else:  # these two ops keep the spec of their first operand
                op, _, operands, _ = self.steps[value]
                fits = op.name in ("write", "assign") and (target, operands[0]) in versions
            if not fits:
                raise SizeError(f"{self.name} cannot write {new} to a variable of {old}")
            versions.add((target, value))

    def _broken_guard(self, at: int) -> SizeError:
        _, params, _, origin = self.steps[at]
        needs = [formula.describe(self.name_of) for formula in find(params, SizeExpr)]
        return SizeError(
            f"{self.name} only serves sizes for which {' '.join(needs)}"
            + (f", because of {origin}" if origin else "")
        )

    def bind(self, specs: Sequence[Spec] | None = None) -> Body:
        """The body for operands of `specs`, one for each of `fed`; by default, as traced.

        It gives a tuple: the outputs, then the value of each effect. Instruction `i` of its
        program is step `i`. Raises what a step's rule raises, or `SizeError`.
        """
        order = self.fed
        given = [each.spec for each in self.fed_inputs] if specs is None else list(specs)
        constants = [(~index, each) for index, each in enumerate(self.inputs) if each.is_constant]
        order += [slot for slot, _ in constants]
        given += [each.spec for _, each in constants]
        moved = [*range(len(self.steps)), *[0] * len(order)]
        for index, slot in enumerate(order):
            moved[slot] = ~index
        calls = self._traced_calls if specs is None else self.calls(specs)
        operands = [tuple([moved[slot] for slot in step.operands]) for step in self.steps]
        instructions = tuple(zip(calls, operands, strict=True))
        program = Program(tuple(given), instructions, tuple([moved[at] for at in self.results]))
        return Body(program, tuple(each.source for _, each in constants), several=True)

    @cached_property
    def _traced_calls(self) -> list[Call]:
        return self.calls()

    @cached_property
    def specs(self) -> list[Spec]:
        """By slot, as traced."""
        return [call.output for call in self._traced_calls] + [x.spec for x in self.inputs[::-1]]

    def check(self, binder: Binder | None = None) -> None:
        """Raise unless slots, shapes and effects are in order."""
        ends = (*self.outputs, *self.controls, *(x for each in self.effects for x in each[:2]))
        for at, slots in enumerate([*self._reads(), ends]):
            if not all(-len(self.inputs) <= slot < at for slot in slots):
                raise ValueError(f"of slots {slots}, one is neither an input nor an earlier step")
        self.calls(binder=binder or bind)
        if any(self.specs[slot].parts for slot in self.outputs):
            raise ValueError("an output must be one array, so a `part` of an op that has several")
        if self.output_names and len(set(self.output_names)) != len(self.outputs):
            raise ValueError(f"{len(self.outputs)} outputs need as many different names")
        if self.output_names and len(self.output_names) != len(self.outputs):
            raise ValueError(f"output names {self.output_names} must not repeat")
        earliest = 0
        for target, value, after in self.effects:
            held = self.inputs[~target] if target < 0 else None
            if held is None or held.free or not isinstance(held.source, Variable | None):
                raise ValueError(f"{self.name_of(target)} is written to, but is no variable")
            if not max(earliest, value + 1) <= after <= len(self.steps):
                raise ValueError(f"the write to {self.name_of(target)} is out of order")
            earliest = after

    def needed(self) -> set[int]:
        """The slots that matter: for results, as operands of a call, or because they can fail."""
        # At other sizes, any step's rule may raise.
        calls, is_relaxed = enumerate(self._traced_calls), self.is_relaxed
        fallible = [at for at, call in calls if is_relaxed or not call.batchable]
        return live_slots(self._reads(), [*self.fed, *self.results, *self.controls, *fallible])

    @property
    def has_user_code(self) -> bool:
        return any(call.has_user_code for call in self._traced_calls)

    # Dispatching

    def dispatch(self, at: int, step: Step, operands: Sequence[Any]) -> Any:
        """Apply one step to tensors, so that interceptors see it. It serves `evaluate`."""
        op, params = step.op, step.attrs
        if op is PART:
            return operands[0][params["index"]]
        if op is GUARD and not params["holds"]:
            raise self._broken_guard(at)
        if op is RESHAPE:
            return xp.reshape(operands[0], **params)._snapshot()
        return None if op is GUARD else apply(op, *operands, **params)

    def _with_constants(self, operands: Iterable[Tensor]) -> list[Tensor]:
        """A tensor for each input, given one for each of `fed`."""
        given = iter(operands)
        return [constant(x.source) if x.is_constant else next(given) for x in self.inputs]

    def apply(self, *operands: Tensor) -> list[Tensor]:
        """Dispatch every step, on a tensor for each of `fed`. It gives what `bind`'s body does."""
        return [x._snapshot() for x in self.evaluate(self._with_constants(operands), self.dispatch)]

    # Looking

    @cached_property
    def names(self) -> Mapping[str, int]:
        """The slot of each value, under a name that no other has."""
        wanted = {~index: x.name for index, x in enumerate(self.inputs) if x.name} | {**self.labels}
        for index, each in enumerate(self.inputs):
            wanted.setdefault(~index, f"{'input' if each.source is None else 'held'}_{index}")
        for at, step in enumerate(self.steps):
            wanted.setdefault(at, f"{step.op.name}_{at}")
        names: dict[str, int] = {}
        for slot, name in wanted.items():
            while name in names:
                name += f"_{len(names)}"
            names[name] = slot
        return names

    @cached_property
    def _names_by_slot(self) -> dict[int, str]:
        return {slot: name for name, slot in self.names.items()}

    def name_of(self, value: Value) -> str:
        return self._names_by_slot[self.slot_of(value)]

    def slot_of(self, value: Value) -> int:
        """The slot of a value. An output's name serves too."""
        if type(value) is int and -len(self.inputs) <= value < len(self.steps):
            return value
        if type(value) is str and value in self.names:
            return self.names[value]
        if type(value) is str and value in self.output_names:
            return self.outputs[self.output_names.index(value)]
        raise KeyError(f"{self.name} has no value {value!r}; print it to see their names")

    def slots_of(self, values: Sequence[Value]) -> tuple[int, ...]:
        if isinstance(values, str):
            raise TypeError(f"a list of values is needed, not the one name {values!r}")
        return tuple(map(self.slot_of, values))

    @property
    def arguments(self) -> dict[str, TensorSpec]:
        """What a call takes, in order."""
        inputs = enumerate(self.inputs)
        return {self.name_of(~index): x.declared for index, x in inputs if x.source is None}

    @property
    def variables(self) -> "dict[str, Variable]":
        """The variables that a call reads or writes, other than arguments."""
        sources = ((~index, each.source) for index, each in enumerate(self.inputs))
        return {self.name_of(at): x for at, x in sources if isinstance(x, Variable)}

    def constant(self, value: Value) -> np.ndarray[Any, Any] | None:
        """The array of a value that is a constant, or else None."""
        slot = self.slot_of(value)
        is_constant = slot < 0 and self.inputs[~slot].is_constant
        return Tensor._present(self.inputs[~slot].source) if is_constant else None

    def spec_of(self, value: Value) -> TensorSpec:
        """A value's dtype and shape, with None for a length that depends on arguments or data."""
        slot = self.slot_of(value)
        if slot < 0:
            return self.inputs[~slot].declared
        if self.specs[slot].parts:
            raise ValueError(f"{self.name_of(slot)} has several results; name one of its parts")
        shapes = [calls[slot].output.shape for calls in self._probes]
        lengths = [set(each) for each in zip(self.specs[slot].shape, *shapes, strict=True)]
        shape = [None if len(each) > 1 or UNKNOWN in each else each.pop() for each in lengths]
        if self.is_relaxed and not shapes:
            shape = [None] * len(shape)
        for axis in range(len(shape)):
            shape[axis] = self._pinned.get(SizeExpr("length", slot, axis), shape[axis])
        return TensorSpec(shape, self.specs[slot].dtype)

    @cached_property
    def _pinned(self) -> dict[Any, Any]:
        """The lengths that a guard holds to a number."""
        guards = [step.params for step in self.steps if step.op is GUARD]
        formulas = find(tuple(guards), SizeExpr)
        return {f.left: f.right for f in formulas if f.sign == "==" and type(f.right) is int}

    @cached_property
    def _probes(self) -> list[list[Call]]:
        """The calls at other sizes. Shape rules are not symbolic, so this is how lengths that vary
        are found.
        """
        probes = []
        for factor, extra in ((0, 0), (0, 1), (1, 1), (2, 0), (64, 0)) if self.is_relaxed else ():
            specs = []
            for each in self.fed_inputs:
                lengths = enumerate(each.spec.shape)
                shape = [n * factor + extra if axis in each.free else n for axis, n in lengths]
                specs.append(spec_of(tuple(shape), each.spec.dtype) if each.free else each.spec)
            with suppress(Exception):
                probes.append(self.calls(specs, guarded=False))
        return probes

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self.steps)} steps, {len(self.outputs)} outputs>"


def as_result(names: Sequence[str], outputs: Sequence[Tensor]) -> Any:
    """What a call of a graph gives."""
    if names:
        return dict(zip(names, outputs, strict=True))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
