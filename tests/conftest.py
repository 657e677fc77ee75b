"""What every test shares: gates, a seeded Hypothesis, and a check for leftovers."""

import os
import subprocess
import sys
import textwrap
import threading

import hypothesis
import pytest

import eagerly as eg
from eagerly._base._locks import LOCK
from eagerly._queues import _failures
from eagerly._running import _cancelling
from eagerly._running._waiting import block, deadline_of
from tests.clusters import cluster, pytest_runtest_setup  # noqa: F401
from tests.servers import server, start_server  # noqa: F401

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

PATIENCE = 30
"""Seconds after which a wait counts as a hang."""


class Gate:
    """A running node that holds up its executor until `open` is called."""

    def __init__(self, executor):
        self._opened, started = threading.Event(), threading.Event()

        def gate():
            started.set()
            self._opened.wait()

        self.handle = executor.submit(gate)
        assert started.wait(PATIENCE)

    def open(self):
        self._opened.set()


@pytest.fixture
def gate(no_leftovers):
    """`gate(executor)` shuts a gate on it, by default on the current one. Teardown opens it."""
    gates = []

    def shut(executor=None):
        gates.append(Gate(executor or eg.current_executor()))
        return gates[-1]

    yield shut
    for each in gates:
        each.open()


@pytest.fixture(scope="session")
def gpu():
    try:
        return eg.device("cuda:0").device
    except (ImportError, RuntimeError) as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def no_leftovers():
    """Fail a test that leaves work which cannot finish, or a failure that nobody has seen."""
    yield
    try:
        for node in _cancelling.queued_nodes():
            block(node, deadline_of(PATIENCE))
    finally:
        _cancelling.cancel(_cancelling.queued_nodes())
        with LOCK:
            unseen = [failure for failure in _failures._open if not failure.seen]
            _failures.forget_all()
    assert not [f"{failure.where}: {failure.exception!r}" for failure in unseen]


@pytest.fixture
def script(tmp_path):
    """Run Python source, after some common imports, in a new process."""

    def run(source, *options, python=sys.executable, **environment):
        path = tmp_path / "script.py"
        imports = "import os, signal, sys, threading, time, numpy as np, eagerly as eg"
        path.write_text(imports + textwrap.dedent(source))
        command = [python, "-u", *options, str(path)]
        environment = {**os.environ, **{key: str(value) for key, value in environment.items()}}
        return subprocess.run(
            command, capture_output=True, text=True, timeout=3 * PATIENCE, env=environment
        )

    return run


@pytest.fixture
def short_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)
