"""One trace for many sizes gives what eager code gives at each."""

import functools
import math
import threading

import numpy as np
import pytest

import eagerly as eg

ROWS = [eg.TensorSpec((None, 4), eg.float32)]
WEIGHT = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
SIZES = [(5, 3), (2, 7), (1, 1), (4, 4), (1, 6), (3, 1), (0, 2), (3, 0), (9, 2)]


def data(*shape):
    return np.random.default_rng(shape).uniform(0.5, 2, shape).astype(np.float32)


def counted(function, **options):
    runs = []

    def counting(*args):
        runs.append(None)
        return function(*args)

    return eg.function(counting, **options), runs


def outcome(function, x):
    try:
        result = function(eg.asarray(x))
        results = result if isinstance(result, tuple | list) else [result]
        return [np.asarray(each) for each in results]
    except (ValueError, IndexError, ZeroDivisionError) as error:
        return type(error)


def assert_same(actual, expected, exact=True):
    if isinstance(expected, type) or isinstance(actual, type):
        assert isinstance(expected, type) and isinstance(actual, type), (actual, expected)
        return
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            a, b, rtol=0 if exact else 1e-4, atol=1e-5 * (not exact), strict=True
        )


def assigned(x):
    y = x.copy()
    y[:1] = 7
    y[:, x.shape[1] // 2 :] *= 2
    y += x
    return y


# Each takes float32[n, m, 4]. These must be traced once for all sizes.
GENERAL = {
    "reshape": lambda x: x.reshape(x.shape[0] * x.shape[1], 2, 2),
    "reshape a transpose": lambda x: eg.permute_dims(x, (1, 0, 2)).reshape(x.size),
    "slice": lambda x: x[: x.shape[0] // 2, -x.shape[1] + 1 :],
    "table": lambda x: x + eg.asarray(data(16, 4))[: x.shape[1]],
    "operand": lambda x: (x.shape[1] - x) * x.shape[0] / (x.size + 1) ** 0.5,
    "tensor of a length": lambda x: x + eg.astype(eg.asarray(x.shape[0]), eg.float32),
    "creation": lambda x: eg.ones(x.shape, dtype=x.dtype) * x + eg.zeros_like(x),
    "full": lambda x: eg.full((x.shape[1], 4), 2.0, dtype=x.dtype) * x,
    "arange": lambda x: x * eg.arange(x.shape[1], dtype=x.dtype)[:, None],
    "eye": lambda x: eg.eye(x.shape[1], dtype=x.dtype) @ x,
    "mask": lambda x: eg.tril(x @ x.mT),
    "mean": lambda x: (x - eg.mean(x, axis=1, keepdims=True)) * eg.mean(x),
    "matmul": lambda x: eg.tanh(x @ WEIGHT + WEIGHT[0]),
    "broadcast": lambda x: eg.broadcast_to(x, (2, *x.shape)) * 2,
    "assign": assigned,
    "concat": lambda x: eg.concat([x, x * x], axis=1),
    "stack": lambda x: eg.stack([x, -x]),
    "softmax": lambda x: eg.nn.softmax(x @ x.mT) @ x,
    "layer_norm": lambda x: eg.nn.layer_norm(x) * x,
    "cond": lambda x: eg.cond(eg.sum(x) > 40, lambda: x * x.shape[0], lambda: eg.ones_like(x)),
    "einsum": lambda x: eg.einsum("abc,adc->bd", x, x),
    "roll": lambda x: eg.roll(x, 1, axis=1) * x,
    "pad": lambda x: eg.pad(x, 1),
    "var": lambda x: eg.var(x, axis=1),
    "sort": lambda x: eg.sort(x, axis=1) * x,
    "cumulative_sum": lambda x: eg.cumulative_sum(x, axis=0),
}
# These may trace again.
PARTICULAR = {
    "range": lambda x: sum((x[i] for i in range(x.shape[0])), eg.zeros(4, dtype=x.dtype)),
    "iteration": lambda x: eg.stack([row * 2 for row in x]),
    "len": lambda x: x * len(x),
    "sqrt": lambda x: x * math.sqrt(x.shape[1]),
    "int": lambda x: x * int(x.shape[1] / 2),
    "numpy scalar": lambda x: x * (np.float32(2) * x.shape[0]),
    "numpy array": lambda x: x * (WEIGHT[:, 0] * x.shape[1]),
    "numpy function": lambda x: x * np.ones(x.shape, np.float32) * float(np.prod(x.shape)),
    "branch": lambda x: x * 2 if x.shape[0] > x.shape[1] else -x,
    "truth": lambda x: x + 1 if x.shape[0] else x,
    "dict": lambda x: x * {5: 1.0, 2: 2.0}.get(x.shape[0], 3.0),
    "text": lambda x: x * int(f"{x.shape[0]}1"),
    "cache": lambda x: x * doubled(x.shape[1]),
    "bits": lambda x: x * (x.shape[0] << 1 | x.shape[1].bit_length()),
    "long formula": lambda x: x * functools.reduce(lambda a, _: a + x.shape[0], range(2000), 0),
    "returned length": lambda x: (x, x.shape[0] + 1),
    "last": lambda x: x[x.shape[0] - 1],
    "elements": lambda x: x[0, 0, 0] * x,
    "squeeze": lambda x: eg.squeeze(x) * 2,
    "repeat": lambda x: eg.repeat(x, x.shape[0], axis=1),
    "tile": lambda x: eg.tile(x, (x.shape[1], 1)),
    "linspace": lambda x: x * eg.linspace(0, x.shape[0], 4, dtype=x.dtype),
    "clip": lambda x: eg.clip(x * 3, 0, x.shape[0]),
    "where": lambda x: eg.where(x > 1, x, x.shape[1]),
    "result_type": lambda x: eg.astype(x, eg.result_type(x, x.shape[0])),
    "numpy's where": lambda x: np.where(x > 1, np.divide(x.shape[0], x), x.shape[1]),
    "numpy's clip": lambda x: np.clip(np.multiply(x, x.shape[1]), 0, x.shape[0]),
    "fill": lambda x: eg.pad(x, 1, constant_values=x.shape[0]),
    "searchsorted": lambda x: eg.searchsorted(eg.arange(9.0), x.shape[0]),
    "power": lambda x: x ** x.shape[1] // x.shape[0],
    "fft": lambda x: abs(eg.fft.fftshift(eg.fft.fftn(x))),
    "data-dependent": lambda x: eg.sum(x[x > 1]),
    "take_along_axis": lambda x: eg.take_along_axis(x, eg.argsort(x, axis=1), axis=1) * x,
    "tensordot": lambda x: eg.tensordot(x, x, axes=((0, 1), (0, 1))),
    "vecdot": lambda x: eg.vecdot(x, x, axis=1),
    "diagonal": lambda x: eg.linalg.diagonal(x) * 2,
    "pool": lambda x: eg.nn.avg_pool2d(x[None], 2),
}
UNARY = """all any argmax argmin count_nonzero diff flip max min prod std sum triu unique_values
    matrix_transpose expand_dims linalg.vector_norm linalg.matrix_norm linalg.svdvals linalg.trace
    nn.gelu nn.log_softmax nn.logsumexp fft.rfft"""
PARTICULAR |= {name: functools.reduce(getattr, name.split("."), eg) for name in UNARY.split()}
PROGRAMS = GENERAL | PARTICULAR


@functools.cache
def doubled(n):
    return 2 * n


def gradient_of(program):
    def gradient(x):
        with eg.GradientTape() as tape:
            tape.watch(x)
            y = program(x)
            y = abs(y[0] if isinstance(y, tuple) else y)
            loss = eg.sum(eg.astype(y, eg.float32) ** 2)
        return tape.gradient(loss, x, unconnected="zeros")

    return gradient


@pytest.mark.parametrize("first", [0, 2, 6])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_relaxed_trace_gives_the_eager_result_at_every_size(name, first):
    traced, runs = counted(PROGRAMS[name], relax_shapes=True)
    for size in SIZES[first:] + SIZES[:first]:
        x = data(*size, 4)
        assert_same(outcome(traced, x), outcome(PROGRAMS[name], x))
    assert len(runs) == 1 or name in list(PARTICULAR)


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "unique_values"])
def test_a_relaxed_trace_gives_the_eager_gradient_at_every_size(name, first):
    gradient = gradient_of(PROGRAMS[name])
    traced = eg.function(gradient, relax_shapes=True)
    for size in SIZES[first:7]:
        x = data(*size, 4)
        assert_same(outcome(traced, x), outcome(gradient, x), exact=False)


