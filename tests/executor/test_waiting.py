"""Promise 8: every wait can end, and one that could not raises at once."""

import asyncio
import threading
import time

import anyio
import numpy as np
import pytest

import eagerly as eg


def test_a_timeout_stops_the_wait_and_not_the_work(ex, gate):
    shut = gate(ex)
    with ex.scope():
        x = eg.asarray(1) + 1
        waits = [x.result, x.numpy, ex.sync, eg.sync, lambda t: eg.wait([x], t)]
        for wait in [*waits, lambda t: next(eg.as_completed([x], t))]:
            for timeout in (0, 0.002):
                with pytest.raises(TimeoutError, match="gate"):
                    wait(timeout)
    shut.open()
    assert x.result(30) == x.result(0) == 2


def test_one_task_awaits_a_gate_that_another_opens(ex, gate, loop):
    shut, handle = gate(ex), ex.submit(int, "4")

    async def waiter():
        assert await handle == 4

    async def opener():
        await loop.sleep(0)
        shut.open()

    loop.run(lambda: loop.together(waiter, opener))


def test_any_number_of_threads_and_loops_wait_for_one_handle(ex, gate, loop, background, until):
    shut, handle = gate(ex), ex.submit(int, "4")

    async def read():
        return await handle

    waiters = [background(handle.result) for _ in range(3)]
    waiters += [background(loop.run, read) for _ in range(3)]
    until(lambda: len(handle._source.waiters or ()) == 6)
    shut.open()
    assert [waiter.result() for waiter in waiters] == [4] * 6


def test_cancelling_a_task_stops_the_wait_and_not_the_work(ex, gate, loop):
    shut, handle = gate(ex), ex.submit(int, "4")

    @loop.run
    async def _():
        for wait in (lambda: handle, ex.drain, lambda: eg.wait_async([handle]), ex.aclose):
            async with loop.cancel_scope() as cancel:
                cancel()
                await wait()
                pytest.fail("the gate is shut")

    shut.open()
    assert handle.result() == 4


def test_awaiting_a_settled_handle_lets_other_tasks_run(loop):
    x, log = eg.asarray(1), []

    async def spin():
        while not log:
            await x

    async def stop():
        await loop.sleep(0)
        log.append("ran")

    loop.run(lambda: loop.together(spin, stop))


def test_drain_covers_what_was_submitted_before_it_was_called(ex, gate, loop):
    @loop.run
    async def _():
        earlier = ex.submit(int)
        with ex.scope():
            drained = eg.drain()
        gate(ex)
        await drained
        assert earlier.done()


def test_a_loop_that_ended_while_waiting_does_no_harm(ex, gate):
    shut, handle, events = gate(ex), ex.submit(int), asyncio.new_event_loop()

    async def begin():
        waiting = handle.__await__()
        next(waiting).add_done_callback(print, context=None)
        return waiting

    waiting = events.run_until_complete(begin())
    events.close()
    shut.open()
    assert handle.result() == 0
    waiting.close()


def test_awaiting_outside_a_loop_says_so():
    with pytest.raises(RuntimeError, match="trio or asyncio"):
        next(eg.asarray(1).__await__())


def test_cancel_stops_a_node_and_its_dependents_and_nothing_else(ex, gate):
    other, log = eg.Executor(), []
    shut, doomed = gate(ex), ex.submit(log.append, "doomed")
    dependent = other.submit(log.append, doomed)
    ex.submit(log.append, "ran")
    assert doomed.cancel()
    assert doomed.cancel()
    for handle in (doomed, dependent, other.submit(log.append, dependent)):
        with pytest.raises(eg.CancelledError):
            handle.result()
        assert handle.status.code is eg.Code.CANCELLED
    shut.open()
    ex.close()
    other.close()
    assert log == ["ran"]
    assert issubclass(eg.CancelledError, Exception)


def test_a_node_that_has_started_cannot_be_cancelled(ex, gate):
    shut = gate(ex)
    assert not shut.handle.cancel()
    shut.open()
    assert shut.handle.result() is None
    assert not shut.handle.cancel()


def test_cancelling_a_parked_head_lets_the_queue_go_on(ex, gate):
    parked = ex.submit(print, gate(eg.Executor()).handle)
    behind = ex.submit(int)
    with pytest.raises(TimeoutError):
        behind.result(0.01)
    assert parked.cancel()
    assert behind.result() == 0


