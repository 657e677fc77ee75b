"""The walks that every kind of graph shares."""

import weakref

import numpy as np

from eagerly._ir import BareGraph, GraphBuilder, Step, live_slots, pruned, registry, spec_like
from eagerly.ops._core import bind_program

X = np.arange(3.0)


def graph_with_a_dead_branch():
    builder = GraphBuilder()

    def step(name, *operands):
        return builder.add_step(Step(registry[name], (), operands))

    x, y = builder.add_input("x"), builder.add_input("y")
    step("exp", step("negative", y))
    result = step("add", step("square", step("negative", x)), x)
    return BareGraph(tuple(builder.steps), (result,))


def with_numpy(at, step, operands):
    return step.op.ufunc(*operands)


def test_a_bound_graph_gives_what_evaluating_it_does():
    graph = graph_with_a_dead_branch()
    program = bind_program(graph, [spec_like(X)] * 2)
    assert program.steps() == list(graph.steps)
    np.testing.assert_array_equal(program.interpret([X, X]), [X * X + X])
    np.testing.assert_array_equal(graph.evaluate([X, X], with_numpy), [X * X + X])


def test_pruning_drops_whole_dead_branches_and_keeps_the_inputs_in_place():
    graph = graph_with_a_dead_branch()
    live = live_slots([step.operands for step in graph.steps], graph.outputs)
    short = pruned(graph.steps, graph.outputs, live)
    assert [step.op.name for step in short.steps] == ["negative", "square", "add"]
    np.testing.assert_array_equal(short.evaluate([X, None], with_numpy), [X * X + X])


def test_evaluating_drops_a_value_after_its_last_reader():
    made, alive = {}, {}

    def apply(at, step, operands):
        alive[at] = {slot for slot, reference in made.items() if reference() is not None}
        made[at] = weakref.ref(value := with_numpy(at, step, operands))
        return value

    graph_with_a_dead_branch().evaluate([X, X], apply)
    assert 2 in alive[3]
    assert alive[4].isdisjoint({0, 2})
