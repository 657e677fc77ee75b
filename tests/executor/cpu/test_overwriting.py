"""A result takes the memory of an input that nothing can read any more, and only of such a one."""

import itertools
import sys
import threading

import numpy as np
import pytest

import eagerly as eg

SIDE = 1100
VALUES = np.random.default_rng(0).integers(-9, 9, (SIDE, SIDE)).astype("f4")


@pytest.fixture(autouse=True, scope="module")
def _engine():
    assert eg.warm_up()


def address(tensor):
    return tensor.numpy().ctypes.data


@pytest.mark.parametrize("make", [eg.asarray, eg.Variable, lambda values: eg.asarray(values) * 1])
@pytest.mark.parametrize("steps", [1, 3])
def test_an_update_works_in_place(gate, make, steps):
    x, y = make(VALUES), eg.asarray(VALUES)
    before, shut = address(x), gate()
    for _ in range(steps):
        x += y
    shut.open()
    assert address(x) == before
    assert np.array_equal(x.numpy(), VALUES * (steps + 1))
    assert np.array_equal(y.numpy(), VALUES)


@pytest.mark.parametrize("keep", [eg.Tensor.numpy, lambda x: x.numpy()[5:].T, eg.stop_gradient])
@pytest.mark.parametrize("steps", [1, 3])
def test_what_can_still_be_seen_is_left_alone(gate, keep, steps):
    x = eg.asarray(VALUES) * 1
    x.numpy()
    kept, shut = keep(x), gate()
    for _ in range(steps):
        x += 1
    shut.open()
    assert np.array_equal(x.numpy(), VALUES + steps)
    assert np.array_equal(kept, keep(eg.asarray(VALUES)))


