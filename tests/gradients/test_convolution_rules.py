"""The gradients of `conv2d`, held to its reference, in which it is linear."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import eagerly as eg
from eagerly.ops.nn import _convolution
from eagerly.ops.nn._convolution import CONV2D


def draw(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def pair(*choices):
        return pick(*choices), pick(*choices)

    groups, channels, filters = pick(1, 1, 3), pick(1, 2, 16), pick(1, 3)
    kernel, stride, dilation = pair(1, 2, 3, 5), pair(1, 1, 2, 3), pair(1, 1, 2)
    padding = "same" if stride == (1, 1) and pick(0, 1) else pair(0, 1, 2, 6)
    sides = [(k - 1) * d + pick(1, 6, 13, 20) for k, d in zip(kernel, dilation, strict=True)]
    shapes = [
        (*pick((), (1,), (3,)), groups * channels, *sides),
        (groups * filters, channels, *kernel),
        (groups * filters,),
    ]
    attrs = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    return rng, [rng.normal(size=shape) for shape in shapes], attrs


@pytest.mark.parametrize("seed", range(20))
def test_each_gradient_is_the_adjoint_of_the_convolution(seed):
    rng, (x, weight, bias), attrs = draw(seed)
    y, pull_back = eg.vjp(lambda *operands: eg.nn.conv2d(*operands, **attrs), x, weight, bias)
    g = rng.normal(size=y.shape)
    for at, gradient in enumerate(pull_back(g)):
        moved = [x * (at == 1), weight * (at == 0), bias * 0]
        moved[at] = direction = rng.normal(size=gradient.shape)
        change = CONV2D.reference(*moved, **attrs)
        assert_allclose(np.vdot(gradient.numpy(), direction), np.vdot(g, change), rtol=1e-9)


def loss(x, weight):
    return eg.sum(eg.nn.conv2d(x, weight, padding=1) ** 2)


@pytest.mark.parametrize("x, weight", [((0, 2), (3, 2)), ((2, 0), (3, 0)), ((2, 2), (0, 2))])
def test_empty_operands_have_zero_gradients(x, weight):
    operands = np.ones((*x, 4, 4)), np.ones((*weight, 3, 3))
    for gradient, operand in zip(eg.grad(loss, (0, 1))(*operands), operands, strict=True):
        assert gradient.shape == operand.shape and not gradient.numpy().any()


def test_a_graph_of_the_gradients_serves_other_batch_sizes():
    rng, gradients = np.random.default_rng(0), eg.grad(loss, (0, 1))
    weight = rng.normal(size=(3, 2, 3, 3))
    specs = [eg.TensorSpec((None, 2, 6, 6), eg.float64), eg.TensorSpec(weight.shape, eg.float64)]
    traced = eg.function(gradients, input_signature=specs)
    for batch in (2, 5, 1):
        x = rng.normal(size=(batch, 2, 6, 6))
        for got, expected in zip(traced(x, weight), gradients(x, weight), strict=True):
            assert_allclose(got, expected)


def test_a_batch_that_is_taken_in_parts_gives_the_same(monkeypatch):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(7, 2, 6, 5)), rng.normal(size=(3, 2, 3, 3))
    both = eg.value_and_grad(loss, (0, 1))
    run_alone_until = [both(image, weight) for image in x]
    monkeypatch.setattr(_convolution, "_PART_BYTES", 8000)
    value, (by_x, by_weight) = both(x, weight)
    assert_allclose(value, sum(each for each, _ in run_alone_until))
    assert_allclose(by_x, np.stack([each[0] for _, each in run_alone_until]))
    assert_allclose(by_weight, sum(each[1] for _, each in run_alone_until))
