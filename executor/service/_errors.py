"""Exceptions as plain data, and back. Nothing is imported on a peer's word."""

import sys
from contextlib import suppress

from .._base import add_note
from ._messages import Failed

_MAX_TEXT, _MAX_NOTES = 8192, 16


def describe(error: BaseException) -> Failed:
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
    is_key = type(error) is KeyError and len(error.args) == 1  # whose `str` adds quotes
    text = str(error.args[0] if is_key else error) if kinds else repr(error)
    notes = getattr(error, "__notes__", [])[:_MAX_NOTES]
    names = [(kind.__module__, kind.__name__) for kind in kinds]
    return Failed(names, _sendable(text), [_sendable(str(note)) for note in notes])


def _sendable(text: str) -> str:
    return text[:_MAX_TEXT].encode(errors="backslashreplace").decode()


def rebuild(failed: Failed, where: str) -> Exception:
    """An exception of the same class, or of its nearest base that this process has."""
    error: Exception = RuntimeError(failed.message)
    for module, name in failed.types:
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with suppress(Exception):  # it needs more than a message
                error = kind(failed.message)
                break
    for note in (*failed.notes, f"raised on {where}"):
        add_note(error, note)
    return error
