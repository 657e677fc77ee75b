"""Components with values of their own: packing, collectives, gradients, nesting and failures."""

import gc
import threading
import weakref

import numpy as np
import pytest

import eagerly as eg

A, B = np.array([1.0, 5.0]), np.array([3.0, 2.0])


@pytest.fixture(params=["cpus", "custom"])
def pair(request, make_logger):
    names = ["cpu:0", "cpu:1"] if request.param == "cpus" else [make_logger(), make_logger()]
    return eg.ParallelDevice(names)


@pytest.fixture(params=["plain", "traced"])
def wrap(request):
    return eg.function if request.param == "traced" else lambda function: function


def values(x):
    """Nested lists, with a level for each parallel device."""
    if not isinstance(x.device, eg.ParallelDevice):
        return x.tolist()
    parts = x.device.unpack(x)
    assert tuple(part.device for part in parts) == x.device.components
    return list(map(values, parts))


def test_each_component_computes_on_its_own_value(pair, wrap):
    with eg.placement_policy("explicit"):
        y = wrap(lambda x: x * x + 1)(pair.pack([A, B]))
        assert (y.device, y.shape, values(y)) == (pair, (2,), [[2, 26], [10, 5]])
    assert all(executor.statistics().completed for executor in pair.executors)
    with pytest.raises(ValueError, match="components that differ"):
        y.numpy()


def test_mistakes_raise_at_the_call(pair):
    with pytest.raises(ValueError, match="2 components, but got 3"):
        pair.pack([A, A, A])
    with pytest.raises(TypeError, match="one dtype"):
        pair.pack([A, A.astype("f4")])
    with pytest.raises(ValueError, match="equally many axes"):
        pair.pack([A, A[0]])
    with pytest.raises(ValueError, match="unpack them first"):
        pair.pack([pair.pack([A, B])] * 2)
    with pytest.raises(ValueError, match="'median'"):
        pair.all_reduce(A, "median")
    with pytest.raises(ValueError, match="no 2"):
        pair.broadcast(A, 2)
    with pytest.raises(ValueError, match="needs components"):
        eg.ParallelDevice([])
    with pytest.raises(TypeError, match="list of devices"):
        eg.ParallelDevice("cpu:0")
    with pytest.raises(ValueError, match="has 3 components"):
        pair.pack([A, B]).to_device(eg.ParallelDevice(["cpu:0"] * 3))


def test_packing_takes_any_layout_and_a_snapshot(pair):
    x = eg.reshape(eg.arange(4.0), (2, 2))
    packed = pair.pack([x.T, x])
    x[...] = 0
    assert values(eg.reshape(packed, (4,))) == [[0, 2, 1, 3], [0, 1, 2, 3]]
    assert values(packed.T) == [[[0, 1], [2, 3]], [[0, 2], [1, 3]]]


def test_lengths_may_differ(pair):
    ragged = pair.pack([[1.0], [2.0, 4.0, 6.0]])
    assert values(ragged * 2) == [[2], [4, 8, 12]]
    assert values(eg.mean(ragged)) == [1, 4]
    assert values(pair.all_gather(ragged)) == [[1, 2, 4, 6]] * 2
    assert values(ragged[ragged > 3]) == [[], [4, 6]]
    with pytest.raises(ValueError, match="differ in shape"):
        len(ragged)
    with pytest.raises(ValueError, match=r"shapes \(1,\) and \(3,\)"):
        pair.all_reduce(ragged).numpy()
    w = eg.asarray(3.0)
    shared, own = eg.grad(lambda w, x: eg.mean(w * x), (0, 1))(w, ragged)
    assert (values(shared), values(own)) == (5, [[3], [1, 1, 1]])


def test_collectives(pair, wrap):
    @wrap
    def all_of_them(x):
        reduced = [pair.all_reduce(x, how) for how in ("sum", "mean", "prod", "max", "min")]
        return *reduced, pair.broadcast(x, 1), pair.all_gather(x), pair.all_gather(x[0])

    x = pair.pack([A, B])
    with eg.device(pair), eg.placement_policy("explicit"):
        results = all_of_them(x)
    expected = [[4, 7], [2, 3.5], [3, 10], [3, 5], [1, 2], [3, 2], [1, 5, 3, 2], [1, 3]]
    assert list(map(values, results)) == [[each, each] for each in expected]


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "broadcast"])
def test_derivatives_of_collectives_match_finite_differences(pair, collective, wrap):
    def function(a, b, shared):
        x = pair.pack([a, b]) * shared
        first, second = pair.unpack(eg.sin(getattr(pair, collective)(x)) * x[0])
        return first.to_device("cpu:0"), second.to_device("cpu:0") * 2

    eg.check_gradients(wrap(function), A / 4, B / 4, A / 3)


