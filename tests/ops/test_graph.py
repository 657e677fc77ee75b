"""Looking at graphs, calling them, editing them, and passes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagerly as eg

X = np.arange(6.0).reshape(2, 3)
ROWS = eg.TensorSpec((None, 3), eg.float64)


def layer(x, y):
    return eg.sum(eg.tanh(x * y), axis=1)


def trace(function, *args):
    return eg.function(function).trace(*args)


def op_names(graph):
    return [step.op.name for step in graph.steps]


@pytest.fixture
def graph():
    return trace(layer, ROWS, ROWS)


def test_a_graph_prints_its_steps_shapes_and_lines(graph):
    lines = str(graph).splitlines()
    assert lines[0] == "graph layer(x: float64[?, 3], y: float64[?, 3]):"
    assert lines[2].startswith("    tanh_1: float64[?, 3] = tanh(multiply_0)  # test_graph.py:")
    assert lines[-1] == "    return sum_2"


def test_names_stay_text_in_graphviz(graph):
    dot = graph.extract(["x", "y"], {'a"]; b [\\N\n&lt;': "sum_2"}).to_dot()
    assert r'label="a\"]; b [\\N?&amp;lt;"' in dot
    assert "0 -> 1;" in dot


def test_a_graph_is_called_by_position_or_name_and_checks_its_arguments(graph):
    np.testing.assert_array_equal(graph(X, y=X), layer(eg.asarray(X), X))
    with pytest.raises(TypeError, match=r"takes the arguments \['x', 'y'\]"):
        graph(X)
    with pytest.raises(ValueError, match=r"takes float64\[\?, 3\] as y"):
        graph(X, X.T)


def test_a_graph_serves_other_layouts_and_runs_inside_a_trace():
    graph = trace(lambda x: x.reshape(-1) * 2, X)
    other = eg.asarray(X.T.copy()).T
    np.testing.assert_array_equal(graph(other), X.ravel() * 2)
    np.testing.assert_array_equal(eg.function(lambda x: graph(x) + 1)(other), X.ravel() * 2 + 1)


def test_a_graph_that_writes_to_an_argument_needs_a_variable():
    graph = trace(lambda v: v.assign_add(1.0) and None, eg.Variable(X))
    graph(variable := eg.Variable(X))
    np.testing.assert_array_equal(variable.numpy(), X + 1)
    with pytest.raises(TypeError, match="must be a variable"):
        graph(X)


@pytest.mark.parametrize(("value", "shape"), [("x", (5, None)), ("sum_2", (5,))])
def test_a_refined_shape_is_reported_and_enforced(graph, value, shape):
    refined = graph.refine(value, shape)
    assert refined.spec_of(value).shape[0] == 5
    assert graph.spec_of(value).shape[0] is None
    assert refined(np.ones((5, 3)), np.ones((5, 3))).shape == (5,)
    with pytest.raises(ValueError, match="5"):
        refined(X, X)


@pytest.mark.parametrize("shape", [(None, 4), (2,), (2, 3, 1)])
def test_a_conflicting_shape_is_an_error(graph, shape):
    with pytest.raises(ValueError, match="conflicts"):
        graph.refine("tanh_1", shape)


def test_extraction_cuts_between_values_and_names_outputs(graph):
    part = graph.extract(["multiply_0"], {"squashed": "tanh_1", "same": "multiply_0"})
    assert op_names(part) == ["tanh"]
    results = part(X)
    np.testing.assert_array_equal(results["squashed"], np.tanh(X))
    np.testing.assert_array_equal(results["same"], X)


def test_extraction_refuses_duplicate_missing_and_unknown_values(graph):
    with pytest.raises(ValueError, match="x is among the inputs twice"):
        graph.extract(["x", "y", "x"], ["sum_2"])
    with pytest.raises(ValueError, match="need y, which is not among the inputs"):
        graph.extract(["x"], ["sum_2"])
    with pytest.raises(KeyError, match="no value 'z'"):
        graph.extract(["z"], [])


def test_extraction_keeps_only_the_writes_among_its_controls():
    count = eg.Variable(0)
    graph = trace(lambda x: (count.assign_add(1), -x)[1], X)
    graph.extract(["x"], graph.outputs)(X)
    assert count.item() == 0
    graph.extract(["x"], graph.outputs, controls=[graph.effects[0].value])(X)
    assert count.item() == 1


def test_an_extract_never_serves_sizes_that_its_code_would_treat_otherwise():
    graph = trace(lambda x: eg.exp(x) * len(x), ROWS)
    part = graph.extract(["exp_0"], graph.outputs)
    with pytest.raises(ValueError, match="takes float64"):
        part(X)


def test_importing_maps_inputs_and_reports_what_matched_nothing(graph):
    first = trace(lambda a: a + 1, ROWS)
    mapping = {"x": first.outputs[0], "nothing": "a"}
    joined, returns, unused = first.import_graph(graph, prefix="in", input_map=mapping)
    assert (list(joined.arguments), returns, unused) == (["a", "in/y"], ("in/sum_2",), ("nothing",))
    np.testing.assert_array_equal(joined(X, X)[1], layer(eg.asarray(X + 1), X))
    with pytest.raises(ValueError, match="already uses"):
        joined.import_graph(graph, prefix="in")


def test_a_failed_import_changes_nothing(graph):
    first = trace(lambda a: a.T, X)
    before = str(first)
    with pytest.raises(ValueError, match=r"x is float64\[\?, 3\], but"):
        first.import_graph(graph, prefix="in", input_map={"x": first.outputs[0]})
    assert str(first) == before


def test_imported_steps_see_earlier_writes_to_a_shared_variable():
    total = eg.Variable(1.0)
    graph = trace(lambda: total.assign(total * 2 + 1) and None)
    graph.import_graph(graph, prefix="again").graph()
    assert total.item() == 7


def test_gradient_nodes_serve_all_sizes(graph):
    extended = eg.add_gradients(graph, ["sum_2"], ["x", "multiply_0"])
    for x in (X, X[:1], np.ones((4, 3))):
        _, by_x, by_product = extended(x, x / 9)
        np.testing.assert_allclose(by_product, 1 - np.tanh(x * x / 9) ** 2, atol=1e-12)
        np.testing.assert_allclose(by_x, by_product * x / 9)


def test_gradient_nodes_take_output_gradients_and_variables():
    scale = eg.Variable(2.0, name="scale")
    graph = trace(lambda x, weights: x * scale, X, X)
    _, by_x, by_scale = eg.add_gradients(graph, graph.outputs, ["x", "scale"], ["weights"])(X, X)
    assert (by_x.tolist(), by_scale.item()) == ((2 * X).tolist(), (X * X).sum())
    with pytest.raises(ValueError, match="no target depends"):
        eg.add_gradients(graph, graph.outputs, ["weights"])


def test_passes_drop_merge_and_fold():
    def wasteful(x):
        eg.cos(x)
        return eg.exp(x) + eg.exp(x) * (eg.ones(3) + 1)

    graph = trace(wasteful, X)
    assert op_names(graph) == ["exp", "multiply", "add"]
    np.testing.assert_array_equal(graph(X), wasteful(eg.asarray(X)))


def test_large_constants_are_not_folded():
    assert op_names(trace(lambda: eg.ones(10**6) * 2)) == ["full", "multiply"]


def test_what_can_fail_is_neither_dropped_nor_folded():
    def unused(x):
        eg.take(eg.arange(3), eg.arange(5))
        return -x

    with pytest.raises(IndexError):
        trace(unused, X)(X).numpy()
    divide = eg.function(lambda: eg.ones(2) / 0)
    assert divide().tolist() == [np.inf] * 2
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        divide().numpy()


def test_users_ops_are_neither_merged_nor_folded():
    calls = []
    noted = eg.define_op(lambda x: calls.append(None) or x, name="noted")
    graph = trace(lambda: noted(eg.ones(2)) + noted(eg.ones(2)))
    assert not calls
    graph().numpy()
    assert len(calls) == 2


def test_a_pass_rewrites_once_for_each_trace_within_its_scope():
    seen, total = [], eg.Variable(np.zeros(3))

    def sine_for_tanh(graph):
        seen.append(graph.name)
        return graph.rewrite(lambda step, *xs: eg.sin(*xs) + 1 if step.op.name == "tanh" else None)

    def accumulate(x):
        total.assign_add(eg.sum(eg.tanh(x), axis=0) / x.shape[0])

    with eg.register_pass(sine_for_tanh):
        traced = eg.function(accumulate, input_signature=[ROWS])
        traced(X)
        traced(X[:1])
    np.testing.assert_allclose(total.numpy(), (np.sin(X) + 1).mean(0) + np.sin(X[0]) + 1)
    assert "tanh" in op_names(trace(accumulate, X))
    assert seen == ["accumulate"]


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (lambda graph: 1 / 0, ZeroDivisionError),
        (lambda graph: "graph", TypeError),
        (lambda graph: graph.extract(["x"], []), ValueError),
        (lambda graph: graph.rewrite(lambda step, x: x.T), ValueError),
    ],
)
def test_the_failure_of_a_pass_reaches_the_caller(bad, error):
    traced, registration = eg.function(lambda x: -x), eg.register_pass(bad)
    try:
        with pytest.raises(error, match="in the pass"):
            traced(X)
    finally:
        registration.remove()
    np.testing.assert_array_equal(traced(X), -X)


def test_a_pass_in_a_with_block_leaves_other_threads_alone():
    seen = []
    with eg.register_pass(lambda graph: seen.append(graph.name)), ThreadPoolExecutor(1) as pool:
        pool.submit(eg.function(eg.sin), eg.ones(2)).result()
        eg.function(eg.cos)(eg.ones(2))
    assert seen == ["cos"]
