"""What happens to queued work at `fork` and at exit. The thread that forks or exits runs this."""

import atexit
import bisect
import concurrent.futures.thread  # noqa: F401  # its exit hook must be older, to run after ours
import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from .. import cpu
from .._base import LOCK, DeadlockError, _fork_guard, locked
from .._queues import Event, Failure, Node, _failures, active, ambient, now, on_submit
from .._running import (
    CoroutineJob,
    _cancelling,
    block,
    catch_up,
    coroutine_nodes,
    deadline_of,
    is_run_here,
    policy,
    prerequisites,
    scheduler,
    workers,
)

_PATIENCE_SECONDS = 5  # with a function that may be waiting for an exit handler to stop it
_LOOP_SECONDS = 1  # so that a short loop's failure is still logged

_is_interrupted = False  # Ctrl-C has come during the exit


class _AfterExitHandlers:
    """`atexit` drops its handlers' arguments once it has run them all, also those after ours."""

    is_armed = False

    def __del__(self) -> None:
        if self.is_armed:
            _finish_and_report()
            _cancelling.cancel(_cancelling.queued_nodes())
            # No thread may be in compiled code while Python unloads it. So there is no `_resume`.
            _pause()
            cpu.stop_threads()


def install() -> None:
    atexit.register(_at_exit, _AfterExitHandlers())
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(_before_exit_handlers)  # type: ignore[attr-defined]
    _finish_before_child_exits()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_in_child)


def _finish_before_child_exits() -> None:
    """A forked child of `multiprocessing` runs that module's finalizers, and not `atexit`'s."""
    if (util := sys.modules.get("multiprocessing.util")) is None:
        return

    def arrange(_: object = None) -> None:
        util.Finalize(None, _at_child_exit, exitpriority=100)  # before its queues are closed

    # A spawned child imports the main module before it knows of its parent.
    process = sys.modules["multiprocessing.process"]
    if process.parent_process() or getattr(process.current_process(), "_inheriting", False):
        arrange()
    util.register_after_fork(_finish_before_child_exits, arrange)  # which forgets the finalizers


def _at_child_exit() -> None:
    if not _died_of_ctrl_c():
        threading._shutdown()  # type: ignore[attr-defined]  # wait for threads, as an exit does
    _finish_and_report()


def _pause() -> None:
    """Take LOCK, with no import or native kernel under way on another thread."""
    seconds = 0.1
    while True:
        LOCK.acquire()
        policy.end_slice()
        deadline = time.monotonic() + seconds
        while _others_compute() and time.monotonic() < deadline:
            time.sleep(0.001)
        if not _others_compute() and _fork_guard.pause(seconds):
            return
        LOCK.release()  # a finalizer on one of those threads may be waiting for it
        time.sleep(0.01)
        seconds *= 2


def _others_compute() -> bool:
    return not all(map(is_run_here, policy.computing.copy()))  # a signal's handler may fork


def _resume() -> None:
    _fork_guard.resume()
    LOCK.release()


def _in_child() -> None:
    def inherited(node: Node) -> Failure:
        error = DeadlockError(f"{node}, was pending at fork and runs only in the parent process")
        return Failure.unowed(error, node)

    LOCK._at_fork_reinit()
    _fork_guard.resume()
    workers.reset()
    scheduler.reset()
    policy.reset()
    cpu.forget_threads()
    _failures.forget_all()
    _cancelling.abandon_all(inherited)
    on_submit.clear()
    _finish_before_child_exits()


def _before_exit_handlers() -> None:
    """Let queued functions finish while temporary folders, pools and logs are still there."""
    global _is_interrupted
    try:
        with suppress(TimeoutError, DeadlockError):
            _wait_for_each(() if _died_of_ctrl_c() else _cancelling.queued_nodes())
    except KeyboardInterrupt:
        _is_interrupted = True
        raise


def _wait_for_each(nodes: Iterable[Node]) -> None:
    for node in filter(_is_observable, nodes):
        if workers.cannot_spawn or getattr(node.job, "loop", None) is not None:
            return  # it needs a thread or an event loop that may be gone, so leave it to `_at_exit`
        block(node, deadline_of(_PATIENCE_SECONDS))


def _at_exit(afterwards: _AfterExitHandlers) -> None:
    afterwards.is_armed = True
    _finish_and_report()


def _finish_and_report() -> None:
    try:
        finish_work()
    except BaseException:
        _cancelling.cancel(_cancelling.queued_nodes())
        raise
    finally:
        _failures.report(everything=True)


class _WorkBeforeExit:
    """The work that an exit waits for: what is queued, and what that or the exiting thread submits.

    Daemon threads may go on submitting for ever.
    """

    def __init__(self) -> None:
        self.marks = {queue: queue.mark() for queue in active}
        self._since, self._later, self._thread = now(), set[int](), threading.get_ident()
        self._prune_at = 1024

    def __call__(self, node: Node) -> None:
        if (inside := ambient.get().node) is not None:
            is_owed = inside.seq < self._since or inside.seq in self._later
        else:  # on a runner, it comes from the finalizer of a function's argument
            is_owed = threading.get_ident() == self._thread or any(map(is_run_here, active))
        if is_owed:
            self._later.add(node.seq)
            self.marks[node.queue] = node.queue.mark()
        if len(self._later) > self._prune_at:
            self._later &= {each.seq for queue in active for each in queue.nodes}
            self._prune_at = 1024 + 2 * len(self._later)

    @cached_property
    def deadline_for_loops(self) -> float | None:
        return deadline_of(_LOOP_SECONDS)


def finish_work() -> None:
    """At exit, wait for all that is queued, or cancel it if the process died of Ctrl-C."""
    if _died_of_ctrl_c():
        _cancelling.cancel(_cancelling.queued_nodes())
        return
    catch_up()
    with LOCK:
        if not on_submit:
            on_submit.append(_WorkBeforeExit())
    owed: Any = on_submit[0]
    while owed.marks:
        _cancel_stranded_coroutines()
        mark = owed.marks.popitem()[1]
        block(needed := _without_unobservable_loops(mark))
        if needed is not mark:
            with suppress(TimeoutError):
                block(mark, owed.deadline_for_loops)


@locked
def _without_unobservable_loops(mark: Event) -> Event:
    """`mark`, or if it needs a loop, which may never end, a mark for the last node that matters."""
    nodes, queue = list(prerequisites([mark])), mark.queue
    if not any(node.call is not None and node.call.loops for node in nodes):
        return mark
    last = max((x.seq for x in nodes if x.queue is queue and _is_observable(x)), default=0)
    bisect.insort(queue.marks, earlier := Event(queue, last), key=lambda each: each.seq)
    queue.advance()
    return earlier


def _is_observable(node: Node) -> bool:
    """Whether anyone could tell, after the exit, that `node` has run."""
    is_remote = node.call is not None and node.call.off_host and not node.call.nonblocking
    return node.call is None or node.call.has_user_code or is_remote or bool(node.callbacks)


def _cancel_stranded_coroutines() -> None:
    """Cancel the nodes that need a client's event loop, since none will run again."""
    with LOCK:
        jobs = {node: node.job for node in coroutine_nodes}
    stranded = {n: job for n, job in jobs.items() if isinstance(job, CoroutineJob) and job.loop}
    _cancelling.cancel(stranded)
    for node, job in stranded.items():
        job.abandon(node)


def _died_of_ctrl_c() -> bool:
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(KeyboardInterrupt) is not None
    return _is_interrupted or isinstance(error, KeyboardInterrupt)
