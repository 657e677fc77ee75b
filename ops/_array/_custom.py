"""Users' own ops: `define_op`."""

import inspect
import operator
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, overload

import numpy as np

from ..._base import count_references
from ..._ir import UNKNOWN, Array, Kind, Op, Spec, spec_of
from .._core import (
    Operand,
    Tensor,
    apply,
    as_dtype,
    as_shape,
    broadcast_shape,
    free_name,
    register_user_op,
)
from ._conversion import adopt
from ._ufuncs import define_ufunc, op_of_ufunc

__all__ = ["CustomOp", "define_op"]


class CustomOp:
    """What `define_op` returns. Call it with operands by position and attributes by keyword.

    Attributes:
        op: the declaration, by which other parts of eagerly know the op.
    """

    def __init__(self, op: Op, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self.op = op

    def __call__(self, /, *operands: Operand, **params: Any) -> Any:
        if not params:
            return apply(self.op, *operands)
        if not self.op.user_code:
            raise TypeError(f"{self.op.name} takes no keywords, and got {', '.join(params)}")
        plain = {key: _plain(self.op.name, key, value) for key, value in params.items()}
        # Calls are cached by their params, and the function may tell 1 from 1.0 and True.
        return apply(self.op, *operands, **plain, _spelling=repr(plain))

    def __repr__(self) -> str:
        return repr(self.op)


@overload
def define_op(
    function: Callable[..., Any],
    /,
    *,
    rule: Callable[..., Any] | None = None,
    name: str | None = None,
    can_raise: bool = True,
) -> CustomOp: ...
@overload
def define_op(
    *, rule: Callable[..., Any] | None = None, name: str | None = None, can_raise: bool = True
) -> Callable[[Callable[..., Any]], CustomOp]: ...
def define_op(
    function: Callable[..., Any] | None = None,
    /,
    *,
    rule: Callable[..., Any] | None = None,
    name: str | None = None,
    can_raise: bool = True,
) -> Any:
    """Make a tensor op of a NumPy function or a ufunc. It also works as a decorator.

    Args:
        function: Takes read-only arrays and keyword attributes, and returns an array or a tuple of
            them. It runs on a worker thread.
        rule: Takes the same arguments, but each operand has only `shape`, `dtype`, `ndim` and
            `size`. It returns `(shape, dtype)`, or a list of those for several results. A length
            that depends on data is None. By default the one result has the operands' broadcast
            shape and promoted dtype. A ufunc needs no rule.
        name: What errors and statuses call the op. By default it is the function's name.
        can_raise: False promises that a ufunc never raises, which lets it join fused batches. Only
            a ufunc that is neither NumPy's nor SciPy's needs it.
    """
    if function is None:
        return partial(define_op, rule=rule, name=name, can_raise=can_raise)
    if not callable(function):
        raise TypeError(f"define_op needs a function or a ufunc, not {function!r}")
    if rule is None and isinstance(getattr(function, "ufunc", function), np.ufunc):
        if name is None and can_raise:
            op = op_of_ufunc(function)
        else:
            op = define_ufunc(function, function.__name__ if name is None else name, can_raise)
    else:
        name = name or getattr(function, "__name__", type(function).__name__)
        op = _define_function(function, rule, free_name(str(name)))
    return CustomOp(op, function)


def _plain(name: str, key: str, value: Any) -> Any:
    """A param as data that cannot change before the op runs."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str | np.dtype):
        return value
    if isinstance(value, tuple | list):
        return tuple(_plain(name, key, item) for item in value)
    if isinstance(value, type) and issubclass(value, np.generic | int | float | complex):
        return np.dtype(value)
    raise TypeError(
        f"{name}: attribute {key!r} is a {type(value).__name__}, not None, a number, a string, "
        "a dtype or a tuple of those; pass arrays by position"
    )


def _define_function(
    function: Callable[..., Any], rule: Callable[..., Any] | None, name: str
) -> Op:
    def checked_rule(*specs: Spec, _spelling: str = "", **params: Any) -> Spec | list[Spec]:
        _check_arguments(name, function, specs, params)
        if rule is None:
            if not specs:
                raise TypeError(f"{name} has no operands to take its shape from; give it a rule")
            dtype = np.result_type(*(spec.dtype for spec in specs))
            return spec_of(broadcast_shape(name, *specs), dtype)
        return _declared(name, rule(*specs, **params))

    def run(*arrays: Array, _spelling: str = "", **params: Any) -> Any:
        results = [function(*map(Tensor._present, arrays), **params)]
        several = isinstance(results[0], tuple | list)
        if several:
            results = list(results[0])
        # The engine reuses what it is given, and the function may reuse what it kept.
        shared = [count > 0 for count in count_references(results)]
        owned = tuple(map(_own, results, shared))
        return owned if several else owned[0]

    return register_user_op(Op(name, Kind.OPAQUE, rule=checked_rule, reference=run, user_code=True))


def _own(result: Any, shared: bool) -> Array:
    if result is None:
        raise TypeError("the op's function returned None instead of an array")
    if type(result) is np.ndarray and result.flags.owndata and not shared:
        return result
    return adopt(result)


def _check_arguments(
    name: str, function: Callable[..., Any], specs: tuple[Spec, ...], params: dict[str, Any]
) -> None:
    try:
        inspect.signature(function).bind(*specs, **params)
    except ValueError:
        pass  # a compiled function need not have a signature
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


def _declared(name: str, declaration: Any) -> Spec | list[Spec]:
    """What a user's rule returned, as specs in C order."""

    def one(result: Any) -> Spec:
        shape, dtype = (result.shape, result.dtype) if isinstance(result, Spec) else result
        if dtype is None:
            raise TypeError("the dtype is None")
        lengths = list(shape) if np.iterable(shape) else [shape]
        as_shape([length for length in lengths if length is not None])
        shape = tuple(UNKNOWN if n is None else operator.index(n) for n in lengths)
        return spec_of(shape, as_dtype(dtype))

    try:
        if isinstance(declaration, Spec) or not isinstance(declaration[-1], tuple | list | Spec):
            return one(declaration)
        return [one(result) for result in declaration]
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(
            f"the rule of {name} returned {declaration!r}, "
            f"not (shape, dtype) or a list of those: {error}"
        ) from None
