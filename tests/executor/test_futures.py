import asyncio
import concurrent.futures as cf
import gc
import itertools
import sqlite3
import threading

import numpy as np
import pytest

import eagerly as eg


def test_a_pool_works_with_wait_as_completed_and_map(ex):
    with ex.as_pool() as pool:
        assert isinstance(pool, cf.Executor)
        futures = [pool.submit(pow, n, exp=2) for n in range(5)]
        assert sorted(f.result() for f in cf.as_completed(futures)) == [0, 1, 4, 9, 16]
        assert cf.wait(futures).done == set(futures)
        assert list(pool.map(abs, [-1, 2])) == [1, 2]
        array = np.zeros(2)
        assert pool.submit(lambda x: x, array).result() is array


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_futures_failure_skips_nothing_and_is_reported_once(mode, caplog):
    with eg.Executor(mode=mode, in_flight_limit=2) as ex, ex.as_pool() as pool:
        futures = [pool.submit(int, text) for text in "1x345"]
        own = ex.submit(int, "6")
    assert isinstance(futures.pop(1).exception(), ValueError)
    assert [each.result() for each in (*futures, own)] == [1, 3, 4, 5, 6]
    gc.collect()
    assert not caplog.records


def test_the_submitters_own_failure_does_not_skip_its_futures(ex):
    ex.submit(int, "x")
    assert ex.as_pool().submit(int, "1").result() == 1
    with pytest.raises(ValueError):
        ex.sync()


def test_a_failure_that_nobody_takes_is_logged(ex, caplog, until):
    ex.as_pool().submit(int, "x")
    ex.sync()
    until(lambda: gc.collect() >= 0 and caplog.records)
    assert [record.exc_info[0] for record in caplog.records] == [ValueError]


def test_cancelling_a_future_frees_its_slot_and_wakes_its_waiters(ex):
    started, opened = threading.Event(), threading.Event()
    with ex.as_pool() as pool:
        running = pool.submit(lambda: started.set() or opened.wait())
        queued = pool.submit(pytest.fail)
        started.wait()
        assert running.running() and not running.cancel()
        assert queued.cancel() and cf.wait([queued], timeout=0).done
        assert ex.statistics().in_flight == 1
        opened.set()
    assert running.done()


def test_shutdown_cancels_or_waits_for_its_own_and_leaves_the_executor_open(ex, gate):
    pool, shut = ex.as_pool(), gate(ex)
    future = pool.submit(int)
    pool.shutdown(cancel_futures=True)
    assert future.cancelled()
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)
    shut.open()
    assert ex.submit(int).result() == 0


def test_the_executor_cancelling_a_node_cancels_its_future(ex, gate):
    gate(ex)
    with ex.scope() as work:
        futures = [ex.as_pool().submit(int), ex.submit(int).as_future()]
    work.cancel()
    assert all(future.cancelled() for future in futures)
    assert not cf.wait(futures, timeout=0).not_done


def test_run_in_executor_gives_results_failures_and_cancellation(ex, gate):
    async def main():
        loop, pool = asyncio.get_running_loop(), ex.as_pool()
        calls = [loop.run_in_executor(pool, int, text) for text in "1x3"]
        one, failed, three = await asyncio.gather(*calls, return_exceptions=True)
        assert (one, type(failed), three) == (1, ValueError, 3)
        gate(ex)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(loop.run_in_executor(pool, pytest.fail), 0)
        assert ex.statistics().cancelled == 1

    asyncio.run(main())


def test_a_tensors_future_has_its_value_as_of_the_call(ex, gate):
    assert eg.asarray(2).as_future().result() == 2
    shut = gate(ex)
    with ex.scope():
        x = eg.Variable(np.ones(3))
        x += 1
        future, doomed = x.as_future(), (x * 2).as_future()
        x += 1
    assert shut.handle.as_future().running() and not future.running()
    assert not shut.handle.as_future().cancel() and doomed.cancel()
    shut.open()
    assert future.result().tolist() == [2, 2, 2] and not future.result().flags.writeable


def test_taking_a_futures_exception_delivers_to_whoever_made_it(ex):
    future = ex.submit(int, "x").as_future()
    cf.wait([future])
    assert not ex.status.ok

    async def main():
        with pytest.raises(ValueError):
            await asyncio.wrap_future(ex.submit(int, "y").as_future())
        assert await ex.submit(int, "1") == 1
        await ex.drain()

    asyncio.run(main())
    assert isinstance(future.exception(), ValueError)
    ex.sync()


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_map_is_lazy_in_order_and_within_the_limit(mode):
    ex, taken = eg.Executor(mode=mode, in_flight_limit=4), []
    results = ex.map(pow, (taken.append(n) or n for n in itertools.count()), itertools.repeat(2))
    assert not taken
    for n in range(50):
        assert next(results) == n * n
        assert len(taken) <= n + 4
    results.close()
    assert list(ex.map(float, [eg.asarray(1) + 1], ahead=1)) == [2.0]


def test_abandoning_map_cancels_the_rest_and_leaves_no_failure(ex):
    submitted, opened = threading.Event(), threading.Event()

    def items():
        yield from range(5)
        submitted.set()

    def call(n):
        (opened if n else submitted).wait()
        return 1 // (n == 0)

    for _ in ex.map(call, items()):
        break
    assert ex.statistics().cancelled >= 3
    opened.set()
    ex.close()


@pytest.mark.parametrize("on_error", ["abort", "continue"])
@pytest.mark.parametrize("ahead", [1, 3, 100])
def test_map_raises_a_failure_once_in_its_turn_and_skips_none_of_the_loops_work(on_error, ahead):
    kept = []
    with (
        eg.Executor(on_error=on_error, in_flight_limit=4) as ex,
        pytest.raises(ValueError, match="'x'"),
    ):
        for value in ex.map(int, "12xy56789", ahead=ahead):
            ex.submit(kept.append, value)
    assert kept == [1, 2]


def test_an_error_of_the_iterable_comes_after_the_results_before_it(ex):
    results = ex.map(abs, (1 // n for n in (1, -1, 0)))
    assert [next(results), next(results)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_refuses_mistakes_at_the_call(ex):
    for arguments in (abs,), (3, []), (abs, 3):
        with pytest.raises(TypeError):
            ex.map(*arguments)
    with pytest.raises(ValueError, match="ahead"):
        ex.map(abs, [], ahead=0)


def test_all_the_calls_of_a_pool_run_on_one_thread_which_ends_with_it(ex, until):
    with ex.as_pool() as pool:
        connection = pool.submit(sqlite3.connect, ":memory:").result()
        thread, busy = pool.submit(threading.current_thread).result(), threading.Barrier(3)
        for _ in range(20):
            others = [each.submit(busy.wait) for each in (ex, eg.Executor(), eg.Executor())]
            assert pool.submit(lambda: connection.execute("select 1").fetchone()).result() == (1,)
            eg.wait(others)
        pool.submit(connection.close).result()
    until(lambda: not thread.is_alive())
