"""Simplifying the axes that a loop nest walks."""

from collections.abc import Sequence


def coalesce(
    lengths: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Drop axes of length 1, and merge neighbours that each operand's `strides` walk as one."""
    merged, kept = list[int](), list[int]()
    for axis, length in enumerate(lengths):
        if length == 1:
            continue
        if kept and all(each[kept[-1]] == each[axis] * length for each in strides):
            merged[-1] *= length
            kept[-1] = axis
        else:
            merged.append(length)
            kept.append(axis)
    return merged, [[each[axis] for axis in kept] for each in strides]
