"""Adding gradient nodes to a graph, by applying its steps again under a tape."""

from collections.abc import Sequence
from typing import Any

from .._ir import Step
from ..ops._graphs import Graph, Value, simplify
from ..ops._tracing import Retrace
from ._tape import GradientTape, Unconnected


def add_gradients(
    graph: Graph,
    targets: Sequence[Value],
    sources: Sequence[Value],
    output_gradients: Sequence[Any] | None = None,
    *,
    unconnected: Unconnected = "error",
) -> Graph:
    """`graph` with a further output for each source: the gradient of the sum of `targets`.

    Args:
        sources: Arguments, variables, or the results of steps.
        output_gradients: For each target, its weights: a value of the graph, an array, or None for
            ones.
        unconnected: With "zeros", a source that no target depends on is no error.
    """
    if unconnected not in ("error", "zeros"):
        raise ValueError(f"unconnected must be 'error' or 'zeros', not {unconnected!r}")
    ends, starts = graph.slots_of(targets), graph.slots_of(sources)
    trace, tape = Retrace(graph), GradientTape()
    values, inputs = trace.values, [slot for slot in starts if slot < 0]

    def dispatch(at: int, step: Step, operands: Sequence[Any]) -> Any:
        value = graph.dispatch(at, step, operands)
        if at in starts:
            tape.watch(value)
        return value

    with trace.recording():
        with tape:
            tape.watch([values[slot] for slot in inputs])
            trace.run(dispatch)
        weights = output_gradients and [
            values[graph.slot_of(each)] if type(each) in (str, int) else each
            for each in output_gradients
        ]
        found = tape.gradient(
            [values[slot] for slot in ends],
            [values[slot] for slot in starts],
            weights,
            unconnected=unconnected,
        )
    names = [f"gradient/{graph.name_of(slot)}" for slot in starts]
    return simplify(trace.graph(found, names))
