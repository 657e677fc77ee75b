"""Views, arrangements, reductions, sorting and searching, held to NumPy and to the standard."""

import itertools

import array_api_strict
import numpy as np
import pytest

import eagerly as eg

DTYPES = "bool int8 uint8 int32 uint64 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905


def sample(shape, dtype):
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 9, shape) * (rng.random(shape) < 0.8)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return np.asarray(values, dtype)


def assert_identical(actual, expected):
    if isinstance(expected, tuple | list):
        assert isinstance(actual, tuple)
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
        return
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.numpy(), expected, strict=True)
    if expected.dtype.kind == "f":
        zeros = expected == 0
        assert (np.signbit(actual.numpy()) == np.signbit(expected))[zeros].all()


EXPRESSIONS = """
xp.reshape(x, (4, -1)); xp.reshape(x.T, (6, 4)); xp.reshape(x[:0], (0, 7)); xp.reshape(s, (1, 1))
xp.permute_dims(x, (-1, 0, 1)); xp.matrix_transpose(x); xp.moveaxis(x, (0, 1), (-1, 0))
xp.expand_dims(x, -1); xp.expand_dims(x, (0, -2)); xp.squeeze(x[:1, :, :1], (0, -1))
xp.squeeze(x[:1]); xp.flip(x); xp.flip(x, axis=(0, -1)); xp.flip(s); xp.unstack(x, axis=-1)
xp.unstack(v); xp.broadcast_to(v, (2, 5)); xp.broadcast_arrays(x[:, :1], x[0], s)
xp.concat([x, x[:, :1]], axis=-2); xp.concat([x.T, v, s], axis=None); xp.concat([v, [0.5]])
xp.stack([x, x], axis=-1); xp.stack([s, s]); xp.roll(x, 5); xp.roll(x, (1, -7), axis=(0, 2))
xp.roll(x, 1, axis=(1, 2)); xp.roll(x[:0], 1); xp.roll(s, 1); xp.roll(x.T, 0, axis=0)
xp.tile(x, (2,)); xp.tile(v, (2, 0, 3)); xp.tile(s, ()); xp.repeat(x, 2); xp.repeat(s, 0)
xp.repeat(x, [2, 0, 1], axis=1); xp.repeat(v, [2]); xp.tril(x); xp.triu(x, k=-1); xp.tril(x, k=999)
xp.triu(x[:, :0], k=1); xp.meshgrid(v, v[:2], v[:3]); xp.meshgrid(v, v[:2], indexing="ij")
xp.meshgrid(v); xp.meshgrid(); xp.diff(x); xp.diff(x, n=2, axis=1, prepend=x, append=s)
xp.diff(v, n=9); xp.diff(v, n=0); xp.pad(x, 1); xp.pad(v, (2, 1), constant_values=1)
xp.pad(x[0], ((0, 7), (2, 0)), "reflect"); xp.pad(v, 2, mode="edge"); xp.pad(v, 7, "wrap")
xp.sum(x, axis=()); xp.sum(x, axis=(0, -1), keepdims=True); xp.sum(x, dtype=xp.complex128)
xp.prod(v); xp.prod(x[:0], axis=0); xp.max(x, axis=1); xp.min(x); xp.all(x, axis=0); xp.any(s)
xp.cumulative_sum(v); xp.cumulative_sum(s); xp.cumulative_sum(x.T, axis=1, include_initial=True)
xp.cumulative_prod(x, axis=0, dtype=x.dtype); xp.cumulative_prod(v[:0], include_initial=True)
xp.argmax(x); xp.argmin(x.T, axis=-1, keepdims=True); xp.argmax(x, keepdims=True); xp.argmin(s)
xp.count_nonzero(x); xp.count_nonzero(x, axis=(0, 1), keepdims=True); xp.count_nonzero(s)
xp.nonzero(x); xp.nonzero(v[:0]); xp.isin(x, v); xp.isin(1, x, invert=True); xp.isin(x, -1)
xp.searchsorted(xp.sort(v), x, side="right"); xp.searchsorted(v, 3, sorter=xp.argsort(v))
xp.sort(x, axis=0); xp.sort(x.T); xp.sort(v[:0]); xp.argsort(x, axis=1, stable=True)
xp.unique_all(x); xp.unique_counts(x.T); xp.unique_inverse(s); xp.unique_all(x[:0])
"""


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().replace("\n", "; ").split("; "))
def test_results_are_numpys(expression):
    for dtype in DTYPES:
        arrays = {"x": sample((2, 3, 4), dtype), "v": sample(5, dtype), "s": sample((), dtype)}
        tensors = {name: eg.asarray(array) for name, array in arrays.items()}
        assert_identical(
            eval(expression, {"xp": eg, **tensors}), eval(expression, {"xp": np, **arrays})
        )


