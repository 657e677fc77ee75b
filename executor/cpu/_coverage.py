"""Which calls the engine can run with exactly the bits that the plain path gives."""

import math
from functools import lru_cache

import numpy as np

from .._compiler import MAX_ROW
from .._ir import Call, DType, Kind, Spec, holds_devices
from ._opaque import covers_lowering
from ._unsafe import _layout as at
from ._unsafe._loops import is_compilable, numpy_loop


@holds_devices
@lru_cache(maxsize=8192)
def covers(call: Call) -> bool:
    op, inputs, output = call.op, call.inputs, call.output
    if call.body is not None:
        return all(covers(each) for each, _ in call.body.program.instructions)
    if not call.batchable or not all(spec.size for spec in (*inputs, output)):
        return False
    if call.lowering is not None:
        return covers_lowering(call)
    if op.kind is Kind.VIEW:
        return True
    if op.kind is Kind.CAST:
        return _converts(inputs[0].dtype, output.dtype)
    if op.kind is Kind.REDUCTION:
        return _covers_reduction(call)
    if op.ufunc is None:
        return is_compilable(output.dtype, *(spec.dtype for spec in inputs))
    loop = numpy_loop(op.ufunc, tuple(spec.dtype for spec in inputs))
    if loop is None or len(inputs) >= at.MAX_OPERANDS or loop.dtypes[-1] != output.dtype:
        return False
    pairs = [(spec.dtype, dtype) for spec, dtype in zip(inputs, loop.dtypes, strict=False)]
    if op.kind is Kind.PRODUCT:
        return all(have == want for have, want in pairs)
    if not all(_converts(*pair) for pair in pairs):
        return False
    if len(inputs) == 1 or (op.exact and output.dtype.kind != "c") or output.dtype.kind in "biu":
        return True
    # Some loops, such as power's, take a short cut for an operand that stays put. Whether a
    # broadcast operand does is up to NumPy's buffering, unless it moves along the innermost axis.
    if all(spec.contiguous and (spec.ndim == 0 or spec.shape[-1] > 1) for spec in inputs):
        return True
    return all(spec.ndim == 0 or _moves_everywhere(spec, output) for spec in inputs)


def _moves_everywhere(spec: Spec, output: Spec) -> bool:
    return spec.size == output.size > 1 and all(spec.strides[axis] for axis in spec.axis_order)


def _converts(source: DType, target: DType) -> bool:
    return source == target or is_compilable(source, target)


def _covers_reduction(call: Call) -> bool:
    x, dtype = call.inputs[0], call.output.dtype
    folding = fold_shape(call)
    if folding is None or not is_compilable(x.dtype, dtype):
        return False
    loop = numpy_loop(call.op.ufunc, (dtype, dtype))
    if loop is None or set(loop.dtypes) != {dtype}:
        return False
    rows, depth, columns = folding
    if is_sequential(call) and rows == columns == 1 and depth > MAX_ROW:
        return False
    if x.dtype == dtype:
        return True
    # NumPy converts in buffers, whose edges change the order of a floating-point sum.
    exact = dtype.kind == "b" or (dtype.kind in "iu" and x.dtype.kind != "f")
    return exact and columns == 1 and (rows == 1 or depth <= MAX_ROW)


def is_sequential(call: Call) -> bool:
    """Whether a reduction must take its elements in turn. Only NumPy's sums are pairwise."""
    return call.op.ufunc is np.multiply and call.output.dtype.kind == "f"


def fold_shape(call: Call) -> tuple[int, int, int] | None:
    """A reduction as (kept, reduced, kept) lengths in memory, if it has that form."""
    x, reduced = call.inputs[0], call.attrs["axis"]
    order = x.axis_order
    folded = [position for position, axis in enumerate(order) if axis in reduced]
    kept = [axis for axis in order if axis not in reduced]
    if not x.dense or not folded or folded[-1] - folded[0] >= len(folded) or kept != sorted(kept):
        return None
    lengths = [x.shape[axis] for axis in order]
    start, stop = folded[0], folded[-1] + 1
    return math.prod(lengths[:start]), math.prod(lengths[start:stop]), math.prod(lengths[stop:])