def test_a_training_step_is_traced_once_for_any_batch():
    def trainer(weight):
        def step(x, labels):
            with eg.GradientTape() as tape:
                hidden = eg.nn.layer_norm(eg.nn.gelu(x @ weight + 1))
                loss = eg.nn.cross_entropy(hidden, labels) + eg.mean(hidden * hidden)
            weight.assign_sub(0.1 * tape.gradient(loss, weight))

        return step

    eager, relaxed = eg.Variable(WEIGHT), eg.Variable(WEIGHT)
    signature = [*ROWS, eg.TensorSpec([None], eg.int64)]
    step, runs = counted(trainer(relaxed), input_signature=signature)
    for rows in (6, 2, 1, 9):
        batch = eg.asarray(data(rows, 4)), eg.arange(rows) % 3
        step(*batch)
        trainer(eager)(*batch)
    np.testing.assert_allclose(relaxed.numpy(), eager.numpy(), rtol=1e-5)
    assert len(runs) == 1


def test_loops_and_draws_take_their_sizes_from_each_call():
    def program(x):
        _, y = eg.while_loop(lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y + x), (0, x))
        return y, eg.random.normal(size=x.shape)

    traced, runs = counted(program, input_signature=ROWS)
    for rows in (3, 1, 0, 5):
        y, noise = traced(np.ones((rows, 4), np.float32))
        assert (y.tolist(), noise.shape) == ([[rows + 1] * 4] * rows, (rows, 4))
    assert len(runs) == 1


