"""On a GPU, ops, gradients and a model give what they give on the CPU."""

import itertools
import logging
import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly._ir._op import Kind
from eagerly.ops._core._dispatch import apply, constant
from tests.gradients import test_every_rule as rules
from tests.ops import test_registry as examples

pytestmark = pytest.mark.usefixtures("gpu")

DTYPES = [np.dtype(code) for code in "?bhilBHILefdFD"]
ELEMENTWISE = [op for op in examples.OPS if op.kind is Kind.ELEMENTWISE]


@pytest.fixture
def on_host(caplog):
    """Gives what has been logged as running on the host."""
    caplog.set_level(logging.DEBUG, "eagerly.cuda")
    return lambda: [record.getMessage() for record in caplog.records]


def there(array):
    """A tensor on the GPU that is laid out as `array` is."""
    if array.flags.c_contiguous:
        return eg.asarray(array, device="cuda:0")
    if array.flags.f_contiguous:
        return eg.permute_dims(there(array.T), tuple(reversed(range(array.ndim))))
    return there(np.repeat(array, 2, -1)[::-1].copy())[::-1][..., ::2]


def assert_close(got, expected, label="", ulps=64, operands=()):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), label
    if got.dtype.kind not in "fc" or not ulps:
        np.testing.assert_array_equal(got, expected, label)
        return
    eps = max(float(np.finfo(x.dtype).eps) for x in (got, *operands) if x.dtype.kind in "fc")
    tolerance = min(ulps * eps, 0.02)
    with np.errstate(all="ignore"):
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        np.testing.assert_allclose(got, expected, tolerance, tolerance * scale, err_msg=label)


def rebuilt(name, results):
    """Of a factorization, what does not depend on the signs that it leaves open."""
    if name == "qr":
        return [results[0] @ results[1], np.abs(results[1])]
    if name == "svd":
        u, s, vh = results
        return [s, u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :]]
    if name == "eigh":
        values, vectors = results
        return [values, vectors * values[..., None, :] @ vectors.conj().mT]
    return results


@pytest.mark.parametrize(
    "op", [x for x in examples.OPS if not x.is_transfer], ids=lambda op: op.name
)
def test_every_op_in_every_layout(op):
    for arrays, attrs in [*examples.cases(op, "sync"), *examples.cases(op, "async")]:
        label = f"{op.name} of {[(a.dtype, a.shape, a.strides) for a in arrays]} with {attrs}"
        expected = examples.as_tuple(apply(op, *map(constant, arrays), **attrs))
        with eg.device("cuda:0"):
            got = examples.as_tuple(apply(op, *(operands := list(map(there, arrays))), **attrs))
        assert all(tensor.device == "cuda:0" for tensor in got)
        ulps = 0 if op.name.startswith("random_") else 256
        values = (rebuilt(op.name, [x.numpy() for x in each]) for each in (got, expected))
        for pair in zip(*values, strict=True):
            assert_close(*pair, label, ulps, arrays)
        for operand, array in zip(operands, arrays, strict=True):
            np.testing.assert_array_equal(operand.numpy(), array, f"an operand of {label}")


@pytest.mark.parametrize("op", rules.OPS, ids=lambda op: op.name)
def test_every_derivative(op):
    with eg.device("cuda:0"):
        rules.test_derivatives_match_finite_differences_to_second_order(op)


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        small = np.array([0, 1, 2, 3, 7, 8, 31, 32, 64, -1, -2, -7]).astype(dtype)
        return np.concatenate([small, np.array([limits.min, limits.max], dtype)])
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, 0.1, 0.5, 1, 2.5, 3, 100, limits.max, np.inf, np.nan]
    reals = np.array([sign * size for size in sizes for sign in (1, -1)], limits.dtype)
    if dtype.kind == "f":
        return reals
    parts = np.array([0, 0.5, -3, np.inf, np.nan], limits.dtype)
    return np.array(list(itertools.product(parts, parts))).view(dtype).ravel()


