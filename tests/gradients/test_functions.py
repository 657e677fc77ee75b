"""`grad`, `vjp`, forward mode, and the ways to change a gradient."""

import dataclasses
import tracemalloc

import attrs
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import eagerly as eg

X = np.array([0.5, -1.0, 2.0])


def rosenbrock(x):
    return eg.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def forward_over_reverse(f, x, v):
    return eg.jvp(eg.grad(f), (x,), (v,))[1]


def reverse_over_forward(f, x, v):
    return eg.grad(lambda x: eg.jvp(f, (x,), (v,))[1])(x)


def reverse_over_reverse(f, x, v):
    return eg.grad(lambda x: eg.sum(eg.grad(f)(x) * v))(x)


every_product = pytest.mark.parametrize(
    "product", [forward_over_reverse, reverse_over_forward, reverse_over_reverse]
)


@every_product
def test_hessian_vector_products_agree_with_scipy_even_where_the_residual_is_zero(product):
    for x in X, np.ones(3):
        assert_allclose(product(rosenbrock, x, X), scipy.optimize.rosen_hess_prod(x, X))


def test_scipy_minimizes_rosenbrock():
    found = scipy.optimize.minimize(
        lambda x: tuple(each.numpy() for each in eg.value_and_grad(rosenbrock)(x)),
        [1.3, 0.7, 0.8, 1.9, 1.2],
        jac=True,
        hessp=lambda x, v: forward_over_reverse(rosenbrock, x, v).numpy(),
        method="trust-ncg",
        options={"gtol": 1e-8},
    )
    assert found.success
    assert_allclose(found.x, 1, atol=1e-6)


def test_derivatives_go_to_any_order_and_past_the_last_that_varies():
    f, found = lambda x: x * x * x, []
    for _ in range(5):
        f = eg.grad(f)
        found.append(float(f(2.0)))
    assert found == [12, 12, 6, 0, 0]


def test_an_argument_is_apart_from_other_uses_of_the_same_tensor():
    x = eg.asarray(3.0)
    assert float(eg.grad(lambda a, b: a * b * x)(x, x)) == 9
    assert float(eg.grad(lambda x: x * eg.grad(lambda y: x + y)(x))(x)) == 1


def test_grad_takes_nests_several_arguments_and_aux():
    def f(tree, scale, *, shift):
        return eg.sum(tree["w"] * scale) + shift, "aux"

    (tree, scale), aux = eg.grad(f, (0, 1), has_aux=True)({"w": X}, 2.0, shift=1)
    assert (tree["w"].numpy().tolist(), float(scale), aux) == ([2, 2, 2], 1.5, "aux")


@pytest.mark.parametrize(
    ("f", "x", "error", "message"),
    [
        (eg.exp, X, TypeError, r"real scalar, not float64\[3\]"),
        (eg.exp, 1, TypeError, "not int64"),
        (lambda x: x.numpy().sum(), X, ValueError, "NumPy"),
        (lambda x: eg.sum(eg.stop_gradient(x)), X, ValueError, "stop_gradient"),
    ],
)
def test_grad_refuses_what_has_none(f, x, error, message):
    with pytest.raises(error, match=message):
        eg.grad(f)(x)


def test_a_pull_back_can_be_used_again():
    y, pull_back = eg.vjp(eg.multiply, X, 2.0)
    y += 1
    for factor in 1, 3:
        left, right = pull_back(X * factor)
        assert_array_equal(left, 2 * X * factor)
        assert float(right) == X @ X * factor


def test_an_accumulator_follows_variables_and_writes():
    w, x = eg.Variable(X), eg.asarray(2.0)
    with eg.ForwardAccumulator([w, x], [[1, 10, 100], 1]) as accumulator:
        y = w * x
        y[0] = 7
    assert_array_equal(accumulator.jvp(y), [0, 19, 202])
    with pytest.raises(ValueError, match="depends on no primal"):
        accumulator.jvp(eg.ones(1))


@eg.custom_gradient
def softplus(x):
    e = eg.exp(x)
    return eg.log1p(e), lambda g: g * (1 - 1 / (1 + e))


@every_product
def test_a_custom_gradient_serves_both_modes_and_higher_orders(product):
    assert float(eg.grad(softplus)(1000.0)) == 1
    sigmoid = 1 / (1 + np.exp(-X))
    assert_allclose(product(lambda x: eg.sum(softplus(x)), X, X), sigmoid * (1 - sigmoid) * X)


