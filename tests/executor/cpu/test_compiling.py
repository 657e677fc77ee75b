"""Loops of our own give NumPy's bits, at the edges of each dtype too."""

import ctypes
import itertools

import numpy as np
import pytest

import eagerly as eg
from eagerly._compiler._terms import operand, term_of
from eagerly._devices._binding import bind
from eagerly._ir._op import Kind, registry
from eagerly._ir._spec import spec_of
from tests.merging import merging_at_once

UFUNCS = [op for op in registry.values() if op.kind is Kind.ELEMENTWISE and op.ufunc]


@pytest.fixture(scope="module")
def compiling():
    assert eg.warm_up()
    from eagerly.cpu._unsafe import _compiling

    return _compiling


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True] * 6)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, 0.5, 1.5, 2.5, 1 / 3, info.max, info.tiny, info.smallest_subnormal, np.inf]
        return np.array([*sizes, *(-float(each) for each in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, 100, info.min, info.min + 1, info.max, info.max // 2 + 1], dtype)


def run(loop, operands):
    count = max(each.size for each in operands)
    results = [np.empty(count, dtype) for dtype in loop.dtypes[len(operands) :]]
    words = np.array([count, *(each.ctypes.data for each in (*operands, *results))])
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)(loop.pointers[0])
    return None if function(0, words[1:].ctypes.data, words.ctypes.data, 0, 0) else results


@pytest.mark.parametrize("dtype", [*map(np.dtype, "?blBLfd")], ids=str)
def test_every_op_that_is_compiled_matches_numpy_on_each_pair_of_edge_values(compiling, dtype):
    calls, spec = [], spec_of((3,), dtype)
    for op in UFUNCS:
        try:
            calls.append(bind(op, (spec,) * op.ufunc.nin))
        except TypeError:
            continue
    calls = [*filter(compiling.compiles, calls)]
    assert {"add", "less", "multiply"} <= {call.op.name for call in calls}
    names = [operand(0, dtype), operand(1, dtype)]
    terms = [term_of(call, names[: len(call.inputs)]) for call in calls]
    pairs = np.array([*itertools.product(edges(dtype), repeat=2)]).T.copy()
    loop = compiling.compile_loop([dtype] * 2, terms, [compiling.StrideKind.UNIT] * 2)
    results = run(loop, [*pairs])
    for call, got in zip(calls, results, strict=True):
        with np.errstate(all="ignore"):
            want = call.op.ufunc(*pairs[: len(call.inputs)])
        is_number = want == want
        assert np.array_equal(got == got, is_number), call
        assert got[is_number].tobytes() == want[is_number].tobytes(), call


@pytest.mark.parametrize("at", [0, 15, 36])
@pytest.mark.parametrize("value", [np.nan, 128.0, -129.0])
def test_a_cast_reports_a_float_that_does_not_fit(compiling, value, at):
    loop = compiling.conversion(np.dtype("f"), np.dtype("b"))
    values = np.linspace(-128.9, 127.9, 37, dtype="f")
    assert np.array_equal(run(loop, [values])[0], values.astype("b"))
    values[at] = value
    assert run(loop, [values]) is None


def test_a_hot_plan_is_merged_in_the_background_and_keeps_its_bits(compiling, until):
    x = eg.asarray(np.linspace(0, 1, 400_000))
    step = eg.function(lambda x: eg.sqrt(x * x + 0.125) / (x - 3) * x - x)
    first, before = step(x).numpy(), len(compiling._llvm.addresses)
    for _ in range(100):
        assert step(x).numpy().tobytes() == first.tobytes()
        until(lambda: not eg.cpu._loader._is_busy)
    assert len(compiling._llvm.addresses) > before


def test_merged_loops_that_gather_many_long_rows_stay_within_scratch_memory():
    values = np.arange(2 * 8192.0).reshape(2, -1)
    whole = eg.asarray(values)

    @eg.function
    def choose(parts):
        total = eg.sum(parts[0] + 1, axis=-1)
        triples = [parts[at : at + 3] for at in range(0, len(parts), 3)]
        return total, *[eg.where(*triple[::step]) for step in (1, -1) for triple in triples]

    with merging_at_once():
        last = choose([whole[:, ::2] for _ in range(141)])[-1].numpy()
    assert np.array_equal(last, values[:, ::2])
