"""What one element of an elementwise call is, as an expression that a back end can compile."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._ir import DType, Kind

if TYPE_CHECKING:
    from .._ir import Call

BOOL = np.dtype(bool)

# What a term is, if it is not the result of a ufunc.
OPERAND, CONSTANT, CAST, SELECT = "<operand>", "<constant>", "<cast>", "<select>"


class Term(NDArrayOperatorsMixin):
    """One number. Ufuncs, operators and `np.where` make longer terms, as NumPy would type them."""

    def __init__(self, how: str, dtype: DType, parts: Sequence["Term"] = (), value: Any = None):
        self.how, self.dtype, self.parts = how, dtype, parts
        self.value = value  # a constant's, or whatever names an operand for the back end

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        return _applied(ufunc, inputs) if method == "__call__" and not options else NotImplemented

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its operands; use `np.where`")

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return where(*args) if function is np.where else NotImplemented


def operand(name: object, dtype: DType) -> Term:
    return Term(OPERAND, dtype, value=name)


def term_of(call: "Call", operands: Sequence[Term]) -> Term:
    """One element of an elementwise op, a cast or a selection."""
    op, dtype = call.op, call.output.dtype
    if op.kind is Kind.CAST:
        return cast(operands[0], dtype)
    if op.kind is Kind.SELECT:
        return where(operands[0], *(cast(x, dtype) for x in operands[1:]))
    if op.ufunc is not None:
        return cast(_applied(op.ufunc, operands), dtype)
    assert op.scalar_fn is not None
    return cast(op.scalar_fn(*operands), dtype)


def cast(x: Term | complex, dtype: DType) -> Term:
    if not isinstance(x, Term):
        return Term(CONSTANT, dtype, value=np.array(x, dtype))
    return x if x.dtype == dtype else Term(CAST, dtype, [x])


def where(condition: Term, if_true: Term | complex, if_false: Term | complex) -> Term:
    dtype = np.result_type(*(x.dtype if isinstance(x, Term) else x for x in (if_true, if_false)))
    return Term(SELECT, dtype, [cast(condition, BOOL), cast(if_true, dtype), cast(if_false, dtype)])


def _applied(ufunc: np.ufunc, operands: Sequence[Any]) -> Term:
    *loop, result = ufunc.resolve_dtypes((*(getattr(x, "dtype", type(x)) for x in operands), None))
    return Term(name_of(ufunc), result, [*map(cast, operands, loop)])


def name_of(ufunc: Any) -> str:
    """The name of one of NumPy's ufuncs or of SciPy's `erf`. Anyone else's may have any name."""
    ufunc = ufunc.resolve_dtypes.__self__  # an op may hold a stand-in that loads it on first use
    name: str = ufunc.__name__
    home = sys.modules.get("scipy.special" if name == "erf" else "numpy._core.umath")
    return name if getattr(home, name, None) is ufunc else ""
