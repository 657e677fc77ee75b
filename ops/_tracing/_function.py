"""`function`: tracing a Python function once for each signature, and calling the traces."""

import functools
import inspect
import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar

import attrs
import numpy as np

from ..._api import Handle
from ..._base import (
    Edit,
    Extended,
    RLock,
    apply_edit,
    children,
    containers,
    edit_since,
    leaves,
    map_leaves,
    walk,
    warn_user,
)
from ..._queues import ambient
from .._core import Symbol, Tensor, TensorSpec, current_tracer, fixed, placement
from .._graphs import Graph, Routine, optimize
from .._state import Variable, Write
from ._guards import Guard
from ._recording import GraphTracer
from ._signatures import Identity, describe, identity

P = ParamSpec("P")
R = TypeVar("R")

MAX_TRACES = 128  # signatures, for each function
_MAX_STATES = 8  # traces for one signature
_WASTED_TRACES = 16  # that were never called again, after which a function warns

_ambient_now = ambient.get


@attrs.frozen(eq=False)
class _Placeholder:
    """Where a result has an output, a write's handle, or an argument such as a variable."""

    kind: type
    index: int


class Trace:
    """One run of a function's Python code, as something to call."""

    guard: Guard  # set only on the traces of a `Function`

    def __init__(
        self,
        tracer: GraphTracer,
        run: Callable[[], Any],
        given: Sequence[Any] = (),
        keep: Callable[[Any], Any] = fixed,
    ) -> None:
        """`given` are the tracer's arguments. `keep` gives what to hold for any other result."""
        outputs: list[int] = []

        def to_output(leaf: Any) -> Any:
            if isinstance(leaf, Variable):
                places = (
                    _Placeholder(Variable, at) for at, each in enumerate(given) if each is leaf
                )
                return next(places, leaf)
            if type(leaf) is Tensor:
                leaf._current()
                outputs.append(tracer.symbol(leaf._read()).slot)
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
                return keep(leaf)
            return _Placeholder(type(leaf), len(outputs) - 1)

        with tracer.recording():
            self._result = map_leaves(to_output, run())
        self._is_one_tensor = type(self._result) is _Placeholder and self._result.kind is Tensor
        self.graph = optimize(tracer.graph(tuple(outputs)))
        self.variables = {id(x.source) for x in self.graph.inputs if isinstance(x.source, Variable)}
        self.has_custom_gradient = tracer.has_custom_gradient
        self.reads = list(tracer.reads.values())
        self.was_reused = False
        self.finalizers: list[object] = []  # drop it from its cache when an object in its key dies
        self._routine = Routine(self.graph)

    def __call__(self, arguments: Sequence[Tensor], roots: Sequence[Any] = ()) -> Any:
        outputs = self._routine(arguments)
        if self._is_one_tensor:
            return outputs[0]

        def fill(leaf: Any) -> Any:
            if type(leaf) is not _Placeholder:
                return leaf() if type(leaf) is Identity else leaf
            if leaf.kind is Write:
                write = Write()
                write._source = outputs[leaf.index]._source
                return write
            held = outputs if leaf.kind is Tensor else arguments if leaf.kind is Variable else roots
            return held[leaf.index]

        return map_leaves(fill, self._result)

    def holds_for(self, roots: Sequence[Any]) -> bool:
        """Whether all that the function read, besides its signature, is as it was then."""
        if self.guard.first_change(roots) is not None:
            return False
        return not self.reads or all(read.still_holds() for read in self.reads)


class _Edited(NamedTuple):
    """The result of a function that has also changed containers among its arguments."""

    result: Any
    edits: dict[int, Edit]  # by the container's place


@attrs.define
class Invocation:
    """One call of a traced function."""

    bound: tuple[Any, ...]  # `self`, for a method
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: tuple[Any, ...]
    tensors: list[Tensor]
    roots: list[Any]  # the function, and the objects among its arguments
    captured: Sequence[Tensor] = ()  # variables among the tensors that the function also captures


if TYPE_CHECKING:
    from ._decorator import Remaking
else:
    Remaking = Extended


