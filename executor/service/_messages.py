"""The messages between a client and a worker. docs/protocol.md describes them."""

from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from msgspec import Meta, Raw, Struct, field, to_builtins

from .._devices import MAX_AXES, decode_dtype
from .._ir import Array, DType, Shape
from ._limits import MAX_IDS, MAX_INLINE, MAX_OPERANDS, WorkerLimits

VERSION = 1
MAX_NAME = 256

Name: TypeAlias = Annotated[str, Meta(max_length=MAX_NAME)]
Lengths: TypeAlias = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=MAX_AXES)]
Errstate: TypeAlias = dict[
    Literal["divide", "over", "under", "invalid"], Literal["raise", "ignore"]
]

Payload: TypeAlias = Array | None
"""The bytes of one array, in C order, which travel beside a message."""


class Message(Struct, tag=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Inline(Struct, array_like=True, frozen=True, gc=False):
    """A small array that is part of each message that uses it."""

    dtype: Name
    shape: Lengths
    data: Annotated[bytes, Meta(max_length=MAX_INLINE)]


Operand: TypeAlias = int | Inline
Operands: TypeAlias = Annotated[list[Operand], Meta(max_length=MAX_IDS)]
Ids: TypeAlias = Annotated[list[int], Meta(max_length=MAX_IDS)]


class Request(Message, kw_only=True):
    """Each frees the values in `free` before all else."""

    free: Ids = field(default_factory=list)


class Free(Request):
    pass


class Put(Request):
    dtype: Name
    shape: Lengths


class Get(Request):
    value: int


class Run(Request):
    program: int
    inputs: Operands
    script: bytes | None = None  # needed unless the worker remembers `program`
    errstate: Errstate | None = None


class Script(Struct, forbid_unknown_fields=True):
    """A program without shapes. Each step is a place in `ops`, and then its operands' slots."""

    inputs: Annotated[int, Meta(ge=0)]
    ops: list[Raw]
    steps: list[Annotated[list[int], Meta(min_length=1, max_length=1 + MAX_OPERANDS)]]
    outputs: Ids


class UseVariable(Request):
    name: Name
    action: Literal["open", "read", "assign", "add", "subtract", "delete"]
    operand: Operand | None = None


class DescribeGraph(Request):
    name: Name
    inputs: list[tuple[Name, Lengths]] | None = None


class CallGraph(Request):
    name: Name
    inputs: Operands


AnyRequest: TypeAlias = Free | Put | Get | Run | UseVariable | DescribeGraph | CallGraph


class Done(Message):
    """The ids of the values that were made, and the shapes that they turned out to have."""

    values: list[int] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    last: bytes | None = None  # the last value, if it is small, since that is often read next


class Described(Message):
    """A variable, as one result, or a graph. A length of -1 is open."""

    results: list[tuple[str, tuple[int, ...]]]
    arguments: list[tuple[str, str, tuple[int, ...]]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    writes: bool = False


class Forgotten(Message):
    """The program has to be sent again."""


class Failed(Message):
    types: list[tuple[str, str]]  # the module and name of the exception's class, then of its bases
    message: str
    notes: list[str] = field(default_factory=list)


Reply: TypeAlias = Done | Described | Forgotten | Failed
Answer: TypeAlias = tuple[Reply, Payload]


class ClientReport(Struct):
    number: int
    name: str
    seconds: float
    values: int
    nbytes: int
    running: int
    waiting: int
    requests: int


class Report(Message):
    health: Literal["serving", "draining"]
    version: str
    pid: int
    seconds: float
    nbytes: int
    requests: int
    failures: int
    refusals: int
    clients: list[ClientReport]
    variables: list[str]
    graphs: list[str]
    limits: WorkerLimits

    def as_dict(self) -> dict[str, Any]:
        """As users get it: plain data, without the message's tag."""
        return {name: value for name, value in to_builtins(self).items() if name != "type"}


# The rest is for transports over a stream of bytes.


class Hello(Message):
    version: int
    token: str
    name: Name = ""
    beat_seconds: Annotated[float, Meta(gt=0)] = 2.0
    wants_report: bool = False
    pulse_for: int | None = None  # from the `Welcome` whose session this is to carry beats for


class Welcome(Message):
    limits: WorkerLimits
    pulse_for: int | None = None  # if the worker offers a pulse


class Goodbye(Message):
    reason: str
    denied: bool = False


def payload_of(array: Array) -> Array:
    """An array's bytes, with no copy if it is in C order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def array_of(data: Array | bytes, dtype_name: str, shape: Shape) -> Array:
    """The array that `data` holds. It raises unless the lengths agree."""
    dtype: DType = decode_dtype(dtype_name)
    array: Array = np.frombuffer(data, dtype).reshape(shape)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise ValueError("an array has booleans that are neither 0 nor 1")
    return array if array.flags.aligned else array.copy()
