"""Calling a gufunc of matrices without the GIL, which NumPy keeps whenever the result is small."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from .._ir import Array, Spec, spec_like
from . import _loader
from ._unsafe import _layout as at
from ._unsafe._loops import numpy_loop
from ._unsafe._table import Access, Grid, Port, Row, Stage, Table


def call_released(gufunc: np.ufunc, matrices: Array, results: Sequence[Array]) -> bool:
    """Fill `results` from a stack of matrices, if the engine is there. Says whether it did.

    The arrays have the dtypes of one of the loops, and the stack as their first axis.
    """
    arrays = (matrices, *results)
    if (engine := _loader.engine_if_ready()) is None:
        return False
    table = _table(gufunc, tuple(map(spec_like, arrays)))
    return table is not None and engine.pool.run(table, arrays, 1)


@lru_cache(maxsize=128)
def _table(gufunc: np.ufunc, specs: tuple[Spec, ...]) -> Table | None:
    loop = numpy_loop(gufunc, tuple(spec.dtype for spec in specs[:-1]))
    if loop is None:
        return None
    operands = []
    for binding, spec in enumerate(specs):
        (_, down), *core = zip(spec.shape, spec.strides, strict=True)
        operands.append(Access(Port(binding, 0, spec.dtype.itemsize, down), down, 0, tuple(core)))
    count, rows, columns = specs[0].shape
    call = Row(at.CALL, at.DOWN, operands, loop, core=(rows, columns, min(rows, columns)))
    stage = Stage(Grid((), count, 1, count, 1), [call])
    return Table(specs, 1, [(stage, [(binding, 0) for binding in range(len(specs))])])
