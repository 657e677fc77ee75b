"""`GradientTape`: its interface, writes, waiting, failures and memory."""

import asyncio
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import eagerly as eg


@pytest.fixture
def x():
    return eg.asarray([1.0, 2.0, 3.0])


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def watching(*tensors, **options):
    tape = eg.GradientTape(**options)
    tape.watch(tensors)
    return tape


def test_gradients_are_nested_as_the_sources_are(x):
    w = eg.Variable(2.0)
    with watching(x) as tape:
        targets = {"a": x * w, "b": [eg.sum(x)]}
    assert [each is w for each in tape.watched_variables()] == [True]
    found = tape.gradient(targets, {"x": (x,), "w": w}, {"b": [None], "a": [1, 10, 100]})
    assert_array_equal(found["x"][0], [3, 21, 201])
    assert float(found["w"]) == 321


def test_a_used_up_tape_says_so_and_a_persistent_one_goes_on(x):
    with watching(x) as once, watching(x, persistent=True) as often:
        y = x * x
        z = y * x
    once.gradient(y, x)
    with pytest.raises(RuntimeError, match=r"used up.*persistent=True"):
        once.gradient(y, x)
    for _ in range(2):
        assert_array_equal(often.gradient(z, [x, y]), [[3, 12, 27], [1, 2, 3]])


def test_an_unconnected_source_is_named(x):
    idle = eg.Variable([1.0], name="idle")
    with watching(x, persistent=True) as tape:
        y = x * 2
        with tape.stop_recording():
            z = x * 2
    with pytest.raises(ValueError, match=r"sources\[1\] \('idle'.*not watched"):
        tape.gradient(y, [x, idle])
    assert_array_equal(tape.gradient(y, idle, unconnected="zeros"), [0])
    assert tape.gradient(z, x, unconnected="none") is None


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda tape, x: tape.watch(np.ones(2)), TypeError, "not ndarray"),
        (lambda tape, x: tape.watch(eg.arange(2)), TypeError, "int64"),
        (lambda tape, x: tape.gradient(x, x, [1.0]), ValueError, r"shape \(1,\)"),
        (lambda tape, x: tape.gradient([x], x, [x, x]), ValueError, "length 1"),
        (lambda tape, x: tape.gradient(x, x, unconnected="zero"), ValueError, "'zero'"),
        (lambda tape, x: tape.__enter__(), RuntimeError, "already recording"),
    ],
)
def test_a_mistake_raises_at_the_call(mistake, error, message, x):
    with watching(x) as tape, pytest.raises(error, match=message):
        mistake(tape, x)


def test_tapes_nest_and_give_jacobians(x):
    with watching(x) as outer:
        with watching(x) as inner:
            y = eg.sum(eg.exp(x)) * x[0]
        slope = inner.gradient(y, x)
    expected = np.diag(np.exp([1, 2, 3]))
    expected[0] += np.exp([1, 2, 3])
    expected[:, 0] += np.exp([1, 2, 3])
    assert_allclose(outer.jacobian(slope, x), expected)


def test_an_inner_tape_can_differentiate_the_gradient_of_an_outer_one(x):
    with watching(x) as outer, watching(x) as inner:
        slope = outer.gradient(eg.exp(x * 2), x)
    assert_allclose(inner.gradient(slope, x), 4 * np.exp([2, 4, 6]))


def test_writes_after_recording_change_nothing_that_was_saved(x):
    other = eg.asarray([4.0, 5.0, 6.0])
    with watching(x) as tape:
        y = eg.exp(x)
        loss = eg.sum(y * other)
    y[0] = other[1] = x[2] = 0
    other += 1
    assert_allclose(tape.gradient(loss, x), np.exp([1, 2, 3]) * [4, 5, 6])


def test_a_watched_tensor_stands_for_the_value_that_it_had(x):
    with watching(x) as tape:
        x *= 3
        x[0] = 0
        tail = x[1:]
        x += x
    tail.numpy()  # takes the view again, outside the block
    assert_array_equal(tape.gradient(tail, x), [0, 6, 6])


def test_a_watched_view_survives_a_write_to_its_base(x):
    tail = x[1:]
    with watching(tail) as tape:
        x[1] = 0
        y = tail * 5
    assert_array_equal(tape.gradient(y, tail), [0, 5])


def test_a_write_outside_the_block_makes_a_constant(x):
    with watching(x) as tape:
        y = x + 1
    y[0] = 7
    assert tape.gradient(y, x, unconnected="none") is None


def test_sources_never_share_a_gradient(x):
    y = x + 0
    with watching(x, y) as tape:
        total = x + y
    first, second = tape.gradient(total, [x, y])
    first[0] = 9
    assert_array_equal(second, [1, 1, 1])


def test_every_read_of_a_variable_counts_with_the_value_that_it_saw():
    w, frozen = eg.Variable(2.0), eg.Variable(1.0, trainable=False)
    with eg.GradientTape() as tape:
        y = w * w * frozen
        w.assign(5.0)
        y = y + w * w
    slope, nothing = tape.gradient(y, [w, frozen], unconnected="none")
    assert (float(slope), nothing) == (14, None)


