"""Memory is reused on the word of reference counts, so those are checked at the start."""

import numpy as np
import pytest

import eagerly as eg
from eagerly._base import _ownership


def test_this_python_counts_references_as_reuse_assumes():
    assert _ownership.counts_are_exact


@pytest.mark.parametrize("error", [-1, 1])
def test_a_python_that_counts_otherwise_is_noticed(monkeypatch, error):
    monkeypatch.setattr(_ownership, "_BASELINE", _ownership._BASELINE + error)
    assert not _ownership._counts_each_holder()


@pytest.mark.parametrize("is_exact", [True, False])
def test_nothing_is_overwritten_unless_the_counts_are_exact(monkeypatch, is_exact):
    monkeypatch.setattr(_ownership, "counts_are_exact", is_exact)
    x = eg.asarray(np.zeros(100_000))
    before = x.numpy().ctypes.data
    x[3] = 1
    assert (x.numpy().ctypes.data == before) == is_exact
    assert eg.sum(x * 2 + x).item() == 3
