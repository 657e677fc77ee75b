"""Threads and tasks drive shared executors, and each is held to a sequential model of its own.

That one model can predict every outcome is itself the promise: timing changes nothing.
"""

import asyncio
import math
import os
import threading
from contextlib import nullcontext

import attrs
import pytest
import trio
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import eagerly as eg

SUBMITS = ["function", "coroutine", "op", "failing function", "failing op", "join", "cancel"]
OTHERS = ["read", "read", "sync", "after", "poll"]
steps = st.tuples(
    st.sampled_from(SUBMITS * 2 + OTHERS), st.integers(0, 1), st.none() | st.integers(0, 3)
)
scripts = st.tuples(st.lists(steps, min_size=8, max_size=25), st.none() | st.integers(0, 60))
configurations = st.tuples(st.sampled_from([1, 2, 5, 1024]), st.sampled_from(["abort", "continue"]))


@attrs.define(eq=False)
class Fault:
    """The model's failure. Its label is in the real exception's message."""

    kind: type
    label: str = ""
    cause: "Fault | None" = None
    delivered: bool = False
    index: int = 0  # of the step that it began with
    aborts: bool = False  # the executor of that step does

    def matches(self, error):
        return type(error) is self.kind and self.label in str(error)


@attrs.define
class Stream:
    """What one client has done on one executor."""

    aborts: bool
    expected_effects: list = attrs.Factory(list)
    effects: list = attrs.Factory(list)
    cancelled: list = attrs.Factory(list)  # for each node
    entered: dict = attrs.Factory(dict)  # faults, to the index of their first node

    @property
    def owed(self):
        return [fault for fault in self.entered if not fault.delivered]


class World:
    def __init__(self, configurations, clients):
        self.configurations = configurations
        self.executors = [eg.Executor(in_flight_limit=n, on_error=e) for n, e in configurations]
        self.may_close = all(on_error == "abort" for _, on_error in configurations)
        self.closing, self.closed = set(), set()
        self.peaks = [[], []]
        self.finish_line = threading.Barrier(clients)

    def observe(self, where):
        self.peaks[where].append(self.executors[where].statistics().in_flight)


