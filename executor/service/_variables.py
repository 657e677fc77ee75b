"""The variables that a worker's clients share by name. Any thread runs this."""

import threading

import numpy as np

from .._ir import Spec
from ._ledger import Held, Ledger
from ._limits import MAX_VARIABLES


class Variables:
    """A write makes a new array, so a value that was read never changes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock = threading.Lock()  # makes each write one step
        self.values: dict[str, Held] = {}

    def read(self, name: str) -> Held:
        held = self.values.get(name)
        if held is None:
            raise KeyError(f"the worker has no variable {name!r}; give it an initial value")
        return held

    def open(self, name: str, initial: Held | None) -> Spec:
        with self._lock:
            if name not in self.values and initial is not None:
                if len(self.values) >= MAX_VARIABLES:
                    raise MemoryError(f"the worker has its limit of {MAX_VARIABLES:,} variables")
                _room = self._ledger.reserve(initial.spec.nbytes)
                self.values[name] = self._ledger.hold(initial.array.copy())
            spec = self.read(name).spec
        if initial is not None:
            _check_fit(name, spec, initial.spec, scalar_fits=False)
        return spec

    def write(self, name: str, how: str, operand: Held) -> Held:
        with self._lock:
            old = self.read(name)
            _check_fit(name, old.spec, operand.spec, scalar_fits=True)
            _room = self._ledger.reserve(old.spec.nbytes)
            new = old.spec.empty()
            if how == "assign":
                np.copyto(new, operand.array)
            else:
                (np.add if how == "add" else np.subtract)(old.array, operand.array, out=new)
            held = self.values[name] = self._ledger.hold(new)
            return held

    def delete(self, name: str) -> None:
        with self._lock:
            self.read(name)
            del self.values[name]


def _check_fit(name: str, spec: Spec, given: Spec, scalar_fits: bool) -> None:
    shapes = (spec.shape, ()) if scalar_fits else (spec.shape,)
    if given.dtype != spec.dtype or given.shape not in shapes:
        raise ValueError(f"a value of {given} does not fit the variable {name!r} of {spec}")
