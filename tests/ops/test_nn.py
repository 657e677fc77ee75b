import numpy as np
import pytest
import scipy.special
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import eagerly as eg
from eagerly import nn

floats = pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])


@pytest.fixture(params=[1, 5000], ids=["on the caller", "on the engine"])
def rows(request):
    """Repeats rows, since only large work goes to the engine."""
    eg.warm_up()
    return lambda values, dtype: np.tile(np.array(values, dtype), (request.param, 1))


@floats
def test_softmax_is_stable_at_extremes(dtype, rows):
    big = np.finfo(dtype).max
    x = [[-inf, -inf], [-inf, 1], [inf, 1], [inf, inf], [big, -big], [-big, -big], [nan, 0]]
    expected = [[0, 0], [0, 1], [1, 0], [0.5, 0.5], [1, 0], [0.5, 0.5], [nan, nan]]
    assert_array_equal(nn.softmax(rows(x, dtype)).numpy(), rows(expected, dtype), strict=True)


@floats
def test_log_softmax_stays_finite_where_softmax_rounds_to_zero(dtype, rows):
    x = rows([[-500, 0, 500], [-inf, -inf, -inf], [inf, -inf, -inf]], dtype)
    expected = rows([[-1000, -500, 0], [-inf, -inf, -inf], [0, -inf, -inf]], dtype)
    assert_array_equal(nn.log_softmax(x).numpy(), expected, strict=True)


@floats
def test_logsumexp_is_stable_at_extremes(dtype, rows):
    big = np.finfo(dtype).max
    x = rows([[-inf, -inf], [-inf, 1], [inf, 1], [inf, -inf], [big, big], [nan, 1]], dtype)
    expected = rows([[-inf], [1], [inf], [inf], [big], [nan]], dtype)
    assert_array_equal(nn.logsumexp(x, -1, keepdims=True).numpy(), expected, strict=True)


def test_empty_rows_are_allowed():
    x = np.zeros((2, 0))
    assert_array_equal(nn.logsumexp(x, axis=1).numpy(), [-inf, -inf])
    for function in (nn.softmax, nn.log_softmax, nn.layer_norm):
        assert function(x).numpy().shape == (2, 0)


@floats
@pytest.mark.parametrize("function", [nn.relu, nn.softplus, nn.gelu, lambda x: nn.gelu(x, "tanh")])
def test_rectifiers_are_zero_far_left_and_the_identity_far_right(function, dtype, rows):
    big = np.finfo(dtype).max
    x = rows([[-inf, -big, -1000, 50, 1000, big, inf, nan]], dtype)
    assert_array_equal(function(x).numpy(), np.maximum(x, 0), strict=True)


@pytest.mark.parametrize(("dtype", "rtol"), [("f4", 1e-6), ("f8", 1e-14)])
def test_sigmoid_and_softplus_keep_their_precision_in_the_tails(dtype, rtol):
    x = np.r_[-inf, np.linspace(-80, 100, 999), inf].astype(dtype)
    assert_allclose(nn.sigmoid(x).numpy(), scipy.special.expit(x.astype(float)), rtol)
    assert_allclose(nn.softplus(x).numpy(), np.logaddexp(x.astype(float), 0), rtol)


@floats
def test_layer_norm_survives_huge_and_constant_rows(dtype, rows):
    big = np.finfo(dtype).max
    x = rows([[big, -big] * 3, [big] * 6, [1e4 / 3] * 6, [big, big / 2] * 3], dtype)
    expected = rows([[1, -1] * 3, [0] * 6, [0] * 6, [1, -1] * 3], dtype)
    assert_allclose(nn.layer_norm(x).numpy(), expected, 1e-6, strict=True)


def test_layer_norm_takes_a_weight_or_a_bias_alone():
    x, other = np.array([1.0, 3.0]), np.array([10.0, 20.0])
    assert_allclose(nn.layer_norm(x, other, eps=0).numpy(), [-10, 20])
    assert_allclose(nn.layer_norm(x, bias=other, eps=0).numpy(), [9, 21])
    assert_allclose(nn.layer_norm(x, other, other, eps=3).numpy(), [5, 30])


def test_integers_are_computed_as_float64():
    assert_allclose(nn.softmax(np.array([1, 1], "i1")).numpy(), np.array([0.5, 0.5]), strict=True)


@pytest.mark.parametrize("classes", [3, 32, 33])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_cross_entropy_is_log_softmax_at_the_label_however_many_classes(classes, axis):
    rng = np.random.default_rng(0)
    logits = np.moveaxis(rng.normal(size=(classes, 2, 5)), 0, axis).copy()
    labels = rng.integers(classes, size=(2, 5))
    logs = nn.log_softmax(logits, axis).numpy()
    expected = -np.take_along_axis(logs, np.expand_dims(labels, axis), axis).squeeze(axis)
    losses = nn.cross_entropy(logits, labels, axis=axis, reduction="none")
    np.testing.assert_array_equal(losses.numpy(), expected)


def test_cross_entropy_ignores_masked_classes():
    logits = np.array([[-500, 0, 500], [0, -inf, 0]], "f4")
    losses = nn.cross_entropy(logits, [0, 2], reduction="none").numpy()
    assert_allclose(losses, [1000, np.log(2)], 1e-6)
    assert_allclose(nn.cross_entropy(logits.T, [0, 2], axis=0).numpy(), losses.mean())


@pytest.mark.parametrize("label", [np.int8(-1), np.int64(3), np.uint64(2**64 - 1)])
def test_a_label_out_of_range_fails_late(label):
    loss = nn.cross_entropy(np.zeros((1, 3)), np.array([label]))
    with pytest.raises(IndexError, match=f"label {label} is out of range for 3 classes"):
        loss.numpy()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: nn.softmax(x, 2), ValueError, "softmax: axis 2"),
        (lambda x: nn.softmax(x * 1j), TypeError, "softmax is not defined for complex"),
        (lambda x: nn.relu(x * 1j), TypeError, "relu is not defined for complex"),
        (lambda x: nn.gelu(x, "fast"), ValueError, "approximate"),
        (lambda x: nn.layer_norm(x, np.ones(2)), ValueError, "layer_norm: shape"),
        (lambda x: nn.layer_norm(x, eps=-1), ValueError, "eps"),
        (lambda x: nn.cross_entropy(x, [0.0, 1.0]), TypeError, "integer labels"),
        (lambda x: nn.cross_entropy(x, [0]), ValueError, r"labels of shape \(2,\)"),
        (lambda x: nn.cross_entropy(x, [0, 1], reduction="max"), ValueError, "reduction"),
    ],
)
def test_mistakes_raise_at_the_call(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(np.zeros((2, 3)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("classes", [2, 40])
def test_a_mean_loss_is_finite_although_losses_or_their_sum_overflow(dtype, classes):
    huge = np.finfo(dtype).max
    logits = np.zeros((4, classes), dtype)
    logits[:, 0], logits[0, 1] = huge, -huge
    assert eg.nn.cross_entropy(logits, [1, 1, 0, 0]).item() == pytest.approx(0.75 * huge)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_layer_norm_with_no_eps_is_the_same_at_every_scale(dtype):
    limits = np.finfo(dtype)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp - 2)
    rows = np.ldexp(np.array([0, 1, 3], dtype), exponents[:, None])
    result = eg.nn.layer_norm(rows, eps=0).numpy()
    expected = np.broadcast_to(np.array([-4, -1, 5]) / 14**0.5, rows.shape)
    np.testing.assert_allclose(result, expected, 8 * limits.eps)
