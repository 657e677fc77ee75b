"""The surface of `Executor`, `Handle` and `Status`."""

import attrs
import pytest

import eagerly as eg


@pytest.mark.parametrize(
    ("mistake", "error", "match"),
    [
        (lambda: eg.Executor(mode="lazy"), ValueError, "lazy"),
        (lambda: eg.Executor(on_error="ignore"), ValueError, "ignore"),
        (lambda: eg.Executor(in_flight_limit=0), ValueError, "in_flight_limit"),
        (lambda: eg.Executor(in_flight_limit=1.5), TypeError, "float"),
        (lambda: eg.Executor(in_flight_bytes=-1), ValueError, "in_flight_bytes"),
        (lambda: eg.Executor(in_flight_limit=2).scope(reserve=3), ValueError, "reserve 3"),
        (lambda: eg.Executor().scope(reserve=1).__enter__(), TypeError, "async with"),
        (lambda: eg.Executor().after(3), TypeError, "int"),
        (lambda: eg.wait([3]), TypeError, "int"),
        (lambda: eg.wait([], return_when="SOON"), ValueError, "SOON"),
        (lambda: aiter(eg.as_completed([], timeout=1)), ValueError, "timeout"),
        (lambda: eg.set_num_threads(0), ValueError, "at least 1"),
    ],
)
def test_bad_arguments_are_named(mistake, error, match):
    with pytest.raises(error, match=match):
        mistake()


def test_an_executor_has_a_name_and_says_its_state(ex):
    assert eg.Executor().name != eg.Executor().name
    assert repr(ex) == "<Executor 'ex', async, 0 in flight>"
    ex.close()
    assert repr(ex) == "<Executor 'ex', async, closed>"


def test_leaving_a_scope_does_not_wait(ex, gate):
    with ex.scope():
        shut = gate()
    assert not shut.handle.done()
    assert ex.statistics().in_flight == 1


def test_close_drains_and_then_refuses_work(ex):
    handle, x = ex.submit(int), eg.asarray(1)
    ex.close()
    ex.close()
    ex.sync()
    assert handle.done()
    for refused in (lambda: ex.submit(int), lambda: ex.after(handle), ex.__enter__, lambda: x + x):
        with ex.scope(), pytest.raises(eg.ClosedError, match="'ex'"):
            refused()


@pytest.mark.parametrize("awaited", [False, True])
def test_close_can_cancel_and_still_waits_for_the_running_node(ex, gate, loop, awaited):
    shut, queued = gate(ex), ex.submit(int)
    queued.add_done_callback(lambda _: shut.open())
    if awaited:
        loop.run(lambda: ex.aclose(cancel=True))
    else:
        ex.close(cancel=True)
    assert shut.handle.done()
    assert queued.status.code is eg.Code.CANCELLED


def test_a_dropped_executor_finishes_its_work(gate):
    shut = gate(eg.Executor())
    handle = eg.Executor().submit(str, shut.handle)
    shut.open()
    assert handle.result() == "None"


def test_statistics_are_a_frozen_snapshot(ex, gate):
    with ex.scope():
        eg.asarray(1) + 1
        shut = gate(ex)
        eg.asarray(1) + 1
    ex.submit(int).cancel()
    ex.submit(int, "x")
    ex.submit(int)
    before = ex.statistics()
    shut.open()
    with pytest.raises(ValueError, match="literal"):
        ex.sync()
    after = ex.statistics()
    assert (before.in_flight, after.in_flight, after.in_flight_bytes) == (4, 0, 0)
    assert (after.completed, after.failed, after.cancelled, after.skipped) == (3, 1, 1, 1)
    assert (after.inline, after.plain + after.engine, after.functions) == (1, 1, 2)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        after.failed = 0


@pytest.mark.parametrize("kind", ["function", "tensor"])
def test_repr_says_at_once_whether_pending_failed_or_cancelled(ex, gate, kind):
    def failing():
        if kind == "function":
            return ex.submit([].pop)
        with ex.scope():
            return eg.take(eg.asarray([1]), eg.asarray([9]))

    shut, failed, cancelled = gate(ex), failing(), failing()
    cancelled.cancel()
    assert "pending" in repr(failed)
    assert failed.status.ok
    assert "cancelled" in repr(cancelled)
    shut.open()
    eg.wait([failed])
    assert "failed with IndexError" in repr(failed)
    with pytest.raises(IndexError):
        ex.sync()


def test_handles_are_hashed_by_identity(ex):
    assert len({ex.submit(int), ex.submit(int), eg.asarray(1), eg.asarray(1)}) == 4


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (IndexError, "OUT_OF_RANGE"),
        (ZeroDivisionError, "INVALID_ARGUMENT"),
        (MemoryError, "RESOURCE_EXHAUSTED"),
        (BrokenPipeError, "UNAVAILABLE"),
        (RuntimeError, "UNKNOWN"),
    ],
)
def test_a_status_has_the_grpc_code_of_its_exception(error, code):
    assert eg.Status.of(error(), "op", eg.Origin("file", 1)).code.name == code