MISTAKES = """
xp.reshape(x, (5,)); xp.reshape(x.T, (5, -1)); xp.reshape(x.T, (6,), copy=False)
xp.permute_dims(x, (0,)); xp.permute_dims(x, (0, 0)); xp.matrix_transpose(x[0]); xp.squeeze(x, 0)
xp.moveaxis(x, 0, (0, 1)); xp.expand_dims(x, 3); xp.broadcast_to(x, (3,)); xp.flip(x, axis=2)
xp.concat([]); xp.concat([x, x.T]); xp.concat([x, x[0]]); xp.stack([x, x.T]); xp.tile(x, (-1,))
xp.roll(x, (1, 2, 3), axis=(0, 1)); xp.repeat(x, -1); xp.repeat(x, [1, 2]); xp.tril(x[0])
xp.pad(x, -1); xp.pad(x, 1, "other"); xp.pad(x, (1, 2, 3)); xp.pad(x[:0], 1, "edge")
xp.diff(x, n=-1); xp.meshgrid(x[0], indexing="yx"); xp.sum(x, axis=(0, -2)); xp.max(x[:0])
xp.cumulative_sum(x); xp.argmax(x[:0]); xp.nonzero(x[0, 0]); xp.searchsorted(x, 1)
xp.searchsorted(x[0], 1, side="up"); xp.sort(x[0, 0]); xp.top_k(x, 4); xp.take_along_axis(x, [0])
"""


@pytest.mark.parametrize("expression", MISTAKES.strip().replace("\n", "; ").split("; "))
def test_mistakes_raise_at_the_call(expression, gate):
    gate()
    with pytest.raises(ValueError):
        eval(expression, {"xp": eg, "x": eg.zeros((2, 3))})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7,), (3, 5, 4), (2051, 3)])
def test_statistics_have_numpys_bits(dtype, shape):
    a = sample(shape, dtype)
    for axis, keepdims in itertools.product([None, 0, -1], [False, True]):
        settings = {"axis": axis, "keepdims": keepdims}
        assert_identical(eg.mean(a, **settings), np.mean(a, **settings))
        for correction in (0, 1, 0.3):
            settings["correction"] = correction
            with np.errstate(over="ignore"):
                assert_identical(eg.var(a, **settings), np.var(a, **settings))
                assert_identical(eg.std(a, **settings), np.std(a, **settings))


def test_statistics_without_enough_elements_are_nan():
    results = [
        eg.mean([]),
        eg.var([]),
        eg.var([1.0, 2.0], correction=2),
        eg.std([1.0], correction=3),
    ]
    assert all(np.isnan(result.numpy()) for result in results)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(5,), (3000,), (40, 70)])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_keeps_equal_elements_in_order(dtype, shape, descending):
    a = np.random.default_rng(1).choice([0.0, -0.0, 1, -1, np.nan, np.inf], shape).astype(dtype)
    for axis in range(a.ndim):
        settings = {"axis": axis, "descending": descending}
        order = np.from_dlpack(array_api_strict.argsort(array_api_strict.asarray(a), **settings))
        assert_identical(eg.argsort(a, **settings), order)
        assert_identical(eg.sort(a, **settings), np.take_along_axis(a, order, axis))


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [0, 1, 4, 9])
def test_top_k_is_the_start_of_a_stable_sort(largest, k):
    a = np.random.default_rng(2).choice([0.0, -0.0, 1, 2, 3, np.nan], (9, 30))
    values, indices = eg.top_k(a, k, axis=0, largest=largest)
    assert_identical(indices, eg.argsort(a, axis=0, descending=largest).numpy()[:k])
    assert_identical(values, eg.sort(a, axis=0, descending=largest).numpy()[:k])


