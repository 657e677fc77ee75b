"""At repeated eigenvalues and singular values, a derivative is right or else it is NaN."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import eagerly as eg
from eagerly import linalg

RNG = np.random.default_rng(0)
TURN, OTHER = np.linalg.qr(RNG.normal(size=(2, 4, 4)))[0]
UNITARY = np.linalg.qr(RNG.normal(size=(4, 4)) + 1j * RNG.normal(size=(4, 4)))[0]
WEIGHTS, DIRECTION = RNG.normal(size=(2, 4, 4))
MATRICES = {
    "identity": np.eye(4),
    "two pairs": TURN * [1, 1, 3, 3] @ TURN.T,
    "low rank": TURN * [0, 0, 0, 2] @ TURN.T,
    "exact zeros": np.diag([0.0, 0, 1, 2]),
    "complex": UNITARY * [1, 2, 2, 2] @ UNITARY.conj().T,
    "batch": np.stack([2 * np.eye(4), TURN * [1, 2, 3, 4] @ TURN.T]),
}
at_each_matrix = pytest.mark.parametrize("x", MATRICES.values(), ids=MATRICES)


def by_eigh(x, f=lambda w: (w + 0.5) ** -0.5):
    w, v = linalg.eigh(x)
    return v * f(w)[..., None, :] @ eg.conj(v).mT


def by_svd(x, f=eg.sinh):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return u * f(s)[..., None, :] @ vh


def by_eig(x):
    w, v = linalg.eig(x)
    return eg.real(v * eg.exp(w) @ linalg.inv(v))


def has_nan(x):
    return np.isnan(x.numpy()).any()


def check_reverse(function, x):
    eg.check_gradients(function, x, order=1, modes=["reverse"])


@at_each_matrix
@pytest.mark.parametrize("function", [by_eigh, lambda x: by_svd(x + eg.eye(4))])
def test_a_matrix_function_has_a_nan_gradient(function, x):
    assert has_nan(eg.grad(lambda x: eg.sum(eg.real(function(x)) * WEIGHTS))(x))


def test_only_the_matrices_with_repeated_values_get_nans():
    gradient = eg.grad(lambda x: eg.sum(by_eigh(x) * WEIGHTS))
    assert_allclose(gradient(MATRICES["batch"])[1], gradient(MATRICES["batch"][1]))


@pytest.mark.parametrize("x", [TURN * [1, 2, 3, 4], (TURN * [1, 2, 3, 4])[:3], DIRECTION[:, :2]])
def test_a_function_of_distinct_singular_values_has_its_gradient_at_any_shape(x):
    check_reverse(by_svd, x)


@at_each_matrix
def test_functions_of_values_alone_have_theirs(x):
    check_reverse(lambda x: eg.sum(eg.exp(linalg.eigh(x).eigenvalues)), x)
    eg.check_gradients(lambda x: eg.sum(eg.exp(linalg.eigvalsh(x))), x, order=1)


def test_the_principal_component_is_not_troubled_by_values_that_differ_by_rounding():
    def explained(x):
        w, v = linalg.eigh(x)
        return v[:, -1] ** 2 * w[-1]

    check_reverse(explained, np.diag([1e-20, 2e-20, 3e-20, 2]))


def by_separate_calls(x):
    v = linalg.eigh(x).eigenvectors
    return v * eg.exp(linalg.eigvalsh(x)) @ v.T


OFF_DIAGONAL = 1 - np.eye(4)
UNKNOWABLE = {
    "values and vectors from separate calls": lambda x: eg.sum(by_separate_calls(x) * WEIGHTS),
    "one element of a logarithm": lambda x: by_eigh(x, eg.log)[1, 0],
    "even weights at zero": lambda x: eg.sum(by_eigh(x - eg.eye(4), eg.sin)),
    "no weight on the diagonal, by eig": lambda x: eg.sum(by_eig(x) * OFF_DIAGONAL),
    "one element of a root": lambda x: by_eigh(x, eg.sqrt)[0, 1],
    "the sum of a root": lambda x: eg.sum(by_eigh(x, eg.sqrt)),
    "the sum of a logarithm": lambda x: eg.sum(by_eigh(x, eg.log)),
    "a weighted logarithm": lambda x: eg.sum(by_eigh(x, eg.log) * WEIGHTS),
    "the sum, by svd": lambda x: eg.sum(by_svd(x)),
    "a zero singular value": lambda x: eg.sum(by_svd(x * [1, 2, 3, 0]) * WEIGHTS),
    "an exponential, by eig": lambda x: eg.sum(by_eig(x) * WEIGHTS),
    "one vector of several": lambda x: linalg.eigh(x).eigenvectors[:, 0] @ WEIGHTS[0],
    "one singular vector": lambda x: linalg.svd(x).U[:, 0] @ WEIGHTS[0],
}


@pytest.mark.parametrize("function", UNKNOWABLE.values(), ids=UNKNOWABLE)
def test_a_gradient_that_cannot_be_told_or_does_not_exist_is_nan(function):
    assert has_nan(eg.grad(function)(np.eye(4)))


@pytest.mark.parametrize("function", [by_eigh, by_svd, by_eig, by_separate_calls])
def test_a_matrix_function_has_a_nan_tangent(function):
    assert has_nan(eg.jvp(function, (np.eye(4),), (DIRECTION,))[1])


@pytest.mark.parametrize("values", [linalg.eigvalsh, linalg.svdvals, linalg.eigvals])
def test_second_derivatives_are_nan_even_at_a_minimum(values):
    def energy(x):
        return eg.sum(eg.real(values(x) - 1) ** 2)

    def along(function):
        return lambda x: eg.jvp(function, (x,), (direction,))[1]

    direction = np.array([[0.0, -1], [1, 0]])  # it sums to zero, and moves no value at first
    for second in (
        along(eg.grad(energy)),
        eg.grad(lambda x: eg.sum(eg.grad(energy)(x) * direction)),
    ):
        assert np.isnan(second(np.eye(2)).numpy()).all()
        assert not has_nan(second(np.diag([1.0, 2])))
    assert has_nan(along(along(lambda x: energy(2 * x)))(np.eye(2)))
    assert has_nan(eg.grad(along(lambda x: energy(2 * x)))(np.eye(2)))


def test_a_graph_of_the_gradient_can_be_saved(tmp_path):
    gradient = eg.grad(lambda x: eg.sum(by_eigh(x) * WEIGHTS))
    x = eg.asarray(MATRICES["batch"])
    eg.function(gradient).trace(x).save(tmp_path / "graph.safetensors")
    assert_allclose(eg.Graph.load(tmp_path / "graph.safetensors")(x), gradient(x))
