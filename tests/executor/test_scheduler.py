"""What is timed, on a clock that only the test moves; and the limits on cores and workers."""

import io
import math
import os
import threading
import time

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import eagerly as eg
from eagerly._base import LOCK
from eagerly._running import policy, scheduler

PATIENCE = 30
LINGER, SLICE, KEEP_MEMORY, IDLE = 0.001, 0.01, 0.1, 1.0
LONGEST_LINGER = 0.0021  # for one that closely follows another
LARGE = eg.asarray(np.ones(1_000_000))


def threads_named(name):
    return [each for each in threading.enumerate() if each.name == f"eagerly {name}"]


@pytest.fixture
async def advance(nursery):
    """Moves the scheduler into the test's run. `await advance(seconds)` runs what is then due.

    The test must ask for `mock_clock` itself, or pytest-trio does not use it.
    """

    async def jump(seconds):
        trio.lowlevel.current_clock().jump(seconds)
        await wait_all_tasks_blocked()

    token, threads = scheduler.wait_for_token(), threads_named("scheduler")
    token.run_sync_soon(scheduler.nursery.cancel_scope.cancel)
    for thread in threads:
        thread.join()
    policy.last_linger = -math.inf
    nursery.start_soon(scheduler.serve)
    await jump(0)
    yield jump
    with LOCK:
        scheduler.reset()


@pytest.fixture
def cores():
    before = eg.cpu.num_threads()
    yield eg.set_num_threads
    eg.set_num_threads(before)


@pytest.fixture
def start_loop():
    """Queues an endless loop on an executor of its own, and gives that."""
    loops = []

    def start():
        with (executor := eg.Executor()).scope():
            loops.append(eg.while_loop(lambda i: i >= 0, lambda i: i + 1, 0))
        return executor

    yield start
    for loop in loops:
        loop.cancel()
    eg.wait(loops, PATIENCE)


def state(executor):
    """What `dump` says that the executor's first node does."""
    eg.dump(text := io.StringIO())
    return text.getvalue().partition(f"to executor {executor.name!r}; it ")[2].partition("\n")[0]


def lingers(executor):
    return executor._queue in policy.lingering


def next_deadline():
    return trio.lowlevel.current_statistics().seconds_to_next_deadline


