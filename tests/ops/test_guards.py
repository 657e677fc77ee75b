"""A traced call gives what the function itself would, whatever has changed since it was traced."""

import copy
import dataclasses
import decimal
import functools
import gc
import itertools
import os
import pickle
import random
import sys
import types
import weakref

import attrs
import numpy as np
import pytest

import eagerly as eg

X = eg.asarray([1.0, 2.0, 4.0])
SCALE = 1
SETTINGS = {"scale": 1, "step": 0}
CONFIG = types.ModuleType("config")


def scaled(x):
    return x * SCALE


traced_helper = eg.function(scaled)


class Layer:
    shared = 1

    def __init__(self, k=1):
        self.k = k

    @property
    def double(self):
        return 2 * self.k

    def __call__(self, x):
        return x * self.k * self.shared

    def act(self, x):
        return x


class Slotted:
    __slots__ = ("k",)


class Model:
    def __init__(self):
        self.k, self.layer, self.layers = 1, Layer(), [Layer(), Layer()]
        self.array, self.tensor, self.table = np.ones(3), eg.ones(3), {"a": [1, 2]}
        self.space, self.slotted, self.flags = types.SimpleNamespace(k=1), Slotted(), {"on"}
        self.slotted.k, self.bound = 1, functools.partial(Layer().__call__)
        self.large = np.ones(30_000)


def sequential(m, x):
    for layer in m.layers:
        x = layer(x)
    return x


def imports(m, x):
    import config

    return x * config.k


CHANGES = {
    "an attribute": (lambda m, x: x * m.k, "m.k = 2"),
    "its type": (lambda m, x: x.astype(int) * m.k, "m.k = 1.0"),
    "a nested one": (lambda m, x: m.layer(x), "m.layer.k = 2"),
    "a property": (lambda m, x: x * m.layer.double, "m.layer.k = 2"),
    "a class's": (lambda m, x: m.layer(x), "patch.setattr(Layer, 'shared', 2)"),
    "a shadowed one": (lambda m, x: m.layer(x), "m.layer.shared = 2"),
    "a method": (lambda m, x: m.layer.act(x), "patch.setattr(Layer, 'act', lambda _, x: -x)"),
    "a shadowed method": (lambda m, x: m.layer.act(x), "m.layer.act = eg.negative"),
    "a slot": (lambda m, x: x * m.slotted.k, "m.slotted.k = 2"),
    "a namespace": (lambda m, x: x * m.space.k, "m.space.k = 2"),
    "a new attribute": (lambda m, x: x * getattr(m, "extra", 1), "m.extra = 2"),
    "by a computed name": (lambda m, x: x * getattr(m, "K".lower()), "m.k = 2"),
    "through vars": (lambda m, x: x * vars(m)["k"], "m.k = 2"),
    "an item's attribute": (sequential, "m.layers[1].k = 2"),
    "a longer list": (sequential, "m.layers.append(Layer(2))"),
    "another order": (lambda m, x: x * m.table["a"][0], "m.table['a'].reverse()"),
    "a set": (lambda m, x: x * ("on" in m.flags), "m.flags.clear()"),
    "a partial": (lambda m, x: m.bound(x), "m.bound.func.__self__.k = 2"),
    "an array's values": (lambda m, x: x * m.array, "m.array *= 5"),
    "a large array's": (lambda m, x: x * m.large.sum(), "m.large[-1] = 5"),
    "an array's shape": (lambda m, x: x * m.array.shape[0], "m.array = np.ones(4)"),
    "another tensor": (lambda m, x: x * m.tensor, "m.tensor = m.tensor + 1"),
    "a tensor through NumPy": (lambda m, x: x * np.average(m.tensor), "m.tensor += 4"),
    "a tensor's list": (lambda m, x: x * m.tensor.tolist()[0], "m.tensor[0] = 4"),
    "a helper's global": (lambda m, x: scaled(x), "patch.setitem(globals(), 'SCALE', 2)"),
    "under grad": (lambda m, x: eg.grad(lambda y: eg.sum(m.layer(y)))(x), "m.layer.k = 2"),
    "in a traced helper": (
        lambda m, x: traced_helper(x),
        "patch.setitem(globals(), 'SCALE', 2)",
    ),
    "in a branch": (lambda m, x: eg.cond(x[0] > 0, m.layer, eg.negative, x), "m.layer.k = 2"),
    "a global's item": (lambda m, x: x * SETTINGS["scale"], "patch.setitem(SETTINGS, 'scale', 2)"),
    "a module's": (lambda m, x: x * CONFIG.k, "CONFIG.k = 2"),
    "an imported module's": (imports, "CONFIG.k = 2"),
    "the environment": (lambda m, x: x * int(os.environ.get("K", "1")), "patch.setenv('K', '2')"),
}


