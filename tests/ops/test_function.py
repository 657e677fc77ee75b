"""`function`: what is traced and when, variables, random draws, and errors."""

import collections
import dataclasses
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagerly as eg
from eagerly._ir._op import registry
from eagerly.ops._tracing._function import MAX_TRACES


@pytest.fixture(params=["eager", "traced"])
def wrap(request):
    return eg.function if request.param == "traced" else lambda function: function


def counted(function):
    """The traced function, and a list with an item for each run of its Python code."""
    runs = []

    def run(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return eg.function(run), runs


def line(function, offset):
    return f"{__file__}:{function.python_function.__code__.co_firstlineno + offset}"


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def test_arguments_and_results_nest():
    @eg.function
    def mix(pair, *, extra):
        return {
            "sum": Pair(pair.left + extra["a"][0], None),
            "box": Box(pair.right.content),
            3: "s",
        }

    for n in 1, 2:
        result = mix(Pair(np.full(2, n), Box(eg.asarray(n))), extra={"a": [eg.asarray(10)]})
        assert (result["sum"].left.tolist(), result["sum"].right) == ([10 + n] * 2, None)
        assert (result["box"].content.item(), result[3]) == (n, "s")


def test_a_call_is_one_node_even_with_room_for_one(gate):
    a, b = eg.Variable(1), eg.Variable(2)

    @eg.function
    def swap():
        old = eg.asarray(a)
        a.assign(b)
        b.assign(old)
        return a * 10, b * 10

    with eg.Executor(in_flight_limit=2) as executor:
        shut = gate(executor)
        results = swap()
        assert executor.statistics().in_flight == 2
        shut.open()
        assert [x.item() for x in (*results, a, b)] == [20, 10, 2, 1]


def test_traces_are_keyed_on_specs_and_python_values():
    traced, runs = counted(lambda x: None)
    different = [1, 1.0, True, 0.0, -0.0, float("nan"), "1", None, (1,), [1], (1.0,), {"a": 1}]
    different += [np.float32(1), eg.ones(2), eg.ones(3), eg.ones(2, dtype="f4"), Box(1), Box(True)]
    for argument in different * 2:
        traced(argument)
    traced(np.zeros(2))
    traced(float("nan"))
    assert len(runs) == len(different)


def test_the_cache_is_capped_and_the_registry_left_alone():
    traced, runs = counted(lambda n: eg.asarray(n) + 1)
    ops = len(registry)
    with pytest.warns(RuntimeWarning, match="keeps being traced"):
        for n in [*range(MAX_TRACES + 1), MAX_TRACES, 0]:
            assert traced(n).item() == n + 1
    assert (len(runs), len(registry)) == (MAX_TRACES + 2, ops)


def test_each_instance_has_its_own_traces_which_do_not_keep_it_alive():
    @dataclasses.dataclass
    class Counter:
        total: eg.Variable

        @eg.function
        def add(self, x):
            self.total.assign_add(x)

    first, second = Counter(eg.Variable(0)), Counter(eg.Variable(100))
    for counter in first, second, first:
        counter.add(eg.asarray(1))
    assert (first.total.item(), second.total.item()) == (2, 101)
    instance, variable = weakref.ref(first), weakref.ref(first.total)
    del first, counter
    gc.collect()
    assert (instance(), variable()) == (None, None)


def test_a_dropped_function_frees_what_it_captured():
    def use():
        big = eg.asarray(np.ones(10_000))
        traced = eg.function(lambda x: eg.cond(x > 0, lambda: eg.sum(big * x), lambda: x))
        assert eg.grad(traced)(eg.asarray(1.0)).item() == 10_000
        return weakref.ref(big.numpy().base)

    array = use()
    gc.collect()
    assert array() is None


def test_functions_nest():
    v = eg.Variable(0)
    inner = eg.function(lambda x: (v.assign_add(x), v * 2)[1])
    outer = eg.function(lambda x: inner(x) + inner(x))
    assert [outer(eg.asarray(1)).item() for _ in range(2)] == [6, 14]


def test_a_pending_tensor_is_captured_without_waiting(gate):
    with eg.Executor() as executor:
        shut = gate(executor)
        pending = eg.arange(3) + 1
        result = eg.function(lambda: pending * 2)()
        assert not result.done()
        shut.open()
        assert result.tolist() == [2, 4, 6]


def test_later_assignments_to_a_captured_tensor_are_seen():
    base = eg.zeros(3)
    view = base[1:]
    base[1] = 1
    traced = eg.function(lambda: (base + 0, view + 0))
    for value in 2, 3:
        base[2] = value
        assert [x.tolist() for x in traced()] == [[0, 1, value], [1, value]]
    assert view.tolist() == [1, 3]


def test_results_can_be_assigned_to_without_changing_anything_else():
    x = eg.zeros(2)
    traced = eg.function(lambda x: (x, eg.asarray([1.0, 1.0]), *[x + 1] * 2))
    for _ in range(3):
        results = traced(x)
        assert [each.tolist() for each in results] == [[0, 0], *[[1, 1]] * 3]
        for each in results:
            each[0] = 7
    assert x.tolist() == [0, 0]


def test_a_function_may_assign_to_its_own_tensors(wrap):
    @wrap
    def fill(x):
        own = eg.asarray([1.0, 2.0, 3.0])
        before, tail = own * 1, own[1:]
        own[2] = x
        tail += 1
        return before, own

    assert [x.tolist() for x in fill(eg.asarray(8.0))] == [[1, 2, 3], [1, 3, 9]]


@pytest.mark.parametrize("target", ["x", "x[1:]", "captured", "captured.T"])
def test_assigning_to_a_tensor_of_the_callers_is_refused(target):
    captured = eg.zeros(3)

    @eg.function
    def write(x):
        eval(target, {"x": x, "captured": captured})[0] = 1

    with pytest.raises(TypeError, match=f"{line(write, 2)} assigns to a tensor from outside write"):
        write(eg.zeros(3))
    assert captured.tolist() == [0, 0, 0]


def test_an_update_through_a_mask_keeps_its_shape(wrap):
    @wrap
    def shift(x):
        x = x.copy()
        x[x > 0] -= 1
        x[1:] = x[:-1] * eg.asarray([1, 10])
        return x, eg.grad(lambda y: eg.sum((y * y)[y > 0]))(x)[1:].reshape(2, 1)

    x, gradient = shift(eg.asarray([3.0, 2.0, -1.0]))
    assert (x.tolist(), gradient.tolist()) == ([2, 2, 10], [[4], [20]])


def test_another_variable_is_used_without_another_trace():
    traced, runs = counted(lambda v: (v.assign_add(1), v))
    for v in eg.Variable(1), eg.Variable(5):
        before = v.item()
        write, same = traced(v)
        assert (write.result(), v.item()) == (before + 1, before + 1)
        assert same is v
    assert len(runs) == 1


def test_one_variable_under_several_names(wrap):
    captured, other = eg.Variable(1), eg.Variable(1)

    @wrap
    def bump(a, b):
        a.assign_add(1)
        b *= 2
        captured[...] += 10
        return a + b + captured

    calls = [(other, other), (captured, other), (other, captured), (captured, captured)]
    assert [bump(*pair).item() for pair in calls] == [19, 52, 117, 360]


def test_threads_trace_once_and_lose_no_write():
    a, b = eg.Variable(0), eg.Variable(0)

    def step(x):
        a.assign(a + x)  # not atomic in eager code
        b.assign_sub(x)
        return a + b

    traced, runs = counted(step)
    barrier = threading.Barrier(4)

    def client(index):
        barrier.wait()
        with eg.Executor(in_flight_limit=1 + index, mode="async" if index else "sync"):
            return {x.item() for x in [traced(eg.asarray(1)) for _ in range(300)]}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(client, range(4))) == [{0}] * 4
    assert (a.item(), b.item(), len(runs)) == (1200, -1200, 1)


