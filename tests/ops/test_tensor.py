import copy
import pickle

import numpy as np
import pytest

import eagerly as eg
from eagerly._ir._spec import spec_of
from eagerly.ops._core import trace


def test_repr_shows_values_that_are_there():
    assert repr(eg.asarray([1.5, 2], dtype=eg.float32)) == "Tensor([1.5, 2. ], dtype=float32)"
    assert repr(eg.zeros((0, 2), dtype=int)) == "Tensor([], shape=(0, 2), dtype=int64)"


def test_repr_says_why_there_are_none(gate):
    shut = gate()
    pending, cancelled, failed = eg.ones((2, 3)), eg.ones(1), eg.take([1], [5])
    cancelled.cancel()
    assert repr(pending) == "<Tensor float64[2, 3] pending>"
    assert repr(eg.nonzero(pending)[0]) == "<Tensor int64[?] pending>"
    shut.open()
    eg.wait([failed])
    assert repr(cancelled) == "<Tensor float64[1] cancelled>"
    assert repr(failed) == "<Tensor int64[1] failed with IndexError>"
    with pytest.raises(IndexError):
        eg.sync()


def test_repr_of_an_outdated_view_submits_nothing(gate):
    x = eg.asarray([1, 2, 3])
    tail = x[1:]
    with eg.Executor(in_flight_limit=2) as executor:
        shut = gate(executor)
        x += 1
        assert repr(tail) == "<Tensor int64[2] pending>"
        shut.open()
    assert repr(tail) == "Tensor([3, 4], dtype=int64)"


def test_a_traced_tensor_says_so():
    seen = []
    trace(lambda x: seen.extend([repr(x), str(x)]) or x, spec_of((2,), eg.int8))
    assert seen == ["<Tensor int8[2] traced>"] * 2


def test_tensors_are_hashed_by_identity():
    first, second = eg.ones(2), eg.ones(2)
    assert {first: 1, second: 2}[second] == 2


def test_a_tensor_with_no_axes_is_a_number():
    x = eg.asarray(2.567)
    assert (bool(x), int(x), float(x), complex(x)) == (True, 2, 2.567, 2.567)
    assert (f"{x:.1f}", f"{x}", round(x, 2), round(x)) == ("2.6", "2.567", 2.57, 3)
    assert "abc"[eg.asarray(1)] == "b"


def test_wrong_conversions_raise_without_waiting(gate):
    gate()
    with pytest.raises(ValueError, match="ambiguous"):
        bool(eg.ones(2))
    for convert, shape in [(float, 2), (range, ()), (len, ()), (iter, ())]:
        with pytest.raises(TypeError):
            convert(eg.ones(shape))


def test_length_and_iteration_do_not_wait(gate):
    shut = gate()
    x = eg.ones((3, 2))
    assert (len(x), x.nbytes) == (3, 48)
    for index, row in enumerate(x):
        row += index
    shut.open()
    assert str(x) == str(np.array([[1.0, 1], [2, 2], [3, 3]]))
    assert [row[0].item() for row in reversed(x)] == [3, 2, 1]
    assert 3 in x and 4 not in x and None not in x


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_tied_to_nothing(clone):
    base = eg.arange(4, dtype=eg.int16)
    twin = clone(base[::-2])
    base[:] = 0
    twin += 1
    assert (type(twin), twin.dtype, twin.tolist()) == (eg.Tensor, eg.int16, [4, 2])
    assert base.tolist() == [0] * 4


def test_numpy_gets_a_read_only_view_or_its_own_copy():
    x = eg.ones(3)
    assert not np.asarray(x).flags.writeable
    assert np.shares_memory(np.asarray(x, copy=False), x.numpy())
    np.array(x)[:] = 0
    assert np.asarray(x, np.int8).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="copy"):
        np.asarray(x, np.int8, copy=False)


class OldConsumer:
    """Asks as consumers did before DLPack 1.0."""

    def __init__(self, tensor, **options):
        self.__dlpack__ = lambda **_: tensor.__dlpack__(**options)


def test_dlpack_shares_memory_only_when_asked_and_marked_read_only():
    x = eg.arange(6.0).reshape(2, 3).T
    for producer in (x, OldConsumer(x)):
        exported = np.from_dlpack(producer)
        assert exported.tolist() == x.tolist()
        assert not np.shares_memory(exported, x.numpy())
    shared = np.from_dlpack(x, copy=False)
    assert np.shares_memory(shared, x.numpy()) and not shared.flags.writeable
    assert np.shares_memory(np.from_dlpack(OldConsumer(x, copy=False)), x.numpy())
    with pytest.raises(BufferError, match="device"):
        x.__dlpack__(dl_device=(2, 0))


def test_memory_lent_through_dlpack_is_not_reused():
    x = eg.zeros(100_000)
    shared = np.from_dlpack(x, copy=False)
    x[0] = 1
    x += 1
    assert x[0].item() == 2
    assert not shared.any()


def test_the_default_device_is_the_first_cpu():
    x = eg.ones(1, device="cpu")
    assert str(x.device) == "cpu:0"
    assert x.to_device(x.device).device == eg.__array_namespace_info__().default_device()
    with pytest.raises(ValueError, match="tpu"):
        x.to_device("tpu")
