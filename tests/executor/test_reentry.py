"""A signal's handler or a finalizer may use eagerly at any point in eagerly's own code."""

import inspect
import itertools
import os
import sys
from functools import partial

import numpy as np
import pytest

import eagerly as eg
from eagerly._base._locks import LOCK

LARGE = eg.asarray(np.ones(100_000))


def call_at(point, handler, function):
    """Run `function`, and `handler` at the given point if it gets that far. Says if it did."""
    points = itertools.count()

    def profile(frame, event, argument):
        ours = frame.f_globals.get("__name__", "").startswith("eagerly")
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if ours and event in ("call", "c_return") and not is_generator and next(points) == point:
            handler()

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(points) > point


HANDLERS = {
    "read": lambda ex, x, w, log: x.numpy()[0] == 2 and w.numpy()[0] == 1,
    "compute": lambda ex, x, w, log: float(eg.sum(x + w)) == 300_000,
    "sync": lambda ex, x, w, log: ex.sync() is None,
    "submit": lambda ex, x, w, log: ex.submit(lambda x: log.append(1) or x[0], x).result() == 2,
    "elsewhere": lambda ex, x, w, log: (
        eg.Executor().submit(lambda x: log.append(1) or x[0], x).result() == 2
    ),
}


@pytest.mark.parametrize("name", HANDLERS)
@pytest.mark.parametrize("limit", [3, 1024])
def test_a_handler_gets_its_values_wherever_it_interrupts(name, limit, monkeypatch, until):
    monkeypatch.setattr(
        "eagerly._running._submitting.linger", lambda queue: None
    )  # so that the reader runs
    assert eg.warm_up()
    for point in itertools.count():
        outcomes, log, results, w = [], [], [], eg.Variable(np.zeros(100_000))
        with eg.Executor(in_flight_limit=limit) as ex:
            x = eg.sort(LARGE) + 1
            w += LARGE
            came = call_at(
                point,
                lambda: outcomes.append(HANDLERS[name](ex, x, w, log)),  # noqa: B023
                lambda: results.append(eg.sum(x * w + 1).item()),  # noqa: B023
            )
        assert results == [300_000] and outcomes == [True] * came
        assert log == [1] * (came and name in ("submit", "elsewhere"))
        until(lambda: not eg._queues._node.ran_ahead)
        if not came:
            break
    assert point > 100


@eg.function
def add_to_both(v, w):
    v += 1.0
    w += 1.0


def add_under_tape(v, w):
    with eg.GradientTape():
        v += 1.0
        w += 1.0


WRITES = {
    "whole": lambda v, w: (v.__iadd__(1.0), w.__iadd__(1.0)),
    "taped": add_under_tape,
    "traced": add_to_both,
}


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize(
    ("kind", "outer", "inner"),
    [
        *((eg.asarray, *pair) for pair in itertools.product(["whole", "taped"], repeat=2)),
        *((eg.Variable, *pair) for pair in itertools.product(["whole", "traced"], repeat=2)),
    ],
)
def test_no_write_is_lost_to_a_handler_that_writes(kind, outer, inner, is_busy, gate):
    for point in itertools.count():
        with eg.Executor() as ex:
            v, w = kind(np.zeros(3)), kind(np.zeros(3))
            for name in outer, inner:
                WRITES[name](v, w)
            shut = is_busy and gate(ex)
            came = call_at(point, partial(WRITES[inner], v, w), partial(WRITES[outer], v, w))
            if shut:
                shut.open()
            assert v.tolist() == w.tolist() == [3 + came] * 3, point
        if not came:
            break
    assert point > 10


def test_a_finalizer_that_only_submits_waits_for_nothing(ex, gate):
    log, shut = [], gate(ex)
    ex.submit(log.append, "before")
    with LOCK:
        ex.submit(log.append, "finalizer")
    ex.submit(log.append, "after")
    assert log == []
    shut.open()
    ex.sync()
    assert log == ["before", "finalizer", "after"]


def test_what_a_finalizer_submits_runs_unasked_or_is_refused(ex, until):
    log, closed = [], eg.Executor()
    closed.close()
    with LOCK:
        ex.submit(log.append, 1)
        with pytest.raises(eg.ClosedError):
            closed.submit(log.append, 2)
    until(lambda: log == [1])


def test_a_finalizer_syncs_what_it_has_submitted(ex):
    log = []
    with LOCK:
        ex.submit(log.append, 1)
        ex.sync()
        assert log == [1]
    ex.sync()
    assert log == [1]


@pytest.mark.slow
def test_finalizers_work_while_python_is_torn_down(script):
    done = script("""
        class Report:
            def __init__(self):
                self.ex, self.x = eg.Executor(), eg.asarray(np.ones(1_000_000))
                self.write = os.write
            def __del__(self):
                self.ex.submit(self.write, 1, b"%d" % (self.x + self.x)[0].item())
        report = Report()
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2", "")


@pytest.mark.slow
def test_finalizers_that_submit_do_not_hang_a_thread_that_is_starting(script):
    done = script("""
        import gc
        log, sink = [], eg.Executor(in_flight_limit=None)
        class Cycle:
            def __init__(self):
                self.me = self
            def __del__(self):
                sink.submit(log.append, 1)
        gc.set_threshold(5)
        for turn in range(300):
            Cycle(), Cycle()
            with eg.Executor() as ex:
                ex.as_pool().submit(Cycle).done()
                (eg.asarray(np.ones(100_000)) * 2 + 1).numpy()
        gc.collect()
        sink.sync()
        assert len(log) >= 600
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_finalizer_that_a_runner_sets_off_reads_a_later_result(ex, gate):
    seen = []

    class Resource:
        def __del__(self):
            seen.append(later.item())

    shut = gate(ex)
    ex.submit(id, Resource())
    with ex.scope():
        later = eg.sum(LARGE)
    shut.open()
    ex.sync()
    assert seen == [100_000]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals")
def test_real_signals_neither_hang_a_reader_nor_leak_a_lock(script):
    done = script("""
        from eagerly._base import LOCK
        x, seen, armed = eg.asarray(np.ones(50_000)), [], []
        def read(*_):
            seen.append(y.numpy()[0])
        def interrupt(*_):
            if armed:
                armed.clear()
                raise KeyboardInterrupt
        y = x + 1
        for handler in read, interrupt:
            signal.signal(signal.SIGALRM, handler)
            for turn in range(3000):
                try:
                    armed.append(1)
                    signal.setitimer(signal.ITIMER_REAL, 1e-6 * (1 + turn % 150))
                    y = eg.sort(x) + 1 if turn % 2 else y
                    for _ in range(20):
                        eg.sync()
                    armed.clear()
                except KeyboardInterrupt:
                    assert not LOCK._is_owned()
        assert eg.Executor().submit(int).result(30) == 0
        assert set(seen) == {2}
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_argument_of_a_cancelled_call_is_finalized_without_the_lock(ex, gate):
    seen = []

    class Resource:
        def __del__(self):
            seen.append(LOCK._is_owned())

    shut = gate(ex)
    assert ex.submit(id, Resource()).cancel()
    shut.open()
    assert seen == [False]
