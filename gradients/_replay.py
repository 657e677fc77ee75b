"""Applying the instructions of a composite op one by one, so that interceptors see each."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from .._call import PART, Call
from .._device import holds_devices
from .._op import Attrs, Op
from .._program import Body
from ..ops._dispatch import apply, constant
from ..ops._tensor import Tensor

Apply: TypeAlias = Callable[[Op, Sequence[Any], Attrs], Any]


def dispatch(op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
    return apply(op, *operands, **attrs)


def replay(body: Body, operands: Sequence[Tensor], run: Apply = dispatch) -> Any:
    """What the composite would give: a new tensor, or a tuple of them."""
    values = body.program.slots([*operands, *map(constant, body.constants)])
    for at, call, slots, dead in _steps(body):
        if call.op is PART:
            values[at] = values[slots[0]][call.attrs["index"]]
        else:
            values[at] = run(call.op, [values[slot] for slot in slots], call.attrs)
        for slot in dead:
            values[slot] = None  # so that the engine need not keep it in memory
    return body.pack([values[slot]._snapshot() for slot in body.program.outputs])


@holds_devices
@lru_cache(maxsize=256)
def _steps(body: Body) -> list[tuple[int, Call, tuple[int, ...], list[int]]]:
    """The instructions that matter, each with the slots that it is the last to read."""
    last_uses = body.program.last_uses()
    return [
        (at, call, slots, [slot for slot in slots if last_uses[slot] == at])
        for at, (call, slots) in enumerate(body.program.instructions)
        if at in last_uses or not call.batchable
    ]
