"""Gradients at ties, zeros, extremes and singular points, where finite differences cannot judge."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import eagerly as eg
from eagerly import linalg, nn

INF, NAN = np.inf, np.nan


def gradient(function, x):
    x = eg.asarray(x, dtype=getattr(x, "dtype", float))
    with eg.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    result = tape.gradient(y, x)
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    return result


def entropy(x):
    p = nn.softmax(x)
    return eg.where(p > 0, p * eg.log(p), 0)


CASES = {
    "max shares ties": (eg.max, [0.6, 0.6, 0.3], [0.5, 0.5, 0]),
    "min shares ties by row": (
        lambda x: eg.min(x, axis=-1) * [3, 4],
        [[1, 1, 1], [2, 0, 0]],
        [[1, 1, 1], [0, 2, 2]],
    ),
    "max of infinities": (eg.max, [INF, 1, INF], [0.5, 0, 0.5]),
    "max of a NaN": (eg.max, [1, NAN, 2], [0, 1, 0]),
    "max of many halves": (lambda x: eg.max(x) * 4096, np.zeros(4096, "e"), np.ones(4096)),
    "max pooling shares ties": (
        lambda x: nn.max_pool2d(x, 2) * 3,
        [[[5, 5], [5, 1]]],
        [[[1, 1], [1, 0]]],
    ),
    "pooling nothing but padding": (
        lambda x: nn.max_pool2d(x, 2, padding=1, dilation=2),
        [[[1]]],
        [[[0]]],
    ),
    "padding takes no share": (lambda x: nn.max_pool2d(x, 3, padding=1), [[[-INF]]], [[[1]]]),
    "unique shares ties": (lambda x: eg.unique_values(x) * [1, 4], [3, 1, 3], [2, 1, 2]),
    "sort keeps ties in order": (lambda x: eg.sort(x) * [1, 2, 3], [5, 5, 0], [2, 3, 1]),
    "top_k": (lambda x: eg.top_k(x, 2).values * [1, 2], [5, 7, 5], [2, 1, 0]),
    "repeated indices add": (lambda x: x[[0, 0, 2]] * [1, 10, 100], [1, 2, 3], [11, 0, 100]),
    "prod with a zero": (eg.prod, [2, 0, 3, 4], [0, 24, 0, 0]),
    "prod with two zeros": (eg.prod, [0, 0, 3], [0, 0, 0]),
    "prod that underflows": (eg.prod, [1e-200, 1e-200], [1e-200, 1e-200]),
    "prod's Hessian at zeros": (lambda x: gradient(eg.prod, x)[0], [0, 0, 3], [0, 3, 0]),
    "running product with zeros": (eg.cumulative_prod, [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
    "squared norm at zero": (lambda x: linalg.vector_norm(x) ** 2, [0, 0], [0, 0]),
    "complex norm at zero": (linalg.vector_norm, np.zeros(2, complex), [0, 0]),
    "std of a constant": (eg.std, [2, 2, 2], [0, 0, 0]),
    "log_softmax far apart": (
        lambda x: -nn.log_softmax(x)[0],
        np.float32([-500, 0, 500]),
        [-1, 0, 1],
    ),
    "cross_entropy far apart": (
        lambda x: nn.cross_entropy(x, 0),
        np.float32([-500, -INF, 500]),
        [-1, 0, 1],
    ),
    "logsumexp of nothing": (nn.logsumexp, [-INF, -INF], [0, 0]),
    "logsumexp with a mask": (nn.logsumexp, [-INF, 1], [0, 1]),
    "logsumexp of infinity": (nn.logsumexp, [INF, 1], [1, 0]),
    "logsumexp of huge ties": (nn.logsumexp, np.float32([3e38, 3e38]), [0.5, 0.5]),
    "entropy with a mask": (entropy, [0, -INF, 0], [0, 0, 0]),
    "sigmoid": (nn.sigmoid, np.float32([-INF, -500, 0, 500, INF]), [0, 0, 0.25, 0, 0]),
    "softplus": (nn.softplus, np.float32([-INF, -500, 0, 40, INF]), [0, 0, 0.5, 1, 1]),
    "gelu": (nn.gelu, [-INF, -40, 0, 40, INF], [0, 0, 0.5, 1, 1]),
    "single gelu": (nn.gelu, np.float32([-INF, -1e30, 0, 1e30, INF]), [0, 0, 0.5, 1, 1]),
    "tanh gelu": (lambda x: nn.gelu(x, "tanh"), np.float32([-INF, 0, 1e30, INF]), [0, 0.5, 1, 1]),
    "layer_norm of a huge constant": (
        lambda x: nn.layer_norm(x, eps=0.25)[0] * 3,
        np.float32([3e38] * 3),
        [4, -2, -2],
    ),
    "det at rank n - 1": (linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "det of a stack with singular members": (
        linalg.det,
        [np.zeros((2, 2)), [[1, 2], [3, 4]], [[0, 5], [0, 0]]],
        [np.zeros((2, 2)), [[4, -3], [-2, 1]], [[0, 0], [-5, 0]]],
    ),
    "complex singular det": (linalg.det, np.array([[1j, 2], [1j, 2]]), [[2, 1j], [-2, -1j]]),
    "pinv at the identity": (lambda x: linalg.pinv(x)[0, 1], np.eye(2), [[0, -1], [0, 0]]),
    "eigenvalues at the identity": (lambda x: linalg.eigh(x)[0], np.eye(2), np.eye(2)),
    "the unread triangle": (linalg.cholesky, np.eye(2), [[0.5, 0], [1, 0.5]]),
    "spectral norm at the identity": (lambda x: linalg.norm(x, 2), np.eye(2), np.eye(2) / 2),
    **{
        f"vector norm {order} at zero": (lambda x, p=order: linalg.norm(x, p), [0, 0], [0, 0])
        for order in (2, 1, 3, 0.5, INF, -INF, -1)
    },
    **{
        f"matrix norm {order} at zero": (lambda x, p=order: linalg.norm(x, p), [[0] * 2] * 3, 0)
        for order in ("fro", "nuc", 1, 2, INF)
    },
}


@pytest.mark.parametrize(("function", "x", "expected"), CASES.values(), ids=CASES)
def test_a_gradient_follows_its_convention(function, x, expected):
    tolerance = 1e-15 * (np.abs(expected).max() >= 0.5)
    assert_allclose(gradient(function, x).numpy(), expected, 1e-6, tolerance)


@pytest.mark.parametrize("function", [eg.erf, nn.gelu])
def test_ops_for_single_precision_alone_agree_with_double(function):
    x = np.linspace(-6, 6, 97)  # differences in float32 would pass an error of a thousandth
    assert_allclose(gradient(function, x.astype("f")), gradient(function, x), atol=1e-6)


def test_a_derivative_that_does_not_exist_is_a_late_error():
    result = gradient(lambda x: linalg.slogdet(x).logabsdet, np.zeros((2, 2)))
    with pytest.raises(linalg.LinAlgError):
        result.numpy()


def written(write):
    def function(x, y):
        x = x * 1
        view = x[::-1]
        write(x, y)
        return x, view * view

    return function


def through_a_reshaped_transpose(x, y):
    x = x.T * 1  # so that its layout is not its gradient's
    x.T.reshape(-1)[2:5] = y * y
    return x * x


def through_views_of_pairs(x, y):
    z, pairs = x * 1j, x.real[:, :2].copy()
    z.view(float)[1:, 1::2] = y.real
    pairs.view(complex)[:, 0] *= y
    return z.T * z, pairs.T**2, z.view(float).T * pairs.view(complex)[:, 0]


PROGRAMS = {
    "element": written(lambda x, y: x.__setitem__((1, -1), y[0])),
    "row with extra axes": written(lambda x, y: x.__setitem__(1, y[None, None])),
    "repeated indices": written(lambda x, y: x.__setitem__(([0, 2, 0], [1, 1, -2]), y)),
    "repeated rows": written(lambda x, y: x.__setitem__([0, 0], eg.stack([y, y * y]))),
    "mask": written(lambda x, y: x.__setitem__(np.eye(3, dtype=bool), y)),
    "mask of data": written(lambda x, y: x.__setitem__(x.real > 0, x[x.real > 0] * y[0])),
    "views of views": written(lambda x, y: x.T[1:][0].__imul__(y)),
    "overlap": written(lambda x, y: x.__setitem__(slice(1, None), x[:-1] * y)),
    "real part": written(lambda x, y: x.real.__setitem__(0, y.real)),
    "pairs as complex": through_views_of_pairs,
    "in-place sort": written(lambda x, y: x.real.sort(0)),
    "reshaped transpose": through_a_reshaped_transpose,
    "separated indices": lambda x, y: (x[..., None] * y)[[0, 1], :, [[2], [0]]],
    "data-dependent lengths": lambda x, y: eg.concat([x[x.real > 0][1:], y]).cumsum() ** 2,
    "negative axes": lambda x, y: (
        eg.roll(x, 1, axis=-2) * eg.flip(x, axis=-1).cumprod(-2) * eg.prod(x, axis=-2),
        eg.moveaxis(x[None] * y[:, None, None], -1, 0),
        eg.repeat(x, [2, 0, 1], axis=-2),
    ),
    "empty axes": lambda x, y: (
        eg.prod(x[:0], axis=0) * y,
        eg.concat([x[:, :0], x], axis=1),
        x[:0].cumprod(0),
        x[[]],
    ),
    "a scalar": lambda x, y: (
        y[0][()],
        y[0][None],
        eg.prod(y[0]),
        eg.pad(x, 1, constant_values=y[0]),
    ),
    "transforms of mixed dtypes": lambda x, y: (
        eg.fft.irfftn(eg.fft.rfftn(x.real, s=(4, 5)) * y, s=(2, 5)),
        eg.fft.hfft(x, n=7, axis=0),
        eg.fft.fftshift(eg.fft.fft(y, n=2)),
    ),
    "solve with mixed dtypes": lambda x, y: (linalg.solve(x.real, y), linalg.solve(x, y.real)),
    "eigenvalues of a rotation": lambda x, y: (
        linalg.eigvals(x - x.T + eg.eye(3) * y[0]) ** 2 @ np.ones(3)
    ),
    "random draws": lambda x, y: (
        (rng := eg.random.default_rng(1)).normal(x.real, abs(y)),
        rng.uniform(y.real, 9),
        rng.exponential(abs(y)),
        rng.permutation(x),
        rng.choice(y, 5),
    ),
}


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_matches_finite_differences(program, dtype):
    real, imag = np.random.default_rng(0).normal(size=(2, 4, 3))
    values = real + 1j * imag if dtype is complex else real
    eg.check_gradients(program, values[:3], values[3])


def test_no_rule_waits_for_a_value(gate):
    def everything(x):
        image, y = x[None], x * 1
        y[[0, 0]] = x[1:]
        parts = [
            *(f(x) for f in (linalg.det, linalg.pinv, linalg.eigvals, linalg.cholesky, eg.prod)),
            *(f(x)[0] for f in (linalg.svd, linalg.qr, linalg.eigh, eg.sort, eg.fft.rfft)),
            nn.cross_entropy(nn.layer_norm(y), [0, 1, 2]),
            nn.conv2d(nn.max_pool2d(image, 3, 1, 1), image[None]),
            x[x > 1],
            eg.unique_values(x),
        ]
        return [eg.sum(abs(part)) for part in parts]

    shut = gate()
    result = gradient(everything, eg.asarray([[4.0, 1, 0], [1, 3, 0], [0, 0, 2]]) * 1)
    assert not result.done()
    shut.open()
    assert np.isfinite(result.numpy()).all()
