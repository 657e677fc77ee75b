"""Promise 1: order within an executor, parallelism between them, and what is current."""

import threading

import numpy as np
import pytest

import eagerly as eg


def test_nodes_take_effect_and_settle_in_the_order_submitted(ex, gate):
    shut, effects, settled = gate(ex), [], []
    with ex.scope():
        x = eg.asarray([1.0])
        handles = [x + x if i % 3 else ex.submit(effects.append, i) for i in range(30)]
    for handle in handles:
        handle.add_done_callback(settled.append)
    shut.open()
    ex.sync()
    assert effects == list(range(0, 30, 3))
    assert list(map(id, settled)) == list(map(id, handles))


def test_a_cheap_op_does_not_overtake_queued_nodes(ex, gate):
    gate(ex)
    with ex.scope():
        assert not (eg.asarray([1.0]) + 1).done()


def test_eight_threads_submit_and_a_ninth_syncs(background):
    ex, log = eg.Executor(in_flight_limit=16), []

    def work(thread):
        with ex.scope():
            total = eg.asarray(0)
            for step in range(100):
                ex.submit(log.append, (thread, step))
                total = total + thread
            return total

    totals = [each.result() for each in [background(work, thread) for thread in range(8)]]
    background(ex.sync).result()
    assert all(total.done() for total in totals)
    assert [total.numpy() for total in totals] == [100 * thread for thread in range(8)]
    for thread in range(8):
        assert [step for who, step in log if who == thread] == list(range(100))


def test_blocking_nodes_on_many_executors_all_run_at_once():
    barrier = threading.Barrier(8)
    handles = [eg.Executor().submit(barrier.wait, 30) for _ in range(8)]
    assert sorted(handle.result() for handle in handles) == list(range(8))


def test_blocked_functions_leave_ops_their_threads(ex, gate):
    for _ in range(8):
        gate(eg.Executor())
    with ex.scope():
        total = eg.sum(eg.asarray(np.ones(1_000_000)) * 2)
    assert total.numpy(timeout=30) == 2_000_000


def test_more_executors_than_cores_all_finish_large_ops():
    x, totals = eg.asarray(np.ones(500_000)), []
    for factor in range(20):
        with eg.Executor().scope():
            totals.append(eg.sum(eg.sort(x * factor)))
    assert [total.numpy(timeout=30) for total in totals] == [500_000 * n for n in range(20)]


def test_a_node_waits_for_an_input_made_elsewhere(ex, gate):
    other, shut = eg.Executor(), gate(ex)
    with ex.scope():
        x = eg.asarray([1, 2]) * 2
    with other.scope():
        y = x + 1
    last = other.submit(list, y)
    assert not y.done()
    shut.open()
    assert last.result() == [3, 5]


def test_queued_ops_start_although_nobody_waits(ex):
    settled = threading.Event()
    with ex.scope():
        eg.sort(eg.asarray(np.ones(500_000))).add_done_callback(lambda _: settled.set())
    assert settled.wait(30)


def test_each_thread_has_its_own_default_executor(background):
    mine, theirs = eg.current_executor(), background(eg.current_executor).result()
    assert mine is eg.current_executor()
    assert mine is not theirs
    assert mine.mode == theirs.mode == "async"


def test_blocks_nest_and_only_the_executors_own_closes_it():
    default = eg.current_executor()
    with eg.Executor() as outer:
        with eg.Executor().scope():
            inner = eg.current_executor()
        assert eg.current_executor() is outer
    assert eg.current_executor() is default
    assert outer.closed
    assert not inner.closed


def test_each_task_has_its_own_current_executor(loop):
    async def task():
        async with eg.Executor() as mine:
            for _ in range(3):
                await loop.sleep(0)
                assert eg.current_executor() is mine

    loop.run(lambda: loop.together(task, task))


@pytest.mark.parametrize("behind", ["handle", "executor"])
def test_after_holds_back_only_later_nodes(ex, gate, behind):
    other = eg.Executor()
    shut, earlier = gate(other), ex.submit(int)
    ex.after(shut.handle if behind == "handle" else other)
    assert earlier.result() == 0
    with ex.scope():
        later = eg.asarray(1) + 1
    with pytest.raises(TimeoutError):
        later.result(timeout=0.01)
    shut.open()
    assert later.result() == 2


def test_after_takes_no_slot_and_passes_on_no_failure(gate):
    ex, other = eg.Executor(in_flight_limit=1), eg.Executor()
    shut, failing = gate(other), other.submit(int, "x")
    ex.after(failing)
    ex.after(ex)
    later = ex.submit(int, "1")
    shut.open()
    assert later.result() == 1
    with pytest.raises(ValueError, match="literal"):
        other.sync()


def test_after_is_lifted_by_cancelling_and_repeating_it_costs_no_memory(ex, gate):
    other = eg.Executor()
    gate(other)
    pending = other.submit(int)
    for _ in range(100):
        ex.after(pending)
    assert len(ex._queue.barriers) == 1
    later = ex.submit(int)
    pending.cancel()
    assert later.result() == 0
    assert not ex._queue.barriers


def test_sync_mode_runs_each_node_at_the_call_on_the_caller():
    with eg.Executor(mode="sync") as ex:
        assert eg.sort(eg.asarray(np.ones(500_000))).done()
        handle = ex.submit(threading.get_ident)
        assert handle.done()
        assert handle.result() == threading.get_ident()


def test_sync_mode_runs_one_node_at_a_time(background):
    ex, busy = eg.Executor(mode="sync"), threading.Lock()

    def exclusive():
        assert busy.acquire(blocking=False)
        np.sort(np.ones(2000))
        busy.release()

    threads = [background(lambda: [ex.submit(exclusive) for _ in range(50)]) for _ in range(4)]
    assert all(handle.done() for thread in threads for handle in thread.result())


def test_functions_never_run_on_the_caller_of_an_async_executor(ex):
    assert ex.submit(threading.get_ident).result() != threading.get_ident()
