import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import eagerly as eg


def test_einsum_agrees_with_numpy_on_random_subscripts():
    rng = np.random.default_rng(0)
    for _ in range(300):
        lengths = dict(zip("abcD", rng.choice([0, 1, 2, 2, 3, 3, 3], 4).tolist(), strict=True))
        terms, operands = [], []
        for _ in range(rng.integers(1, 5)):
            term = "".join(rng.choice([*lengths], rng.integers(4)))
            own = {label: 1 if rng.random() < 0.15 else n for label, n in lengths.items()}
            hidden = [(), (), (2,), (3, 1)][rng.integers(4)]
            shape = [own[label] for label in term]
            terms.append(term[:1] + "..." * bool(hidden) + term[1:])
            values = rng.integers(-3, 4, (*shape[:1], *hidden, *shape[1:]))
            operands.append(values.astype(rng.choice([*"?bif"])))
        subscripts = ",".join(terms)
        if rng.random() < 0.7:
            kept = [label for label in lengths if label in subscripts and rng.random() < 0.5]
            subscripts += "->" + "".join(rng.permutation([*kept, "..."]))
        expected = np.einsum(subscripts, *operands)
        result = eg.einsum(subscripts, *operands).numpy()
        assert_array_equal(result, expected, subscripts, strict=True)


def test_einsum_avoids_a_huge_intermediate():
    x = eg.ones(1_000_000)
    assert eg.einsum("i,j,i,j->", x, x, x, x).numpy() == 1e12


def test_einsum_never_gives_a_view():
    x = eg.zeros((2, 2))
    same = eg.einsum("ij->ij", x)
    same[0, 0] = 1
    x[1, 1] = 2
    assert same.numpy().tolist() == [[1, 0], [0, 0]]
    assert x.numpy().tolist() == [[0, 0], [0, 2]]


@pytest.mark.parametrize(
    "subscripts", ["ij", "ijk,jk", "ij,ij", "ii,jk", "ij,jk->l", "ij,jk->ii", "i1,jk", "...,jk->k"]
)
def test_bad_subscripts_raise_at_the_call(subscripts):
    with pytest.raises(ValueError, match="einsum"):
        eg.einsum(subscripts, np.ones((2, 3)), np.ones((3, 4)))


@pytest.mark.parametrize("axes", [0, 1, 2, ([0, -1], [1, 2]), (1, 0), ((), ())])
def test_tensordot_takes_a_count_or_pairs_of_axes(axes):
    x, y = np.random.default_rng(0).normal(size=(2, 3, 3, 3))
    assert_allclose(eg.tensordot(x, y, axes=axes).numpy(), np.tensordot(x, y, axes), strict=True)


def test_vecdot_conjugates_its_first_operand():
    assert eg.vecdot([1j, 2], [1j, 3]).numpy() == 7


@pytest.mark.parametrize(
    ("function", "options", "shape"),
    [
        (eg.matmul, {}, (2, 3)),
        (eg.matmul, {}, ()),
        (eg.vecdot, {}, (2, 1)),
        (eg.vecdot, {}, (4, 3)),
        (eg.vecdot, {"axis": -2}, (3,)),
        (eg.tensordot, {}, (3, 2)),
        (eg.tensordot, {"axes": 3}, (2, 3)),
        (eg.tensordot, {"axes": -1}, (2, 3)),
    ],
)
def test_shapes_that_do_not_fit_raise_at_the_call(function, options, shape):
    with pytest.raises(ValueError, match=function.__name__):
        function(np.ones((2, 3)), np.ones(shape), **options)
