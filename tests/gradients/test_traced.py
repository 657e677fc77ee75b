"""Gradients through traced functions and `cond`, and tapes inside traced functions."""

import numpy as np
import pytest

import eagerly as eg

RNG = np.random.default_rng(0)


def layer(x, w):
    return eg.sum(eg.tanh(x @ w) ** 2), eg.argmax(x), x[0] * 3


def branching(x, w):
    return eg.cond(eg.sum(x) > 0, lambda: eg.sin(x) * w, lambda: x * x)


def test_a_function_is_differentiated_to_second_order_in_both_modes():
    traced = eg.function(layer)
    eg.check_gradients(lambda x, w: traced(x, w)[::2], RNG.random((2, 3)), RNG.random((3, 2)))


@pytest.mark.parametrize("size", [4, 300])
def test_a_function_has_the_gradient_of_its_python_code(size):
    x, w = (eg.asarray(RNG.standard_normal((size, size))) for _ in range(2))
    traced = eg.function(layer)
    expected = eg.grad(lambda w: layer(x, w)[0])(w)
    np.testing.assert_array_equal(eg.grad(lambda w: traced(x, w)[0])(w), expected)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("function", [branching, eg.function(branching)], ids=["eager", "traced"])
def test_cond_is_differentiated_to_second_order_in_both_modes(function, sign):
    eg.check_gradients(function, sign * (RNG.random(3) + 0.5), RNG.random(3))


def test_the_branch_not_taken_adds_nothing():
    gradient = eg.function(eg.grad(lambda x: eg.cond(x > 0, eg.log, eg.negative, x)))
    assert [gradient(eg.asarray(x)).item() for x in (0.0, 4.0)] == [-1, 0.25]


def test_a_call_and_its_gradient_are_one_op_each():
    @eg.function
    def chain(x):
        for _ in range(50):
            x = eg.sin(x)
        return x

    with eg.Executor() as executor:
        eg.grad(chain)(eg.asarray(1.0)).item()
        statistics = executor.statistics()
    assert statistics.inline + statistics.plain + statistics.engine < 10


def test_captured_tensors_and_variables_get_gradients():
    v, c = eg.Variable(2.0), eg.asarray(3.0)
    with eg.GradientTape() as tape:
        tape.watch(c)
        y = eg.function(lambda: v * v * c)()
    assert [g.item() for g in tape.gradient(y, [v, c])] == [12, 4]


@pytest.mark.parametrize("wrap", [lambda f: f, eg.function], ids=["eager", "traced"])
def test_a_gradient_goes_to_a_variable_and_not_through_a_write(wrap):
    v, x = eg.Variable(2.0), eg.asarray(5.0)

    @wrap
    def run(x):
        before = v * v
        v.assign(v * x)
        return before + v * x

    with eg.GradientTape() as tape:
        tape.watch(x)
        y = run(x)
    assert [g.item() for g in tape.gradient(y, [v, x])] == [4 + 5, 10]
    assert v.item() == 10


def test_the_backward_pass_sees_the_draws_of_the_forward_pass():
    noisy = eg.function(lambda x: x * eg.random.random(5))
    y, pull_back = eg.vjp(noisy, eg.ones(5))
    np.testing.assert_array_equal(pull_back(eg.ones(5))[0], y)


def test_a_whole_training_step_traces_with_the_same_bits():
    x = eg.asarray(RNG.standard_normal((8, 4)))

    def train(wrap):
        w = eg.Variable(np.linspace(-1, 1, 12).reshape(4, 3))

        @wrap
        def step(x):
            with eg.GradientTape() as tape:
                loss = eg.mean(eg.tanh(x @ w) ** 2)
            w.assign_sub(0.1 * tape.gradient(loss, w))
            return loss

        return [step(x).item() for _ in range(20)], w.tolist()

    assert train(eg.function) == train(lambda f: f)


def test_a_gradient_inside_sees_later_assignments_to_a_captured_tensor():
    w = eg.asarray([1.0, 2.0])
    gradient = eg.function(lambda: eg.grad(lambda y: eg.sum(y * y))(w))
    assert gradient().tolist() == [2, 4]
    w[0] = 5
    assert gradient().tolist() == [10, 4]


@eg.custom_gradient
def straight_through(x):
    return eg.round(x), lambda g: g


def test_a_custom_gradient_holds_outside_and_inside_a_function():
    x = eg.asarray(1.2)
    assert eg.grad(eg.function(straight_through))(x).item() == 1
    assert eg.function(eg.grad(straight_through))(x).item() == 1
    assert eg.grad(lambda x: eg.cond(x > 0, straight_through, eg.negative, x))(x).item() == 1


def test_what_a_graph_cannot_differentiate_is_refused():
    x = eg.asarray(1.2)
    with pytest.raises(NotImplementedError, match="custom gradient"):
        eg.function(eg.grad(lambda x: eg.cond(x > 0, straight_through, eg.negative, x)))(x)
    with pytest.raises(NotImplementedError, match="while_loop has no gradient"):
        eg.grad(lambda x: eg.while_loop(lambda y: y < 9, lambda y: y * 2, x))(x)


@pytest.mark.parametrize(
    ("body", "connected"),
    [
        (lambda a, b: (a * 2, b * 2), False),
        (lambda a, b: (a * eg.stop_gradient(b), a), False),
        (lambda a, b: (a * (b > 0), a), False),
        (lambda a, b: (a * eg.floor(b), a), True),
    ],
)
def test_a_source_is_unconnected_through_a_trace_just_when_it_is_eagerly(body, connected):
    for function in (body, eg.function(body)):
        a, b = eg.ones(2), eg.ones(2)
        with eg.GradientTape() as tape, eg.ForwardAccumulator(b, eg.ones(2)) as accumulator:
            tape.watch([a, b])
            y, _ = function(a, b)
        for_a, for_b = tape.gradient(y, [a, b], unconnected="none")
        assert for_a is not None
        assert (for_b is not None) == (accumulator.jvp(y, unconnected="none") is not None)
        assert (for_b is not None) == connected
