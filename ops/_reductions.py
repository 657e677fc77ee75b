"""Reductions."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ._conversion import asarray
from ._declare import reduction
from ._dispatch import apply

__all__ = ["max", "sum"]

SUM = reduction("sum", np.add)
MAX = reduction("max", np.maximum)


def _axes(x, axis):
    return (
        tuple(range(x.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, x.ndim)))
    )


def sum(x, /, *, axis=None, dtype=None, keepdims=False):
    x = asarray(x)
    dtype = np.add.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype
    return apply(SUM, x, axis=_axes(x, axis), keepdims=keepdims, dtype=dtype)


def max(x, /, *, axis=None, keepdims=False):
    x = asarray(x)
    return apply(MAX, x, axis=_axes(x, axis), keepdims=keepdims, dtype=x.dtype)
