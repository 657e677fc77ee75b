import math
import operator

import numpy as np
import pytest

import eagerly as eg

inf, nan = math.inf, math.nan


def same_bits(tensor, expected):
    """Equal with the signs of zeros, though not those of NaNs."""
    expected = np.asarray(expected, tensor.dtype)
    for part in (np.real, np.imag):
        got, wanted = part(tensor.numpy()), part(expected)
        np.testing.assert_array_equal(got, wanted, strict=True)
        np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(wanted) & (got == 0))


@pytest.mark.parametrize("dtype", [eg.float16, eg.float32, eg.float64])
def test_floor_division_of_infinities_follows_the_standard(dtype):
    x = eg.asarray([inf, inf, -inf, 1, -1, 1, inf, 7, -7], dtype=dtype)
    y = eg.asarray([2, -2, 2, -inf, inf, inf, inf, 2, 2], dtype=dtype)
    expected = [inf, -inf, -inf, -0.0, -0.0, 0, nan, 3, -4]
    same_bits(x // y, expected)
    assert (x // 2).dtype == (2.0 // x).dtype == dtype
    x //= y
    same_bits(x, expected)


@pytest.mark.parametrize("half", [0.5, np.float32(0.5), np.float32([0.5]), np.float32([0.5] * 4)])
def test_the_power_one_half_is_no_square_root_at_minus_infinity_and_minus_zero(half):
    result = eg.asarray([-inf, -0.0, 4, -4], dtype=eg.float32) ** half
    assert result.dtype == eg.float32
    same_bits(result, [inf, 0.0, 2, nan])


def test_other_scalar_powers_keep_the_sign_of_zero():
    same_bits(eg.asarray([-inf, -0.0]) ** eg.asarray(3.0), [-inf, -0.0])


@pytest.mark.parametrize("dtype", [eg.complex64, eg.complex128])
def test_complex_special_cases_follow_the_standard(dtype):
    z = [complex(-0.0, 0), complex(inf, 0), complex(-inf, inf), complex(-inf, nan), complex(nan, 0)]
    result = eg.expm1(eg.asarray(z, dtype=dtype))
    same_bits(result, [0j, complex(inf, 0), -1 + 0j, -1 + 0j, complex(nan, 0)])
    z = [complex(inf, 2), complex(inf, -2), complex(-inf, 2)]
    same_bits(eg.tanh(eg.asarray(z, dtype=dtype)), [1 + 0j, complex(1, -0.0), complex(-1, 0)])
    z = [complex(inf, nan), complex(nan, -inf), 2j]
    same_bits(eg.sign(eg.asarray(z, dtype=dtype)), [complex(nan, nan), complex(nan, nan), 1j])


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("number", [-1, 3, 1000, 2**70, -(2**70)])
def test_comparisons_take_integers_that_the_dtype_cannot_hold(name, number):
    array, compare = np.uint8([0, 3, 255]), getattr(operator, name)
    assert compare(eg.asarray(array), number).tolist() == compare(array, number).tolist()
    assert compare(number, eg.asarray(array)).tolist() == compare(number, array).tolist()
    assert eg.less(number, array).tolist() == np.less(number, eg.asarray(array)).tolist()


def test_python_scalars_do_not_widen():
    x = eg.ones(2, dtype=eg.float32)
    assert (x + 1.5).dtype == eg.where(x > 0, x, 0).dtype == eg.float32
    assert (x * 1j).dtype == eg.complex64
    assert (eg.ones(2, dtype=eg.int8) * 1.5).dtype == (x + np.float64(1)).dtype == eg.float64


def test_mistakes_raise_at_the_call(gate):
    gate()
    small = eg.ones(3, dtype=eg.int8)
    with pytest.raises(OverflowError, match="1000"):
        small + 1000
    with pytest.raises(ValueError, match=r"add: shapes \(3,\) and \(2,\)"):
        small + eg.ones(2)
    with pytest.raises(TypeError, match="bitwise_and is not defined for int8 and float"):
        small & 1.0
    with pytest.raises(ValueError, match="negative power -1"):
        small**-1


def test_a_negative_integer_exponent_in_a_tensor_fails_late():
    result = eg.asarray([2, 2]) ** eg.asarray([1, -1])
    with pytest.raises(ValueError, match="negative integer powers"):
        result.numpy()


def test_rounding_keeps_integers():
    x = eg.asarray([2**62 + 1])
    for function in (eg.round, eg.floor, eg.ceil, eg.trunc):
        assert function(x).tolist() == [2**62 + 1]


def test_clip_keeps_the_dtype_whatever_the_bounds():
    x = eg.asarray([0, 100, 2**64 - 1], dtype=eg.uint64)
    assert eg.clip(x, eg.asarray(-5), eg.asarray(2**62 + 1)).tolist() == [0, 100, 2**62 + 1]
    assert eg.clip(x, -1, 2**70).tolist() == eg.clip(x).tolist() == x.tolist()
    assert eg.clip(eg.ones(1, dtype=eg.float32), eg.asarray(2.0)).dtype == eg.float32
    same_bits(eg.clip([nan, 1, 1, 5], [0, nan, 0, 0], [2, 2, nan, 2]), [nan, nan, nan, 2])
    assert eg.clip([1, 5], 1.5, 2.5).tolist() == [1.5, 2.5]


def test_real_and_imaginary_parts_are_views():
    z = eg.asarray([1 + 2j, 3 + 4j])
    real = z.real
    z.imag[0] = 7
    z.real *= 2
    z[1:].imag = eg.asarray([9.0])
    assert z.tolist() == [2 + 7j, 6 + 9j]
    assert real.tolist() == [2, 6]
    assert eg.imag([1.0]).tolist() == [0]


def test_too_many_axes_are_refused_by_name():
    with pytest.raises(ValueError, match=r"add: .*32 dimensions"):
        eg.ones((1,) * 33) + 1
