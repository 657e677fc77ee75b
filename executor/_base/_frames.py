"""Finding the user's line on a stack that has eagerly's frames in it. Any thread runs this."""

import os
import sys
import warnings
from functools import cache
from types import FrameType

from ._status import Origin

OUR_PACKAGES: set[str] = set()
"""Filled in once `eagerly` is imported. Its tools count as users."""

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def user_frame(top: FrameType | None = None) -> FrameType:
    """The innermost frame that is not eagerly's, on this thread's stack or from `top` outwards."""
    frame = top or sys._getframe(1)
    while frame.f_globals.get("__package__") in OUR_PACKAGES and (outer := frame.f_back):
        frame = outer
    return frame


@cache
def is_library(module: str) -> bool:
    """Whether a module is part of Python, eagerly or NumPy's stack, and so not the user's."""
    top = module.partition(".")[0]
    if top in ("eagerly", "numpy", "scipy", "array_api_compat"):
        return True
    file = getattr(sys.modules.get(top), "__file__", None)  # a user's module may take such a name
    return top in sys.stdlib_module_names and (file is None or file.startswith(_STANDARD_LIBRARY))


def line_outside_libraries() -> Origin:
    """The innermost line on the stack that is the user's own, and not NumPy's or SciPy's."""
    frame = user_frame()
    while is_library(frame.f_globals.get("__name__") or "") and frame.f_back:
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)


def user_line() -> Origin:
    """The innermost line on the stack that is not eagerly's."""
    frame = user_frame()
    return Origin(frame.f_code.co_filename, frame.f_lineno)


def warn_user(message: str, category: type[Warning]) -> None:
    """Warn at the innermost line that is not eagerly's."""
    frame, level = sys._getframe(), 1
    while frame.f_globals.get("__package__") in OUR_PACKAGES and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
