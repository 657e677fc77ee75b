"""Derivatives of functions: `grad`, `value_and_grad`, `vjp` and `jvp`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .. import ops
from .._base import map_leaves
from ..ops._core import Tensor
from ._core import isolated
from ._forward import ForwardAccumulator
from ._tape import GradientTape, Unconnected, check_differentiable, check_unconnected


def _argument(value: Any) -> Tensor:
    tensor = ops.asarray(value)
    check_differentiable(tensor, "an argument to differentiate by")
    return isolated(tensor)


def value_and_grad(
    function: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    unconnected: Unconnected = "error",
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives what `function` gives, which is a real scalar, and its gradient.

    Args:
        argnums: The position of the argument to differentiate by, which may be nested; or several
            positions, for a tuple of gradients.
        has_aux: `function` gives a pair, of which only the first is differentiated.
        unconnected: What to give for an argument that the result does not depend on.
    """
    check_unconnected(unconnected)
    several = isinstance(argnums, Sequence)
    positions = list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))

    @functools.wraps(function)
    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= at < len(args) for at in positions):
            raise TypeError(f"argnums is {argnums}, but {len(args)} arguments came by position")
        chosen = {at % len(args): map_leaves(_argument, args[at]) for at in positions}
        sources = tuple([chosen[at % len(args)] for at in positions])
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            # The function gets containers of its own, since it may change them.
            given = [_relisted(chosen[at]) if at in chosen else x for at, x in enumerate(args)]
            result = function(*given, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("with has_aux=True the function must return (value, aux)")
            value = _scalar(result[0] if has_aux else result)
        wanted = sources if several else sources[0]
        return result, tape.gradient(value, wanted, unconnected=unconnected)

    return evaluate


def _relisted(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf, tree)


def _scalar(result: Any) -> Tensor:
    value = None if result is None or isinstance(result, tuple | list | dict) else result
    value = value if value is None else ops.asarray(value)
    if value is None or value.ndim or value.dtype.kind != "f":
        got = type(result).__name__ if value is None else value._spec
        raise TypeError(f"grad needs a function that gives a real scalar, not {got}; use `vjp`")
    return value


def grad(
    function: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    unconnected: Unconnected = "error",
) -> Callable[..., Any]:
    """`value_and_grad`, without the value. With `has_aux` it gives `(gradient, aux)`."""
    both = value_and_grad(function, argnums, has_aux=has_aux, unconnected=unconnected)

    @functools.wraps(function)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        result, gradient = both(*args, **kwargs)
        return (gradient, result[1]) if has_aux else gradient

    return evaluate


def vjp(
    function: Callable[..., Any], /, *primals: Any, unconnected: Unconnected = "error"
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`function(*primals)`, and a function from a gradient of that to one for each primal.

    The second can be called any number of times.
    """
    check_unconnected(unconnected)
    sources = map_leaves(_argument, primals)
    with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(sources)
        result = map_leaves(ops.asarray, function(*_relisted(sources)))
    targets = map_leaves(tape._tape.value_of, result)  # the caller may write to the result

    def pull_back(output_gradients: Any) -> tuple[Any, ...]:
        return tape.gradient(targets, sources, output_gradients, unconnected=unconnected)  # type: ignore[no-any-return]

    return result, pull_back


def jvp(
    function: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    unconnected: Unconnected = "error",
) -> tuple[Any, Any]:
    """`function(*primals)`, and how fast it changes as the primals move along `tangents`."""
    if not isinstance(primals, tuple | list):
        raise TypeError("jvp takes a tuple of primals and one of tangents, as in `(x,), (v,)`")
    sources = map_leaves(_argument, primals)
    with ForwardAccumulator(sources, tangents) as accumulator:
        result = map_leaves(ops.asarray, function(*sources))
    return result, accumulator.jvp(result, unconnected=unconnected)
