"""The boundary: no table reaches outside its buffers, or runs on arrays of another layout."""

import numpy as np
import pytest

import eagerly as eg
from eagerly._ir._spec import spec_of
from eagerly.cpu import _layout as at
from eagerly.cpu._loops import numpy_loop
from eagerly.cpu._table import Grid, Instruction, Operand, Port, Stage, Table

F8 = np.dtype("f8")


def negation(length=10, result=1, step=8):
    source, target = Port(0, 0, 8, 0, step), Port(result, 0, 8, 0, 8)
    operands = [Operand(source, step), Operand(target, 8)]
    instruction = Instruction(at.CALL, at.FLAT, operands, numpy_loop(np.negative, (F8,)))
    return Stage(Grid((), 1, length, 1, 4), [instruction])


def table(stage, offset=0):
    return Table([spec_of((10,), F8)] * 2, 1, [(stage, [(0, offset), (1, 0)])])


@pytest.fixture
def crew():
    assert eg.warm_up()
    from eagerly.cpu._crew import Crew

    return Crew(eg.cpu.engine_if_ready().crew.native)


def test_a_table_that_fits_runs(crew):
    x, result = np.arange(10.0), np.empty(10)
    assert crew.run(table(negation()), (x, result), 1)
    assert np.array_equal(result, -x)


@pytest.mark.parametrize(
    ("options", "offset"),
    [({"length": 11}, 0), ({}, 8), ({}, -8), ({"step": 16}, 0), ({"step": -8}, 0)],
)
def test_a_table_that_leaves_a_buffer_cannot_be_made(options, offset):
    with pytest.raises(RuntimeError, match="past a buffer"):
        table(negation(**options), offset)


def test_a_table_that_writes_to_an_input_cannot_be_made():
    with pytest.raises(RuntimeError, match="writes to an input"):
        table(negation(result=0))


@pytest.mark.parametrize(
    "wrong",
    [
        np.zeros(9),
        np.zeros(20)[::2],
        np.zeros(10, "f4"),
        np.zeros(10, "i8"),
        np.zeros((10, 1)),
        np.zeros(81, "u1")[1:].view("f8"),
        [0.0] * 10,
    ],
)
def test_an_array_of_another_layout_is_refused_untouched(crew, wrong):
    result = np.ones(10)
    assert not crew.run(table(negation()), (wrong, result), 1)
    assert result.tolist() == [1] * 10


def test_a_read_only_result_or_a_missing_buffer_is_refused(crew):
    frozen = np.ones(10)
    frozen.flags.writeable = False
    assert not crew.run(table(negation()), (np.ones(10), frozen), 1)
    assert not crew.run(table(negation()), (np.ones(10),), 1)
