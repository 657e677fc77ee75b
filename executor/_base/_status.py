"""How a node ended: codes, statuses and the errors that eagerly itself raises."""

import enum
from contextlib import suppress
from types import CodeType

import attrs


class Code(enum.IntEnum):
    """Status codes, with gRPC's names and numbers."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class CancelledError(Exception):
    """The node, or one that it depends on, was cancelled before it started."""


class AbortedError(Exception):
    """The node was skipped, because its client had a failure that was not yet delivered."""


class QueueFullError(Exception):
    """The executor had no room, and the scope said not to block."""


class ClosedError(RuntimeError):
    """The executor is closed and takes no more work."""


class DeadlockError(RuntimeError):
    """The wait could never end."""


def add_note(exception: BaseException, text: str) -> None:
    with suppress(AttributeError):  # a frozen exception takes no notes
        exception.add_note(text)


_CODES: dict[type[BaseException], Code] = {
    CancelledError: Code.CANCELLED,
    AbortedError: Code.ABORTED,
    QueueFullError: Code.RESOURCE_EXHAUSTED,
    ClosedError: Code.FAILED_PRECONDITION,
    DeadlockError: Code.FAILED_PRECONDITION,
    ArithmeticError: Code.INVALID_ARGUMENT,
    TypeError: Code.INVALID_ARGUMENT,
    ValueError: Code.INVALID_ARGUMENT,
    IndexError: Code.OUT_OF_RANGE,
    KeyError: Code.NOT_FOUND,
    FileNotFoundError: Code.NOT_FOUND,
    FileExistsError: Code.ALREADY_EXISTS,
    PermissionError: Code.PERMISSION_DENIED,
    MemoryError: Code.RESOURCE_EXHAUSTED,
    TimeoutError: Code.DEADLINE_EXCEEDED,
    NotImplementedError: Code.UNIMPLEMENTED,
    ConnectionError: Code.UNAVAILABLE,
}


@attrs.frozen
class Origin:
    """The line that submitted a node."""

    filename: str
    lineno: int

    @classmethod
    def at(cls, code: CodeType, offset: int) -> "Origin":
        """The line of a bytecode offset. Submitting notes only the offset, which is cheaper."""
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        return cls(code.co_filename, next(lines, None) or code.co_firstlineno)

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"


@attrs.frozen
class Status:
    """A snapshot of what went wrong, if anything has so far."""

    code: Code = Code.OK
    message: str = ""
    op: str | None = None
    origin: Origin | None = None
    exception: BaseException | None = None

    @property
    def ok(self) -> bool:
        return self.code is Code.OK

    @classmethod
    def of(cls, exception: BaseException, op: str, origin: Origin) -> "Status":
        codes = (_CODES[base] for base in type(exception).__mro__ if base in _CODES)
        return cls(next(codes, Code.UNKNOWN), str(exception), op, origin, exception)


OK = Status()
