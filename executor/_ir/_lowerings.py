"""What an opaque op may tell a back end about one call, so that it need not interrupt a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from ._spec import DType, Shape


class Box(NamedTuple):
    """Elements of the result that are copied from an operand, which is broadcast if need be."""

    operand: int
    start: Shape
    shape: Shape
    source: Shape = ()  # where they start in the operand, if they are not all of it


@attrs.frozen
class Boxes:
    """The result is these boxes, which fill it and do not overlap."""

    boxes: Sequence[Box]


@attrs.frozen
class Lines:
    """The result is `gufunc(line, scalar)` for each line of the one operand along `axis`."""

    gufunc: np.ufunc
    dtypes: tuple[DType, ...]  # of its loop
    scalar: Any
    axis: int


Lowering: TypeAlias = Boxes | Lines


def framed(shape: Shape, middle: Box, operand: int, in_place: bool) -> Boxes:
    """`middle`, and the rest of `shape` from `operand`."""
    boxes = [middle]
    for axis, length in enumerate(shape):
        first = middle.start[axis]
        for start, stop in (0, first), (first + middle.shape[axis], length):
            if start < stop:
                corner = (*middle.start[:axis], start, *[0] * len(shape[axis + 1 :]))
                lengths = (*middle.shape[:axis], stop - start, *shape[axis + 1 :])
                boxes.append(Box(operand, corner, lengths, corner if in_place else ()))
    return Boxes(boxes)
