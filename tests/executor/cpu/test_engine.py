"""The engine gives NumPy's bits for each kind of sweep, and really is what ran."""

import itertools
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import eagerly as eg
from tests.merging import merging_at_once

REAL = [np.dtype(code) for code in "?bhilBHILfd"]


@pytest.fixture(autouse=True, scope="module")
def _engine():
    assert eg.warm_up()


def draw(shape, dtype="f4", seed=0):
    values = np.random.default_rng(seed).uniform(0 if np.dtype(dtype).kind == "u" else -9, 9, shape)
    return np.asarray(values > 0 if dtype == "?" else values).astype(dtype)


def as_one_batch(function, *arrays):
    """The results of `function(eg, *tensors)`, queued behind a gate, and the statistics."""
    gate, tensors = threading.Event(), [eg.asarray(array) for array in arrays]
    with eg.Executor() as executor:
        executor.submit(gate.wait)
        try:
            results = function(eg, *tensors)
            padding = eg.asarray(np.zeros(1000)) + 1  # a lone or tiny op is left to NumPy
        finally:
            gate.set()
    assert padding.done()
    results = results if isinstance(results, tuple) else (results,)
    return [result.numpy() for result in results], executor.statistics()


def check(function, *arrays, on_engine=True):
    check_once(function, arrays, on_engine)
    with merging_at_once():
        check_once(function, arrays, on_engine)


def check_once(function, arrays, on_engine):
    results, statistics = as_one_batch(function, *arrays)
    with np.errstate(all="ignore"):
        expected = function(np, *arrays)
    for got, want in zip(results, expected if type(expected) is tuple else [expected], strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert got.tobytes() == want.tobytes()
    assert (statistics.plain == 0) == on_engine


SHAPES = [
    (),
    (2,),
    (7,),
    (4097,),
    (300_001,),
    (3, 5),
    (70, 3000),
    (5000, 3),
    (2, 9000),
    (6, 7, 130),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_chain_with_scalars_and_several_results(shape, dtype):
    def chain(xp, a, b):
        middle = xp.tanh(a * b + 0.5)
        return xp.exp(-middle) / (b * b + 1) - a, middle, xp.minimum(xp.maximum(a, 0) ** 2.5, 9)

    check(chain, draw(shape, dtype), draw(shape, dtype, 1))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((900, 300), (300,)),
        ((900, 300), (900, 1)),
        ((9000, 3), (3,)),
        ((9000, 3), (9000, 1)),
        ((300, 1), (1, 500)),
        ((3, 1, 9000), (4, 1)),
        ((5, 6, 7, 8, 9), (6, 1, 8, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_broadcasting_with_promotion(left, right, dtype):
    check(lambda xp, a, b: (a + b) * a - b, draw(left), draw(right, dtype, 1))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[::-1],
        lambda x: x[:, ::-1],
        lambda x: x[1::2, 3::3],
        lambda x: x[5],
        lambda x: x[:, 5],
        lambda x: x[:, 1:3],
        lambda x: x[3, 4, ...],
    ],
)
def test_views_of_inputs_and_of_results(view):
    def program(xp, a):
        doubled = a * 2
        return view(doubled) + view(a), view(doubled), view(a + 1)[None] * a[0, 0, ...]

    check(program, draw((400, 400)))


def test_a_transposed_operand_beside_a_plain_one():
    check(lambda xp, a: (a + a.T) * a.T, draw((515, 515)))


@pytest.mark.parametrize("source", REAL, ids=str)
def test_every_cast(source):
    values = np.abs(draw(5000, source))
    if source.kind in "iu":  # these wrap or round, and must do so as in NumPy
        values[:3] = np.iinfo(source).min, np.iinfo(source).max, np.iinfo(source).max // 3
    check(lambda xp, x: tuple(xp.astype(x, dtype) for dtype in REAL), values)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1.0, 1e30])
def test_a_float_that_fits_no_integer_is_left_to_numpy(value):
    values = np.abs(draw(5000))
    values[4321] = value
    check(lambda xp, x: xp.astype(x + 0, np.uint32), values, on_engine=False)


