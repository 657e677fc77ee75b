"""Where ops run, what the policy allows, and what a custom device sees."""

import os
import threading
import weakref

import numpy as np
import pytest
import trio

import eagerly as eg
from eagerly._ir._device import serving


def test_an_unknown_device_raises_at_the_call_and_lists_the_known_ones(logger):
    for call in (eg.device, eg.ones(1).to_device, lambda name: eg.ones(1, device=name)):
        with pytest.raises(ValueError, match=f"no device 'tpu:0'.*cpu:0, cpu:1.*{logger}"):
            call("tpu:0")
    with pytest.raises(TypeError, match="not int"):
        eg.device(1)


def test_the_inspection_api_knows_the_devices_and_the_scope(logger):
    info = eg.__array_namespace_info__()
    assert {"cpu:0", "cpu:1", logger} <= set(info.devices())
    with eg.device(logger):
        assert info.default_device() is logger


def test_a_name_is_registered_once(logger):
    assert eg.register_device(logger) is logger
    with pytest.raises(ValueError, match="already exists"):
        eg.register_device(type(logger)(logger.name))
    with pytest.raises(TypeError, match="subclass Device"):
        eg.register_device(object())


def test_the_innermost_scope_wins_and_belongs_to_its_thread(logger):
    x, seen = eg.ones(2), []
    with eg.device(logger):
        with eg.device("cpu:1"):
            assert (x + x).device == "cpu:1"
        assert (x + x).device is eg.add(1, 2).device is logger
        assert x[:1].device == "cpu:0"
        thread = threading.Thread(target=lambda: seen.append((x + x).device))
        thread.start()
        thread.join()
    assert seen == [(x + x).device] == ["cpu:0"]


def test_a_function_s_result_can_become_a_tensor_in_a_scope(logger):
    with eg.device(logger):
        x = eg.asarray(eg.Executor().submit(list, (1.0, 2.0)), shape=2, dtype=eg.float64)
    assert (x.device, x.tolist()) == (logger, [1, 2])


def test_operands_on_two_custom_devices_are_refused_unless_a_scope_chooses(make_logger):
    a, b = (eg.ones(2, device=make_logger()) for _ in range(2))
    with pytest.raises(ValueError, match=f"two devices, {a.device} and {b.device}"):
        a + b
    with eg.device(b.device):
        assert (a + b).tolist() == [2, 2]


@pytest.fixture(params=["operator", "scope", "assignment", "variable", "traced", "tape"])
def mixing(request):
    """Something that copies its argument from cpu:0 to cpu:1."""
    there = eg.ones(2, device="cpu:1")

    def scope(x):
        with eg.device("cpu:1"):
            return -x

    def tape(x):
        with eg.GradientTape() as recording:
            recording.watch(there)
            return there * x

    return {
        "operator": there.__add__,
        "scope": scope,
        "assignment": lambda x: there.__setitem__(..., x),
        "variable": eg.Variable(there).assign_add,
        "traced": eg.function(lambda x: there + x),
        "tape": tape,
    }[request.param]


def test_the_policy_is_met_at_each_call(mixing):
    floats, integers = eg.ones(2), eg.ones(2, dtype=eg.int32)
    mixing(floats)
    with eg.placement_policy("warn"), pytest.warns(RuntimeWarning, match="is copied") as warned:
        mixing(floats)
    assert [each.filename for each in warned] == [__file__]
    for policy in ("explicit", "silent_for_int32"):
        with eg.placement_policy(policy), pytest.raises(ValueError, match=r"on cpu:1.*on cpu:0"):
            mixing(floats)
    with eg.placement_policy("silent_for_int32"):
        mixing(integers)
    with pytest.raises(ValueError, match="lenient"), eg.placement_policy("lenient"):
        pass


def test_the_policy_is_that_of_the_client_at_submit(logger, gate):
    shut = gate()
    y = eg.ones(2, device=logger) + eg.ones(2)
    with eg.placement_policy("explicit"):
        shut.open()
        assert y.tolist() == [2, 2]