@pytest.mark.parametrize("op", ELEMENTWISE, ids=lambda op: op.name)
def test_edge_values_of_every_dtype(op):
    count = op.ufunc.nin if op.ufunc else op.scalar_fn.__code__.co_argcount
    for dtype in DTYPES:
        arrays = [x.ravel() for x in np.meshgrid(*[edges(dtype)] * count)]
        if op.name == "erf" and dtype.char not in "dD":  # which its wrapper never passes
            continue
        if op.name == "hypot":  # at the greatest number, an error of rounding is an overflow
            arrays = [x / 2 if dtype == np.float64 else x for x in arrays]
        if op.name == "pow" and dtype.kind == "i":
            arrays[1] = arrays[1] & 63
        try:
            expected = apply(op, *arrays).numpy()
        except TypeError:
            continue
        got, label = apply(op, *map(there, arrays)).numpy(), f"{op.name} of {dtype}"
        if expected.dtype.kind not in "fc" or (op.exact and dtype.kind != "c"):
            np.testing.assert_array_equal(got, expected, label, strict=True)
            if expected.dtype.kind == "f" and op.name not in ("maximum", "minimum", "nextafter"):
                zero = expected == 0
                np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(expected[zero]))
        else:
            limits = np.finfo(expected.dtype)
            slack = {"rtol": 8 * limits.eps, "atol": 4 * limits.smallest_subnormal}
            with np.errstate(all="ignore"):
                np.testing.assert_allclose(got, expected, **slack, err_msg=label, strict=True)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast(source):
    for target in DTYPES:
        values = edges(source)
        if source.kind == "c" and target.kind not in "bc":
            continue
        if source.kind == "f" and target.kind in "iu":  # beyond its range NumPy promises nothing
            values = values[(np.abs(values) <= 100) & ((values > -1) | (target.kind == "i"))]
        expected = eg.astype(values, target)
        assert_close(eg.astype(there(values), target), expected, f"to {target}", ulps=0)


@pytest.mark.parametrize("name", ["sum", "max", "any", "prod"])
@pytest.mark.parametrize("shape", [(300_001,), (65, 4100), (70, 3, 130), (0, 3)], ids=str)
def test_long_reductions_over_any_axes(name, shape):
    array = np.random.default_rng(0).uniform(0.999, 1.001, shape)
    for count in range(len(shape) + 1):
        for axis in itertools.combinations(range(len(shape)), count):
            for x in (array, array.T, array > 1.00099) if array.size or name != "max" else ():
                expected = getattr(np, name)(x, axis)
                assert_close(getattr(eg, name)(there(x), axis=axis), expected, f"{axis}", 4096)


@pytest.mark.parametrize("size", [5, 2**14 + 3])
def test_a_result_does_not_depend_on_where_batches_end(size, gate):
    def expression(a, b):
        c = eg.tanh(a * b + a) * b - a / (b + 0.1)
        return eg.nn.softmax(c * c + a) + eg.astype(eg.astype(c, "f2") * 3 + 1, "f4")

    a, b = (x[1:] for x in map(there, np.random.default_rng(0).random((2, size), "f4")))
    with eg.Executor(mode="sync"):
        alone = expression(a, b).numpy()
    shut = gate()
    fused = expression(a, b)
    shut.open()
    np.testing.assert_array_equal(fused.numpy(), alone)
    np.testing.assert_array_equal(eg.function(expression)(a, b).numpy(), alone)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: eg.sort(x, descending=True),
        eg.sort,
        eg.argsort,
        eg.argmax,
        eg.argmin,
        eg.count_nonzero,
        lambda x: eg.nonzero(x)[0],
        lambda x: eg.unique_all(x).inverse_indices,
        lambda x: eg.unique_all(x).indices,
        lambda x: eg.searchsorted(eg.sort(x), x),
        lambda x: eg.isin(x, x[:7]),
        lambda x: eg.top_k(x, 5)[1],
    ],
)
@pytest.mark.parametrize("extra", [1.0, np.nan, 1e-45])
def test_ties_zeros_subnormals_and_nan_are_ordered_as_in_numpy(function, extra):
    values = np.array([0.0, -0.0, 0.0, -1.0, extra], "f4")
    array = np.random.default_rng(0).choice(values, 5000)
    got, expected = function(there(array)).numpy(), function(eg.asarray(array)).numpy()
    assert got.tobytes() == expected.tobytes()


def test_parts_of_a_scalar_that_goes_by_value_are_read_in_a_kernel(on_host):
    def program(scalar, z):
        spread = eg.broadcast_to(scalar, z.shape)
        return z.imag * scalar.imag + spread.real * z.real + scalar[None].view("f4")

    z, traced = np.arange(8, dtype="f4").reshape(2, 4).view("c8"), eg.function(program)
    for value in (1 + 2j, 3 - 4j, 5j, 6, 7 + 8j):  # enough calls for a table to be replayed
        scalar = np.array(value, "c8")
        assert_close(traced(there(scalar), there(z)), program(eg.asarray(scalar), z), ulps=0)
    assert not on_host()


