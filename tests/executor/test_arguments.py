"""Containers of arrays that submitted functions share as state."""

import collections
import dataclasses
import functools
import os
import threading

import numpy as np
import pytest

import eagerly as eg


@dataclasses.dataclass
class State:
    total: np.ndarray
    steps: int = 0


def step_dict(state):
    state["total"] = state.get("total", 0) + np.ones(2)
    state["steps"] = state.get("steps", 0) + 1


def step_list(state):
    state.append(state[-1] + 1)


def step_dataclass(state):
    state.total, state.steps = state.total + 1, state.steps + 1


def step_nested(state):
    state.setdefault("history", [np.zeros(2)]).append(state["history"][-1] + 1)


def step_tensor(state):
    state["steps"] = state.get("steps", 0) + 1
    state["weights"] = eg.asarray([1.0])


def touch_oldest(state):
    state.move_to_end(next(iter(state)))


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def rotate(state):
    state.append(state.pop(0))
    state[0]["seen"] += 1


@pytest.mark.parametrize("pause_every", [1, 3, 100])
@pytest.mark.parametrize(
    ("step", "make"),
    [
        (step_dict, lambda: {"total": np.zeros(2)}),
        (step_dict, dict),
        (step_list, lambda: [np.zeros(2)]),
        (step_dataclass, lambda: State(np.zeros(2))),
        (step_nested, lambda: {"weights": np.zeros(2)}),
        (step_dataclass, lambda: Attributes(total=np.zeros(2), steps=0)),
        (step_tensor, dict),
        (touch_oldest, lambda: collections.OrderedDict.fromkeys("abcdefg", np.zeros(1))),
        (rotate, lambda: [{"x": np.full(2, at), "seen": 0} for at in range(3)]),
    ],
)
def test_calls_see_one_another_s_edits_however_far_the_caller_runs_ahead(
    ex, gate, step, make, pause_every
):
    state, expected, gates = make(), make(), collections.deque([gate(ex)])
    for turn in range(1, 21):
        step(expected)
        ex.submit(step, state)
        if turn % pause_every == 0:  # let all but the latest calls run
            gates.append(LaterGate(ex))
            gates.popleft().open()
            ex.submit(step, state)
            step(expected)
    for each in gates:
        each.open()
    ex.sync()
    assert repr(state) == repr(expected)


class LaterGate:
    def __init__(self, ex):
        self._opened = threading.Event()
        ex.submit(self._opened.wait)
        self.open = self._opened.set


def test_calls_on_several_executors_edit_different_items_of_one_list():
    out, executors = [np.zeros(1)] * 4, [eg.Executor() for _ in range(4)]
    together = threading.Barrier(4)

    def put(out, at):
        together.wait()
        out[at] = at

    eg.wait([each.submit(put, out, at) for at, each in enumerate(executors)])
    assert out == [0, 1, 2, 3]


def test_an_array_that_a_call_moves_is_still_the_caller_s(ex):
    arrays = [np.ones(1), np.zeros(1)]
    first, second = arrays
    ex.submit(list.reverse, arrays).result()
    assert arrays[0] is second and arrays[1] is first


def test_a_container_is_copied_again_once_the_call_that_filled_it_has_ended(ex):
    for _ in range(50):
        state = {}
        ex.submit(step_dict, state).result()
        handle = ex.submit(lambda state: state["total"].flags.writeable, state)
        assert handle.result() is False


RESULTS = []


class Collector:
    def __init__(self, results):
        self.results = results

    def add(self, x):
        self._keep(x)

    def _keep(self, x):
        self.results.append(x)


@pytest.mark.parametrize(
    "adder",
    [
        lambda results: results.append,
        lambda results: lambda x: results.append(x),
        lambda results: lambda x: RESULTS.append(x),
        lambda results: functools.partial(list.append, results),
        lambda results: Collector(results).add,
    ],
)
def test_a_call_sees_what_earlier_ones_add_to_its_list_by_other_ways(ex, gate, adder):
    RESULTS[:] = [np.zeros(1)]
    shut = gate(ex)
    for _ in range(4):
        ex.submit(adder(RESULTS), np.ones(1))
    count = ex.submit(len, RESULTS)
    shut.open()
    assert count.result() == 5


def test_an_array_that_a_call_keeps_is_its_copy_and_not_the_caller_s_buffer(ex):
    log, batch = [np.zeros(1)], {"x": np.zeros(1)}
    for turn in range(1, 4):
        batch["x"][:] = turn
        ex.submit(lambda log, batch: log.append(batch["x"]), log, batch).result()
    assert np.concatenate(log).tolist() == [0, 1, 2, 3]


def test_a_function_may_refill_a_buffer_that_it_submits_itself(ex, gate):
    batch, other = {"x": np.zeros(1)}, eg.Executor()

    def feed():
        handles = []
        for batch["x"][0] in range(3):
            handles.append(other.submit(lambda given: given["x"][0], batch))
        return handles

    shut = gate(other)
    handles = ex.submit(feed).result()
    shut.open()
    assert [each.result() for each in handles] == [0, 1, 2]


def test_a_container_that_is_passed_twice_arrives_as_one(ex):
    model = {"layer": [np.zeros(1)]}
    assert ex.submit(lambda model, layer: model["layer"] is layer, model, model["layer"]).result()


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Named(list):
    def __init__(self, name, items):
        super().__init__(items)
        self.name = name


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Pair(x, 1),
        lambda x: Named("n", [x]),
        lambda x: Frozen({0: x}),
        lambda x: collections.defaultdict(list, {0: x}),
        lambda x: os.terminal_size((x, 1)),
    ],
)
def test_a_subclass_arrives_as_itself_whatever_its_constructor_takes(ex, make):
    given = make(np.ones(1))
    got = ex.submit(lambda x: x, given).result()
    assert type(got) is type(given) and got[0] == 1 and not got[0].flags.writeable
    assert getattr(got, "__dict__", None) == getattr(given, "__dict__", None)


def test_a_view_in_a_container_counts_with_the_array_that_it_keeps_alive(ex, gate):
    shut = gate(ex)
    ex.submit(len, [np.zeros(1_000_000)[:1]])
    assert ex.statistics().in_flight_bytes >= 8_000_000
    shut.open()