def test_a_signature_refuses_other_tensors_and_converts_lists():
    double = eg.function(lambda x, by=2: x * by, input_signature=ROWS)
    assert double(x=[[1, 2, 3, 4]], by=3).tolist() == [[3, 6, 9, 12]]
    with pytest.raises(ValueError, match=r"takes float32\[\?, 4\] .* not float32\[2, 3\]"):
        double(data(2, 3))
    with pytest.raises(TypeError, match="not float64"):
        double(np.ones((2, 4)))
    with pytest.raises(TypeError, match="list of TensorSpecs"):
        eg.function(abs, input_signature=[(None, 4)])
    with pytest.raises(ValueError, match="negative"):
        eg.TensorSpec((-1, 4), eg.float32)


def test_a_signature_may_be_nested_and_belong_to_a_method():
    class Model:
        runs = 0

        @eg.function(input_signature=[{"a": ROWS[0], "b": ROWS[0]}])
        def add(self, pair):
            self.runs += 1
            return pair["a"] + pair["b"]

    model = Model()
    for rows in (2, 3):
        a, b = data(rows, 4), data(1, 4)
        np.testing.assert_array_equal(model.add({"a": a, "b": b}), a + b)
    assert model.runs == 1


def test_a_graph_names_the_line_that_ties_it_to_some_sizes():
    graph = eg.function(lambda x: x * math.sqrt(x.shape[0])).trace(*ROWS)
    with pytest.raises(ValueError, match=r"x.shape\[0\] == 8.*test_relaxed.py:\d+"):
        graph(data(3, 4))


def test_no_length_reaches_later_eager_calls():
    eg.function(GENERAL["reshape a transpose"], relax_shapes=True)(data(11, 13, 4))
    result = GENERAL["reshape a transpose"](eg.asarray(data(11, 13, 4)))
    assert [type(length) for length in result.shape] == [int]


def test_threads_with_different_sizes_share_one_trace():
    traced, runs = counted(lambda x: x * x.shape[0], input_signature=ROWS)
    barrier, results = threading.Barrier(4), {}

    def call(rows):
        barrier.wait()
        results[rows] = traced(np.ones((rows, 4), np.float32))[0, 0].item()

    threads = [threading.Thread(target=call, args=(rows,)) for rows in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results, len(runs)) == ({1: 1, 2: 2, 3: 3, 4: 4}, 1)


@pytest.mark.parametrize("shapes", [[(2, 3), (1, 3)], [(1, 3), (2, 3)]])
@pytest.mark.parametrize("written", [0, 1])
def test_a_write_tells_view_from_copy_as_eagerly_when_an_axis_has_length_one(shapes, written):
    def write(x):
        turned = (x * 1).T
        both = turned, turned.reshape(-1)
        both[written][0] = 9
        return both

    traced = eg.function(write, relax_shapes=True)
    for x in map(eg.ones, shapes):
        assert [each.tolist() for each in traced(x)] == [each.tolist() for each in write(x)]