def test_each_nan_is_unique_and_zeros_are_one_value():
    found = eg.unique_counts([np.nan, 0.0, np.nan, -0.0])
    assert found.counts.numpy().tolist() == [2, 1, 1]
    assert eg.unique_values([np.nan, 1.0, np.nan, 1.0]).shape == (3,)


def test_a_scalar_is_looked_up_in_the_arrays_dtype():
    assert eg.searchsorted(np.float32([0.1, 0.1]), 0.1, side="right").numpy() == 2
    assert eg.isin(np.uint64([2**64 - 1, 2**64 - 2]), 2**64 - 1).numpy().tolist() == [True, False]


def test_results_whose_length_depends_on_data_do_not_wait(gate):
    x, shut = eg.asarray([2, 0, 2]), gate()
    results = [*eg.nonzero(x), *eg.unique_all(x), eg.repeat(x, x)]
    assert [(result.ndim, result.done()) for result in results] == [(1, False)] * 6
    shut.open()
    assert [result.shape for result in results] == [(2,), (2,), (2,), (3,), (2,), (4,)]


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32, np.complex64])
def test_a_large_count_of_nonzeros_is_numpys(dtype, axis):
    array = np.random.default_rng(0).integers(-1, 2, (1024, 512)).astype(dtype)
    count = eg.count_nonzero(array, axis=axis).numpy()
    np.testing.assert_array_equal(count, np.count_nonzero(array, axis), strict=True)


@pytest.mark.parametrize("shape", [(2, 3, 2, 3, 4), (7, 9, 8, 11, 30)])
@pytest.mark.parametrize("axis", [(0, 4), (1, 1, 3), (4, 3, 2, 1, 0, 4)])
def test_a_roll_over_many_axes_in_any_layout_is_numpys(shape, axis):
    eg.warm_up()
    array, shift = np.arange(np.prod(shape)).reshape(shape), (1, -2, 10**30, 5, 1, 3)[: len(axis)]
    reduced = [step % shape[index] for step, index in zip(shift, axis, strict=True)]
    for x in array, np.asfortranarray(array[::-1])[::-1]:
        rolled = eg.roll(eg.asarray(x, copy=False), shift, axis=axis)
        np.testing.assert_array_equal(rolled.numpy(), np.roll(array, reduced, axis))


@pytest.mark.parametrize("k", [0, 2, -1])
def test_diag_goes_from_a_vector_to_a_matrix_and_back(k):
    for vector in np.array([1, np.inf], "f4"), np.array([True]), np.zeros(0, "i1"):
        matrix = eg.diag(vector, k)
        np.testing.assert_array_equal(matrix.numpy(), np.diag(vector, k), strict=True)
        np.testing.assert_array_equal(eg.diag(matrix, k).numpy(), vector, strict=True)
    with pytest.raises(ValueError, match="a vector or a matrix"):
        eg.diag(1.0, k)


@pytest.mark.parametrize(
    "expression",
    [
        "xp.isin(numbers * 2**40, numbers[::3] * 2**40)",
        "xp.isin(numbers, numbers[::3], invert=True)",
        "xp.isin(numbers * 1j, numbers[:99] * 1j)",
        "xp.repeat(numbers, 20)",
        "xp.repeat(xp.tile(numbers, 20), xp.tile(numbers % 3, 20))",
        "xp.sort(xp.unique_values(numbers))",
    ],
)
def test_what_is_cut_up_to_let_go_of_the_gil_gives_numpys_result(expression):
    numbers = np.random.default_rng(0).integers(0, 10**6, 300_000)
    expected = eval(expression, {"xp": np, "numbers": numbers})
    assert np.array_equal(eval(expression, {"xp": eg, "numbers": eg.asarray(numbers)}), expected)


def test_a_long_scatter_adds_every_value():
    indices = np.random.default_rng(0).integers(0, 99, 600_000)
    assert np.array_equal(eg.scatter_add(eg.zeros(99, dtype=int), indices, 1), np.bincount(indices))