@pytest.mark.parametrize("make", [eg.asarray, lambda values: eg.asarray(values) * 2 / 2])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_dropped_view_of_what_can_still_be_seen_is_left_alone(gate, make, steps):
    whole = make(VALUES)
    x = eg.stop_gradient(whole[: SIDE // 2])
    eg.sync()
    shut = gate()
    for _ in range(steps):
        x = x + 1
    shut.open()
    assert np.array_equal(x.numpy(), VALUES[: SIDE // 2] + steps)
    assert np.array_equal(whole.numpy(), VALUES)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x + x.T,
        lambda xp, x: x[::-1] * 2 + x,
        lambda xp, x: x - x[0],
        lambda xp, x: x @ x,
        lambda xp, x: x - xp.sum(x, axis=0),
        lambda xp, x: (x + 1, x * 2, x.T),
        lambda xp, x: (x.T, xp.sort(x[0]), x + 1),
        lambda xp, x: (x + 1, xp.sort(x), x * 2),
        lambda xp, x: (x * 1e30, xp.astype(x * 1e30, xp.int32) * 0),
        lambda xp, x: (y := x + 1, y * 2),
        lambda xp, x: xp.sort(x + 1) * 2,
    ],
)
@pytest.mark.parametrize("traced", [False, True])
def test_an_input_that_is_dropped_is_still_read_as_it_was(gate, function, traced):
    def ours(x):
        return function(eg, x)

    x, shut = eg.asarray(VALUES), gate()
    results = (eg.function(ours) if traced else ours)(x)
    results = [eg.stop_gradient(each) for each in results] if type(results) is tuple else [results]
    del x
    shut.open()
    with np.errstate(all="ignore"):
        expected = function(np, VALUES)
    for got, want in zip(results, expected if type(expected) is tuple else [expected], strict=True):
        assert np.array_equal(got.numpy(), want)


def test_a_variable_is_not_overwritten_before_an_op_that_fails(gate):
    v, rows = eg.Variable(VALUES), eg.asarray(np.full(SIDE, SIDE))

    @eg.function
    def step(rows):
        v.assign((v * 2 + 1)[rows])

    shut = gate()
    step(rows)
    shut.open()
    with pytest.raises(IndexError):
        eg.sync()
    assert np.array_equal(v.numpy(), VALUES)


def test_a_batch_that_falls_back_to_numpy_has_not_overwritten_its_input(gate):
    x, shut = eg.asarray(VALUES), gate()
    x += 1
    overflowed = eg.astype(x * 1e30, eg.int32)
    shut.open()
    assert np.array_equal(x.numpy(), VALUES + 1)
    assert overflowed.numpy().shape == VALUES.shape


@pytest.mark.parametrize("steps", [1, 2])
def test_a_signal_that_raises_after_an_update_does_not_repeat_it(monkeypatch, steps):
    monkeypatch.setattr(
        "eagerly._running._submitting.linger", lambda queue: None
    )  # so that the reader runs
    run = eg.cpu._unsafe._pool.Pool.run

    def run_until_alarm(*arguments):
        monkeypatch.setattr(eg.cpu._unsafe._pool.Pool, "run", run)
        run(*arguments)
        raise TimeoutError

    x = eg.asarray(VALUES)
    for _ in range(steps):
        x += 1
    monkeypatch.setattr(eg.cpu._unsafe._pool.Pool, "run", run_until_alarm)
    with pytest.raises(TimeoutError):
        x.numpy()
    assert np.array_equal(x.numpy(), VALUES + steps)


@pytest.mark.parametrize("steps", [1, 2])
def test_ctrl_c_never_makes_an_update_happen_twice(monkeypatch, steps):
    monkeypatch.setattr(
        "eagerly._running._submitting.linger", lambda queue: None
    )  # so that the reader runs
    x, total = eg.asarray(VALUES), 0
    for point in itertools.count():
        points = itertools.count()

        def profile(frame, event, argument, points=points, point=point):
            ours = frame.f_globals.get("__name__", "").endswith(("_batches", "_engine", "_pool"))
            can_raise = event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>"
            if ours and can_raise and next(points) == point:
                raise KeyboardInterrupt

        for _ in range(steps):
            x += 1
        total += steps
        sys.setprofile(profile)
        try:
            x.numpy()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert x.numpy()[-1, -1] == VALUES[-1, -1] + total
        if next(points) <= point:
            break
    assert point > 10


def test_a_signal_that_raises_after_an_operator_on_the_caller_does_not_repeat_it(monkeypatch):
    combine = eg.ops._core._in_place._combine

    def combine_until_alarm(*arguments):
        combine(*arguments)
        raise TimeoutError

    monkeypatch.setattr(eg.ops._core._in_place, "_combine", combine_until_alarm)
    x = eg.asarray([1.0])
    with pytest.raises(TimeoutError):
        x += 1
    assert x.tolist() == [2]


@pytest.mark.parametrize("write", ["x += 1", "x[0, 0] = 1"])
def test_a_write_in_place_leaves_the_layout_that_any_write_does(write):
    source = eg.asarray(VALUES)
    scope = {"x": eg.stop_gradient((source * 2 + 1)[:40, :40])}
    eg.current_executor().sync()
    scope["x"].numpy()
    exec(write, scope)
    assert scope["x"].numpy().flags.c_contiguous


def test_a_tape_keeps_the_version_of_a_variable_that_a_traced_call_replaced(monkeypatch):
    v, submit = eg.Variable(VALUES), eg.ops._graphs._routine.submit

    @eg.function
    def step():
        loss = eg.sum(v * v)
        v.assign_add(100)
        return loss

    def submit_after_another_write(node):
        writer = threading.Thread(target=lambda: v.assign(3).result())
        writer.start()
        writer.join()
        submit(node)
        eg.current_executor().sync()

    monkeypatch.setattr(eg.ops._graphs._routine, "submit", submit_after_another_write)
    with eg.GradientTape() as tape:
        loss = step()
    assert np.all(tape.gradient(loss, v).numpy() == 6)


@pytest.mark.parametrize("wrap", [eg.function, lambda function: function])
def test_an_update_that_an_assignment_replaces_is_dropped(gate, caplog, wrap):
    v, x = eg.Variable(VALUES), eg.asarray(VALUES)

    def step(x):
        v.assign_add(x)
        v.assign(x * 3)

    shut = gate()
    wrap(step)(x)
    shut.open()
    assert np.array_equal(v.numpy(), VALUES * 3)
    assert not caplog.text


@pytest.mark.parametrize(
    ("key", "is_copied"), [(np.s_[:9, :9], False), (np.s_[:18:2, :18:2], True)]
)
def test_nothing_is_overwritten_beside_a_product_that_needs_memory(gate, key, is_copied):
    x, matrix = eg.asarray(VALUES), eg.asarray(VALUES)[key]
    before, shut = address(x), gate()
    x += 1
    product = matrix @ matrix.T
    shut.open()
    assert np.array_equal(product.numpy(), VALUES[key] @ VALUES[key].T)
    assert (address(x) != before) == is_copied


def test_fork_waits_for_a_queued_write_in_place(gate, monkeypatch):
    x, shut, held = eg.asarray(VALUES), gate(), []
    x[:9] = 1

    def follow(array, path):
        held.append(eg._base._fork_guard.own.lock._is_owned())
        return array

    monkeypatch.setattr(eg.ops._array._indexing, "follow", follow)
    shut.open()
    assert x.numpy()[8, 8] == 1
    assert held == [True]
