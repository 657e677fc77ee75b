"""Which instructions of a program run together, whatever the device.

A group is one sweep over one shape. Its values stay in cache or registers unless something outside
the group reads them.
"""

import enum
import math
from functools import lru_cache

import attrs

from .._ir import MAPS, Call, Kind, Program, Shape

MAX_ROW = 4096
"""The longest row that is reduced in the same sweep as the ops around it."""

_MAX_MEMBERS = 96
_LOOK_BACK = 3  # how many of the latest groups an instruction tries to join


class Role(enum.Enum):
    MAP = enum.auto()
    ROWS = enum.auto()  # reduces the last axis
    WHOLE = enum.auto()  # reduces every axis
    ALONE = enum.auto()  # a product or another reduction
    VIEW = enum.auto()


@attrs.frozen
class Sweep:
    """How a call goes over memory."""

    role: Role
    shape: Shape = ()
    order: Shape = ()
    flat: bool = True  # every operand is a scalar, or has the shape and is laid out in the order


@lru_cache(maxsize=8192)
def sweep_of(call: Call) -> Sweep:
    kind, output = call.op.kind, call.output
    if kind is Kind.VIEW:
        return Sweep(Role.VIEW)
    if kind in MAPS:
        flat = all(
            x.size == 1
            or (x.shape == output.shape and x.dense and x.axis_order == output.axis_order)
            for x in call.inputs
        )
        return Sweep(Role.MAP, output.shape, output.axis_order, flat)
    x = call.inputs[0]
    if kind is Kind.REDUCTION and x.contiguous:
        if call.attrs["axis"] == (x.ndim - 1,) and 1 < x.shape[-1] <= MAX_ROW:
            return Sweep(Role.ROWS, x.shape, x.axis_order)
        if output.size == 1 and x.size > 1:
            return Sweep(Role.WHOLE, x.shape, x.axis_order)
    return Sweep(Role.ALONE)


@attrs.define(eq=False)
class Group:
    shape: Shape
    order: Shape
    role: Role  # MAP until it takes in a reduction
    position: int
    flat: bool = True
    members: list[int] = attrs.Factory(list)

    def takes(self, sweep: Sweep) -> bool:
        if self.role is Role.ALONE or len(self.members) >= _MAX_MEMBERS:
            return False
        if sweep.shape != self.shape or sweep.order != self.order:
            # One value for each row, such as a variance on its way to a standard deviation.
            return (
                self.role is Role.ROWS
                and sweep.role is Role.MAP
                and sweep.shape == (*self.shape[:-1], 1)
                and sweep.order == self.order[:-1]
            )
        if sweep.role is Role.MAP:
            return sweep.flat or self.role is not Role.WHOLE
        return self.role in (Role.MAP, sweep.role) and (self.flat or sweep.role is Role.ROWS)


def fuse(program: Program) -> list[Group]:
    """Group a program's instructions, none opaque or composite, in an order that they can run in.

    Views belong to no group: they only change how memory is read.
    """
    groups: list[Group] = []
    # For each value: its group, and whether later members of that group can read it.
    homes: dict[int, tuple[Group, bool]] = {}
    for at, (call, slots) in enumerate(program.instructions):
        sweep = sweep_of(call)
        if sweep.role is Role.VIEW:
            if slots[0] in homes:
                homes[at] = homes[slots[0]][0], False
            continue
        earliest, after = 0, 0
        for slot in slots:
            if slot in homes:
                home, readable = homes[slot]
                earliest = max(earliest, home.position + (not readable))
                after = max(after, home.position + 1)
        group = None
        if sweep.role is not Role.ALONE:
            candidates = reversed(groups[max(earliest, len(groups) - _LOOK_BACK) :])
            group = next((each for each in candidates if each.takes(sweep)), None)
        if group is None:
            group = Group(sweep.shape, sweep.order, sweep.role, len(groups))
            groups.append(group)
            # Move an op on small values ahead of the large sweep that it would cut in two.
            if after < group.position and _is_aside(call, groups[-2]):
                groups[-2:] = group, groups[-2]
                groups[-2].position, groups[-1].position = len(groups) - 2, len(groups) - 1
        group.members.append(at)
        group.flat = group.flat and sweep.flat
        if sweep.role is not Role.MAP:
            group.role = sweep.role
        readable = sweep.role is Role.MAP or (sweep.role is Role.ROWS and call.attrs["keepdims"])
        homes[at] = group, readable
    return groups


def _is_aside(call: Call, group: Group) -> bool:
    return group.role is not Role.ALONE and call.output.size < math.prod(group.shape)
