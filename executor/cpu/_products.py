"""From a matrix product to the stage that makes its BLAS calls."""

from collections.abc import Sequence

import attrs
import numpy as np

from .._compiler import coalesce
from .._ir import Program, broadcast_strides, split_product
from ._unsafe import _layout as at
from ._unsafe._loops import numpy_loop
from ._unsafe._table import Access, Grid, Port, Row, Stage


def product_stage(group: Program, shared: bool) -> Stage:
    """`shared` says that it takes long enough to be worth dividing among threads."""
    ((call, slots),) = group.instructions
    left, right = call.inputs
    itemsize, split = call.output.dtype.itemsize, split_product(left, right)
    m, n, p = split.rows, split.inner, split.columns
    left_row = n * itemsize if split.folded else left.strides[-2] if left.ndim > 1 else 0
    right_column = right.strides[-1] if right.ndim > 1 else 0
    cores = (
        ((m, left_row), (n, left.strides[-1])),
        ((n, right.strides[max(right.ndim - 2, 0)]), (p, right_column)),
        ((m, p * itemsize), (p, itemsize)),
    )
    batch = split.batch
    outer = [broadcast_strides(x, len(batch) + 2)[:-2] if batch else () for x in (left, right)]
    lengths, strides = coalesce(batch, [*outer, call.output.strides[: len(batch)]])
    if split.strip < m:
        extent, grid = at.STRIP, Grid(tuple(lengths), m, 1, split.strip, 1)
        strides = [
            [*each, step] for each, step in zip(strides, (left_row, 0, p * itemsize), strict=True)
        ]
    else:
        *outer_lengths, count = lengths or [1]
        per_block = -(-count // (16 if shared else 1))
        extent, grid = at.DOWN, Grid(tuple(outer_lengths), count, 1, per_block, 1)
    operands = []
    sources = (~slots[0], ~slots[1], len(group.inputs))
    for source, core, each in zip(sources, cores, strides, strict=True):
        *outer_strides, step = each or [0]
        port = Port(source, 0, itemsize, step, 0, tuple(outer_strides))
        operands.append(Access(port, step, 0, core))
    loop = numpy_loop(np.matmul, (left.dtype, right.dtype))
    if loop is not None and not all(_suits_blas(core, itemsize) for core in cores[:2]):
        # NumPy copies such a matrix, and a MemoryError on a pool thread would be lost.
        loop, shared = attrs.evolve(loop, can_fail=True), False
    # Never on BLAS's threads: a product that then asked for those threads would deadlock.
    sharing = at.POOL if shared and not split.wakes_blas else at.NOBODY
    return Stage(grid, [Row(at.CALL, extent, operands, loop, skip=1, core=(m, n, p))], sharing)


def _suits_blas(matrix: Sequence[tuple[int, int]], itemsize: int) -> bool:
    """Whether a matrix, given as each axis's length and stride, is read where it lies."""
    axes = sorted((stride, length) for length, stride in matrix if length > 1)
    return len(axes) < 2 or (axes[0][0] == itemsize and axes[1][0] >= axes[0][1] * itemsize)
