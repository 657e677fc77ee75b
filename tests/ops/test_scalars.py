"""Reductions and elements act as NumPy's scalars do, and are handles all the same."""

import asyncio
import copy
from collections import Counter

import numpy as np
import pytest

import eagerly as eg

SCALARS = {
    "a sum": lambda xp: xp.sum(xp.ones(2)),
    "an element": lambda xp: xp.ones(2)[0],
    "a product": lambda xp: xp.ones(2) @ xp.ones(2),
    "arithmetic": lambda xp: xp.asarray(1.0) * 2,
    "a copy": lambda xp: copy.copy(xp.sum(xp.ones(2))),
    "a cast": lambda xp: xp.sum(xp.ones(2)).astype("f"),
    "an integer": lambda xp: xp.argmax(xp.arange(3)),
    "unstacked": lambda xp: xp.unstack(xp.ones(2))[0],
}
ARRAYS = {
    "asarray": lambda xp: xp.asarray(1.0),
    "zeros": lambda xp: xp.zeros(()),
    "ones": lambda xp: xp.ones(()),
    "full_like": lambda xp: xp.full_like(xp.ones(()), 2),
    "a view": lambda xp: xp.ones(2)[0, ...],
    "a copy of one": lambda xp: xp.ones(()).copy(),
}


@pytest.mark.parametrize("make", (SCALARS | ARRAYS).values(), ids=SCALARS | ARRAYS)
def test_an_operator_in_place_replaces_a_scalar_and_changes_an_array(make):
    def totals(xp):
        total, seen = make(xp), []
        for _ in range(3):
            total += 0.5
            seen.append(total)
        return [float(each) for each in seen]

    assert totals(eg) == totals(np)


def test_a_write_through_a_view_of_a_scalar_leaves_it():
    total = eg.sum(eg.ones(2))
    row = total[None]
    row += 1
    assert (total.item(), row.tolist()) == (2, [3])


def test_a_scalar_whose_update_failed_has_its_last_good_value():
    total = eg.sum(eg.ones(2))
    total += eg.take(eg.ones(2), 5)
    with pytest.raises(IndexError):
        total.item()
    assert total.item() == 2


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "float32"])
def test_elements_are_hashed_by_value(dtype):
    labels = np.array([1, 0, 1, 1], dtype)
    pending = eg.asarray(eg.Executor().submit(np.copy, labels), shape=4, dtype=dtype)
    assert Counter(pending) == Counter(labels) and set(pending) == set(labels)
    assert {1: "one"}[pending[eg.asarray(2)]] == "one"


def test_integer_results_are_keys():
    assert Counter(map(eg.argmax, eg.eye(2)[[0, 1, 1]])) == {0: 1, 1: 2}


@pytest.mark.parametrize("dtype", [int, float])
def test_waiting_for_equal_scalars_never_blocks_and_keeps_them_apart(dtype, gate):
    ones, shut = eg.ones(2, dtype=dtype), gate()
    results = [eg.sum(ones), eg.sum(ones), ones[0]]

    async def main():
        gathered = asyncio.gather(*results)
        done, pending = await asyncio.wait(results, timeout=0)
        assert not done and pending == set(results)
        shut.open()
        return await gathered

    with pytest.raises(TimeoutError):
        eg.wait(results, timeout=0)
    assert asyncio.run(main()) == [2, 2, 1]
    assert len(eg.wait(results)[0]) == len(list(eg.as_completed(results))) == 3
