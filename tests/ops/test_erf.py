import subprocess
import sys

import numpy as np
import pytest
import scipy.special

import eagerly as eg
from eagerly.ops._array._erf import ERF_FLOAT32, GELU_FLOAT32

EDGES = [-np.inf, -3e38, -4.0, -0.0, 0.0, 1e-42, 4.0, 3e38, np.inf, np.nan]


def test_float32_erf_is_within_a_few_ulp():
    x = np.r_[np.linspace(-4.5, 4.5, 200_001), np.geomspace(1e-35, 1, 5000)].astype(np.float32)
    exact = scipy.special.erf(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_max_ulp(eg.erf(x).numpy(), exact, 8)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_erf_is_exactly_one_far_out_and_keeps_signs_and_nan(dtype):
    result = eg.erf(np.array([-np.inf, -7, -0.0, 0.0, 7, 6e4, np.inf, np.nan], dtype)).numpy()
    np.testing.assert_array_equal(
        result, np.array([-1, -1, 0, 0, 1, 1, 1, np.nan], dtype), strict=True
    )
    assert np.signbit(result[2:4]).tolist() == [True, False]


@pytest.mark.parametrize(("given", "dtype"), [("i4", "f8"), ("c8", "c8"), ("c16", "c16")])
def test_erf_takes_integers_and_complex_numbers(given, dtype):
    result = eg.erf(np.array([1, -2], given)).numpy()
    np.testing.assert_allclose(result, scipy.special.erf([1, -2]).astype(dtype), 1e-6, strict=True)


@pytest.mark.parametrize(("function", "op"), [(eg.erf, ERF_FLOAT32), (eg.nn.gelu, GELU_FLOAT32)])
def test_the_engine_gives_the_same_bits_as_numpy(function, op):
    eg.warm_up()
    x = np.r_[np.linspace(-7, 7, 100_000), EDGES * 8].astype(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(function(x).numpy(), op.scalar_fn(x), strict=True)


def test_only_double_precision_loads_scipy():
    script = """
import sys, numpy as np, eagerly as eg
eg.erf(np.ones(3, "f4")).numpy()
assert "scipy.special" not in sys.modules and "numpy.random" not in sys.modules
assert abs(eg.erf(1.0).numpy() - 0.8427007929497149) < 1e-15
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
