"""Every built-in op, held to its reference on the examples that its declaration draws."""

import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly._devices._binding import bind
from eagerly._ir._op import Kind, registry
from eagerly._ir._spec import UNKNOWN, spec_like
from eagerly._ir._steps import PART
from eagerly.ops._core._dispatch import apply, constant
from eagerly.ops._core._examples import Sampler

DTYPES = [np.dtype(code) for code in "?bhilBHILeffddFD"]
SMALL_EXAMPLES = 6
LARGE_SIZE = 20_000  # several of the engine's blocks

# Taken at import, before other tests define ops. `part` only picks one of an op's several results.
OPS = [op for op in registry.values() if not op.user_code and op is not PART]
every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def contiguous(array):
    return array.copy()


def fortran(array):
    return array.copy("F")


def gapped_and_reversed(array):
    if not array.ndim:
        return array.copy()
    spaced = np.zeros((*array.shape[:-1], 2 * array.shape[-1]), array.dtype)[::-1][..., ::2]
    spaced[...] = array
    return spaced


def cases(op, mode):
    """Operands in each layout, with their attributes."""
    rng = np.random.default_rng(zlib.crc32(f"{op.name} {mode}".encode()))
    layouts = [contiguous, fortran, gapped_and_reversed]
    for index in range(SMALL_EXAMPLES):
        arrays, attrs = op.example(Sampler(rng, DTYPES))
        yield [layouts[index % 3](np.asarray(array)) for array in arrays], attrs
    arrays, attrs = op.example(Sampler(rng, [np.dtype("f4")], LARGE_SIZE))
    layout = layouts[rng.integers(3)]
    yield [layout(np.asarray(array)) for array in arrays], attrs


def reference(op, arrays, attrs):
    with np.errstate(all="ignore"):
        if op.reference is not None:
            return op.reference(*arrays, **attrs)
        if op.kind is Kind.REDUCTION:
            return op.ufunc.reduce(*arrays, **attrs)
        if op.kind is not Kind.CAST:
            return op.ufunc(*arrays)
        (array,) = arrays
        result = np.empty(attrs.get("shape", array.shape), attrs.get("dtype", array.dtype))
        np.copyto(result, array, casting="unsafe")
        return result


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def check_value(op, arrays, value, expected, label):
    to_rounding = op.kind in (Kind.COMPOSITE, Kind.PRODUCT) or not all(
        array.flags.c_contiguous for array in arrays
    )
    if value.dtype.kind not in "fc" or not to_rounding:
        np.testing.assert_array_equal(value, expected, label)
        return
    floats = [array.dtype for array in (*arrays, value) if array.dtype.kind in "fc"]
    eps = max(float(np.finfo(dtype).eps) for dtype in floats)
    tolerance = min(64 * eps, 0.01)
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(value, expected, tolerance, tolerance * scale, err_msg=label)


@every_op
def test_every_op_has_an_example_and_a_reference(op):
    assert op.example is not None
    assert op.reference is not None or op.kind not in (Kind.COMPOSITE, Kind.OPAQUE, Kind.VIEW)


@every_op
@pytest.mark.parametrize("mode", ["sync", "async", "batched"])
def test_an_op_gives_what_its_rule_and_its_reference_say(op, mode, gate, caplog):
    if mode == "batched":
        eg.warm_up()
    drawn = list(cases(op, mode))
    originals = [[array.copy() for array in arrays] for arrays, _ in drawn]
    with eg.Executor(mode="sync" if mode == "sync" else "async") as executor:
        shut = gate(executor) if mode == "batched" else None  # so the engine finds it all queued
        try:
            results = [as_tuple(apply(op, *map(constant, x), **attrs)) for x, attrs in drawn]
            specs = [[tensor._spec for tensor in tensors] for tensors in results]
        finally:
            if shut is not None:
                shut.open()
        values = [[tensor.numpy() for tensor in tensors] for tensors in results]
    assert not caplog.records  # a batch that the engine gives up on is logged, then run op by op

    for (arrays, attrs), kept, inferred, got in zip(drawn, originals, specs, values, strict=True):
        label = f"{op.name} of {[(spec_like(a), a.strides) for a in arrays]} with {attrs}"
        for array, original in zip(arrays, kept, strict=True):
            np.testing.assert_array_equal(array, original, f"{label} changed an operand")
        wanted = map(np.asarray, as_tuple(reference(op, arrays, attrs)))
        for spec, value, expected in zip(inferred, got, wanted, strict=True):
            assert spec.dtype == value.dtype == expected.dtype, label
            assert value.shape == expected.shape, label
            lengths = zip(spec.shape, value.shape, strict=True)
            assert all(promised in (UNKNOWN, length) for promised, length in lengths), label
            assert not spec.known or spec.strides == spec_like(value).strides, label
            check_value(op, arrays, value, expected, label)


def with_special_values(array, rng):
    if array.dtype.kind not in "fc" or not array.size:
        return array
    array = array.copy()
    parts = array.reshape(-1).view(array.real.dtype)
    parts[rng.integers(parts.size, size=2)] = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan], 2)
    return array


@pytest.mark.parametrize(
    "op", [op for op in OPS if op.shortcut and op.kind is Kind.COMPOSITE], ids=lambda op: op.name
)
def test_the_shortcut_of_a_composite_has_the_bits_of_its_decomposition(op):
    rng = np.random.default_rng(zlib.crc32(op.name.encode()))
    for index in range(60):
        arrays, attrs = op.example(Sampler(rng, DTYPES, None if index % 4 else 2000))
        arrays = [with_special_values(x, rng) if index % 3 else x for x in map(np.asarray, arrays)]
        call = bind(op, tuple(map(spec_like, arrays)), tuple(attrs.items()))
        with np.errstate(all="ignore"):
            values = call.run(*arrays), call.body.interpret(*arrays)
        assert len({(x.shape, x.dtype, spec_like(x).strides) for x in values}) == 1
        got, expected = (np.where(x == x, x, 0).tobytes() + (x == x).tobytes() for x in values)
        assert got == expected, call
