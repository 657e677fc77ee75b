"""`Tensor`: a handle to an array."""

import enum
import math
import sys
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..._api import Handle
from ..._base import Extended, locked
from ..._devices import Resident
from ..._ir import CPU, Array, Device, DType, Shape, Spec, placed, spec_like
from ..._queues import Node, Overwriting, _failures, ambient, open_recorders, resolve
from ..._running import fetch, wait_for
from ._symbols import Symbol, current_tracer, open_traces
from ._views import STALE, Aliases, View, expire_views

_new, _ambient_now = object.__new__, ambient.get


class History(dict[Any, Any]):
    """What each tape or accumulator has noted about one value, under its interceptor."""

    __slots__ = ("__weakref__", "previous", "unaware", "written_at")

    unaware: set[Any]  # set for those that follow it only since a variable was read elsewhere
    # Both are set if a queued write made the value, since that may be undone.
    previous: "History | None"
    written_at: int


class Role(enum.Enum):
    """What a 0-d tensor stands for. One with none is a computed scalar, such as a sum."""

    ARRAY = enum.auto()  # a 0-d array, which `+=` changes in place
    ELEMENT = enum.auto()  # a scalar that was taken from an array
    KEY = enum.auto()  # a scalar that has been hashed by value
    HANDLE = enum.auto()  # a scalar that has been in a set of handles


if TYPE_CHECKING:
    from .._numpy import Protocols as TensorMethods
else:
    TensorMethods = Extended


