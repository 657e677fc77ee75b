"""`linalg`, beside array-api-strict."""

import array_api_strict as strict
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose

import eagerly as eg
from eagerly import linalg
from eagerly.cpu import _gufuncs
from eagerly.ops.linalg import _factorizations

SQUARE = ["cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "slogdet"]
ANY = ["diagonal", "matrix_norm", "matrix_transpose", "pinv", "qr", "svd", "svdvals", "trace"]
CALLS = [
    *((name, {}) for name in [*SQUARE, *ANY, "vector_norm"]),
    *(("matrix_norm", {"ord": n, "keepdims": True}) for n in ("nuc", 1, -1, 2, -2, inf, -inf)),
    *(("vector_norm", {"ord": n, "axis": (-1, 0)}) for n in (0, 1, -1, 2, 2.5, inf, -inf)),
    ("cholesky", {"upper": True}),
    ("diagonal", {"offset": -9}),
    ("matrix_rank", {"rtol": 0.5}),
    ("pinv", {"rtol": 0.5}),
    ("qr", {"mode": "complete"}),
    ("svd", {"full_matrices": False}),
    ("trace", {"offset": 1}),
]


def draw(shape, dtype):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_same(result, expected):
    if isinstance(expected, tuple):
        assert result._fields == expected._fields
        for pair in zip(result, expected, strict=True):
            assert_same(*pair)
    else:
        assert_allclose(result.numpy(), np.from_dlpack(expected), 1e-4, 1e-5, strict=True)


def test_the_whole_extension_is_there():
    assert {*strict.linalg.__all__, "eig", "eigvals"} <= set(linalg.__all__)


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_a_function_of_matrices_agrees_with_the_standard(name, options):
    for dtype in "fdFD":
        for shape in [(3, 4), (2, 4, 3), (0, 2, 2), (2, 0, 0)]:
            x = draw(shape, dtype)
            if name in SQUARE:
                x = x @ x.mT.conj() + np.eye(shape[-2], dtype=dtype)
            if not x.size and (name == "matrix_rank" or options.get("ord", 1) != 1):
                continue
            expected = getattr(strict.linalg, name)(strict.asarray(x), **options)
            assert_same(getattr(linalg, name)(x, **options), expected)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("cross", (2, 1, 3), (4, 3)),
        ("cross", (3,), (3,)),
        ("outer", (2,), (3,)),
        ("solve", (3, 3, 3), (3,)),
        ("solve", (3, 3, 3), (3, 3)),
        ("solve", (3, 3), (2, 3, 1)),
        ("solve", (0, 0), (0,)),
        ("vecdot", (2, 1, 3), (4, 3)),
    ],
)
def test_a_function_of_two_operands_agrees_with_the_standard(name, first, second):
    x, y = draw(first, "f"), draw(second, "F")[::-1].copy()
    expected = getattr(strict.linalg, name)(strict.asarray(x), strict.asarray(y))
    assert_same(getattr(linalg, name)(x, y), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ord": 1},
        {"axis": 0},
        {"axis": 1, "ord": inf},
        {"axis": (1, 0), "ord": 1, "keepdims": True},
    ],
)
def test_norm_is_numpys(options):
    x = draw((2, 3), "d")
    assert_allclose(linalg.norm(x, **options).numpy(), np.linalg.norm(x, **options), strict=True)


def test_each_matrix_may_have_its_own_tolerance():
    x = np.stack([np.diag([1, 0.1, 0])] * 2)
    assert linalg.matrix_rank(x).numpy().tolist() == [2, 2]
    assert linalg.matrix_rank(x, rtol=[0.5, 0.01]).numpy().tolist() == [1, 2]
    assert_allclose(linalg.pinv(x, rtol=[0.5, 0.01]).numpy()[:, 1, 1], [0, 10])


def test_integers_become_float64_except_in_powers():
    x = np.array([[1, 1], [1, 0]], "i2")
    assert linalg.inv(x).numpy().dtype == linalg.vector_norm(x).numpy().dtype == np.float64
    assert linalg.matrix_power(x, 10).numpy().tolist() == [[89, 55], [55, 34]]


def test_a_float16_norm_does_not_overflow_on_the_way():
    result = linalg.vector_norm(np.array([300, 400], "f2")).numpy()
    assert_allclose(result, np.float16(500), strict=True)


def test_a_diagonal_follows_its_matrix_and_is_read_only():
    x = eg.zeros((2, 2))
    diagonal = linalg.diagonal(x)
    x[1, 1] = 5
    assert diagonal.numpy().tolist() == [0, 5]
    with pytest.raises(ValueError, match="read-only"):
        diagonal[0] = 1


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky, lambda x: linalg.solve(x, x)])
@pytest.mark.parametrize("side", [2, 100])
def test_a_singular_matrix_fails_late(function, side):
    result = function(eg.zeros((side, side)))
    assert result.shape == (side, side)
    with pytest.raises(np.linalg.LinAlgError):
        result.numpy()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (linalg.inv, "inv needs square matrices"),
        (lambda x: linalg.matrix_power(x, 2), "matrix_power needs square"),
        (lambda x: linalg.svd(x[0]), "svd needs matrices"),
        (lambda x: linalg.solve(x[:, :2], x[0]), "number of equations"),
        (lambda x: linalg.qr(x, mode="r"), "mode"),
        (lambda x: linalg.matrix_norm(x, ord=3), "ord"),
        (lambda x: linalg.cross(x, x, axis=-2), "length 3"),
        (lambda x: linalg.outer(x, x), "two vectors"),
    ],
)
def test_mistakes_raise_at_the_call(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(np.ones((2, 3)))


@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("name", ["det", "slogdet", "svdvals", "eigvalsh", "eigvals"])
def test_a_small_result_of_large_matrices_has_numpys_bits_without_the_gil(name, dtype, monkeypatch):
    def spy(*arguments):
        released.append(call_released(*arguments))
        return released[-1]

    eg.warm_up()
    released, call_released = [], _gufuncs.call_released
    monkeypatch.setattr(_gufuncs, "call_released", spy)
    monkeypatch.setattr(_factorizations, "_LONG_NS", 0)
    x = np.random.default_rng(0).standard_normal((2, 1, 9 if name == "svdvals" else 13, 13))
    x = x.astype(dtype)
    function = getattr(eg.linalg, name)
    np.testing.assert_array_equal(function(eg.asarray(x).mT), getattr(np.linalg, name)(x.mT))
    assert released == [True]
    if name == "eigvals":
        with pytest.raises(np.linalg.LinAlgError):
            function(eg.asarray(x).mT * np.nan).numpy()
