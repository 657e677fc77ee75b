"""Views with another dtype."""

import attrs
import numpy as np
import pytest

import eagerly as eg
from eagerly._devices._checks import bind_untrusted
from eagerly._ir._op import registry
from eagerly._ir._spec import spec_of

Z = (np.arange(12.0) + 1j * np.arange(12.0, 24)).reshape(3, 4)


def test_the_parts_of_a_complex_tensor_share_its_memory():
    z = eg.asarray(Z)
    for view, expected in (z.real, Z.real), (z.T.imag, Z.T.imag), (z.view("f8"), Z.view("f8")):
        assert np.shares_memory(view.numpy(), z.numpy())
        assert view.numpy().strides == expected.strides
        np.testing.assert_array_equal(view.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_the_engine_reads_parts_in_place(dtype, gate):
    def program(z):
        shifted = z.T[::-1] + 1j
        return z.real**2 + z.imag**2, shifted.imag - shifted.real, (z + z).view("i4") >> 3

    array = np.random.default_rng(0).normal(size=(150, 400)).view(complex).astype(dtype)
    eg.warm_up()
    with eg.Executor() as executor:
        shut = gate(executor)
        results = program(eg.asarray(array))
        shut.open()
        for result, expected in zip(results, program(array), strict=True):
            np.testing.assert_array_equal(result.numpy(), expected, strict=True)
        assert not executor.statistics().plain


@pytest.mark.parametrize(
    ("make", "dtype", "error", "message"),
    [
        (lambda: eg.zeros(()), "f4", ValueError, "needs a last axis"),
        (lambda: eg.zeros(3), "c16", ValueError, "divides into items of complex128"),
        (lambda: eg.zeros((2, 3)).T, "f4", ValueError, "must be contiguous"),
        (lambda: eg.zeros(3, dtype="u1"), bool, TypeError, "valid bool"),
        (lambda: eg.zeros(3), "U2", TypeError, "U2"),
    ],
)
def test_a_view_that_cannot_be_taken_raises_at_the_call(make, dtype, error, message):
    with pytest.raises(error, match=message):
        make().view(dtype)


def test_wider_items_of_a_strided_tensor_follow_it_but_cannot_be_written():
    x = eg.zeros((2, 3))
    pairs = x[:, 1:].view(complex)
    x[0] = 1
    assert pairs.tolist() == [[1 + 1j], [0]]
    with pytest.raises(ValueError, match="read-only"):
        pairs[0] = 2


def test_a_write_through_a_view_reaches_a_variable_also_in_a_trace():
    v = eg.Variable(np.zeros(2, complex))
    v.view(float)[1] = 3
    eg.function(lambda: v.imag.__setitem__(1, 4))()
    assert v.tolist() == [3j, 4j]


def test_one_graph_serves_views_of_any_length():
    def program(z):
        return (z.view(float) * 2).view(complex).imag.reshape(-1)

    traced = eg.function(program, input_signature=[eg.TensorSpec((None, None), eg.complex128)])
    for z in Z, Z[:1, :3].copy():
        np.testing.assert_array_equal(traced(z), program(z))


def test_a_length_that_depends_on_data_is_rescaled():
    x = eg.arange(6.0)
    assert x[x > 1].view(complex).tolist() == [2 + 3j, 4 + 5j]


def test_bits_have_no_gradient():
    def write(x):
        x = x * 1
        x.view("f4")[0] = 1
        return x.sum()

    assert eg.grad(lambda x: x.view("f4").sum() + x.sum())(np.ones(2)).tolist() == [1, 1]
    with pytest.raises(NotImplementedError, match="view as float32 has no gradient"):
        eg.grad(write)(np.ones(2))


def test_a_view_from_outside_must_be_aligned_and_inside_its_operand():
    floats = (spec_of((4,), np.dtype("f4")),)
    with pytest.raises(TypeError, match="aligned"):
        bind_untrusted(registry["view"], floats, (("dtype", np.dtype("f8")),))
    with pytest.raises(TypeError, match="complex"):
        bind_untrusted(registry["imag_view"], floats, ())
    with pytest.raises(ValueError, match="reaches outside"):
        bind_untrusted(attrs.evolve(registry["imag_view"], rule=lambda x: (x, 4)), floats, ())
