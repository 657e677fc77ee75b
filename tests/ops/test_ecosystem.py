"""SciPy and scikit-learn, run on tensors.

SciPy reads SCIPY_ARRAY_API as it is imported, so the checks run in a process of their own.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

import eagerly as eg


def scipy_checks():
    from scipy import fft, interpolate, special, stats
    from scipy.cluster import vq

    x = np.random.default_rng(0).normal(size=(40, 6))
    functions = {
        "logsumexp": lambda x: special.logsumexp(x, axis=1),
        "zscore": stats.zscore,
        "fft": fft.fft,
        "rfftn": fft.rfftn,
        "whiten": vq.whiten,
        # It calls `diag` and `view`, which the standard lacks.
        "RBFInterpolator": lambda x: interpolate.RBFInterpolator(x, x[:, 0] * 1j)(x / 2),
    }
    return {name: (function, x) for name, function in functions.items()}


def sklearn_checks():
    from sklearn import (
        datasets,
        decomposition,
        discriminant_analysis,
        linear_model,
        metrics,
        preprocessing,
    )

    x, y = datasets.load_digits(return_X_y=True)
    scaler, ridge = preprocessing.StandardScaler(), linear_model.Ridge(solver="svd")
    pca = decomposition.PCA(10, svd_solver="full")
    lda = discriminant_analysis.LinearDiscriminantAnalysis()
    return {
        "StandardScaler": (scaler.fit_transform, x),
        "PCA": (lambda x: pca.fit(x).transform(x), x),
        "Ridge": (lambda x, y: ridge.fit(x, y).predict(x), x, y),
        "LinearDiscriminantAnalysis": (lambda x, y: lda.fit(x, y).predict_proba(x), x, y),
        # It calls `where` and `diff` in NumPy's forms, which the standard lacks.
        "roc_curve": (lambda y, score: metrics.roc_curve(y, score)[1], y % 2, x[:, 20]),
    }


def run_checks():
    import sklearn

    for name, (function, *arrays) in (scipy_checks() | sklearn_checks()).items():
        expected = function(*arrays)
        with sklearn.config_context(array_api_dispatch=True):
            result = function(*map(eg.asarray, arrays))
        assert isinstance(result, eg.Tensor), name
        np.testing.assert_allclose(result.numpy(), expected, 1e-7, 1e-8, err_msg=name, strict=True)
        print(name)


@pytest.fixture(scope="module")
def outcome():
    command = [sys.executable, "-W", "error", __file__]
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "name", ["logsumexp", "zscore", "fft", "rfftn", "whiten", "RBFInterpolator"]
)
def test_scipy_gives_tensors_that_match_its_numpy_results(outcome, name):
    assert name in outcome.stdout.split(), outcome.stderr


@pytest.mark.parametrize(
    "name", ["StandardScaler", "PCA", "Ridge", "LinearDiscriminantAnalysis", "roc_curve"]
)
def test_scikit_learn_gives_tensors_that_match_its_numpy_results(outcome, name):
    assert name in outcome.stdout.split(), outcome.stderr


if __name__ == "__main__":
    run_checks()


def test_matplotlib_takes_the_columns_of_a_tensor_for_data_sets():
    from matplotlib.figure import Figure

    counts, _, _ = Figure().subplots().hist(eg.arange(10.0).reshape(5, 2), bins=3)
    assert counts.shape == (2, 3)
