"""Promise 2: bounds on nodes and bytes, and the ways to wait for room."""

import threading
import weakref

import numpy as np
import pytest
from trio.testing import wait_all_tasks_blocked

import eagerly as eg


def test_four_threads_stop_at_the_limit_and_dropped_values_are_freed(gate, background, until):
    ex, watched = eg.Executor(in_flight_limit=50), []
    shut = gate(ex)

    def work():
        with ex.scope():
            for _ in range(2500):
                x = eg.asarray(np.ones(4))
                watched.append(weakref.ref(x._source))
                x + 1
                assert ex.statistics().in_flight <= 50

    threads = [background(work) for _ in range(4)]
    until(lambda: ex.statistics().waiting_for_room == 4)
    assert ex.statistics().in_flight == 50
    shut.open()
    for thread in threads:
        thread.result()
    ex.sync()
    assert ex.statistics().completed == 10_001
    until(lambda: all(reference() is None for reference in watched))


def test_blocked_submits_go_in_turn(gate, background, until):
    ex, log, threads = eg.Executor(in_flight_limit=1), [], []
    shut = gate(ex)
    for turn in range(4):
        threads.append(background(ex.submit, log.append, turn))
        until(lambda: ex.statistics().waiting_for_room == len(threads))
    shut.open()
    eg.wait([thread.result() for thread in threads])
    assert log == [0, 1, 2, 3]


def test_none_lifts_the_limits(gate):
    ex = eg.Executor(in_flight_limit=None, in_flight_bytes=None)
    gate(ex)
    for _ in range(2000):
        ex.submit(int)
    assert ex.statistics().in_flight == 2001


@pytest.mark.parametrize("kind", ["op", "function"])
def test_bytes_are_bounded(gate, kind):
    ex, kept = eg.Executor(in_flight_bytes=100_000), []
    gate(ex)
    with ex.scope(block=False), pytest.raises(eg.QueueFullError):
        for _ in range(20):
            data = np.ones(1000)
            kept.append(eg.asarray(data) + 1 if kind == "op" else ex.submit(len, data))
    assert 50_000 < ex.statistics().in_flight_bytes <= 100_000


def test_a_node_larger_than_the_byte_limit_goes_alone(gate):
    ex = eg.Executor(in_flight_bytes=100)
    shut = gate(ex)
    with ex.scope(block=False), pytest.raises(eg.QueueFullError):
        ex.submit(len, np.ones(1000))
    shut.open()
    assert ex.submit(len, np.ones(1000)).result() == 1000


def test_dropped_results_and_shared_operands_do_not_count_as_bytes(gate):
    ex, x = eg.Executor(in_flight_bytes=100_000), eg.asarray(np.ones(1000))
    shut = gate(ex)
    with ex.scope(block=False):
        total = x
        for _ in range(100):
            total = total + x
    shut.open()
    assert total.numpy()[0] == 101


def test_a_refused_submit_queues_nothing(gate):
    ex, log = eg.Executor(in_flight_limit=1), []
    shut = gate(ex)
    with ex.scope(block=False), pytest.raises(eg.QueueFullError, match="reserve"):
        ex.submit(log.append, 1)
    shut.open()
    ex.sync()
    assert log == []


def test_a_cancelled_reservation_loses_no_slot(loop, gate):
    ex = eg.Executor(in_flight_limit=2)
    shut, cancels = gate(ex), []
    ex.submit(int)

    async def waiter():
        async with loop.cancel_scope() as cancel:
            cancels.append(cancel)
            async with ex.scope(reserve=1):
                pytest.fail("there is no room")

    async def other():
        while not ex.statistics().waiting_for_room:
            await loop.sleep(0)
        cancels[0]()

    loop.run(lambda: loop.together(waiter, other))
    assert (ex.statistics().in_flight, ex.statistics().waiting_for_room) == (2, 0)
    shut.open()
    ex.sync()
    with ex.scope(block=False):
        gate(ex)
        ex.submit(int)


async def test_a_reservation_waits_while_the_byte_limit_is_reached(gate, nursery):
    ex, other = eg.Executor(in_flight_bytes=100), eg.Executor()
    shut = gate(other)
    ex.after(other)
    ex.submit(len, np.ones(1000))

    async def reserve():
        async with ex.scope(reserve=1):
            pass

    nursery.start_soon(reserve)
    await wait_all_tasks_blocked()
    assert ex.statistics().waiting_for_room == 1
    shut.open()
    await ex.drain()
    assert ex.statistics().waiting_for_room == 0


