"""For each NumPy function that ops can stand in for, a function with its parameters and meaning.

One may leave out parameters, or return NotImplemented. NumPy then computes on the values.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from .. import _array as xp
from .. import fft, linalg
from .._array import as_operand
from .._core import Tensor, can_cast, result_type
from ._methods import TensorMethods

# Where ours takes an argument at all, it has NumPy's position or name, meaning and default.
_SAME = {
    "numpy": """
        astype broadcast_arrays broadcast_to count_nonzero cumulative_prod cumulative_sum
        empty_like expand_dims full_like imag matrix_transpose meshgrid moveaxis nonzero ones_like
        real tile unique_all unique_counts unique_inverse unique_values unstack zeros_like
    """,
    "numpy.linalg": """
        cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power
        matrix_transpose norm outer slogdet solve svd svdvals tensordot trace vecdot vector_norm
    """,
    "numpy.fft": """
        fft fftn fftshift hfft ifft ifftn ifftshift ihfft irfft irfftn rfft rfftn
    """,
}
_METHODS = """
    all any argmax argmin argsort cumprod cumsum diagonal dot max mean min prod repeat round
    searchsorted squeeze std sum swapaxes take trace var
"""


@lru_cache(maxsize=1024)
def equivalent_of(function: Callable[..., Any]) -> Any:
    """None if there is none. It goes by name, so that NumPy's submodules need not be imported."""
    module, name = function.__module__, function.__name__
    if name in _SAME.get(module, "").split():
        return getattr({"numpy": xp, "numpy.fft": fft, "numpy.linalg": linalg}[module], name)
    if module == "numpy":
        return getattr(Tensor, name) if name in _METHODS.split() else _ADAPTED.get(name)
    return _qr if (module, name) == ("numpy.linalg", "qr") else None


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return Tensor.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _diff(a: Any, n: Any = 1, axis: Any = -1, **ends: Any) -> Any:
    """For no difference at all NumPy leaves out the ends, and the standard does not."""
    return xp.diff(a, n, axis=axis, **ends) if n else xp.asarray(a)


def _einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    return xp.einsum(subscripts, *operands) if isinstance(subscripts, str) else NotImplemented


def _join_at_least(ndim: int, tup: Any) -> Tensor:
    arrays = [xp.asarray(array) for array in tup]
    arrays = [x if x.ndim >= ndim else x[(None,) * (ndim - x.ndim)] for x in arrays]
    return xp.concat(arrays, axis=1 if ndim == 1 and arrays[0].ndim > 1 else 0)


def _sort(a: Tensor, axis: int | None = -1, *, stable: bool | None = None) -> Tensor:
    return xp.sort(a.ravel() if axis is None else a, axis=axis or 0, stable=bool(stable))


def _unique(array: Tensor) -> Any:
    """NumPy's `unique` makes one value of all NaNs, and the standard's does not."""
    return xp.unique_values(array) if array.dtype.kind in "biu" else NotImplemented


def _where(condition: Any, *branches: Any) -> Any:
    """To NumPy, None is a branch like any other."""
    return NotImplemented if len(branches) == 1 else xp.where(condition, *map(as_operand, branches))


def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    flat = xp.reshape(arr, -1) if axis is None else arr
    return xp.take_along_axis(flat, indices, axis=axis or 0)


def _qr(a: Tensor, mode: Any = "reduced") -> Any:
    return linalg.qr(a, mode=mode) if mode in ("reduced", "complete") else NotImplemented


_ADAPTED: dict[str, Callable[..., Any]] = {
    "amax": TensorMethods.max,
    "amin": TensorMethods.min,
    "around": TensorMethods.round,
    "can_cast": can_cast,
    "clip": _clip,
    "concatenate": lambda arrays, axis=0: xp.concat(arrays, axis=axis),
    "copy": lambda a: xp.astype(a, a.dtype),
    "diff": _diff,
    "einsum": _einsum,
    "flip": lambda m, axis=None: xp.flip(m, axis=axis),
    "fliplr": lambda m: xp.flip(m, axis=1),
    "flipud": lambda m: xp.flip(m, axis=0),
    "hstack": partial(_join_at_least, 1),
    "iscomplexobj": lambda x: x.dtype.kind == "c",
    "isin": lambda element, test_elements, *, invert=False: xp.isin(
        xp.asarray(element), xp.asarray(test_elements), invert=invert
    ),
    "isrealobj": lambda x: x.dtype.kind != "c",
    "ndim": lambda a: a.ndim,
    "outer": lambda a, b: xp.reshape(a, (-1, 1)) * xp.reshape(b, (1, -1)),
    "ravel": lambda a: a.ravel(),
    "reshape": lambda a, shape, *, copy=None: a.reshape(shape, copy=copy),
    "result_type": result_type,
    "roll": lambda a, shift, axis=None: xp.roll(a, shift, axis=axis),
    "shape": lambda a: a.shape,
    "size": lambda a: a.size,
    "sort": _sort,
    "stack": lambda arrays, axis=0: xp.stack(arrays, axis=axis),
    "take_along_axis": _take_along_axis,
    "tensordot": lambda a, b, axes=2: xp.tensordot(a, b, axes=axes),
    "transpose": lambda a, axes=None: a.transpose(axes),
    "tril": lambda m, k=0: xp.tril(m, k=k) if m.ndim > 1 else NotImplemented,
    "triu": lambda m, k=0: xp.triu(m, k=k) if m.ndim > 1 else NotImplemented,
    "unique": _unique,
    "vstack": partial(_join_at_least, 2),
    "where": _where,
}