def test_a_custom_gradient_takes_several_arguments_and_results():
    @eg.custom_gradient
    def swap(pair, factor):
        return (pair[1], pair[0]), lambda g, h: ([h * factor, None], None)

    found = eg.grad(lambda pair: swap(pair, 5)[1])([1.0, 2.0])
    assert list(map(float, found)) == [5, 0]


def test_a_custom_gradient_is_checked():
    w = eg.Variable(X)
    with pytest.raises(ValueError, match=r"has shape \(2,\), but shape \(3,\)"):
        eg.grad(eg.custom_gradient(lambda x: (eg.sum(x), lambda g: eg.ones(2))))(X)
    with eg.GradientTape() as tape:
        y = eg.custom_gradient(lambda x: (x * w, lambda g: g))(w * 2)
    with pytest.raises(NotImplementedError, match="positional argument"):
        tape.gradient(y, w)
    through_numpy = eg.custom_gradient(lambda x: (x, lambda g: g.numpy() * 2))
    with pytest.raises(NotImplementedError, match="by tensor ops"):
        eg.jvp(through_numpy, (X,), (X,))


def test_an_op_with_no_rule_is_named_until_it_gets_one():
    @eg.define_op
    def raised(x, *, power):
        return x**power

    def f(x):
        return eg.sum(raised(x, power=3))

    for attempt in lambda: eg.grad(f)(X), lambda: eg.jvp(f, (X,), (X,)):
        with pytest.raises(NotImplementedError, match="raised has no gradient rule"):
            attempt()
    eg.define_gradient(raised, lambda g, out, x, power: g * power * raised(x, power=power - 1))
    assert_allclose(eg.grad(f)(X), 3 * X**2)
    assert_allclose(forward_over_reverse(f, X, X), 6 * X**2)


def test_recomputing_repeats_draws_and_reads_and_no_python():
    w, calls = eg.Variable(X), []

    @eg.recompute_grad
    def noisy(x):
        calls.append(None)
        return x * w * eg.random.normal(size=3) + 0 * eg.stop_gradient(x)

    x = eg.asarray(X)
    with eg.GradientTape() as tape:
        tape.watch(x)
        y = noisy(x)
    w.assign(0.0)
    assert_allclose(tape.gradient(y, [x, w]), [y / X, y / X])
    assert len(calls) == 1


@every_product
def test_recomputing_nests_and_keeps_custom_gradients(product):
    def f(x, wrap):
        return wrap(lambda y: eg.sum(wrap(softplus)(y * x) ** 2))(x)

    expected = product(lambda x: f(x, lambda same: same), X, X)
    assert_allclose(product(lambda x: f(x, eg.recompute_grad), X, X), expected)


def test_recomputing_lowers_the_peak_of_memory():
    def block(x):
        for _ in range(10):
            x = eg.sin(x)
        return x

    def peak(block):
        def f(x):
            for _ in range(10):
                x = block(x)
            return eg.sum(x)

        with eg.Executor(mode="sync"):
            tracemalloc.start()
            eg.grad(f)(np.ones(10_000))
            _, most = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return most

    eg.warm_up()
    peak(block)  # so that no loop is compiled while memory is traced
    assert peak(eg.recompute_grad(block)) < peak(block) / 2


@pytest.mark.parametrize("define", [attrs.define, attrs.frozen, dataclasses.dataclass])
def test_a_record_is_one_kind_of_nest_to_grad_function_and_submit(define):
    @define
    class Layer:
        weight: eg.Tensor
        bias: eg.Tensor

    layer = Layer(eg.asarray(2.0), eg.asarray(3.0))
    gradient = eg.function(eg.grad(lambda layer: layer.weight * layer.bias))(layer)
    with eg.Executor() as ex:
        arrived = ex.submit(lambda x: x, gradient).result()
    assert type(arrived) is Layer and type(arrived.bias) is np.ndarray
    assert (arrived.weight, arrived.bias) == (3, 2)


@pytest.mark.parametrize("wrap", [lambda f: f, eg.function])
def test_none_marks_an_empty_place_in_a_nest(wrap):
    def loss(layers):
        return layers[0]["weight"] ** 2

    layers = [{"bias": None, "weight": eg.asarray(3.0)}, None]
    assert wrap(eg.grad(loss))(layers) == [{"bias": None, "weight": 6}, None]
    assert eg.jvp(loss, (layers,), ([{"bias": None, "weight": 1.0}, None],))[1] == 6