def test_reserved_room_is_held_and_what_is_unused_comes_back(loop, gate, background):
    ex = eg.Executor(in_flight_limit=3)
    gate(ex)

    def squeeze_in():
        with ex.scope(block=False):
            ex.submit(int)

    @loop.run
    async def _():
        async with ex.scope(reserve=2):
            with pytest.raises(eg.QueueFullError):
                background(squeeze_in).result()
            ex.submit(int)
        background(squeeze_in).result()

    assert ex.statistics().in_flight == 3


def test_many_tasks_share_a_small_queue_without_blocking_the_loop(loop):
    ex, log = eg.Executor(in_flight_limit=2), []

    async def task():
        for step in range(20):
            async with ex.scope(reserve=1, block=False):
                ex.submit(log.append, step)

    loop.run(lambda: loop.together(*[task] * 5))
    ex.sync()
    assert len(log) == 100


def test_a_blocking_submit_does_not_wait_for_a_reservation_of_its_own_loop(loop):
    ex = eg.Executor(in_flight_limit=1)

    @loop.run
    async def _():
        reserved, submitted = loop.Event(), loop.Event()

        async def holder():
            async with ex.scope(reserve=1):
                reserved.set()
                await submitted.wait()
                assert await ex.submit(int, "2") == 2

        async def blocker():
            await reserved.wait()
            ex.submit(int)
            submitted.set()

        await loop.together(holder, blocker)


def test_closing_turns_away_those_who_wait_for_room(loop, gate, background, until):
    ex = eg.Executor(in_flight_limit=1)
    shut = gate(ex)

    async def reserve():
        async with ex.scope(reserve=1):
            pass

    waiters = [background(ex.submit, int), background(loop.run, reserve)]
    until(lambda: ex.statistics().waiting_for_room == 2)
    closer = background(ex.close)
    for waiter in waiters:
        with pytest.raises(eg.ClosedError):
            waiter.result()
    shut.open()
    closer.result()


def test_cancelling_makes_room(gate, background, until):
    ex = eg.Executor(in_flight_limit=2)
    gate(ex)
    queued, blocked = ex.submit(int), background(ex.submit, int)
    until(lambda: ex.statistics().waiting_for_room)
    queued.cancel()
    assert not blocked.result().done()


def test_views_of_one_array_count_once_toward_the_byte_limit():
    gate, x = threading.Event(), eg.asarray(np.ones(1000))
    early = [x[start : start + 990] for start in range(5)]
    with eg.Executor(in_flight_bytes=45_000) as ex, ex.scope(block=False):
        ex.submit(gate.wait)
        try:
            total = sum([*early, *(x[start : start + 990] for start in range(5, 10))])
        finally:
            gate.set()
    assert total.numpy().tolist() == [10] * 990


@pytest.mark.parametrize(
    "use",
    [
        lambda ex, chunk: ex.submit(len, eg.asarray(chunk)[0]),
        lambda ex, chunk: ex.submit(len, [chunk]),
        lambda ex, chunk: ex.submit(len, {"x": eg.asarray(chunk)}),
    ],
)
def test_the_byte_limit_counts_all_that_a_node_pins(gate, use):
    ex = eg.Executor(in_flight_bytes=10_000_000)
    gate(ex)
    with pytest.raises(eg.QueueFullError), ex.scope(block=False), eg.Executor().scope():
        for _ in range(11):
            use(ex, np.zeros((1000, 125)))
    assert ex.statistics().in_flight > 4 and ex.statistics().in_flight_bytes <= 10_000_000


def test_a_small_view_counts_its_base_once_and_for_as_long_as_it_is_read(gate):
    ex = eg.Executor(in_flight_bytes=1_000_000)
    rows, other, shut = list(eg.zeros((100, 5000))), eg.zeros((100, 5000))[0], gate(ex)
    with ex.scope(block=False):
        totals = [eg.sum(row[:9]) for row in rows[:3]] + [ex.submit(len, rows[0][:0])]
        with pytest.raises(eg.QueueFullError):
            eg.sum(other)
    shut.open()
    eg.wait(totals), ex.sync()
    assert ex.statistics().in_flight_bytes == 0
