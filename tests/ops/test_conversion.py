import array
import threading

import numpy as np
import pytest

import eagerly as eg

VALUES = np.linspace(-3, 3, 600).reshape(20, 30)


class Producer:
    """Offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def unaligned(values):
    result = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), offset=1)
    result[...] = values
    return result


def read_only(values):
    return np.broadcast_to(values, values.shape)


def swapped(values):
    return values.astype(values.dtype.newbyteorder())


def backwards(values):
    return values[::-1, ::-1].copy()[::-1, ::-1]


FORMS = [np.asfortranarray, backwards, read_only, unaligned, swapped, memoryview, Producer]


@pytest.mark.parametrize("form", [*FORMS, np.ndarray.tolist, list, eg.asarray])
def test_every_form_of_input_gives_the_same_bits(form):
    x = eg.asarray(form(VALUES))
    assert x.dtype is eg.float64
    assert x.numpy().flags.c_contiguous and x.numpy().flags.aligned
    assert eg.sum(eg.exp(x), axis=0).tobytes() == np.exp(VALUES).sum(axis=0).tobytes()


def test_memory_maps_scalars_buffers_and_empty_arrays(tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    mapped = np.load(tmp_path / "values.npy", mmap_mode="r")
    for copy in (None, False):
        np.testing.assert_array_equal(eg.asarray(mapped, copy=copy).numpy(), VALUES, strict=True)
    for given in (True, 1, 1.5, 1j, np.float16(2), np.array(3), [], [[], []], range(3), 2**63):
        np.testing.assert_array_equal(eg.asarray(given).numpy(), np.asarray(given), strict=True)
    assert eg.asarray(b"ab").tolist() == eg.asarray(array.array("h", [97, 98])).tolist() == [97, 98]


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("convert", [eg.asarray, eg.from_dlpack, lambda array: array])
def test_input_is_copied_at_the_call(gate, size, convert):
    values, shut = np.ones(size), gate()
    total = eg.sum(convert(values))
    values[:] = 0
    shut.open()
    assert total.item() == size


@pytest.mark.parametrize("form", [np.asarray, np.transpose, memoryview, Producer])
def test_borrowed_memory_is_shared_and_never_written(form):
    values = np.ones((2, 3))
    x = eg.asarray(form(values), copy=False)
    assert np.shares_memory(x.numpy(), values)
    x[0] = 5
    x += 1
    assert x[0, 0].item() == 6
    assert values.flags.writeable and (values == 1).all()


@pytest.mark.parametrize(
    ("given", "dtype", "cause"),
    [
        ([1], None, "list"),
        (1.0, None, "float"),
        (swapped(VALUES), None, "converted"),
        (unaligned(VALUES), None, "aligned"),
        (VALUES, eg.float32, "converted"),
        (eg.asarray(VALUES), eg.float32, "converted"),
    ],
)
def test_borrowing_raises_where_a_copy_is_needed(given, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        eg.asarray(given, dtype=dtype, copy=False)


@pytest.mark.parametrize("dtype", [None, eg.float64])
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (np.array([1], object), "Python objects"),
        ([1, None], "Python objects"),
        (None, "Python objects"),
        ("1", "strings"),
        ([["1"]], "strings"),
        (np.array(["1"], np.dtypes.StringDType()), "strings"),
        (np.array([1], "M8[s]"), "datetimes"),
        (np.zeros(1, [("a", int)]), "records"),
        (np.ma.array([1], mask=True), "masked"),
        ([np.ma.array([1], mask=True)], "masked"),
    ],
)
def test_what_is_not_numbers_is_refused_by_name(given, cause, dtype):
    with pytest.raises(TypeError, match=cause):
        eg.asarray(given, dtype=dtype)


def test_an_integer_too_large_for_any_dtype_is_refused():
    with pytest.raises(OverflowError, match="64 bits"):
        eg.asarray([2**70])


def test_a_tensor_is_returned_as_it_is_unless_a_copy_is_asked_for():
    x = eg.ones(2)
    assert eg.asarray(x) is eg.asarray(x, dtype=float, copy=False) is x
    assert eg.astype(x, float, copy=False) is x
    copies = [eg.asarray(x, copy=True), eg.astype(x, float), eg.from_dlpack(x)]
    x[0] = 9
    assert [copy.tolist() for copy in copies] == [[1, 1]] * 3


def test_a_cast_does_not_drop_an_imaginary_part():
    with pytest.raises(TypeError, match="imaginary"):
        eg.astype([1j], eg.float64)
    with pytest.raises(TypeError, match="imaginary"):
        eg.asarray(np.array([1j]), dtype=eg.float64)
    assert eg.astype([1j, 0], eg.bool).tolist() == [True, False]


def test_nested_tensors_are_stacked_without_waiting(gate):
    shut = gate()
    one = eg.ones(())
    nested = eg.asarray([[one, 2], (3, one)], dtype=eg.float32)
    assert (nested.shape, nested.dtype, nested.done()) == ((2, 2), eg.float32, False)
    shut.open()
    assert nested.tolist() == [[1, 2], [3, 1]]


def test_a_pending_function_result_becomes_a_tensor():
    release, kept = threading.Event(), np.arange(6.0).reshape(3, 2).T
    with eg.Executor() as loader:
        handle = loader.submit(lambda: release.wait() and kept)
        x = eg.asarray(handle, shape=(2, 3), dtype=eg.float64)
        doubled = x * 2
        assert not doubled.done()
        release.set()
    assert doubled.tolist() == (kept * 2).tolist()
    assert not np.shares_memory(x.numpy(), kept)


@pytest.mark.parametrize("result", [[1, 2], (1.0, 2.0), eg.asarray([1, 2], dtype=eg.float32)])
def test_a_finished_function_may_have_returned_numbers_or_a_tensor(result):
    handle = eg.current_executor().submit(lambda: result)
    handle.result()
    assert eg.asarray(handle, shape=2, dtype=eg.float32).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda: np.zeros(3, int), ValueError, r"shape \(3,\)"),
        (lambda: np.zeros(2), TypeError, "dtype float64"),
        (lambda: [0.5, 1], TypeError, "dtype float64"),
        (lambda: None, TypeError, "Python objects"),
        (lambda: {}["key"], KeyError, "key"),
    ],
)
def test_a_function_result_that_breaks_its_promise_fails_the_tensor(function, error, message):
    x = eg.asarray(eg.current_executor().submit(function), shape=2, dtype=int)
    with pytest.raises(error, match=message):
        x.numpy()


def test_a_handle_needs_a_shape_and_nothing_else_takes_one():
    with pytest.raises(TypeError, match="shape"):
        eg.asarray(eg.current_executor().submit(int))
    for given in ([1], eg.ones(1)):
        with pytest.raises(TypeError, match="reshape"):
            eg.asarray(given, shape=())


@pytest.mark.parametrize("borrow", [eg.from_dlpack, eg.asarray])
def test_a_producer_that_would_have_to_copy_cannot_be_borrowed_from(borrow):
    class Producer:
        def __dlpack__(self, *, copy=None, **options):
            if copy is False:
                raise BufferError("it needs a copy")
            return np.ones(2).__dlpack__(**options)

    assert borrow(Producer()).tolist() == [1, 1]
    with pytest.raises(BufferError, match="needs a copy"):
        borrow(Producer(), copy=False)
