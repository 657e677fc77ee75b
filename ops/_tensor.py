"""`Tensor`: a handle to an array."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .. import _failures
from .._device import CPU, Device, DeviceLike, find_device
from .._handle import Handle, fetch, wait_for
from .._node import LOCK, Node
from .._residents import Resident
from .._spec import Array, DType, Shape, Spec, placed, spec_like
from ._methods import ArrayMethods
from ._protocols import Protocols
from ._symbols import Symbol, current_tracer

if TYPE_CHECKING:
    from ._aliasing import Aliases
    from ._dispatch import Operand


class History(dict[Any, Any]):
    """What each tape or accumulator has noted about one value, under its interceptor."""

    __slots__ = ("__weakref__", "previous", "written_at")

    # Both are set if a queued write made the value, since that may be undone.
    previous: "History | None"
    written_at: int


class Tensor(ArrayMethods, Protocols, Handle[Array]):
    """An array that may not have been computed yet. Its shape and dtype are known at once."""

    __slots__ = ("_aliases", "_history", "_spec")

    _spec: Spec
    _aliases: "Aliases | None"  # its base if it is a view, or else its views
    _history: History | None  # belongs to the value, and goes wherever that does

    def __init__(self, source: Any, spec: Spec) -> None:
        """Not for users, who call `asarray`."""
        self._source = source
        self._spec = spec
        self._aliases = self._history = None

    def _current(self) -> Any:
        source = self._source
        if type(source) is Node and type(self._aliases) is _aliasing.View:
            self._aliases.base._current()  # which may find that a write to it has been undone
            source = self._source
        if source is _aliasing.STALE:
            _aliasing.refresh(self)
            source = self._source
        if type(source) is _assigning.Overwriting:
            with source.lock:
                return source.array
        if type(source) is Node and source.is_update and source.seq < _failures.last_delivery:
            source = self._without_undone_writes()
        if type(source) is Node and source.done:
            settled = super()._current()
            if self._source is source:  # else another thread has just assigned to this tensor
                self._source = settled
            if source.failure is not None and settled is not source:
                _aliasing.expire_views(self)
                while type(source) is Node and source.failure and source is not settled:
                    if not source.is_write:  # tapes record no write to a variable
                        self._forget_writes(source.undone_from)
                    source = source.previous
            source = settled
        if not self._spec.known and type(source) in (np.ndarray, Resident):
            self._spec = placed(spec_like(source), self._spec.device)
        return source

    def _without_undone_writes(self) -> Any:
        """Step back past pending writes that will be undone. Views and tapes must know now."""
        with LOCK:
            source = self._source
            while type(source) is Node and source.is_update and not source.done:
                if source.is_write or not _failures.is_undone(source):
                    break
                self._forget_writes(source.seq)
                _aliasing.expire_views(self)
                source = self._source = source.inputs[0]
        return source

    def _forget_writes(self, since: int) -> None:
        while self._history is not None and getattr(self._history, "written_at", 0) >= since:
            self._history = self._history.previous

    def _on_host(self) -> Any:
        return self._current() if self._spec.device.is_host else fetch(self._current())

    def _known_spec(self) -> Spec:
        """Wait for the lengths that depend on data. The value stays on its device."""
        value = wait_for(self._current())
        spec = spec_like(value if type(value) is Resident else self._present(value))
        if not spec.known:
            raise ValueError(f"the components of a tensor of {spec} differ in shape; unpack it")
        self._current()
        return spec

    def _become(self, other: "Tensor") -> None:
        """Take on another tensor's value, as assignment does."""
        self._source, self._spec = other._source, other._spec
        self._history = other._history

    def _snapshot(self) -> "Tensor":
        """The present value under another name, which later writes to this one leave alone."""
        tracer = current_tracer()  # which must learn whose value a captured twin has
        twin = Tensor(self._source if tracer is None else tracer.symbol(self), self._spec)
        twin._history = self._history
        return twin

    @staticmethod
    def _present(value: Any) -> Array:
        if type(value) is not np.ndarray:
            raise Symbol.unreadable(value)
        view = value.view()
        view.setflags(False)  # type: ignore[call-arg]  # `write=` takes twice as long
        return view

    def _nbytes(self) -> int:
        return self._spec.nbytes

    def numpy(self, timeout: float | None = None) -> Array:
        """Wait for the value, and return it as a read-only NumPy array."""
        source = self._source
        if type(source) is np.ndarray and type(self) is Tensor and timeout is None:
            return self._present(source)  # in half the time
        return self.result(timeout)

    @property
    def shape(self) -> Shape:
        """The length of each axis. This waits only if they depend on data, as after `nonzero`."""
        return self._spec.shape if self._spec.known else self._known_spec().shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size if self._spec.known else self._known_spec().size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def device(self) -> Device:
        return self._spec.device

    def to_device(self, device: DeviceLike, /, *, stream: Any = None) -> "Tensor":
        """A copy on `device`, made in the background; this very tensor if it is there."""
        if stream is not None:
            raise ValueError("to_device takes no stream; executors order the work")
        return self if device is None else _device.move(self, find_device(device))

    def __getitem__(self, key: Any, /) -> "Tensor":
        return _indexing.getitem(self, key)

    def __setitem__(self, key: Any, value: "Operand", /) -> None:
        _indexing.setitem(self, key, value)

    def _is_traced(self) -> bool:
        return type(self._current()) not in (np.ndarray, Node, Resident)

    def __repr__(self) -> str:
        """The values if they are there, or else why not. It neither waits nor submits."""
        source, view, steps = self._source, self._aliases, []
        if source is _aliasing.STALE and type(view) is _aliasing.View:
            source, steps = view.base._source, view.chain()
        if type(source) is _assigning.Overwriting:
            return f"<Tensor {self._spec} pending>"
        snapshot = Tensor(source, self._spec)
        state, value = snapshot._state(), snapshot._current()
        if type(value) is Resident:
            value = value.on_host
        if type(value) is not np.ndarray:
            return f"<Tensor {self._spec} {'traced' if snapshot._is_traced() else state}>"
        for step in steps:
            if step.indices:  # which may be pending, or out of range
                return f"<Tensor {self._spec} pending>"
            assert step.op.reference is not None
            value = step.op.reference(value, **step.settings)
        values = np.array2string(np.asarray(value), separator=", ", prefix="Tensor(")
        elided = value.size == 0 or value.size > np.get_printoptions()["threshold"]
        shape = f"shape={value.shape}, " if elided else ""
        device = "" if self.device is CPU else f", device={self.device}"
        return f"Tensor({values}, {shape}dtype={self.dtype}{device})"

    __hash__ = object.__hash__  # by identity, as for any handle, although `==` is elementwise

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


# Tensors are made by ops and have ops as methods. These come last to close that circle.
from . import _aliasing, _assigning, _device, _indexing, _operators  # noqa: E402, F401