def test_draws_are_fresh_and_those_of_eager_code():
    def run(wrap):
        generator = eg.random.default_rng(3)

        @wrap
        def draw():
            generator.random()
            own = eg.random.default_rng(4)
            return generator.normal(size=2), generator.integers(1000, size=2), own.random(2)

        return [[x.tolist() for x in draw()] for _ in range(3)]

    traced = run(eg.function)
    assert traced == run(lambda function: function)
    assert traced[0][0] != traced[1][0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: eg.Variable(1.0), "variable cannot be made"),
        (lambda: eg.random.seed(1), "cannot be seeded"),
        (lambda: np.zeros(2), "cannot return a ndarray"),
    ],
)
def test_what_would_happen_only_once_is_refused(mistake, message):
    with pytest.raises(TypeError, match=message):
        eg.function(mistake)()


def test_a_function_that_runs_later_is_refused():
    async def later(x):
        return x

    with pytest.raises(TypeError, match="coroutine or generator"):
        eg.function(later)


def test_an_unhashable_argument_is_refused():
    with pytest.raises(TypeError, match="cannot take a set"):
        eg.function(len)({1})


def test_branching_on_a_traced_value_names_the_line():
    @eg.function
    def branch(x):
        return x if x > 0 else -x

    with pytest.raises(TypeError, match=f"{line(branch, 2)} needs.*eg.cond.*eg.while_loop"):
        branch(eg.asarray(1))
    assert (eg.asarray(1) + 1).item() == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: x.numpy(),
        lambda x: eg.Variable(0.0).assign(x),
        lambda x: eg.function(eg.negative)(x),
        lambda x: eg.function(lambda: -x)(),
    ],
)
def test_a_leaked_tensor_says_where_it_comes_from(use):
    leaked = []

    @eg.function
    def leak(x):
        leaked.append(x * 2)

    leak(eg.asarray(1.0))
    with pytest.raises(TypeError, match=f"{line(leak, 2)}.*used outside that trace"):
        use(leaked[0])


