"""No part of a gradient is lost without a word: it is right, or there is an error."""

import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import scipy.stats
from numpy.testing import assert_allclose

import eagerly as eg

X = [1.0, 2.0, 4.0]


def add_into_array(x):
    total = np.zeros(3)
    total += x
    return total.sum()


def on_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


ESCAPES = {
    "inner": lambda x: np.inner(x, x),
    "pad": lambda x: np.pad(x, 1).sum(),
    "diag": lambda x: np.diag(x).sum(),
    "split": lambda x: np.split(x, 3)[0].sum(),
    "average": np.average,
    "fft2": lambda x: np.fft.fft2(x[None]).real.sum(),
    "logpdf": lambda x: scipy.stats.norm.logpdf(x).sum(),
    "a method of an array": lambda x: np.eye(3).dot(x).sum(),
    "an array of elements": lambda x: np.array([x[0], x[1]]).sum(),
    "math": lambda x: math.exp(x[0]),
    "complex": lambda x: complex(x[0]).real,
    "an array's +=": add_into_array,
    "where=": lambda x: np.sum(x, where=[True, False, True]),
    "dlpack": lambda x: np.from_dlpack(x).sum(),
    "submit": lambda x: eg.Executor().submit(np.sum, [x]).result(),
    "map": lambda x: next(eg.Executor().map(np.sum, [x])),
    "a trace that captures it": lambda x: eg.function(lambda y: y * np.average(x))(eg.ones(())),
    "another thread's conversion": lambda x: on_thread(lambda: float(eg.sum(x))),
}


@pytest.mark.parametrize("escape", ESCAPES.values(), ids=ESCAPES)
@pytest.mark.parametrize("mode", ["reverse", "forward", "variable", "view of a variable"])
def test_an_implicit_conversion_names_its_line_and_the_remedy(escape, mode):
    def loss(x):
        return eg.sum(x * x) + escape(x)

    w = eg.Variable(X)
    view = w[:]
    with pytest.raises(
        TypeError, match=r"follows.*stop_gradient|misplaced|needs the value"
    ) as caught:
        if mode == "reverse":
            eg.grad(loss)(eg.asarray(X))
        elif mode == "forward":
            eg.jvp(loss, (eg.asarray(X),), (eg.ones(3),))
        else:
            with eg.GradientTape():
                loss(
                    w * 1
                    if escape is ESCAPES["another thread's conversion"]
                    else w
                    if mode == "variable"
                    else view
                )
    assert "test_lost_gradients.py" in str(caught.value)


def test_explicit_reads_and_results_with_no_gradient_are_constants():
    def loss(x):
        str(x), f"{x[0]:.1f}", x.tolist(), int(x[0]), bool(x[0])
        assert np.allclose(x, X) and np.argwhere(x).shape == (3, 1)
        return eg.sum(x * x.numpy()) + x[0].item() + np.average(eg.stop_gradient(x))

    assert eg.grad(loss)(eg.asarray(X)).tolist() == X


def test_a_value_converts_once_the_tape_is_closed_paused_or_used_up():
    w = eg.Variable(3.0)
    with eg.GradientTape(persistent=True) as tape:
        loss = w * w
        with tape.stop_recording():
            assert float(loss) == eg.Executor().submit(float, loss).result() == 9
    assert float(loss) == 9 and float(tape.gradient(loss, w)) == 6
    with eg.GradientTape() as tape:
        assert float(tape.gradient(w * w, w)) == 2 * float(w)


def test_a_custom_gradient_may_use_numpy_on_its_arguments_only():
    @eg.custom_gradient
    def by_numpy(x, other=1.0):
        return np.exp(np.asarray(x)) * float(other), lambda g: g * np.exp(np.asarray(x))

    assert_allclose(eg.grad(lambda x: eg.sum(by_numpy(x)))(eg.asarray(X)), np.exp(X))
    with pytest.raises(NotImplementedError, match="no gradient for"):
        eg.grad(lambda x: eg.sum(by_numpy(x, other=x[0])))(eg.asarray(X))


def write_square(w):
    out = eg.zeros(1)
    out[0] = w * w
    return out[0]


@pytest.mark.parametrize("make", [eg.Variable, eg.asarray])
@pytest.mark.parametrize("square", [lambda w: w * w, eg.function(lambda w: w * w), write_square])
def test_a_gradient_through_another_thread_is_refused(make, square):
    w = make(3.0)
    with eg.GradientTape() as tape:
        tape.watch(w)
        loss = on_thread(lambda: square(w)) + w
    with pytest.raises(NotImplementedError, match=r"test_lost_gradients.py.*another thread"):
        tape.gradient(loss, w)
    with eg.ForwardAccumulator(w, 1.0) as accumulator:
        loss = on_thread(lambda: square(w)) + w
    with pytest.raises(NotImplementedError, match="another thread"):
        accumulator.jvp(loss)


def test_a_thread_that_is_given_the_context_records():
    async def main():
        with eg.GradientTape() as tape:
            loss = await asyncio.to_thread(lambda: w * w) + w
        return tape.gradient(loss, w)

    w = eg.Variable(3.0)
    assert asyncio.run(main()).item() == 7


def test_other_threads_may_use_the_variables_while_a_tape_is_open():
    w, teacher = eg.Variable(3.0), eg.Variable(5.0)
    with eg.GradientTape() as tape:
        assert on_thread(lambda: float(w * w) + float(w)) == 12
        assert on_thread(lambda: eg.grad(lambda x: x * w)(1.0).item()) == 3
        label, constant = on_thread(lambda: (teacher * 2, eg.stop_gradient(w * w)))
        loss = w * label + w * constant
    assert tape.watched_variables() == (w,)
    assert tape.gradient(loss, w).item() == 19


