"""Counting memory against limits. Any thread runs this."""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from .._base import RLock
from .._ir import UNKNOWN, Array, Call, Kind, Program, Spec, spec_like

ENTRY_BYTES = 512  # about what the objects around a value take, however small it is
_lock = RLock()  # guards every `used`; a charge can end wherever the collector runs


class Ledger:
    """The memory of one owner, which also counts against its parent's."""

    def __init__(self, owner: str, limit: int, parent: "Ledger | None" = None) -> None:
        self.owner, self.limit, self.used = owner, limit, 0
        self.chain: tuple[Ledger, ...] = (self, *(parent.chain if parent else ()))
        self._blocks: WeakValueDictionary[int, Charge] = WeakValueDictionary()

    def reserve(self, nbytes: int) -> "Charge":
        """Raises `MemoryError` unless there is room."""
        with _lock:
            for ledger in self.chain:
                ledger._check_room(nbytes)
            return Charge(self, nbytes)

    def _check_room(self, nbytes: int) -> None:
        if nbytes and self.used + nbytes > self.limit:
            raise MemoryError(
                f"{nbytes:,} more bytes would take {self.owner} past the limit of "
                f"{self.limit:,}, of which {self.used:,} are in use"
            )

    def hold(self, array: Array) -> "Held":
        """Count an array that exists. Views keep all of their base alive, which counts once."""
        root: Any = array
        while getattr(root, "base", None) is not None:
            root = root.base
        with _lock:
            block = self._blocks.get(id(root))
            if block is None:
                nbytes = root.nbytes if isinstance(root, np.ndarray) else array.nbytes
                block = self._blocks[id(root)] = Charge(self, nbytes)
            return Held(array, spec_like(array), Charge(self, ENTRY_BYTES, block))


class Charge:
    """Bytes that count until it is dropped, so that a freed value counts while a batch reads it."""

    __slots__ = ("__weakref__", "_block", "_ledger", "_nbytes")

    def __init__(self, ledger: Ledger, nbytes: int, block: "Charge | None" = None) -> None:
        self._ledger, self._nbytes, self._block = ledger, nbytes, block
        for each in ledger.chain:
            each.used += nbytes

    def __del__(self) -> None:
        with _lock:
            for each in self._ledger.chain:
                each.used -= self._nbytes


class Held(NamedTuple):
    array: Array
    spec: Spec
    charge: Charge | None = None


def peak_bytes(program: Program) -> int:
    """The most that a program with no composites allocates at once, if nothing is fused."""
    roots: dict[int, int] = {}
    ends: dict[int, int] = {}
    last_uses, past_end = program.last_uses(), len(program.instructions)
    for at, (call, slots) in enumerate(program.instructions):
        shares = call.op.kind is Kind.VIEW or (call.inputs and call.inputs[0].parts)
        root = roots[at] = roots.get(slots[0], slots[0]) if shares else at
        ends[root] = max(ends.get(root, at), last_uses.get(at, at))
    dying = [0] * (past_end + 1)
    live = peak = 0
    for at, (call, _) in enumerate(program.instructions):
        if roots[at] == at:
            # The engine allocates all outputs before it starts.
            if ends[at] < past_end:
                live += call.output.nbytes
            dying[ends[at]] += call.output.nbytes
            peak = max(peak, live + _scratch_bytes(call))
        live -= dying[at]
    count = sum(len(program.spec(slot).parts) or 1 for slot in program.outputs)
    return peak + dying[past_end] + count * ENTRY_BYTES


def _scratch_bytes(call: Call) -> int:
    """An allowance for the working copies that NumPy makes."""
    if call.body is not None:
        return peak_bytes(call.body.program)
    if call.op.kind is Kind.OPAQUE:
        return call.nbytes
    if call.op.kind is Kind.PRODUCT:
        dtype = call.output.dtype
        return sum(x.size * dtype.itemsize for x in call.inputs if x.dtype != dtype or not x.dense)
    return 0


def open_bytes(call: Call, operands: list[Any]) -> int:
    """The most that results whose lengths depend on data can take."""
    if call.output.known:
        return 0
    longest = max((spec.size for spec in call.inputs), default=0)
    if call.op.name == "repeat":  # the one op that can make more than it is given
        counts = np.broadcast_to(operands[1], operands[0].shape[call.attrs["axis"]])
        longest = int(np.sum(counts, dtype=float, where=counts > 0))
    total = 0
    for part in call.output.parts or (call.output,):
        nbytes = part.dtype.itemsize
        for length in part.shape:
            nbytes *= longest if length == UNKNOWN else length
        total += nbytes
    return total
