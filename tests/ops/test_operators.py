import operator

import numpy as np
import pytest

import eagerly as eg

NAMES = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
LEFT, RIGHT = np.arange(1, 5).reshape(2, 2), np.array([[2, 1], [3, 2]])


def assert_same(tensor, array):
    assert type(tensor) is eg.Tensor
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize("name", [*NAMES, "eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("wrap", [eg.asarray, np.array, np.ndarray.tolist])
def test_operators_work_from_either_side(name, wrap):
    function = getattr(operator, f"__{name}__")
    assert_same(function(eg.asarray(LEFT), wrap(RIGHT)), function(LEFT, RIGHT))
    assert_same(function(wrap(LEFT), eg.asarray(RIGHT)), function(LEFT, RIGHT))


def test_unary_operators_and_divmod():
    for function in (operator.neg, operator.pos, operator.abs, operator.invert):
        assert_same(function(eg.asarray(-LEFT)), function(-LEFT))
    assert [part.tolist() for part in divmod(7, eg.asarray([2, -2]))] == [[3, -4], [1, -1]]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("select", [lambda x: x, lambda x: x.T, lambda x: x[::-1]])
@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.float32])
def test_in_place_operators_do_what_numpy_does(name, select, dtype):
    function, array = getattr(operator, f"__i{name}__"), LEFT.astype(dtype)
    tensor = eg.asarray(array)
    target, row = select(tensor), tensor[0]
    try:
        function(select(array), RIGHT)
    except TypeError:
        with pytest.raises(TypeError):
            function(target, RIGHT)
    else:
        assert function(target, RIGHT) is target
    assert_same(tensor, array)
    assert_same(row, array[0])


def test_an_in_place_operator_cannot_change_the_shape():
    x = eg.ones((2, 2))
    for function, shape in [(operator.iadd, (1, 2, 2)), (operator.imatmul, (2, 1))]:
        with pytest.raises(ValueError, match="does not fit"):
            function(x, eg.ones(shape))
    with pytest.raises(ValueError, match="does not fit"):
        x[:1] += eg.ones((2, 2))
    assert_same(x, np.ones((2, 2)))


def test_adding_an_overlapping_view_reads_the_old_values():
    x = eg.asarray(LEFT)
    x += x.T
    assert_same(x, LEFT + LEFT.T)


def test_an_in_place_operator_is_one_node_that_earlier_ops_do_not_see(gate):
    x = eg.arange(3.0)
    x.numpy()
    shut = gate()
    before = x * 1
    x += 1
    assert eg.current_executor().statistics().in_flight == 3
    shut.open()
    assert (before.tolist(), x.tolist()) == ([0, 1, 2], [1, 2, 3])


@pytest.mark.parametrize("dtype", [eg.float64, eg.float32])
def test_a_failed_update_is_undone_once_it_is_delivered(dtype):
    total = eg.asarray([5.0], dtype=dtype)
    total += eg.take(eg.ones(2), [9])
    with pytest.raises(IndexError):
        total.numpy()
    assert total.tolist() == [5]


def test_a_tensor_whose_length_depends_on_data_can_be_updated_without_waiting(gate):
    x = eg.arange(4.0)
    shut = gate()
    picked = x[x > 1]
    picked += 1
    shut.open()
    assert picked.tolist() == [3, 4]


def test_foreign_types_get_their_turn():
    class Foreign:
        def __radd__(self, other):
            return "foreign"

    class OptedOut(Foreign):
        __array_ufunc__ = None

        def __array__(self):
            raise AssertionError

    x = eg.ones(2)
    assert x + Foreign() == x + OptedOut() == "foreign"
    assert operator.eq(x, None) is False
    with pytest.raises(TypeError, match="unsupported operand"):
        x - "text"
