# mypy: disable-error-code="misc"
"""The methods that a tensor shares with `ndarray`. They take NumPy's arguments, and never wait."""

from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from numpy.typing import DTypeLike

from ..._base import extend
from ..._ir import DeviceLike, find_device
from .. import _array as xp
from .. import linalg
from .._array import getitem, setitem
from .._core import Ints, Operand, Tensor, ViewMethods, int_tuple, move, one_axis

Order: TypeAlias = Literal["C", "F", "A", "K"]


@extend(Tensor)
class TensorMethods(ViewMethods):
    __slots__ = ()

    # For the packages below those that define them.
    _convert, _stack = staticmethod(xp.asarray), staticmethod(xp.stack)

    def to_device(self: "Tensor", device: DeviceLike, /, *, stream: Any = None) -> "Tensor":
        """A copy on `device`, made in the background; this very tensor if it is there."""
        if stream is not None:
            raise ValueError("to_device takes no stream; executors order the work")
        return self if device is None else move(self, find_device(device))._like(self)

    def __getitem__(self: "Tensor", key: Any, /) -> "Tensor":
        return getitem(self, key)

    def __setitem__(self: "Tensor", key: Any, value: "Operand", /) -> None:
        setitem(self, key, value)

    if TYPE_CHECKING:  # `_operators` defines these

        def __add__(self, other: Operand, /) -> "Tensor": ...
        def __eq__(self, other: object, /) -> "Tensor": ...  # type: ignore[override]
        def __ne__(self, other: object, /) -> "Tensor": ...  # type: ignore[override]
        def __neg__(self, /) -> "Tensor": ...

        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __add__
        __rpow__ = __rmatmul__ = __add__
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __add__
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __add__

        def __iadd__(self, other: "Operand", /) -> Self: ...

        __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __iadd__
        __imatmul__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __iadd__
        __lt__ = __le__ = __gt__ = __ge__ = __add__
        __pos__ = __abs__ = __invert__ = __neg__

        def __divmod__(self, other: Operand, /) -> tuple["Tensor", "Tensor"]: ...

        __rdivmod__ = __divmod__

    @property
    def T(self: "Tensor") -> "Tensor":
        """A view with the axes reversed."""
        return xp.reversed_axes(self)

    @property
    def mT(self: "Tensor") -> "Tensor":
        """A view with the last two axes swapped."""
        return xp.matrix_transpose(self)

    @property
    def real(self: "Tensor") -> "Tensor":
        """A view of the real part."""
        return xp.real(self)

    @real.setter
    def real(self: "Tensor", value: "Operand") -> None:
        xp.real(self)[...] = value

    @property
    def imag(self: "Tensor") -> "Tensor":
        """A view of the imaginary part; zeros if there is none."""
        return xp.imag(self)

    @imag.setter
    def imag(self: "Tensor", value: "Operand") -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"a {self.dtype} tensor has no imaginary part to set")
        xp.imag(self)[...] = value

    @property
    def flat(self: "Tensor") -> "Tensor":
        """The elements along one axis: a view, or a read-only copy if the layout has no view."""
        try:
            return xp.reshape(self, -1, copy=False)
        except ValueError:
            return xp.broadcast_to(self.flatten(), self.size)

    def astype(self: "Tensor", dtype: DTypeLike, *, copy: bool = True) -> "Tensor":
        """The values converted to `dtype`."""
        return xp.astype(self, dtype, copy=copy)

    def view(self: "Tensor", dtype: DTypeLike | None = None) -> "Tensor":
        """A view of the same bytes as `dtype`. Another size of item rescales the last axis."""
        return xp.view_as(self, dtype)

    def copy(self: "Tensor", order: Order = "C") -> "Tensor":
        """The same values, laid out in `order`, tied to no other tensor."""
        if order == "K":
            return self.astype(self.dtype)
        if _is_fortran(self, order):
            return self.T.copy().T
        return xp.asarray(self, copy=True)._like(self)

    def fill(self: "Tensor", value: "Operand") -> None:
        """Assign `value` to every element."""
        self[...] = value

    def reshape(
        self: "Tensor", *shape: Any, order: Order = "C", copy: bool | None = None
    ) -> "Tensor":
        """The same elements in another shape, given as a tuple or as separate lengths."""
        if order != "C" and _is_fortran(self, order):
            return xp.reshape(self.T, _gathered(shape)[::-1], copy=copy).T
        return xp.reshape(self, shape[0] if len(shape) == 1 else shape, copy=copy)

    def ravel(self: "Tensor", order: Order = "C") -> "Tensor":
        """The elements along one axis: a view if they lie in that order, or else a copy."""
        x = self if order == "C" else _in_order(self, order)
        return xp.reshape(x, -1, copy=None if x._spec.contiguous else True)

    def flatten(self: "Tensor", order: Order = "C") -> "Tensor":
        """A copy of the elements along one axis."""
        return xp.reshape(self if order == "C" else _in_order(self, order), -1, copy=True)

    def diagonal(self: "Tensor", offset: int = 0, axis1: int = 0, axis2: int = 1) -> "Tensor":
        """A read-only view in which two axes give way to their diagonal, which comes last."""
        return linalg.diagonal(xp.moveaxis(self, (axis1, axis2), (-2, -1)), offset=offset)

    def trace(
        self: "Tensor",
        offset: int = 0,
        axis1: int = 0,
        axis2: int = 1,
        dtype: DTypeLike | None = None,
    ) -> "Tensor":
        """The sum along `diagonal`."""
        return xp.sum(self.diagonal(offset, axis1, axis2), axis=-1, dtype=dtype)

    def transpose(self: "Tensor", *axes: Any) -> "Tensor":
        """A view with the axes in the given order; by default, reversed."""
        if not axes or axes[0] is None:
            return xp.reversed_axes(self)
        return xp.permute_dims(self, _gathered(axes))

    def swapaxes(self: "Tensor", axis1: int, axis2: int) -> "Tensor":
        """A view with two axes swapped."""
        axes = list(range(ndim := self.ndim))
        first, second = one_axis("swapaxes", axis1, ndim), one_axis("swapaxes", axis2, ndim)
        axes[first], axes[second] = second, first
        return xp.permute_dims(self, axes)

    def squeeze(self: "Tensor", axis: Ints | None = None) -> "Tensor":
        """A view without the given axes of length 1; by default, without all of them."""
        return xp.squeeze(self, axis)

    def repeat(self: "Tensor", repeats: "Operand", axis: int | None = None) -> "Tensor":
        """Each element `repeats` times."""
        return xp.repeat(self, repeats, axis=axis)

    def take(self: "Tensor", indices: "Operand", axis: int | None = None) -> "Tensor":
        """The elements at `indices` along `axis`; by default, of the flattened tensor."""
        indices = xp.index_tensor(indices)
        if indices.dtype.kind == "b":  # no mask here, but 0 and 1
            indices = indices.astype(int)
        return xp.take(self, indices, axis=axis)

    def searchsorted(
        self: "Tensor",
        v: "Operand",
        side: Literal["left", "right"] = "left",
        sorter: "Operand | None" = None,
    ) -> "Tensor":
        """Where each element of `v` would go in this ascending vector."""
        return xp.searchsorted(self, xp.asarray(v), side=side, sorter=sorter)

    def nonzero(self: "Tensor") -> tuple["Tensor", ...]:
        """The indices of the elements that are not zero, one tensor for each axis."""
        return xp.nonzero(self)

    def conj(self: "Tensor") -> "Tensor":
        """The complex conjugate."""
        return xp.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def clip(
        self: "Tensor", min: "Operand | None" = None, max: "Operand | None" = None
    ) -> "Tensor":
        """The values kept between bounds, which take part in type promotion."""
        return xp.clip_promoting(xp.asarray(self), min, max)

    def round(self: "Tensor", decimals: int = 0) -> "Tensor":
        """The values rounded to `decimals` places, halves to even."""
        if decimals == 0 or (decimals > 0 and self.dtype.kind in "iu"):
            return xp.round(self)
        scale = 10.0 ** abs(decimals)
        if decimals > 0:
            return xp.round(self * scale) / scale
        return xp.astype(xp.round(self / scale) * scale, self.dtype, copy=False)

    def dot(self: "Tensor", b: "Operand") -> "Tensor":
        """The sum of products over the last axis of this tensor and the last but one of `b`."""
        a, b = xp.asarray(self), xp.asarray(b)
        if not a.ndim or not b.ndim:
            return a * b
        return a @ b if b.ndim <= 2 else xp.tensordot(a, b, axes=((-1,), (-2,)))

    def sum(
        self: "Tensor",
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
    ) -> "Tensor":
        """The sum over `axis`; by default, over all."""
        return xp.sum(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def prod(
        self: "Tensor",
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
    ) -> "Tensor":
        """The product over `axis`; by default, over all."""
        return xp.prod(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(
        self: "Tensor",
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
    ) -> "Tensor":
        """The mean over `axis`; by default, over all."""
        mean = xp.mean(xp.asarray(self, dtype=dtype), axis=axis, keepdims=keepdims)
        return xp.asarray(mean, dtype=dtype)

    def var(
        self: "Tensor", axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> "Tensor":
        """The variance over `axis`, with the count less `ddof` as divisor."""
        return xp.var(self, axis=axis, correction=ddof, keepdims=keepdims)

    def std(
        self: "Tensor", axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> "Tensor":
        """The square root of `var`."""
        return xp.std(self, axis=axis, correction=ddof, keepdims=keepdims)

    def max(self: "Tensor", axis: Ints | None = None, *, keepdims: bool = False) -> "Tensor":
        """The greatest element over `axis`; by default, over all."""
        return xp.max(self, axis=axis, keepdims=keepdims)

    def min(self: "Tensor", axis: Ints | None = None, *, keepdims: bool = False) -> "Tensor":
        """The least element over `axis`; by default, over all."""
        return xp.min(self, axis=axis, keepdims=keepdims)

    def all(self: "Tensor", axis: Ints | None = None, *, keepdims: bool = False) -> "Tensor":
        """Whether every element over `axis` is true."""
        return xp.all(self, axis=axis, keepdims=keepdims)

    def any(self: "Tensor", axis: Ints | None = None, *, keepdims: bool = False) -> "Tensor":
        """Whether some element over `axis` is true."""
        return xp.any(self, axis=axis, keepdims=keepdims)

    def argmax(self: "Tensor", axis: int | None = None, *, keepdims: bool = False) -> "Tensor":
        """The index of the first greatest element; by default, in the flattened tensor."""
        return xp.argmax(self, axis=axis, keepdims=keepdims)

    def argmin(self: "Tensor", axis: int | None = None, *, keepdims: bool = False) -> "Tensor":
        """The index of the first least element; by default, in the flattened tensor."""
        return xp.argmin(self, axis=axis, keepdims=keepdims)

    def cumsum(self: "Tensor", axis: int | None = None, dtype: DTypeLike | None = None) -> "Tensor":
        """The running sum along `axis`; by default, of the flattened tensor."""
        return xp.cumulative_sum(_flat_unless(self, axis), axis=axis or 0, dtype=dtype)

    def cumprod(
        self: "Tensor", axis: int | None = None, dtype: DTypeLike | None = None
    ) -> "Tensor":
        """The running product along `axis`; by default, of the flattened tensor."""
        return xp.cumulative_prod(_flat_unless(self, axis), axis=axis or 0, dtype=dtype)

    def argsort(
        self: "Tensor", axis: int | None = -1, kind: str | None = None, *, stable: bool = False
    ) -> "Tensor":
        """The indices that sort along `axis`; with None, the flattened tensor."""
        stable = stable or kind not in (None, "quicksort")
        return xp.argsort(_flat_unless(self, axis), axis=axis or 0, stable=stable)

    def sort(
        self: "Tensor", axis: int = -1, kind: str | None = None, *, stable: bool = False
    ) -> None:
        """Sort along `axis`, in place. Every kind of sort is stable."""
        self[...] = xp.sort(self, axis=axis, stable=stable)


def _flat_unless(x: "Tensor", axis: int | None) -> "Tensor":
    return xp.flattened(x) if axis is None else x


def _is_fortran(x: "Tensor", order: Order) -> bool:
    if order not in ("C", "F", "A"):
        raise ValueError(f"order must be 'C', 'F' or 'A', not {order!r}")
    return order == "F" or (order == "A" and not x._spec.contiguous and x.T._spec.contiguous)


def _in_order(x: "Tensor", order: Order) -> "Tensor":
    """A view whose C order is `order` of `x`."""
    if order == "K":
        outermost = sorted(range(x.ndim), key=lambda axis: -abs(x._spec.strides[axis]))
        return x.transpose(outermost)
    return x.T if _is_fortran(x, order) else x


def _gathered(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Integers that were given either one by one or as one sequence."""
    return int_tuple(arguments[0] if len(arguments) == 1 else arguments)
