"""An op's one declaration, and the registry of them."""

import enum
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import attrs
import numpy as np

from ._lowerings import Lowering
from ._spec import DType

if TYPE_CHECKING:
    from ._call import Call

Params: TypeAlias = Mapping[str, Any]

MAX_AXES = 64  # NumPy's limit

Axis: TypeAlias = Annotated[int, lambda axis: 0 <= axis < MAX_AXES]
AxisFromEnd: TypeAlias = Annotated[int, lambda axis: -MAX_AXES <= axis < 0]
Signed: TypeAlias = Annotated[int, lambda n: -(2**63) <= n < 2**63]
Positive: TypeAlias = Annotated[int, lambda n: 0 < n < 2**63]

_COMMON_FORMS: dict[str, Any] = {
    "axes": tuple[Axis, ...],
    "axis": Axis | tuple[Axis, ...] | None,
    "dtype": np.dtype,
    "keepdims": bool,
    "padding": Literal["same", "valid"] | tuple[int, int],
    "shape": tuple[int, ...],
    **dict.fromkeys(["k", "offset"], Signed),
    **dict.fromkeys(["dilation", "size", "stride"], Positive | tuple[Positive, Positive]),
}


class Kind(enum.Enum):
    """What a back end needs to know to lower an op."""

    ELEMENTWISE = enum.auto()  # `ufunc` or `reference` over broadcast operands
    CAST = enum.auto()  # one operand, converted and broadcast into the result
    SELECT = enum.auto()  # (condition, if true, if false), broadcast
    REDUCTION = enum.auto()  # `ufunc.reduce` over the sorted axes in the param `axis`
    PRODUCT = enum.auto()  # a matrix product, with NumPy's rules for batches and vectors
    VIEW = enum.auto()  # other strides on the operand's memory
    COMPOSITE = enum.auto()  # stands for a program of other ops
    OPAQUE = enum.auto()  # only `reference` can compute it, unless it has a `lowering`


MAPS = frozenset({Kind.ELEMENTWISE, Kind.CAST, Kind.SELECT})
"""The kinds in which each element of the result depends on one element of each operand."""


@attrs.frozen(eq=False, repr=False)
class Op:
    """Everything that dispatch, the back ends and the tests know about one op.

    Operands are positional and params are keywords. Params are hashable plain data: None, bool,
    int, float, str, dtypes and tuples of those.

    One of `ufunc`, `decomposition` and `reference` defines the result; a cast needs none. The
    optional `shortcut`, `lowering` and `overwrite` give the same bits sooner.

    Attributes:
        rule: `(*specs, **params)` gives `(shape, dtype)`, or a `Spec` to choose the layout, or a
            list of those for several results. It raises on a mistake. A composite's gives its
            `Body`. A view needs one only if it changes the dtype, and that gives its `Spec` and how
            many bytes into the operand it starts.
        reference: `(*arrays, **params)` computes the result with NumPy. A view's must only
            rearrange strides and must give an array. An elementwise op's is compiled by the back
            ends, so it must be correctly rounded arithmetic and `np.where`, on operands of the
            result's dtype. A composite's is only what the tests hold it to.
        shortcut: `(*specs, **params)` gives None, or a faster function of NumPy arrays for that
            signature. A composite's only serves calls that are cheap, and may give None for values
            that it leaves to the decomposition.
        decomposition: a composite as a function of tensors.
        cost: nanoseconds for each four bytes of the largest array involved, or
            `(*specs, **params)` giving nanoseconds. A rough figure is enough.
        promote: `(*dtypes)` gives the dtype of each operand. It is told `int`, `float` or `complex`
            for a Python scalar. Without it, scalars take their default dtypes.
        can_fail: `(*specs)` says whether some values make it raise. Opaque ones may, by default.
        lowering: `(*specs, **params)` gives None, or the `Lowering` of an opaque call, which then
            cannot fail and may run inside a batch.
        exact: the result is correctly rounded, so NumPy's choice of loop cannot change it.
        overwrite: like `reference`, but writes into its first operand, which nothing else can see.
            It must write nothing if it raises, and do no harm if repeated. `cost` is for this form.
        shaped_like: the operand whose shape the result has, even if the others' depend on data.
        loops: `(**params)` says whether it runs a loop that can be cancelled between iterations.
        user_code: it may block or use eagerly, so it only ever runs on a worker thread.
        is_transfer: it moves values between devices. Its rule gives specs with devices, also for
            unknown lengths, and its reference gets and gives values wherever they are.
        forms: the type that each param must have if it comes from a file or another process, where
            a plain `int` is a count and `Annotated[type, test]` must pass its test. A name such as
            `axis` has a common form, and any other has its annotation in the op's functions.
        example: `(sampler)` draws operands and params, for the tests and benchmarks of every op.
    """

    name: str
    kind: Kind
    rule: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None
    shortcut: Callable[..., Callable[..., Any] | None] | None = None
    decomposition: Callable[..., Any] | None = None
    ufunc: np.ufunc | None = None
    cost: float | Callable[..., float] = 1.0
    promote: Callable[..., tuple[DType, ...]] | None = None
    can_fail: Callable[..., bool] | None = None
    lowering: Callable[..., Lowering | None] | None = None
    exact: bool = False
    overwrite: Callable[..., Any] | None = None
    shaped_like: int | None = None
    loops: Callable[..., bool] | None = None
    user_code: bool = False
    is_transfer: bool = False
    _forms: dict[str, Any] = attrs.field(factory=dict)
    example: Callable[..., Any] | None = None
    calls: dict[Any, "Call"] = attrs.field(factory=dict, init=False)  # dispatch's cache

    @property
    def scalar_fn(self) -> Callable[..., Any] | None:
        """What the back ends compile for an elementwise op that has no ufunc."""
        return self.reference if self.kind is Kind.ELEMENTWISE else None

    @property
    def forms(self) -> dict[str, Any]:
        functions = filter(None, (self.rule, self.decomposition, self.reference))
        return dict(ChainMap(self._forms, _COMMON_FORMS, *map(_keyword_annotations, functions)))

    def __repr__(self) -> str:
        return f"<op {self.name}>"


@lru_cache(maxsize=1024)
def _keyword_annotations(function: Callable[..., Any]) -> dict[str, Any]:
    if not getattr(function, "__annotations__", None):
        return {}
    params = inspect.signature(function).parameters.values()
    return {each.name: each.annotation for each in params if each.kind is each.KEYWORD_ONLY}


registry: dict[str, Op] = {}


def register(op: Op) -> Op:
    """Make `op` known by name, which is how a `Program` written as data refers to it."""
    if registry.setdefault(op.name, op) is not op:
        raise ValueError(f"an op named {op.name!r} already exists; choose another name")
    return op
