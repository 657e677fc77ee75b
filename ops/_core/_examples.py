"""Drawing valid operands for an op, so that tests and benchmarks can cover the whole registry."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np

from ..._ir import Array, DType, Shape

T = TypeVar("T")

Example: TypeAlias = tuple[Sequence[Array], dict[str, Any]]
"""Operands and params."""

FLAG = (False, True)


@attrs.frozen
class Sampler:
    """What an op's `example` draws from.

    Attributes:
        dtypes: those to choose among, where the op allows one of them.
        size: about how many elements the main operand has. With None, axes are short and may be
            empty.
    """

    rng: "np.random.Generator"
    dtypes: Sequence[DType]
    size: int | None = None

    def choice(self, options: Sequence[T]) -> T:
        return options[int(self.rng.integers(len(options)))]

    def dtype(self, kinds: str = "biufc", half: bool = True) -> DType:
        """A dtype of one of NumPy's `kinds`; float16 only if `half`."""
        allowed = [d for d in self.dtypes if d.kind in kinds and (half or d != np.float16)]
        widest = {"b": "?", "i": "i8", "u": "u8", "f": "f8", "c": "c16"}
        return self.choice(allowed or [np.dtype(widest[kind]) for kind in kinds])

    def shape(self, min_dims: int = 0, max_dims: int = 4, min_side: int = 0) -> Shape:
        if self.size is not None:
            ndim = min(max(min_dims, 2), max_dims)
            return (max(round(math.pow(self.size, 1 / max(ndim, 1))), min_side, 1),) * ndim
        sides = [max(side, min_side) for side in (0, 1, 1, 2, 2, 3, 3, 3, 4, 5)]
        return tuple(self.choice(sides) for _ in range(self.rng.integers(min_dims, max_dims + 1)))

    def broadcastable(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`; that very shape when a size is asked for."""
        if self.size is not None or self.rng.random() < 0.5:
            return shape
        tail = shape[self.rng.integers(len(shape) + 1) :]
        return tuple(self.choice([length, 1]) for length in tail)

    def axis(self, shape: Shape) -> int:
        return self.choice(range(len(shape)))

    def axes(self, shape: Shape) -> Shape:
        return tuple(axis for axis in range(len(shape)) if self.rng.random() < 0.6)

    def array(self, shape: Shape, dtype: DType, low: float = -3, high: float = 3) -> Array:
        """Uniform values from `low` to `high`, as far as the dtype allows."""
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        if dtype.kind in "iu":
            least = max(math.ceil(low), np.iinfo(dtype).min)
            return np.asarray(self.rng.integers(least, max(least, int(high)) + 1, shape), dtype)
        values = self.rng.uniform(low, high, shape)
        if dtype.kind == "c":
            return np.asarray(values + 1j * self.rng.uniform(-1, 1, shape), dtype)
        return np.asarray(values, dtype)


def one_operand(
    kinds: str = "biufc", min_dims: int = 0, min_side: int = 0, **params: Any
) -> Callable[[Sampler], Example]:
    """The `example` of an op of one array.

    Each param is given as a sequence to choose from, or as a function of the sampler and the
    array's shape, such as `Sampler.axis`.
    """

    def example(draw: Sampler) -> Example:
        x = draw.array(draw.shape(min_dims, min_side=min_side), draw.dtype(kinds))
        return [x], {
            name: how(draw, x.shape) if callable(how) else draw.choice(how)
            for name, how in params.items()
        }

    return example