@pytest.mark.parametrize(
    "source",
    [
        *("x + 1", "2**x", "x**2", "x // 2", "x > 1", "x == 1", "eg.where(x > 1, x, 0.0)"),
        *("eg.clip(x, 0, 1)", "eg.maximum(x, 0)", "eg.mean(x)", "eg.var(x)", "eg.tril(x)"),
        *("x.__setitem__(0, 1.0)", "x.__setitem__(x > 1, 0)", "x.__iadd__(1)", "x[x > 1]"),
        *("eg.Variable(x).assign(0.0)", "eg.Variable(x).assign_add(1)", "eg.full_like(x, 2)"),
        *("eg.nn.softmax(x)", "eg.nn.gelu(x)", "eg.linalg.vector_norm(x)", "eg.linalg.pinv(x)"),
        *("eg.roll(x, 1)", "eg.diff(x)", "eg.repeat(x, 2)", "eg.tile(x, (2,))", "eg.fft.fft(x)"),
        *("eg.cumulative_sum(x, axis=0, include_initial=True)", "eg.isin(x, 1.0)"),
        *("eg.random.normal(x, 2.0)", "eg.random.permutation(x)", "eg.random.choice(x, 2)"),
        *("eg.nn.layer_norm(x)", "eg.random.bernoulli(x / 9)", "eg.linalg.matrix_power(x, 0)"),
        *("eg.searchsorted(x[0], 1.0)", "eg.linalg.matrix_rank(x)", "eg.round(x)"),
        "eg.jvp(lambda a: eg.nn.gelu(a)[1:] * 2, (x,), (x,))[1]",
        "eg.grad(lambda a: eg.mean(eg.nn.gelu(a[a > 1])))(x)",
    ],
)
def test_an_op_s_own_constants_do_not_count_for_the_policy(logger, source):
    x = eg.asarray([[1.0, 2.0], [3.0, 5.0]], device=logger)
    with eg.placement_policy("explicit"):
        result = eval(source, {"eg": eg, "x": x})
    assert not isinstance(result, eg.Tensor) or result.device is logger
    eg.sync()


def test_nothing_that_is_made_in_a_scope_counts_for_the_policy(logger):
    with eg.device(logger), eg.placement_policy("explicit"):
        x = eg.random.integers(0, 3, 4) + eg.random.choice(3, 4) + np.arange(4)
        assert x[[0, 1]].device is eg.random.uniform(1, 2, 3).device is logger


def test_recomputing_and_custom_gradients_work_in_a_scope(logger):
    @eg.custom_gradient
    def double(x):
        return 2 * x, lambda g: g * eg.asarray([3.0, 3.0])

    x = eg.asarray([1.0, 2.0])
    with eg.device(logger):
        gradient = eg.grad(eg.recompute_grad(lambda x: eg.sum(double(x) * x)))(x)
    assert (gradient.device, gradient.tolist()) == ("cpu:0", [5, 10])


@pytest.mark.parametrize("scoped", [False, True])
def test_an_implicit_copy_is_made_once(logger, scoped):
    x, weight = eg.ones(2, device=logger), eg.Variable([1.0, 2.0])
    eg.sync()
    logger.log.clear()
    with eg.device(logger) if scoped else eg.placement_policy("silent"):
        for _ in range(3):
            y = x * weight
            eg.sync()
    assert y.tolist() == y.tolist() == [1, 2]
    assert (logger.log.count("copy_in"), logger.log.count("copy_out")) == (1, 1)


def test_a_device_that_keeps_the_array_it_is_given_does_not_pin_it(logger):
    boxed = type(logger.copy_in(np.ones(1)))
    logger.copy_in, host, freed = boxed, eg.ones(2), threading.Event()
    assert (eg.ones(2, device=logger) + host).tolist() == [2, 2]
    weakref.finalize(host._current(), freed.set)
    del host
    assert freed.wait(30)


def spy(device, method, before):
    original = getattr(device, method)

    def call(*arguments):
        before(*arguments)
        return original(*arguments)

    setattr(device, method, call)


def test_queued_ops_reach_a_device_as_one_program_and_never_on_the_caller(logger, gate):
    x, runs = eg.ones(2, device=logger), []
    eg.sync()
    spy(logger, "run", lambda program, _: runs.append((program, threading.current_thread())))
    shut = gate()
    y = eg.exp(x + x) * x
    shut.open()
    y.numpy()
    ((program, thread),) = runs
    assert [call.op.name for call, _ in program.instructions] == ["add", "exp", "multiply"]
    assert (program.outputs, thread is threading.current_thread()) == ((2,), False)


def test_a_traced_function_in_a_scope_reaches_the_device_as_one_program(logger):
    a, b, runs = eg.ones((2, 2)), eg.ones((2, 2)), []
    spy(logger, "run", lambda program, _: runs.append(program))
    traced = eg.function(lambda x: eg.tanh(x @ a + eg.asarray([1.0, 2.0])) @ b)
    with eg.device(logger):
        traced(a).numpy()
        logger.log.clear()
        traced(a).numpy()
    assert len(runs) == 2
    assert "copy_in" not in logger.log


def test_independent_parts_of_a_traced_function_run_at_once(make_logger):
    devices, barrier = [make_logger(), make_logger()], threading.Barrier(2, timeout=30)
    for device in devices:
        spy(device, "run", lambda *_: barrier.wait())

    @eg.function
    def twice(x):
        for _ in range(2):
            left, right = (x.to_device(device) for device in devices)
            x = (left + 1).to_device("cpu:0") + (right * 3).to_device("cpu:0")
        return x

    assert twice(eg.ones(2)).tolist() == [21, 21]


