"""`cond` and `while_loop`, called eagerly and inside a traced function."""

import threading

import pytest

import eagerly as eg


@pytest.fixture(params=["eager", "traced"])
def wrap(request):
    return eg.function if request.param == "traced" else lambda function: function


def test_cond_runs_only_the_branch_taken(wrap):
    @wrap
    def pick(x, index):
        return eg.cond(index < 3, lambda: {"y": eg.take(x, index)}, lambda: {"y": -x[0]})

    x = eg.asarray([1.0, 2.0, 3.0])
    assert [pick(x, eg.asarray(i))["y"].item() for i in (2, 7)] == [3, -1]


def test_cond_passes_operands_and_nests(wrap):
    @wrap
    def sign(x):
        return eg.cond(x > 0, eg.sign, lambda y: eg.cond(y < 0, lambda: y / -y, lambda: y), x)

    assert [sign(eg.asarray(x)).item() for x in (5.0, -3.0, 0.0)] == [1, -1, 0]


def test_dicts_are_matched_by_key(wrap):
    pick = wrap(lambda flag: eg.cond(flag, lambda: {"a": 1, "b": 2}, lambda: {"b": 4, "a": 3}))
    assert {key: x.item() for key, x in pick(eg.asarray(False)).items()} == {"a": 3, "b": 4}


def test_a_python_predicate_calls_one_function():
    assert eg.cond(False, pytest.fail, lambda: "no") == "no"


def test_neither_waits_for_its_predicate(wrap):
    gate, count = threading.Event(), eg.Variable(0)

    @wrap
    def run(n):
        eg.cond(n > 0, lambda: count.assign_add(1), lambda: None)
        return eg.while_loop(lambda i: i < n, lambda i: i + 2, 0)

    with eg.Executor() as executor:
        try:
            n = eg.asarray(executor.submit(lambda: gate.wait() and 5), shape=(), dtype=eg.int64)
            result = run(n)
            assert not result.done()
        finally:
            gate.set()
        assert (result.item(), count.item()) == (6, 1)


def test_branches_write_to_variables_in_order(wrap):
    a, b = eg.Variable(1.0), eg.Variable(10.0)

    def double():
        a.assign(a * 2)
        return a + 0

    def decrement():
        b.assign_sub(a)
        return b + 0

    @wrap
    def run(flag):
        a.assign_add(1)
        return eg.cond(flag, double, decrement), a + b

    assert [x.item() for x in run(eg.asarray(True))] == [4, 14]
    assert [x.item() for x in run(eg.asarray(False))] == [5, 10]


def test_a_loop_carries_state_and_variables(wrap):
    steps = eg.Variable(0)

    def body(n, state):
        steps.assign_add(1)
        state["peak"] = eg.maximum(state["peak"], n)
        return eg.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), state

    @wrap
    def collatz(n):
        return eg.while_loop(lambda n, _: (n != 1) & (steps < 1000), body, (n, {"peak": n}))

    end, state = collatz(eg.asarray(27))
    assert (end.item(), state["peak"].item(), steps.item()) == (1, 9232, 111)
    assert collatz(eg.asarray(1))[1]["peak"].item() == 1


def test_a_body_may_assign_to_its_state_and_leaves_the_first_alone(wrap):
    def body(i, x):
        x[i] = i
        i += 1
        return i, x

    first = eg.zeros((3, 2)).T[0]
    _, last = wrap(lambda x: eg.while_loop(lambda i, _: i < 3, body, [0, x]))(first)
    assert (first.tolist(), last.tolist()) == ([0, 0, 0], [0, 1, 2])


def test_each_turn_draws_afresh(wrap):
    generator = eg.random.default_rng(0)

    def body(i, x):
        x[i] = generator.random()
        return i + 1, x

    run = wrap(lambda: eg.while_loop(lambda i, _: i < 20, body, (0, eg.zeros(20)))[1])
    assert len(set(run().tolist() + run().tolist())) == 40


def test_a_users_op_runs_in_a_branch_on_a_worker(wrap):
    threads = []

    def note(x):
        threads.append(threading.current_thread())
        return x

    op = eg.define_op(note)
    assert wrap(lambda x: eg.cond(x > 0, op, eg.negative, x))(eg.asarray(2.0)).item() == 2
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


def test_a_failure_in_a_branch_names_its_line(wrap):
    def fails():
        return eg.take(eg.arange(3), eg.asarray(5))

    result = wrap(lambda flag: eg.cond(flag, fails, lambda: 0))(eg.asarray(True))
    with pytest.raises(IndexError) as caught:
        result.item()
    assert caught.value.__notes__[0].endswith(f"{__file__}:{fails.__code__.co_firstlineno + 1}")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: eg.cond(x > 0, lambda: x, lambda: x), "one boolean"),
        (lambda x: eg.cond(x[0], lambda: x, lambda: x), "one boolean"),
        (lambda x: eg.cond(x[0] > 0, lambda: x, lambda: x[1:]), r"gives float64\[2\]"),
        (lambda x: eg.cond(x[0] > 0, lambda: x, lambda: {"x": x}), "and the other"),
        (lambda x: eg.cond(x[0] > 0, lambda: x.__iadd__(1), lambda: x), "from outside a branch"),
        (lambda x: eg.while_loop(lambda y: y[0] < 1, lambda y: y[1:], x), "but gives"),
        (lambda x: eg.while_loop(lambda y: y < 1, lambda y: y + 0.5, 0), "but gives"),
    ],
)
def test_mistakes_raise_at_the_call(wrap, mistake, message):
    with pytest.raises(TypeError, match=message):
        wrap(mistake)(eg.zeros(2))
