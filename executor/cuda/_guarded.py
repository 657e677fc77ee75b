"""CuPy's arrays for an op's NumPy reference to run on, as far as CuPy gives what NumPy would.

Whatever is not listed here raises, and so does what CuPy would get wrong in silence, such as an
index out of range. The op then runs on the host, which gives NumPy's result or NumPy's error.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cupy
import cupyx
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class NeedsHost(Exception):
    """CuPy cannot be trusted with this."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UFUNCS = _names(
    """add subtract multiply equal not_equal less less_equal greater greater_equal invert
    bitwise_and bitwise_or"""
)
_PLAIN = _names(
    """all any astype broadcast_to concatenate conj copy cumulative_prod cumulative_sum diagonal
    empty_like fill flip imag pad real repeat swapaxes transpose where zeros_like"""
)
# CuPy has its own ideas of where NaN and complex numbers sort, and takes tiny numbers for zero.
_ORDERING = _names("argmax argmin isin min nonzero unique")
_LINALG = _names("det eigh eigvalsh inv qr slogdet solve svd")
_FFT = _names("fft ifft rfft irfft")


class Guarded(NDArrayOperatorsMixin):
    def __init__(self, array: Any) -> None:
        self.array = array

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "itemsize", "strides", "flags"):
            return getattr(self.array, name)
        if name.startswith("_") or not hasattr(cupy.ndarray, name):
            raise AttributeError(name)
        return partial(_call, name, getattr(cupy.ndarray, name), self)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise NeedsHost("a NumPy array is needed")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        module = {"numpy": cupy, "numpy.linalg": cupy.linalg, "numpy.fft": cupy.fft}
        name = function.__name__
        return _call(name, getattr(module[function.__module__], name, None), *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if ufunc is np.add and method == "at" and type(inputs[0]) is Guarded:
            return _scatter(inputs[0].array, inputs[1], inputs[2], "x[at] + value")
        if method != "__call__" or name not in _UFUNCS or getattr(np, name) is not ufunc:
            raise NeedsHost(name)
        if any(type(out) is not Guarded for out in kwargs.get("out", ())):
            raise NeedsHost("a NumPy array is written to")
        options = {key: _bare(x[0] if key == "out" else x) for key, x in kwargs.items()}
        return _guard(getattr(cupy, name)(*_bare(inputs), **options))

    def __len__(self) -> int:
        return len(self.array)

    def __bool__(self) -> bool:
        return bool(self.array)

    def __index__(self) -> int:
        if self.array.ndim or self.array.dtype.kind not in "iu":
            raise TypeError("it is no integer")
        return int(self.array)

    def __getitem__(self, key: Any) -> Any:
        return Guarded(self.array[_checked(self.array.shape, key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        items = _checked(self.array.shape, key)
        if any(isinstance(item, cupy.ndarray) for item in items):
            _scatter(self.array, key, value, "value")
        else:
            self.array[items] = _bare(value)


def _bare(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_bare, value))
    if type(value) is np.ndarray:
        return cupy.asarray(value)
    return value.array if type(value) is Guarded else value


def _guard(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_guard, value))
    return Guarded(value) if isinstance(value, cupy.ndarray) else value


def _call(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _bare(args), {key: _bare(value) for key, value in kwargs.items()}
    if name in _ORDERING:
        _require_order(*args)
    elif name in _LINALG:
        function = partial(_linalg, function)
    elif name in _FFT:
        function = partial(_fft, function)
    elif name in _ADAPTED:
        function = _ADAPTED[name]
    elif name not in _PLAIN:
        raise NeedsHost(name)
    return _guard(function(*args, **kwargs))


def _require_order(*values: Any) -> None:
    for x in values:
        kind = x.dtype.kind if isinstance(x, cupy.ndarray) else None
        if kind == "c" or (kind == "f" and cupy.isnan(x).any()):
            raise NeedsHost("NaN or complex numbers are compared")
        if kind == "f" and x.itemsize == 4:
            unsigned = x.view(np.uint32) << 1
            if ((unsigned > 0) & (unsigned < 2**24)).any():
                raise NeedsHost("subnormal numbers are compared")


def _checked(shape: tuple[int, ...], key: Any) -> tuple[Any, ...]:
    """A key for CuPy, which would wrap an index that is out of range."""
    items = [
        item.item() if type(item) is np.ndarray and not item.ndim else _bare(item)
        for item in (key if type(key) is tuple else (key,))
    ]

    def axes(item: Any) -> int:
        if isinstance(item, cupy.ndarray) and item.dtype.kind == "b":
            return int(item.ndim)
        return not (item is None or item is ... or type(item) is bool)

    axis, used = 0, sum(map(axes, items))
    for at, item in enumerate(items):
        if isinstance(item, cupy.ndarray) and item.dtype.kind != "b":
            if item.size and not -shape[axis] <= int(item.min()) <= int(item.max()) < shape[axis]:
                raise NeedsHost("an index is out of range")
            items[at] = item.astype(np.int64, copy=False)
        elif type(item) is bool or (isinstance(item, cupy.ndarray) and not item.ndim):
            raise NeedsHost("a mask has no axes")
        elif type(item) is int and not -shape[axis] <= item < shape[axis]:
            raise NeedsHost("an index is out of range")
        axis += len(shape) - used if item is ... else axes(item)
    return tuple(items)


def _scatter(x: Any, key: Any, values: Any, update: str) -> None:
    """Write in NumPy's order. With CuPy's atomics, timing would decide among repeated indices."""
    places = cupy.arange(x.size).reshape(x.shape)[_checked(x.shape, key)]
    values = cupy.broadcast_to(cupy.asarray(_bare(values)), places.shape).ravel()
    if places.size:
        order = places.ravel().argsort()
        arguments = places.ravel()[order], values[order].astype(x.dtype, copy=False), places.size
        _scatter_kernel(update)(*arguments, x, size=places.size)


@cache
def _scatter_kernel(update: str) -> Any:
    body = f"""
        long long at = places[i];
        if (i == 0 || places[i - 1] != at)
            for (long long k = i; k < count && places[k] == at; k++) {{
                T value = values[k];
                x[at] = {update};
            }}
    """
    operands = "raw int64 places, raw T values, int64 count"
    return cupy.ElementwiseKernel(operands, "raw T x", body, "eagerly_scatter")


def _linalg(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What is singular or not finite is left to NumPy, which knows when that is an error."""

    def require_finite(values: Any) -> None:
        for x in values:
            if isinstance(x, cupy.ndarray) and not (x.size and cupy.isfinite(x).all()):
                raise NeedsHost("a matrix is empty or not finite")

    require_finite(args)
    with cupyx.errstate(linalg="raise"):
        results = function(*args, **kwargs)
    require_finite(results if isinstance(results, tuple) else [results])
    return results


def _fft(function: Callable[..., Any], x: Any, n: int | None, axis: int, norm: str) -> Any:
    if function is cupy.fft.irfft and x.dtype.kind == "c":
        # cuFFT needs these imaginary parts to be zero, and NumPy ignores them.
        x, length = x.copy(), n or 2 * (x.shape[axis] - 1)
        imaginary = x.imag.swapaxes(0, axis)
        imaginary[0] = 0
        if length % 2 == 0:
            imaginary[length // 2 : length // 2 + 1] = 0
    result = function(x, n, axis, norm)
    # A thread's plans share their scratch memory, and its next call may be on another stream.
    cupy.cuda.get_current_stream().synchronize()
    return result


def _argsort(x: Any, axis: int = -1, *, stable: bool = True) -> Any:
    _require_order(x)
    return x.argsort(axis)  # which is always stable


def _cholesky(x: Any, *, upper: bool) -> Any:
    if upper:
        return _cholesky(x.conj().swapaxes(-1, -2), upper=False).conj().swapaxes(-1, -2)
    return _linalg(cupy.linalg.cholesky, x)


def _count_nonzero(x: Any, axis: Any, *, keepdims: bool) -> Any:
    _require_order(x)
    return (x != 0).sum(axis, np.intp, keepdims=keepdims)


def _partition(x: Any, at: int) -> Any:
    _require_order(x)
    return cupy.sort(x)


def _searchsorted(x: Any, values: Any, side: str, sorter: Any) -> Any:
    _require_order(x, values)
    dtype = np.result_type(x.dtype, values.dtype)
    x = x if sorter is None else x[_checked(x.shape, sorter)]
    if sorter is not None and sorter.size and sorter.min() < 0:
        raise NeedsHost("a sorter is negative")
    return cupy.searchsorted(x.astype(dtype, copy=False), values.astype(dtype, copy=False), side)


def _take(x: Any, indices: Any, axis: int) -> Any:
    return x.take(*_checked(x.shape[axis:], indices), axis)


def _take_along_axis(x: Any, indices: Any, axis: int) -> Any:
    return cupy.take_along_axis(x, *_checked((x.shape[axis],), indices), axis)


def _reshape(x: Any, shape: Any, copy: bool | None = None) -> Any:
    result = x.reshape(shape)
    if copy is False and result.data.ptr != x.data.ptr:
        raise NeedsHost("reshape made a copy")
    return result


def _view(x: Any, dtype: Any) -> Any:
    result = x.view(dtype)
    if any(nbytes % result.itemsize for nbytes in (result.data.ptr, *result.strides)):
        raise NeedsHost("a view is not aligned")
    return result


_ADAPTED: dict[str, Callable[..., Any]] = {
    "argsort": _argsort,
    "cholesky": _cholesky,
    "count_nonzero": _count_nonzero,
    "max": lambda x, initial: cupy.maximum(x.max(), initial),
    "partition": _partition,
    "reshape": _reshape,
    "searchsorted": _searchsorted,
    "svdvals": lambda x: _linalg(cupy.linalg.svd, x, compute_uv=False),
    "take": _take,
    "take_along_axis": _take_along_axis,
    "view": _view,
}
