"""Inner loops, and how to find NumPy's own."""

import ctypes
from functools import lru_cache
from typing import Any

import attrs

from ..._compiler import name_of
from ..._ir import DType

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
    dtypes: tuple[DType, ...]  # of the operands, then the results
    pointers: tuple[int, int, int]  # function, context, auxiliary data
    owners: object  # keeps the pointers valid
    can_fail: bool = False  # on some values, and then the table is given up
    results: int = 1
    steps: tuple[int | None, ...] = ()  # where it assumes one, the step that it must be given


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
    pointers = info.loop, info.context, info.auxiliary or 0
    can_fail = name_of(ufunc) in ("", "erf")  # SciPy's raise under its own `errstate`
    return Loop(resolved, pointers, (ufunc, capsule), can_fail)


def is_compilable(*dtypes: DType) -> bool:
    """Whether our own loops cover these dtypes."""
    return all(dtype.kind in "biuf" and dtype.char not in "eg" for dtype in dtypes)
