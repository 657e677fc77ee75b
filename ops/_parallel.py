"""`ParallelDevice`: one tensor with a value on each of several devices.

Its buffer is the tuple of those values, as finished tensors. A collective is made of ops that take
all the components at once, so there is no rendezvous at which one could wait for another for ever.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, Literal, TypeAlias

import numpy as np

from .._api import Executor, as_completed
from .._devices import Resident
from .._ir import (
    UNKNOWN,
    Array,
    BareGraph,
    Body,
    Device,
    GraphBuilder,
    Kind,
    Op,
    Program,
    Shape,
    Spec,
    enlist,
    find_device,
    holds_devices,
    placed,
    spec_like,
    spec_of,
)
from .._queues import release_dropped
from .._running import wait_for
from . import _array as xp
from ._array import asarray
from ._core import (
    CHEAP,
    PACK,
    Operand,
    Tensor,
    Unplaced,
    apply,
    apply_several,
    bind_program,
    constant,
    move,
    opaque,
)

__all__ = ["ParallelDevice"]

Components: TypeAlias = tuple[Tensor, ...]

_numbers = itertools.count()
_REDUCERS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class ParallelDevice(Device):
    """Runs each op on all of its `components` at once, each with its own value and executor.

    A tensor that is copied here goes to every component. Reading one, or copying it away, needs
    the components to be equal; `unpack` gives them apart.
    """

    def __init__(self, components: Iterable[Device | str]) -> None:
        if isinstance(components, str):
            raise TypeError(f"a parallel device needs a list of devices, not {components!r}")
        self.components = tuple(map(find_device, components))
        if not self.components or len(set(map(depth, self.components))) > 1:
            raise ValueError(
                f"a parallel device needs components that are nested alike, not {self.components}"
            )
        self.name = f"parallel:{next(_numbers)}"
        self.precedence = Device.precedence + depth(self)
        self.in_background = any(each.in_background for each in self.components)
        # The executor that submits the op bounds the work, and its client hears of a failure.
        self.executors = tuple(
            Executor(f"{self}/{index}", on_error="continue", in_flight_bytes=None)
            for index in range(len(self.components))
        )
        release_dropped()
        enlist(self)

    def pack(self, tensors: Sequence[Operand], /) -> Tensor:
        """One tensor of a value for each component. Their dtypes and ranks must agree."""
        with Unplaced():
            return apply(PACK_COMPONENTS, *map(asarray, tensors), device=self.name)

    def unpack(self, x: Operand, /) -> tuple[Tensor, ...]:
        """The value on each component. A tensor from elsewhere is the same on all of them."""
        with Unplaced():
            return apply_several(UNPACK_COMPONENTS, move(asarray(x), self))

    def all_reduce(
        self, x: Operand, /, how: Literal["sum", "mean", "prod", "max", "min"] = "sum"
    ) -> Tensor:
        """Combine the components elementwise, in order, and give each of them the result."""
        if how not in _REDUCERS:
            raise ValueError(f"all_reduce: how must be one of {tuple(_REDUCERS)}, not {how!r}")
        with Unplaced():
            first, *rest = self._together(x)
            if not first._spec.known:  # or a length of 1 would be broadcast
                rest = [apply(SHAPED_AS, part, first) for part in rest]
            total = reduce(getattr(xp, _REDUCERS[how]), rest, first)
            return move(total / len(self.components) if how == "mean" else total, self)

    def all_gather(self, x: Operand, /, axis: int = 0) -> Tensor:
        """Join the components along `axis`, where their lengths may differ, for each of them."""
        with Unplaced():
            parts = self._together(x)
            return move((xp.concat if parts[0].ndim else xp.stack)(parts, axis=axis), self)

    def broadcast(self, x: Operand, /, root: int = 0) -> Tensor:
        """Give each component the value of component `root`."""
        if not 0 <= operator.index(root) < len(self.components):
            raise ValueError(f"broadcast: {self} has {len(self.components)} components, no {root}")
        return move(self.unpack(x)[root], self)

    def _together(self, x: Operand) -> list[Tensor]:
        return [move(part, self.components[0]) for part in self.unpack(x)]

    def copy_in(self, array: Array, /) -> Components:
        return self._spread([constant(array.copy())] * len(self.components))

    def check_source(self, source: Device, /) -> None:
        if isinstance(source, ParallelDevice) and depth(source) == depth(self):
            _check_count(self, len(source.components))

    def copy_from(self, value: Resident, /) -> Components:
        source = value.spec.device
        if depth(source) > depth(self):
            return super().copy_from(value)  # type: ignore[no-any-return]
        if depth(source) < depth(self):
            return self._spread([Tensor(value, value.spec)] * len(self.components))
        return self._spread(value.buffer)

    def copy_out(self, buffer: Components, /) -> Array:
        first, *rest = [part.numpy() for part in buffer]
        if not all(np.array_equal(first, other, equal_nan=True) for other in rest):
            raise ValueError(
                f"a tensor on {self} has components that differ, so it has no one value; "
                "use `unpack` or `all_reduce`"
            )
        return first

    def shape_of(self, buffer: Components, /) -> Shape:
        return _common_shape([part._spec for part in buffer])

    def run(self, program: Program, inputs: Sequence[Components], /) -> list[Any]:
        op = _REPLAY[any(call.op.user_code for call, _ in program.instructions)]
        specs = [program.spec(slot) for slot in program.outputs]

        def replay(index: int) -> Sequence[Tensor]:
            return apply_several(op, *(buffer[index] for buffer in inputs), program=program)

        if not specs:
            return []
        leaves = iter(zip(*self._on_each(replay), strict=True))

        def take(spec: Spec) -> Any:
            return next(leaves) if spec.known else self._spread(next(leaves))

        return [tuple(map(take, spec.parts)) if spec.parts else take(spec) for spec in specs]

    def finish(self) -> None:
        for executor in self.executors:
            executor.sync()

    def _spread(self, tensors: Sequence[Tensor]) -> Components:
        """Each of `tensors` on its component, in C order."""

        def send(index: int) -> list[Tensor]:
            x = move(tensors[index], self.components[index], keep=tensors[index].device.is_host)
            return [x if x._spec.contiguous else apply(PACK, x)]

        return tuple([x for (x,) in self._on_each(send)])

    def _on_each(self, submit: Callable[[int], Sequence[Tensor]]) -> list[Sequence[Tensor]]:
        """Submit work to each component, and wait for all of it or for the first failure."""
        scopes, results = [], []
        try:
            for index, executor in enumerate(self.executors):
                with executor.scope() as scope:
                    scopes.append(scope)
                    results.append(submit(index))
            owners = {id(x): index for index, tensors in enumerate(results) for x in tensors}
            for tensor in as_completed(itertools.chain(*results)):
                index = owners[id(tensor)]
                wait_for(tensor._current())
                tensor._current()
        except Exception as error:
            for scope in scopes:
                scope.cancel()
            for tensor in itertools.chain(*results):
                tensor.add_done_callback(_ignore_failure)
            # The note of the component's own node would name no line of the user's.
            ours = f"to executor {self.executors[index].name!r}"
            notes = [note for note in getattr(error, "__notes__", ()) if not note.endswith(ours)]
            error.__notes__ = [*notes, f"on {self.components[index]}, component {index} of {self}"]
            raise
        return results


def _ignore_failure(tensor: Tensor) -> None:
    with suppress(Exception):
        wait_for(tensor._current())


def depth(device: Device) -> int:
    """How many parallel devices are nested in `device`, itself included."""
    return 1 + depth(device.components[0]) if isinstance(device, ParallelDevice) else 0


def _replay_rule(*specs: Spec, program: Program) -> Body:
    """`program`, bound again for one component's operands, with a result for each array."""
    builder = GraphBuilder[Spec]()
    builder.steps, outputs = program.steps(), []
    for slot in program.outputs:
        count = len(program.spec(slot).parts)
        outputs += builder.add_parts(slot, count) if count else [slot]
    graph = BareGraph(tuple(builder.steps), tuple(outputs))
    return Body(bind_program(graph, specs), (), several=True)


