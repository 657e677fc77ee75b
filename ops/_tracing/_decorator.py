"""`function`, which chooses between tracing for each size and for all sizes."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, overload

from ..._base import extend
from ._function import Function, P, R
from ._relaxed_function import RelaxedFunction

__all__ = ["function"]


@overload
def function(
    python_function: Callable[P, R],
    /,
    *,
    input_signature: Sequence[Any] | None = None,
    relax_shapes: bool = False,
) -> Function[P, R]: ...


@overload
def function(
    *, input_signature: Sequence[Any] | None = None, relax_shapes: bool = False
) -> Callable[[Callable[P, R]], Function[P, R]]: ...


def function(
    python_function: Callable[P, R] | None = None,
    /,
    *,
    input_signature: Sequence[Any] | None = None,
    relax_shapes: bool = False,
) -> Any:
    """Trace a function of tensors once for each signature, and submit each call as one node.

    The signature is the shape, dtype and layout of each tensor among the arguments, and the type
    and value of all else. The Python code runs only when a signature is new, or when a global, a
    cell or an attribute that it reads has changed.

    Args:
        input_signature: A `TensorSpec`, or a nest of them, for each of the first arguments. One
            trace serves all lengths where it has None, and other tensors are refused.
        relax_shapes: One trace serves all lengths of every tensor among the arguments.
    """
    if python_function is None:
        options: dict[str, Any] = {"input_signature": input_signature, "relax_shapes": relax_shapes}
        return functools.partial(function, **options)
    if not callable(python_function):
        raise TypeError(f"only a callable can be traced, not {type(python_function).__name__}")
    if input_signature is None and not relax_shapes:
        return Function(python_function)
    return RelaxedFunction(python_function, input_signature, relax_shapes)


@extend(Function)
class Remaking:
    def _relaxed(self: Any) -> RelaxedFunction[Any, Any]:
        return RelaxedFunction(self.python_function)

    def __reduce__(self: Any) -> Any:
        """By its name if it has taken the original's, and otherwise as that; never with traces."""
        name = getattr(self, "__qualname__", "")
        with suppress(AttributeError, KeyError):
            if attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return functools.partial(function, **self._options), (self.python_function,)