class Function(Remaking, Generic[P, R]):
    """What `function` gives. `python_function` is the original."""

    _wrapped_parts = ("python_function",)

    def __init__(self, python_function: Callable[P, R]) -> None:
        lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(test(python_function) for test in lazy):
            raise TypeError("a coroutine or generator function cannot be traced; trace its steps")
        functools.update_wrapper(self, python_function, updated=())
        self.python_function = python_function
        self._name = getattr(python_function, "__name__", type(python_function).__name__)
        self._options: dict[str, Any] = {}
        self._traces: dict[tuple[Any, ...], list[Trace]] = {}  # oldest key, and newest trace, first
        self._locks: dict[tuple[Any, ...], Any] = {}  # so that only one thread traces a key
        self._wasted: Counter[int] | None = Counter()  # by the arguments' types, until it warns
        self._last_arguments: dict[str, list[Any]] = {}

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call((), args, kwargs)  # type: ignore[no-any-return]

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph that a call with these arguments would run. A `TensorSpec` may be one."""
        return self._trace((), args, kwargs)

    def _trace(
        self, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Graph:
        if any(type(leaf) is TensorSpec for leaf in leaves((args, kwargs))):
            return self._relaxed()._trace(bound, args, kwargs)
        return self._find(bound, args, kwargs)[0].graph

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _call(self, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run: Any = self.python_function
        intercepted = _ambient_now().interceptors
        if intercepted and current_tracer() is not None:
            return run(*bound, *args, **kwargs)  # its ops become part of the trace under way
        trace, tensors, roots = self._find(bound, args, kwargs)
        if intercepted and trace.has_custom_gradient:
            return run(*bound, *args, **kwargs)  # that gradient is Python code, which no graph has
        result = trace(tensors, roots)
        if type(result) is not _Edited:
            return result
        if self._options.get("input_signature") is not None:
            raise TypeError(
                f"{self._name} has an input_signature, so it must not change a container"
            )
        for at, container in enumerate(list(containers((args, kwargs)))):
            if at in result.edits:
                apply_edit(container, result.edits[at])
        return result.result

    def _find(
        self, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Trace, list[Tensor], list[Any]]:
        """The trace for a call, its arguments, and the roots of its guard."""
        parts: list[Any] = [identity(bound[0]) if bound else None, len(args), placement()]
        tensors: list[Tensor] = []
        roots = [self.python_function, *bound]
        describe(args, parts, tensors, roots)
        if kwargs:
            describe((kwargs,), parts, tensors, roots)
        key = tuple(parts)
        trace = self._cached(key, roots) or self._add(
            Invocation(bound, args, kwargs, key, tensors, roots)
        )
        if trace.variables and not trace.variables.isdisjoint(map(id, tensors)):
            # It is passed a variable that it also captures, so both must be one input.
            shared = {id(each): each for each in tensors if id(each) in trace.variables}
            key += tuple([Identity(each) if id(each) in shared else None for each in tensors])
            trace = self._cached(key, roots) or self._add(
                Invocation(bound, args, kwargs, key, tensors, roots, list(shared.values()))
            )
            tensors = [each for each in tensors if id(each) not in shared]
        return trace, tensors, roots

    def _cached(self, key: tuple[Any, ...], roots: list[Any]) -> Trace | None:
        for trace in self._traces.get(key, ()):
            if trace.holds_for(roots):
                if not trace.was_reused:
                    self._note_reuse(trace, key)
                return trace
        return None

    def _note_reuse(self, trace: Trace, key: tuple[Any, ...]) -> None:
        if not trace.was_reused and (wasted := self._wasted) is not None:
            wasted[_types_in(key)] -= 1
        trace.was_reused = True

    def _add(self, call: Invocation) -> Trace:
        key, traces = call.key, self._traces
        lock_key = os.getpid(), key  # in a forked child, the thread that held the lock is gone
        try:
            with self._locks.setdefault(lock_key, RLock()):
                if (trace := self._cached(key, call.roots)) is not None:
                    return trace
                changes = [(x, x.guard.describe_change(call.roots)) for x in traces.get(key, ())]
                trace, why_single_use = self._record(call)
                kept = islice((x for x, change in changes if change.may_come_back), _MAX_STATES - 1)
                traces[key] = [*kept] if why_single_use is not None else [trace, *kept]
        finally:
            self._locks.pop(lock_key, None)
        del trace.finalizers[: -8 * MAX_TRACES]  # a relaxed trace may serve any number of keys
        trace.finalizers += [
            weakref.ref(part(), lambda _: traces.pop(key, None))
            for part in key
            if type(part) is Identity
        ]
        for old in list(traces)[:-MAX_TRACES]:
            traces.pop(old, None)
        if not trace.was_reused:
            self._count_trace(
                call, why_single_use or (changes and f"{changes[0][1].text} changes") or ""
            )
        for read in trace.reads:
            read.still_holds()  # raises if a tape around the call would lose a gradient to it
        return trace

    def _count_trace(self, call: Invocation, cause: str) -> None:
        """Warn once if traces keep being made that serve one call. A new `self` does not count."""
        if (wasted := self._wasted) is None:
            return
        types = _types_in(call.key)
        wasted[types] = min(wasted[types] + 1, _WASTED_TRACES)
        if wasted[types] < _WASTED_TRACES - 1:
            return
        earlier, self._last_arguments = self._last_arguments, {}
        for name, value in self._named(call):
            describe([value], self._last_arguments.setdefault(name, []), [], [])
        changed = [x for x, key in self._last_arguments.items() if earlier.get(x, key) != key]
        if changed and not cause:
            cause = (
                f"its argument `{changed[0]}` changes; pass a number as a tensor, and use "
                "`relax_shapes=True` for many shapes"
            )
        if cause and wasted[types] == _WASTED_TRACES:
            self._wasted, self._last_arguments = None, {}
            warn_user(f"{self._name} keeps being traced again, since {cause}", RuntimeWarning)

    def _record(self, call: Invocation) -> tuple[Trace, str | None]:
        """A trace for the call, and why it serves no other, if it does not."""
        return self._run(GraphTracer(self._name), call)

    def _run(
        self, tracer: GraphTracer, call: Invocation, free_axes: Sequence[tuple[int, ...]] = ()
    ) -> tuple[Trace, str | None]:
        remaining, free = iter(call.tensors), iter(free_axes)
        named = [
            (".".join(map(str, (name, *path))), leaf)
            for name, value in self._named(call)
            for path, leaf in walk(value)
        ]
        names = (name for name, leaf in named if isinstance(leaf, Tensor | np.ndarray))
        variables = {each: each for each in call.captured}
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

        def run() -> Any:
            args, kwargs = given = map_leaves(stand_in, (call.args, call.kwargs))
            before = [(each, children(each) or {}) for each in containers(given)]
            result = self.python_function(*call.bound, *args, **kwargs)
            edits = {at: edit_since(held, each) for at, (each, held) in enumerate(before)}
            edits = {at: edit for at, edit in edits.items() if edit is not None}
            return _Edited(result, edits) if edits else result

        def keep(result: Any) -> Any:
            """A strong reference to an object could keep `self`, and so the trace, alive."""
            places = (
                _Placeholder(object, at) for at, root in enumerate(call.roots) if root is result
            )
            return next(
                places, Identity(result) if id(result) in guard.identities else fixed(result)
            )

        labels = {id(leaf): name for name, leaf in named} | {id(x): "self" for x in call.bound}
        guard = Guard(call.roots, [labels.get(id(root), self._name) for root in call.roots])
        trace = Trace(tracer, run, arguments, keep)
        trace.guard = guard
        return trace, guard.why_not_reusable(call.roots)

    def _named(self, call: Invocation) -> list[tuple[str, Any]]:
        """Each argument, with the name of its parameter."""
        try:
            parameters = [*inspect.signature(self.python_function).parameters.values()]
        except ValueError:  # a built-in function
            parameters = []
        known = [x.name for x in parameters[len(call.bound) :] if x.kind < x.VAR_POSITIONAL]
        named = [
            (known[at] if at < len(known) else f"arg{at}", x) for at, x in enumerate(call.args)
        ]
        return [*named, *call.kwargs.items()]


def _types_in(key: tuple[Any, ...]) -> int:
    return hash(tuple([part if isinstance(part, type) else type(part) for part in key]))


class _Method:
    """A traced function bound to an instance, which has traces of its own."""

    __slots__ = ("__weakref__", "_bound", "_function")

    _wrapped_parts = ("_function", "_bound")

    def __init__(self, function: Function[..., Any], instance: object) -> None:
        self._function, self._bound = function, (instance,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function._call(self._bound, args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        return self._function._trace(self._bound, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (*self._bound, self._function._name)