@pytest.mark.parametrize("dtype", ["?", "i1", "i4", "f4", "f8"])
def test_comparisons_and_where(dtype):
    def program(xp, a, b):
        return xp.where(a > b, a, b), xp.where(b[0] > 0, a, a[:, :1]), xp.where(a < b, 1, a)

    check(program, draw((300, 70), dtype), draw((300, 70), dtype, 1))


@pytest.mark.parametrize(
    "shape",
    [(9,), (5000,), (1_000_003,), (300, 200), (3, 70_000), (20_000, 3), (7, 8, 90)],
    ids=str,
)
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_reductions_follow_numpys_order(shape, name):
    spans = itertools.combinations(range(len(shape) + 1), 2)
    for axis, keepdims in itertools.product([tuple(range(*span)) for span in spans], [False, True]):

        def program(xp, a, axis=axis, keepdims=keepdims):
            reduce = getattr(xp, name)
            return reduce(a * a - a, axis=axis, keepdims=keepdims) + 1, reduce(a, axis=axis)

        check(program, draw(shape))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8"])
def test_integer_and_logical_reductions(dtype):
    def program(xp, a):
        return (
            xp.sum(a),
            xp.sum(a, axis=1),
            xp.any(a > 7, axis=0),
            xp.all(a),
            xp.prod(a, axis=1),
            xp.max(a),
        )

    check(program, draw((500, 300), dtype))


def test_reductions_of_a_transposed_array():
    check(lambda xp, a: (xp.sum(a.T), xp.max(a.T, axis=0), xp.sum(a.T, axis=1)), draw((300, 300)))


def test_a_greatest_zero_keeps_numpys_sign():
    zeros = np.where(draw(100_000) > 0, 0.0, -0.0)
    check(lambda xp, x: xp.max(x * 1), zeros, on_engine=False)