def test_a_cancelled_update_leaves_the_old_value(ex, gate):
    gate(ex)
    with ex.scope():
        x = eg.asarray([1])
        x += 1
    x.cancel()
    assert x.numpy(30) == 1


def test_a_scope_cancels_what_was_queued_in_it(ex, gate):
    shut, before = gate(ex), ex.submit(int)
    with ex.scope() as work:
        inside = [eg.asarray(1) + 1, ex.submit(int)]
        with ex.scope():
            inside.append(ex.submit(int))
    after = ex.submit(int)
    work.cancel()
    shut.open()
    assert before.result() == after.result() == 0
    assert {handle.status.code for handle in inside} == {eg.Code.CANCELLED}


def test_ctrl_c_leaving_a_block_cancels_the_backlog_and_does_not_wait(ex, gate):
    with pytest.raises(KeyboardInterrupt), ex:
        gate(ex)
        queued = ex.submit(int)
        raise KeyboardInterrupt
    assert (ex.closed, queued.status.code) == (True, eg.Code.CANCELLED)


@pytest.mark.parametrize("where", ["inside", "leaving"])
def test_cancelling_a_task_in_a_block_cancels_the_backlog(ex, gate, loop, where):
    gate(ex)
    queued = ex.submit(int)

    @loop.run
    async def _():
        async with loop.cancel_scope() as cancel, ex:
            cancel()
            if where == "inside":
                await queued

    assert (ex.closed, queued.status.code) == (True, eg.Code.CANCELLED)


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("limit", [1, 1024])
def test_a_function_can_compute_with_eagerly(mode, limit):
    with eg.Executor(mode=mode, in_flight_limit=limit) as ex:
        assert ex.submit(lambda: float(eg.sum(eg.asarray(np.ones(10**6)) * 2))).result() == 2e6


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("limit", [1, 1024])
@pytest.mark.parametrize("wait", ["sync", "result", "wait", "close"])
def test_a_node_that_waits_on_its_own_queue_raises(mode, limit, wait):
    ex = eg.Executor(mode=mode, in_flight_limit=limit)
    waits = {
        "sync": ex.sync,
        "result": lambda: ex.submit(int).result(),
        "wait": lambda: eg.wait([ex.submit(int)]),
        "close": ex.close,
    }
    with pytest.raises(eg.DeadlockError, match="never end"):
        ex.submit(waits[wait]).result()


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_circle_through_another_executor_raises(ex, mode):
    other = eg.Executor(mode=mode)
    with pytest.raises(eg.DeadlockError):
        ex.submit(lambda: other.submit(ex.sync).result()).result()


def test_a_circle_through_an_input_raises(ex):
    other = eg.Executor()
    with pytest.raises(eg.DeadlockError):
        ex.submit(lambda: other.submit(int, ex.submit(int)).result()).result()


def test_a_node_may_submit_to_its_own_executor_even_while_that_closes(ex, gate, background, until):
    shut, log = gate(ex), []
    ex.submit(lambda: ex.submit(log.append, "late"))
    closer = background(ex.close)
    until(lambda: ex.closed)
    shut.open()
    closer.result()
    assert log == ["late"]


def test_as_completed_yields_in_the_order_of_settling(gate):
    gates = [gate(eg.Executor()) for _ in range(3)]
    ready = eg.asarray(1)
    arrivals = eg.as_completed([*(each.handle for each in gates), ready, ready])
    assert next(arrivals) is ready
    for index in (2, 0, 1):
        gates[index].open()
        assert next(arrivals) is gates[index].handle
    assert list(arrivals) == []


def test_as_completed_and_wait_have_async_forms(gate, loop):
    slow, fast = gate(eg.Executor()), eg.Executor().submit(int)

    @loop.run
    async def _():
        both = [slow.handle, fast]
        assert await eg.wait_async(both, "FIRST_COMPLETED") == ({fast}, {slow.handle})
        arrived = []
        async for handle in eg.as_completed(both):
            arrived.append(handle)
            slow.open()
        assert arrived == [fast, slow.handle]


