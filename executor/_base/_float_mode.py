"""The processor's floating-point mode, which belongs to each thread. Any thread runs this.

A library may make its thread flush subnormal numbers to zero, or round another way. Ops always run
in the default mode, or a result would depend on which thread happened to compute it.
"""

import ctypes
import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

TINY, ONE = math.ulp(0.0), 1.0
ROUNDS_UP, ROUNDS_DOWN = 0.75 * sys.float_info.epsilon, 0.25 * sys.float_info.epsilon
_ENVIRONMENT_BYTES = 256  # more than any `fenv_t`


def is_default_mode() -> bool:
    return TINY + TINY > 0.0 and ONE + ROUNDS_UP > ONE + ROUNDS_DOWN


@cache
def _c_library() -> Any:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _present_environment() -> Any:
    environment = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _c_library().fegetenv(environment)
    return environment


# Linux's C libraries spell `FE_DFL_ENV` as -1. Elsewhere, the mode at import has to stand for it.
_DEFAULT = ctypes.c_void_p(-1) if sys.platform == "linux" else _present_environment()


def in_default_mode(function: Callable[..., T], *arguments: Any) -> T:
    if is_default_mode():
        return function(*arguments)
    own = _present_environment()
    try:
        _c_library().fesetenv(_DEFAULT)
        return function(*arguments)
    finally:
        _c_library().fesetenv(own)