class Client:
    def __init__(self, world, number, script, in_task):
        self.world, self.in_task = world, in_task
        self.steps, self.close_at = script
        self.first_label = 1000 * (number + 1)
        self.streams = [Stream(on_error == "abort") for _, on_error in world.configurations]
        self.handles = []  # each with its value or its fault
        self.joined = {}  # by a handle's id, all the faults that have led to it
        self.superseded = []  # faults that have yet to be raised

    async def run(self):
        try:
            for index, (action, where, pick) in enumerate(self.steps):
                if index == self.close_at and self.world.may_close:
                    await self.close(where)
                if action in SUBMITS:
                    await self.submit(action, where, pick, self.first_label + index)
                else:
                    await getattr(self, action)(where, pick)
                self.world.observe(where)
            for where, stream in enumerate(self.streams):
                await self.sync(where)
                assert stream.effects == stream.expected_effects
            for pick in range(len(self.handles)):
                await self.read(0, pick)
            for where in range(2):
                await self.sync(where)
        finally:  # a client that has ended would have its failures adopted
            await self.wait(eg.Executor().submit(self.world.finish_line.wait, 60))

    async def wait(self, handle):
        return await handle if self.in_task else handle.result()

    def recent(self, pick, kind=eg.Handle):
        fitting = [pair for pair in reversed(self.handles) if isinstance(pair[0], kind)]
        return fitting[pick % len(fitting)] if fitting and pick is not None else None

    def catch(self, faults, raised=None):
        """Whatever was submitted after these, and fails, no longer comes out on its own."""
        owed = [fault for stream in self.streams for fault in stream.owed]
        since = min((fault.index for fault in faults if fault in owed), default=math.inf)
        if raised in self.superseded:
            self.superseded.remove(raised)
            since = min(since, raised.index)
        for fault in faults:
            fault.delivered = True
        for fault in owed:
            if fault.aborts and fault.index > since and not fault.delivered:
                fault.delivered = True
                self.superseded.append(fault)

    def queue(self, action, where, label, operand):
        def function(value):
            self.world.observe(where)
            self.streams[where].effects.append(label)
            if action == "failing function":
                raise KeyError(label)
            return value + 1

        async def coroutine(value):
            await (asyncio if self.in_task == "asyncio" else trio).sleep(0)
            return function(value)

        if action == "join":
            return operand[1] + operand[0]
        if action == "op":
            return operand + 1
        if action == "failing op":
            return eg.take(eg.asarray([0]), eg.asarray([label]))
        work = coroutine if action == "coroutine" else function
        return self.world.executors[where].submit(work, operand)

    async def submit(self, action, where, pick, label):
        executor, stream = self.world.executors[where], self.streams[where]
        limit, on_error = self.world.configurations[where]
        is_effect = "op" not in action and action != "join"
        blame = stream.owed[:1] if on_error == "abort" else []
        source = None if action in ("failing op", "cancel") else pick
        operand = self.recent(source, eg.Handle if is_effect else eg.Tensor)
        operand, outcome = operand or (eg.asarray([0]), 0)
        joined = self.joined.get(id(operand), [])
        if action == "join":
            other, its = self.recent(0, eg.Tensor) or (eg.asarray([0]), 0)
            operand, joined = (operand, other), [*joined, *self.joined.get(id(other), [])]
            outcome = min(joined, key=lambda fault: fault.index) if joined else outcome + its - 1
        since = stream.cancelled[stream.entered[blame[0]] :] if blame else []
        was_closed = where in self.world.closed
        try:
            async with executor.scope(reserve=1) if self.in_task else nullcontext():
                with executor.scope(block=not self.in_task):
                    handle = self.queue(action, where, label, operand)
        except eg.ClosedError:
            assert where in self.world.closing
            return
        except (LookupError, eg.AbortedError) as error:
            assert len(since) >= limit
            assert blame[0].matches(error)
            self.catch(blame)
            return
        assert not was_closed
        assert since.count(False) < limit

        cancelled = action == "cancel" and handle.cancel()
        if cancelled:
            outcome = Fault(eg.CancelledError)
        elif isinstance(outcome, Fault):
            if is_effect and (outcome.cause or outcome).delivered:
                outcome = Fault(outcome.kind, outcome.label, index=label, aborts=stream.aborts)
        elif is_effect and blame:
            outcome = Fault(eg.AbortedError, cause=blame[0])
        else:
            stream.expected_effects += [label] * is_effect
            kind = KeyError if is_effect else IndexError
            fault = Fault(kind, str(label), index=label, aborts=stream.aborts)
            outcome = fault if "failing" in action else outcome + 1
        if isinstance(outcome, Fault):
            self.joined[id(handle)] = [outcome, *([] if cancelled else joined)]
        if isinstance(outcome, Fault) and outcome.kind is not eg.CancelledError:
            stream.entered.setdefault(outcome.cause or outcome, len(stream.cancelled))
        stream.cancelled.append(cancelled)
        self.handles.append((handle, outcome))

    async def read(self, where, pick):
        if self.handles:
            handle, outcome = self.recent(pick or 0)
            if isinstance(outcome, Fault):
                with pytest.raises(outcome.kind, check=outcome.matches):
                    await self.wait(handle)
                self.catch([x for x in self.joined[id(handle)] if x.cause is None], outcome)
            else:
                assert await self.wait(handle) == outcome

    async def poll(self, where, pick):
        try:
            eg.wait([handle for handle, _ in self.handles[-3:]], timeout=0)
        except TimeoutError:
            assert self.handles
        except eg.DeadlockError:
            assert self.in_task

    async def after(self, where, pick):
        other = self.recent(pick) or [self.world.executors[1 - where]]
        try:
            self.world.executors[where].after(other[0])
        except eg.ClosedError:
            assert where in self.world.closing

    async def sync(self, where, pick=None):
        executor = self.world.executors[where]
        assert await self.settle(where, executor.drain, executor.sync) is None
        assert executor.status.ok

    async def close(self, where):
        executor = self.world.executors[where]
        self.world.closing.add(where)
        if (adopted := await self.settle(where, executor.aclose, executor.close)) is not None:
            assert not self.first_label <= label_of(adopted) < self.first_label + 1000
        self.world.closed.add(where)
        assert executor.statistics().in_flight == 0

    async def settle(self, where, awaited, blocking):
        """Check that a wait for everything raises what is owed. Returns what else it raised."""
        owed, error = self.streams[where].owed, None
        try:
            await awaited() if self.in_task else blocking()
        except (LookupError, eg.AbortedError) as raised:
            error = raised
        self.catch(owed)
        assert not owed or owed[0].matches(error)
        return None if owed else error


def label_of(error):
    words = str(error).split()
    return next((int(word) for word in words if word.isdigit() and len(word) == 4), 0)


def on_thread(client):
    with pytest.raises(StopIteration):
        client.run().send(None)


async def under_trio(clients):
    async with trio.open_nursery() as nursery:
        for client in clients:
            nursery.start_soon(client.run)


async def under_asyncio(clients):
    await asyncio.gather(*(client.run() for client in clients))


@pytest.mark.usefixtures("short_switch_interval")
@settings(
    max_examples=int(os.environ.get("EAGERLY_MODEL_EXAMPLES", "50")),
    phases=[Phase.generate],  # a race does not shrink
)
@given(st.tuples(configurations, configurations), st.lists(scripts, min_size=6, max_size=6))
def test_concurrent_clients_each_see_a_sequential_executor(background, configurations, scripts):
    world = World(configurations, len(scripts))
    homes = [None, None, "trio", "trio", "asyncio", "asyncio"]
    clients = [Client(world, n, *pair) for n, pair in enumerate(zip(scripts, homes, strict=True))]
    threads = [background(on_thread, client) for client in clients[:2]]
    threads.append(background(trio.run, under_trio, clients[2:4]))
    threads.append(background(asyncio.run, under_asyncio(clients[4:])))
    for thread in threads:
        thread.result()
    for executor, peaks, (limit, _) in zip(
        world.executors, world.peaks, configurations, strict=True
    ):
        executor.close()
        assert max(peaks, default=0) <= limit
        assert (executor.statistics().waiting_for_room, executor._queue.reserved) == (0, 0)
