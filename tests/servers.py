"""Real `eagerly serve` processes, on loopback ports and Unix sockets of their own."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import eagerly as eg

TOKEN = "a-token-for-the-tests"
ROOT = Path(__file__).parent.parent


class Server:
    def __init__(self, folder, *options, listen="127.0.0.1:0", token=TOKEN):
        self.folder, self._log, self._devices = folder, folder / "worker.log", []
        environment = {**os.environ, "HOME": str(folder), "EAGERLY_TOKEN": token}
        command = [sys.executable, "-W", "error", "-m", "eagerly.tools", "serve"]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*command, "--listen", listen, *map(str, options)],
                env={key: value for key, value in environment.items() if value is not None},
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        with self.process.stdout:
            self.address = self.process.stdout.readline().strip()
        assert self.address, (self.process.wait(), self.log)

    @property
    def log(self):
        return self._log.read_text()

    def connect(self, **options):
        self._devices.append(eg.connect(self.address, **{"token": TOKEN, **options}))
        return self._devices[-1]

    def status(self):
        return eg.worker_status(self.address, token=TOKEN)

    def stop(self):
        for device in self._devices:
            device.close()
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log and TOKEN not in self.log, self.log


def eventually(condition):
    """Wait for what happens in another process, which has no gate to offer."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def _save_graphs(folder):
    weight, calls = eg.asarray(np.arange(6.0).reshape(3, 2)), eg.Variable(0)

    def score(x):
        return eg.tanh(x @ weight), x.T

    def count(index):
        step = eg.take(eg.asarray([1, 10]), index)
        calls.assign_add(eg.sum(step))
        return calls + 0

    for function, spec in (score, ((None, 3), float)), (count, ((1,), int)):
        graph = eg.function(function).trace(eg.TensorSpec(*spec))
        if function is score:
            names = dict(zip(["scores", "turned"], graph.outputs, strict=True))
            graph = graph.extract(["x"], names)
        graph.save(path := folder / f"{function.__name__}.graph")
        yield from ("--graph", f"{function.__name__}={path}")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The one that tests share. They must leave it healthy."""
    folder = tmp_path_factory.mktemp("server")
    limits = "--max-client-bytes", "64M", "--max-message-bytes", "40M"
    modules = "--load", "tests.worker_ops", "--load", "tests.no_collector"
    started = Server(folder, *modules, *limits, *_save_graphs(folder))
    yield started
    started.stop()


@pytest.fixture
def start_server(tmp_path):
    started = []

    def start(*options, **settings):
        started.append(Server(tmp_path, *options, **settings))
        return started[-1]

    yield start
    for each in started:
        each.stop()
