"""Promises 6 and 7: a failure is an exception that arrives late, and is never lost or stolen."""

import asyncio
import dataclasses
import gc
import sys
import threading
import traceback

import pytest

import eagerly as eg
from eagerly._queues import _failures
from eagerly._queues._node import Node


class Boom(Exception):
    pass


def boom(label="boom"):
    raise Boom(label)


def bad_take():
    return eg.take(eg.asarray([1.0, 2.0]), eg.asarray([0, 1, 9]))


def notes(error):
    return "\n".join(error.__notes__)


@pytest.fixture
def other_client(background):
    """Run a function on a thread that stays alive until the function returned is called."""

    def start(function):
        ran, go_on = threading.Event(), threading.Event()
        later = []

        def live():
            function()
            ran.set()
            go_on.wait(30)
            return later[0]()

        thread = background(live)
        assert ran.wait(30)

        def finish(last):
            later.append(last)
            go_on.set()
            return thread.result()

        return finish

    return start


def test_reading_a_dependent_raises_the_failure_with_op_shapes_and_line(ex):
    with ex.scope():
        x = bad_take()
        for _ in range(5):
            x = x + 1
    with pytest.raises(IndexError) as caught:
        x.numpy()
    line = bad_take.__code__.co_firstlineno + 1
    for part in ("take", "(2,), (3,)", f"{__file__}:{line}", "'ex'"):
        assert part in notes(caught.value)
    ex.sync()


def test_status_describes_a_failure_and_delivers_nothing(ex):
    handle, line = ex.submit(int, "x"), sys._getframe().f_lineno
    eg.wait([handle])
    status = handle.status
    assert status == ex.status
    assert (status.ok, status.code, status.op) == (False, eg.Code.INVALID_ARGUMENT, "int")
    assert (status.origin.filename, status.origin.lineno) == (__file__, line)
    assert status.message == str(status.exception)
    with pytest.raises(ValueError) as caught:
        ex.sync()
    assert caught.value is status.exception
    assert ex.status == eg.Status()
    assert handle.status == status


def test_one_sync_raises_the_first_failure_and_notes_the_rest(ex):
    with ex.scope():
        for _ in range(30):
            bad_take()
        with pytest.raises(IndexError) as caught:
            eg.sync()
        eg.sync()
    assert notes(caught.value).count("also failed") == 20
    assert "9 more" in notes(caught.value)


def test_every_read_raises_and_the_traceback_does_not_grow(ex):
    handle, depths = ex.submit(boom), set()
    for _ in range(3):
        with pytest.raises(Boom) as caught:
            handle.result()
        frames = traceback.extract_tb(caught.tb)
        depths.add((len(frames), frames[-1].name, len(caught.value.__notes__)))
    assert [depth[1:] for depth in depths] == [("boom", 1)]


@pytest.mark.parametrize("delivery", ["read", "sync", "clear"])
def test_effects_are_skipped_until_delivery_and_then_the_executor_works(ex, delivery):
    log, failed = [], ex.submit(boom)
    skipped = [ex.submit(log.append, "before")]
    eg.wait(skipped)
    skipped.append(ex.submit(log.append, "after it ran"))
    with ex.scope():
        independent = eg.asarray(1) + 1
    if delivery == "clear":
        ex.clear_error()
    else:
        with pytest.raises(Boom):
            failed.result() if delivery == "read" else ex.sync()
    ex.submit(log.append, "delivered")
    ex.sync()
    assert (log, independent.result()) == (["delivered"], 2)
    assert "2 later effects were skipped" in notes(failed.status.exception)
    for handle in skipped:
        assert handle.status.code is eg.Code.ABORTED
        with pytest.raises(eg.AbortedError, match="boom"):
            handle.result()


def test_an_effect_is_skipped_even_if_its_turn_comes_after_delivery(ex, gate):
    other, log = eg.Executor(), []
    shut, failed = gate(other), ex.submit(boom)
    ex.after(other)
    skipped = ex.submit(log.append, "skipped")
    with pytest.raises(Boom):
        failed.result()
    ex.submit(log.append, "ran")
    shut.open()
    ex.sync()
    assert (log, skipped.status.code) == (["ran"], eg.Code.ABORTED)