def test_nothing_waits_even_across_executors_and_for_lengths_that_depend_on_data(x, gate):
    with eg.Executor() as left, eg.Executor() as right:
        shut = gate(left)
        with watching(x) as tape:
            with left.scope():
                y = x * x
            with right.scope():
                chosen = y[y > 2]
                loss = eg.mean(chosen * chosen * x[0])
        slope = tape.gradient(loss, x)
        pending, shape = not slope.done(), slope.shape
        shut.open()
        assert (pending, shape) == (True, (3,))
        assert_allclose(slope, [48.5, 16, 54])


def test_the_gradient_of_a_failed_target_fails_with_its_error(x):
    with watching(x) as tape:
        loss = eg.sum(x) + eg.take(eg.ones(2), eg.asarray(5))
    with pytest.raises(IndexError, match="take"):
        tape.gradient(loss, x).numpy()


def test_an_undone_write_is_undone_on_the_tape(x):
    with watching(x) as tape:
        total = x * 2
        total += x * eg.take(eg.ones(2), eg.asarray(5))
        with pytest.raises(IndexError):
            total.numpy()
    assert_array_equal(tape.gradient(total, x), [2, 2, 2])


def test_two_tasks_keep_their_tapes_apart():
    x = eg.asarray(3.0)

    async def slope(power):
        with watching(x) as tape:
            y = x
            for _ in range(power - 1):
                await asyncio.sleep(0)
                y = y * x
        return await tape.gradient(y, x)

    async def both():
        return await asyncio.gather(slope(2), slope(3))

    assert asyncio.run(both()) == [6, 27]


def memory_of(tensor):
    return weakref.ref(tensor.numpy().base)


def test_a_tape_keeps_only_what_it_needs_and_only_so_long(x, no_collector):
    with watching(x) as tape:
        doubled = x * 2
        saved = eg.tanh(doubled)
        dropped = eg.exp(x)
        loss = eg.sum(saved)
    memories = list(map(memory_of, (doubled, saved, dropped)))
    del doubled, saved, dropped
    assert [each() is not None for each in memories] == [False, True, False]
    del tape
    assert memories[1]() is None
    assert loss.shape == ()


def test_the_backward_pass_frees_as_it_goes(no_collector):
    x, alive = eg.ones(4), []

    @eg.custom_gradient
    def probe(x):
        return x, lambda g: alive.append(memory()) or g

    with watching(x) as tape:
        y = eg.tanh(probe(x))
        memory, loss = memory_of(y), eg.sum(y)
    del y
    tape.gradient(loss, x)
    assert alive == [None]


def test_dropped_results_leave_nothing_on_an_open_tape(x):
    with watching(x) as tape:
        for _ in range(5000):
            eg.exp(x)
    assert len(tape._tape.histories) < 300


def test_a_long_chain_needs_no_recursion_to_differentiate_or_to_free():
    x = eg.asarray(1.0)
    with watching(x, persistent=True) as tape:
        y = x
        for _ in range(100_000):
            y = y + x
    assert float(tape.gradient(y, x)) == 100_001
    del y
    assert sum(each() is not None for each in tape._tape.histories) == 1


@pytest.mark.parametrize("queued", [False, True])
def test_a_repeated_pass_gives_the_same_bits_with_fewer_ops(queued, gate):
    rng = np.random.default_rng(0)
    x, w, idle = (eg.asarray(rng.normal(size=s)) for s in [(5, 4 + queued), (4 + queued, 3), ()])

    def step(factor):
        with eg.Executor() as executor:
            shut = gate(executor) if queued else None
            with watching(x, w, idle) as tape:
                hidden = eg.tanh(x @ w) * factor
                loss = eg.sum(hidden[1:] * hidden[1:]) + eg.floor(idle)
            found = tape.gradient(loss, [w, hidden, x, w, idle])
            if shut:
                shut.open()
        return [each.numpy() for each in found], executor.statistics().completed

    first, count = step(2.0)
    for _ in range(24):
        again, fewer = step(2.0)
        for pair in zip(again, first, strict=True):
            assert_array_equal(*pair, strict=True)
    assert fewer < count
    assert_allclose(step(4.0)[0][0], 4 * first[0])


@pytest.mark.parametrize("pending", [False, True])
def test_a_write_that_is_undone_leaves_no_mark_on_the_gradient(gate, pending):
    x, other = eg.asarray([1.0, 2.0]), eg.Executor()
    with eg.GradientTape() as tape:
        tape.watch(x)
        y, bad, shut = x * 3, eg.take(eg.ones(2), 5), gate(other)
        with other.scope():
            y[0] = bad + 1
            y[1] = 0
        if not pending:
            shut.open()
            eg.wait([y])
        with pytest.raises(IndexError):
            eg.sync()
        loss = eg.sum(y * y)
    shut.open()
    assert (loss.item(), tape.gradient(loss, x).tolist()) == (45, [18, 36])


def test_a_read_of_a_variable_stays_watched_when_the_write_before_it_is_undone():
    w = eg.Variable(2.0)
    w.assign(eg.take(eg.ones(2), 5))
    with eg.GradientTape() as tape:
        read = eg.asarray(w)
        with pytest.raises(IndexError):
            eg.sync()
        loss = read * w
    assert tape.gradient(loss, w).item() == 4
