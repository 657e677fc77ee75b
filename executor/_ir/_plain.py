"""The plain path: an op as one NumPy call. Any thread runs this."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import methodcaller
from typing import Any

import numpy as np
from numpy import ndarray

from ._matmul import plain_product
from ._op import Kind, Op, Params
from ._spec import UNKNOWN, Array, Shape, Spec, spec_like, spec_of


def plain_form(
    op: Op, inputs: tuple[Spec, ...], params: Params, output: Spec
) -> Callable[..., Any]:
    """A function from the operands' arrays to the result, laid out as `output`."""
    if op.kind is Kind.CAST:
        if output.contiguous and output.shape == inputs[0].shape:
            return methodcaller("astype", output.dtype, "C")
        return partial(_cast, output)
    if op.kind is Kind.ELEMENTWISE and op.ufunc is not None:
        return _ufunc_form(op, op.ufunc, inputs, output)
    if op.kind is Kind.PRODUCT:
        return plain_product(inputs, output)
    if op.kind is Kind.REDUCTION:
        assert op.ufunc is not None
        options = {**params, "dtype": output.dtype, "out": ...}
        compute: Callable[..., Any] = partial(op.ufunc.reduce, **options)
        return compute if inputs[0].contiguous else _conforming(compute, {}, output, op)
    if op.shortcut and (shortcut := op.shortcut(*inputs, **params)):
        compute, params = shortcut, {}
    else:
        assert op.reference is not None
        compute = op.reference
    if op.kind is Kind.VIEW:
        return partial(compute, **params) if params else compute
    return _conforming(compute, params, output, op)


def _conforming(
    compute: Callable[..., Any], params: Params, spec: Spec, op: Op
) -> Callable[..., Any]:
    dtype, shape = spec.dtype, spec.shape if spec.contiguous and not spec.parts else None

    def run(*arrays: Array) -> Any:
        value = compute(*arrays, **params) if params else compute(*arrays)
        # The usual case is tested here, since `conform` would add 0.3 us to every small op.
        as_declared = type(value) is ndarray and value.dtype is dtype and value.shape == shape
        return value if as_declared and value.flags.carray else conform(value, spec, op)

    return run


def _cast(output: Spec, array: Array) -> Array:
    result = output.empty()
    np.copyto(result, array, casting="unsafe")
    return result


def _ufunc_form(
    op: Op, ufunc: np.ufunc, inputs: tuple[Spec, ...], output: Spec
) -> Callable[..., Any]:
    if all(spec.contiguous for spec in inputs):
        return ufunc if output.ndim else partial(ufunc, out=...)
    exact = op.exact and all(spec.dtype.kind != "c" for spec in inputs)
    if exact and output.contiguous:
        return partial(ufunc, order="C")
    # NumPy leaves its vector loops, and so changes its bits, on negative strides.
    backwards = [min(spec.strides, default=0) < 0 for spec in inputs]
    if exact or not any(backwards):
        return lambda *arrays: ufunc(*arrays, out=output.empty())
    return lambda *arrays: ufunc(
        *(
            array.copy("K") if flip else array
            for array, flip in zip(arrays, backwards, strict=True)
        ),
        out=output.empty(),
    )


def conform(value: Any, spec: Spec, op: Op) -> Any:
    """Check a reference's result against what its rule promised, and lay it out accordingly."""
    if spec.parts:
        if not isinstance(value, (tuple, list)) or len(value) != len(spec.parts):
            raise TypeError(f"{op.name} must return {len(spec.parts)} arrays, as its rule declares")
        return tuple(map(conform, value, spec.parts, repeat(op)))
    array = np.asarray(value)
    as_declared = array.dtype is spec.dtype and array.shape == spec.shape
    if as_declared and spec.contiguous and array.flags.carray:
        return array
    if spec.shape == (UNKNOWN,) and array.dtype is spec.dtype and array.ndim == 1:
        return array if array.flags.carray else array.copy()
    if array.dtype != spec.dtype:
        raise TypeError(f"{op.name} gave dtype {array.dtype}, but {spec.dtype} was declared")
    if array.shape != spec.shape:
        if not _may_be(spec.shape, array.shape):
            raise ValueError(f"{op.name} gave shape {array.shape}, but {spec.shape} was declared")
        if array.flags.carray:
            return array
        spec = spec_of(array.shape, array.dtype)
    laid_out = array.flags.c_contiguous if spec.contiguous else spec_like(array) is spec
    return array if laid_out and array.flags.aligned else _cast(spec, array)


def _may_be(declared: Shape, shape: Shape) -> bool:
    if len(declared) != len(shape):
        return False
    pairs = zip(declared, shape, strict=True)
    return all(want in (UNKNOWN, got) for want, got in pairs)
