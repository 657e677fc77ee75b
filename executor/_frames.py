"""Finding the user's line on a stack that has eagerly's frames in it. Any thread runs this."""

import sys
import warnings
from types import FrameType

from ._status import Origin

OUR_PACKAGES = frozenset({"eagerly", "eagerly.ops", "eagerly.gradients"})


def user_frame(top: FrameType | None = None) -> FrameType:
    """The innermost frame that is not eagerly's, on this thread's stack or from `top` outwards."""
    frame = top or sys._getframe(1)
    while frame.f_globals.get("__package__") in OUR_PACKAGES and (outer := frame.f_back):
        frame = outer
    return frame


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
