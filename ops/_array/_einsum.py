"""`einsum`, as diagonals, sums and matrix products."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._ir import Shape
from .._core import Example, Operand, Sampler, Tensor, apply, composite, copied
from . import _reductions
from ._conversion import astype
from ._products import DIAGONAL, contract
from ._shapes import permute_dims, squeeze

__all__ = ["einsum"]

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_ELLIPSIS_LABELS = "".join(map(chr, range(0x100, 0x140)))  # one for each axis that NumPy allows


class _Term(NamedTuple):
    tensor: Tensor
    labels: str  # one for each axis

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return permute_dims(self.tensor, tuple(map(self.labels.index, labels)))


def _parse(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """The labels of each operand's axes and of the result's, with ellipses spelt out."""

    def mistake(reason: str) -> ValueError:
        return ValueError(f"einsum {subscripts!r} of shapes {list(shapes)}: {reason}")

    def spell(term: str, hidden: int) -> str:
        return term.replace("...", _ELLIPSIS_LABELS[:hidden][::-1])

    left, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(map(_TERM.fullmatch, [*terms, output])):
        raise mistake("each term must be letters, with at most one '...'")
    if len(terms) != len(shapes):
        raise mistake(f"there are {len(terms)} terms for {len(shapes)} operands")
    inputs, hidden, lengths = [], 0, dict[str, int]()
    for term, shape in zip(terms, shapes, strict=True):
        spare = len(shape) - len(term.replace("...", ""))
        if spare < 0 or (spare and "..." not in term):
            raise mistake(f"{term!r} does not fit {len(shape)} axes")
        inputs.append(spell(term, spare))
        hidden, own = max(hidden, spare), dict[str, int]()
        for label, length in zip(inputs[-1], shape, strict=True):
            if own.setdefault(label, length) != length or (
                length != 1 and lengths.setdefault(label, length) != length
            ):
                raise mistake(f"the lengths of {label if label.isascii() else '...'!r} differ")
    counts = Counter(filter(str.isalpha, left))
    if not arrow:
        output = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    if hidden and "..." not in output:
        raise mistake("the result needs '...' too")
    if any(label not in counts or output.count(label) > 1 for label in output.replace("...", "")):
        raise mistake("each letter of the result must appear once there, and in an operand")
    return inputs, spell(output, hidden)


def _without_repeats(term: _Term) -> _Term:
    tensor, labels = term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            tensor = apply(DIAGONAL, tensor, offset=0, axes=(first, labels.index(label, first + 1)))
            labels = labels.replace(label, "", 2) + label
    return _Term(tensor, labels)


def _without(term: _Term, unwanted: set[str]) -> _Term:
    """Sum over the axes with these labels."""
    tensor, labels = term
    axes = tuple(axis for axis, label in enumerate(labels) if label in unwanted)
    if any(tensor.shape[axis] != 1 for axis in axes):
        tensor = _reductions.sum(tensor, axis=axes, dtype=tensor.dtype)
    elif axes:
        tensor = squeeze(tensor, axis=axes)
    return _Term(tensor, "".join(label for label in labels if label not in unwanted))


def _multiply(left: _Term, right: _Term, needed: set[str]) -> _Term:
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    rows = [label for label in left.labels if label not in shared]
    columns = [label for label in right.labels if label not in shared]
    first, second = left.arranged(batch + rows + summed), right.arranged(batch + summed + columns)
    return _Term(contract(first, second, len(batch), len(summed)), "".join(batch + rows + columns))


def _multiply_all(terms: list[_Term], output: str, lengths: dict[str, int]) -> _Term:
    """Greedily: next the pair that shares a label and gives the smallest result."""

    def needed(pair: tuple[int, int]) -> set[str]:
        return set(output).union(*(term.labels for i, term in enumerate(terms) if i not in pair))

    def rank(pair: tuple[int, int]) -> tuple[bool, int]:
        first, second = (set(terms[index].labels) for index in pair)
        kept = (first | second) & needed(pair)
        return first.isdisjoint(second), math.prod(lengths[label] for label in kept)

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=rank)
        product = _multiply(terms[pair[0]], terms[pair[1]], needed(pair))
        terms = [term for index, term in enumerate(terms) if index not in pair] + [product]
    return terms[0]


def _example(draw: Sampler) -> Example:
    sized = ["ij,jk->ik", "ij,kj", "ij,ij->i", "ij->j"]
    others = ["ii", "iji->ji", "i,j", "...ij,...jk->...ki", "bij,bjk,kl->lbi", "i,i,i->", "ij->ji"]
    subscripts = draw.choice(sized if draw.size else sized + others)
    lengths, dtype = {label: draw.shape(min_dims=2)[0] for label in "bijkl"}, draw.dtype()
    terms = subscripts.partition("->")[0].replace("...", "b").split(",")
    operands = [draw.array(tuple(lengths[label] for label in term), dtype) for term in terms]
    return operands, {"subscripts": subscripts}


@composite("einsum", reference=lambda *x, subscripts: np.einsum(subscripts, *x), example=_example)
def EINSUM(*operands: Tensor, subscripts: str) -> Tensor:
    inputs, output = _parse(subscripts, [x.shape for x in operands])
    dtype = np.result_type(*(x.dtype for x in operands))
    terms = [
        _without_repeats(_Term(astype(x, dtype, copy=False), labels))
        for x, labels in zip(operands, inputs, strict=True)
    ]
    axes = [dict(zip(term.labels, term.tensor.shape, strict=True)) for term in terms]
    lengths = {
        label: np.broadcast_shapes(*(each.get(label, 1) for each in axes))[0]
        for label in set().union(*inputs)
    }
    # An axis that is broadcast is as good as absent, and a label in one term can be summed at once.
    terms = [
        _without(term, {label for label, length in own.items() if length != lengths[label]})
        for term, own in zip(terms, axes, strict=True)
    ]
    counts = Counter(output + "".join(term.labels for term in terms))
    lone = {label for label, count in counts.items() if count == 1}
    result = _multiply_all([_without(term, lone) for term in terms], output, lengths)
    rearranged_only = len(terms) == 1 and all(lengths[label] == 1 for label in lone)
    return copied(result.arranged(output)) if rearranged_only else result.arranged(output)


def einsum(subscripts: str, /, *operands: Operand, optimize: object = True) -> Tensor:
    """Sums of products in Einstein's notation, as NumPy reads it: `einsum("ij,jk->ik", a, b)`.

    Operands are always multiplied in pairs, in an order that keeps what lies between small, so
    `optimize` changes nothing. The result is never a view.
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes its subscripts first, as a string, not {type(subscripts)}")
    return apply(EINSUM, *operands, subscripts=subscripts)