@pytest.mark.parametrize("relaxed", [False, True])
@pytest.mark.parametrize(("function", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_to_what_a_trace_read_is_seen(function, change, relaxed, monkeypatch):
    model, traced, CONFIG.k = Model(), eg.function(function, relax_shapes=relaxed), 1
    monkeypatch.setitem(sys.modules, "config", CONFIG)
    before, graph = traced(model, X).numpy(), traced.trace(model, X)
    assert traced.trace(model, X) is graph
    exec(change, globals(), {"m": model, "patch": monkeypatch})
    after, expected = traced(model, X).numpy(), function(model, X).numpy()
    assert after.tobytes() == expected.tobytes() != before.tobytes()


def test_a_cell_is_seen_and_an_earlier_state_keeps_its_trace():
    runs, k = [], 0.0

    @eg.function
    def f(x):
        runs.append(None)
        return 1 / (x * k)

    for k in [0.0, -0.0, 0.0, -0.0]:
        assert f(X)[0].item() == np.copysign(np.inf, k)
    assert len(runs) == 2


def test_what_a_function_does_not_read_is_free_to_change(monkeypatch):
    model, calls = Model(), 0

    @eg.function
    def f(x):
        nonlocal calls
        calls += 1
        model.layers.append(None)
        return x * SETTINGS["scale"] * len(model.large) * getattr(model, "k", 1) * model.tensor

    for step in range(3):
        monkeypatch.setitem(SETTINGS, "step", step)
        model.loss, model.k, model.large[0] = step, int("1"), step
        model.tensor[0] = step
        assert f(X)[0].item() == 30_000 * step
    assert calls == 1


def test_a_dataclass_passes_the_attributes_that_are_no_fields():
    @dataclasses.dataclass
    class Arrow:
        v: eg.Tensor

        def __post_init__(self):
            self.length, self.notes = eg.linalg.vector_norm(self.v), set()

    unit = eg.function(lambda a: a.v / a.length)
    for v in [3.0, 4.0], [6.0, 8.0]:
        assert unit(Arrow(eg.asarray(v))).tolist() == [0.6, 0.8]


def test_arguments_that_are_equal_or_hash_alike_are_told_apart():
    @attrs.define(unsafe_hash=True)
    class Options:
        k: int

    options, f = Options(-1), eg.function(lambda x, options: x.astype(int) * options.k)
    assert f(X, options)[0].item() == -1
    options.k = -2
    assert f(X, options)[0].item() == -2
    assert f(X, Options(-2.0)).dtype == eg.float64
    shown = eg.function(repr)
    for pair in [
        (frozenset({1}), frozenset({1.0})),
        ({1: 0}, {1.0: 0}),
        map(decimal.Decimal, ["1", "1.0"]),
    ]:
        for value in pair:
            assert shown(value) == repr(value)


@pytest.mark.parametrize("start", [0, 0.0])
def test_a_function_that_changes_what_it_reads_runs_each_time(start):
    class Counter:
        @eg.function
        def count(self):
            self.n = self.n + 1
            return eg.asarray(self.n)

    counter = Counter()
    for _ in range(2):
        counter.n = start
        assert [counter.count().item() for _ in range(3)] == [1, 2, 3]


def test_a_tensor_that_is_kept_in_an_attribute_raises_and_is_not_stale():
    model = Model()

    @eg.function
    def step():
        model.tensor = model.tensor + 1
        return model.tensor

    step()
    with pytest.raises(TypeError, match="assign it to a variable"):
        step()


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng=np.random.default_rng(0): rng.normal(),  # noqa: B008
        lambda normal=np.random.default_rng(0).normal: normal(),  # noqa: B008
        lambda: np.random.rand(),
        lambda: np.random.default_rng().normal(),
        lambda: random.random(),
        lambda items=itertools.count(): next(items),  # noqa: B008
        lambda stack=list(range(9)): stack.pop(),
    ],
)
def test_other_libraries_draws_and_items_are_fresh_on_each_call(draw):
    f = eg.function(lambda x: x + draw())
    assert len({f(X)[0].item() for _ in range(3)}) == 3
    with pytest.raises(TypeError, match="not for each turn"):
        eg.while_loop(lambda x: x < 0, lambda x: x + draw(), 0.0)


