"""Variables: their order, and what failed, skipped and cancelled writes leave."""

import asyncio
import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import eagerly as eg
from eagerly._queues import _ambient
from eagerly._queues._node import Node


def failing():
    """A scalar that fails with IndexError, on the current executor."""
    return eg.take(eg.ones(2), eg.asarray(5))


@pytest.fixture
def other():
    """Run a function as another client, which lives to the end of the test."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result(30)


@pytest.fixture(params=["idle", "gated"])
def release(request, gate):
    """Runs a test with writes on the caller and with writes queued. Call it before reading."""
    return gate().open if request.param == "gated" else lambda: None


def test_reads_see_the_writes_before_them(release):
    v = eg.Variable([1.0, 2.0])
    first = v * 1
    v.assign([3.0, 4.0])
    second, sliced = eg.asarray(v), v[:1]
    v.assign_add(v)
    v.assign_sub(1)
    v[0] = 0
    v[1:] += 1
    same = v
    v *= 2
    v += np.float32([1])
    release()
    assert v is same and type(second) is eg.Tensor
    assert [t.tolist() for t in (first, second, sliced, v)] == [[1, 2], [3, 4], [1], [1, 17]]


def test_it_shares_nothing_with_what_it_was_given_or_gave(release):
    array = np.zeros(3)
    borrowed = eg.asarray(array, copy=False)
    v, w = eg.Variable(borrowed), eg.Variable(np.ones(3))
    w.assign(borrowed)
    read = eg.asarray(v)
    read[0] = 7
    release()
    eg.sync()
    array[:] = 9
    assert v.tolist() == w.tolist() == [0, 0, 0]


def test_it_is_usable_wherever_a_tensor_is():
    v, index = eg.Variable(np.float32([[1, 2], [3, 4]])), eg.Variable(1)
    assert_array_equal(np.ones(2, "f") @ v + v.T[0] - v.sum() * np.exp(v * 0)[0], [-5, -1])
    assert type(np.sum(v)) is type(np.add(v, v)) is type(eg.asarray([v, v])) is eg.Tensor
    assert v[index].tolist() == [3, 4]
    assert eg.current_executor().submit(lambda d: d["v"].sum(), {"v": v}).result() == 10
    np.multiply(v, 2, out=v)

    async def read():
        await v.assign_add(1)
        return await v

    assert_array_equal(asyncio.run(read()), [[3, 5], [7, 9]])
    assert (v.trainable, index.trainable) == (True, False)


def test_copies_are_variables_of_their_own():
    v = eg.Variable([1.0], trainable=False, name="w")
    for clone in (copy.copy(v), copy.deepcopy(v), pickle.loads(pickle.dumps(v))):
        clone.assign_add(1)
        assert (clone.tolist(), clone.trainable, clone.name) == ([2], False, "w")
    assert repr(v) == "Variable([1.], dtype=float64, name='w')"


def test_shape_and_dtype_are_fixed_and_checked_at_the_call(release):
    v, count = eg.Variable(np.zeros((2, 3), "f"), name="w"), eg.Variable(0)
    for write in (v.assign, v.assign_add, v.assign_sub):
        with pytest.raises(ValueError, match=r"shape \(3,\) does not fit variable 'w'"):
            write(np.ones(3))
        with pytest.raises(TypeError, match="complex"):
            write(1j)
    with pytest.raises(ValueError, match="does not fit"):
        v += np.ones((2, 2, 3))
    with pytest.raises(TypeError, match="float64"):
        count.assign_add(0.5)
    with pytest.raises(TypeError, match="trainable"):
        eg.Variable(0, trainable=True)
    v.assign(eg.ones((3, 2)).T)
    v.assign_add(eg.ones((3, 2)).T)
    release()
    assert v.numpy().dtype == np.float32 and v.numpy().flags.c_contiguous
    assert_array_equal(v, np.full((2, 3), 2))
    assert eg.Variable(np.uint8([0])).assign([7]).result() == 7


def test_a_cheap_write_runs_on_the_caller_and_queued_ones_share_a_batch(gate):
    v = eg.Variable(np.zeros(4))
    with eg.Executor() as ex:
        v.assign_add(1), v.assign(v)
        assert ex.statistics().inline == 2
        shut = gate(ex)
        for _ in range(5):
            v.assign_sub(0.5 * v)
        shut.open()
        ex.sync()
        assert ex.statistics().batches == 1
    assert_array_equal(v, np.full(4, 1 / 32))


@pytest.mark.parametrize("options", [{}, {"in_flight_limit": 1}, {"mode": "sync"}])
@pytest.mark.parametrize("size", [1, 300_000])
def test_concurrent_additions_lose_nothing(options, size):
    v, start = eg.Variable(np.zeros(size, "f")), threading.Barrier(6)
    executors = [eg.Executor(**options) for _ in range(3)]
    rounds = 400 if size == 1 else 30

    def add(ex):
        start.wait()
        with ex.scope():
            for _ in range(rounds):
                v.assign_add(1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, executors * 2))
    assert (v.numpy(30) == 6 * rounds).all()


def test_writes_keep_their_order_across_executors(gate):
    v, slow = eg.Variable(1.0), eg.Executor()
    shut = gate(slow)
    with slow.scope():
        v.assign_add(1)
    between = v + 0
    v.assign(10)
    assert not v.done()
    shut.open()
    assert (float(between), float(v)) == (2, 10)


def test_a_failed_write_raises_until_delivery_and_leaves_the_last_good_value(release):
    v = eg.Variable(1.0)
    v.assign_add(1)
    failed, skipped = v.assign_add(failing()), v.assign(7)
    release()
    with pytest.raises(IndexError):
        v.numpy()
    assert float(v) == 2
    with pytest.raises(IndexError):
        failed.result()
    with pytest.raises(eg.AbortedError):
        skipped.result()
    assert v.assign_add(1).result() == 3


@pytest.mark.parametrize("read", [lambda v: v, lambda v: v * 2])
def test_a_skipped_write_makes_readers_raise_what_skipped_it(release, read):
    v = eg.Variable(1.0)
    failing()
    one = eg.ones(()) * 1  # so that the write is not the first of its batch
    skipped, reader = v.assign_add(one), read(v)
    release()
    with pytest.raises(eg.AbortedError):
        skipped.result()
    with pytest.raises(IndexError) as raised:
        reader.numpy()
    assert "1 later effect was skipped" in " ".join(raised.value.__notes__)
    assert float(v) == 1
    eg.sync()


def test_a_write_is_skipped_even_if_it_would_have_run_after_delivery(gate):
    v = eg.Variable(1.0)
    shut = gate()
    bad = failing()
    held = threading.Event()
    other = eg.Executor()
    late = eg.asarray(other.submit(lambda: float(held.wait())), shape=(), dtype=float)
    skipped = v.assign_add(late * 1)
    shut.open()
    with pytest.raises(IndexError):
        bad.numpy()
    v.assign_add(10)
    held.set()
    assert float(v) == 11
    assert skipped.status.code is eg.Code.ABORTED


@pytest.mark.parametrize("fate", ["fails", "is skipped", "is cancelled"])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("write", "expected"), [("assign_add", 12), ("assign", 10)])
def test_another_clients_write_builds_on_the_last_good_value(
    gate, other, fate, shared, write, expected
):
    v, mine = eg.Variable(1.0), eg.Executor()
    theirs = mine if shared else eg.Executor()
    shut = gate(mine)
    with mine.scope():
        v.assign_add(1)
        bad = 100 if fate == "is cancelled" else failing()
        doomed = v.assign_add(bad if fate == "fails" else 100)

    def follow():
        with theirs.scope():
            return getattr(v, write)(10)

    handle = other(follow)
    assert fate != "is cancelled" or doomed.cancel()
    shut.open()
    assert other(handle.result) == other(v.numpy) == expected
    other(theirs.sync)
    if fate != "is cancelled":
        with pytest.raises(IndexError):
            mine.sync()
    assert float(v) == expected


def test_another_client_cannot_deliver_a_failure_by_reading(other):
    v = eg.Variable(1.0)
    v.assign(failing())
    for read in (lambda: other(v.numpy), lambda: other(v.numpy), v.numpy):
        with pytest.raises(IndexError):
            read()
    assert other(v.numpy) == 1


def test_cancelling_a_write_cancels_those_who_read_it(gate):
    v = eg.Variable(1.0)
    shut = gate()
    v.assign_add(1)
    with eg.current_executor().scope() as work:
        cancelled = v.assign_add(10)
    reader = v * 2
    work.cancel()
    after = v * 2
    shut.open()
    for handle in (cancelled, reader):
        with pytest.raises(eg.CancelledError):
            handle.result()
    assert (float(v), float(after)) == (2, 4)


def test_with_continue_only_the_failed_write_is_missing(other):
    v = eg.Variable(1.0)
    with eg.Executor(on_error="continue"):
        failed = v.assign_add(failing())
        v.assign_add(1)
        assert float(v) == 2
        v.assign_add(failing())
        for read in (v.numpy, failed.result):
            with pytest.raises(IndexError):
                other(read)
        assert float(v) == 2


def test_in_sync_mode_a_failed_write_raises_at_the_call():
    v = eg.Variable([1.0, 2.0])
    with eg.Executor(mode="sync"):
        with pytest.raises(IndexError):
            v[eg.asarray([0, 5])] = 0
        with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
            v /= 0
        assert v.assign_add(1).done()
    assert v.tolist() == [2, 3]


@pytest.mark.parametrize("fate", ["runs", "is skipped", "is cancelled"])
def test_a_long_chain_of_versions_holds_no_memory(gate, fate):
    v = eg.Variable(0.0)
    with eg.Executor() as ex:
        shut = gate(ex)
        if fate == "is skipped":
            failing()
        for _ in range(500):
            last = v.assign_add(1)
            if fate == "is cancelled":
                last.cancel()
        shut.open()
        eg.wait([last, v, shut.handle])
        eg.wait([ex.submit(int)])
        assert sum(type(x) is Node and x.queue is last._source.queue for x in gc.get_objects()) < 5
        ex.clear_error()
    assert float(v) == (500 if fate == "runs" else 0)


def test_interceptors_hear_of_reads_outermost_first_and_not_of_writes():
    heard = []

    class Listener:
        def read_variable(self, variable, value):
            heard.append((self, variable, value))

    v, listeners = eg.Variable(1.0), (Listener(), Listener())
    _ambient.enter(interceptors=listeners)
    try:
        v.assign_add(1)
        value = eg.asarray(v)
    finally:
        _ambient.leave()
    assert tuple(each for each, _, _ in heard) == listeners
    assert all(variable is v and read is value for _, variable, read in heard)


def test_a_write_through_a_view_reaches_the_variable():
    def program(w):
        w[0][1] = 5
        w.T[2] = 7
        w[1] += 1
        for row in w:
            row *= 2
        w.reshape(-1)[0] = -1
        return np.asarray(w)

    assert np.array_equal(program(eg.Variable(np.ones((2, 3)))), program(np.ones((2, 3))))


def test_a_write_through_a_view_fails_once():
    w = eg.Variable(np.zeros((2, 2)))
    w[0][eg.asarray([9])] = 1
    with pytest.raises(IndexError):
        w.numpy()
    eg.sync()
    assert not w.numpy().any()


def test_a_view_does_not_show_a_write_through_it_that_was_skipped():
    w = eg.Variable(np.zeros((2, 2)))
    row = w[0]
    eg.take(eg.ones(2), 5)
    row[0] = 1
    with pytest.raises(IndexError):
        eg.sync()
    assert row.tolist() == w[0].tolist() == [0, 0]


@pytest.mark.parametrize("device", ["cpu", "cpu:1"])
def test_assign_gives_a_value_to_a_variable_whose_initial_one_failed(release, device):
    v = eg.Variable(failing().to_device(device))
    skipped = v.assign(1)
    release()
    for _ in range(2):
        with pytest.raises(IndexError):
            float(v)
    assert skipped.status.code is eg.Code.ABORTED
    for write in (lambda: v.assign_add(1), lambda: v.assign(failing())):
        with pytest.raises(IndexError):
            write().result()
        with pytest.raises(IndexError):
            float(v)
    v.assign(2)
    v.assign_add(1)
    assert float(v) == 3


def test_assign_need_not_wait_to_hear_that_the_initial_value_fails(gate):
    with eg.Executor(on_error="continue") as ex:
        shut = gate(ex)
        v = eg.Variable(eg.ones(2000) * failing())
        v.assign(eg.full(2000, 2.0) + 1)
        doubled = v * 2
        shut.open()
        assert_array_equal(doubled.numpy(), np.full(2000, 6.0))
        with pytest.raises(IndexError):
            ex.sync()
