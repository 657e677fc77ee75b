"""Ctrl-C at every point where Python can raise it: on entering a function, or after a C call."""

import ast
import contextvars
import dis
import inspect
import itertools
import os
import re
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import eagerly as eg
from eagerly._base._locks import LOCK
from eagerly._ir._op import Kind, Op
from eagerly._queues._queue import active
from eagerly._running import policy
from eagerly.ops._core._dispatch import apply

CORE = os.path.dirname(eg.__file__)
LARGE = eg.asarray(np.ones(100_000))


def interrupt_at(point, function):
    """Run `function`, with Ctrl-C at the given point if it gets that far. Says whether it did."""
    points = itertools.count()

    def profile(frame, event, argument):
        ours = frame.f_code.co_filename.startswith(CORE)
        can_raise = event in ("call", "c_return") and frame.f_code.co_name != "__del__"
        # A generator is also entered to be closed, where Python would only print the exception.
        if (
            ours
            and can_raise
            and not frame.f_code.co_flags & inspect.CO_GENERATOR
            and next(points) == point
        ):
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(points) <= point, "the interrupt was swallowed"
    return False


def ops(ex, effect):
    with ex.scope():
        x = eg.sort(LARGE) + 1
        x[0] = 3
        with eg.Executor().scope():
            y = eg.sum(x)
        assert (x * y).numpy()[1] == 2 * 200_001


def full_queue(ex, effect):
    for _ in range(4):
        ex.submit(effect)
    ex.sync()


def failures(ex, effect):
    with ex.scope(), suppress(IndexError):
        eg.take(LARGE, eg.asarray([10**9])) + 1
        ex.submit(effect)
        ex.sync()


def cancelling(ex, effect):
    opened = threading.Event()
    try:
        ex.after(eg.Executor().submit(opened.wait))
        if ex.mode == "async":
            first = ex.submit(effect)
            ex.submit(effect, first).add_done_callback(repr)
            first.cancel()
    finally:
        opened.set()
    ex.submit(effect)
    ex.close(cancel=True)


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("scenario", [ops, full_queue, failures, cancelling])
def test_ctrl_c_anywhere_leaves_the_executor_working(scenario, mode, until):
    for point in itertools.count():
        ex, ran = eg.Executor(mode=mode, in_flight_limit=2), []

        def effect(*_, ran=ran):
            ran.append(eg._queues._ambient.ambient.get().node.seq)

        context = contextvars.copy_context()
        interrupted = interrupt_at(point, lambda: context.run(scenario, ex, effect))  # noqa: B023
        until(lambda: not active)  # by itself: a wait would give it a push
        queue = ex._queue
        until(lambda: queue.runner is None)  # noqa: B023
        with LOCK:
            assert not (queue.admission_queue or queue.marks or policy.computing or queue.nbytes)
        assert len(ran) == len(set(ran))
        with suppress(IndexError, KeyboardInterrupt):
            ex.sync()
        if not ex.closed:
            with ex.scope():
                assert ex.submit(int, eg.asarray(1) + 1).result() == 2
        if not interrupted:
            break
    assert point > 100


class Alarm(Exception):
    pass


def ring(number, frame):
    raise Alarm


@pytest.mark.parametrize("size", [4, 200_000])
@pytest.mark.parametrize("traced", [False, True])
def test_what_a_signals_handler_raises_inside_an_op_reaches_the_caller(monkeypatch, size, traced):
    rings = iter([True])

    def interrupted(x):
        if next(rings, False):
            signal.raise_signal(signal.SIGTERM)
        return x + 1

    monkeypatch.setattr(
        "eagerly._running._submitting.linger", lambda queue: None
    )  # so that the reader runs
    op = Op("interrupted", Kind.OPAQUE, lambda x: x, interrupted)
    function = partial(apply, op)
    function, x = eg.function(function) if traced else function, eg.zeros(size)
    x.numpy()
    before = signal.signal(signal.SIGTERM, ring)
    try:
        with pytest.raises(Alarm) as caught:
            function(x).numpy()
    finally:
        signal.signal(signal.SIGTERM, before)
    eg.sync()  # it was no failure of the op
    assert not getattr(caught.value, "__notes__", None)


def unprotected_loops(source):
    """Lines where Ctrl-C can land on a jump that the cleanup around its loop does not cover."""
    cleaned = set()
    for node in ast.walk(ast.parse(source)):
        is_with = isinstance(node, ast.With) and not re.match(
            r"suppress|trio\.", ast.unparse(node.items[0])
        )
        is_try = isinstance(node, ast.Try) and (
            node.finalbody or "BaseException" in [ast.unparse(x.type) for x in node.handlers]
        )
        if is_with or is_try:
            cleaned.update(range(node.body[0].lineno, node.body[-1].end_lineno + 1))
    codes = [compile(source, "", "exec")]
    for code in codes:
        codes += [x for x in code.co_consts if inspect.iscode(x) and x.co_name != "<genexpr>"]
        bytecode = dis.Bytecode(code)
        covered = {at for each in bytecode.exception_entries for at in range(each.start, each.end)}
        for each in bytecode:
            loops = each.opname == "JUMP_BACKWARD" and each.argval in covered
            if loops and each.offset not in covered and each.positions.lineno in cleaned:
                yield each.positions.lineno


@pytest.mark.skipif(sys.version_info < (3, 13), reason="earlier Pythons cover every jump")
def test_no_loop_lets_an_interrupt_skip_its_cleanup():
    folders = [Path(package.__file__).parent for package in (eg, eg.ops, eg.gradients)]
    paths = [path for folder in folders for path in folder.rglob("*.py")]
    found = {path: sorted(set(unprotected_loops(path.read_bytes()))) for path in paths}
    assert {path: lines for path, lines in found.items() if lines} == {}
