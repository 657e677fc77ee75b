"""The ops that copy a tensor, to another dtype or layout."""

import numpy as np

from ..._ir import Array, DType, Kind, Shape, Spec, spec_of
from ._declare import CHEAP, composite, declare
from ._dispatch import apply, constant
from ._examples import Example, Sampler, one_operand
from ._keys import AnyInt
from ._tensor import Tensor


def check_cast(source: DType, target: DType) -> None:
    if source.kind == "c" and target.kind not in "bc":
        raise TypeError(f"a cast from {source} to {target} drops the imaginary part; use `real`")


def _astype_rule(x: Spec, *, dtype: DType) -> tuple[Shape, DType]:
    check_cast(x.dtype, dtype)
    return x.shape, dtype


def _astype_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(), draw.dtype(), 0, 100)
    return [x], {"dtype": draw.dtype("c" if x.dtype.kind == "c" else "biufc")}


ASTYPE = declare("astype", Kind.CAST, rule=_astype_rule, cost=CHEAP, example=_astype_example)


PACK = declare(
    "pack", Kind.CAST, rule=lambda x: spec_of(x.shape, x.dtype), cost=CHEAP, example=one_operand()
)
"""A copy in C order."""


def copied(x: Tensor) -> Tensor:
    """For a composite that would otherwise give its operand, or a view of it, as its result."""
    return apply(PACK, x)


def _number(*, value: float, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return np.array(value, dtype)


@composite(
    "number", reference=_number, example=lambda draw: ([], {"value": 3, "dtype": draw.dtype()})
)
def NUMBER(*, value: AnyInt | float, dtype: DType) -> Tensor:
    """A length, or an expression in lengths, as an operand."""
    return apply(PACK, constant(_number(value=value, dtype=dtype)))
