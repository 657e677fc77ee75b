# mypy: disable-error-code="misc"
"""How Python, NumPy and DLPack consumers read a tensor. Whatever needs the value waits for it."""

import math
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..._base import extend
from ..._ir import Array
from ..._running import wait_for
from .. import _array as xp
from .._core import Tensor
from ._calls import call_function, call_ufunc
from ._methods import TensorMethods

_DLPACK_CPU = (1, 0)


@extend(Tensor)
class Protocols(TensorMethods):
    __slots__ = ()

    def item(self: "Tensor", *index: Any) -> Any:
        """Wait, and give the only element, or the one at `index`, as a Python number."""
        return self.result().item(*index)

    def tolist(self: "Tensor") -> Any:
        """Wait, and give the elements as nested lists of Python numbers."""
        return self.result().tolist()

    def tobytes(self: "Tensor") -> bytes:
        """Wait, and give the elements' bytes in C order."""
        return self.result().tobytes()

    def __bool__(self: "Tensor") -> bool:
        if self.size != 1:
            raise ValueError(f"the truth of a {self._spec} tensor is ambiguous; use `any` or `all`")
        return bool(self.result())

    def __int__(self: "Tensor") -> int:
        return int(_number(self))

    def __float__(self: "Tensor") -> float:
        self._check_conversion("by `float`")
        return float(_number(self))

    def __complex__(self: "Tensor") -> complex:
        self._check_conversion("by `complex`")
        return complex(_number(self))

    def __index__(self: "Tensor") -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"only an integer tensor can be an index, and this is {self._spec}")
        return operator.index(_number(self))

    def __round__(self: "Tensor", ndigits: int | None = None) -> Any:
        return round(_number(self), ndigits)

    def __trunc__(self: "Tensor") -> int:
        return int(self)

    def __floor__(self: "Tensor") -> int:
        return math.floor(_number(self))  # type: ignore[no-any-return]

    def __ceil__(self: "Tensor") -> int:
        return math.ceil(_number(self))  # type: ignore[no-any-return]

    def __len__(self: "Tensor") -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length, and cannot be iterated over")
        return self.shape[0]

    def __iter__(self: "Tensor") -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self: "Tensor", value: object) -> bool:
        matches: Any = self == value
        return matches is not False and bool(xp.any(matches))

    def __str__(self: "Tensor") -> str:
        return repr(self) if self._is_traced() else str(self.result())

    def __format__(self: "Tensor", spec: str) -> str:
        return format(self.result(), spec) if spec else str(self)

    def __copy__(self: "Tensor") -> "Tensor":
        return self.copy()

    def __deepcopy__(self: "Tensor", memo: dict[int, Any]) -> "Tensor":
        return self.copy()

    def __reduce__(self: "Tensor") -> tuple[Any, ...]:
        return xp.asarray, (self.result(),)

    def __array__(
        self: "Tensor", dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> Array:
        self._check_conversion("to a NumPy array")
        return np.array(self.result(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        return call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        return call_function(func, types, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        versions = xp.API_VERSIONS
        if api_version is not None and api_version not in versions:
            raise ValueError(f"array API version {api_version!r} is not one of {versions}")
        return sys.modules["eagerly"]

    def __dlpack__(
        self: "Tensor",
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export a copy; or with `copy=False`, the tensor's own memory, marked read-only.

        The mark alone is no protection, since PyTorch for one ignores it. DLPack before 1.0 has no
        such mark, and nor does a GPU's memory get one.
        """
        self._check_conversion("by DLPack")
        own = self.device.dlpack_device
        if own is not None and (dl_device is None or tuple(dl_device) == own):
            if self._is_traced():
                self.result()  # which raises
            buffer = wait_for(self._current()).buffer
            options = {"stream": stream, "max_version": max_version}
            return self.device.to_dlpack(buffer, copy=copy is not False, **options)
        if dl_device is not None and tuple(dl_device) != _DLPACK_CPU:
            raise BufferError(f"a tensor cannot be exported to DLPack device {dl_device}")
        if own is not None and copy is False:
            raise BufferError(f"a tensor on {self.device} cannot reach the host without a copy")
        array = self.result()
        if copy is False and (max_version is None or max_version[0] < 1):
            with suppress(ValueError):  # if the memory is not writable, NumPy raises BufferError
                array.flags.writeable = True
        return array.__dlpack__(stream=stream, max_version=max_version, copy=copy is not False)

    def __dlpack_device__(self: "Tensor", /) -> tuple[int, int]:
        return self.device.dlpack_device or _DLPACK_CPU


def _number(tensor: "Tensor") -> Any:
    if tensor.ndim:
        raise TypeError(f"only a 0-d tensor is a number, and this is {tensor._spec}; use `item`")
    return tensor.result().item()