class Tensor(Handle[Array], TensorMethods):
    """An array that may not have been computed yet. Its shape and dtype are known at once."""

    __slots__ = ("_aliases", "_history", "_role", "_spec")

    _spec: Spec
    _aliases: Aliases | None  # its base if it is a view, or else its views
    _history: History | None  # belongs to the value, and goes wherever that does
    _role: Role | None  # usually not set, which spares every op a store

    def __init__(self, source: Any, spec: Spec) -> None:
        """Not for users, who call `asarray`."""
        self._source = source
        self._spec = spec
        self._aliases = self._history = None

    def _current(self) -> Any:
        source = self._source
        if type(source) is Node and type(self._aliases) is View:
            self._notice_undone_writes(source)
            source = self._source
        if source is STALE:
            return self._refresh()._current()
        if type(source) is Overwriting:
            return source.wait()
        if type(source) is Node and source.is_update and source.seq < _failures.last_delivery:
            source = self._without_undone_writes()
        if type(source) is Node and source.done:
            settled = resolve(source, math.inf)
            if self._source is source:  # else another thread has just assigned to this tensor
                self._source = settled
            if source.failure is not None and settled is not source:
                expire_views(self)
                while type(source) is Node and source.failure and source is not settled:
                    if not source.is_write:  # tapes record no write to a variable
                        self._forget_writes(source.undone_from)
                    source = source.previous
            source = settled
        if not self._spec.known and type(source) in (np.ndarray, Resident):
            self._spec = placed(spec_like(source), self._spec.device)
        return source

    def _notice_undone_writes(self, source: Node) -> None:
        """Expire a view that has no value, if a write to its base may have been undone since."""
        base = self._aliases.base  # type: ignore[union-attr]
        if type(base) is Tensor:
            base._current()
        elif source.failure is not None or (
            not source.done and source.seq < _failures.last_delivery
        ):
            self._source = STALE

    @locked
    def _without_undone_writes(self) -> Any:
        """Step back past pending writes that will be undone. Views and tapes must know now."""
        source = self._source
        while type(source) is Node and source.is_update and not source.done:
            if source.is_write or not _failures.is_undone(source):
                break
            self._forget_writes(source.seq)
            expire_views(self)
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

    def _read(self) -> "Tensor":
        """The plain tensor that stands for this one as an operand, where interceptors are."""
        view = self._aliases
        if type(view) is not View:
            return self
        if type(view.base) is not Tensor:
            return self._read_view_of_variable()
        if self._source is STALE:
            self._refresh()
        return self

    def _snapshot(self) -> "Tensor":
        """The present value under another name, which later writes to this one leave alone."""
        present = self if self._aliases is None or type(self) is not Tensor else self._read()
        source = present._source
        if source is STALE or type(source) is Overwriting:
            source = present._current()
        if _ambient_now().interceptors and (tracer := current_tracer()) is not None:
            source = tracer.symbol(present)  # it must learn whose value a captured snapshot has
        snapshot = _new(Tensor)  # a tape takes many, and `__init__` would add a third
        snapshot._source, snapshot._spec = source, present._spec
        snapshot._history, snapshot._aliases = present._history, None
        return snapshot

    def _is_scalar(self) -> bool:
        """Whether NumPy would have a scalar in its place, rather than a 0-d array."""
        if self._spec.ndim or type(self) is not Tensor or type(self._aliases) is View:
            return False
        return getattr(self, "_role", None) is not Role.ARRAY

    def _as_array(self) -> Self:
        self._role = Role.ARRAY
        return self

    def _like(self, model: "Tensor") -> Self:
        """This new copy of `model`, as the same kind of 0-d tensor."""
        if not self._spec.ndim and self is not model:
            self._role = getattr(model, "_role", None) if model._is_scalar() else Role.ARRAY
        return self

    def __hash__(self) -> int:
        """By value for elements and for integer or boolean scalars, and else by identity."""
        if not self._is_scalar():
            return object.__hash__(self)
        caller = sys._getframe(0).f_back
        if caller is not None and caller.f_globals.get("__name__") == "asyncio.tasks":
            if caller.f_code.co_name not in ("wait", "_wait"):  # `gather` and the like
                return object.__hash__(self)
            self._hash_by_identity()
        role = getattr(self, "_role", None)
        if role is Role.HANDLE or (role is None and self._spec.dtype.kind in "fc"):
            return object.__hash__(self)
        value = self.item()
        self._role = Role.KEY
        return hash(value) if value == value else object.__hash__(self)

    def _hash_by_identity(self) -> None:
        if self._is_scalar() and getattr(self, "_role", None) is not Role.KEY:
            self._role = Role.HANDLE

    def _check_conversion(self, how: str) -> None:
        current = ambient.get()
        if not (current.interceptors or open_recorders):
            return
        value = self._read()
        for interceptor in reversed(current.interceptors):
            if interceptor.convert(value, how):
                return
        for recorder in open_recorders - current.recorders if value._history else ():
            if recorder not in getattr(value._history, "unaware", ()):
                recorder.convert(value, how)

    def result(self, timeout: float | None = None) -> Array:
        """Wait for the value and return it as a read-only NumPy array, or raise its failure."""
        value = Handle.result(self, timeout)
        if open_traces and (tracer := current_tracer()) is not None:
            tracer.note_read(self)
        return value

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
        if (
            type(source) is np.ndarray
            and type(self) is Tensor
            and timeout is None
            and not open_traces
        ):
            return self._present(source)  # in half the time
        return self.result(timeout)

    def to_numpy(self) -> Array:
        """`numpy`, by the name that pandas has for it and matplotlib looks for."""
        return self.numpy()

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

    def _is_traced(self) -> bool:
        return type(self._current()) not in (np.ndarray, Node, Resident)

    def __repr__(self) -> str:
        """The values if they are there, or else why not. It neither waits nor submits."""
        source, view, steps = self._source, self._aliases, []
        if source is STALE and type(view) is View:
            source, steps = view.base._source, view.chain()
        if type(source) is Overwriting:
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
            value = step.op.reference(value, **step.params)
        values = np.array2string(np.asarray(value), separator=", ", prefix="Tensor(")
        elided = value.size == 0 or value.size > np.get_printoptions()["threshold"]
        shape = f"shape={value.shape}, " if elided else ""
        device = "" if self.device is CPU else f", device={self.device}"
        return f"Tensor({values}, {shape}dtype={self.dtype}{device})"