@pytest.mark.parametrize("make", [eg.Variable, eg.asarray])
@pytest.mark.parametrize("use", [lambda w: w * w, np.asarray])
def test_a_submitted_function_cannot_use_what_the_tape_follows_however_late_it_runs(
    make, use, gate
):
    w, ex = make(3.0), eg.Executor()
    shut = gate(ex)
    with eg.GradientTape() as tape:
        tape.watch(w)
        loss = eg.asarray(ex.submit(lambda: use(w)), shape=(), dtype=float) + w
    gradient = tape.gradient(loss, w)
    shut.open()
    with pytest.raises(TypeError, match="in a submitted function"):
        gradient.numpy()


@pytest.mark.parametrize("make", [eg.Variable, eg.asarray])
@pytest.mark.parametrize(
    "take", [lambda w: w.T, eg.matrix_transpose, lambda w: eg.reshape(w, -1)[:]]
)
@pytest.mark.parametrize("wrap", [lambda f: f, eg.function])
def test_a_view_from_before_the_tape_leads_to_its_base(make, take, wrap):
    w = make(np.ones((2, 2)))
    head = take(w)
    compute = wrap(lambda: eg.sum(w) + eg.sum(2 * head))
    for step in 1, 2:
        with eg.GradientTape() as tape:
            tape.watch(w)
            loss = compute()
        assert (loss.item(), tape.gradient(loss, w).tolist()) == (12 * step, [[3, 3]] * 2)
        w += 1


def test_a_view_that_was_taken_while_recording_was_stopped_stays_a_constant():
    w = eg.Variable(X)
    with eg.GradientTape() as tape:
        with tape.stop_recording():
            frozen = w[::-1]
        row = w[:]
        loss = eg.sum(row * frozen)
    assert [each.tolist() for each in tape.gradient(loss, [w, row])] == [X[::-1]] * 2


def test_tapes_on_several_threads_share_their_sources():
    w, barrier = eg.asarray(X), threading.Barrier(4)

    def slope(k):
        with eg.GradientTape() as tape:
            tape.watch(w)
            barrier.wait(30)
            loss = eg.sum(w * k)
            barrier.wait(30)
        return tape.gradient(loss, w).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(slope, range(4))) == [[k] * 3 for k in range(4)]


ROWS = np.zeros(8192, int)
MANY_USES = {
    "broadcast": lambda b: eg.zeros((8192, 2), dtype=b.dtype) + b,
    "gather": lambda b: b[None][ROWS],
    "repeat": lambda b: eg.repeat(b[None], 8192, axis=0),
    "tile": lambda b: eg.tile(b, (8192, 1)),
    "a loop": lambda b: eg.stack([eg.broadcast_to(b, (2, 2)) for _ in range(4096)]),
    "a running sum": lambda b: eg.cumulative_sum(eg.pad(b[None], ((0, 8191), (0, 0))), axis=0),
}


@pytest.mark.parametrize("use", MANY_USES.values(), ids=MANY_USES)
def test_a_float16_gradient_is_summed_in_more_bits(use):
    gradient = eg.grad(lambda b: eg.sum(use(b)))(eg.zeros(2, dtype=eg.float16))
    assert (gradient.dtype, gradient.tolist()) == (eg.float16, [8192] * 2)


@pytest.mark.parametrize(
    "use", [lambda b, n: eg.ones((n, 2), dtype="f") + b, lambda b, n: b[None][[0] * n]]
)
def test_a_long_float32_gradient_keeps_its_digits(use):
    gradient = eg.grad(lambda b: eg.mean(use(b, 1_000_003)))(eg.zeros(2, dtype=eg.float32))
    assert_allclose(gradient, 0.5, rtol=1e-6)


@pytest.mark.parametrize("loss", [lambda w: eg.sum(np.arange(8.0).reshape(2, 4) @ w.T), eg.sum])
def test_a_gradient_is_laid_out_like_its_source(loss):
    w = eg.ones((3, 4))
    gradient = eg.grad(loss)(w).numpy()
    assert np.array_equal(
        safetensors.numpy.load(safetensors.numpy.save({"g": gradient}))["g"], gradient
    )
    assert (
        gradient.flags.c_contiguous and eg.grad(loss)(eg.ones((4, 3)).T).numpy().flags.f_contiguous
    )


@pytest.mark.parametrize("mode", ["reverse", "forward", "rows"])
def test_a_loop_over_rows_copies_the_whole_only_a_few_times(mode, monkeypatch, gate):
    def recurrence(w):
        h = eg.zeros((200, 200))
        for i in range(1, len(h)):
            h[i] = h[i - 1] * w + 1
        return eg.sum(h[-1])

    whole = []
    conform = eg._ir._plain.conform
    monkeypatch.setattr(
        eg._ir._plain,
        "conform",
        lambda x, spec, op: (whole.append(spec.size), conform(x, spec, op))[1],
    )
    w, ex = eg.ones(200), eg.Executor(in_flight_limit=None)
    shut = gate(ex)
    with eg.profile() as profile, ex.scope():
        if mode == "rows":
            result, expected = eg.grad(lambda h: sum(map(eg.sum, h)))(eg.ones((200, 200))), 1
        elif mode == "reverse":
            result, expected = eg.grad(recurrence)(w), 199 * 198 / 2
        else:
            result, expected = eg.jvp(recurrence, (w,), (w,))[1], 200 * 199 * 198 / 2
    shut.open()
    assert np.all(result.numpy() == expected)
    assert whole.count(200 * 200) < 10
    assert sum(span.name == "full" for span in profile.spans()) < 10
