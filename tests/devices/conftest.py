"""The devices that the contract is held against. A new one joins with a line in `DEVICES`."""

import itertools
import re
from functools import cache
from pathlib import Path

import pytest

import eagerly as eg

_numbers = itertools.count()


@cache
def logging_class():
    """The very class that the docs show."""
    page = (Path(__file__).parents[2] / "docs" / "devices.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    namespace = {"eg": eg}
    exec(next(block for block in blocks if "class LoggingDevice" in block), namespace)
    return namespace["LoggingDevice"]


def new_logger():
    return eg.register_device(logging_class()(f"logging:{next(_numbers)}"))


def pair_of(make):
    return lambda request: eg.ParallelDevice([make(request), make(request)])


# Each is given pytest's `request`, once for the whole run, and gives a device or its name. It may
# skip, ask for a session's fixture, or add a finalizer.
DEVICES = {
    "cpu0": lambda request: "cpu:0",
    "cpu1": lambda request: "cpu:1",
    "logging": lambda request: new_logger(),
    "cuda": lambda request: request.getfixturevalue("gpu"),
    "parallel": lambda request: eg.ParallelDevice(["cpu:0", "cpu:1"]),
    "worker": lambda request: request.getfixturevalue("server").connect(),
    "ray": lambda request: request.getfixturevalue("cluster").workers[0],
    "workers": pair_of(lambda request: request.getfixturevalue("server").connect()),
    "nested": pair_of(pair_of(lambda request: new_logger())),
}
MARKS = {"ray": pytest.mark.ray}


@pytest.fixture(scope="session", params=[pytest.param(x, marks=MARKS.get(x, ())) for x in DEVICES])
def device(request):
    with eg.device(DEVICES[request.param](request)) as found:
        pass
    return found


@pytest.fixture
def logger():
    return new_logger()


@pytest.fixture
def make_logger():
    return new_logger
