"""Blocks that are left out of turn, as generators do."""

import contextvars

import pytest

import eagerly as eg


def held_open(block):
    """Enter `block` in a generator, and give what makes the generator leave it."""

    def generate():
        with block:
            yield

    generator = generate()
    next(generator)
    return generator.close


def test_a_tape_left_out_of_turn_stops_and_the_later_one_goes_on():
    w, first, second = eg.Variable(3.0), eg.GradientTape(), eg.GradientTape()
    leave_first = held_open(first)
    with second:
        leave_first()
        inside = w * w
    outside = eg.Variable(1.0) * 2
    assert second.watched_variables() == (w,) and outside._history is None
    assert first.watched_variables() == ()
    assert float(second.gradient(inside, w)) == 6


def test_a_pause_left_out_of_turn_resumes_its_tape():
    x = eg.asarray(3.0)
    with eg.GradientTape() as tape:
        tape.watch(x)
        resume = held_open(tape.stop_recording())
        with eg.ForwardAccumulator(x, 1.0) as accumulator:
            resume()
            y = x * x
    assert float(tape.gradient(y, x)) == float(accumulator.jvp(y)) == 6


@pytest.mark.parametrize("block", [lambda ex: ex, lambda ex: ex.scope()])
def test_an_executor_left_out_of_turn_leaves_the_later_one_current(block):
    default, first, second = eg.current_executor(), eg.Executor(), eg.Executor()
    leave_first = held_open(block(first))
    with block(second):
        leave_first()
        assert eg.current_executor() is second
    assert eg.current_executor() is default


def test_blocks_of_different_kinds_are_left_apart():
    w, default = eg.Variable(3.0), eg.current_executor()
    leave_device, leave_executor = held_open(eg.device("cpu:1")), held_open(ex := eg.Executor())
    with eg.GradientTape() as tape:
        leave_device()
        assert eg.current_executor() is ex
        leave_executor()
        y = w * w
        assert eg.current_executor() is default and y.device == w.device
    assert float(tape.gradient(y, w)) == 6


def test_leaving_another_contexts_block_closes_none_of_this_ones():
    leave_foreign = contextvars.copy_context().run(held_open, eg.GradientTape())
    with eg.Executor() as ex:
        leave_foreign()
        assert eg.current_executor() is ex