def test_reading_a_skipped_handle_does_not_deliver_the_failure(ex):
    ex.submit(boom)
    with pytest.raises(eg.AbortedError) as caught:
        ex.submit(int).result()
    assert isinstance(caught.value.__cause__, Boom)
    with pytest.raises(Boom):
        ex.sync()


def test_other_executors_and_other_clients_go_on(ex, background):
    failed = ex.submit(boom)
    assert eg.Executor().submit(int).result() == 0
    assert background(lambda: ex.submit(int).result()).result() == 0
    with pytest.raises(Boom):
        failed.result()


def test_a_dependent_fails_its_own_executor_and_one_delivery_serves_both(ex):
    other = eg.Executor()
    other.submit(print, ex.submit(boom))
    skipped = other.submit(int)
    with pytest.raises(Boom):
        other.sync()
    ex.sync()
    assert skipped.status.code is eg.Code.ABORTED


def test_an_effect_on_a_value_known_to_be_bad_fails_anew(ex):
    failed = ex.submit(boom)
    with pytest.raises(Boom):
        ex.sync()
    ex.submit(print, failed)
    with pytest.raises(Boom):
        ex.sync()


def test_a_tensor_whose_update_failed_raises_and_then_has_its_old_value(ex):
    with ex.scope():
        total = eg.asarray([1.0, 2.0, 3.0])
        total += bad_take()
        total += 1
        with pytest.raises(IndexError):
            total.numpy()
        assert list(total.numpy()) == [1, 2, 3]
        total += 1
        assert list(total.numpy()) == [2, 3, 4]


def test_sync_mode_raises_at_the_call():
    with eg.Executor(mode="sync") as ex:
        with pytest.raises(IndexError):
            bad_take()
        with pytest.raises(Boom):
            ex.submit(boom)
        assert ex.submit(int).result() == 0


def test_another_thread_can_neither_see_nor_clear_a_failure(ex, background):
    failed = ex.submit(boom)

    def meddle():
        ex.sync()
        assert ex.status.ok
        ex.clear_error()
        with pytest.raises(Boom):
            failed.result()

    background(meddle).result()
    with pytest.raises(Boom):
        ex.sync()


def test_each_task_is_a_client(ex, loop):
    @loop.run
    async def _():
        failed, meddled = loop.Event(), loop.Event()

        async def owner():
            ex.submit(boom)
            failed.set()
            await meddled.wait()
            with pytest.raises(Boom):
                await ex.drain()

        async def meddler():
            await failed.wait()
            await ex.drain()
            ex.clear_error()
            assert await ex.submit(int) == 0
            meddled.set()

        await loop.together(owner, meddler)


@pytest.mark.parametrize("wrap", [asyncio.gather, lambda it: asyncio.wait_for(it, 30)])
def test_asyncio_helpers_deliver_to_the_task_that_called_them(ex, wrap):
    async def main():
        assert await asyncio.gather(eg.asarray(1) + 1, ex.submit(int, "3")) == [2, 3]
        ex.submit(boom)
        with pytest.raises(Boom):
            await wrap(ex.drain())
        with pytest.raises(Boom):
            await wrap(ex.submit(boom))
        assert await ex.submit(int) == 0

    asyncio.run(main())


def test_a_child_task_that_gathers_does_not_take_its_parents_failure(ex):
    async def child(handle):
        await asyncio.gather(handle, return_exceptions=True)

    async def main():
        await asyncio.create_task(child(ex.submit(boom)))
        with pytest.raises(Boom):
            await ex.drain()

    asyncio.run(main())


@pytest.mark.parametrize("limit", [1, 2, 7])
@pytest.mark.parametrize("settled", [False, True])
def test_a_submit_raises_exactly_the_limit_after_the_failing_node(limit, settled):
    ex = eg.Executor(in_flight_limit=limit)
    failed = ex.submit(boom)
    if settled:
        eg.wait([failed])
    for _ in range(limit - 1):
        ex.submit(int)
    with pytest.raises(Boom):
        ex.submit(int)
    assert ex.submit(int).result() == 0


def test_an_earlier_failure_keeps_its_own_distance_after_a_later_one_is_caught():
    with eg.Executor(in_flight_limit=4):
        x, _ = eg.asarray(1), bad_take()
        with pytest.raises(IndexError):
            bad_take().numpy()
        for _ in range(2):
            x + 1
        with pytest.raises(IndexError):
            x + 1


