"""The namespace, held to the standard's reference implementation."""

import inspect
import itertools
import math
import operator

import array_api_strict as strict
import numpy as np
import pytest

import eagerly as eg
from eagerly.ops._array import _elementwise

STANDARD = sorted(
    name
    for name in strict.__all__
    if "strict" not in name.lower() and name not in ("Device", "__version__")
)
DTYPES = list(strict.__array_namespace_info__().dtypes())
KINDS = ["bool", "signed integer", "unsigned integer", "integral", "numeric", "real floating"]


def assert_accepts_the_same_calls(ours, theirs):
    mine = inspect.signature(ours).parameters
    for index, parameter in enumerate(inspect.signature(theirs).parameters.values()):
        if parameter.kind is parameter.KEYWORD_ONLY:
            twin = mine[parameter.name]
        else:
            twin = list(mine.values())[index]
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert (twin.name, twin.kind) == (parameter.name, parameter.kind)
        if isinstance(parameter.default, int | float | str | None):
            assert twin.default == parameter.default


@pytest.mark.parametrize("name", STANDARD)
def test_every_name_is_there_with_its_signature(name):
    ours, theirs = getattr(eg, name), getattr(strict, name)
    if inspect.isfunction(theirs):
        assert_accepts_the_same_calls(ours, theirs)
        assert ours.__doc__


def test_every_array_member_is_there():
    array = type(strict.asarray(0))
    members = {name for name in vars(array) if name[0] != "_" or name.endswith("__")}
    assert members - set(dir(eg.Tensor)) <= {"__annotations__", "__buffer__", "__release_buffer__"}
    for name in ("__array_namespace__", "__dlpack__"):
        assert_accepts_the_same_calls(getattr(eg.Tensor, name), getattr(array, name))


@pytest.mark.parametrize("name", sorted(set(_elementwise.__all__) - {"clip", "where"}))
def test_elementwise_results_agree(name):
    arity, checked = len(inspect.signature(getattr(strict, name)).parameters), 0
    for dtypes in itertools.product(DTYPES, repeat=arity):
        values = np.array([0, 0.25, 1, 2.5, 3, 6])
        arrays = [values.astype(dtypes[0]), values[:, None].astype(dtypes[-1])][:arity]
        try:
            with np.errstate(all="ignore"):
                expected = getattr(strict, name)(*map(strict.asarray, arrays))
        except TypeError:
            continue  # the standard is silent
        result = getattr(eg, name)(*arrays).numpy()
        np.testing.assert_array_equal(result, np.from_dlpack(expected), strict=True)
        checked += 1
    assert checked


@pytest.mark.parametrize("name", DTYPES)
def test_questions_about_dtypes_agree(name):
    ours, theirs = getattr(eg, name), getattr(strict, name)
    assert [eg.isdtype(ours, k) for k in KINDS] == [strict.isdtype(theirs, k) for k in KINDS]
    for other in DTYPES:
        if strict.can_cast(theirs, getattr(strict, other)):
            assert eg.can_cast(eg.ones(1, dtype=ours), getattr(eg, other))
            assert eg.result_type(eg.ones(1, dtype=ours), getattr(eg, other), True) == other
    if name != "bool":
        ask = "iinfo" if "int" in name else "finfo"
        info, expected = getattr(eg, ask)(eg.ones(1, dtype=ours)), getattr(strict, ask)(theirs)
        for field, value in vars(expected).items():
            if field != "dtype":
                assert (getattr(info, field), type(getattr(info, field))) == (value, type(value))


def test_inspection_agrees():
    ours, theirs = eg.__array_namespace_info__(), strict.__array_namespace_info__()
    assert ours.capabilities() == theirs.capabilities() | {"max dimensions": 32}
    assert ours.default_dtypes().keys() == theirs.default_dtypes().keys()
    for kind in (None, ("bool", "complex floating"), *KINDS):
        assert ours.dtypes(kind=kind).keys() == theirs.dtypes(kind=kind).keys()
    assert ours.devices()[0] == ours.default_device() == eg.ones(1).device


def test_a_tensor_leads_to_the_namespace():
    assert eg.ones(1).__array_namespace__(api_version=eg.__array_api_version__) is eg
    with pytest.raises(ValueError, match="1999"):
        eg.ones(1).__array_namespace__(api_version="1999.12")


@pytest.mark.parametrize("name", ["asarray", "sum", "prod", "cumulative_sum", "linalg.trace"])
def test_a_real_dtype_for_a_complex_tensor_warns_and_takes_the_real_part(name):
    values, settings = np.array([[1 + 2j, 3j], [4, 5 - 1j]]), {"dtype": eg.int16}
    if name == "cumulative_sum":
        settings["axis"] = 0
    function = operator.attrgetter(name)
    with pytest.warns(np.exceptions.ComplexWarning, match="complex128 to int16") as caught:
        result = function(eg)(eg.asarray(values), **settings)
    assert [warning.filename for warning in caught] == [__file__]
    expected = function(np)(values.real, **settings)
    np.testing.assert_array_equal(result.numpy(), expected, strict=True)


@pytest.mark.parametrize(
    "cast",
    [
        lambda x, z: eg.astype(z, x.dtype, device="cpu:1"),
        lambda x, z: eg.full_like(x, z),
        lambda x, z: eg.random.normal(z),
        lambda x, z: x.__setitem__(..., [z]),
    ],
)
def test_no_other_cast_drops_an_imaginary_part(cast):
    with pytest.raises(TypeError, match="imaginary"):
        cast(eg.ones(1), eg.asarray(1j))


def test_ops_take_as_many_axes_as_inspection_promises():
    ndim = eg.__array_namespace_info__().capabilities()["max dimensions"]
    x = np.arange(4.0).reshape((1,) * (ndim - 2) + (2, 2))
    results = [
        xp.sum(xp.where(y > 1, y @ y, y + 1), axis=0) for xp, y in [(np, x), (eg, eg.asarray(x))]
    ]
    np.testing.assert_array_equal(results[1].numpy(), results[0], strict=True)


def test_floor_and_ceil_of_a_large_integer_are_exact():
    x = eg.asarray([2**62 + 1])
    assert math.floor(x[0]) == math.ceil(x[0]) == 2**62 + 1
    assert (math.floor(eg.asarray(-1.5)), math.ceil(eg.asarray(-1.5))) == (-2, -1)


def test_numpys_diff_and_where_keep_their_own_meanings():
    x = eg.asarray([0, 1, 4])
    assert np.diff(x, 2, 0).numpy().tolist() == [2]
    assert np.diff(x, n=0, prepend=7).numpy().tolist() == [0, 1, 4]
    assert eg.diff(x, n=0, prepend=7).tolist() == [7, 0, 1, 4]
    assert np.where(x > 0, None, None).tolist() == [None] * 3


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_the_parts_of_a_complex_mean_are_apart_and_finite_ones_have_numpys_bits(dtype):
    z = np.array([[complex(np.nan, 1), complex(2, np.inf)], [3j, 4]], dtype)
    mean = eg.mean(z, axis=0).numpy()
    np.testing.assert_array_equal([mean.real, mean.imag], [[np.nan, 3], [2, np.inf]])
    z = np.random.default_rng(0).normal(size=(7, 300, 2)).view(complex).astype(dtype)
    z[:, 0], z[:, 1], z[:, 2] = -0.0, complex(-1, -0.0), -np.finfo(dtype).smallest_subnormal
    for axis in 0, 1, None, ():
        assert eg.mean(z, axis=axis).numpy().tobytes() == np.mean(z, axis).tobytes()
    assert np.isnan(eg.mean(z[:0]).item())