def test_each_replica_has_its_own_variable_and_gradient(pair, wrap):
    own, shared = eg.Variable(pair.pack([A, B])), eg.Variable(2.0)

    @wrap
    def step():
        with eg.GradientTape() as tape:
            loss = eg.sum(shared * own * own)
        gradients = tape.gradient(loss, [own, shared])
        own.assign_sub(gradients[0])
        return gradients[1]

    assert values(step()) == 26 + 13
    assert values(own) == [[-3, -15], [-9, -6]]


def test_each_component_takes_its_own_branch(pair, wrap):
    def collatz_step(n):
        return eg.cond(n % 2 == 0, lambda: n // 2, lambda: eg.ones_like(n) + 3 * n)

    def count(n):
        return eg.while_loop(lambda n, i: n > 1, lambda n, i: (collatz_step(n), i + 1), (n, 0))[1]

    assert values(wrap(count)(pair.pack([4, 3]))) == [2, 7]


def test_a_loop_may_hold_a_collective(pair, wrap):
    def mix(x):
        return eg.while_loop(
            lambda i, x: i < 2, lambda i, x: (i + 1, x + pair.all_reduce(x)), (0, x)
        )[1]

    assert values(wrap(mix)(pair.pack([1, 2]))) == [13, 14]


def test_parallel_devices_nest(make_logger, wrap):
    rows = eg.ParallelDevice(["cpu:0", "cpu:1"]), eg.ParallelDevice(["cpu:2", make_logger()])
    grid = eg.ParallelDevice(rows)
    x = grid.pack([rows[0].pack([1.0, 2.0]), rows[1].pack([3.0, 4.0])])
    assert values(wrap(lambda x: x * 10)(x)) == [[10, 20], [30, 40]]
    assert values(wrap(grid.all_reduce)(x)) == [[4, 6], [4, 6]]
    assert values(eg.grad(wrap(lambda x: grid.all_reduce(x * x)))(x)) == [[4, 8], [12, 16]]
    assert values(eg.grad(wrap(lambda w: w * x))(eg.asarray(1.0))) == 10


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_dropping_a_tensor_frees_its_components_without_the_collector(pair, wrap, no_collector):
    freed = threading.Semaphore(0)
    parts = pair.unpack(wrap(lambda x: pair.all_reduce(x) * x)(pair.pack([A, B])))
    eg.sync()
    for part in parts:
        weakref.finalize(part._current(), freed.release)
    del parts, part
    assert freed.acquire(timeout=30) and freed.acquire(timeout=30)


def test_a_copy_that_shares_its_source_is_freed_without_the_collector(logger, no_collector):
    x, freed = eg.ones(2, device=logger), threading.Event()
    with eg.device(eg.ParallelDevice([logger, "cpu:0"])):
        assert (-x).tolist() == [-1, -1]
    weakref.finalize(x._current(), freed.set)
    del x
    assert freed.wait(30)


def test_components_run_at_once():
    devices = eg.ParallelDevice([f"cpu:{index}" for index in range(4)])
    barrier = threading.Barrier(4, timeout=30)

    @eg.define_op
    def meet(x):
        barrier.wait()
        return x

    assert values(meet(devices.pack([[0], [1], [2], [3]]))) == [[0], [1], [2], [3]]


def test_a_failure_on_one_component_ends_the_collective_and_the_device_goes_on(pair, wrap):
    def pick(x, index):
        return pair.all_reduce(eg.take(x, index))

    pick, x = wrap(pick), pair.pack([A, B])
    total = pick(x, pair.pack([[0], [7]]))
    with pytest.raises(IndexError, match="7") as caught:
        total.numpy(timeout=30)
    notes = "\n".join(caught.value.__notes__)
    assert f"component 1 of {pair}" in notes and __file__ in notes and "threading" not in notes
    assert pick(x, pair.pack([[0], [1]])).tolist() == [3]
    eg.sync()


def test_a_failure_cancels_what_other_components_have_not_started(pair, gate):
    x, index = pair.pack([A, B]), pair.pack([[0], [7]])
    eg.sync()
    gate(pair.executors[0])
    with pytest.raises(IndexError):
        eg.take(x, index).numpy(timeout=30)
    assert [each.statistics().cancelled for each in pair.executors] == [1, 0]
    assert [each.statistics().failed for each in pair.executors] == [0, 1]


def test_when_all_components_fail_the_error_is_raised_once(pair):
    with pytest.raises(IndexError):
        eg.take(pair.pack([A, B]), pair.pack([[8], [7]])).numpy()
    for executor in pair.executors:
        executor.close()
