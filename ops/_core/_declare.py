"""Short ways to declare an op of each kind. `Op` says what the options mean."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._devices import RETIRED_OPS
from ..._ir import DType, Kind, Op, Shape, Spec, register, registry
from ._axes import int_tuple, reduced_shape
from ._examples import Example, Sampler
from ._lengths import relaxed_traces
from ._tracer import trace

# Nanoseconds for a float32 element.
CHEAP = 0.25  # bound by memory, as addition is
MODERATE = 2.0  # a vectorised function, as exp is
LIGHT = 5.0  # a short scalar function, as hypot is
DEAR = 10.0  # a scalar function, as tan is

GIL_CHUNK = 2**18
"""How many elements to give at once to a NumPy function that keeps the GIL: a few milliseconds."""


def declare(name: str, kind: Kind, **options: Any) -> Op:
    return register(Op(name, kind, **options))


_user_names: set[str] = set()


def is_built_in(name: str) -> bool:
    return name in RETIRED_OPS or (name in registry and name not in _user_names)


def free_name(name: str) -> str:
    """`name`, changed if need be so that no built-in op has it."""
    return f"user.{name}" if is_built_in(name) else name


def register_user_op(op: Op) -> Op:
    """It takes the name from any earlier op, which goes on working for whoever holds it."""
    _user_names.add(op.name)
    registry[op.name] = op
    return op


def as_shape(shape: int | Sequence[int]) -> Shape:
    """A length or several, as a tuple of Python ints."""
    result = int_tuple(shape)
    if result and (any(n < 0 for n in result) if relaxed_traces else min(result) < 0):
        raise ValueError(f"shape {result} has a negative length")
    return result


def broadcast_shape(name: str, *specs: Spec) -> Shape:
    try:
        return np.broadcast_shapes(*(spec.shape for spec in specs))
    except ValueError:
        shapes = " and ".join(str(spec.shape) for spec in specs)
        raise ValueError(f"{name}: shapes {shapes} cannot be broadcast together") from None
    except RuntimeError as error:  # too many axes
        raise ValueError(f"{name}: {error}") from None


def loop_dtypes(name: str, ufunc: np.ufunc, *kinds: Any) -> tuple[DType, ...]:
    """The dtypes of the loop that NumPy picks: the operands', then the result's."""
    try:
        return ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    except TypeError as error:
        listed = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
        raise TypeError(f"{name} is not defined for {listed}") from error


def promoted(*kinds: Any) -> DType:
    """The common dtype of what an op's `promote` is told: dtypes, and Python scalars' types."""
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))


def elementwise(
    name: str,
    ufunc: np.ufunc,
    cost: float,
    *,
    domain: tuple[float, float] = (-3, 3),
    kinds: str = "biufc",
    **options: Any,
) -> Op:
    """An op that a ufunc with one result computes. Examples keep to `domain` and `kinds`."""

    def rule(*specs: Spec) -> tuple[Shape, DType]:
        dtypes = loop_dtypes(name, ufunc, *(spec.dtype for spec in specs))
        return broadcast_shape(name, *specs), dtypes[-1]

    def promote(*given: Any) -> tuple[DType, ...]:
        return loop_dtypes(name, ufunc, *given)[:-1]

    def example(draw: Sampler) -> Example:
        looped = {np.dtype(types[0]).kind for types in ufunc.types} & set(kinds)
        dtype, shape = draw.dtype("".join(sorted(looped))), draw.shape()
        shapes = [shape, *(draw.broadcastable(shape) for _ in range(ufunc.nin - 1))]
        return [draw.array(each, dtype, *domain) for each in shapes], {}

    options = {"rule": rule, "promote": promote, "example": example, **options}
    return declare(name, Kind.ELEMENTWISE, ufunc=ufunc, cost=cost, **options)


def reduction(name: str, ufunc: np.ufunc, **options: Any) -> Op:
    """`ufunc.reduce`, with the params `axis` (a sorted tuple), `keepdims` and `dtype`."""

    def rule(x: Spec, *, axis: Shape, keepdims: bool, dtype: DType) -> tuple[Shape, DType]:
        ufunc.resolve_dtypes((dtype, dtype, None), signature=(dtype, None, None), reduction=True)
        if ufunc.identity is None and any(x.shape[index] == 0 for index in axis):
            raise ValueError(f"{name} of shape {x.shape} over axes {axis} has no elements to take")
        return reduced_shape(x.shape, axis, keepdims), dtype

    def example(draw: Sampler) -> Example:
        x = draw.array(draw.shape(min_side=int(ufunc.identity is None)), draw.dtype())
        dtype = np.asarray(ufunc.reduce(np.ones(1, x.dtype))).dtype
        return [x], {
            "axis": draw.axes(x.shape),
            "keepdims": draw.choice([False, True]),
            "dtype": dtype,
        }

    options = {"rule": rule, "cost": 0.3, "example": example, **options}
    return declare(name, Kind.REDUCTION, ufunc=ufunc, **options)


def view(name: str, reference: Callable[..., Any], **options: Any) -> Op:
    """An op that only changes strides. Apply it with `take_view`, so that writes pass through."""
    return declare(name, Kind.VIEW, reference=reference, **options)


def opaque(
    name: str, reference: Callable[..., Any], rule: Callable[..., Any], **options: Any
) -> Op:
    """An op that is one NumPy call outside the engine, unless it has a `lowering`."""
    return declare(name, Kind.OPAQUE, reference=reference, rule=rule, **options)


def composite(name: str, **options: Any) -> Callable[[Callable[..., Any]], Op]:
    """Decorate a function of tensors to make it one op: one node, fused like the ops inside it."""

    def decorate(function: Callable[..., Any]) -> Op:
        rule = partial(trace, function)
        return declare(name, Kind.COMPOSITE, rule=rule, decomposition=function, **options)

    return decorate
