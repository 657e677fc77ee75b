"""Inner loops: NumPy's own, and ours where NumPy exposes none. Each is found or compiled once."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import attrs
import numpy as np

from .._spec import DType

compiling = threading.Lock()
"""Held while Numba is imported or compiles, which neither `fork` nor exit may interrupt."""

_CAPSULE_NAME = b"numpy_1.24_ufunc_call_info"


class _CallInfo(ctypes.Structure):
    """What a capsule of that name holds, as the docstring of `ufunc._get_strided_loop` gives it."""

    _fields_ = (
        ("loop", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
        ("auxiliary", ctypes.c_void_p),
        ("needs_gil", ctypes.c_ubyte),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@attrs.frozen(eq=False)
class Loop:
    dtypes: tuple[DType, ...]  # of the operands, then the result
    pointers: tuple[int, int, int]  # function, context, auxiliary data
    owners: object  # keeps the pointers valid


@lru_cache(maxsize=2048)
def numpy_loop(ufunc: Any, dtypes: tuple[DType, ...]) -> Loop | None:
    """The loop that `ufunc` uses for operands of `dtypes`, unless it needs the GIL.

    Raises if NumPy's interface is not the one that we know.
    """
    resolved, capsule = ufunc._resolve_dtypes_and_context((*dtypes, None))
    ufunc._get_strided_loop(capsule)
    info = _CallInfo.from_address(_open_capsule(capsule, _CAPSULE_NAME))
    if info.needs_gil:
        return None
    return Loop(resolved, (info.loop, info.context, info.auxiliary or 0), (ufunc, capsule))


def is_compilable(*dtypes: DType) -> bool:
    """Whether our own loops cover these dtypes. Numba has no float16."""
    return all(dtype.kind in "biuf" and dtype.char not in "eg" for dtype in dtypes)


def compile_cached(compiler: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # Numba has nowhere to keep its cache
        return compiler()(function)


@cache  # there are only so many functions and dtypes
def own_loop(function: Callable[..., Any], dtypes: tuple[DType, ...], result: DType) -> Loop:
    """A loop that applies a function of scalars."""
    with compiling:
        import numba

        signature = numba.from_dtype(result)(*map(numba.from_dtype, dtypes))
        compiled = compile_cached(partial(numba.vectorize, [signature]), function)
    loop = numpy_loop(compiled.ufunc, dtypes)
    assert loop is not None
    return attrs.evolve(loop, owners=(loop, compiled))


def convert(value: Any) -> Any:
    return value


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


@cache
def outside_range_of(dtype: DType) -> Callable[[float], bool]:
    """Tells the floats that do not fit an integer dtype: each compiler converts those its way."""
    below, above = float(np.iinfo(dtype).min - 1), float(np.iinfo(dtype).max + 1)

    def outside(value: float) -> bool:
        return not ((value > below) & (value < above))

    return outside
