import array_api_strict as strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eagerly import fft

NORMS = ["backward", "ortho", "forward"]


def signals(name):
    real, imaginary = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    yield from (real.astype(dtype) for dtype in "fdi")
    if name not in ("rfft", "ihfft", "rfftn"):
        yield from ((real + 1j * imaginary).astype(dtype) for dtype in "FD")


def check(name, x, **options):
    result = getattr(fft, name)(x, **options).numpy()
    assert_array_equal(result, getattr(np.fft, name)(x, **options), strict=True)


def test_the_whole_extension_is_there():
    assert set(strict.fft.__all__) == set(fft.__all__)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
@pytest.mark.parametrize("options", [{}, {"n": 3}, {"n": 9, "axis": -3}])
def test_a_transform_along_one_axis_gives_numpys_bits(name, options):
    for x in signals(name):
        for norm in NORMS:
            check(name, x, norm=norm, **options)


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
@pytest.mark.parametrize("options", [{}, {"axes": [2, 0]}, {"s": (6, -1), "axes": (0, -1)}])
def test_a_transform_along_several_axes_gives_numpys_bits(name, options):
    for x in signals(name):
        for norm in NORMS:
            check(name, x, norm=norm, **options)


@pytest.mark.parametrize("name", ["fftshift", "ifftshift"])
@pytest.mark.parametrize("axes", [None, 0, [0, -1]])
def test_shifts(name, axes):
    check(name, next(signals(name)), axes=axes)


@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
def test_frequencies(name):
    check(name, 5, d=0.1)
    result = getattr(fft, name)(4, dtype=np.float32).numpy()
    assert_allclose(result, getattr(np.fft, name)(4).astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: fft.fft(x, n=0), ValueError, "0 points"),
        (lambda x: fft.irfft(x[:1]), ValueError, "0 points"),
        (lambda x: fft.irfft(x[:0], n=4), ValueError, "no frequencies"),
        (lambda x: fft.fft(x, axis=1), ValueError, "fft: axis 1"),
        (lambda x: fft.hfft(x, norm="unit"), ValueError, "norm"),
        (lambda x: fft.rfft(x * 1j), TypeError, "real numbers"),
        (lambda x: fft.fftn(x, s=(2, 2), axes=(0,)), ValueError, "differ in length"),
        (lambda x: fft.fftfreq(0), ValueError, "n > 0"),
    ],
)
def test_mistakes_raise_at_the_call(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(np.ones(4))
