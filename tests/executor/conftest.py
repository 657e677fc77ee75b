"""Fixtures for testing executors: event loops, threads, and scripts run as processes."""

import asyncio
import gc
import threading
import time
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress

import pytest
import trio

import eagerly as eg

PATIENCE = 30


@pytest.fixture
def ex():
    return eg.Executor("ex")


class Trio:
    """With `Asyncio`, just enough to write one test for both."""

    sleep = staticmethod(trio.sleep)
    Event = trio.Event
    run = staticmethod(trio.run)

    @staticmethod
    async def together(*functions):
        async with trio.open_nursery() as nursery:
            for function in functions:
                nursery.start_soon(function)

    @staticmethod
    @asynccontextmanager
    async def cancel_scope():
        with trio.CancelScope() as scope:
            yield scope.cancel


class Asyncio:
    sleep = staticmethod(asyncio.sleep)
    Event = asyncio.Event

    @staticmethod
    def run(function):
        return asyncio.run(function())

    @staticmethod
    async def together(*functions):
        await asyncio.gather(*(function() for function in functions))

    @staticmethod
    @asynccontextmanager
    async def cancel_scope():
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as scope:
                yield lambda: scope.reschedule(0)


@pytest.fixture(params=[Trio, Asyncio], ids=["trio", "asyncio"])
def loop(request):
    """Decorate an async function with `@loop.run` to run it there and then."""
    return request.param


class Background(threading.Thread):
    """A function on a thread of its own, which is a client of its own."""

    def __init__(self, function, *args):
        super().__init__(daemon=True)
        self._function, self._arguments, self._outcome = function, args, Future()
        self.start()

    def run(self):
        try:
            self._outcome.set_result(self._function(*self._arguments))
        except BaseException as error:
            self._outcome.set_exception(error)

    def result(self):
        self.join(PATIENCE)
        assert not self.is_alive()
        return self._outcome.result()


@pytest.fixture
def background():
    return Background


@pytest.fixture
def until():
    """Wait for a state that nothing announces, such as another thread having blocked."""

    def wait(condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.0005)

    return wait


@pytest.fixture
def no_collector():
    """What needs the cycle collector to be freed stays alive."""
    gc.disable()
    yield
    gc.enable()
