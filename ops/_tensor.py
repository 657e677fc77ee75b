"""`Tensor`: a handle to an array."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .._handle import Handle
from .._node import Node
from .._spec import Array, DType, Shape, Spec, spec_like

if TYPE_CHECKING:
    from ._aliasing import Aliases
    from ._dispatch import Operand


class Tensor(Handle[Array]):
    """An array that may not have been computed yet. Its shape and dtype are known at once."""

    __slots__ = ("_aliases", "_spec")

    _spec: Spec
    _aliases: "Aliases | None"  # its base if it is a view, or else its views

    def __init__(self, source: Any, spec: Spec) -> None:
        """Not for users, who call `asarray`."""
        self._source = source
        self._spec = spec
        self._aliases = None

    def _current(self) -> Any:
        source = self._source
        if source is _aliasing.STALE:
            _aliasing.refresh(self)
            source = self._source
        if type(source) is Node and source.done:
            settled = super()._current()
            if self._source is source:  # else another thread has just assigned to this tensor
                self._source = settled
            source = settled
        if not self._spec.known and type(source) is np.ndarray:
            self._spec = spec_like(source)
        return source

    def _become(self, other: "Tensor") -> None:
        """Take on another tensor's value, as assignment does."""
        self._source, self._spec = other._source, other._spec

    @staticmethod
    def _present(value: Array) -> Array:
        if type(value) is not np.ndarray:
            raise TypeError("a traced tensor has no value")
        view = value.view()
        view.setflags(False)
        return view

    def _nbytes(self) -> int:
        return self._spec.nbytes

    def numpy(self, timeout: float | None = None) -> Array:
        """Wait for the value, and return it as a read-only NumPy array."""
        return self.result(timeout)

    @property
    def shape(self) -> Shape:
        """The length of each axis. This waits only if they depend on data, as after `nonzero`."""
        return self._spec.shape if self._spec.known else self.result().shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size if self._spec.known else self.result().size

    def __add__(self, other: "Operand", /) -> "Tensor":
        return _dispatch.apply_binary(_elementwise.ADD, self, other)

    def __sub__(self, other: "Operand", /) -> "Tensor":
        return _dispatch.apply_binary(_elementwise.SUBTRACT, self, other)

    def __mul__(self, other: "Operand", /) -> "Tensor":
        return _dispatch.apply_binary(_elementwise.MULTIPLY, self, other)

    def __matmul__(self, other: "Operand", /) -> "Tensor":
        return _dispatch.apply_binary(_products.MATMUL, self, other)


# Tensors are made by ops and have ops as methods. These come last to close that circle.
from . import _aliasing, _dispatch, _elementwise, _products  # noqa: E402
