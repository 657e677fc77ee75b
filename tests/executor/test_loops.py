"""A `while_loop` that never ends can be stopped, and holds nothing else up."""

import os

import numpy as np
import pytest

import eagerly as eg


def endless(turns=None, start=0):
    def body(i):
        if turns is not None:
            turns.assign_add(1)
        return i + 1

    return eg.while_loop(lambda i: i >= 0, body, start)


def in_a_branch(turns):
    return eg.cond(eg.asarray(True), lambda: endless(turns), lambda: eg.asarray(0))


def on_components(turns):
    return endless(start=eg.asarray(0, device=eg.ParallelDevice(["cpu:0", "cpu:1"])))


@pytest.fixture
def running(until):
    return lambda ex: until(
        lambda: (
            ex._queue.nodes
            and ex._queue.nodes[-1].call.loops
            and ex._queue.nodes[-1].seq <= ex._queue.started
        )
    )


@pytest.mark.parametrize("start", [endless, eg.function(endless), in_a_branch, on_components])
@pytest.mark.parametrize("how", ["handle", "scope", "close"])
def test_a_running_loop_is_cancelled_and_writes_nothing(ex, running, start, how):
    turns = eg.Variable(0)
    with ex.scope() as work:
        result = start(turns)
        running(ex)
        dependent = result + 1
    {"handle": result.cancel, "scope": work.cancel, "close": lambda: ex.close(cancel=True)}[how]()
    for tensor in result, dependent:
        with pytest.raises(eg.CancelledError):
            tensor.numpy()
    ex.sync()
    assert turns.item() == 0


def test_loops_on_every_core_let_other_executors_compute(running):
    executors, loops = [eg.Executor() for _ in range(eg.cpu.num_threads() + 1)], []
    try:
        for executor in executors:
            with executor.scope():
                loops.append(endless())
            running(executor)
        assert eg.sort(eg.asarray(np.ones(10**6))).numpy(timeout=30)[0] == 1
    finally:
        assert all([loop.cancel() for loop in loops])  # noqa: C419


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")
def test_a_loop_holds_up_neither_a_fork_nor_an_exit_by_ctrl_c(script):
    done = script(
        """
        result = eg.while_loop(lambda i: i >= 0, lambda i: i + 1, 0)
        while not eg.current_executor()._queue.started:
            time.sleep(0.001)
        if not os.fork():
            os._exit(int(eg.sum(eg.arange(3))))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        result.numpy()
    """,
        "-Wignore",
    )
    assert done.stdout == "3\n" and done.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["async", "sync"])
def test_an_exit_does_not_wait_for_a_loop_that_nothing_can_see(script, mode):
    done = script(f"""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        ex = eg.Executor(mode={mode!r})
        ex.submit(lambda: time.sleep(0.1) or print("before"))
        try:
            with ex.scope():
                signal.setitimer(signal.ITIMER_REAL, 1)
                eg.while_loop(lambda x: x > 0, lambda x: (x + 1,), (eg.asarray(1.0),))[0].item()
        except KeyboardInterrupt:
            if ex.mode == "sync":
                ex.sync()
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "before\n", "")