def test_the_next_sync_raises_the_failure_of_a_thread_that_has_ended(ex, background):
    background(ex.submit, boom).result()
    with pytest.raises(Boom):
        ex.sync()
    ex.sync()


def test_the_next_sync_raises_the_failure_of_a_task_that_has_ended(ex, loop):
    @loop.run
    async def _():
        ex.submit(boom)

    with pytest.raises(Boom):
        ex.sync()


def test_an_ended_clients_failure_that_somebody_saw_is_not_raised_again(ex, background):
    with pytest.raises(Boom):
        background(ex.submit, boom).result().result()
    ex.close()


def test_adopting_a_failure_does_not_take_it_from_a_dependents_client(ex, background):
    other = eg.Executor()
    eg.wait([other.submit(print, background(ex.submit, boom).result())])
    with pytest.raises(Boom):
        background(ex.sync).result()
    with pytest.raises(Boom):
        other.sync()


def test_close_raises_once_what_nobody_has_seen_and_its_owner_still_hears(ex, other_client):
    finish = other_client(lambda: ex.submit(boom))
    with pytest.raises(Boom) as caught:
        ex.close()
    assert "in boom, submitted at" in notes(caught.value)
    ex.close()
    with pytest.raises(Boom):
        finish(ex.sync)


def test_leaving_the_block_raises_an_unseen_failure(loop):
    with pytest.raises(IndexError), eg.Executor():
        bad_take()

    @loop.run
    async def _():
        with pytest.raises(IndexError):
            async with eg.Executor():
                bad_take()


def test_an_exception_leaving_the_block_wins_and_carries_a_note():
    with pytest.raises(KeyError) as caught, eg.Executor() as ex:
        ex.submit(boom, "late")
        raise KeyError
    assert "Boom('late')" in notes(caught.value)


def test_a_failure_is_logged_if_its_note_would_not_be_printed(caplog):
    with pytest.raises(SystemExit), eg.Executor() as ex:
        ex.submit(boom, "late")
        sys.exit()
    assert "late" in caplog.text


def test_with_continue_the_reader_gets_every_outcome_and_the_submitter_none(loop):
    ex, handles = eg.Executor(on_error="continue", in_flight_limit=4), []

    @loop.run
    async def _():
        submitted, read = loop.Event(), loop.Event()

        async def submitter():
            handles.extend(ex.submit(int if i % 10 else boom, i) for i in range(100))
            submitted.set()
            await read.wait()
            await ex.drain()

        async def reader():
            await submitted.wait()
            for i, handle in enumerate(handles):
                if i % 10:
                    assert await handle == i
                else:
                    with pytest.raises(Boom, match=str(i)):
                        await handle
            read.set()

        await loop.together(submitter, reader)

    assert not _failures._open


def test_with_continue_dependents_fail_and_sync_raises_what_nobody_read():
    ex = eg.Executor(on_error="continue")
    dependent = ex.submit(print, ex.submit(boom))
    with pytest.raises(Boom):
        ex.sync()
    assert isinstance(dependent.status.exception, Boom)


def test_a_read_elsewhere_does_not_clear_a_dependent_on_an_aborting_executor(ex, background):
    failed = eg.Executor(on_error="continue").submit(boom)
    eg.wait([ex.submit(print, failed)])
    with pytest.raises(Boom):
        background(failed.result).result()
    with pytest.raises(Boom):
        ex.sync()


def test_failures_beyond_the_cap_are_logged_once_each(monkeypatch, caplog, until):
    monkeypatch.setattr(_failures, "MAX_OPEN", 5)
    ex = eg.Executor(on_error="continue")
    for label in range(20):
        ex.submit(boom, label)
    with pytest.raises(Boom, match="15") as caught:
        ex.sync()
    assert notes(caught.value).count("also failed") == 4
    until(lambda: len(caplog.records) == 15)
    assert sorted(record.exc_info[1].args[0] for record in caplog.records) == list(range(15))


def test_a_long_chain_of_dependents_does_not_grow_memory():
    with eg.Executor(on_error="continue", in_flight_limit=8):
        x = bad_take()
        for _ in range(500):
            x = x + 1
        with pytest.raises(IndexError):
            x.numpy()
    gc.collect()
    assert sum(type(each) is Node for each in gc.get_objects()) < 250


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


