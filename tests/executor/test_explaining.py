import gc
import io
import re
import sys

import pytest

import eagerly as eg

HERE = re.escape(__file__)


def timeout_of(wait):
    with pytest.raises(TimeoutError) as caught:
        wait(timeout=0)
    return str(caught.value).split("\n")


def dumped():
    eg.dump(text := io.StringIO())
    return text.getvalue()


def test_a_timeout_follows_the_chain_of_heads_to_the_running_function(ex, gate):
    other = eg.Executor("other")
    ex.submit(str, gate(other).handle)
    first, second, third = timeout_of(ex.submit(int).result)
    assert first == "timed out waiting for the result of int on executor 'ex'"
    assert re.search(f"head: str, submitted at {HERE}:.* lacks an input and waits for gate", second)
    assert re.search(r"head: gate, .*'other'; it is running \(now in \w+, .*\.py:\d+\)", third)


def test_a_timeout_tells_of_after_and_of_a_wait_inside_a_function(ex, gate, until):
    other, third = eg.Executor("other"), eg.Executor("third")
    shut = gate(third)
    other.submit(lambda: shut.handle.result())
    ex.after(other)
    ex.submit(int)
    until(lambda: "waits for gate" in timeout_of(other.sync)[1])
    lines = timeout_of(ex.sync)
    assert "held back by `after` and waits for all earlier nodes on executor 'other'" in lines[1]
    assert re.search(f"now in <lambda>, {HERE}:.* and waits for gate", lines[2])
    assert len(lines) == 4


def test_dump_shows_every_executor_and_changes_nothing(gate, background, until):
    full, failed = eg.Executor("full", in_flight_limit=1), eg.Executor("failed")
    eg.wait([failed.submit(int, "x")])
    shut, blocked = gate(full), background(full.submit, int)
    until(lambda: full.statistics().waiting_for_room and not failed.statistics().in_flight)
    assert "executor 'full': 1 in flight, 1 waiting for room\n  at the head: gate," in dumped()
    assert "executor 'failed': idle\n  not yet delivered: ValueError in int, subm" in dumped()
    with pytest.raises(ValueError):
        failed.sync()
    shut.open()
    blocked.result()


def test_dump_goes_to_standard_error_and_keeps_no_executor_alive(capsys):
    kept = eg.Executor("kept")
    eg.Executor("dropped")
    gc.collect()
    eg.dump()
    text = capsys.readouterr().err
    assert f"executor {kept.name!r}: idle" in text
    assert "dropped" not in text


def test_eagerly_sync_runs_everything_on_the_caller(script, monkeypatch):
    monkeypatch.setenv("EAGERLY_SYNC", "1")
    run = script("""
        import asyncio
        large = eg.asarray(np.ones(300_000))

        def inner(*_):
            assert threading.current_thread() is threading.main_thread()
            assert eg.current_executor().mode == "sync" and eg.sort(large).done()
            return np.ones(300_000)

        async def coroutine():
            return eg.sort(large).done()

        async def main():
            try:
                eg.Executor().submit(coroutine)
            except eg.DeadlockError as error:
                print("EAGERLY_SYNC" in str(error), await eg.sum(large))

        default, named = eg.current_executor(), eg.Executor(mode="async")
        assert default.submit(inner).done() and eg.define_op(inner)(large).done()
        assert default.submit(lambda: named.submit(inner).done()).result()
        assert eg.current_executor() is default and named.submit(coroutine).result()
        asyncio.run(main())
        eg.take(large, 10**9)
        print("not reached")
    """)
    assert run.stdout == "True 300000.0\n", run.stderr
    assert "IndexError" in run.stderr


def test_no_collection_can_start_while_python_lists_the_threads(ex, gate, monkeypatch, until):
    frames, states = sys._current_frames, []
    monkeypatch.setattr(sys, "_current_frames", lambda: states.append(gc.isenabled()) or frames())
    gate(ex)
    until(lambda: "now in" in dumped())
    assert states and not any(states)
    assert gc.isenabled()


def test_a_dump_survives_the_collector_freeing_executors_at_any_point():
    thresholds, kept = gc.get_threshold(), eg.Executor("alive")
    try:
        for allocations in range(1, 25):
            gc.set_threshold(0)
            gc.collect(0)
            for _ in range(30):
                cycle = [eg.Executor()]
                cycle.append(cycle)
            text = io.StringIO()
            gc.set_threshold(gc.get_count()[0] + allocations)
            eg.dump(text)
            assert kept.name in text.getvalue()
    finally:
        gc.set_threshold(*thresholds)
