"""`check_gradients`: derivatives held to finite differences."""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from .. import ops
from .._base import leaves, rebuild
from .._ir import Array
from ..ops._core import Tensor
from ._forward import ForwardAccumulator
from ._tape import GradientTape, path_to

Mode: TypeAlias = Literal["forward", "reverse"]
Function: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]

# Steps, as powers of the precision: the usual one, a short one for a kink nearby, and a long one
# for a function with much rounding error. It is enough that one of them agrees.
_STEP_POWERS = (1 / 3, 0.45, 1 / 4)
_ROUNDING = 8  # how many units of the last place a result may be off by


def check_gradients(
    function: Callable[..., Any],
    /,
    *args: Any,
    order: int = 2,
    modes: Collection[Mode] = ("forward", "reverse"),
    rtol: float | None = None,
    atol: float = 0.0,
    seed: int = 0,
) -> None:
    """Raise `AssertionError` unless the derivatives of `function(*args)` match finite differences.

    Each real or complex array or number in `args`, which may be nested, is moved in a random
    direction, and the results are weighted at random. This waits for values.

    Args:
        order: Derivatives are checked up to this order, in every combination of the `modes`.
        rtol: By default the cube root of the coarsest precision among arguments and results: 6e-6
            for float64, and 5e-3 for float32.
        atol: Allowed besides, and besides the rounding error of the differences.
    """
    if operator.index(order) < 1 or not modes or not {"forward", "reverse"}.issuperset(modes):
        raise ValueError(
            "check_gradients needs an order of at least 1, and modes out of 'forward' and "
            f"'reverse', not {order} and {modes!r}"
        )
    given = leaves(args)
    varied = [at for at, leaf in enumerate(given) if _is_inexact(leaf)]

    def flat(values: Sequence[Tensor]) -> list[Tensor]:
        # Under names of their own, in case the function assigns to them.
        fresh = {at: value._snapshot() for at, value in zip(varied, values, strict=True)}
        result = function(*rebuild(args, (fresh.get(*pair) for pair in enumerate(given))))
        return [ops.asarray(leaf) for leaf in leaves(result) if _is_inexact(leaf)]

    point = [ops.asarray(given[at]).numpy() for at in varied]
    results = _evaluate(flat, point)
    if not point or not results:
        raise TypeError("check_gradients needs a real or complex argument, and such a result")
    eps = max(float(np.finfo(each.dtype).eps) for each in (*point, *results))
    names = [path_to(args, at, "args") for at in varied]
    rtol = eps ** (1 / 3) if rtol is None else rtol
    checker = _Checker(point, names, tuple(modes), eps, rtol, atol, np.random.default_rng(seed))
    with np.errstate(all="ignore"):
        checker.check(flat, order, "", 0.0)


def _is_inexact(leaf: Any) -> bool:
    if isinstance(leaf, Tensor | np.ndarray | np.generic):
        return leaf.dtype.kind in "fc"
    return isinstance(leaf, float | complex)


def _evaluate(function: Function, point: Sequence[Array]) -> list[Array]:
    return [result.numpy() for result in function(list(map(ops.asarray, point)))]


def _pull(function: Function, weights: Sequence[Array], point: Sequence[Tensor]) -> list[Tensor]:
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(point)
        results = function(point)
    return list(tape.gradient(results, point, weights, unconnected="zeros"))


def _push(function: Function, tangents: dict[int, Array], point: Sequence[Tensor]) -> list[Tensor]:
    with ForwardAccumulator([point[at] for at in tangents], list(tangents.values())) as forward:
        results = function(point)
    return list(forward.jvp(results, unconnected="zeros"))


def _peak(array: Array) -> float:
    """The greatest finite magnitude."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _products(first: Array, second: Array) -> Array:
    return np.ravel((first.conj().astype(np.complex128) * second).real)


@attrs.frozen
class _Checker:
    point: list[Array]
    names: list[str]
    modes: tuple[Mode, ...]
    eps: float
    rtol: float
    atol: float
    rng: "np.random.Generator"

    def check(self, function: Function, order: int, inner: str, size: float) -> None:
        """`function` is the derivative in the modes `inner` of one whose values have `size`."""
        results = _evaluate(function, self.point)
        size = max(size, *map(_peak, results))  # a derivative may be all cancellation
        directions = {at: self._random(x, _peak(x) or 1) for at, x in enumerate(self.point)}
        weights = [self._random(result, 1) for result in results]
        derivatives = {
            "forward": partial(_push, function, directions),
            "reverse": partial(_pull, function, weights),
        }
        gradients = _evaluate(derivatives["reverse"], self.point) if "reverse" in self.modes else []
        for at, direction in directions.items():  # one by one, lest a large one hide a small one
            compare = partial(self._compare, function, at, direction, size)
            if "reverse" in self.modes:
                slope = _products(gradients[at], direction).sum()
                compare(f"reverse{inner}", partial(self._weighted_gap, slope, weights))
            if "forward" in self.modes:
                tangents = _evaluate(partial(_push, function, {at: direction}), self.point)
                compare(f"forward{inner}", partial(self._elementwise_gap, tangents))
        for mode in self.modes if order > 1 else ():
            self.check(derivatives[mode], order - 1, f" over {mode}{inner}", size)

    def _random(self, like: Array, size: float) -> Array:
        """Uneven, and nowhere near zero."""
        shape = (2, *like.shape)
        real, imag = self.rng.uniform(0.3, 1, shape) * self.rng.choice([-size, size], shape)
        return np.asarray(real + 1j * imag if like.dtype.kind == "c" else real, like.dtype)

    def _compare(
        self,
        function: Function,
        at: int,
        direction: Array,
        size: float,
        mode: str,
        gap: Callable[[list[Array], float], str | None],
    ) -> None:
        complaints = []
        for step in (self.eps**power for power in _STEP_POWERS):
            ahead, behind = (
                _evaluate(function, [*self.point[:at], moved, *self.point[at + 1 :]])
                for moved in (self.point[at] + step * direction, self.point[at] - step * direction)
            )
            slopes = [np.asarray((a - b) / (2 * step)) for a, b in zip(ahead, behind, strict=True)]
            complaints.append(gap(slopes, self.atol + _ROUNDING * self.eps * size / step))
            if complaints[-1] is None:
                return
        raise AssertionError(f"the derivative by {self.names[at]}, in {mode} mode, {complaints[0]}")

    def _weighted_gap(
        self, got: float, weights: list[Array], slopes: list[Array], noise: float
    ) -> str | None:
        terms = np.concatenate(list(map(_products, weights, slopes)))
        allowed = self.rtol * np.linalg.norm(terms) + noise * terms.size**0.5
        if abs(got - terms.sum()) <= allowed < np.inf:
            return None
        return f"is {got:.8g} along a random direction; finite differences give {terms.sum():.8g}"

    def _elementwise_gap(self, got: list[Array], slopes: list[Array], noise: float) -> str | None:
        for index, (have, want) in enumerate(zip(got, slopes, strict=True)):
            gaps = np.abs(have - want)
            if not np.all(gaps <= self.rtol * _peak(want) + noise):
                worst = gaps.argmax()
                return (
                    f"is {have.item(worst):.8g} along a random direction, at element {worst} of "
                    f"result {index}; finite differences give {want.item(worst):.8g}"
                )
        return None
