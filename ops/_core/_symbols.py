"""What a traced tensor has instead of a value, and the errors for using it as if it had one."""

from collections.abc import Sequence
from typing import Any, Protocol

import attrs

from ..._base import Origin, user_line
from ..._ir import Op, Params, SizeExpr
from ..._queues import ambient

_ambient_now = ambient.get

open_traces: set["TraceFrame"] = set()
"""Those open on any thread. While it is empty, reading a tensor skips the check for a tracer."""


@attrs.define(eq=False)
class TraceFrame:
    """One run of a traced function, branch or loop body."""

    name: str
    is_open: bool = True


@attrs.define(eq=False)
class Symbol:
    """The source of a traced tensor."""

    slot: int
    scope: TraceFrame | None = None
    origin: Origin | None = None

    def __str__(self) -> str:
        place = "" if self.scope is None else f" in {self.scope.name}"
        return f"a tensor traced{place}" + (f" (made at {self.origin})" if self.origin else "")

    def misplaced(self) -> TypeError:
        return TypeError(
            f"{self} is used outside that trace, at {user_line()}, and has no value; "
            "return it, or assign it to a variable"
        )

    def unreadable(self) -> TypeError:
        if self.scope is not None and not self.scope.is_open:
            return self.misplaced()
        return TypeError(
            f"{user_line()} needs the value of {self}, which has none yet; branch with `eg.cond` "
            "or `eg.where`, loop with `eg.while_loop`, or pass a Python value instead"
        )


class FunctionTracer(Protocol):
    """What ops tell the interceptor that records a function. `_tracing` says what each does."""

    scope: TraceFrame
    outer: Any

    def symbol(self, tensor: Any) -> Symbol: ...
    def note_made(self, made: object) -> None: ...
    def has_made(self, made: object) -> bool: ...
    def note_read(self, tensor: Any) -> None: ...
    def note_custom_gradient(self, value: Any, operands: Sequence[Any]) -> Any: ...
    def before_assignment(self, tensor: Any) -> None: ...
    def write_variable(
        self, variable: Any, op: Op, operands: Sequence[Any], params: Params
    ) -> Any: ...
    def key_from(self, generator: Any) -> Any: ...


class SizeTracer(FunctionTracer, Protocol):
    """One whose trace serves many sizes."""

    depth: int
    reshaped: Any

    @property
    def is_current(self) -> bool: ...
    def encloses(self, tracer: Any) -> bool: ...
    def assume(self, condition: SizeExpr) -> None: ...
    def lengths_as_tensors(
        self, op: Op, operands: Sequence[Any], params: Params
    ) -> Sequence[Any]: ...


def current_tracer() -> FunctionTracer | None:
    """What records the function that is being traced here, if one is."""
    interceptors: Any = _ambient_now().interceptors
    return interceptors[0] if interceptors and hasattr(interceptors[0], "scope") else None
