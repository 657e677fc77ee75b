import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eagerly as eg
from eagerly._ir._spec import UNKNOWN


def random_key(rng, shape):
    """Any kind of key. Some are invalid, but no array in it is out of range."""
    key, axis = [], 0
    count = rng.integers(1, 4)
    for _ in range(rng.integers(len(shape) + 2)):
        length = shape[axis] if axis < len(shape) else 1
        kind = rng.choice(["int", "int", "slice", "slice", "new", "...", "array", "list", "mask"])
        if kind == "new":
            key.append([None, None, True, False][rng.integers(4)])
        elif kind == "...":
            key.append(...)
            axis += rng.integers(2)
        elif kind == "mask":
            ndim = rng.integers(3)
            key.append(np.asarray(rng.random(shape[axis : axis + ndim]) < 0.6))
            axis += key[-1].ndim
        else:
            axis += 1
            if kind == "slice":
                start, stop = (rng.choice([None, -9, -2, 0, 1, 3]) for _ in range(2))
                key.append(slice(start, stop, rng.choice([None, 2, -1, -2])))
            elif kind == "int":
                key.append([int, np.int8][rng.integers(2)](rng.integers(-length - 1, length + 1)))
            else:
                picks = rng.integers(-1, 1, [(), (count,), (2, 1), (0,)][rng.integers(4)])
                key.append(picks.tolist() if kind == "list" else picks)
    return key[0] if len(key) == 1 and rng.random() < 0.5 else tuple(key)


def as_tensors(key):
    if isinstance(key, tuple):
        return tuple(map(as_tensors, key))
    return eg.asarray(key) if isinstance(key, np.ndarray) else key


def random_case(number):
    rng = np.random.default_rng(number)
    shape = tuple(rng.integers(1, 4, rng.integers(5)).tolist())
    key = random_key(rng, shape)
    return rng, rng.random(shape), key, as_tensors(key) if rng.random() < 0.5 else key


@settings(max_examples=600)
@given(st.integers(0, 2**32))
def test_any_key_reads_what_numpy_reads(number):
    _, a, key, our_key = random_case(number)
    try:
        expected = a[key]
    except IndexError:
        with pytest.raises(IndexError):
            eg.asarray(a)[our_key].numpy()
        return
    np.testing.assert_array_equal(eg.asarray(a)[our_key].numpy(), expected, strict=True)


@settings(max_examples=600)
@given(st.integers(0, 2**32))
def test_any_key_writes_what_numpy_writes(number):
    rng, a, key, our_key = random_case(number)
    x = eg.asarray(a)
    try:
        shape = a[key].shape
    except IndexError:
        return
    value = rng.random(shape[rng.integers(len(shape) + 1) :])
    x[our_key] = value
    a[key] = value
    np.testing.assert_array_equal(x.numpy(), a, strict=True)


@pytest.mark.parametrize(
    "key", [3, -4, (0, 4), (0, 0, 0), (..., ...), 1.0, "a", [0.5], [True], ([0, 1], [0, 1, 2])]
)
def test_a_wrong_key_raises_at_the_call(key, gate):
    x = eg.zeros((3, 4))
    gate()
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 1


@pytest.mark.parametrize("read", [lambda x: eg.take(x, [7]), lambda x: x[[7]]])
def test_an_index_array_out_of_range_fails_late_and_names_take(read):
    picked = read(eg.arange(3))
    with pytest.raises(IndexError) as caught:
        (picked + 1).numpy()
    assert "take with input shapes (3,), (1,)" in caught.value.__notes__[0]
    assert __file__ in caught.value.__notes__[0]


def test_lengths_that_depend_on_data_do_not_wait(gate):
    a = np.arange(12.0).reshape(4, 3)
    x, shut = eg.asarray(a), gate()
    rows = x[x[:, 0] > 2]
    assert rows._spec.shape == (UNKNOWN, 3)
    results = [
        eg.mean(rows.T, axis=1),
        eg.reshape(rows, (-1,))[::2],
        eg.concat([rows * 2, x], axis=None),
        eg.take(eg.sort(rows), [0]),
        x[eg.nonzero(x > 7)],
        rows[0, 0],
    ]
    x[x > 9] = -x[x > 9]
    assert x.shape == (4, 3)
    assert not any(result.done() for result in results)
    shut.open()
    expected = [a[1:].mean(0), a[1:].ravel()[::2], np.append(a[1:] * 2, a), [3], a[a > 7], 3]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), wanted)
    np.testing.assert_array_equal(x.numpy(), np.where(a > 9, -a, a))


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint8", "uint64"])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_take_accepts_any_integer_dtype(dtype, axis):
    a, indices = np.arange(12).reshape(3, 4), np.array([[2, 0], [0, 1]], dtype)
    np.testing.assert_array_equal(
        eg.take(a, indices, axis=axis).numpy(), a.take(indices.astype(int), axis), strict=True
    )


def test_take_refuses_indices_that_are_no_integers():
    with pytest.raises(TypeError, match="take: indices must be integers, not bool"):
        eg.take([1, 2], [True, False])


def test_take_along_axis_broadcasts_the_other_axes():
    a, indices = np.arange(12).reshape(3, 4), np.array([[3, -4]])
    np.testing.assert_array_equal(
        eg.take_along_axis(a, indices).numpy(), np.take_along_axis(a, indices, -1)
    )


def test_scatter_add_accumulates_repeated_indices_in_a_copy():
    x = eg.zeros((2, 3), dtype=eg.uint8)
    assert eg.scatter_add(x, [0, 0, -1], 2, axis=1).numpy().tolist() == [[4, 0, 2]] * 2
    assert not x.numpy().any()
    with pytest.raises(TypeError, match="float64 values cannot be added into uint8"):
        eg.scatter_add(x, [0], 0.5)
    with pytest.raises(ValueError, match=r"shape \(2,\) cannot be broadcast to shape \(1, 3\)"):
        eg.scatter_add(x, [0], np.ones(2, "u1"))
