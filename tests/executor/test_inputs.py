"""Promises 3, 4, 5 and 9, as far as they rest on the queue: what a node sees, and gives."""

import collections
import contextvars
import dataclasses
import weakref

import numpy as np
import pytest

import eagerly as eg


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("way", ["sync", "async", "gated", "one by one"])
def test_the_answer_is_numpys_whatever_the_mode_and_batches(gate, way, size):
    data = np.random.default_rng(0).normal(size=size).astype(np.float32)
    limit = 1 if way == "one by one" else 1024
    with eg.Executor(mode="sync" if way == "sync" else "async", in_flight_limit=limit) as ex:
        shut = gate(ex) if way == "gated" else None
        x = eg.asarray(data)
        total = eg.sum(eg.tanh(x * x + x) - x)
        if shut:
            shut.open()
    assert total.numpy() == np.sum(np.tanh(data * data + data) - data)


@pytest.mark.parametrize("size", [3, 100_000])
def test_numpy_inputs_are_taken_as_they_were_at_submit(ex, gate, size):
    shut, data = gate(ex), np.ones(size)
    with ex.scope():
        handles = [eg.sum(data), ex.submit(np.sum, data), ex.submit(np.sum, a=data)]
    data[:] = 7
    shut.open()
    assert [handle.result() for handle in handles] == [size] * 3


def test_a_tensor_is_taken_as_it_was_at_submit(ex, gate):
    shut = gate(ex)
    with ex.scope():
        x = eg.asarray([1, 2])
        before = ex.submit(list, x)
        x[0] = 5
    shut.open()
    assert (before.result(), list(x.numpy())) == ([1, 2], [5, 2])


def test_a_dropped_tensor_outlives_a_view_queued_elsewhere(ex, gate):
    other, data = eg.Executor(), np.arange(200_000.0)
    shut = gate(other)
    with ex.scope():
        x = eg.asarray(data) + 1
    with other.scope():
        total = eg.sum(x[5:])
    del x
    with ex.scope():
        for _ in range(5):
            (eg.asarray(data) * 0).numpy()
    shut.open()
    assert total.numpy() == np.sum(data[5:] + 1)


def test_memory_that_a_user_can_see_is_not_reused(ex):
    with ex.scope():
        x = eg.asarray(np.ones(200_000))
        seen, passed = (x + 1).numpy(), ex.submit(lambda array: array, x + 2).result()
        for _ in range(5):
            (x * 0).numpy()
    assert (seen == 2).all()
    assert (passed == 3).all()


def test_arrays_arrive_read_only(ex):
    for argument in (np.ones(2), eg.asarray([1.0])):
        assert not ex.submit(lambda array: array.flags.writeable, argument).result()


def test_nested_handles_arrive_as_their_values(ex):
    pair, one, plain = collections.namedtuple("pair", "a b"), ex.submit(int, "1"), [[2]]
    tree = ex.submit(lambda *a, **k: (a, k), [one, {"k": pair(one, 3)}], plain, key=(one,)).result()
    assert tree == (([1, {"k": (1, 3)}], [[2]]), {"key": (1,)})
    assert tree[0][0][1]["k"].b == 3
    assert tree[0][1] is plain


def test_a_container_that_holds_itself_is_passed_on(ex):
    ring = []
    ring.append(ring)
    assert ex.submit(id, ring).result() == id(ring)


def test_a_pending_result_can_be_made_a_tensor(ex, gate):
    shut = gate(ex)
    x = eg.asarray(ex.submit(np.ones, 3), shape=(3,), dtype=eg.float64)
    assert (x.shape, x.done()) == ((3,), False)
    shut.open()
    assert eg.sum(x).numpy() == 3


def test_a_function_runs_in_a_copy_of_its_submitters_context(ex):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    ex.submit(variable.set, "theirs")
    assert ex.submit(variable.get).result() == variable.get() == "mine"


@pytest.mark.parametrize("outcome", ["value", "failure", "cancelled"])
def test_a_settled_handle_pins_no_argument(ex, gate, no_collector, until, outcome):
    def function(*arguments):
        if outcome == "failure":
            raise ValueError

    shut, tensor, plain = gate(ex), eg.asarray(np.ones(10)), set()
    watched = [weakref.ref(tensor._source), weakref.ref(plain)]
    handle = ex.submit(function, [tensor], plain)
    del tensor, plain
    if outcome == "cancelled":
        handle.cancel()
    shut.open()
    eg.wait([handle])
    until(lambda: all(reference() is None for reference in watched))
    ex.clear_error()


def test_a_dropped_result_is_freed_without_the_collector(ex, no_collector, until):
    watched = weakref.ref(ex.submit(set).result())
    until(lambda: watched() is None)


def test_a_mistake_raises_at_the_call_and_leaves_the_executor_healthy(ex, gate):
    shut = gate(ex)
    with ex.scope(), pytest.raises(ValueError, match=r"\(3,\)"):
        eg.asarray([1, 2]) + eg.asarray([1, 2, 3])
    with pytest.raises(TypeError, match="int"):
        ex.submit(3)
    assert ex.statistics().in_flight == 1
    shut.open()
    assert ex.submit(int).result() == 0
    assert ex.status.ok


@pytest.mark.parametrize("gated", [False, True])
def test_floating_point_errors_are_silent_unless_asked_for_at_submit(ex, gate, gated):
    zero, shut = eg.asarray([0.0]), gate(ex if gated else eg.Executor())
    with ex.scope():
        silent = 1 / zero
        with np.errstate(divide="raise"):
            strict = 1 / zero
    shut.open()
    assert silent.numpy() == np.inf
    with pytest.raises(FloatingPointError):
        strict.numpy()


@dataclasses.dataclass
class Batch:
    x: object


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: {"x": x}, lambda nest: nest["x"]),
        (lambda x: ([x], 1), lambda nest: nest[0][0]),
        (Batch, lambda nest: nest.x),
        (np.ma.asarray, lambda x: x),
    ],
)
def test_arrays_inside_containers_are_taken_as_they_were_at_submit(ex, gate, pack, unpack):
    def refills():
        for value in range(3):
            buffer[:] = value
            yield pack(buffer)

    buffer, shut = np.zeros(1), gate(ex)
    handles = [ex.submit(lambda nest: unpack(nest)[0], nest) for nest in refills()]
    shut.open()
    assert [handle.result() for handle in handles] == [0, 1, 2]
    assert list(ex.map(lambda nest: unpack(nest)[0], refills())) == [0, 1, 2]


@pytest.mark.parametrize("item", [np.ones(1), eg.ones(1)])
@pytest.mark.parametrize("is_async", [False, True])
def test_what_a_function_does_to_a_container_that_was_copied_is_not_lost(ex, gate, item, is_async):
    def add(n, results, table, batch):
        results.append(n)
        table[n], batch.x = table.pop("old", None), n

    async def add_later(*arguments):
        add(*arguments)

    results, table, batch, shut = [item], {"x": item, "old": 0}, Batch(item), gate(ex)
    for n in 1, 2:
        ex.submit(add_later if is_async else add, n, results, table, batch)
    shut.open()
    ex.sync()
    assert (results[1:], list(table), batch.x) == ([1, 2], ["x", 1, 2], 2)
    assert results[0] is item is table["x"]