@pytest.mark.parametrize(
    "shape", [(64,), (1, 64), (700, 5), (30, 40, 384), (3, 4096), (3, 5000)], ids=str
)
def test_row_reductions_inside_a_chain(shape):
    def normalise(xp, x, weight):
        centred = x - xp.sum(x, axis=-1, keepdims=True) / shape[-1]
        spread = xp.sqrt(xp.sum(centred * centred, axis=-1, keepdims=True) + 1e-5)
        return centred / spread * weight, spread, xp.max(centred, axis=-1) * 2

    check(normalise, draw(shape), draw(shape[-1], seed=1))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((40, 50), (50, 60)),
        ((50,), (50, 60)),
        ((40, 50), (50,)),
        ((5000,), (5000,)),
        ((200, 12, 16), (200, 16, 20)),
        ((3, 1, 12, 16), (4, 16, 20)),
        ((16,), (9, 16, 20)),
        ((9, 20, 16), (16,)),
        ((4, 30, 50), (50, 60)),
        ((2, 3, 131, 40), (3, 40, 131)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
def test_products(left, right, dtype):
    a, b = np.round(draw(left, dtype)), np.round(draw(right, dtype, 1))  # sums are then exact
    check(lambda xp, a, b: (a + 1) @ b + 0, a, b)
    if b.ndim > 1:
        check(lambda xp, a, b: a @ b.mT + 0, a, np.ascontiguousarray(b.mT))


def test_large_sweeps_between_large_products():
    a, b = np.round(draw((700, 300))), np.round(draw((300, 800), seed=1))
    check(lambda xp, a, b: xp.sum(xp.tanh((a @ b) / 99), axis=-1), a, b)


def test_a_small_composite_keeps_its_bits_when_it_moves_to_the_engine(monkeypatch):
    x, results, tables = eg.asarray(draw((3, 11))), set(), []
    pool = eg.cpu._loader.loaded.pool
    run = pool.run
    monkeypatch.setitem(vars(pool), "run", lambda *args: tables.append(args[0]) or run(*args))
    for count in range(40):
        results.add(eg.nn.softmax(eg.nn.gelu(x)).numpy().tobytes())
        assert count or not tables
    assert tables and len(results) == 1


def test_values_that_nothing_holds_never_reach_memory():
    x = eg.asarray(draw(2_000_000))
    tracemalloc.start()
    try:
        (result,), _ = as_one_batch(lambda xp: xp.sum(xp.tanh(x * x + x) * x - x))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    values = x.numpy()
    assert result == np.sum(np.tanh(values * values + values) * values - values)
    assert peak < values.nbytes * 0.7  # a new thread's scratch memory is half of that


def test_memory_that_a_user_can_see_is_not_reused():
    x = eg.asarray(draw(1_000_000))
    corner = (x + 1).numpy()[10:20]
    before = corner.copy()
    for step in range(5):
        (x * step).numpy()
    assert np.array_equal(corner, before)


def test_executors_that_compete_for_the_pool_all_get_right_answers():
    values = draw(400_000)
    x, executors = eg.asarray(values), [eg.Executor() for _ in range(4)]
    results = []
    for step in range(200):
        with executors[step % 4].scope():
            results.append(eg.sum(x * step))
        if step % 7 == 0:
            results[-1].numpy()
    assert [result.numpy() for result in results] == [np.sum(values * step) for step in range(200)]


def test_an_unknown_loop_interface_leaves_everything_to_numpy():
    script = """
import numpy as np, eagerly as eg
from eagerly.cpu._unsafe import _loops
_loops._CAPSULE_NAME = b"another interface"
assert not eg.warm_up()
x = eg.asarray(np.ones(1_000_000))
assert eg.sum(x + x).numpy() == 2_000_000
statistics = eg.current_executor().statistics()
assert (statistics.engine, statistics.plain) == (0, 2)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "the batch engine cannot be used" in done.stderr


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("short", [*range(2, 18), 47])
def test_sums_along_and_beside_a_short_axis(short, dtype):
    x = draw((9, 301, short), dtype)
    x[0] = -0.0
    check(lambda xp, x: (xp.sum(x * x[:, :1], axis=2), xp.sum(x, axis=1), xp.sum(x, axis=2)), x)


@pytest.mark.parametrize("dtype", "?hfdD")
@pytest.mark.parametrize("shape", [(200_001,), (4, 6), (300, 500), (30, 700, 3)])
def test_joining_rolling_and_padding(shape, dtype):
    def arrange(xp, x):
        return (
            xp.concat([x, x[::-1], x[1:]]),
            xp.stack([x, x], axis=-1),
            xp.concat([x.T, x.T], axis=-1),
            xp.roll(x, 2, axis=-1),
            xp.pad(x, (2, 1), constant_values=1),
        )

    check(arrange, draw(shape, dtype))


@pytest.mark.parametrize("key", [np.s_[1:-1, 2:-1], np.s_[..., 1:], np.s_[:-1], np.s_[...]])
@pytest.mark.parametrize("shape", [(19, 21), (400, 500), (50, 70, 3)])
def test_assignment_to_most_of_an_array(shape, key):
    def assign(xp, x):
        results = x + 1, x + 2, x + 3, x + 4
        results[0][key] = results[0][key] * 2
        results[1][key] += x[key]
        results[2][key] = 7
        results[3][key][1:] = x[key][:1]
        return results

    check(assign, draw(shape))


def test_a_result_in_pooled_memory_is_written_in_place_only_if_nothing_else_sees_it():
    x = eg.asarray(np.zeros(2**20)) * 2 + 1
    address = x.numpy().ctypes.data
    x[0] = 5
    seen = x.numpy()[:3]
    assert seen.ctypes.data == address
    x[1] = 6
    assert (seen.tolist(), x.numpy()[:3].tolist()) == ([5, 1, 1], [5, 6, 1])


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("norm", ["backward", "ortho"])
@pytest.mark.parametrize("shape", [(64,), (3, 7), (131, 250), (9, 37, 101)])
def test_transforms(shape, norm, dtype):
    def transform(xp, x):
        half = xp.fft.rfft(x, norm=norm)
        return (
            xp.fft.irfft(half * xp.fft.rfft(x[(0,) * (x.ndim - 1)]), n=shape[-1], norm=norm),
            xp.fft.fft(half, n=50, norm=norm),
            xp.fft.ifft(half, axis=0, norm=norm),
        )

    check(transform, draw(shape, dtype))


@pytest.mark.parametrize("shape", [(300_000,), (3000,), (30, 100), (2, 150_000)])
def test_a_product_is_taken_in_sequence(shape, gate):
    values = np.repeat([0.99, 1.01], np.prod(shape) // 2).reshape(shape)
    x, shut = eg.asarray(values), gate()
    product = eg.prod(x * 1)
    shut.open()
    assert product.item() == np.prod(values)
