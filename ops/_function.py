"""`function`: tracing a Python function once for each signature, and calling the traces."""

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import attrs
import numpy as np

from .. import ops
from .._ambient import ambient
from .._handle import Handle
from ._device import placement
from ._graph import Graph
from ._graph_passes import optimize
from ._lengths import fixed
from ._recording import GraphTracer
from ._routine import Routine
from ._signatures import Identity, describe, identity, map_nest, walk
from ._symbols import Symbol, current_tracer
from ._tensor import Tensor
from ._tensor_spec import TensorSpec
from ._variable import Variable, Write

__all__ = ["function"]

P = ParamSpec("P")
R = TypeVar("R")

MAX_TRACES = 128  # for each function

_ambient_now = ambient.get


@attrs.frozen
class _Hole:
    """Where a result has an output, a write's handle, or a variable that was an argument."""

    kind: type
    index: int


class Trace:
    """One run of a function's Python code, as something to call."""

    def __init__(self, tracer: GraphTracer, run: Callable[[], Any], given: Sequence[Any] = ()):
        """`given` are the tracer's arguments."""
        outputs: list[int] = []

        def take_out(leaf: Any) -> Any:
            if isinstance(leaf, Variable):
                places = (_Hole(Variable, at) for at, each in enumerate(given) if each is leaf)
                return next(places, leaf)
            if type(leaf) is Tensor:
                leaf._current()
                outputs.append(tracer.symbol(leaf).slot)
            elif type(leaf) is Write and type(leaf._source) is Symbol:
                outputs.append(tracer.symbol(Tensor(leaf._source, None)).slot)  # type: ignore[arg-type]
            elif isinstance(leaf, Handle | np.ndarray) or any(
                isinstance(each, Tensor) and type(each._source) is Symbol
                for each in getattr(leaf, "__dict__", {}).values()
            ):
                raise TypeError(
                    f"{tracer.scope.name} cannot return a {type(leaf).__name__} from a trace; "
                    "return tensors, in lists, tuples, dicts or dataclasses"
                )
            else:
                return fixed(leaf)
            return _Hole(type(leaf), len(outputs) - 1)

        with tracer.recording():
            self._result = map_nest(take_out, run())
        self._is_one_tensor = type(self._result) is _Hole and self._result == _Hole(Tensor, 0)
        self.graph = optimize(tracer.graph(tuple(outputs)))
        self.variables = {x.source for x in self.graph.inputs if isinstance(x.source, Variable)}
        self.has_custom_gradient = tracer.has_custom_gradient
        self.watches: list[object] = []  # drop it from its cache when an object in its key dies
        self._routine = Routine(self.graph)

    def __call__(self, arguments: Sequence[Tensor]) -> Any:
        outputs = self._routine(arguments)
        if self._is_one_tensor:
            return outputs[0]

        def fill(leaf: Any) -> Any:
            if type(leaf) is not _Hole:
                return leaf
            if leaf.kind is Write:
                write = Write()
                write._source = outputs[leaf.index]._source
                return write
            return (outputs if leaf.kind is Tensor else arguments)[leaf.index]

        return map_nest(fill, self._result)


