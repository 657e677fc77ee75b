"""The boundary: no table reaches outside its buffers, or runs on arrays of another layout."""

import attrs
import numpy as np
import pytest

import eagerly as eg
from eagerly._ir._spec import spec_of
from eagerly.cpu._unsafe import _layout as at
from eagerly.cpu._unsafe._loops import numpy_loop
from eagerly.cpu._unsafe._table import Access, Grid, Port, Row, Stage, Table

F8 = np.dtype("f8")


def negation(length=10, result=1, step=8):
    source, target = Port(0, 0, 8, 0, step), Port(result, 0, 8, 0, 8)
    operands = [Access(source, step), Access(target, 8)]
    row = Row(at.CALL, at.FLAT, operands, numpy_loop(np.negative, (F8,)))
    return Stage(Grid((), 1, length, 1, 4), [row])


def table(stage, offset=0, length=10):
    return Table([spec_of((length,), F8)] * 2, 1, [(stage, [(0, offset), (1, 0)])])


@pytest.fixture
def pool():
    assert eg.warm_up()
    return eg.cpu._loader.loaded.pool


def test_a_table_that_fits_runs(pool):
    x, result = np.arange(10.0), np.empty(10)
    assert pool.run(table(negation()), (x, result), 1)
    assert np.array_equal(result, -x)


@pytest.mark.parametrize(
    ("options", "offset"),
    [({"length": 11}, 0), ({}, 8), ({}, -8), ({"step": 16}, 0), ({"step": -8}, 0)],
)
def test_a_table_that_leaves_a_buffer_cannot_be_made(options, offset):
    with pytest.raises(RuntimeError, match="past a buffer"):
        table(negation(**options), offset)


def reading(grid, extent, access, **options):
    """A stage that reads by `access`, and writes to scratch memory."""
    operands = [Access(Port(at.SCRATCH, 0, 8), 8), access, Access(Port(at.SCRATCH, 0, 8), 8)]
    if extent == at.STRIP:  # a product cuts its left matrix and its result into strips
        result = operands[2]._replace(core=((1, 0), (1, 0)))
        operands = [access, operands[0], result]
    return Stage(grid, [Row(at.CALL, extent, operands, numpy_loop(np.add, (F8, F8)), **options)])


ONE, MATRIX, PLAIN = Grid((), 1, 1, 1, 1), Grid((), 5, 4, 2, 4), Port(0, 0, 8, 32, 8)


@pytest.mark.parametrize(
    ("grid", "extent", "access", "options", "needed"),
    [
        (MATRIX, at.FLAT, Access(PLAIN, 8), {}, 20),
        (MATRIX, at.DOWN, Access(PLAIN, 32), {}, 17),
        (Grid((), 4, 4, 2, 4), at.EACH_ROW, Access(PLAIN, 8, 32), {}, 16),
        (MATRIX, at.EACH_ROW, Access(PLAIN._replace(offset=8), 8, 32), {"skip": 1}, 20),
        (Grid((), 1, 9, 1, 4), at.FLAT, Access(Port(0, 0, 8), 8), {}, 4),
        (Grid((), 1, 9, 1, 4), at.FLAT, Access(PLAIN, 32), {}, 17),
        (Grid((3,), 1, 4, 1, 4), at.FLAT, Access(Port(0, 0, 8, 0, 8, (40,)), 8), {}, 14),
        (Grid((), 4, 100, 1, 41, 2), at.FLAT, Access(Port(0, 0, 8, 0, 8), 16), {}, 140),
        (ONE, at.FIXED, Access(PLAIN, 8), {"skip": 7}, 7),
        (ONE, at.FLAT, Access(PLAIN, 8), {"depth": 3, "depth_stride": 16}, 5),
        (ONE, at.DOWN, Access(PLAIN, 8, 0, ((3, 32), (2, 8))), {}, 10),
        (Grid((), 6, 1, 3, 1), at.STRIP, Access(PLAIN, 0, 0, ((1, 32), (4, 8))), {}, 24),
    ],
)
def test_each_way_of_moving_counts_toward_the_bounds(grid, extent, access, options, needed):
    stage = reading(grid, extent, access, **options)
    table(stage, length=needed)
    with pytest.raises(RuntimeError, match="past a buffer"):
        table(stage, length=needed - 1)


@pytest.mark.parametrize(
    ("port", "fault"),
    [
        (Port(at.SCRATCH, at.SCRATCH_BYTES - 8, 8), "past the scratch memory"),
        (Port(at.SCRATCH, -8, 8), "past the scratch memory"),
        (Port(at.IMMEDIATE, 0, 8), "past the scratch memory"),
        (Port(0, 0, 4), "wrong itemsize"),
    ],
)
def test_a_stage_that_would_read_other_memory_cannot_be_made(port, fault):
    with pytest.raises(RuntimeError, match=fault):
        reading(ONE, at.FIXED, Access(port, 8), skip=2)


def test_a_row_must_have_the_steps_that_its_code_assumes():
    add, packed, sparse = numpy_loop(np.add, (F8, F8)), Access(PLAIN, 8), Access(PLAIN, 16)
    for row in (
        Row(at.CALL, at.FLAT, [sparse, packed, packed], attrs.evolve(add, steps=(8, 8, 8))),
        Row(at.COPY, at.FLAT, [packed, sparse], core=(8, 0, 0)),
        Row(at.SUM, at.EACH_ROW, [packed, sparse, packed], add),
    ):
        with pytest.raises(RuntimeError, match="wrong step"):
            Stage(ONE, [row])


def test_a_stage_must_fit_a_threads_workspace():
    def copy(*offsets):
        operands = [Access(Port(0, offset, 8), 8) for offset in offsets]
        return Row(at.COPY, at.FLAT, operands, core=(8, 0, 0))

    with pytest.raises(RuntimeError, match="too many ports"):
        Stage(ONE, [copy(0, offset) for offset in range(at.MAX_PORTS + 1)])
    with pytest.raises(RuntimeError, match="too many operands"):
        Stage(ONE, [copy(*range(at.MAX_OPERANDS + 1))])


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
def test_an_array_of_another_layout_is_refused_untouched(pool, wrong):
    result = np.ones(10)
    assert not pool.run(table(negation()), (wrong, result), 1)
    assert result.tolist() == [1] * 10


def test_a_read_only_result_or_a_missing_buffer_is_refused(pool):
    frozen = np.ones(10)
    frozen.flags.writeable = False
    assert not pool.run(table(negation()), (np.ones(10), frozen), 1)
    assert not pool.run(table(negation()), (np.ones(10),), 1)
