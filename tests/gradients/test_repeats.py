"""A backward pass that has recurred is traced, so every rule must bear tracing."""

import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly._ir._op import registry
from eagerly.gradients._core import _repeats
from eagerly.gradients._core._table import table
from eagerly.ops._core._dispatch import apply
from eagerly.ops._core._examples import Sampler

REFUSED = {"custom_result"}  # by design, outside a traced function
OPS = [op for op in registry.values() if op in table and op.example and op.name not in REFUSED]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_a_traced_backward_pass_gives_the_bits_of_the_plain_one(op, monkeypatch):
    monkeypatch.setattr(_repeats, "_USES_BEFORE_TRACING", 1)
    rng = np.random.default_rng(zlib.crc32(op.name.encode()))
    for dtype in "ffdD":
        monkeypatch.setattr(_repeats, "_passes", {})
        arrays, attrs = op.example(Sampler(rng, [np.dtype(dtype)]))
        found = []
        for _ in range(2):
            operands = list(map(eg.asarray, arrays))
            sources = [x for x in operands if x.dtype.kind in "fc"]
            with eg.GradientTape() as tape:
                tape.watch(sources)
                result = apply(op, *operands, **attrs)
                parts = result if isinstance(result, tuple) else [result]
                targets = [eg.sin(each) for each in parts if each.dtype.kind in "fc"]
            eg.sync()
            found.append(tape.gradient(targets, sources, unconnected="zeros"))
        for plain, traced in zip(*found, strict=True):
            np.testing.assert_array_equal(traced.numpy(), plain.numpy(), strict=True)
