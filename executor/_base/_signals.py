"""Telling an op's own error from one that interrupted it, which belongs to the caller."""

import signal
from traceback import walk_tb
from typing import Any

from ._frames import OUR_PACKAGES


def is_interrupt(error: BaseException) -> bool:
    """Whether `error` is Ctrl-C or the like, or comes from a signal's handler, as a timeout may."""
    if not isinstance(error, Exception):
        return True
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    codes = {
        each.f_code for each in frames if each.f_globals.get("__package__") not in OUR_PACKAGES
    }
    handlers = map(signal.getsignal, signal.valid_signals() if codes else ())
    return any(_code_of(handler) in codes for handler in handlers if callable(handler))


def _code_of(handler: Any) -> object:
    handler = getattr(handler, "func", handler)  # a `partial`
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
