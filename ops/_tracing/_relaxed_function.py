"""Traced functions that serve many sizes: `input_signature`, `relax_shapes` and `TensorSpec`."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import attrs
import numpy as np

from ..._base import RLock, map_leaves, walk
from ..._ir import Spec, spec_of
from .._core import Tensor, TensorSpec
from .._graphs import Graph, Input, as_argument
from .._state import Variable
from ._function import Function, Invocation, Trace
from ._relaxing import RelaxedTracer

P = ParamSpec("P")
R = TypeVar("R")

_EXAMPLE_LENGTHS = (8, 2, 240)  # to trace at, when only specs are given


class _SpecSource(np.ndarray[Any, Any]):
    """The source of a tensor that stands for a `TensorSpec`."""

    free: tuple[int, ...]


class RelaxedFunction(Function[P, R]):
    """On meeting a new signature, it first tries the traces that differ from that only in sizes."""

    def __init__(
        self,
        python_function: Callable[P, R],
        signature: Sequence[Any] | None = None,
        relax_shapes: bool = False,
    ) -> None:
        super().__init__(python_function)
        self._signature, self._relax_shapes = signature, relax_shapes
        self._options = {"input_signature": signature, "relax_shapes": relax_shapes}
        # A trace lasts while it is cached for one of the sizes that it serves.
        self._general: weakref.WeakKeyDictionary[Trace, list[Any]] = weakref.WeakKeyDictionary()
        if signature is None:
            return
        if not isinstance(signature, list | tuple) or not all(
            type(leaf) is TensorSpec for _, leaf in walk(signature)
        ):
            raise TypeError(f"input_signature must be a list of TensorSpecs, not {signature!r}")
        self._parameters = inspect.signature(python_function)

    def _trace(
        self, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Graph:
        if not args and not kwargs and self._signature is not None:
            args = tuple(self._signature)
        errors = []
        for length in _EXAMPLE_LENGTHS:
            free: list[int] = []

            def stand_in(leaf: Any, length: int = length, free: list[int] = free) -> Any:
                if type(leaf) is not TensorSpec:
                    return leaf
                free += leaf.free
                source = _SpecSource(0)
                source.free = leaf.free
                shape = tuple([length if n is None else n for n in leaf.shape])
                spec = spec_of(shape, leaf.dtype)
                # With free axes, a copy of the interned spec keeps it from matching a real call.
                return Tensor(source, attrs.evolve(spec) if leaf.free else spec)

            try:
                return self._find(bound, *map_leaves(stand_in, (args, kwargs)))[0].graph
            except (ValueError, IndexError) as error:
                if not free:
                    raise
                errors.append(error)
        errors[0].add_note(
            f"None stood for {_EXAMPLE_LENGTHS[0]}; to trace at other lengths, give the function "
            "an input_signature and pass `trace` tensors"
        )
        raise errors[0]

    def _find(
        self, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Trace, list[Tensor], list[Any]]:
        if (signature := self._signature) is not None:
            if len(args) < len(signature):
                given = self._parameters.bind(*bound, *args, **kwargs)
                given.apply_defaults()
                args, kwargs = given.args[len(bound) :], given.kwargs
            if len(args) < len(signature):
                raise TypeError(
                    f"{self._name} needs the {len(signature)} arguments of its signature"
                )
            pairs = enumerate(zip(signature, args, strict=False))
            admitted = [self._admit(spec, value, f"argument {at}") for at, (spec, value) in pairs]
            args = (*admitted, *args[len(signature) :])
        return super()._find(bound, args, kwargs)

    def _admit(self, spec: Any, value: Any, name: str) -> Any:
        if type(spec) is TensorSpec:
            return as_argument(value, spec, self._name, name)
        leaves = dict(walk(value))
        paths = [".".join(map(str, path)) for path in leaves]
        if list(leaves) != [path for path, _ in walk(spec)]:
            raise TypeError(f"{self._name} takes {spec} as {name}, not a nest of {paths}")
        admitted = (
            self._admit(x, leaves[path], f"{name}.{text}")
            for (path, x), text in zip(walk(spec), paths, strict=True)
        )
        return map_leaves(lambda _: next(admitted), value)

    def _free_axes(
        self, args: tuple[Any, ...], tensors: Sequence[Tensor]
    ) -> dict[int, tuple[int, ...]]:
        """By a tensor's place among `tensors`."""
        declared = zip(walk(self._signature or ()), walk(args), strict=False)
        specs = iter([spec for (_, spec), (_, leaf) in declared if not isinstance(leaf, Variable)])
        free = {}
        for at, tensor in enumerate(tensors):
            if type(tensor) is Tensor:
                spec = next(specs, None)
                if type(tensor._source) is _SpecSource:
                    free[at] = tensor._source.free
                elif spec is not None:
                    free[at] = spec.free
                elif self._relax_shapes:
                    free[at] = tuple(range(tensor.ndim))
        return free

    def _record(self, call: Invocation) -> tuple[Trace, str | None]:
        free = self._free_axes(call.args, call.tensors)
        if not any(free.values()):
            return super()._record(call)
        plain = [at for at, tensor in enumerate(call.tensors) if type(tensor) is Tensor]
        axes = [free.get(at, ()) for at in plain]
        general = _without_sizes(call.key, iter(axes))
        arguments = [x for x in call.tensors if not any(x is each for each in call.captured)]
        # One lock for all sizes, so that threads with other sizes share a trace.
        with self._locks.setdefault((os.getpid(),), RLock()):
            serving = (
                trace
                for trace, old in list(self._general.items())
                if old == general
                and trace.holds_for(call.roots)
                and _serves(trace.graph, arguments)
            )
            if (trace := next(serving, None)) is not None:
                self._note_reuse(trace, call.key)
                return trace, None
            trace, why_single_use = self._run(RelaxedTracer(self._name), call, axes)
            if why_single_use is None:
                self._general[trace] = general
        return trace, why_single_use


def _without_sizes(key: tuple[Any, ...], axes: Iterator[tuple[int, ...]]) -> list[Any]:
    """A signature without the layouts of its tensors, or their lengths along `axes`."""
    parts = list(key)
    for at, part in enumerate(key):
        if type(part) is Spec and key[at - 1] is not Variable:
            parts[at] = Input(part, free=next(axes)).declared, part.device
    return parts


def _serves(graph: Graph, arguments: Sequence[Tensor]) -> bool:
    try:
        graph.calls(graph._fed_specs(tensor._spec for tensor in arguments))
    except Exception:
        return False  # tracing again finds another way, or raises at the line
    return True