@pytest.mark.parametrize("error", [Frozen(), SystemExit(3), KeyboardInterrupt(), StopIteration()])
def test_any_exception_of_a_function_is_a_failure(ex, error):
    def throw():
        raise error

    with pytest.raises(type(error)):
        ex.submit(throw).result()
    assert ex.submit(int).result() == 0


def test_what_a_function_leaves_on_its_worker_does_not_reach_the_next(ex):
    stray = ex.submit(lambda: [bad_take()]).result()[0]
    ex.submit(eg.sync).result()
    ex.submit(lambda: eg.current_executor().close()).result()
    assert ex.submit(lambda: int(eg.asarray(1) + 1)).result() == 2
    with pytest.raises(IndexError):
        stray.numpy()


@pytest.mark.parametrize("on_error", ["abort", "continue"])
@pytest.mark.parametrize("spread", [False, True])
def test_one_read_delivers_all_the_failures_behind_it(on_error, spread, caplog):
    executors, log = [eg.Executor(on_error=on_error) for _ in range(1 + spread)], []
    takes = []
    for index in 7, 8, 9:
        with executors[index % len(executors)].scope():
            takes.append(eg.take(eg.ones(2), index))
    with executors[0].scope(), pytest.raises(IndexError, match="index 7") as caught:
        (takes[2] + takes[1] + takes[0]).numpy()
    assert "index 8" in notes(caught.value) and "index 9" in notes(caught.value)
    for executor in executors:
        executor.submit(log.append, 1)
        executor.close()
    assert len(log) == len(executors) and not caplog.text


@pytest.mark.parametrize("is_read", [False, True])
def test_a_failure_that_happens_after_an_earlier_one_was_caught_is_logged(
    ex, gate, caplog, is_read
):
    shut, first, log = gate(ex), bad_take(), []
    with ex.scope():
        total = eg.zeros(3)
        total += bad_take()
        second = bad_take()
    skipped = ex.submit(log.append, "before")
    with pytest.raises(IndexError):
        first.numpy()
    runs = ex.submit(log.append, "after")
    shut.open()
    runs.result()
    if is_read:
        with pytest.raises(IndexError):
            second.numpy()
    ex.sync()
    assert (log, skipped.status.code, total.tolist()) == (["after"], eg.Code.ABORTED, [0] * 3)
    assert caplog.text.count("nobody saw it") == 2 - is_read


def test_a_client_that_keeps_catching_failures_remembers_few(gate):
    gate(eg.Executor())
    for _ in range(200):
        with pytest.raises(IndexError):
            bad_take().numpy()
    assert len(eg._queues._clients.current_client().catches) < 20


def test_a_superseded_failure_is_logged_even_if_it_became_a_note(ex, caplog):
    x, bad = eg.asarray([1.0]), eg.asarray([9])
    with ex.scope():
        first, second = eg.take(x, bad), eg.take(x, bad + 1)
    eg.wait([second])
    with pytest.raises(IndexError) as caught:
        first.numpy()
    assert "also failed" in "".join(caught.value.__notes__)
    ex.sync()
    assert [record.exc_info[1] for record in caplog.records] == [second.exception()]


def test_catching_a_superseded_failure_supersedes_what_followed_it(ex, caplog):
    x, bad = eg.asarray([1.0]), eg.asarray([9])
    with ex.scope():
        first, second = eg.take(x, bad), eg.take(x, bad + 1)
        eg.wait([second])
        with pytest.raises(IndexError):
            first.numpy()
        third = eg.take(x, bad + 2)
        with pytest.raises(IndexError):
            second.numpy()
    assert ex.submit(str, "runs").result() == "runs"
    ex.sync()
    assert [record.exc_info[1] for record in caplog.records] == [third.exception()]


def test_an_update_by_a_pending_call_s_result_is_readable_after_another_delivery(ex, gate):
    both, total = eg.function(lambda x: (x + 1, x + 2)), eg.asarray([0.0])
    with eg.Executor().scope():
        failed = eg.take(total, eg.asarray([9]))
    shut = gate(ex)
    with ex.scope():
        total += both(total)[1]
    with pytest.raises(IndexError):
        failed.numpy()
    assert not total.done()
    shut.open()
    assert total.tolist() == [2]
