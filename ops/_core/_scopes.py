"""Placement as clients see it: device scopes and `to_device`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._devices import device_for, transfer
from ..._ir import CPU, Kind, Op, Params, Spec, find_device, placed, spec_of
from ..._ir import Device as Device
from ..._ir import DeviceLike as DeviceLike
from ..._queues import ambient, enter, leave
from ._declare import CHEAP, opaque
from ._dispatch import apply
from ._examples import Example, Sampler
from ._policy import check_copy, policy
from ._tensor import Tensor

__all__ = ["device"]


def _to_device_rule(x: Spec, *, device: str, keep: bool) -> Spec:
    target = find_device(device)
    target.check_source(x.device)
    stays = x.device is target and not target.is_host
    return x if stays else placed(spec_of(x.shape, x.dtype), target)


def _to_device(x: Any, *, device: str, keep: bool) -> Any:
    target = find_device(device)
    if type(x) is np.ndarray and target.is_host:  # an op can read it where it is
        return np.asarray(x, order="C") if keep else target.copy_in(x)
    return transfer(x, target, keep)


def _to_device_example(draw: Sampler) -> Example:
    return [draw.array(draw.shape(), draw.dtype())], {"device": "cpu:1", "keep": False}


TO_DEVICE = opaque(
    "to_device",
    _to_device,
    _to_device_rule,
    cost=CHEAP,
    is_transfer=True,
    example=_to_device_example,
)
"""With `keep`, the copy is an implicit one, which stays with its source for the next op."""


def move(x: Tensor, device: Device, keep: bool = False) -> Tensor:
    """`x` on `device`; itself if it is there."""
    return x if x._spec.device is device else apply(TO_DEVICE, x, device=device.name, keep=keep)


def brought_to(target: Device, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    """The operands of `op`, with the tensors among them copied to `target` by the policy."""
    for x in operands:
        if isinstance(x, Tensor) and x._spec.device is not target:
            return [_copied(each, target, op) for each in operands]
    return operands


def _copied(x: Any, target: Device, op: Op) -> Any:
    if not isinstance(x, Tensor) or x._spec.device is target:
        return x
    check_copy(op, x._spec, target)
    return move(x, target, keep=True)


class DeviceScope:
    """The interceptor behind `device`. There is at most one in a stack."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def intercept(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        if op.is_transfer or op.kind is Kind.VIEW:  # a view stays with the memory that it shows
            return apply(op, *operands, **params)
        result = apply(op, *brought_to(self.device, op, operands), **params)
        if any(type(x) is Tensor for x in operands):
            return result
        if type(result) is Tensor:  # it had nothing to follow
            return move(result, self.device)
        return tuple(move(part, self.device) for part in result)

    def read_variable(self, variable: Tensor, value: Tensor, /) -> None:
        pass

    def convert(self, value: Tensor, how: str, /) -> bool:
        return False

    def __enter__(self) -> Device:
        enter(self, lambda around: (*unscoped(around), self))
        return self.device

    def __exit__(self, *exc_info: object) -> None:
        leave(self)


def device(name: Device | str, /) -> DeviceScope:
    """Inside `with device(name):`, ops run there and new tensors are made there."""
    return DeviceScope(find_device(name))


def unscoped(interceptors: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([each for each in interceptors if type(each) is not DeviceScope])


def scopes() -> tuple[DeviceScope, ...]:
    """The scope that is current, if one is."""
    return tuple([each for each in ambient.get().interceptors if type(each) is DeviceScope])


def placement() -> object:
    """All about placement that a trace depends on, besides its arguments."""
    if ambient.get().interceptors and (current := scopes()):
        return policy.get(), current[0].device
    return policy.get()


def stacked(interceptors: tuple[Any, ...], new: Any) -> tuple[Any, ...]:
    """The stack with one more. A scope stays on top, so that the others see its copies as ops."""
    if not interceptors:
        return (new,)
    others = unscoped(interceptors)
    return (*others, new, *(each for each in interceptors if type(each) is DeviceScope))


class Unplaced:
    """A block in which ops follow their operands, whatever the scope and the policy say."""

    def __enter__(self) -> None:
        self._token, interceptors = policy.set(None), ambient.get().interceptors
        self._scoped = bool(interceptors) and DeviceScope in map(type, interceptors)
        if self._scoped:
            enter(interceptors=unscoped(interceptors))

    def __exit__(self, *exc_info: object) -> None:
        if self._scoped:
            leave()
        policy.reset(self._token)


def chosen_device(given: DeviceLike, default: Device = CPU) -> Device:
    """Where a new tensor goes: by the argument `device=`, or else by the scope."""
    if given is not None:
        return find_device(given)
    return current[0].device if (current := scopes()) else default


def beside(made: Tensor, *operands: Any) -> Tensor:
    """A tensor that an op's wrapper has made, where the op will run. It is no implicit copy."""
    if not operands and not ambient.get().interceptors:
        return made
    specs = [x._spec for x in operands if isinstance(x, Tensor)]
    return move(made, chosen_device(None, device_for(specs)), keep=True)


def apply_on(given: DeviceLike, op: Op, /, *operands: Any, **params: Any) -> Tensor:
    """`apply` on the chosen device, if there is one, with no regard for the policy."""
    if given is None and not (ambient.get().interceptors and scopes()):
        return apply(op, *operands, **params)
    target = chosen_device(given)
    with Unplaced(), DeviceScope(target):
        return apply(op, *operands, **params)
