"""What happens when a NumPy function or a ufunc is called with a tensor.

It becomes an op if there is one with the same meaning. Otherwise NumPy computes on the values.
"""

import inspect
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import numpy as np

from ..._base import replace
from .. import _array as xp
from .._array import compare, is_elementwise, op_of_ufunc
from .._core import Tensor, UnsupportedDTypeError, apply
from .._state import Variable, check_ahead, store
from ._equivalents import equivalent_of

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_COMMON = frozenset({Tensor, Variable, np.ndarray, bool, int, float, complex})
_WRITE_TO_FIRST = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_REDUCTIONS: dict[np.ufunc, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_and: "all",
    np.logical_or: "any",
}
_ACCUMULATIONS: dict[np.ufunc, str] = {np.add: "cumsum", np.multiply: "cumprod"}


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if method == "__call__" and not kwargs and _COMMON.issuperset(map(type, inputs)):
        results = _attempt(_ufunc_as_op, (ufunc, method, inputs, kwargs), {})
        return _on_values(ufunc, inputs, {}, False) if results is NotImplemented else results
    outputs = kwargs.get("out", ())
    others = set(map(type, (*inputs, *outputs))) - _COMMON
    if others and any(_overrides(kind, "__array_ufunc__") for kind in others):
        return NotImplemented
    if _are_plain(others) and all(isinstance(output, Tensor) for output in outputs):
        params = {key: value for key, value in kwargs.items() if key != "out"}
        if outputs and method == "__call__" and not params and _has_op(ufunc):
            _attempt(check_ahead, (op_of_ufunc(ufunc), inputs, outputs), {"broadcasts": True})
        results = _attempt(_ufunc_as_op, (ufunc, method, inputs, params), {})
        if results is not NotImplemented:
            if not outputs:
                return results
            for result, output in zip(
                results if ufunc.nout > 1 else [results], outputs, strict=True
            ):
                store(
                    ufunc.__name__,
                    result,
                    output,
                    broadcasts=method == "__call__" and not ufunc.signature,
                )
            return outputs if ufunc.nout > 1 else outputs[0]
    return _on_values(getattr(ufunc, method), inputs, kwargs, writes_to_first=method == "at")


def _ufunc_as_op(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], params: dict[str, Any]
) -> Any:
    if method == "__call__" and not params:
        if ufunc is np.matmul:
            return xp.matmul(*inputs)
        if ufunc is np.vecdot:
            return xp.vecdot(*inputs)
        if _has_op(ufunc):
            op = op_of_ufunc(ufunc)
            return compare(op, *inputs) if ufunc in _COMPARISONS else apply(op, *inputs)
    name = {"reduce": _REDUCTIONS, "accumulate": _ACCUMULATIONS}.get(method, {}).get(ufunc)
    if name is None or not xp.asarray(inputs[0]).ndim:
        return NotImplemented
    if method == "accumulate" and params.get("axis", 0) is None:  # an error, unlike in `cumsum`
        return NotImplemented
    return _try(getattr(Tensor, name), inputs, {"axis": 0, **params})


@lru_cache(maxsize=1024)
def _has_op(ufunc: np.ufunc) -> bool:
    return is_elementwise(ufunc) and bool(ufunc.types)


def call_function(
    function: Callable[..., Any],
    types: Collection[type],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    others = set(types) - _COMMON
    if others and any(_overrides(kind, "__array_function__") for kind in others):
        return NotImplemented
    equivalent = equivalent_of(function)
    if equivalent is not None and _are_plain(others):
        given = {key: value for key, value in kwargs.items() if key != "out" or value is not None}
        result = _try(equivalent, args, given)
        if result is not NotImplemented:
            return result
    args, kwargs = _with_targets_in_place(function, args, kwargs)
    # A tensor in a container that `replace` does not walk would bring the call back here.
    undispatched = function if others else getattr(function, "_implementation", function)
    return _on_values(undispatched, args, kwargs, writes_to_first=function in _WRITE_TO_FIRST)


def _with_targets_in_place(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with `out` given by name, and a first argument to write to by position."""
    names = _positional_names(function)
    if "out" in names[: len(args)] and len(args) <= len(names):
        at = names.index("out")
        return args[:at], dict(**dict(zip(names[at:], args[at:], strict=False)), **kwargs)
    if function in _WRITE_TO_FIRST and not args and names and names[0] in kwargs:
        return (kwargs[names[0]],), {key: kwargs[key] for key in kwargs if key != names[0]}
    return args, kwargs


@lru_cache(maxsize=1024)
def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a compiled function need not have a signature
        return ()
    return tuple(each.name for each in parameters if each.kind < each.VAR_POSITIONAL)


def _overrides(kind: type, protocol: str) -> bool:
    """Whether `kind` is another library's array, which NumPy will ask next."""
    return hasattr(kind, protocol) and not issubclass(kind, np.ndarray)


def _are_plain(kinds: Collection[type]) -> bool:
    """Whether nothing is lost by making tensors of them, as a mask or a unit would be."""
    return not any(issubclass(kind, np.ndarray) and kind is not np.memmap for kind in kinds)


def _try(equivalent: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _accepts(equivalent, len(args), tuple(kwargs)):
        return NotImplemented
    return _attempt(equivalent, args, kwargs)


def _attempt(equivalent: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return equivalent(*args, **kwargs)
    except UnsupportedDTypeError as error:
        if hasattr(error, "__notes__"):  # an earlier node's failure, which was just delivered
            raise
        return NotImplemented
    except np.exceptions.AxisError as error:
        if error.ndim != 0 or hasattr(error, "__notes__"):
            raise
        return NotImplemented  # many of NumPy's functions grant a 0-d array one axis


@lru_cache(maxsize=1024)
def _accepts(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _on_values(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    writes_to_first: bool,
) -> Any:
    """Wait, and let NumPy compute. It writes to copies of tensors, which are then assigned."""
    targets: list[tuple[Tensor, Any]] = []
    read: list[Tensor] = []

    def value_of(tensor: Tensor) -> Any:
        read.append(tensor)
        return tensor.result()

    def writable(tensor: Tensor) -> Any:
        read.append(tensor)
        targets.append((tensor, tensor.result().copy()))
        return targets[-1][1]

    def restore(item: Any) -> Any:
        return next((tensor for tensor, array in targets if array is item), item)

    if writes_to_first and args and isinstance(args[0], Tensor):
        args = (writable(args[0]), *args[1:])
    if "out" in kwargs:
        kwargs = {**kwargs, "out": replace(kwargs["out"], Tensor, writable)}
    args, kwargs = replace((args, kwargs), Tensor, value_of)
    how = f"by NumPy's `{getattr(function, '__name__', function)}`, for which there is no op"
    if writes := writes_to_first or kwargs.get("out") is not None:
        for tensor in read:
            tensor._check_conversion(how)
    result = function(*args, **kwargs)
    for tensor in () if writes or _has_no_gradient(result) else read:
        tensor._check_conversion(how)
    for tensor, array in targets:
        tensor[...] = array
    return replace(result, np.ndarray, restore) if targets else result


def _has_no_gradient(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return all(map(_has_no_gradient, result))
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind in "biuSU"
    return result is None or isinstance(result, int | str | np.dtype)
