"""Users' say in differentiation: `custom_gradient`, `recompute_grad` and `define_gradient`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .. import ops
from .._base import leaves, leaves_as, map_leaves, rebuild
from .._queues import ambient
from ..ops._array import CustomOp
from ..ops._core import Tensor, current_tracer, is_built_in
from ._core import (
    Recorder,
    describe,
    differentiate,
    is_followed,
    is_inexact,
    like,
    override,
    table,
    traced_eagerly,
    zeros_as,
)
from ._tape import as_direction


def _is_recording() -> bool:
    return any(isinstance(each, Recorder) for each in ambient.get().interceptors)


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _frozen(leaf: Any) -> Any:
    """The present value of a tensor or a variable."""
    if not isinstance(leaf, Tensor):
        return leaf
    tensor = leaf._read()
    tensor._current()
    return tensor._snapshot()


def _checked(
    name: str, gradients: Sequence[Any], operands: Sequence[Any], needed: Sequence[bool]
) -> list[Any]:
    return [
        as_direction(gradient, operand, f"the gradient that {name} gave for operand {at}")
        if wanted and gradient is not None
        else None
        for at, (gradient, operand, wanted) in enumerate(
            zip(gradients, operands, needed, strict=False)
        )
    ]


def _filled(gradients: Sequence[Any], results: Sequence[Any]) -> list[Tensor]:
    """Users get real zeros, and tensors that they may write to."""
    pairs = zip(gradients, results, strict=True)
    return [zeros_as(result) if g is None else g._snapshot() for g, result in pairs]


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Decorate a function that returns its result and a function for its gradient.

    That one takes a gradient for each tensor of the result. It returns one for each positional
    argument, nested as the argument is and with its shapes, or None for zero.
    """
    name = _name(function)

    def call(*args: Any, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
        pair = function(*args, **kwargs)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise TypeError(f"{name} must return its result and a function for its gradient")
        result = map_leaves(lambda leaf: _frozen(ops.asarray(leaf)), pair[0])
        if (tracer := current_tracer()) is not None:
            operands = [leaf for leaf in leaves(args) if type(leaf) is Tensor]
            result = map_leaves(lambda leaf: tracer.note_custom_gradient(leaf, operands), result)
        return result, pair[1]

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        args = map_leaves(_frozen, args)
        if not _is_recording():
            return call(*args, **kwargs)[0]
        places = [at for at, leaf in enumerate(leaves(args)) if type(leaf) is Tensor]
        operands = [leaf._snapshot() for leaf in leaves(args) if type(leaf) is Tensor]
        # The ops inside are recorded too: the gradient may use them, and be differentiated.
        with traced_eagerly(allows_conversions=True) as tracer:
            passed = set(map(tracer.slot, operands))
            result, backward = call(*args, **kwargs)
            values = leaves(result)
            read = tracer.sources_of([*map(tracer.slot, values), *(tracer.converted or ())])
        others = [tracer.inputs[~slot] for slot in read if slot not in passed]
        nesting, likes = map_leaves(type, args), list(map(like, values))

        def rule(g: Sequence[Any], needed: list[bool], operands_like: list[Any]) -> list[Any]:
            if any(needed[len(places) :]):
                raise NotImplementedError(
                    f"{name} uses a watched tensor or variable that it has no gradient for; pass "
                    "that as a positional argument, or through `stop_gradient`"
                )
            given = backward(*_filled(g, likes))
            wrapped = isinstance(given, tuple | list) and not isinstance(nesting[0], tuple | list)
            given = (given,) if len(nesting) == 1 and not wrapped else given
            flat = leaves_as(nesting, given, f"the gradients that {name} gave")
            return _checked(name, [flat[at] for at in places], operands_like, needed)

        derivative = describe("*operands", together=rule)
        derivative.from_user = True
        tensors = *operands, *filter(is_followed, others), *values
        return rebuild(result, override(derivative, len(values), *tensors))

    return wrapper


def recompute_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have tapes keep only what `function` reads, and apply its ops again in the backward pass.

    The Python code runs once. The ops see the same random draws and values of variables again.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _is_recording():
            return function(*args, **kwargs)
        with traced_eagerly() as tracer:
            result = function(*args, **kwargs)
            flat = list(map(_frozen, leaves(result)))
            values = list(filter(is_inexact, flat))
            outputs = list(map(tracer.slot, values))
        again, inputs = tracer.as_function(outputs)
        derivative = describe(
            "*operands",
            together=lambda g, needed, operands: differentiate(again, operands, needed, g),
        )
        derivative.only_saves_memory = True
        results = iter(override(derivative, len(values), *inputs, *values))
        return rebuild(result, [next(results) if is_inexact(leaf) else leaf for leaf in flat])

    return wrapper


def define_gradient(op: CustomOp, rule: Callable[..., Any] | None = None, /) -> Any:
    """Give an op made by `define_op` its gradient. `define_gradient(op)` is a decorator.

    Args:
        rule: Takes the gradient of the result, the result, the operands and the keyword attributes.
            The first two are tuples if the op has several results. It returns a gradient for each
            operand, in that operand's shape, or None for zero.
    """
    if not isinstance(op, CustomOp):
        raise TypeError(f"define_gradient needs what `define_op` returned, not {op!r}")
    if rule is None:
        return functools.partial(define_gradient, op)
    name = op.op.name
    if is_built_in(name):
        raise ValueError(f"{name} is a built-in op; to change its gradient, use `custom_gradient`")

    def together(g: Any, out: Any, needed: list[bool], operands: list[Any], **params: Any) -> Any:
        params.pop("_spelling", None)
        g = tuple(_filled(g, out)) if type(out) is tuple else g._snapshot()
        given = rule(g, *map_leaves(_frozen, (out, *operands)), **params)
        given = given if isinstance(given, tuple | list) else (given,)
        if len(given) != len(operands):
            raise ValueError(
                f"the rule of {name} gave {len(given)} gradients for {len(operands)} operands"
            )
        return _checked(f"the rule of {name}", given, operands, needed)

    table[op.op] = describe("*operands", together=together)
    table[op.op].from_user = True
    return rule
