from collections import deque

import numpy as np
import pytest
import scipy.special

import eagerly as eg

MATRIX = np.array([[4.125, -1.5, 0], [2.25, 7, 1], [0.5, 3, 19.75]])

# Each is given an array, and then a tensor.
ASYNCHRONOUS = """
    x.sum(); x.sum(0, np.float32); x.prod(1, keepdims=True); x.mean((0, 1)); x.mean(dtype="f4")
    x.var(ddof=1); x.std(0); x.max(1); x.min(); x.all(0); x.any(); x.argmax(); x.argmin(1)
    x.cumsum(); x.cumprod(1); x.argsort(); x.argsort(None); x.astype(int); x.copy(); x.conj()
    x.reshape(9); x.reshape(1, -1); x.reshape((9, 1)); x.T.ravel(); x.flatten(); x.T; x.mT
    x.transpose(); x.transpose(1, 0); x.transpose((0, 1)); x.swapaxes(0, -1); x[None].squeeze()
    x.repeat(2, 0); x.take([1, 8]); x.take([1], 1); x.nonzero(); x.clip(0, 3); x.real; x.imag
    x.round(); x.round(2); x.round(-1); x.astype(int).round(-1); x.dot(x); x.dot(2)
    x.dot(x[None])
    np.tanh(x); np.exp2(x); np.fmax(x, 1); np.modf(x); np.frexp(x); np.ldexp(x, 2); MATRIX @ x
    np.vecdot(x, x); np.float32(2) * x; MATRIX + x; scipy.special.expit(x)
    np.add.reduce(x); np.maximum.reduce(x, axis=None); np.multiply.accumulate(x, 1)
    np.sum(x, axis=0); np.sum(x, 1, out=None); np.mean(x); np.amax(x); np.std(x, ddof=1)
    np.concatenate([x, MATRIX], 1); np.stack((x, x), axis=-1); np.hstack([x[0], 1])
    np.hstack([x, x])
    np.vstack([x, x[0]]); np.where(x > 1, x, 0); np.where(x); np.clip(x, 0, None); np.clip(x, max=1)
    np.reshape(x, -1); np.transpose(x); np.flip(x, 0); np.roll(x, 1); np.tile(x, 2); np.sort(x)
    np.sort(x, None); np.tril(x, -1); np.triu(x); np.diff(x); np.expand_dims(x, 0); np.copy(x)
    np.moveaxis(x, 0, 1); np.broadcast_to(x, (2, 3, 3)); np.zeros_like(x); np.full_like(x, 2)
    np.take(x, x.argmax()); np.take_along_axis(x, np.argsort(x), axis=1); np.around(x, 1)
    np.unique(x.astype(int)); np.searchsorted(x[2], 2); np.isin(x, [7]); np.count_nonzero(x)
    np.dot(MATRIX, x); np.outer(x, x[0]); np.einsum("ij,kj", x, x); np.tensordot(x, x, 1)
    np.meshgrid(x[0], x[1]); np.cumulative_sum(x, axis=0); np.real(x)
    np.take_along_axis(x, np.arange(2), None); np.einsum("ij->j", x, optimize=True)
    np.linalg.inv(x); np.linalg.det(x); np.linalg.solve(x, x[0]); np.linalg.svd(x); np.linalg.qr(x)
    np.linalg.eigh(x); np.linalg.eigvalsh(x); np.linalg.cholesky(x); np.linalg.slogdet(x)
    np.linalg.norm(x); np.linalg.norm(x, 1); np.linalg.norm(x, 1, 0); np.linalg.matrix_power(x, 2)
    np.fft.fft(x); np.fft.irfft(x, n=4); np.fft.fftn(x); np.fft.fftshift(x)
"""
ON_VALUES = """
    np.median(x); np.sum(x, where=x > 1); np.add(x, 1, dtype="f4"); np.subtract.reduce(x)
    np.add.outer(x, x); np.where(x > 1, "yes", "no"); np.unique(x); np.tril(x[0])
    np.block([[x, x]]); np.take(MATRIX, x.argmax()); np.linalg.qr(x, mode="r")
    np.add(x, MATRIX.astype(object)); np.frompyfunc(abs, 1, 1)(x); np.linalg.eigh(x, "U")
    np.concatenate([x, x], dtype="f4"); np.reshape(x, 9, order="F"); np.linalg.eigvals(x)
"""


def expressions(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def evaluate(expression, x):
    result = eval(expression, {"np": np, "scipy": scipy, "MATRIX": MATRIX, "x": x})
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("expression", expressions(ASYNCHRONOUS))
def test_numpy_code_stays_asynchronous(gate, expression):
    shut = gate()
    results = evaluate(expression, eg.positive(MATRIX))
    shut.open()
    for result, expected in zip(results, evaluate(expression, MATRIX), strict=True):
        assert type(result) is eg.Tensor
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-13, strict=True)


@pytest.mark.parametrize("expression", expressions(ON_VALUES))
def test_anything_else_is_computed_by_numpy(expression):
    results = evaluate(expression, eg.asarray(MATRIX))
    for result, expected in zip(results, evaluate(expression, MATRIX), strict=True):
        assert type(result) is type(expected)
        np.testing.assert_array_equal(result, expected, strict=True)


