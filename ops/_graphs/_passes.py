"""Passes: what is done to a graph once, after it is traced.

Fusion and buffer planning depend on sizes, so they are the engine's.
"""

import contextvars
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import attrs
import numpy as np

from ..._base import LOCK, in_default_mode
from ..._ir import Array, Call, Kind, SizeExpr, Step, find, placed, spec_like
from ._editing import Editor
from ._graph import Graph, Input

__all__ = ["register_pass"]

Pass: TypeAlias = Callable[[Graph], Graph | None]

_MAX_FOLDED = 1 << 16  # bytes that a folded step reads and writes
_MAX_FOLDED_IN_ALL = 1 << 22

_registered: tuple["Registration", ...] = ()  # LOCK guards replacing it
_entered = contextvars.ContextVar[tuple["Registration", ...]]("entered", default=())
_in_pass = contextvars.ContextVar("in_pass", default=False)


@attrs.define(eq=False)
class Registration:
    """A registered pass. As a context manager, it applies only to what that block traces."""

    function: Pass
    _is_scoped: bool = attrs.field(default=False, init=False)

    def remove(self) -> None:
        global _registered
        with LOCK:
            _registered = tuple(each for each in _registered if each is not self)

    def __enter__(self) -> Self:
        self._is_scoped = True
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
        _entered.set(tuple(each for each in _entered.get() if each is not self))


def register_pass(function: Pass, /) -> Registration:
    """Run `function` once on each graph that is traced from now on, in any thread.

    It returns the graph to use instead, or None to leave it as it is. Passes run in the order that
    they were registered, and before the built-in ones. With `with register_pass(...):` it runs only
    on the graphs that the block traces.
    """
    global _registered
    if not callable(function):
        raise TypeError(f"a pass is a function of a graph, not {function!r}")
    registration = Registration(function)
    with LOCK:
        _registered = (*_registered, registration)
    return registration


def optimize(graph: Graph) -> Graph:
    """Run the registered passes and the built-in ones. Inputs that are fed keep their order."""
    if _registered and not _in_pass.get():  # a pass may trace functions of its own
        token = _in_pass.set(True)
        try:
            for registration in (x for x in _registered if not x._is_scoped or x in _entered.get()):
                graph = _run_pass(registration.function, graph)
        finally:
            _in_pass.reset(token)
    return simplify(graph)


def _run_pass(function: Pass, graph: Graph) -> Graph:
    try:
        result = function(graph)
        if result is None:
            return graph
        if not isinstance(result, Graph):
            raise TypeError(f"a pass must return a Graph or None, not {type(result).__name__}")
        result.check()
        if _interface(result) != _interface(graph):
            raise ValueError(
                "a pass must keep the inputs, the variables written, and the outputs' shapes and "
                "dtypes"
            )
    except Exception as error:
        name = getattr(function, "__name__", repr(function))
        error.add_note(f"in the pass {name}, on the graph of {graph.name}")
        raise
    return result


def _interface(graph: Graph) -> list[Any]:
    return [
        [
            (each.spec.shape, each.spec.dtype, each.free, id(each.source))
            for each in graph.fed_inputs
        ],
        [(graph.specs[slot].shape, graph.specs[slot].dtype) for slot in graph.outputs],
        [graph.fed.index(effect.target) for effect in graph.effects],
    ]


def simplify(graph: Graph) -> Graph:
    """Merge equal steps, fold small constants and drop dead code, in a sweep each way."""
    calls, needed = graph._traced_calls, graph.needed()
    editor = Editor(graph)
    for slot in [~index for index in range(len(graph.inputs))]:
        if slot in needed:
            editor.keep_input(slot)
    seen: dict[Any, int] = {}
    budget = _MAX_FOLDED_IN_ALL
    for (at, step), call in zip(editor.old_steps(), calls, strict=True):
        if at in needed:
            step = step.moved(editor.moved.__getitem__)
            key = step[:3] if _is_pure(step) else at
            if key not in seen:
                value = _fold(step, call, editor.inputs) if budget > 0 and key != at else None
                if value is None:
                    seen[key] = editor.add_step(step, graph.labels.get(at))
                else:
                    spec = placed(spec_like(value), call.output.device)
                    seen[key] = editor.add_input(Input(spec, value))
                    budget -= value.nbytes
            editor.moved[at] = seen[key]
    return editor.graph()


def _is_pure(step: Step) -> bool:
    """Users' code may count its calls or read the world, and a graph may hold some."""
    if step.op.user_code:
        return False
    return step.op.kind is Kind.ELEMENTWISE or not any(find(step.params, Graph))


def _fold(step: Step, call: Call, inputs: list[Input]) -> Array | None:
    if not all(slot < 0 and inputs[~slot].is_constant for slot in step.operands):
        return None
    if call.nbytes > _MAX_FOLDED or not call.inline or not call.output.known or call.output.parts:
        return None
    if any(find(step.params, SizeExpr)):
        return None
    try:
        with np.errstate(all="raise"):
            value: Array = in_default_mode(call.run, *[inputs[~x].source for x in step.operands])
    except Exception:
        return None  # it stays, to fail when the graph runs, or to heed the caller's `errstate`
    return value