def test_a_change_to_a_container_among_the_arguments_is_made_on_each_call():
    @eg.function
    def step(state, log):
        state["w"] = state["w"] + state.pop("delta")
        log.append(eg.sum(state["w"]))

    for n in 1, 2:
        state, log = {"w": X * n, "delta": X}, []
        step(state, log)
        assert (list(state), state["w"][0].item(), log[0].item()) == (["w"], n + 1, 7 * (n + 1))


@pytest.mark.parametrize("result", [lambda self: self, lambda self: [self.child]])
def test_a_trace_keeps_nothing_alive_that_it_returned(result):
    class Owner:
        @eg.function
        def get(self, x):
            return result(self), x * self.child.k

    owner = Owner()
    owner.child = Layer()
    owner.child.parent, reference = owner, weakref.ref(owner)
    assert owner.get(X)[0] == owner.get(X)[0] == result(owner)
    del owner
    gc.collect()
    assert reference() is None


def test_a_function_that_keeps_tracing_warns_once_and_says_why():
    model = Model()
    by_argument, by_attribute = (
        eg.function(lambda x, rate: x * rate),
        eg.function(lambda x: x * model.k),
    )
    with pytest.warns(RuntimeWarning) as caught:
        for model.k in range(40):
            by_argument(X, 0.1 * model.k), by_attribute(X)
    assert ["`rate`" in str(caught[0].message), "`model.k`" in str(caught[1].message)] == [True] * 2
    assert (len(caught), caught[0].filename) == (2, __file__)


@eg.function
def top_level(x):
    return x + 1


class Holder:
    def __init__(self):
        self.w = eg.Variable(2.0)
        self.step, self.method = eg.function(self._step, relax_shapes=True), self.traced

    def _step(self, x):
        return x * self.w

    @eg.function
    def traced(self, x):
        return x - self.w


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_traced_functions_and_models_that_hold_them_are_pickled(clone):
    model = Holder()
    top_level(X), model.step(X), model.method(X)
    assert clone(top_level) is top_level
    assert clone(eg.function(scaled))(X).tolist() == X.tolist()
    twin = clone(model)
    twin.w.assign(3)
    assert [f(X)[0].item() for f in (twin.step, twin.method, model.step)] == [3, -2, 2]


def test_reading_one_field_of_a_record_does_not_watch_the_others():
    @dataclasses.dataclass
    class Config:
        rate: float
        data: np.ndarray

    config, traces = Config(2.0, np.zeros(3)), []
    scale = eg.function(lambda x: traces.append(1) or x * config.rate)
    x = eg.asarray(1.0)
    scale(x)
    config.data[0] = 1
    assert scale(x).item() == 2 and len(traces) == 1
    config.rate = 3.0
    assert scale(x).item() == 3


def test_a_descriptor_and_an_object_found_by_reflection_are_followed():
    settings = {"scale": 1.0}

    class Lazy:
        def __get__(self, instance, owner):
            return settings["scale"]

    class Layer:
        width = 1

        def __call__(self, x):
            return x * settings["scale"]

    class Model:
        scale = Lazy()

    model = Model()
    model.first = Layer()
    by_descriptor = eg.function(lambda x: x * model.scale.real)
    by_reflection = eg.function(lambda x: vars(model)["fir" + "st"](x) * model.first.width)
    for settings["scale"] in 1.0, 2.0:
        assert by_descriptor(eg.asarray(1.0)) == by_reflection(eg.asarray(1.0)) == settings["scale"]