def test_a_failure_names_the_op_and_the_call():
    @eg.function
    def lookup(x, index):
        return eg.take(x * 2, index) + 1

    def call():
        return lookup(eg.ones(3), eg.asarray(5))

    with pytest.raises(IndexError) as caught:
        call().item()
    inner, outer = caught.value.__notes__
    assert inner == f"in take with input shapes (3,), (), traced at {line(lookup, 2)}"
    assert f"submitted at {__file__}:{call.__code__.co_firstlineno + 1}" in outer


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("size", [2, 100_000])
def test_a_failure_leaves_variables_as_eager_code_does(wrap, mode, size):
    eg.warm_up()
    early, both, late = (eg.Variable(eg.zeros(size)) for _ in range(3))

    @wrap
    def step(index):
        early.assign_add(1)
        both.assign_add(1)
        both.assign_add(1)
        eg.take(early, index)
        both.assign_add(10)
        late.assign(5)

    with eg.Executor(mode=mode) as executor:
        with pytest.raises(IndexError):
            step(eg.asarray(size))
            step(eg.asarray(0))  # skipped
            executor.sync()
        assert [v[0].item() for v in (early, both, late)] == [1, 2, 0]
        step(eg.asarray(0))
        assert [v[0].item() for v in (early, both, late)] == [2, 14, 5]


def test_a_variable_raises_until_the_failure_is_delivered(wrap):
    v = eg.Variable(1)
    wrap(lambda index: v.assign(eg.take(eg.arange(3), index)))(eg.asarray(9))
    with pytest.raises(IndexError):
        v.item()
    assert v.item() == 1


def test_floating_point_errors_raise_if_the_caller_asks(wrap):
    v = eg.Variable(0.0)

    @wrap
    def invert(x):
        v.assign_add(1)
        v.assign_add(1 / x)

    with np.errstate(divide="raise"):
        invert(eg.asarray(0.0))
    with pytest.raises(FloatingPointError):
        eg.sync()
    assert v.item() == 1
    invert(eg.asarray(0.0))
    assert v.item() == np.inf


def test_cancelling_a_result_cancels_the_call_and_its_dependents(gate):
    v = eg.Variable(1)
    read = eg.function(lambda: (v.assign(v * 2), v + 1, v + 2)[1:])
    update = eg.function(lambda: v.assign_add(10))
    with eg.Executor() as executor:
        shut = gate(executor)
        first, second = read()
        dependent, _ = second + 1, update()
        assert first.cancel()
        shut.open()
        for each in first, second, dependent:
            with pytest.raises(eg.CancelledError):
                each.item()
        assert v.item() == 11
