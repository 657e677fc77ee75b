"""`x += y` and `x[key] += y` as one pass of the ufunc, with no temporary and no write-back.

Clients run this, and a runner computes what they queue.
"""

import operator
from collections import deque
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from ..._base import strict_errstate
from ..._ir import (
    CPU,
    HAND_OFF_NS,
    Array,
    Call,
    Kind,
    Op,
    Spec,
    holds_devices,
    spec_following,
    spec_of,
)
from ..._queues import Node, ambient, is_observed
from ._assigning import copied_if_view, free_queue, overwrite_now, update
from ._dispatch import PYTHON_SCALARS, prepare
from ._tensor import Tensor
from ._views import View, ViewPath, expire_views, follow, locate, spec_at

_FLAG = spec_of((), np.dtype(bool))


def combine_in_place(op: Op, target: Tensor, other: Any) -> bool:
    """Store `op(target, other)` in `target`, if the ufunc can write it there. Says if it did."""
    # The value comes first, since a view that is taken again may come in another layout.
    value = other._current() if type(other) is Tensor else other
    kind: Any = other._spec if type(other) is Tensor else type(other)
    if (call := _overwritable_call(op, target._spec, kind)) is None:
        return False
    base, path = locate(target)
    if type(base) is not Tensor:
        return False
    if type(target._aliases) is View and target._aliases.picked:
        return False
    ready = value is other or type(value) is np.ndarray
    if ready and (queue := free_queue()) and type(base._current()) is np.ndarray:
        expire_views(base)
        if overwrite_now(queue, call, base, _combine, op.ufunc, path, value):
            return True
    # The engine can keep an op on all or most of a tensor in its batch. That is worth a second
    # buffer if the op is small, or fuses with what makes its operand.
    computed = type(value) is Node and not (value.call and value.call.op.kind is Kind.VIEW)
    is_most = 2 * target._spec.size >= base._spec.size
    if not path or (is_most and (computed or call.cost < HAND_OFF_NS)):
        return False
    if is_observed(ambient.get()) or strict_errstate():
        return False
    if base._spec.dtype != target._spec.dtype or not base._spec.known:
        return False
    del value  # if it is a view of the base, its hold would make the write copy that
    operand = copied_if_view(other, base) if type(other) is Tensor else other
    update(base, _queued(op), operand, Tensor(np.zeros((), bool), _FLAG), path=path)
    return True


def _combine(x: Array, ufunc: np.ufunc, path: ViewPath, y: Any) -> Any:
    part = follow(x, path) if path else x
    return ufunc(part, y, part)


@holds_devices
@lru_cache(maxsize=1024)
def _overwritable_call(op: Op, target: Spec, other: Spec | type) -> Call | None:
    """The call, if it cannot fail and has the same bits when it writes to its first operand."""
    specs = (target, other) if isinstance(other, Spec) else (target,)
    if not all(spec.known and spec.device is CPU and not spec.example for spec in specs):
        return None
    if not op.exact or not (isinstance(other, Spec) or other in PYTHON_SCALARS):
        return None
    operand = Tensor(None, other) if isinstance(other, Spec) else other()
    call = prepare(op, (Tensor(None, target), operand), {})[0]
    shape, dtype = call.output.shape, call.output.dtype
    if dtype.kind == "c" and op.ufunc not in (np.add, np.subtract):
        return None
    return call if shape == target.shape and np.can_cast(dtype, target.dtype, "same_kind") else None


@cache  # there are only so many operators
def _queued(op: Op) -> Op:
    """An op of `(x, y, done)`: `x`, with the view that `path` leads to combined with `y`.

    Ctrl-C can make a node be computed twice. So each has a flag `done` of its own, which is set
    when its buffer has been changed. No tape, trace or device meets it, so it is not registered.
    """
    ufunc, promote, cost = op.ufunc, op.promote, op.cost
    assert ufunc is not None and promote is not None and not callable(cost)

    def overwrite(x: Array, y: Array, done: Array, *, path: ViewPath) -> Array:
        if not done:
            part = follow(x, path)
            steps = partial(ufunc, part, y, part), partial(done.fill, True)
            deque(map(operator.call, steps), 0)  # no bytecode runs between them, so no Ctrl-C
        return x

    def reference(x: Array, y: Array, done: Array, *, path: ViewPath) -> Array:
        return x if done else overwrite(x.copy("K"), y, done.copy(), path=path)

    return Op(
        f"{op.name}_in_place",
        Kind.OPAQUE,
        rule=lambda x, *_, path: spec_following(x.shape, x.dtype, [x]),
        reference=reference,
        overwrite=overwrite,
        promote=lambda x, y, done: (x, promote(x, y)[1], done),
        cost=lambda x, *_, path: cost * spec_at(x, path).size * x.dtype.itemsize / 4,
    )
