"""Elementwise gradients at kinks and singular points, in both modes and on both paths."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import eagerly as eg

CASES = {
    "x**0": (lambda x: x**0, [0, 2], [0, 0]),
    "x**1": (lambda x: x**1, [0], [1]),
    "x**2": (lambda x: x**2, [0], [0]),
    "x**2.0": (lambda x: x**2.0, [0, -3], [0, -6]),
    "x**tensor": (lambda x: x ** eg.asarray([0, 1, 3]), [0, 0, 0], [0, 1, 0]),
    "0**y": (lambda y: 0**y, [1, 2], [0, 0]),
    "abs": (eg.abs, [-2, 0, 3], [-1, 0, 1]),
    "relu": (eg.nn.relu, [-2, 0, 3], [0, 0, 1]),
    "maximum": (lambda x: eg.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "minimum": (lambda x: eg.minimum(1, x), [0, 1, 2], [1, 0.5, 0]),
    "maximum with itself": (lambda x: eg.maximum(x, x), [1, inf], [1, 1]),
    "clip": (lambda x: eg.clip(x, 0, 2), [-1, 0, 1, 2, 3], [0, 0.5, 1, 0.5, 0]),
    "hypot": (lambda x: eg.hypot(x, 0), [0, -2], [0, -1]),
    "atan2": (lambda x: eg.atan2(x, x * 0), [0], [0]),
    "logaddexp": (lambda x: eg.logaddexp(x, -inf), [-inf, 1, inf], [0, 1, 1]),
    "floor": (eg.floor, [1, 1.5], [0, 0]),
    "sqrt": (eg.sqrt, [0], [inf]),
    "sqrt squared": (lambda x: eg.sqrt(x) ** 2, [0, 4], [0, 1]),
    "a NaN that is used": (lambda x: eg.sqrt(x) * 2, [-1], [nan]),
    "sqrt not taken": (lambda x: eg.where(x > 0, eg.sqrt(x), 0), [-1, 0, 4], [0, 0, 0.25]),
    "x log x not taken": (lambda x: eg.where(x > 0, x * eg.log(x), 0), [-1, 0, 1], [0, 0, 1]),
    "sinc not taken": (lambda x: eg.where(x != 0, eg.sin(x) / x, 1), [0], [0]),
    "overflow not taken": (lambda x: eg.where(x < 9, eg.tanh(eg.exp(x) - inf), x), [1e4], [1]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_special_point_has_its_documented_gradient(name, dtype):
    f, x, expected = CASES[name]
    x, weights = np.array(x, dtype), np.arange(2, len(x) + 2)
    y, pull_back = eg.vjp(f, x)
    (gradient,), (_, tangent) = pull_back(weights), eg.jvp(f, (x,), (weights,))
    assert (gradient.dtype, tangent.dtype) == (x.dtype, y.dtype)
    assert_array_equal(gradient, weights * expected)
    assert_array_equal(tangent, weights * expected)


def test_a_branch_not_taken_adds_nothing_on_the_engine_or_to_second_order():
    eg.warm_up()
    f, x, expected = CASES["sqrt not taken"]
    x, slope = np.tile(np.float32(x), 200_000), eg.grad(lambda x: eg.sum(f(x)))
    assert_array_equal(slope(x), np.tile(expected, 200_000))
    for second in eg.jvp(slope, (x,), (x * 0 + 1,))[1], eg.grad(lambda x: eg.sum(slope(x)))(x):
        assert_array_equal(second[:3], [0, 0, -1 / 32])


def test_broadcasting_and_promotion_are_undone():
    a, b = np.float32([[1], [2], [3]]), np.float64([[10, 20]])
    left, right = eg.grad(lambda a, b: eg.sum(a * b), (0, 1))(a, b)
    assert_array_equal(left, np.float32([[30], [30], [30]]), strict=True)
    assert_array_equal(right, np.float64([[6, 6]]), strict=True)


def test_a_complex_gradient_points_uphill():
    assert_allclose(eg.grad(lambda z: eg.abs(z) ** 2)(3 + 4j), 6 + 8j)
    assert_allclose(eg.grad(lambda z: eg.real(z * z))(3 + 4j), 6 - 8j)
