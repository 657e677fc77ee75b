"""What happens to queued work at `fork` and at exit. The thread that forks or exits runs this."""

import atexit
import importlib
import os
import sys
import time

from . import _cancelling, _failures, _fork_guard, _runner, cpu
from ._failures import Failure
from ._functions import CoroutineJob
from ._node import LOCK, Node
from ._queue import active
from ._status import DeadlockError
from ._waiting import block, coroutine_nodes
from ._workers import workers


def install() -> None:
    atexit.register(_at_exit)
    if hasattr(os, "register_at_fork"):
        # Loading the engine may import this. Its hook for after a fork fails if it is registered
        # while `_pause` waits for that loading.
        importlib.import_module("concurrent.futures.thread")
        os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_in_child)


def _pause() -> None:
    """Take LOCK, with no import or native kernel under way."""
    LOCK.acquire()
    while _runner.computing:
        time.sleep(0.001)
    _runner.scheduler.finish_starting()
    cpu.finish_loading()
    _fork_guard.pause()  # last, since the loader runs one


def _resume() -> None:
    _fork_guard.resume()
    LOCK.release()


def _in_child() -> None:
    def inherited(node: Node) -> Failure:
        error = DeadlockError(f"{node}, was pending at fork and runs only in the parent process")
        return Failure.unowed(error, node)

    LOCK._at_fork_reinit()  # type: ignore[attr-defined]
    _fork_guard.resume()
    workers.reset()
    _runner.scheduler.reset()
    _runner.lingering.clear()
    _runner.waiting_for_core.clear()
    cpu.forget_threads()
    _failures.forget_all()
    _cancelling.abandon_all(inherited)


def _at_exit() -> None:
    try:
        finish_work()
    finally:
        _cancelling.cancel(_cancelling.queued_nodes())
        # No thread may be in compiled code while Python unloads it.
        _pause()
        cpu.stop_threads()
        _resume()
        _failures.report(everything=True)


def finish_work() -> None:
    """At exit, wait for all that is queued, unless the process died of Ctrl-C."""
    if _died_of_ctrl_c():
        return
    while active:
        _strand_coroutines()
        with LOCK:
            marks = [queue.mark() for queue in active]
        for mark in marks:
            block(mark)
        with LOCK:
            for queue in tuple(active):
                queue.advance()


def _strand_coroutines() -> None:
    """Cancel the nodes that need a client's event loop, since none will run again."""
    with LOCK:
        jobs = {node: node.job for node in coroutine_nodes}
    stranded = {n: job for n, job in jobs.items() if isinstance(job, CoroutineJob) and job.loop}
    _cancelling.cancel(stranded)
    for node, job in stranded.items():
        job.abandon(node)


def _died_of_ctrl_c() -> bool:
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(KeyboardInterrupt) is not None
    return isinstance(error, KeyboardInterrupt)