def test_repeated_indices_take_effect_in_order(on_host):
    rng = np.random.default_rng(0)
    indices, values = rng.integers(-9, 9, 50_000), rng.standard_normal((50_000, 3), "f4")
    added, assigned = np.zeros((2, 9, 3), "f4")
    np.add.at(added, indices, values)
    assigned[indices] = values
    x = eg.zeros((9, 3), dtype="f4", device="cuda:0")
    np.testing.assert_array_equal(eg.scatter_add(x, indices, values).numpy(), added)
    x[there(indices)] = values
    np.testing.assert_array_equal(x.numpy(), assigned)
    assert on_host() == []


@pytest.mark.parametrize(
    ("error", "function"),
    [
        (IndexError, lambda x: x[:, there(np.array([-3]))]),
        (IndexError, lambda x: x[..., None, there(np.array(2))]),
        (IndexError, lambda x: x[there(np.array([0])), there(np.array([2], "u1"))]),
        (IndexError, lambda x: eg.scatter_add(x, [2], 1.0)),
        (IndexError, lambda x: eg.take_along_axis(x, [[0], [5]])),
        (IndexError, lambda x: eg.nn.cross_entropy(x, [0, -1])),
        (ValueError, lambda x: eg.astype(x, int) ** there(np.array([-1, 1]))),
        (ValueError, lambda x: eg.repeat(x, there(np.array([-1, 2])), axis=0)),
        (np.linalg.LinAlgError, eg.linalg.inv),
        (np.linalg.LinAlgError, lambda x: eg.linalg.inv(eg.stack([x, x]))),
        (np.linalg.LinAlgError, lambda x: eg.linalg.solve(x, x)),
        (np.linalg.LinAlgError, lambda x: eg.linalg.cholesky(-x)),
        (np.linalg.LinAlgError, lambda x: eg.linalg.svdvals(x * np.nan)),
    ],
)
def test_what_numpy_refuses_fails_late(error, function):
    result = function(there(np.ones((2, 2))))
    with pytest.raises(error):
        result.numpy()


def test_a_users_op_and_ufunc_run_on_the_host(on_host):
    from scipy.special import gammaln

    array = np.arange(1.0, 7.0).reshape(2, 3)
    twice = eg.define_op(lambda x: np.array(x.tolist()) * 2, rule=lambda x: (x.shape, x.dtype))
    assert_close(twice(there(array).T), array.T * 2)
    assert_close(gammaln(there(array)), gammaln(array))
    assert len(on_host()) == 2


def test_a_convolution_and_its_gradient_stay_on_the_gpu(on_host):
    def loss(x, w):
        return eg.sum(eg.nn.max_pool2d(eg.nn.relu(eg.nn.conv2d(x, w, padding=1)), 2) ** 2)

    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((8, 8, 32, 32)), rng.standard_normal((16, 8, 3, 3))
    expected = eg.grad(loss, (0, 1))(*map(eg.asarray, arrays))
    for pair in zip(eg.grad(loss, (0, 1))(*map(there, arrays)), expected, strict=True):
        assert_close(*pair, ulps=4096)
    assert on_host() == []


@pytest.mark.parametrize("batch", [1, 32])
def test_minilm_at_its_real_size_with_random_weights(batch, on_host):
    import minilm

    config, rng = minilm.Config(6, 12, 384, 1e-12), np.random.default_rng(zlib.crc32(b"minilm"))
    tables = {"word": 30522, "position": 512, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings": (rows, 384) for name, rows in tables.items()}
    shapes["embeddings.LayerNorm"] = (384,)
    parts = {f"attention.self.{part}": (384, 384) for part in ("query", "key", "value")}
    parts |= {"attention.output.dense": (384, 384), "attention.output.LayerNorm": (384,)}
    parts |= {"intermediate.dense": (384, 1536), "output.dense": (1536, 384)}
    parts |= {"output.LayerNorm": (384,)}
    shapes |= {f"encoder.layer.{n}.{name}": parts[name] for n in range(6) for name in parts}
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.standard_normal(shape, "f4") / 20 + ("Norm" in name)
        weights[f"{name}.bias"] = rng.standard_normal(shape[-1], "f4") / 20
    ids, mask = minilm.pad([rng.integers(30522, size=n) for n in rng.integers(16, 129, batch)])

    def model(put):
        tensors = {name: put(array) for name, array in weights.items()}
        return lambda *inputs: minilm.forward(eg, config, tensors, *inputs)

    expected, forward = model(eg.asarray)(*map(eg.asarray, (ids, mask))).numpy(), model(there)
    for run in [forward, *[eg.function(forward)] * 5]:
        np.testing.assert_allclose(run(there(ids), there(mask)).numpy(), expected, atol=2e-6)
    assert on_host() == []