WRITES = """
    np.add(x, 1, out=x); np.sqrt(4, out=x[0]); np.matmul(x, x, out=x); np.modf(x, out=(x, None))
    np.divmod(x[2], 2, out=(x[0], x[1])); np.add(x, 1, out=x, where=x > 1); np.add.at(x, [0, 0], 1)
    np.add.reduce(x, out=x[0]); np.sum(x, axis=1, out=x[0]); np.copyto(x, 3); np.put(x, [4], 8)
    np.fill_diagonal(x, 0); x.fill(2); x.sort(); x.ravel().fill(1); x[:, :1].ravel().fill(1)
    x.flatten().fill(1); np.nan_to_num(x, nan=1)
"""


@pytest.mark.parametrize("expression", expressions(WRITES))
def test_writes_reach_the_tensor(expression):
    tensor, array = eg.asarray(MATRIX), MATRIX.copy()
    evaluate(expression, tensor)
    evaluate(expression, array)
    np.testing.assert_array_equal(tensor.numpy(), array)


def test_out_is_what_is_returned():
    x = eg.ones(2)
    assert np.exp(x, out=x) is np.add(x, 1, out=x, where=True) is np.cumsum(x, out=x) is x
    with pytest.raises(TypeError, match="cannot be stored in int64"):
        np.exp(x, out=eg.zeros(2, dtype=int))


def test_adding_a_tensor_to_an_array_in_place_writes_to_the_array():
    array = original = np.ones(2)
    array += eg.ones(2)
    assert array is original
    assert array.tolist() == [2, 2]


def test_questions_about_shape_and_dtype_do_not_wait(gate):
    gate()
    x = eg.ones((2, 3), dtype=eg.float32)
    assert (np.shape(x), np.ndim(x), np.size(x), np.iscomplexobj(x)) == ((2, 3), 2, 6, False)
    assert np.result_type(x, 1j) == eg.complex64


def test_tensors_may_come_in_any_container():
    assert np.concatenate(deque([eg.ones(1), eg.ones(1)]), dtype="f4").tolist() == [1, 1]


@pytest.mark.parametrize(
    ("fail", "error"), [(lambda: eg.asarray("text"), TypeError), (lambda: 2.0**9999, OverflowError)]
)
def test_a_failure_that_a_submit_delivers_is_not_taken_for_the_calls_own(fail, error):
    x = eg.asarray([1, 5])
    with eg.Executor(in_flight_limit=4) as executor:
        eg.wait([executor.submit(fail)])
        with pytest.raises(error):
            for _ in range(10):
                assert np.less(x, 3).tolist() == [True, False]


def test_a_mask_is_kept():
    masked = np.ma.array([1.0, 2.0], mask=[True, False])
    assert np.add(eg.ones(2), masked).tolist() == [None, 3]


def test_other_array_types_get_their_turn():
    class Other:
        def __array_ufunc__(self, *args, **kwargs):
            return "other"

        __array_function__ = __array_ufunc__

    assert np.add(eg.ones(1), Other()) == np.concatenate([eg.ones(1), Other()]) == "other"


@pytest.mark.parametrize("order", "CFAK")
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x.swapaxes(0, 1)[::-1]])
def test_methods_take_an_order(view, order):
    array = np.arange(24).reshape(2, 3, 4)
    tensor, array = view(eg.asarray(array)), view(array)
    assert tensor.ravel(order).tolist() == tensor.flatten(order).tolist()
    assert tensor.ravel(order).tolist() == array.ravel(order).tolist()
    assert tensor.copy(order).numpy().strides == array.copy(order).strides
    if order != "K":
        assert (
            tensor.reshape(4, 6, order=order).tolist() == array.reshape(4, 6, order=order).tolist()
        )


def test_flat_writes_through_or_refuses():
    x = eg.zeros((2, 2))
    x.flat[::3] += 1
    assert x.tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match="read-only"):
        x.T.flat[1] = 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.take(x, x[0] > 0),
        lambda x: np.sum(x[0, 0, ...], axis=0),
        lambda x: np.argsort(x[0, 0, ...]),
        lambda x: np.searchsorted(x[:, 2].astype("f2"), 1e-9),
        lambda x: np.isin(x.astype("f2"), 1e-9),
        lambda x: x.argsort(kind="stable"),
        lambda x: x.diagonal(1, 1, 0),
        lambda x: np.trace(x, -1),
        lambda x: np.clip(x, 0, 1, x),
        lambda x: np.sum(x, 0, None, x[:1], True),
        lambda x: np.put(a=x, ind=[0], v=5),
        lambda x: np.flipud(x)[0].fill(3),
    ],
)
def test_less_common_calls_do_what_numpy_does(call):
    tensor, array = eg.asarray(MATRIX), MATRIX.copy()
    np.testing.assert_array_equal(np.asarray(call(tensor)), np.asarray(call(array)), strict=True)
    assert tensor.tolist() == array.tolist()
