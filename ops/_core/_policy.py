"""The policy on implicit copies between devices. Clients run this."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ..._base import warn_user
from ..._ir import CPU, Call, Op, Spec, placed
from ..._ir import Device as Device
from ..._queues import ops_on_devices

__all__ = ["placement_policy"]

Policy: TypeAlias = Literal["silent", "warn", "explicit", "silent_for_int32"]


policy: ContextVar[Policy | None] = ContextVar("eagerly.placement_policy", default="silent")
"""None while eagerly itself applies ops, as in a backward pass: then nothing is refused."""


@contextmanager
def placement_policy(name: Policy, /) -> Iterator[None]:
    """Say what happens in a block when an op has to copy a tensor from another device.

    "silent", the default, copies it. "warn" also warns, "explicit" raises `ValueError`, and
    "silent_for_int32" raises unless the tensor's dtype is int32.
    """
    if name not in get_args(Policy):
        raise ValueError(f"the placement policy is one of {get_args(Policy)}, not {name!r}")
    token = policy.set(name)
    try:
        yield
    finally:
        policy.reset(token)


def check_copy(op: Op, spec: Spec, target: Device) -> None:
    """Hold one implicit copy to the caller's policy."""
    current = policy.get()
    if current in (None, "silent") or (current == "silent_for_int32" and spec.dtype == np.int32):
        return
    message = f"{op.name} runs on {target}, but its operand {placed(spec, CPU)} is on {spec.device}"
    if current != "warn":
        raise ValueError(f"{message}, and the placement policy is {current!r}; use `to_device`")
    warn_user(f"{message}, so it is copied", RuntimeWarning)


def check_operands(call: Call, kinds: Sequence[Any]) -> bool:
    """Check the copies that `call` implies, and say if there are any. Python scalars are free."""
    if call.off_host:
        ops_on_devices[call.op] = None
    if call.device_free is None:
        return False
    target = (call.output.parts[0] if call.output.parts else call.output).device
    foreign = [x for x in kinds if isinstance(x, Spec) and x.device is not target]
    for spec in foreign:
        if not spec.device.is_host and policy.get() is not None:
            raise ValueError(
                f"{call.op.name} has operands on two devices, {target} and {spec.device}; "
                "choose one with `to_device` or `eg.device`"
            )
        check_copy(call.op, spec, target)
    return bool(foreign)
