"""`check_gradients` notices small errors, and raises no false alarm."""

import numpy as np
import pytest

import eagerly as eg
from eagerly.gradients._core._table import describe, table
from eagerly.ops._array._elementwise import COS, MULTIPLY, SIN
from eagerly.ops._array._reductions import CUMULATIVE_SUM

X = np.array([[0.3, -1.2], [2.0, 0.7]])


@pytest.fixture
def plant(monkeypatch):
    def replace_rules(op, operands, pointwise=True, **rules):
        monkeypatch.setitem(table, op, describe(operands, **rules))
        table[op].pointwise = pointwise

    return replace_rules


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("x", [X, X * 1e-6, X + 1j, 0.3, np.linspace(-1, 1, 10_000)])
def test_an_error_of_a_thousandth_is_noticed(plant, mode, x):
    eg.check_gradients(eg.sin, x, modes=[mode])
    plant(SIN, "x", x=lambda x: eg.cos(x) * 1.001)
    with pytest.raises(AssertionError, match=rf"args\[0\], in {mode} mode"):
        eg.check_gradients(eg.sin, x, modes=[mode], order=1)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_an_error_in_the_second_order_alone_is_noticed(plant, mode):
    plant(COS, "x", x=lambda x: eg.sin(x) * -1.001)
    eg.check_gradients(eg.sin, X, order=1)
    with pytest.raises(AssertionError, match=f"in {mode} over {mode} mode"):
        eg.check_gradients(eg.sin, X, modes=[mode])


def test_a_small_gradient_is_not_hidden_by_a_large_one(plant):
    plant(SIN, "x", x=lambda x: eg.cos(x) * 1.001)
    with pytest.raises(AssertionError, match=r"args\[1\]\['b'\]"):
        eg.check_gradients(lambda n, p: p["a"] * n + eg.sin(p["b"]), 1000, {"a": X, "b": X})


def test_a_missing_conjugate_is_noticed(plant):
    plant(MULTIPLY, "x, y", pointwise=False, x=lambda g, y: g * y, y=lambda g, x: g * x)
    eg.check_gradients(eg.multiply, X, X.T, modes=["reverse"])
    with pytest.raises(AssertionError):
        eg.check_gradients(eg.multiply, X + 1j, X.T * 1j, modes=["reverse"])


def test_an_error_that_even_weights_hide_is_noticed(plant):
    plant(CUMULATIVE_SUM, "x", pointwise=False, x=lambda g: eg.flip(eg.cumulative_sum(g)))
    with pytest.raises(AssertionError):
        eg.check_gradients(eg.cumulative_sum, X.ravel(), modes=["reverse"])


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("function", [lambda x: x * np.nan, lambda x: eg.asarray(x.numpy() * 2)])
def test_a_nan_or_a_detour_through_numpy_does_not_pass(function, mode):
    with pytest.raises(AssertionError):
        eg.check_gradients(function, X, modes=[mode])


def test_right_gradients_pass():
    eg.check_gradients(eg.tanh, X.astype("f"))
    eg.check_gradients(eg.abs, np.array([1e-6, 1]))
    eg.check_gradients(lambda x: eg.nn.softmax(x).sum(), X)
    eg.check_gradients(lambda x: {"y": x.__imul__(x), "at": x.argmax()}, eg.Variable(X), order=3)


def test_a_check_that_would_check_nothing_is_refused():
    for function, x in [(eg.sin, 1), (eg.argmax, X)]:
        with pytest.raises(TypeError, match="real or complex"):
            eg.check_gradients(function, x)
    for options in [{"order": 0}, {"modes": []}, {"modes": ["rev"]}]:
        with pytest.raises(ValueError, match="order of at least 1"):
            eg.check_gradients(eg.sin, X, **options)
