"""How a matrix product is cut into BLAS calls.

The calls decide the bits, so the plain path and the engine both follow this.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import attrs
import numpy as np

from ._spec import Array, Shape, Spec

_THREADED = 2**19  # OpenBLAS uses its threads from this many multiplications on
_MIN_STRIP, _MIN_BATCH = 16, 4


@attrs.frozen
class Split:
    """For each of `batch`, `rows x inner` times `inner x columns`, `strip` rows at a time."""

    batch: Shape
    rows: int
    inner: int
    columns: int
    strip: int
    folded: bool  # a stack of matrices times one matrix is taken as one tall, and faster, product
    wakes_blas: bool


@lru_cache(maxsize=1024)
def split_product(left: Spec, right: Spec) -> Split:
    inner, columns = left.shape[-1], right.shape[-1] if right.ndim > 1 else 1
    if folded := left.ndim > 2 and right.ndim == 2 and left.contiguous:
        batch, rows = tuple[int, ...](), math.prod(left.shape[:-1])
    else:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        rows = left.shape[-2] if left.ndim > 1 else 1
    threaded = rows * inner * columns >= _THREADED and left.dtype.char in "fdFD"
    if threaded and math.prod(batch) >= _MIN_BATCH and min(left.ndim, right.ndim) > 1:
        # Threads make products this small three times slower; strips keep them on one.
        longest = (_THREADED - 1) // (inner * columns) // _MIN_STRIP * _MIN_STRIP
        if longest:
            strip = -(-rows // (-(-rows // longest) * _MIN_STRIP)) * _MIN_STRIP
            return Split(batch, rows, inner, columns, strip, folded, False)
    return Split(batch, rows, inner, columns, rows, folded, threaded)


def plain_product(inputs: tuple[Spec, ...], output: Spec) -> Callable[[Array, Array], Array]:
    left, right = inputs
    split = split_product(left, right)

    def in_strips(x: Array, y: Array) -> Array:
        result = output.empty()
        for start in range(0, split.rows, split.strip):
            strip = np.s_[..., start : start + split.strip, :]
            np.matmul(x[strip], y, out=result[strip])
        return result

    if split.strip < split.rows:
        return in_strips
    if split.folded:
        return lambda x, y: np.matmul(x.reshape(split.rows, split.inner), y).reshape(output.shape)
    if 1 <= output.ndim == max(left.ndim, right.ndim) <= 2:
        return np.matmul
    return lambda x, y: np.matmul(x, y, out=output.empty())
