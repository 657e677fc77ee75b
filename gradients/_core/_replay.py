"""Applying the instructions of a composite op one by one, so that interceptors see each."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..._ir import PART, Body, Op, Params
from ...ops._core import Tensor, apply, constant

Apply: TypeAlias = Callable[[Op, Sequence[Any], Params], Any]


def dispatch(op: Op, operands: Sequence[Any], params: Params) -> Any:
    return apply(op, *operands, **params)


def replay(body: Body, operands: Sequence[Tensor], run: Apply = dispatch) -> Any:
    """What the composite would give: a new tensor, or a tuple of them."""
    values = body.program.slots([*operands, *map(constant, body.constants)])
    for at, _, slots, dead in body.schedule:
        call = body.program.instructions[at][0]
        if call.op is PART:
            values[at] = values[slots[0]][call.attrs["index"]]
        else:
            values[at] = run(call.op, [values[slot] for slot in slots], call.attrs)
        for slot in dead:
            values[slot] = None  # so that the engine need not keep it in memory
    return body.pack([values[slot]._snapshot() for slot in body.program.outputs])
