import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import eagerly as eg
from eagerly import random


@pytest.fixture
def rng():
    return random.default_rng(0)


def test_draws_depend_on_neither_the_executor_nor_the_order_of_running(gate):
    with eg.Executor(mode="sync"):
        rng = random.default_rng(7)
        expected = [rng.normal(size=50_000).numpy() for _ in range(2)]
    rng = random.default_rng(7)
    with eg.Executor() as slow, eg.Executor():
        shut = gate(slow)
        with slow.scope():
            first = rng.normal(size=50_000)
        second = rng.normal(size=50_000).numpy()
        shut.open()
        assert_array_equal([first.numpy(), second], expected)


def test_the_module_draws_from_a_generator_that_seed_restarts():
    random.seed(3)
    first = random.uniform(size=4).numpy()
    random.seed()
    assert_array_equal(first, random.default_rng(np.int64(3)).uniform(size=4).numpy())
    assert not np.any(first == random.uniform(size=4).numpy())


def test_seeds_and_children_give_streams_of_their_own(rng):
    generators = [*map(random.default_rng, [1, [1, 0], [0, 1], 2**200, None, None]), rng]
    draws = {float(each.random().numpy()) for each in generators + rng.spawn(3) for _ in range(5)}
    assert len(draws) == 50


def test_a_copy_continues_from_the_same_place(rng):
    rng.random()
    twins = [copy.copy(rng), pickle.loads(pickle.dumps(rng)), rng]
    assert len({float(each.random().numpy()) for each in twins}) == 1


def test_threads_that_share_a_generator_never_share_a_key(rng):
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: float(rng.random().numpy()), range(400)))
    alone = random.default_rng(0)
    assert sorted(draws) == sorted(float(alone.random().numpy()) for _ in range(400))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_repeats_only_seeded_draws():
    script = """
import os, eagerly as eg
unseeded, seeded = eg.random.default_rng(), eg.random.default_rng(1)
if os.fork():
    os.wait()
print(*(each.random().numpy() for each in (eg.random, unseeded, seeded)), flush=True)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    child, parent = map(bytes.split, output.splitlines())
    assert [a == b for a, b in zip(child, parent, strict=True)] == [False, False, True]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "parameters", "law"),
    [
        ("uniform", (-1, 3), scipy.stats.uniform(-1, 4)),
        ("normal", (2, np.float64(3)), scipy.stats.norm(2, 3)),
        ("exponential", (2,), scipy.stats.expon(0, 2)),
    ],
)
def test_floats_follow_their_distribution(rng, name, parameters, law, dtype):
    draws = getattr(rng, name)(*parameters, size=5000, dtype=dtype).numpy()
    assert draws.dtype == dtype
    assert scipy.stats.kstest(draws, law.cdf).pvalue > 0.001


def test_successive_draws_are_independent(rng):
    draws = np.array([rng.random().numpy() for _ in range(2000)])
    assert scipy.stats.kstest(draws, "uniform").pvalue > 0.001
    assert scipy.stats.pearsonr(draws[1:], draws[:-1]).pvalue > 0.001


def test_parameters_broadcast(rng):
    assert_array_equal(rng.normal(eg.asarray([1, 2]), 0).numpy(), [1, 2])
    means = rng.bernoulli([0, 0.3, 1], size=(5000, 3)).numpy().mean(0)
    assert_allclose(means, [0, 0.3, 1], atol=0.03)
    assert rng.integers(eg.asarray([0, 5]), [1, 6]).numpy().tolist() == [0, 5]


def test_integers_cover_their_range(rng):
    assert set(rng.integers(3, size=100).numpy()) == {0, 1, 2}
    assert set(rng.integers(-1, 1, 100, endpoint=True).numpy()) == {-1, 0, 1}
    assert set(rng.integers(254, 256, 100, np.uint8).numpy()) == {254, 255}


def test_a_permutation_moves_whole_slices(rng):
    order = rng.permutation(50).numpy().tolist()
    assert order != sorted(order) == list(range(50))
    first, second = rng.permutation(np.arange(100).reshape(2, 50), axis=1).numpy()
    assert_array_equal(first + 50, second)


def test_choice(rng):
    assert sorted(rng.choice([5, 6, 7], 3, replace=False).numpy()) == [5, 6, 7]
    assert rng.choice(np.eye(3), (4, 5), axis=1).shape == (3, 4, 5)
    assert rng.choice(eg.asarray([4])).numpy() == 4
    counts = np.bincount(rng.choice(3, 5000, p=eg.asarray([0.2, 0, 0.8])).numpy())
    assert_allclose(counts / 5000, [0.2, 0, 0.8], atol=0.03)


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda rng: rng.random(-1), ValueError),
        (lambda rng: rng.random(2, np.int64), TypeError),
        (lambda rng: rng.uniform(-1e308, 1e308), OverflowError),
        (lambda rng: rng.normal(0, -1), ValueError),
        (lambda rng: rng.normal([0, 0], size=1), ValueError),
        (lambda rng: rng.bernoulli([0.5, 2]), ValueError),
        (lambda rng: rng.integers(0), ValueError),
        (lambda rng: rng.integers(0.5, 2), TypeError),
        (lambda rng: rng.integers(300, dtype=np.uint8), OverflowError),
        (lambda rng: rng.choice(2, 3, replace=False), ValueError),
        (lambda rng: rng.choice(2, p=[1.0]), ValueError),
        (lambda rng: rng.seed(1.5), TypeError),
    ],
)
def test_mistakes_raise_at_the_call(rng, mistake, error):
    with pytest.raises(error):
        mistake(rng)


def test_shuffle_keeps_every_row():
    x = eg.reshape(eg.arange(40), (20, 2))
    rows = x.tolist()
    eg.random.default_rng(0).shuffle(x)
    assert sorted(x.tolist()) == rows != x.tolist()
