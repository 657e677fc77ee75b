import numpy as np
import pytest

import eagerly as eg

MODEL = np.ones((2, 3), np.int8)
CALLS = [
    *[
        ("arange", bounds, {})
        for bounds in [(5,), (0,), (2, -7, -3), (5, 2), (0, 1, 0.1), (1.0, 4)]
    ],
    ("arange", (0, 1e-300, 1e300), {}),
    ("arange", (np.int8(1), np.float32(3)), {"dtype": np.float64}),
    ("arange", (0, 3, 0.3), {"dtype": np.float32}),
    ("arange", (2**63, 2**63 + 3), {"dtype": np.uint64}),
    ("arange", (-(2**63), -(2**63) + 3), {"dtype": np.int64}),
    ("arange", (2**62, 2**62 + 3), {}),
    ("linspace", (0, 1, 7), {}),
    ("linspace", (0, 1, 0), {}),
    ("linspace", (0.1, 9, 7), {"endpoint": False, "dtype": np.float32}),
    ("linspace", (-5, 5, 4), {"dtype": np.int16}),
    ("linspace", (1j, 2, 3), {}),
    ("linspace", (np.float32([0, 1]), 2, 3), {}),
    ("eye", (3,), {}),
    ("eye", (2, 4), {"k": 1, "dtype": bool}),
    ("full", ((2, 1), True), {}),
    ("full", (3, -0.0), {}),
    ("full", ([2, 2], [1, 2]), {"dtype": np.float16}),
    ("full_like", (MODEL, 2.5), {}),
    ("full_like", (MODEL, 2.5), {"dtype": float}),
    ("ones", ((),), {}),
    ("ones", (np.array([2, 0]),), {"dtype": np.complex64}),
    ("ones_like", (MODEL,), {}),
    ("zeros", (np.int64(2),), {"dtype": int}),
    ("zeros_like", (MODEL,), {"dtype": bool}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_creation_gives_numpys_bits(name, args, kwargs):
    tensor, array = (getattr(module, name)(*args, **kwargs) for module in (eg, np))
    assert (tensor.shape, tensor.dtype) == (array.shape, array.dtype)
    assert tensor.tobytes() == array.tobytes()


def test_empty_shows_no_old_memory():
    assert eg.empty(100).tolist() == eg.empty_like(np.ones(100)).tolist() == [0] * 100


def test_writing_to_a_new_tensor_changes_no_other():
    for shape in ((), (2,)):
        eg.ones(shape)[...] = 5
        assert eg.all(eg.ones(shape) == 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: eg.ones((2, -1)), ValueError, "negative"),
        (lambda: eg.ones((2**40, 2**40)), ValueError, "no array can have"),
        (lambda: eg.zeros(1.5), TypeError, "integer"),
        (lambda: eg.zeros(1, dtype=str), TypeError, "strings"),
        (lambda: eg.full(2, [1, 2, 3]), ValueError, "full"),
        (lambda: eg.full(2, 1000, dtype=eg.int8), OverflowError, "1000"),
        (lambda: eg.arange(0, 1, 0), ValueError, "steps of 0"),
        (lambda: eg.arange(np.inf), ValueError, "inf"),
        (lambda: eg.arange(300, 303, dtype=eg.int8), OverflowError, "300"),
        (lambda: eg.linspace(0, 1, -1), ValueError, "negative"),
        (lambda: eg.eye(2, device="tpu:7"), ValueError, "tpu:7"),
    ],
)
def test_mistakes_raise_at_the_call(gate, call, error, message):
    gate()
    with pytest.raises(error, match=message):
        call()


def test_a_model_whose_length_depends_on_data_is_not_waited_for(gate):
    shut = gate()
    (found,) = eg.nonzero([1, 0, 1])
    made = [eg.zeros_like(found), eg.ones_like(found), eg.full_like(found, 7)]
    shut.open()
    assert [tensor.tolist() for tensor in made] == [[0, 0], [1, 1], [7, 7]]
