"""Pickles of tensors, variables and generators are checkpoints, which must always load."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import eagerly as eg

RELEASED = (Path(__file__).parent / "fixtures" / "checkpoint.pickle").read_bytes()
"""Written by the first release, commit ffc6846. It is never written again."""


def written_now():
    return pickle.dumps(pickle.loads(RELEASED))


@pytest.mark.parametrize("read", [lambda: RELEASED, written_now])
def test_a_checkpoint_loads_whole(read):
    held = pickle.loads(read())
    assert (held["tensor"].tolist(), held["scalar"].item()) == ([[1.5, 3.5], [2.5, 4.5]], 10)
    w = held["variable"]
    assert (type(w), w.name, w.trainable, w.dtype) == (eg.Variable, "w", True, eg.float32)
    assert np.array_equal(w, np.arange(6).reshape(2, 3)) and held["again"] is w
    assert not held["frozen"].trainable
    assert held["generator"].integers(0, 1000, 4).tolist() == [553, 597, 499, 286]
    assert held["child"].integers(0, 1000, 4).tolist() == [330, 515, 247, 438]
    assert held["unseeded"].random().item() < 1


def test_a_new_pickle_has_only_public_names():
    words = {word for _, word, _ in pickletools.genops(written_now()) if isinstance(word, str)}
    assert {word for word in words if "eagerly" in word} == {"eagerly", "eagerly.random"}
    assert {word for word in words if word.startswith("_")} <= {"_reconstruct", "_frombuffer"}