async def eventually(condition):
    """Let the scheduler answer other threads, while its clock stands still."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)
        await wait_all_tasks_blocked()


def add_ones(executor, count, x=LARGE):
    with executor.scope():
        for _ in range(count):
            x = x + 1
    return x


async def test_an_op_that_nobody_waits_for_starts_after_the_linger(ex, mock_clock, advance):
    for _ in range(2):
        x = add_ones(ex, 1)
        await advance(0.6 * LINGER)
        assert lingers(ex) and not x.done()
        await advance(0.6 * LINGER)
        await eventually(lambda: not ex.statistics().in_flight and ex._queue.runner is None)
        await advance(1)


async def test_the_linger_outlasts_a_burst_and_holds_up_no_other_executor(ex, mock_clock, advance):
    x, other = LARGE, add_ones(eg.Executor(), 1)
    for _ in range(5):
        x = add_ones(ex, 16, x)
        await advance(0.6 * LINGER)
        assert lingers(ex)
    await eventually(other.done)
    await advance(0.6 * LINGER)
    await eventually(x.done)
    assert ex.statistics().batches == 1


async def test_a_trickle_of_ops_does_not_extend_the_linger(ex, mock_clock, advance):
    for _ in range(2):
        add_ones(ex, 1)
        await advance(0.6 * LINGER)
    assert not lingers(ex)


async def test_a_burst_longer_than_a_batch_starts_before_it_ends(mock_clock, advance):
    ex = eg.Executor(in_flight_limit=None, in_flight_bytes=None)
    add_ones(ex, 1)
    x = add_ones(ex, 1023, eg.asarray(0))
    for _ in range(2):
        x = add_ones(ex, 16, x)
        await advance(0.6 * LINGER)
    assert not lingers(ex)


async def test_waits_and_functions_need_no_clock(ex, mock_clock, advance):
    assert add_ones(ex, 1).numpy()[0] == 2
    assert (await add_ones(ex, 2))[0] == 3
    await eventually(ex.submit(int).done)
    assert trio.current_time() == 0


async def test_nothing_ticks_while_nothing_is_due(ex, mock_clock, advance, gate):
    gate(eg.Executor())
    add_ones(ex, 1).numpy()
    for _ in range(5):
        await advance(IDLE)
    assert all(timer.deadline > trio.current_time() + KEEP_MEMORY for timer in scheduler.timers)
    assert next_deadline() > KEEP_MEMORY  # a slow worker may only now have fallen idle


@pytest.fixture
def releases(advance, monkeypatch):
    times = []
    monkeypatch.setattr(eg.cpu, "release_memory", lambda: times.append(trio.current_time()))
    return times


async def test_memory_is_released_once_work_has_stopped(ex, mock_clock, advance, releases):
    for _ in range(3):
        add_ones(ex, 1).numpy()
        await advance(0.6 * KEEP_MEMORY)
    await advance(0.6 * KEEP_MEMORY)
    assert not releases
    await advance(0.6 * KEEP_MEMORY)
    await advance(10)
    assert len(releases) == 1


async def test_memory_is_kept_until_the_last_node_has_finished(
    ex, mock_clock, advance, releases, gate
):
    shut = gate(eg.Executor())
    add_ones(ex, 1).numpy()
    for _ in range(3):
        await advance(IDLE)
    assert not releases
    shut.open()
    await eventually(lambda: next_deadline() < 2 * KEEP_MEMORY)
    await advance(2 * KEEP_MEMORY)
    assert len(releases) == 1


async def test_a_worker_ends_after_a_second_with_no_work(ex, mock_clock, advance):
    worker = await ex.submit(threading.current_thread)
    await eventually(lambda: next_deadline() == IDLE)
    while worker.is_alive():  # each worker that falls idle postpones the end of all
        assert trio.current_time() < 1000 * PATIENCE
        await advance(IDLE)
        worker.join(0.001)


async def test_the_pool_grows_for_blocked_functions_and_keeps_a_few_threads(mock_clock, advance):
    barrier = threading.Barrier(20)
    await eg.wait_async([eg.Executor().submit(barrier.wait, PATIENCE) for _ in range(20)])
    await eventually(lambda: len(threads_named("worker")) <= 4)


async def test_quick_functions_on_many_executors_share_a_few_threads(mock_clock, advance, gate):
    shut, executors = gate(eg.Executor()), [eg.Executor() for _ in range(300)]
    for executor in executors:
        executor.after(shut.handle)
    handles = [executor.submit(threading.current_thread) for executor in executors]
    shut.open()
    assert len({await handle for handle in handles}) < 100


def test_an_idle_worker_is_reused(ex, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(start(self)))
    for _ in range(500):
        ex.submit(int).result()
    assert len(started) < 100


async def start_loops(count, start_loop, advance):
    for executor in [start_loop() for _ in range(count)]:
        await advance(LONGEST_LINGER)
        await eventually(lambda: state(executor) == "is running")  # noqa: B023


@pytest.mark.parametrize("count", [1, 3])
async def test_a_batch_waits_for_a_core_until_a_loop_has_had_its_slice(
    ex, mock_clock, advance, cores, start_loop, count
):
    cores(count)
    await start_loops(count, start_loop, advance)
    x = add_ones(ex, 1)
    await advance(LONGEST_LINGER)
    await eventually(lambda: x.done() or state(ex) == "waits for a free core")
    slices = policy.slice
    await advance(0.6 * SLICE)
    assert policy.slice == slices and not x.done()
    await advance(0.6 * SLICE)
    await eventually(x.done)


async def test_a_loop_that_is_in_nobodys_way_has_no_slice(mock_clock, advance, start_loop):
    await start_loops(1, start_loop, advance)
    slices = policy.slice
    await advance(10 * SLICE)
    assert policy.slice == slices


async def test_executors_get_a_core_in_the_order_in_which_they_asked(
    mock_clock, advance, cores, start_loop
):
    cores(1)
    await start_loops(1, start_loop, advance)
    results = []
    with eg.profile() as profile:
        for executor in [eg.Executor(name) for name in "abcd"]:
            results.append(add_ones(executor, 1))
            await advance(LONGEST_LINGER)
            await eventually(lambda: state(executor) == "waits for a free core")  # noqa: B023
    await advance(SLICE)
    await eventually(lambda: all(x.done() for x in results))
    spans = sorted(profile.spans(), key=lambda span: span.start)
    assert [span.executor for span in spans] == list("abcd")


def test_a_coroutine_that_blocks_the_scheduler_still_gets_a_core(ex, cores, start_loop, until):
    async def compute():
        return (LARGE + 1).numpy(timeout=PATIENCE)[0]

    cores(1)
    looping = start_loop()
    until(lambda: state(looping) == "is running")
    assert ex.submit(compute).result() == 2


def test_trio_is_imported_off_the_caller_and_not_for_a_script_of_functions(script):
    done = script("""
        eg._running._scheduler._LAZY_START_SECONDS = 1000
        def report(event, arguments):
            if event == "import" and arguments[0] == "trio":
                print(threading.current_thread().name)
        sys.addaudithook(report)
        eg.Executor().submit(time.sleep, 0).result()
        while threading.active_count() < 3:
            time.sleep(0.001)
        eg.Executor().submit(print, "functions").result()
        eg.sort(eg.asarray(np.ones(10**6))).numpy()
        while eg._running.scheduler.token is None:
            time.sleep(0.001)
    """)
    assert (done.stdout, done.stderr) == ("functions\neagerly scheduler\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_a_scheduler_of_its_own(script):
    source = """
        import gc
        async def nothing(): pass
        def compute_unawaited():
            eg.Executor().submit(nothing).result()
            x = eg.sort(eg.asarray(np.ones(10**6)))
            while not x.done():
                time.sleep(0.001)
        compute_unawaited()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            compute_unawaited()
            gc.collect()  # which must not end it along with the parent's
            compute_unawaited()
            sys.exit()
        compute_unawaited()
        assert os.waitpid(child, 0)[1] == 0
    """
    done = script(source, "-Werror", "-Wignore::DeprecationWarning")
    assert (done.returncode, done.stderr) == (0, "")
