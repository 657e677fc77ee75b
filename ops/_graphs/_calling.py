"""Checking the arguments of a call to a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._array import asarray, numbers_fit
from .._core import Tensor, TensorSpec, brought_to, scopes
from .._state import Variable
from ._graph import Graph
from ._routine import Routine


def as_argument(value: Any, wanted: TensorSpec, owner: str, name: str) -> Tensor:
    """A tensor or variable that `wanted` admits. Only Python's numbers and lists are converted."""
    if not isinstance(value, Tensor):
        value = asarray(value) if hasattr(value, "dtype") else _from_python(value, wanted)
    if type(value) is Tensor:
        value._current()
        if not value._spec.known and not value._is_traced():
            value._known_spec()
    if not wanted.admits(value._spec):
        kind = ValueError if value.dtype == wanted.dtype else TypeError
        raise kind(f"{owner} takes {wanted} as {name}, not {value._spec}")
    return value  # type: ignore[no-any-return]


def as_arguments(
    owner: str, wanted: Mapping[str, TensorSpec], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Tensor]:
    """`as_argument` for each of `wanted`, which may be given by position or by name."""
    names = list(wanted)
    if len(args) > len(names) or set(names[len(args) :]) != set(kwargs):
        raise TypeError(
            f"{owner} takes the arguments {names}, and was given {len(args)} by position"
            + f" and {list(kwargs)} by name" * bool(kwargs)
        )
    given = dict(zip(names, args, strict=False), **kwargs)
    return [as_argument(given[name], wanted[name], owner, name) for name in names]


def _from_python(value: Any, wanted: TensorSpec) -> Tensor:
    plain = asarray(value)
    return asarray(value, dtype=wanted.dtype) if numbers_fit(plain, wanted.dtype) else plain


class Caller:
    """Checks the arguments of a call to a graph, and makes the call."""

    def __init__(self, graph: Graph) -> None:
        self._name, self._arguments = graph.name, graph.arguments
        self._written = {graph.name_of(effect.target) for effect in graph.effects}
        self._variables = list(graph.variables.values())
        self._routine = Routine(graph)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Tensor]:
        tensors = as_arguments(self._name, self._arguments, args, kwargs)
        variables = self._variables + [x for x in tensors if isinstance(x, Variable)]
        if len(set(variables)) < len(variables):
            raise ValueError(f"{self._name} would get one variable twice; trace it for that case")
        for name, tensor in zip(self._arguments, tensors, strict=True):
            if name in self._written and not isinstance(tensor, Variable):
                raise TypeError(f"{self._name} writes to {name}, so that must be a variable")
        for scope in scopes():  # the steps follow their operands there
            tensors = [
                x if isinstance(x, Variable) else brought_to(scope.device, self._routine.op, [x])[0]
                for x in tensors
            ]
        return self._routine(tensors)
