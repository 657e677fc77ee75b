"""`Graph`: the form of a program that does not depend on sizes. `bind` makes a `Body` of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from .._call import Call, bind
from .._program import Body, Program
from .._spec import Spec
from .._steps import Step

__all__ = ["Graph"]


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


class Effect(NamedTuple):
    """A write to a variable."""

    target: int  # the slot of the input that holds the variable's value before the call
    value: int  # the slot of its new value
    after: int  # how many steps come before it, and so skip it if they fail


@attrs.frozen(eq=False, repr=False)
class Graph:
    """A traced computation. It never changes: editing gives a new one.

    Slot `i` is the result of step `i`, and slot `~i` is input `i`. Inputs of all kinds may come in
    any order. A step with several results is followed by `part` steps, as in a `Program`.

    Attributes:
        output_names: one for each output, or none.
        controls: slots that are computed although no output needs them.
    """

    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    effects: tuple[Effect, ...] = ()
    name: str = "graph"
    output_names: tuple[str, ...] = ()
    controls: tuple[int, ...] = ()

    @property
    def fed(self) -> list[int]:
        """The slots of the inputs that are not constants: the operands of the bound body."""
        return [~index for index, each in enumerate(self.inputs) if not each.is_constant]

    def bind(self, specs: Sequence[Spec] | None = None) -> Body:
        """The body for operands of `specs`, one for each of `fed`; by default, as traced.

        It gives a tuple: the outputs, then the value of each effect. Instruction `i` of its
        program is step `i`. Raises what a step's rule raises.
        """
        order = self.fed
        given = [self.inputs[~slot].spec for slot in order] if specs is None else list(specs)
        constants = [(~index, each) for index, each in enumerate(self.inputs) if each.is_constant]
        order += [slot for slot, _ in constants]
        given += [each.spec for _, each in constants]
        moved = [*range(len(self.steps)), *[0] * len(order)]
        known: list[Any] = [None] * len(moved)
        for index, (slot, spec) in enumerate(zip(order, given, strict=True)):
            moved[slot], known[slot] = ~index, spec
        instructions: list[tuple[Call, tuple[int, ...]]] = []
        for at, (op, settings, operands, _) in enumerate(self.steps):
            call = bind(op, tuple([known[slot] for slot in operands]), settings)
            known[at] = call.output
            instructions.append((call, tuple([moved[slot] for slot in operands])))
        results = (*self.outputs, *(effect.value for effect in self.effects))
        program = Program(tuple(given), tuple(instructions), tuple([moved[at] for at in results]))
        return Body(program, tuple(each.source for _, each in constants), several=True)
