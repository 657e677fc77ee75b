"""What a traced tensor has instead of a value, and the errors for using it as if it had one."""

from typing import TYPE_CHECKING, Any

import attrs

from .._ambient import ambient
from .._frames import user_line
from .._status import Origin

if TYPE_CHECKING:
    from ._recording import GraphTracer

_ambient_now = ambient.get

open_traces: set["Scope"] = set()
"""On any thread. While there is none, a read need not ask whether it is being traced."""


@attrs.define(eq=False)
class Scope:
    """One run of a traced function, branch or loop body."""

    name: str
    is_open: bool = True


@attrs.define(eq=False)
class Symbol:
    """The source of a traced tensor."""

    slot: int
    scope: Scope | None = None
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


def current_tracer() -> "GraphTracer | None":
    """What records the function that is being traced here, if one is."""
    interceptors: Any = _ambient_now().interceptors
    return interceptors[0] if interceptors and hasattr(interceptors[0], "scope") else None
