"""What a tape notes about one value."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ...ops._core import History, Tensor
from ._table import Derivative


class Record:
    """One application of an op. With no parents, it stands for something watched."""

    __slots__ = ("attrs", "derivative", "histories", "operands", "out", "parents")

    def __init__(
        self,
        derivative: Derivative | None = None,
        parents: Sequence["Record | None"] = (),
        histories: Sequence[History] = (),
        operands: Sequence[Any] = (),
        params: Any = None,
        out: Any = None,
    ) -> None:
        self.derivative = derivative  # None for one of several results, whose index is `attrs`
        self.parents = parents
        self.histories = histories  # of the parents, to keep them on the tape
        self.operands = operands  # values where a rule needs them, and otherwise specs
        self.attrs = params
        self.out = out  # likewise, and without its history, which would make a cycle


Records: TypeAlias = list[tuple[Record, History | None]]
"""The records that a backward pass goes through, oldest first, each with its value's history."""

Seeds: TypeAlias = Sequence[tuple[Record, Tensor]]
"""The gradients that it starts from."""
