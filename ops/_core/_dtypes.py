"""The dtypes, and questions about them. Nothing here waits for a value."""

import builtins
from functools import lru_cache
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import DTypeLike

from ..._ir import DType
from ._lengths import present
from ._tensor import Tensor

__all__ = [
    "bool",
    "can_cast",
    "complex64",
    "complex128",
    "finfo",
    "float16",
    "float32",
    "float64",
    "iinfo",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "result_type",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

DTypeKind: TypeAlias = DTypeLike | tuple[DTypeLike, ...]

bool: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

DTYPES = (
    *(bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
    *(float16, float32, float64, complex64, complex128),
)

_NATIVE = {dtype.newbyteorder(order): dtype for dtype in DTYPES for order in ("<", ">")}
_REFUSED_KINDS = {
    "O": "Python objects",
    "S": "strings",
    "T": "strings",
    "U": "strings",
    "M": "datetimes",
    "m": "time differences",
}


class UnsupportedDTypeError(TypeError):
    """NumPy has the dtype, and tensors do not."""


def as_dtype(dtype: DTypeLike | None) -> DType:
    """The native dtype that `dtype` stands for. Raises `TypeError` if tensors cannot have it."""
    given = np.dtype(dtype)
    try:
        return _NATIVE[given]
    except KeyError:
        content = "records" if given.names else _REFUSED_KINDS.get(given.kind, "these values")
        raise UnsupportedDTypeError(
            f"a tensor cannot hold {content} (dtype {given}); "
            "convert to bool, or to an integer, float or complex dtype of up to 64 bits a part"
        ) from None


def _dtype_of(x: Any) -> DType:
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)


def can_cast(from_: Tensor | DTypeLike, to: DTypeLike, /) -> builtins.bool:
    """Whether type promotion can take `from_` to `to`."""
    return np.can_cast(_dtype_of(from_), as_dtype(to))


def result_type(*arrays_and_dtypes: Tensor | DTypeLike | complex) -> DType:
    """The dtype that these promote to. A Python scalar counts for its kind, not its width."""
    kinds = [x.dtype if isinstance(x, Tensor) else present(x) for x in arrays_and_dtypes]
    return np.result_type(*kinds)


def isdtype(dtype: DTypeLike, kind: DTypeKind) -> builtins.bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "real floating", or a tuple of them."""
    return np.isdtype(dtype, kind)  # type: ignore[arg-type]


@attrs.frozen
class FloatInfo:
    """The limits of a floating-point dtype, or of each part of a complex one."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's other name for `smallest_normal`."""
        return self.smallest_normal


@attrs.frozen
class IntegerInfo:
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Tensor | DTypeLike, /) -> FloatInfo:
    """The limits of a floating-point or complex dtype, or of a tensor's, as Python numbers."""
    return _float_info(_dtype_of(type))


@lru_cache(maxsize=len(DTYPES))
def _float_info(dtype: DType) -> FloatInfo:
    info = np.finfo(dtype)
    eps, most, least, tiny = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, most, least, tiny, info.dtype)


def iinfo(type: Tensor | DTypeLike, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's, as Python numbers."""
    return _integer_info(_dtype_of(type))


@lru_cache(maxsize=len(DTYPES))
def _integer_info(dtype: DType) -> IntegerInfo:
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)
