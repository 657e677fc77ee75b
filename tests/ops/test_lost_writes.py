"""No write is lost: not beside other threads', nor through a view, nor in a shuffle."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import eagerly as eg

WRITES = [
    "out[i] = eg.exp(a) * i",
    "out[i] += i",
    "out[i][:] = i",
    "out.T[:, i] = i",
    "row = out[i]; row += i; assert row[0] == i",
    "out[i, 0] = i; out[i, 1:] = out[i, 0]",
    "out[[i]] = i",
    "out[eg.asarray(i)][:] = i",
]


@pytest.mark.usefixtures("short_switch_interval")
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("columns", [3, 20_000])
@pytest.mark.parametrize("setting", ["plain", "one executor", "tapes", "variable", "borrowed"])
def test_threads_that_write_their_own_rows_lose_none(write, columns, setting):
    rows, shared = 48, eg.Executor(in_flight_limit=4)
    make = {
        "variable": eg.Variable,
        "borrowed": lambda x: eg.asarray(x.repeat(2, 0)[::2], copy=False),
    }
    out, code = make.get(setting, eg.asarray)(np.zeros((rows, columns))), compile(write, "", "exec")
    everything = out[:]

    def fill(first):
        block = {"one executor": shared.scope, "tapes": eg.GradientTape}.get(setting, nullcontext)
        with block():
            for i in range(first, rows, 4):
                exec(code, {"eg": eg, "out": out, "i": i, "a": eg.zeros(columns)})
                everything[:1].numpy()
            eg.sync()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))
    for tensor in out, everything:
        assert np.all(tensor.numpy() == np.arange(rows)[:, None])


@pytest.mark.parametrize(
    "take",
    [
        lambda w: eg.reshape(w, (2, 2)),
        eg.flip,
        lambda w: eg.expand_dims(w, axis=0),
        eg.real,
        lambda w: np.reshape(w, (2, 2)).T,
        lambda w: eg.unstack(w.reshape(2, 2))[1],
        lambda w: w.view(float),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, eg.function])
def test_a_view_of_a_variable_passes_writes_both_ways(take, wrap):
    w, model = eg.Variable(np.arange(4.0)), np.arange(4.0)
    view, expected = take(w), take(eg.arange(4.0)).astype(int)

    @wrap
    def step():
        view[0] = 9
        w.assign_add(1)
        return view * 1

    for _ in range(2):
        model[expected.numpy()[0]] = 9
        model += 1
        assert step().tolist() == view.tolist() == model[expected.numpy()].tolist()
        assert w.tolist() == model.tolist()


def test_a_view_of_a_variable_has_the_last_good_value_after_a_failure():
    w = eg.Variable([1.0, 2.0])
    head = w[:1]
    w[[5]] = 0
    with pytest.raises(IndexError):
        head.numpy()
    assert head.tolist() == [1]


@pytest.mark.parametrize("make", [eg.asarray, eg.Variable, lambda x: eg.asarray(x)[:]])
@pytest.mark.parametrize(
    "shuffle", [np.random.default_rng(0).shuffle, np.random.shuffle, random.shuffle]
)
def test_a_shuffle_by_another_library_is_a_permutation(make, shuffle):
    rows = np.arange(60).reshape(20, 3)
    x = make(rows)
    with warnings.catch_warnings(action="ignore"):  # NumPy doubts what is no array or list
        shuffle(x)
    assert sorted(x.tolist()) == rows.tolist() != x.tolist()


def test_a_swap_of_views_does_as_in_numpy():
    x = eg.asarray([[0], [1]])
    x[0], x[1] = x[1], x[0]
    assert x.tolist() == [[1], [1]]


@pytest.mark.parametrize(
    "step", ["x[1:]", "x[::-1][:-1]", "x.T[:, 1:].T", "x.reshape(-1, 2).reshape(-1, 2)"]
)
def test_a_long_chain_of_views_stays_short(step):
    def run(xp):
        x = base = xp.zeros((60, 2))
        for i in range(50):
            x = eval(step)
            x[0] = i
        return base, x

    (base, last), (expected, _) = run(eg), run(np)
    assert base.tolist() == expected.tolist()
    assert len(last._aliases.chain()) < 12


def address(tensor):
    return tensor.numpy().ctypes.data


@pytest.mark.parametrize("engine", [False, True])
def test_a_traced_write_of_a_row_is_done_in_place_unless_the_old_value_is_seen(engine, monkeypatch):
    assert eg.warm_up()
    if not engine:
        monkeypatch.setattr(eg.cpu._loader, "engine_if_ready", lambda: None)
    w = eg.Variable(np.zeros((300, 100)))

    @eg.function
    def put(i):
        w[i] = w[i - 1] + 1

    before = address(w)
    for i in range(5):
        put(eg.asarray(i))
        assert address(w) == before
    seen = w.numpy()
    put(eg.asarray(5))
    put(eg.asarray(300))
    with pytest.raises(IndexError):
        w.numpy()
    assert (seen[:7, 0].tolist(), w[:7, 0].tolist()) == (
        [1, 2, 3, 4, 5, 0, 0],
        [1, 2, 3, 4, 5, 6, 0],
    )


def test_a_write_that_a_failure_skips_leaves_the_variable_alone():
    w = eg.Variable(np.zeros((300, 100)))

    @eg.function
    def put(i):
        draft = eg.asarray(w)
        draft[0] = 1
        eg.take(eg.ones(1), i)
        w.assign(draft)

    put(eg.asarray(7))
    with pytest.raises(IndexError):
        eg.sync()
    assert not w.numpy().any()


@pytest.mark.parametrize("unrolled", [False, True])
def test_a_loop_copies_what_it_writes_to_once(unrolled, monkeypatch):
    def body(i, out):
        out[i] = out[i - 1] + 1
        return i + 1, out

    def run(start):
        state = 1, start.copy()
        for _ in range(49 * unrolled):
            state = body(*state)
        return state[1] if unrolled else eg.while_loop(lambda i, _: i < 50, body, (1, start))[1]

    copies, conform = [], eg._ir._plain.conform
    monkeypatch.setattr(
        eg._ir._plain,
        "conform",
        lambda x, spec, op: (copies.append(op.name), conform(x, spec, op))[1],
    )
    start = eg.zeros((50, 1000))
    assert eg.function(run)(start)[:, 0].tolist() == list(range(50))
    assert copies.count("assign") <= 1 and not start.numpy().any()
