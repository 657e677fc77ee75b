"""Pool threads really share a large stage, as many as are allowed, and change no bit.

The engine's loop for `sin` is wrapped so that each thread waits in it until the expected number
have come. So these tests pass on one core too, and however late a thread starts.
"""

import ctypes
import threading

import attrs
import numpy as np
import pytest

import eagerly as eg

# No other test may use this shape, or a cached plan would lack the wrapped loop.
VALUES = np.random.default_rng(0).uniform(-9, 9, (1013, 1021))
PATIENCE = 10  # seconds; only a failing test waits this long
GRACE = 0.1  # for a thread that should not come. Too short a time could only hide a failure.

LOOP = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)


class Meeting:
    """Holds each thread at its first block until `size` threads have one."""

    def __init__(self, size):
        self.size, self.threads = size, set()
        self.pool_threads_fail = False
        self._changed = threading.Condition()

    def join(self):
        thread = threading.current_thread()
        with self._changed:
            if thread not in self.threads:
                self.threads.add(thread)
                self._changed.notify_all()
                self._changed.wait_for(lambda: len(self.threads) >= self.size, PATIENCE)
                self._changed.wait_for(lambda: len(self.threads) > self.size, GRACE)
        return self.pool_threads_fail and thread.name == "eagerly pool"

    def wait_for_one(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self.threads, PATIENCE)

    def from_the_pool(self):
        return {thread for thread in self.threads if thread.name == "eagerly pool"}


@pytest.fixture(scope="module")
def meetings():
    """A list, whose last meeting the threads that compute `sin` join."""
    assert eg.warm_up()
    lowering, meetings = eg.cpu._lowering, []
    numpy_loop = lowering.numpy_loop
    real = numpy_loop(np.sin, (VALUES.dtype,))
    compute = LOOP(real.pointers[0])
    wrapper = LOOP(lambda *args: (meetings and meetings[-1].join()) or compute(*args))
    pointers = ctypes.cast(wrapper, ctypes.c_void_p).value, *real.pointers[1:]
    wrapped = attrs.evolve(real, pointers=pointers, owners=(real, wrapper))

    def find_loop(ufunc, dtypes):
        return wrapped if ufunc is np.sin else numpy_loop(ufunc, dtypes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering, "numpy_loop", find_loop)
        yield meetings
    meetings.clear()


@pytest.fixture
def pool(meetings, monkeypatch):
    """A new one: a thread of the usual pool may be just leaving, after a second of idleness."""
    engine, limit = eg.cpu._loader.loaded, eg.cpu.num_threads()
    monkeypatch.setattr(engine, "pool", type(engine.pool)(engine.pool.native))
    yield engine.pool
    engine.pool.stop()
    eg.set_num_threads(limit)


@pytest.fixture
def meet(meetings, pool):
    """`meet(n)` allows `n` threads, and expects them all."""

    def start(size):
        eg.set_num_threads(size)
        meetings.append(Meeting(size))
        return meetings[-1]

    return start


def compute(function, gate):
    x, shut = eg.asarray(VALUES), gate()
    result = function(eg, x)
    shut.open()
    return result.numpy()


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.sin(x),
        lambda xp, x: xp.sin(x * 2) - x[0],
        lambda xp, x: xp.sum(xp.sin(x)),
        lambda xp, x: xp.sum(xp.sin(x), axis=1),
    ],
    ids=["one op", "fused", "pairwise sum", "row sums"],
)
def test_as_many_threads_as_allowed_take_part_and_give_numpys_bits(meet, gate, function, threads):
    meeting = meet(threads)
    assert compute(function, gate).tobytes() == function(np, VALUES).tobytes()
    assert (len(meeting.threads), len(meeting.from_the_pool())) == (threads, threads - 1)


def test_a_lower_limit_leaves_out_threads_that_the_pool_already_has(meet, pool):
    meeting, x = meet(2), eg.asarray(VALUES)
    join = meeting.join

    def join_beside_an_extra_thread():
        pool._spawn(2)  # it starts awake, as one would be just after a stage with a higher limit
        return join()

    meeting.join = join_beside_an_extra_thread
    assert np.array_equal(eg.sin(x).numpy(), np.sin(VALUES))
    assert len(meeting.threads) == 2


def test_a_sleeping_thread_is_woken_for_the_next_stage(meet, pool, until):
    from eagerly.cpu._unsafe._layout import ASLEEP

    x = eg.asarray(VALUES)
    for _ in range(2):
        meeting = meet(2)
        eg.sin(x).numpy()
        assert len(meeting.from_the_pool()) == 1
        until(lambda: pool._slots[1, ASLEEP] or not pool._threads)


def test_a_block_that_fails_on_a_pool_thread_leaves_the_batch_to_numpy(meet):
    meeting, x = meet(2), eg.asarray(VALUES)
    meeting.pool_threads_fail = True
    with eg.Executor() as executor:
        result = eg.sin(x)
    assert np.array_equal(result.numpy(), np.sin(VALUES))
    assert len(meeting.from_the_pool()) == executor.statistics().plain == 1


def test_executors_take_turns_when_the_limit_is_one(meet):
    meeting, x, results = meet(1), eg.asarray(VALUES), []
    executors, release = [eg.Executor(), eg.Executor()], threading.Event()
    join = meeting.join
    meeting.join = lambda: join() or not release.wait(PATIENCE)
    try:
        for executor in executors:
            with executor.scope():
                results.append(eg.sin(x))
            meeting.wait_for_one()
        with pytest.raises(TimeoutError):
            results[1].numpy(timeout=3 * GRACE)
        assert len(meeting.threads) == 1
    finally:
        release.set()
    assert all(np.array_equal(result.numpy(), np.sin(VALUES)) for result in results)


def test_stopping_ends_the_pools_threads(meet, pool):
    meeting, x = meet(3), eg.asarray(VALUES)
    eg.sin(x).numpy()
    pool.stop()
    for thread in meeting.from_the_pool():
        thread.join(PATIENCE)
    assert [thread.is_alive() for thread in meeting.from_the_pool()] == [False, False]
