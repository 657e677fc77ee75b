"""What holds on every device."""

import asyncio
import gc
import pickle
import sys
import threading
import weakref
import zlib

import numpy as np
import pytest
import trio

import eagerly as eg
from eagerly._ir._op import registry
from eagerly._ir._steps import PART
from eagerly.ops._core._dispatch import apply
from eagerly.ops._core._examples import Sampler

DATA = np.arange(12.0).reshape(3, 4) / 7
DTYPES = [np.dtype(code) for code in "?bilBffddD"]
# Taken at import, before other tests define ops.
OPS = [op for op in registry.values() if not (op.user_code or op.is_transfer or op is PART)]


@pytest.fixture
def x(device):
    return eg.asarray(DATA, device=device)


def check(tensor, expected, device, tolerance=1e-12):
    assert tensor.device is device
    value, expected = tensor.numpy(), np.asarray(expected)
    assert (value.shape, value.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(value, expected, tolerance, tolerance)


def out_of_range(x):
    return eg.take(x, eg.asarray([99], device=x.device), axis=0)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_views_may_change_the_dtype(device, mode):
    def program(z, scalar):  # a GPU holds a scalar from the host by value, and not in memory
        z.imag[0] = 5
        z.view(float).reshape(-1)[1:5].view(complex)[0] = 1 + 2j
        shifted = z.view("u1").reshape(-1)[1:9].view("i4") + 1
        parts = scalar.real, scalar.imag, scalar[None].view(float), scalar.imag * z.real
        return z, z.T.real**2 + z.T.imag**2, z[::-1].imag, z.imag.sum(0), shifted, *parts

    arrays = DATA * (1 - 3j), np.array(2 + 7j)
    with eg.Executor(mode=mode):
        results = program(*(eg.asarray(array, device=device) for array in arrays))
    for result, expected in zip(results, program(*arrays), strict=True):
        check(result, expected, device)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_ops_follow_their_operands(x, device, mode):
    with eg.Executor(mode=mode):
        y = eg.tanh(x @ x.T + 1).sum(axis=0) * np.arange(3.0)
    check(y, np.tanh(DATA @ DATA.T + 1).sum(axis=0) * np.arange(3.0), device)


def test_every_op_gives_what_it_gives_on_the_cpu(device):
    for op in OPS:
        rng = np.random.default_rng(zlib.crc32(op.name.encode()))
        arrays, attrs = op.example(Sampler(rng, DTYPES))
        if op.name in ("eig", "eigh", "qr", "svd") or not arrays:  # their signs are open
            continue
        expected = as_tuple(apply(op, *arrays, **attrs))
        got = as_tuple(apply(op, *(eg.asarray(a, device=device) for a in arrays), **attrs))
        for tensor, want in zip(got, expected, strict=True):
            try:
                check(tensor, want.numpy(), device, 1e-4)
            except Exception as error:
                error.add_note(f"{op.name} of {[(a.shape, a.dtype) for a in arrays]}, {attrs}")
                raise


@pytest.mark.parametrize(
    "make",
    [
        lambda **where: eg.asarray([1, 2], **where),
        lambda **where: eg.zeros((2, 3), **where),
        lambda **where: eg.ones(2, **where),
        lambda **where: eg.full(2, 7.0, **where),
        lambda **where: eg.eye(2, **where),
        lambda **where: eg.arange(3, **where),
        lambda **where: eg.linspace(0, 1, 3, **where),
        lambda **where: eg.ones_like(DATA, **where),
        lambda **where: eg.zeros_like(DATA, **where),
        lambda **where: eg.astype(DATA, eg.float32, **where),
        lambda **where: eg.from_dlpack(DATA, **where),
        lambda **where: eg.fft.fftfreq(4, **where),
    ],
)
def test_new_tensors_go_where_they_are_told(make, device):
    expected = make().numpy()
    with eg.placement_policy("explicit"):
        check(make(device=device), expected, device)
        with eg.device(device):
            check(make(), expected, device)
        with eg.device("cpu:3"):
            assert make(device=device).device is device


def test_a_tensor_made_like_another_goes_beside_it(x, device):
    for make in (eg.zeros_like, eg.ones_like, eg.empty_like):
        assert make(x).device is make(x[x > 1]).device is device


def test_random_draws_do_not_depend_on_the_device(device):
    with eg.device(device), eg.placement_policy("explicit"):
        drawn = eg.random.default_rng(1).normal(1.0, 2.0, 5)
    check(drawn, eg.random.default_rng(1).normal(1.0, 2.0, 5).numpy(), device)


def test_copies_go_both_ways_in_any_layout(x, device):
    check(eg.asarray(DATA).T[::-1].to_device(device), DATA.T[::-1], device)
    back = x.T[::-1].to_device("cpu:2")
    check(eg.reshape(back, (-1,)), DATA.T[::-1].reshape(-1), back.device)
    assert back.device == "cpu:2"
    assert x.to_device(device) is x


def test_views_and_assignment_see_each_other(x, device):
    expected, row, old = DATA.copy(), x[1], x + 0
    x[:, 0] = eg.asarray([7.0, 8.0, 9.0])
    row += 1
    x.T[3] *= 2
    expected[:, 0] = [7, 8, 9]
    expected[1] += 1
    expected.T[3] *= 2
    check(x, expected, device)
    check(row, expected[1], device)
    check(old, DATA, device)


def test_assignment_leaves_a_host_tensor_on_the_host(x, device):
    host = eg.zeros((3, 4))
    host += x
    with eg.device(device):
        host[0] = x[1]
        host *= 2
    check(host, 2 * DATA[[1, 1, 2]], eg.devices()[0])


def test_lengths_that_depend_on_data_never_block_an_op(x, device, gate):
    shut = gate()
    chosen = x[x > 1] * 2 + eg.asarray(1.0)
    total, (values, counts) = eg.mean(chosen), eg.unique_counts(eg.floor(x))
    assert not chosen.done()
    shut.open()
    assert chosen.shape == (4,)
    check(total, np.mean(DATA[DATA > 1] * 2 + 1), device)
    check(values * counts, [0.0, 5.0], device)


def test_every_way_of_reading_gives_the_value(x):
    async def read():
        return await (x + 0)

    async def first(array):
        return array

    readings = [
        np.asarray(x + 0),
        (x + 0).tolist(),
        np.from_dlpack((x + 0).to_device("cpu")),
        pickle.loads(pickle.dumps(x + 0)).numpy(),
        trio.run(read),
        asyncio.run(read()),
        eg.Executor().submit(lambda nest: nest["x"], {"x": x + 0}).result(),
        eg.Executor().submit(first, x + 0).result(),
    ]
    for reading in readings:
        np.testing.assert_array_equal(reading, DATA)
    assert not x.numpy().flags.writeable
    assert "1.57" in repr(x)


def test_a_finished_tensor_can_be_read_behind_a_gate_and_after_closing(x, gate):
    with eg.Executor() as executor:
        y, z = x + 1, x + 2
        executor.sync()
        shut = gate(executor)
        np.testing.assert_array_equal(y.numpy(timeout=30), DATA + 1)
        shut.open()
    np.testing.assert_array_equal(z.numpy(), DATA + 2)


def test_a_wait_times_out_and_the_work_goes_on(x, device, gate):
    shut = gate()
    y = x + 1
    assert "pending" in repr(y)
    with pytest.raises(TimeoutError):
        y.numpy(timeout=0.001)
    shut.open()
    check(y, DATA + 1, device)


def test_nodes_settle_in_order_among_those_of_the_host(x, gate):
    shut, order = gate(), []
    host = eg.asarray(DATA)
    tensors = [(x if step % 3 else host) + step for step in range(12)]
    for step, tensor in enumerate(tensors):
        tensor.add_done_callback(lambda _, step=step: order.append(step))
    shut.open()
    eg.sync()
    assert order == list(range(12))


def test_executors_wait_for_each_other_within_their_limits(x, device):
    executors = [eg.Executor(in_flight_limit=limit) for limit in (1, 3)]
    for step in range(20):
        with executors[step % 2].scope():
            x = x + 1
        assert executors[0].statistics().in_flight <= 1
    check(x, DATA + 20, device)


def test_an_op_sees_its_operands_as_they_were_at_submit(x, device, gate):
    shut, array, host = gate(), DATA.copy(), eg.asarray(DATA)
    y = x + array + host
    array[:] = host[:] = x[:] = 0
    shut.open()
    check(y, 3 * DATA, device)


def test_a_kept_copy_does_not_outlive_a_change_to_its_source(x, device):
    array = np.zeros(4)
    host, borrowed = eg.zeros(4), eg.asarray(array, copy=False)
    for step in range(3):
        host[0] = array[0] = step
        check(x + host + borrowed, DATA + 2 * array, device)
        eg.sync()


def test_a_mistake_raises_at_the_call(x, device):
    with pytest.raises(ValueError, match="broadcast"):
        x + x.T
    check(x + x, 2 * DATA, device)


def test_a_failure_arrives_late_with_its_line_and_fails_only_dependents(x, device):
    line = sys._getframe().f_lineno + 1
    bad = eg.take(x, eg.asarray([99], device=device), axis=0)
    copy, good = (bad + 1).to_device("cpu:2"), x + 1
    with pytest.raises(IndexError) as caught:
        copy.numpy()
    assert any(f"{__file__}:{line}" in note for note in caught.value.__notes__)
    assert (bad.status.op, bad.status.code) == ("take", eg.Code.OUT_OF_RANGE)
    check(good, DATA + 1, device)
    eg.sync()


def test_a_failed_source_fails_its_copy_and_a_function_that_takes_it(x, device, gate):
    shut = gate()
    copy = out_of_range(eg.asarray(DATA)).to_device(device)
    taken = eg.Executor().submit(len, copy)
    shut.open()
    for handle in (taken, copy):
        with pytest.raises(IndexError):
            handle.result()


def test_a_failure_skips_later_writes_until_it_is_delivered(x, device):
    variable = eg.Variable(x)
    variable += 1
    out_of_range(x)
    skipped = variable.assign_add(100.0)
    with pytest.raises(IndexError):
        eg.sync()
    with pytest.raises(eg.AbortedError):
        skipped.result()
    check(variable + 0, DATA + 1, device)


def test_a_failed_assignment_leaves_the_last_good_value(x, device):
    x[eg.asarray([99], device=device)] = 0
    with pytest.raises(IndexError):
        eg.sync()
    check(x, DATA, device)


def test_floating_point_is_silent_unless_asked_to_raise(x, device):
    assert np.isinf((1 / x).numpy()[0, 0])
    with np.errstate(divide="raise"):
        strict = 1 / x
    with pytest.raises(FloatingPointError):
        strict.numpy()


def test_cancelling_stops_a_node_and_its_dependents(x, device, gate):
    shut = gate()
    doomed = x + 1
    dependent, other = (doomed * 2).to_device("cpu:2"), x + 2
    assert doomed.cancel()
    shut.open()
    with pytest.raises(eg.CancelledError):
        dependent.numpy()
    check(other, DATA + 2, device)


def test_dropping_a_tensor_frees_its_value_without_the_collector(x, device):
    gc.disable()
    try:
        host = eg.asarray(DATA)
        y = x + host
        y.numpy()
        eg.sync()
        freed = threading.Semaphore(0)
        for tensor in (host, y):
            weakref.finalize(tensor._current(), freed.release)
        del host, y, tensor
        assert freed.acquire(timeout=30) and freed.acquire(timeout=30)
    finally:
        gc.enable()


def test_a_variable_takes_every_write_from_every_thread(x, device):
    with eg.device(device):
        variable = eg.Variable(np.zeros(4))

    def add():
        for _ in range(10):
            variable.assign_add(eg.ones(4))
        eg.sync()

    threads = [threading.Thread(target=add) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    variable[0] = -1
    np.testing.assert_array_equal(variable.assign_add(1).result(), [0, 31, 31, 31])
    assert variable.device is device


def loss(x, w):
    hidden = eg.nn.softmax(eg.tanh(x @ w), axis=-1)
    return eg.mean(hidden[1:] ** 2) + eg.sum(x[x > 1] * eg.max(w))


def test_gradients_are_given_on_the_device_of_their_source(x, device):
    w = eg.asarray(DATA.T)
    expected = eg.grad(loss, (0, 1))(eg.asarray(DATA), w)
    there = w.to_device(device)
    with eg.placement_policy("explicit"):
        found = eg.grad(loss, (0, 1))(x, there)
    for gradient, want in zip(found, expected, strict=True):
        check(gradient, want.numpy(), device)


@pytest.mark.parametrize("scope_first", [False, True])
def test_gradients_pass_through_copies(device, scope_first):
    w, tape = eg.Variable(DATA.T), eg.GradientTape()
    expected = eg.grad(loss, 1)(eg.asarray(DATA), eg.asarray(DATA.T))
    outer, inner = (eg.device(device), tape) if scope_first else (tape, eg.device(device))
    with outer, inner:
        value = loss(eg.asarray(DATA), w * 1).to_device("cpu:2")
    with eg.placement_policy("explicit"), eg.device("cpu:3"):
        gradient = tape.gradient(value, w)
    check(gradient, expected.numpy(), w.device)


def test_derivatives_of_copies_match_finite_differences(device):
    def there_and_back(a):
        return (eg.sin(a.to_device(device)) * a).to_device("cpu:0")

    eg.check_gradients(there_and_back, DATA[0])


def test_a_traced_function_follows_its_arguments_or_the_scope(x, device):
    traced, w = eg.function(loss), eg.asarray(DATA.T)
    expected = loss(eg.asarray(DATA), w).numpy()
    for _ in range(2):
        check(traced(x, w), expected, device)
        with eg.device(device):
            check(traced(eg.asarray(DATA), w), expected, device)
        check(traced(eg.asarray(DATA), w), expected, w.device)


def test_a_traced_function_may_span_devices(device):
    @eg.function
    def spanning(a):
        with eg.device(device):
            b = eg.exp(a) + eg.asarray([1.0, 2.0, 3.0, 4.0])
            values, _ = eg.linalg.eigh(b @ b.T)
        with eg.device("cpu:2"):
            return b, values[-1] * 2

    b, top = spanning(eg.asarray(DATA))
    expected = np.exp(DATA) + np.arange(1, 5)
    check(b, expected, device)
    check(top, np.linalg.eigvalsh(expected @ expected.T)[-1] * 2, top.device, 1e-9)
    assert top.device == "cpu:2"


def test_a_traced_function_trains_variables_as_plain_ops_do(device):
    def train(where, wrap):
        with eg.device(where):
            w, rng = eg.Variable(DATA.T), eg.random.default_rng(0)

            @wrap
            def step(batch):
                with eg.GradientTape() as tape:
                    value = eg.mean(eg.tanh((batch + rng.random(4)) @ w) ** 2)
                w.assign_sub(tape.gradient(value, w))

            for _ in range(7):
                step(eg.asarray(DATA))
        return w

    expected = train("cpu:0", lambda step: step).numpy()
    for wrap in (eg.function, lambda step: step):
        check(train(device, wrap), expected, device, 1e-9)


def test_a_recurring_backward_pass_stays_on_the_device(x, device):
    for _ in range(7):
        gradient = eg.grad(lambda a: eg.sum(eg.sin(a)[1:] * 2))(x)
    check(gradient, np.cos(DATA) * [[0], [2], [2]], device)


def test_gradients_pass_through_a_traced_function(x, device):
    traced = eg.function(lambda a: eg.sum(eg.sin(a.to_device(device))).to_device("cpu:2"))
    host = eg.asarray(DATA)
    check(eg.grad(traced)(host), np.cos(DATA), host.device)
    check(eg.grad(eg.function(lambda a: eg.sum(eg.sin(a))))(x), np.cos(DATA), device)


def test_a_failure_in_one_part_of_a_traced_function_keeps_earlier_writes(x, device):
    before, after = eg.Variable(x), eg.Variable(0.0)

    @eg.function
    def failing(index):
        before.assign_add(1.0)
        row = eg.take(before * 2, index, axis=0)
        after.assign(eg.sum(row).to_device("cpu:0") + 1)

    failing(eg.asarray([99]))
    with pytest.raises(IndexError) as caught:
        eg.sync(30)
    assert any("in take" in note and __file__ in note for note in caught.value.__notes__)
    check(before, DATA + 1, device)
    assert float(after) == 0
    failing(eg.asarray([0]))
    assert float(after) == pytest.approx(2 * (DATA[0] + 2).sum() + 1)


@pytest.mark.parametrize("wrap", [eg.function, lambda function: function], ids=["traced", "plain"])
@pytest.mark.parametrize("scoped", [False, True])
def test_branches_and_loops(x, device, wrap, scoped):
    def branch(a):
        return eg.sum(eg.cond(eg.sum(a) > 0, lambda: a * a, lambda: eg.zeros((3, 4))))

    def loop(a):
        return eg.while_loop(lambda i, b: i < 3, lambda i, b: (i + 1, b * 2), (0, a))[1]

    with eg.device(device) if scoped else eg.placement_policy("silent"):
        check(wrap(branch)(x), np.sum(DATA**2), device)
        check(wrap(branch)(-x), 0.0, device)
        check(wrap(loop)(x), DATA * 8, device)
        check(eg.grad(wrap(branch))(x), 2 * DATA, device)


def test_what_a_traced_function_makes_is_on_the_device_of_its_scope(device):
    with eg.device(device):
        check(eg.function(lambda: eg.arange(3.0) + eg.ones(3))(), [1.0, 2.0, 3.0], device)


@pytest.mark.parametrize("scoped", [False, True])
def test_one_trace_serves_many_sizes(device, scoped):
    traced = []

    def centre(a):
        traced.append(None)
        return eg.reshape(a - eg.sum(a, axis=0) / a.shape[0], (-1,)) + eg.zeros_like(a[0, 0])

    relaxed = eg.function(centre, relax_shapes=True)
    for rows in (DATA, DATA[:2]):
        with eg.device(device) if scoped else eg.placement_policy("silent"):
            result = relaxed(eg.asarray(rows, device="cpu:0" if scoped else device))
        check(result, (rows - rows.mean(axis=0)).ravel(), device)
    assert len(traced) == 1


def test_a_saved_graph_runs_where_its_arguments_or_the_scope_are(x, device, tmp_path):
    w = eg.asarray(DATA.T, device=device)
    eg.function(lambda a: eg.tanh(a @ w)).trace(x).save(tmp_path / "graph")
    graph = eg.Graph.load(tmp_path / "graph")
    check(graph(x), np.tanh(DATA @ DATA.T), device)
    host = eg.asarray(DATA)
    check(graph(host), np.tanh(DATA @ DATA.T), host.device)
    with eg.device(device):
        check(graph(host), np.tanh(DATA @ DATA.T), device)