@pytest.mark.parametrize(("indices", "writes"), [((7, 0), 1), ((0, 8), 2), ((7, 8), 1)])
def test_parts_that_run_at_once_fail_as_they_would_in_order(make_logger, indices, writes):
    devices, ran = [make_logger(), make_logger()], []
    counts = [eg.Variable(eg.zeros((), device=device)) for device in devices]
    note = eg.define_op(lambda x: ran.append(None) or x, rule=lambda x: (x.shape, x.dtype))

    @eg.function
    def pick(x, first, second):
        one = eg.sum(x.to_device(devices[1])) / 2  # so that the first write comes in a later wave
        picked = []
        for device, count, index in zip(devices, counts, (first, second), strict=True):
            with eg.device(device):
                count.assign_add(one)
                picked.append(eg.take(x + 1, index))
        return picked, note(x)

    pick(eg.ones(2), *(eg.asarray([index]) for index in indices))
    with pytest.raises(IndexError, match=str(indices[0] or indices[1])):
        eg.sync()
    assert ([float(count) for count in counts], ran) == ([1, writes - 1], [])


def test_a_failed_program_fails_only_the_op_to_blame(logger, gate):
    def refuse_exp(program, inputs):
        if any(call.op.name == "exp" for call, _ in program.instructions):
            raise MemoryError("no room")

    x = eg.ones(2, device=logger)
    spy(logger, "run", refuse_exp)
    shut = gate()
    before, bad, after = x + 1, eg.exp(x), x + 2
    shut.open()
    with pytest.raises(MemoryError):
        eg.sync()
    assert (before.tolist(), after.tolist(), bad.status.op) == ([2, 2], [3, 3], "exp")


def test_a_failed_traced_call_pins_no_operand(logger):
    x, freed = eg.ones(2, device=logger), threading.Event()
    failed = eg.function(lambda a, index: eg.take(a + 1, index))(x, eg.asarray([9]))
    with pytest.raises(IndexError):
        failed.numpy()
    weakref.finalize(x._current().buffer, freed.set)
    del x
    assert freed.wait(30)


def test_a_device_that_gives_the_wrong_thing_fails_the_read(logger):
    logger.copy_out = lambda buffer: np.zeros(3)
    with pytest.raises(TypeError, match=rf"{logger} gave float64\[3\]"):
        eg.ones(2, device=logger).numpy()


def test_a_slow_copy_out_blocks_no_loop_timeout_or_repr(logger):
    x, released = eg.ones(2, device=logger), threading.Event()
    spy(logger, "copy_out", lambda _: released.wait(30))
    eg.sync()
    assert repr(x) == f"<Tensor float64[2] on {logger} done>"
    with pytest.raises(TimeoutError):
        x.numpy(timeout=0.001)

    async def main():
        with trio.move_on_after(0.001) as waiting:
            await x
        assert waiting.cancelled_caught
        released.set()
        return await x

    assert trio.run(main).tolist() == [1, 1]


def test_blocked_devices_leave_the_cores_to_other_executors(logger):
    count, x = os.cpu_count() + 1, eg.ones(2**18, device=logger)
    eg.sync()
    barrier = threading.Barrier(count + 1, timeout=30)
    spy(logger, "run", lambda *_: (barrier.wait(), barrier.wait()))
    results = []
    for _ in range(count):
        with eg.Executor().scope():
            results.append(eg.exp(x))
    barrier.wait()
    assert eg.exp(eg.zeros(2**18)).numpy(timeout=30).all()
    barrier.wait()
    eg.wait(results)


def test_sync_drain_and_close_wait_for_work_in_the_background(logger):
    released, served = threading.Event(), []
    logger.in_background = True
    logger.finish = lambda: (served.append(serving.get().name), released.wait(30))
    with eg.Executor("mine") as executor:
        eg.ones(2, device=logger).numpy()
        with pytest.raises(TimeoutError):
            executor.sync(0.05)
        released.set()
        trio.run(executor.drain)
    eg.sync()
    assert len(served) >= 2 and set(served) == {"mine"}


def test_a_graph_cannot_move_a_variable_by_writing_to_it(logger):
    total = eg.Variable([0.0, 0.0])
    graph = eg.function(lambda x: total.assign_add(x) and None).trace(eg.ones(2))
    with pytest.raises(ValueError, match=rf"write a value on {logger} to .*, which is on cpu:0"):
        graph(eg.ones(2, device=logger))
    assert total.tolist() == [0, 0]


def test_a_graph_that_names_a_device_cannot_be_saved(logger, tmp_path):
    graph = eg.function(lambda x: x.to_device(logger)).trace(eg.ones(2))
    with pytest.raises(ValueError, match="'to_device' cannot be stored"):
        graph.save(tmp_path / "graph")


def test_passes_see_a_function_that_spans_devices_once_and_whole(logger):
    seen = []
    traced = eg.function(lambda x: eg.sin(eg.exp(x.to_device(logger)).to_device("cpu:1")))
    with eg.register_pass(lambda graph: seen.append([step.op.name for step in graph.steps])):
        for _ in range(2):
            traced(eg.ones(2)).numpy()
    assert seen == [["to_device", "exp", "to_device", "sin"]]
