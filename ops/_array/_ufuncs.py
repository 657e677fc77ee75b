"""The op of any ufunc: NumPy's, SciPy's, Numba's or another library's."""

import sys
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..._ir import DType, Kind, Op, Shape, Spec, registry
from .._core import (
    DEAR,
    as_dtype,
    broadcast_shape,
    free_name,
    is_built_in,
    loop_dtypes,
    register_user_op,
)


@lru_cache(maxsize=1024)
def op_of_ufunc(ufunc: Any) -> Op:
    """The built-in op that `ufunc` computes, or else a new one."""
    for op in tuple(registry.values()):
        if op.ufunc is ufunc and op.kind is Kind.ELEMENTWISE and is_built_in(op.name):
            return op
    return define_ufunc(ufunc, ufunc.__name__)


def is_elementwise(ufunc: np.ufunc) -> bool:
    """Whether `ufunc` works element by element on numbers, as far as it has loops yet."""
    return ufunc.signature is None and not (ufunc.types and all("O" in t for t in ufunc.types))


def define_ufunc(function: Any, name: str, can_raise: bool = True) -> Op:
    ufunc: np.ufunc = getattr(function, "ufunc", function)  # Numba wraps its own
    if not is_elementwise(ufunc):
        raise TypeError(
            f"the ufunc {name} works on {'whole axes' if ufunc.signature else 'Python objects'}; "
            "give define_op a rule, and a function that returns arrays of numbers"
        )
    name = free_name(name)

    def loop(*kinds: Any) -> tuple[DType, ...]:
        if len(kinds) != ufunc.nin:
            raise TypeError(f"{name} takes {ufunc.nin} operands, and got {len(kinds)}")
        if function is not ufunc:  # Numba compiles a loop on the first call that needs it
            function(*(kind() if isinstance(kind, type) else np.empty(0, kind) for kind in kinds))
        return tuple(map(as_dtype, loop_dtypes(name, ufunc, *kinds)))

    def promote(*kinds: Any) -> tuple[DType, ...]:
        return loop(*kinds)[: ufunc.nin]

    def rule(*specs: Spec) -> tuple[Shape, DType] | list[tuple[Shape, DType]]:
        dtypes = loop(*(spec.dtype for spec in specs))[ufunc.nin :]
        results = [(broadcast_shape(name, *specs), dtype) for dtype in dtypes]
        return results if ufunc.nout > 1 else results[0]

    declare = partial(Op, name, rule=rule, promote=promote, cost=2 * DEAR)
    if ufunc.nout > 1:
        return register_user_op(declare(Kind.OPAQUE, reference=ufunc))
    may_fail = can_raise and not _is_trusted(ufunc)
    return register_user_op(declare(Kind.ELEMENTWISE, ufunc=ufunc, can_fail=lambda *_: may_fail))


def _is_trusted(ufunc: np.ufunc) -> bool:
    """Whether it is NumPy's or SciPy's. The engine would lose an exception from another's loop."""
    libraries = map(sys.modules.get, ("numpy", "scipy.special"))
    return any(getattr(library, ufunc.__name__, None) is ufunc for library in libraries)