_REPLAY = {
    blocks: Op("component", Kind.COMPOSITE, rule=_replay_rule, user_code=blocks)
    for blocks in (False, True)
}
for _op in _REPLAY.values():
    holds_devices(_op.calls)  # in the graphs of branches and loops


def _common_shape(specs: Sequence[Spec]) -> Shape:
    axes = zip(*(spec.shape for spec in specs), strict=True)
    return tuple(lengths[0] if len(set(lengths)) == 1 else UNKNOWN for lengths in axes)


def _parallel(device: Device | str) -> ParallelDevice:
    found = find_device(device)
    if not isinstance(found, ParallelDevice):
        raise TypeError(f"{found} is not a parallel device")
    return found


def _check_count(device: ParallelDevice, count: int) -> None:
    if count != len(device.components):
        raise ValueError(f"{device} has {len(device.components)} components, but got {count}")


def _pack_rule(*specs: Spec, device: str) -> Spec:
    parallel = _parallel(device)
    _check_count(parallel, len(specs))
    if len({spec.dtype for spec in specs}) > 1:
        raise TypeError(f"pack: the components must have one dtype, but are {specs}")
    if len({spec.ndim for spec in specs}) > 1:
        raise ValueError(f"pack: the components must have equally many axes, but are {specs}")
    if any(depth(spec.device) >= depth(parallel) for spec in specs):
        raise ValueError(f"pack: {specs} cannot be components of {parallel}; unpack them first")
    return placed(spec_of(_common_shape(specs), specs[0].dtype), parallel)


def _pack(*values: Any, device: str) -> Resident:
    parallel = _parallel(device)
    tensors = [constant(x.copy()) if type(x) is np.ndarray else Tensor(x, x.spec) for x in values]
    spec = _pack_rule(*map(spec_like, values), device=device)
    return Resident(parallel._spread(tensors), spec)


# These wait for the components' executors, as only user code may.
PACK_COMPONENTS = opaque(
    "pack_components", _pack, _pack_rule, cost=CHEAP, is_transfer=True, user_code=True
)
UNPACK_COMPONENTS = opaque(
    "unpack_components",
    lambda x: tuple([part._current() for part in x.buffer]),
    lambda x: [placed(x, component) for component in _parallel(x.device).components],
    cost=0.0,
    is_transfer=True,
    user_code=True,
)


def _shaped_as(x: Array, model: Array) -> Array:
    if x.shape != model.shape:
        raise ValueError(f"all_reduce: the components have shapes {model.shape} and {x.shape}")
    return x.copy()


SHAPED_AS = opaque(
    "shaped_as",
    _shaped_as,
    lambda x, model: (x.shape, x.dtype),
    cost=CHEAP,
    example=lambda draw: ([x := draw.array(draw.shape(), draw.dtype()), x.copy()], {}),
)
"""`x`, once it is seen to have the shape of `model`."""