class Function(Generic[P, R]):
    """What `function` gives. `python_function` is the original."""

    def __init__(self, python_function: Callable[P, R]) -> None:
        lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(test(python_function) for test in lazy):
            raise TypeError("a coroutine or generator function cannot be traced; trace its steps")
        functools.update_wrapper(self, python_function, updated=())
        self.python_function = python_function
        self._name = getattr(python_function, "__name__", type(python_function).__name__)
        self._traces: dict[tuple[Any, ...], Trace] = {}  # oldest first
        self._turns: dict[tuple[Any, ...], threading.RLock] = {}  # so that one thread traces a key

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call((), args, kwargs)  # type: ignore[no-any-return]

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph that a call with these arguments would run. A `TensorSpec` may be one."""
        return self._trace((), args, kwargs)

    def _trace(
        self, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Graph:
        if any(type(leaf) is TensorSpec for _, leaf in walk((args, kwargs))):
            relaxed = ops._relaxed_function.RelaxedFunction(self.python_function)
            return relaxed._trace(bound, args, kwargs)
        return self._find(bound, args, kwargs)[0].graph

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _call(self, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run: Any = self.python_function
        intercepted = _ambient_now().interceptors
        if intercepted and current_tracer() is not None:
            return run(*bound, *args, **kwargs)  # its ops become part of the trace under way
        trace, tensors = self._find(bound, args, kwargs)
        if intercepted and trace.has_custom_gradient:
            return run(*bound, *args, **kwargs)  # that gradient is Python code, which no graph has
        return trace(tensors)

    def _find(
        self, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Trace, list[Tensor]]:
        """The trace for a call, and its arguments."""
        parts: list[Any] = [identity(bound[0]) if bound else None, len(args), placement()]
        tensors: list[Tensor] = []
        describe(args, parts, tensors)
        if kwargs:
            describe((kwargs,), parts, tensors)
        key = tuple(parts)
        trace = self._traces.get(key) or self._add(key, bound, (args, kwargs), tensors, ())
        if trace.variables and not trace.variables.isdisjoint(tensors):
            # It is passed a variable that it also captures, so both must be one input.
            shared = [each for each in tensors if each in trace.variables]
            key += tuple([Identity(each) if each in trace.variables else None for each in tensors])
            trace = self._traces.get(key) or self._add(key, bound, (args, kwargs), tensors, shared)
            tensors = [each for each in tensors if each not in set(shared)]
        return trace, tensors

    def _add(
        self,
        key: tuple[Any, ...],
        bound: tuple[Any, ...],
        given: tuple[tuple[Any, ...], dict[str, Any]],
        tensors: Sequence[Tensor],
        captured: Sequence[Tensor],
    ) -> Trace:
        turn = os.getpid(), key  # in a forked child, the thread whose turn it was is gone
        try:
            with self._turns.setdefault(turn, threading.RLock()):
                trace = self._traces.get(key)
                if trace is None:
                    trace = self._traces[key] = self._record(key, bound, given, tensors, captured)
        finally:
            self._turns.pop(turn, None)
        traces = self._traces
        del trace.watches[: -8 * MAX_TRACES]  # one trace may serve ever more keys
        trace.watches += [
            weakref.ref(part(), lambda _: traces.pop(key, None))
            for part in key
            if type(part) is Identity
        ]
        for old in list(traces)[:-MAX_TRACES]:
            traces.pop(old, None)
        return trace

    def _record(
        self,
        key: tuple[Any, ...],
        bound: tuple[Any, ...],
        given: tuple[tuple[Any, ...], dict[str, Any]],
        tensors: Sequence[Tensor],
        captured: Sequence[Tensor],
    ) -> Trace:
        return self._run(GraphTracer(self._name), bound, given, tensors, captured)

    def _run(
        self,
        tracer: GraphTracer,
        bound: tuple[Any, ...],
        given: tuple[tuple[Any, ...], dict[str, Any]],
        tensors: Sequence[Tensor],
        captured: Sequence[Tensor],
        free_axes: Sequence[tuple[int, ...]] = (),
    ) -> Trace:
        remaining, free = iter(tensors), iter(free_axes)
        names = iter(self._names(len(bound), *given))
        variables = {each: each for each in captured}
        seen, arguments = set[Tensor](), list[Tensor]()

        def stand_in(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | np.ndarray):
                return leaf
            name = next(names)
            if not isinstance(leaf, Variable):
                arguments.append(tracer.argument(next(remaining)._spec, name, next(free, ())))
                return arguments[-1]
            if leaf not in seen:
                seen.add(next(remaining))
                if leaf not in variables:
                    arguments.append(tracer.variable_argument(leaf, name))
                    variables[leaf] = arguments[-1]
            return variables[leaf]

        args, kwargs = map_nest(stand_in, given)
        run = functools.partial(self.python_function, *bound, *args, **kwargs)
        return Trace(tracer, run, arguments)

    def _names(self, skipped: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """For each tensor among the arguments, its parameter and the way from there."""
        try:
            parameters = [*inspect.signature(self.python_function).parameters.values()][skipped:]
        except ValueError:  # a built-in function
            parameters = []
        known = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        named = [(known[at] if at < len(known) else f"arg{at}", x) for at, x in enumerate(args)]
        return [
            path
            for name, value in (*named, *kwargs.items())
            for path, leaf in walk(value, name)
            if isinstance(leaf, Tensor | np.ndarray)
        ]


class _Method:
    """A traced function bound to an instance, which has traces of its own."""

    __slots__ = ("_bound", "_function")

    def __init__(self, function: Function[..., Any], instance: object) -> None:
        self._function, self._bound = function, (instance,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function._call(self._bound, args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        return self._function._trace(self._bound, args, kwargs)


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
    and value of all else. The Python code runs only when a signature is new.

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
    return ops._relaxed_function.RelaxedFunction(python_function, input_signature, relax_shapes)
