"""Making tensors of other things, and of other dtypes."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..._api import Handle
from ..._base import quiet, warn_user
from ..._devices import Resident
from ..._ir import (
    CPU,
    DLPACK_CUDA,
    MAX_AXES,
    Array,
    DeviceLike,
    DType,
    find_device,
    placed,
    spec_of,
)
from ..._queues import ambient
from .._core import (
    ASTYPE,
    CHEAP,
    NUMBER,
    PACK,
    PYTHON_SCALARS,
    DeviceScope,
    Example,
    Length,
    Operand,
    Sampler,
    Tensor,
    apply,
    apply_on,
    as_dtype,
    as_shape,
    check_cast,
    chosen_device,
    constant,
    move,
    opaque,
)

__all__ = ["asarray", "astype", "from_dlpack"]

_NESTING = (list, tuple)


def castable(x: Tensor, dtype: DType) -> Tensor:
    """`x`, or its real part if `dtype=` asks for that. The standard forbids it in `astype` only."""
    if x._spec.dtype.kind != "c" or dtype.kind in "bc":
        return x
    message = f"a cast from {x.dtype} to {dtype} drops the imaginary part; use `real`"
    warn_user(message, np.exceptions.ComplexWarning)
    return x.real


def adopt(result: Any) -> Array:
    """A private copy, in C order, of what a user's function returned."""
    array = _as_numpy(result)
    return np.array(array, as_dtype(array.dtype), order="C")


def numbers_fit(numbers: Array | Tensor, dtype: DType) -> bool:
    """Whether `numbers`, made of Python scalars, can take `dtype` under weak promotion."""
    weak = numbers.dtype.type().item() if numbers.size else False
    return bool(np.result_type(weak, dtype) == dtype)


def _adopt_as(result: Any, *, dtype: DType) -> Array:
    """Python's numbers are converted. An array must have the declared dtype."""
    array = adopt(result)
    if type(result) in (*PYTHON_SCALARS, *_NESTING) and numbers_fit(array, dtype):
        return np.array(result, dtype, order="C")
    return array


def _adopt_example(draw: Sampler) -> Example:
    x = draw.array(draw.shape(), draw.dtype())
    return [x], {"dtype": x.dtype}


ADOPT = opaque(
    "asarray",
    _adopt_as,
    lambda result, *, dtype: (result.shape, dtype),
    cost=CHEAP,
    user_code=True,  # converting what a function returned may call its methods, and wait
    example=_adopt_example,
)


def asarray(
    obj: Any,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    shape: int | Sequence[int] | None = None,
) -> Tensor:
    """A tensor of a scalar, nested sequence, array, buffer, DLPack producer or handle.

    Args:
        copy: By default a tensor is returned as it is and anything else is copied at the call.
            With False, memory is borrowed, and must not change while an op may read it.
        shape: Only for the handle of a function, whose result must have this shape and `dtype`.
    """
    if type(obj) is Tensor and dtype is None and device is None and copy is None and shape is None:
        return obj
    if isinstance(obj, Tensor) and type(obj) is not Tensor:
        obj = obj._read()
        if dtype is None and device is None and copy is None and shape is None:
            return obj  # type: ignore[no-any-return]
    result = _as_tensor(obj, None if dtype is None else as_dtype(dtype), device, copy, shape)
    return result if result is obj or result._spec.ndim else result._as_array()


def _as_tensor(
    obj: Any, wanted: DType | None, device: DeviceLike, copy: bool | None, shape: Any
) -> Tensor:
    if device is None and (isinstance(obj, Tensor) or not ambient.get().interceptors):
        return _convert(obj, wanted, copy, shape)
    target = chosen_device(device)
    if isinstance(obj, Tensor):
        if copy is False and obj.device is not target:
            raise _cannot_borrow(f"the tensor is on {obj.device}, not on {target}")
        with DeviceScope(target):
            there = move(obj, target)
            return _convert(there, wanted, copy if there is obj else None, shape)
    if copy is False and not target.is_host:
        raise _cannot_borrow(f"the memory is not on {target}")
    tensor = _convert(obj, wanted, copy, shape)
    if tensor._spec.device is target:  # a tracer recognises it by identity
        return tensor
    if target.is_host and type(tensor._source) is np.ndarray and tensor._history is None:
        tensor._spec = placed(tensor._spec, target)  # it is a new host array, so needs no copy
    return move(tensor, target, keep=True)  # kept for a trace, which holds the source


def viewable(x: Operand) -> Tensor:
    """`asarray`, for taking a view: a variable is not read, so its view sees later writes."""
    return x if isinstance(x, Tensor) else asarray(x)


def _convert(obj: Any, wanted: DType | None, copy: bool | None, shape: Any) -> Tensor:
    if isinstance(obj, Handle) and not isinstance(obj, Tensor):
        return _from_handle(obj, shape, wanted, copy)
    if shape is not None:
        raise TypeError("asarray takes `shape` only with a function's handle; use `reshape`")
    if isinstance(obj, Tensor):
        if wanted is None or wanted == obj.dtype:
            return apply(PACK, obj) if copy else obj
        if copy is False:
            raise _cannot_borrow(f"{obj.dtype} has to be converted to {wanted}")
        return apply(ASTYPE, castable(obj, wanted), dtype=wanted)
    if type(obj) is Length:
        dtype = np.dtype(type(obj.value)) if wanted is None else wanted
        return apply(NUMBER, value=obj if obj.is_live else obj.fixed(), dtype=dtype)
    if type(obj) in PYTHON_SCALARS or isinstance(obj, _NESTING):
        if copy is False:
            raise _cannot_borrow(f"a Python {type(obj).__name__} has no array memory")
        return _from_python(obj, wanted)
    array = obj if type(obj) is np.ndarray else _as_numpy(obj, copy is False)
    native = as_dtype(array.dtype)
    if copy is False:
        return _borrow(array, native if wanted is None else wanted)
    if wanted is None:
        return constant(array.astype(native, order="C"))
    check_cast(native, wanted)
    return constant(quiet().run(array.astype, wanted, order="C"))