def test_wait_can_stop_at_the_first_failure_and_does_not_raise_it(ex, gate):
    slow, good, bad = gate(eg.Executor()).handle, ex.submit(int), ex.submit(int, "x")
    assert eg.wait([slow, good, bad], return_when="FIRST_EXCEPTION") == ({good, bad}, {slow})
    assert eg.wait([]) == (set(), set())
    with pytest.raises(ValueError, match="literal"):
        ex.sync()


def test_an_abandoned_wait_leaves_nothing_on_the_node(ex, gate):
    handle = gate(ex).handle
    for _ in range(3):
        eg.wait([handle, eg.asarray(1)], return_when="FIRST_COMPLETED")
    assert not handle._source.waiters


def test_callbacks_run_once_for_every_outcome_and_their_errors_are_logged(ex, gate, caplog):
    shut, called = gate(ex), []
    handles = [ex.submit(int), ex.submit(int), ex.submit(int, "x")]
    for handle in handles:
        handle.add_done_callback(lambda _: 1 / 0)
        handle.add_done_callback(called.append)
    handles[1].cancel()
    shut.open()
    with pytest.raises(ValueError, match="literal"):
        ex.sync()
    handles[0].add_done_callback(called.append)
    assert called == [handles[1], handles[0], handles[2], handles[0]]
    assert caplog.text.count("a done callback raised") == 3


def test_a_callback_can_read_its_handle_but_not_wait_on_its_queue(ex, gate, caplog):
    shut, handle, values = gate(ex), ex.submit(int, "4"), []
    handle.add_done_callback(lambda done: values.append(done.result()))
    handle.add_done_callback(lambda _: ex.sync())
    shut.open()
    ex.sync()
    assert values == [4]
    assert "DeadlockError" in caplog.text


def test_a_wait_can_time_out_during_a_callback(ex, gate):
    shut, inside, leave = gate(ex), threading.Event(), threading.Event()
    shut.handle.add_done_callback(lambda _: (inside.set(), leave.wait(30)))
    shut.open()
    assert inside.wait(30)
    with pytest.raises(TimeoutError):
        ex.sync(0)
    leave.set()


@pytest.mark.parametrize("return_when", ["ALL_COMPLETED", "FIRST_COMPLETED", "FIRST_EXCEPTION"])
def test_asyncios_wait_takes_handles(ex, gate, return_when):
    async def main():
        shut, other = gate(ex), gate(eg.Executor())
        failing, late = ex.submit(int, "x"), other.handle
        assert await asyncio.wait([failing, late], timeout=0.001) == (set(), {failing, late})
        threading.Timer(0.01, shut.open).start()
        if return_when == "ALL_COMPLETED":
            other.open()
        done, _ = await asyncio.wait([failing, late], return_when=return_when)
        assert done == {failing, *[late] * (return_when == "ALL_COMPLETED")}
        assert not late._source.callbacks
        with pytest.raises(ValueError, match="invalid literal"):
            await failing

    asyncio.run(main())


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_anyio_sees_a_task_that_awaits_a_handle_as_blocked(ex, gate, backend):
    async def wait():
        await shut.handle

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
            shut.open()

    shut = gate(ex)
    anyio.run(main, backend=backend)
    assert shut.handle.done()


def test_cancelling_a_scope_leaves_what_a_task_from_it_queues_later(ex, gate):
    async def batcher(requests):
        await requests.wait()
        with ex.scope():
            return ex.submit(int, "2"), eg.ones(1) + 1

    async def main():
        requests = asyncio.Event()
        with ex.scope(block=False) as work:
            task, own = asyncio.create_task(batcher(requests)), ex.submit(int, "1")
        requests.set()
        later, tensor = await task
        work.cancel()
        shut.open()
        return own.cancelled(), await later, await tensor

    shut = gate(ex)
    assert asyncio.run(main()) == (True, 2, 2)


def test_a_chain_through_many_executors_starts_each_a_few_times(gate, monkeypatch):
    starts, drive = [], eg._running._runner.drive
    monkeypatch.setattr(
        eg._running._runner, "drive", lambda *args: (starts.append(None), drive(*args))
    )
    shut = gate(eg.Executor())
    handle = shut.handle
    for _ in range(200):
        handle = eg.Executor().submit(bool, handle)
        time.sleep(0)
    shut.open()
    assert handle.result() is False and len(starts) <= 4 * 200
