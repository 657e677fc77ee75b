# mypy: disable-error-code="misc"
"""The methods that a tensor shares with `ndarray`. They take NumPy's arguments, and never wait."""

from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from .. import ops
from ._axes import Ints, int_tuple, one_axis

if TYPE_CHECKING:
    from ._dispatch import Operand
    from ._tensor import Tensor


class ArrayMethods:
    """Part of `Tensor`."""

    __slots__ = ()

    @property
    def T(self: "Tensor") -> "Tensor":
        """A view with the axes reversed."""
        return self.transpose()

    @property
    def mT(self: "Tensor") -> "Tensor":
        """A view with the last two axes swapped."""
        return ops.matrix_transpose(self)

    @property
    def real(self: "Tensor") -> "Tensor":
        """A view of the real part."""
        return ops.real(self)

    @real.setter
    def real(self: "Tensor", value: "Operand") -> None:
        ops.real(self)[...] = value

    @property
    def imag(self: "Tensor") -> "Tensor":
        """A view of the imaginary part; zeros if there is none."""
        return ops.imag(self)

    @imag.setter
    def imag(self: "Tensor", value: "Operand") -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"a {self.dtype} tensor has no imaginary part to set")
        ops.imag(self)[...] = value

    def astype(self: "Tensor", dtype: DTypeLike, *, copy: bool = True) -> "Tensor":
        """The values converted to `dtype`."""
        return ops.astype(self, dtype, copy=copy)

    def copy(self: "Tensor") -> "Tensor":
        """The same values in C order, tied to no other tensor."""
        return ops.asarray(self, copy=True)

    def fill(self: "Tensor", value: "Operand") -> None:
        """Assign `value` to every element."""
        self[...] = value

    def reshape(self: "Tensor", *shape: Any, copy: bool | None = None) -> "Tensor":
        """The same elements in another shape, given as a tuple or as separate lengths."""
        return ops.reshape(self, _gathered(shape), copy=copy)

    def ravel(self: "Tensor") -> "Tensor":
        """The elements along one axis: a view if they lie in C order, or else a copy."""
        return ops.reshape(self, (-1,), copy=None if self._spec.contiguous else True)

    def flatten(self: "Tensor") -> "Tensor":
        """A copy of the elements along one axis."""
        return ops.reshape(self, (-1,), copy=True)

    def transpose(self: "Tensor", *axes: Any) -> "Tensor":
        """A view with the axes in the given order; by default, reversed."""
        if not axes or axes[0] is None:
            return ops.permute_dims(self, tuple(reversed(range(self.ndim))))
        return ops.permute_dims(self, _gathered(axes))

    def swapaxes(self: "Tensor", axis1: int, axis2: int) -> "Tensor":
        """A view with two axes swapped."""
        first, second = (one_axis("swapaxes", axis, self.ndim) for axis in (axis1, axis2))
        axes = list(range(self.ndim))
        axes[first], axes[second] = second, first
        return ops.permute_dims(self, axes)

    def squeeze(self: "Tensor", axis: Ints | None = None) -> "Tensor":
        """A view without the given axes of length 1; by default, without all of them."""
        return ops.squeeze(self, axis)

    def repeat(self: "Tensor", repeats: "Operand", axis: int | None = None) -> "Tensor":
        """Each element `repeats` times."""
        return ops.repeat(self, repeats, axis=axis)

    def take(self: "Tensor", indices: "Operand", axis: int | None = None) -> "Tensor":
        """The elements at `indices` along `axis`; by default, of the flattened tensor."""
        return ops.take(self, indices, axis=axis)

    def nonzero(self: "Tensor") -> tuple["Tensor", ...]:
        """The indices of the elements that are not zero, one tensor for each axis."""
        return ops.nonzero(self)

    def conj(self: "Tensor") -> "Tensor":
        """The complex conjugate."""
        return ops.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def clip(
        self: "Tensor", min: "Operand | None" = None, max: "Operand | None" = None
    ) -> "Tensor":
        """The values kept between bounds, which take part in type promotion."""
        return ops._elementwise.clip_promoting(ops.asarray(self), min, max)

    def round(self: "Tensor", decimals: int = 0) -> "Tensor":
        """The values rounded to `decimals` places, halves to even."""
        if decimals == 0 or (decimals > 0 and self.dtype.kind in "iu"):
            return ops.round(self)
        scale = 10.0 ** abs(decimals)
        if decimals > 0:
            return ops.round(self * scale) / scale
        return ops.astype(ops.round(self / scale) * scale, self.dtype, copy=False)

    def dot(self: "Tensor", b: "Operand") -> "Tensor":
        """The sum of products over the last axis of this tensor and the last but one of `b`."""
        a, b = ops.asarray(self), ops.asarray(b)
        if not a.ndim or not b.ndim:
            return a * b
        return a @ b if b.ndim <= 2 else ops.tensordot(a, b, axes=((-1,), (-2,)))

    def sum(
        self: "Tensor",
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
    ) -> "Tensor":
        """The sum over `axis`; by default, over all."""
        return ops.sum(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def prod(
        self: "Tensor",
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
    ) -> "Tensor":
        """The product over `axis`; by default, over all."""
        return ops.prod(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(
        self: "Tensor",
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
    ) -> "Tensor":
        """The mean over `axis`; by default, over all."""
        mean = ops.mean(ops.asarray(self, dtype=dtype), axis=axis, keepdims=keepdims)
        return ops.asarray(mean, dtype=dtype)

    def var(
        self: "Tensor", axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> "Tensor":
        """The variance over `axis`, with the count less `ddof` as divisor."""
        return ops.var(self, axis=axis, correction=ddof, keepdims=keepdims)

    def std(
        self: "Tensor", axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> "Tensor":
        """The square root of `var`."""
        return ops.std(self, axis=axis, correction=ddof, keepdims=keepdims)

    def max(self: "Tensor", axis: Ints | None = None, *, keepdims: bool = False) -> "Tensor":
        """The greatest element over `axis`; by default, over all."""
        return ops.max(self, axis=axis, keepdims=keepdims)

    def min(self: "Tensor", axis: Ints | None = None, *, keepdims: bool = False) -> "Tensor":
        """The least element over `axis`; by default, over all."""
        return ops.min(self, axis=axis, keepdims=keepdims)

    def all(self: "Tensor", axis: Ints | None = None, *, keepdims: bool = False) -> "Tensor":
        """Whether every element over `axis` is true."""
        return ops.all(self, axis=axis, keepdims=keepdims)

    def any(self: "Tensor", axis: Ints | None = None, *, keepdims: bool = False) -> "Tensor":
        """Whether some element over `axis` is true."""
        return ops.any(self, axis=axis, keepdims=keepdims)

    def argmax(self: "Tensor", axis: int | None = None, *, keepdims: bool = False) -> "Tensor":
        """The index of the first greatest element; by default, in the flattened tensor."""
        return ops.argmax(self, axis=axis, keepdims=keepdims)

    def argmin(self: "Tensor", axis: int | None = None, *, keepdims: bool = False) -> "Tensor":
        """The index of the first least element; by default, in the flattened tensor."""
        return ops.argmin(self, axis=axis, keepdims=keepdims)

    def cumsum(self: "Tensor", axis: int | None = None, dtype: DTypeLike | None = None) -> "Tensor":
        """The running sum along `axis`; by default, of the flattened tensor."""
        return ops.cumulative_sum(_flat_unless(self, axis), axis=axis or 0, dtype=dtype)

    def cumprod(
        self: "Tensor", axis: int | None = None, dtype: DTypeLike | None = None
    ) -> "Tensor":
        """The running product along `axis`; by default, of the flattened tensor."""
        return ops.cumulative_prod(_flat_unless(self, axis), axis=axis or 0, dtype=dtype)

    def argsort(self: "Tensor", axis: int | None = -1, *, stable: bool = False) -> "Tensor":
        """The indices that sort along `axis`; with None, the flattened tensor."""
        return ops.argsort(_flat_unless(self, axis), axis=axis or 0, stable=stable)

    def sort(self: "Tensor", axis: int = -1, *, stable: bool = False) -> None:
        """Sort along `axis`, in place."""
        self[...] = ops.sort(self, axis=axis, stable=stable)


def _flat_unless(x: "Tensor", axis: int | None) -> "Tensor":
    return ops.reshape(x, (-1,)) if axis is None else x


def _gathered(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Integers that were given either one by one or as one sequence."""
    return int_tuple(arguments[0] if len(arguments) == 1 else arguments)