def _cannot_borrow(cause: str) -> ValueError:
    return ValueError(f"asarray cannot do without a copy: {cause}; leave out `copy=False`")


def _borrow(array: Array, dtype: DType) -> Tensor:
    if array.dtype != dtype:
        raise _cannot_borrow(f"{array.dtype} has to be converted to {dtype}")
    if not array.flags.aligned:
        raise _cannot_borrow("the memory is not aligned")
    view = array.view(dtype)
    view.setflags(write=False)  # so that assignment and the engine never reuse it
    return constant(view)


def _refuse_masked(kind: type) -> None:
    masked = sys.modules.get("numpy.ma")  # there is no masked array until it is fully imported
    if masked is not None and issubclass(kind, getattr(masked, "MaskedArray", ())):
        raise TypeError("a tensor cannot hold a masked array's mask; pass `array.filled(value)`")


def _as_numpy(obj: Any, borrow: bool = False) -> Array:
    """`obj` as a plain array, which may share its memory."""
    _refuse_masked(type(obj))
    if type(obj) is bytes:  # a buffer, which NumPy would take for a string
        obj = memoryview(obj)
    is_producer = hasattr(obj, "__dlpack__") and not isinstance(obj, np.ndarray)
    if is_producer and (borrow or not hasattr(obj, "__array__")):
        return _import_dlpack(obj, None, borrow)
    return np.asarray(obj, copy=False if borrow else None)


def _import_dlpack(producer: Any, device: Any, borrow: bool) -> Array:
    if borrow:
        with suppress(TypeError):  # it predates `copy`, and producers did not copy then
            return np.from_dlpack(producer, device=device, copy=False)
    return np.from_dlpack(producer, device=device)


def _from_python(obj: Any, dtype: DType | None) -> Tensor:
    others = _leaf_types(obj) - PYTHON_SCALARS if isinstance(obj, _NESTING) else ()
    if any(issubclass(kind, Tensor) for kind in others):
        for item in obj:
            if dtype is not None and isinstance(item, Tensor):
                check_cast(item.dtype, dtype)
        return Tensor._stack([asarray(item, dtype=dtype) for item in obj])
    for kind in others:
        _refuse_masked(kind)
        if kind in (str, bytes, type(None)):  # given a dtype, NumPy would make numbers of them
            as_dtype(kind)
    array = quiet().run(np.array, obj, dtype, order="C")
    if array.dtype == object and not others:
        raise OverflowError("asarray: an integer does not fit in 64 bits; pass a float dtype")
    return constant(array.astype(as_dtype(array.dtype), copy=False))


def _leaf_types(nest: Sequence[Any]) -> set[type]:
    """The types within nested lists. It goes level by level, so that C does the looping."""
    leaves: set[type] = set()
    level = [nest]
    for _ in range(MAX_AXES):
        kinds = set(map(type, chain.from_iterable(level)))
        nested = {kind for kind in kinds if issubclass(kind, _NESTING)}
        leaves |= kinds - nested
        if not nested:
            break
        level = [item for item in chain.from_iterable(level) if type(item) in nested]
    return leaves


def _from_handle(handle: Handle[Any], shape: Any, dtype: DType | None, copy: bool | None) -> Tensor:
    if shape is None or dtype is None:
        raise TypeError("asarray needs the `shape` and `dtype` that the handle's result will have")
    if copy is False:
        raise _cannot_borrow("a function's result may be in use elsewhere")
    result = Tensor(handle._current(), spec_of(as_shape(shape), dtype))
    return apply_on(CPU if ambient.get().interceptors else None, ADOPT, result, dtype=dtype)


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor of a DLPack producer's data, which is copied at the call unless `copy` is False.

    Data on a GPU stays there.
    """
    if not isinstance(x, Tensor):
        kind, index = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else (None, 0)
        if kind == DLPACK_CUDA:
            gpu = find_device(f"cuda:{index}")
            target = chosen_device(device, gpu)
            if target is not gpu and copy is False:
                raise BufferError(f"from_dlpack cannot do without a copy: the memory is on {gpu}")
            buffer, spec = gpu.from_dlpack(x, copy=copy is not False)
            spec = placed(spec_of(spec.shape, as_dtype(spec.dtype), spec.strides), gpu)
            return move(Tensor(Resident(buffer, spec), spec), target)
        _refuse_masked(type(x))
        x = _import_dlpack(x, None if device is None else "cpu", copy is False)
        if copy is False and not x.flags.aligned:
            raise BufferError("from_dlpack cannot do without a copy: the memory is not aligned")
    return asarray(x, device=device, copy=copy is not False)


def astype(
    x: Operand, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike = None
) -> Tensor:
    """`x` converted to `dtype`. With `copy=False` it is `x` itself, if that has the dtype."""
    x, dtype = asarray(x), as_dtype(dtype)
    if device is not None:
        check_cast(x.dtype, dtype)
        return asarray(x, dtype=dtype, device=device, copy=copy or None)._like(x)
    return apply(ASTYPE, x, dtype=dtype)._like(x) if copy or dtype != x.dtype else x
