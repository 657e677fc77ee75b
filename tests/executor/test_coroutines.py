"""Async functions as nodes."""

import asyncio
import functools
import gc
import threading

import pytest
import trio

import eagerly as eg


async def echo(value=None):
    return value


async def explode():
    raise KeyError("late")


def test_it_runs_on_its_submitters_loop_and_holds_its_place(ex, loop):
    log = []

    async def slow(value):
        for _ in range(5):
            await loop.sleep(0)
        log.append((value, threading.get_ident()))
        return value + 1

    @loop.run
    async def _():
        handle = ex.submit(slow, ex.submit(int, "1"))
        ex.submit(log.append, handle)
        await ex.drain()

    assert log == [(1, threading.get_ident()), 2]


async def test_it_sleeps_by_its_submitters_clock(ex, autojump_clock):
    ex.submit(trio.sleep, 3600)
    assert await ex.submit(echo, 1) == 1
    assert trio.current_time() >= 3600


async def test_a_trio_deadline_ends_the_wait_and_not_the_node(ex, mock_clock):
    handle = ex.submit(trio.sleep_until, 20)
    with trio.move_on_at(10) as scope:
        mock_clock.jump(10)
        await handle
    assert scope.cancelled_caught and not handle.done()
    mock_clock.jump(10)
    assert await handle is None


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_without_a_loop_it_runs_under_trio_on_the_scheduler(mode):
    async def where():
        await trio.sleep(0)
        return threading.current_thread().name

    assert eg.Executor(mode=mode).submit(where).result() == "eagerly scheduler"


def test_waiting_coroutines_hold_no_thread():
    arrived, everyone = [], trio.Event()

    async def meet():
        arrived.append(threading.active_count())
        if len(arrived) == 100:
            everyone.set()
        await everyone.wait()

    before = threading.active_count()
    eg.wait([eg.Executor().submit(meet) for _ in range(100)], 30)
    assert min(arrived[-10:]) < before + 50


def test_partials_and_callable_objects_count_as_async(ex):
    class Callable:
        async def __call__(self):
            return 2

    assert ex.submit(functools.partial(echo, 1)).result() == 1
    assert ex.submit(Callable()).result() == 2


def test_a_plain_function_that_returns_a_coroutine_fails(ex):
    with pytest.raises(TypeError, match="submit the async function"):
        ex.submit(lambda: echo()).result()


def test_its_failure_is_delivered_like_any_other(ex, loop):
    @loop.run
    async def _():
        ex.submit(explode)
        skipped = ex.submit(echo)
        with pytest.raises(KeyError, match="in explode"):
            await ex.drain()
        assert skipped.status.code is eg.Code.ABORTED
        assert await ex.submit(echo, 1) == 1


def test_it_can_compute_even_on_the_default_executor(loop):
    async def compute():
        await eg.current_executor().submit(int)
        return await (eg.asarray(1) + 1)

    @loop.run
    async def _():
        assert await eg.current_executor().submit(compute) == 2


def test_awaiting_its_own_queue_raises(ex, loop):
    async def circular():
        await ex.drain()

    @loop.run
    async def _():
        with pytest.raises(eg.DeadlockError):
            await ex.submit(circular)


def test_blocking_the_loop_that_must_run_it_raises(loop):
    ex = eg.Executor(in_flight_limit=1)

    @loop.run
    async def _():
        handle = ex.submit(echo, 1)
        dependent = eg.Executor().submit(int, handle)
        for block in (handle.result, dependent.result, ex.sync, lambda: ex.submit(int)):
            with pytest.raises(eg.DeadlockError, match="await"):
                block()
        with pytest.raises(eg.DeadlockError):
            eg.Executor(mode="sync").submit(echo)
        assert await dependent == 1


def test_blocking_the_scheduler_on_another_of_its_coroutines_raises(ex, gate):
    other = eg.Executor()
    gate(other)
    pending = other.submit(echo)

    async def block():
        pending.result()

    with pytest.raises(eg.DeadlockError):
        ex.submit(block).result()


def test_it_is_cancelled_with_its_loop(ex, loop):
    @loop.run
    async def handle():
        started = loop.Event()

        async def forever():
            started.set()
            await loop.Event().wait()

        submitted = ex.submit(forever)
        await started.wait()
        return submitted

    with pytest.raises(eg.CancelledError, match="event loop"):
        handle.result(30)
    ex.close()


def test_it_is_cancelled_if_its_loop_ends_before_its_turn(ex, loop, gate):
    shut = gate(ex)

    @loop.run
    async def handle():
        return ex.submit(echo)

    shut.open()
    with pytest.raises(eg.CancelledError, match="event loop"):
        handle.result(30)


def test_it_is_cancelled_if_asyncio_closes_with_its_task_pending(ex, caplog):
    started = asyncio.Event()

    async def forever():
        started.set()
        await asyncio.Event().wait()

    async def main():
        submitted = ex.submit(forever)
        await started.wait()
        return submitted

    events = asyncio.new_event_loop()
    handle = events.run_until_complete(main())
    gc.collect()
    assert not handle.done()
    events.close()
    assert handle.status.code is eg.Code.CANCELLED
    gc.collect()
    ex.close()
