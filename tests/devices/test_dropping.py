"""A parallel device or a worker's ends when it is dropped."""

import gc
import weakref

import numpy as np
import pytest

import eagerly as eg
from eagerly.service import _remote
from tests.servers import TOKEN, eventually

WEIGHT = eg.asarray(np.ones((40, 40)))  # outlives the devices that it is copied to


def compute(device):
    x = eg.ones((40, 40), device=device)
    x += 1
    with eg.device(device):
        y = eg.nn.softmax(x @ WEIGHT).reshape(-1)
    assert float(eg.sum(y[y > 0])) == pytest.approx(40)


def train(device):
    def loss(w):
        return eg.sum(eg.cond(w[0, 0] > 0, lambda: eg.tanh(w @ WEIGHT), lambda: w))

    w = eg.Variable(eg.ones((40, 40), device=device))
    for function in [loss, eg.function(loss), *[lambda w: eg.sum(eg.nn.gelu(w))] * 6]:
        w.assign_sub(eg.grad(function)(w) / 100)
    eg.sync()


@pytest.fixture(params=["parallel", "worker", "workers"])
def make(request, make_logger):
    def connect():
        return eg.connect(request.getfixturevalue("server").address, token=TOKEN)

    return {
        "parallel": lambda: eg.ParallelDevice(["cpu:1", make_logger()]),
        "worker": connect,
        "workers": lambda: eg.ParallelDevice([connect(), connect()]),
    }[request.param]


def test_a_dropped_device_is_freed_without_the_collector(make):
    compute(device := make())
    parts = [device, *getattr(device, "components", ())]
    links, reference = [x.link for x in parts if hasattr(x, "link")], weakref.ref(device)
    del device, parts
    gc.disable()
    try:
        eventually(lambda: eg.devices() and reference() is None)
        eventually(lambda: eg.devices() and all(link.failure for link in links))
    finally:
        gc.enable()


def test_traces_and_gradients_do_not_pin_a_device_or_its_executors():
    eg.warm_up()  # the engine has caches too
    train(device := eg.ParallelDevice(["cpu:0", "cpu:1"]))
    references = [weakref.ref(each) for each in (device, *device.executors)]
    del device

    def is_gone():
        eg.devices(), gc.collect()
        return not any(each() for each in references)

    eventually(is_gone)


def test_the_next_device_frees_a_dropped_one_and_its_kept_copies(logger):
    copies, copy_in = weakref.WeakSet(), logger.copy_in
    logger.copy_in = lambda array: copies.add(buffer := copy_in(array)) or buffer
    logger.in_background = True
    with eg.device(eg.ParallelDevice([logger, "cpu:1"])):
        eg.sum(WEIGHT).numpy()
    assert copies
    eventually(lambda: eg.ParallelDevice(["cpu:0"]) and not copies)


def test_an_idle_connection_notices_that_it_was_dropped(server, monkeypatch):
    monkeypatch.setattr(_remote, "_IDLE_SECONDS", 0.01)
    x = eg.ones(100, device=eg.connect(server.address, token=TOKEN))
    link = x.device.link
    eg.devices()
    assert float(eg.sum(x)) == 100 and link.failure is None  # a tensor is enough to keep it
    del x
    eventually(lambda: link.failure is not None)


def test_a_device_that_is_kept_keeps_its_traces_and_copies(logger):
    pair, traces = eg.ParallelDevice([logger, "cpu:1"]), []
    traced = eg.function(lambda x: traces.append(None) or x + WEIGHT)
    for _ in range(2):
        logger.log.clear()
        traced(eg.asarray(1.0, device=pair)).numpy()
        eventually(lambda: eg.devices() and not pair._usage.is_cached)
    assert (len(traces), logger.log.count("copy_in")) == (1, 1)
