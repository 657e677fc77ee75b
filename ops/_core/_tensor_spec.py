"""`TensorSpec`: the tensors that a traced function takes."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

import attrs
from numpy.typing import DTypeLike

from ..._ir import DType, Spec
from ._dtypes import as_dtype

__all__ = ["TensorSpec"]


@attrs.frozen(init=False)
class TensorSpec:
    """A dtype and a shape, in which None stands for any length."""

    shape: tuple[int | None, ...]
    dtype: DType

    def __init__(self, shape: Iterable[SupportsIndex | None], dtype: DTypeLike) -> None:
        lengths = tuple([None if n is None else operator.index(n) for n in shape])
        if any(n is not None and n < 0 for n in lengths):
            raise ValueError(f"shape {lengths} has a negative length; None stands for any")
        self.__attrs_init__(lengths, as_dtype(dtype))

    @property
    def free(self) -> tuple[int, ...]:
        """The axes that may have any length."""
        return tuple(axis for axis, length in enumerate(self.shape) if length is None)

    def admits(self, spec: Spec) -> bool:
        if spec.dtype != self.dtype or spec.ndim != len(self.shape):
            return False
        return all(n is None or n == m for n, m in zip(self.shape, spec.shape, strict=True))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"
