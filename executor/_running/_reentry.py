"""Serving a signal's handler or a finalizer that uses eagerly in the middle of eagerly's own code.

Its thread may hold LOCK, or be a queue's runner, so a wait for a queue would never end, and no
queue may be changed. What it needs is computed on the side instead, by the plain path. The runner
later adopts those outcomes, so no user's code runs twice.
"""

import inspect
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .._base import LOCK, in_default_mode, locked, quiet
from .._ir import Halt
from .._queues import Event, Failure, Node, current_client, deferred, now, ran_ahead, resolve
from ._waiting import ReentryError, block, is_run_here, prerequisites

Outcome: TypeAlias = tuple[Any, Failure | None]

_MAX_KEPT_BYTES = 2**28  # of intermediate values, which spare later reads the same work
_PATIENCE_SECONDS = 10  # with another thread's node, which may itself be waiting for LOCK


def read_ahead(source: Node) -> Any:
    """The value that a pending node is going to have."""
    _run_ahead([source])
    value, failure = _outcome_of(source, now())
    if failure is not None:
        raise failure.to_raise()
    return value


def sync_ahead(mark: Event) -> None:
    """Do all that can fail or has an effect before `mark`, and raise the caller's first failure."""
    client = current_client()
    for node in _run_ahead([mark, *(x for x in tuple(deferred) if x.queue is mark.queue)]):
        if node.client is client and (failure := _outcome_of(node, node.seq)[1]) and failure.owed:
            raise failure.to_raise()


def _run_ahead(events: Sequence[Event]) -> list[Node]:
    """Give outcomes to the nodes among `events`, and to the earlier ones that are not pure."""
    holds_lock = LOCK._is_owned()
    roots, inputs = _work_before(events)
    readers = Counter(x.seq for each in inputs.values() for x in each if type(x) is Node)
    readers.update(event.seq for event in events)
    failed, kept = [root for root in roots if _has_outcome(root) and root.failure], 0
    for node in sorted(inputs, key=lambda node: node.seq):
        if not _finishes_elsewhere(node, holds_lock):
            ran_ahead[node.seq] = _compute(node, inputs[node], failed)
        if _outcome_of(node, node.seq)[1] is not None:
            failed.append(node)
        kept += node.call.output.nbytes if node.call else 0
        for source in inputs[node]:
            if type(source) is Node:
                readers[source.seq] -= 1
                is_pure = source.call is not None and source.call.batchable
                if is_pure and kept > _MAX_KEPT_BYTES and not readers[source.seq]:
                    ran_ahead.pop(source.seq, None)
    return sorted(roots, key=lambda node: node.seq)


@locked
def _work_before(events: Sequence[Event]) -> tuple[list[Node], dict[Node, tuple[Any, ...]]]:
    """The impure nodes before `events`; and with its inputs, each node that those and they need."""
    roots = [x for x in prerequisites([*events]) if x.call is None or not x.call.batchable]
    inputs: dict[Node, tuple[Any, ...]] = {}  # these references keep them from being donated
    sources: list[Any] = [*roots, *events]
    while sources:
        if type(source := sources.pop()) is not Node or _has_outcome(source):
            continue
        if (node := source.whole or source) not in inputs:
            inputs[node] = node.inputs
            sources += node.inputs
    return roots, inputs


def _has_outcome(node: Node) -> bool:
    has_ended = node.done or node.failure is not None or node.seq <= node.queue.finished
    return has_ended or node.seq in ran_ahead


def _finishes_elsewhere(node: Node, holds_lock: bool) -> bool:
    """Wait for a node, if another thread can finish it. Says whether one did."""
    if not holds_lock:
        try:
            block(node)
        except ReentryError:
            pass
        else:
            return True
    if node.seq > node.queue.started:
        return False
    if is_run_here(node.queue) and node.call is not None and not node.call.has_user_code:
        return False
    deadline = time.monotonic() + _PATIENCE_SECONDS * (holds_lock and not is_run_here(node.queue))
    while node.seq > node.queue.finished:
        if time.monotonic() > deadline:
            raise ReentryError
        time.sleep(0.001)
    return True


def _outcome_of(source: Any, when: int) -> Outcome:
    source = resolve(source, when)
    if type(source) is not Node:
        return source, None
    if source.done:
        return None, source.value_failure
    whole = source.whole or source
    value, failure = ran_ahead.get(whole.seq) or (whole.value, whole.failure)
    if failure is not None or source is whole:
        return value, failure
    assert whole.parts is not None
    return value[whole.parts.output_of(source)], None


def _compute(node: Node, inputs: Sequence[Any], failed: Sequence[Node]) -> Outcome:
    outcomes = [_outcome_of(source, node.seq) for source in inputs]
    for _, failure in outcomes:
        if failure is not None:
            return None, failure
    queue, values = node.queue, [value for value, _ in outcomes]
    if node.is_effect and queue.on_error == "abort":
        follows_failure = any(each.client is node.client and each.queue is queue for each in failed)
        if follows_failure or node.skipped_by or node.client in queue.accounts:
            raise ReentryError  # only the runner can skip it
    if node.job is not None and (node.job.home or inspect.iscoroutinefunction(node.job.function)):
        raise ReentryError  # it needs another thread
    try:
        if node.job is not None:
            return node.job.context.run(node.job.call, node, values, None), None
        return quiet().run(in_default_mode, _run_call, node, values), None
    except Exception as error:
        return None, Failure.raised(error.error if isinstance(error, Halt) else error, node)


def _run_call(node: Node, values: Sequence[Any]) -> Any:
    assert node.call is not None
    with np.errstate(**node.errstate or {}):
        return node.call.run(*values)
