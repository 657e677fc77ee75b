import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal

from eagerly import nn

IMAGE = np.arange(1.0, 10.0).reshape(1, 3, 3)


@pytest.mark.parametrize(("padding", "mode"), [("valid", "valid"), ("same", "same"), (2, "full")])
def test_conv2d_is_a_cross_correlation_summed_over_channels(padding, mode):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(2, 7, 8)), rng.normal(size=(1, 2, 3, 3))
    expected = sum(scipy.signal.correlate2d(x[c], weight[0, c], mode) for c in range(2)) + 5
    assert_allclose(nn.conv2d(x, weight, [5.0], padding=padding).numpy(), expected[None])


def test_stride_dilation_and_groups():
    x, weight = np.concatenate([IMAGE, -IMAGE]), np.ones((2, 1, 2, 2))
    assert nn.conv2d(x, weight, dilation=2, groups=2).numpy().tolist() == [[[20]], [[-20]]]
    assert nn.conv2d(x, weight, stride=(1, 2), groups=2).numpy()[0].tolist() == [[12], [24]]


def test_an_even_kernel_is_padded_more_at_the_end():
    result = nn.conv2d(IMAGE, np.ones((1, 1, 1, 2)), padding="same").numpy()
    assert result[0, 0].tolist() == [3, 5, 3]


@pytest.mark.parametrize("dtype", ["i1", "f4"])
def test_padding_never_wins_a_maximum(dtype):
    result = nn.max_pool2d(-IMAGE.astype(dtype), 2, padding=1).numpy()
    assert_array_equal(result, np.array([[[-1, -2], [-4, -5]]], dtype), strict=True)


def test_ceil_mode_keeps_the_window_that_runs_over_the_edge():
    assert nn.max_pool2d(IMAGE, 2).numpy().tolist() == [[[5]]]
    assert nn.max_pool2d(IMAGE, 2, ceil_mode=True).numpy().tolist() == [[[5, 6], [8, 9]]]
    assert nn.avg_pool2d(IMAGE, 2, ceil_mode=True).numpy().tolist() == [[[3, 4.5], [7.5, 9]]]


def test_padding_counts_towards_a_mean_unless_told_not_to():
    assert nn.avg_pool2d(IMAGE, 2, padding=1).numpy().tolist() == [[[0.25, 1.25], [2.75, 7]]]
    result = nn.avg_pool2d(IMAGE, 2, padding=1, count_include_pad=False)
    assert result.numpy().tolist() == [[[1, 2.5], [5.5, 7]]]


def test_large_windows_pool_too():
    x = np.random.default_rng(0).normal(size=(2, 3, 24, 10))
    blocks = x.reshape(2, 3, 2, 12, 1, 10)
    assert_array_equal(nn.max_pool2d(x, (12, 10)).numpy(), blocks.max((3, 5)))
    assert_allclose(nn.avg_pool2d(x, (12, 10)).numpy(), blocks.mean((3, 5)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: nn.conv2d(IMAGE[0], w), "needs axes"),
        (lambda w: nn.conv2d(IMAGE, w, groups=2), "needs a weight"),
        (lambda w: nn.conv2d(IMAGE, w, np.ones(2)), "bias must have shape"),
        (lambda w: nn.conv2d(IMAGE, w, dilation=3), "does not fit"),
        (lambda w: nn.conv2d(IMAGE, w, stride=0), "stride"),
        (lambda w: nn.conv2d(IMAGE, w, stride=2, padding="same"), "stride 1"),
        (lambda w: nn.max_pool2d(IMAGE, 4), "does not fit"),
        (lambda w: nn.avg_pool2d(IMAGE, 2, padding=2), "at most half"),
    ],
)
def test_mistakes_raise_at_the_call(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(np.ones((1, 1, 2, 2)))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("size", [1, 2, (1, 3), (3, 9), (9, 1), 11])
def test_an_average_of_the_greatest_numbers_is_finite(dtype, size):
    limits = np.finfo(dtype)
    x = np.full((2, 11, 11), limits.max) * np.array([1, -1], dtype)[:, None, None]
    result = nn.avg_pool2d(x, size).numpy()
    np.testing.assert_allclose(result / x[:, :1, :1], 1, 16 * limits.eps)
