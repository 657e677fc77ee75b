"""Every differentiable op, held to finite differences on the examples that its declaration draws.

EAGERLY_GRADIENT_EXAMPLES sets how many are drawn for each op, for a longer search.
"""

import os
import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly._ir._op import Kind, registry
from eagerly.gradients._core._table import table
from eagerly.ops._core._dispatch import apply
from eagerly.ops._core._examples import Sampler

EXAMPLES = int(os.environ.get("EAGERLY_GRADIENT_EXAMPLES", "4"))
DOUBLES = [np.dtype("d"), np.dtype("D")]

NOT_DIFFERENTIABLE = {
    *("all", "any", "argmax", "argmin", "argsort", "count_nonzero", "isin", "nonzero"),
    *("searchsorted", "top_k", "check_labels", "signbit", "isfinite", "isinf", "isnan"),
    *("equal", "not_equal", "greater", "greater_equal", "less", "less_equal", "matrix_rank"),
    *(name for name in registry if name.startswith(("bitwise_", "logical_", "random_"))),
    *("arange", "eye", "asarray", "part"),  # which are never given a tensor that is followed
    *("number", "guard"),  # which have no operands
    *("stop_gradient", "reread", "custom_result"),  # whose rules are not their derivatives
}

# Taken at import, before other tests define ops.
OPS = [op for op in registry.values() if op.name not in NOT_DIFFERENTIABLE and not op.user_code]


def projectors(columns):
    return columns[..., None, :] * eg.conj(columns)[..., None, :, :]


def settled_by_qr(q, r):
    side = min(r.shape[-2:])
    return q[..., :side], r, projectors(q[..., side:]).sum(-1)


def settled_by_svd(u, s, vh):
    side, v = s.shape[-1], eg.conj(vh).mT
    terms = u[..., None, :side] * eg.conj(v)[..., None, :, :side]
    return terms, s, *(projectors(basis[..., side:]).sum(-1) for basis in (u, v))


# What a factorization leaves open, such as phases, has no derivative. These keep the rest.
SETTLED = {
    "eig": lambda values, vectors: (values, projectors(vectors)),
    "eigh": lambda values, vectors: (values, projectors(vectors)),
    "qr": settled_by_qr,
    "svd": settled_by_svd,
}


def is_inexact(values):
    values = values if isinstance(values, tuple | list) else [values]
    return any(value.dtype.kind in "fc" for value in values)


def test_every_op_has_a_rule_or_a_decomposition_or_is_marked():
    assert [op.name for op in OPS if op not in table and op.kind is not Kind.COMPOSITE] == []
    assert set(registry) >= NOT_DIFFERENTIABLE


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_derivatives_match_finite_differences_to_second_order(op):
    rng, checked = np.random.default_rng(zlib.crc32(op.name.encode())), 0
    for attempt in range(20 * EXAMPLES):
        arrays, attrs = op.example(
            Sampler(rng, [DOUBLES[(checked if attempt < 10 * EXAMPLES else attempt) % 2]])
        )

        def function(*operands, attrs=attrs):
            result = apply(op, *operands, **attrs)
            return SETTLED[op.name](*result) if op.name in SETTLED else result

        if not is_inexact(arrays) or not is_inexact(function(*map(eg.asarray, arrays))):
            continue
        try:
            eg.check_gradients(function, *arrays, seed=attempt)
        except Exception as error:
            error.add_note(f"{op.name} of {[(a.shape, a.dtype) for a in arrays]} with {attrs}")
            raise
        checked += arrays[0].size > 1 or attempt >= 10 * EXAMPLES
        if checked == EXAMPLES:
            break
    assert checked
