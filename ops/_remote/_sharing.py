"""A worker as clients see it: a device, and the variables and graphs that it shares by name."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..._api import Handle
from ..._devices import Resident, buffer_on, decode_dtype, with_subgraphs
from ..._ir import PART, UNKNOWN, Array, DType, Kind, Op, Program, Shape, Spec, placed, spec_of
from ..._queues import Parts, ambient
from ..._running import submit
from ...service import _messages as m
from ...service._remote import RemoteDevice, operand_of
from .._array import asarray
from .._core import (
    Operand,
    Tensor,
    TensorSpec,
    apply_several,
    brought_to,
    current_tracer,
    new_node,
    prepare,
)
from .._graphs import as_argument, as_arguments, as_result
from .._state import Write


class WorkerDevice(RemoteDevice):
    """What `connect` gives. Leaving `with` syncs the current executor, and then closes it."""

    def run(self, program: Program, inputs: Sequence[Any], /) -> list[Any]:
        """Subgraphs cannot be sent to a worker, so the client drives each branch and loop."""
        if not any(call.op.name in with_subgraphs for call, _ in program.instructions):
            return super().run(program, inputs)
        buffers = program.slots(inputs)
        for at, (call, slots) in enumerate(program.instructions):
            given = [buffers[slot] for slot in slots]
            if call.op is PART:
                buffers[at] = call.run(*given)
            elif call.op.name in with_subgraphs and call.op.reference is not None:
                values = map(Resident.of, given, (placed(spec, self) for spec in call.inputs))
                results = call.op.reference(*values, device=self, **call.attrs)
                buffers[at] = tuple([value.buffer for value in results])
            else:
                alone, feeds = program.extract([at], [at])
                (buffers[at],) = super().run(alone, [buffers[slot] for slot in feeds])
        return [buffers[slot] for slot in program.outputs]

    def variable(self, name: str, initial: Operand | None = None, /) -> "SharedVariable":
        """The variable that all clients know as `name`. It waits for the worker's answer.

        `initial` makes it if there is none yet, and otherwise must have its shape and dtype.
        """
        _check_name(name)
        buffer = None if initial is None else self.copy_in(np.array(asarray(initial), order="C"))
        reply = self.ask(
            m.UseVariable(name, "open", None if buffer is None else operand_of(buffer))
        )
        return SharedVariable(self, name, *_specs(self, reply))

    def graph(self, name: str, /) -> "SharedGraph":
        """The graph that the worker serves as `name`. It waits for the worker's answer."""
        _check_name(name)
        return SharedGraph(self, name, self.ask(m.DescribeGraph(name)))


def _check_name(name: object) -> None:
    """The worker would take the message for malformed, and end the session."""
    if not isinstance(name, str):
        raise TypeError(f"the name of what is shared must be a str, not {name!r}")
    if len(name) > m.MAX_NAME:
        raise ValueError(f"a name may have {m.MAX_NAME} characters at most, not {len(name):,}")


def _specs(device: RemoteDevice, reply: m.Described) -> list[Spec]:
    return [placed(spec_of(shape, decode_dtype(dtype)), device) for dtype, shape in reply.results]


def _remote_op(
    device: RemoteDevice,
    name: str,
    request: Callable[[list[m.Operand]], m.AnyRequest],
) -> Op:
    """An op that is one request."""

    def run(*values: Any, results: tuple[Spec, ...]) -> tuple[Resident, ...]:
        buffers = [buffer_on(device, value, keep=True) for value in values]
        made = device.make(request(list(map(operand_of, buffers))), [x.dtype for x in results])
        for buffer, spec in zip(made, results, strict=True):
            if spec.known and buffer.shape != spec.shape:
                raise ValueError(f"{name} gave shape {buffer.shape}, not {spec.shape}")
        return tuple(map(Resident.of, made, results))

    return Op(name, Kind.OPAQUE, _declared, run, user_code=True, is_transfer=True)


def _declared(*operands: Spec, results: tuple[Spec, ...]) -> list[Spec]:
    return list(results)


def _submit(
    op: Op, operands: Sequence[Tensor], results: Sequence[Spec], is_effect: bool
) -> Sequence[Tensor]:
    if current_tracer() is not None:
        raise TypeError(f"{op.name} is shared with other clients, so it cannot be traced")
    if not is_effect:
        return apply_several(op, *operands, results=tuple(results))
    call, sources, _ = prepare(op, operands, {"results": tuple(results)})
    node = new_node(ambient.get(), call, sources)
    node.is_effect, parts = True, Parts(node, len(results))
    submit(node)
    return list(map(Tensor, parts.results, results))


class SharedVariable:
    """A value on a worker that outlives its clients. Reads and writes are nodes of an executor.

    Each write is one step, and is skipped after a failure as a `Variable`'s is.
    """

    def __init__(self, device: RemoteDevice, name: str, spec: Spec) -> None:
        self.device, self.name, self.shape, self.dtype = device, name, spec.shape, spec.dtype
        self._spec = spec
        self._ops = {
            action: _remote_op(device, f"{action} of {name!r}", partial(_request, name, action))
            for action in ("read", "assign", "add", "subtract")
        }

    def read(self) -> Tensor:
        """Its value, on the worker, after this executor's earlier nodes."""
        return _submit(self._ops["read"], [], [self._spec], is_effect=False)[0]

    def assign(self, value: Operand, /) -> Handle[Array]:
        """Replace the value by one of the same shape, or by a scalar. Gives the write's handle."""
        return self._write("assign", value)

    def assign_add(self, delta: Operand, /) -> Handle[Array]:
        """Add to the value, in one step that no other client's write comes between."""
        return self._write("add", delta)

    def assign_sub(self, delta: Operand, /) -> Handle[Array]:
        """Subtract from the value, in one step that no other client's write comes between."""
        return self._write("subtract", delta)

    def delete(self) -> None:
        """Remove it from the worker, now and for every client."""
        self.device.ask(m.UseVariable(self.name, "delete"))

    def _write(self, action: str, value: Operand) -> Write:
        op, write = self._ops[action], Write()
        shape = self.shape if np.shape(value) else ()
        tensor = as_argument(value, TensorSpec(shape, self.dtype), op.name, "its operand")
        operands = brought_to(self.device, op, [asarray(tensor)])
        write._source = _submit(op, operands, [self._spec], is_effect=True)[0]._source
        return write

    def __repr__(self) -> str:
        return f"<shared variable {self.name!r} of {self._spec}>"


def _request(name: str, action: Any, operands: list[m.Operand]) -> m.UseVariable:
    return m.UseVariable(name, action, *operands)


class SharedGraph:
    """A graph on a worker, which is called as a `Graph` is. It has no gradient.

    The first call with each set of shapes waits for the worker to say those of the results.
    """

    def __init__(self, device: RemoteDevice, name: str, described: m.Described) -> None:
        self.device, self.name, self._described = device, name, described
        self.arguments = {
            key: TensorSpec([None if n == UNKNOWN else n for n in shape], decode_dtype(dtype))
            for key, dtype, shape in described.arguments
        }
        self._op = _remote_op(device, f"graph {name!r}", partial(m.CallGraph, name))
        self._results = lru_cache(maxsize=1024)(self._ask_results)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = as_arguments(self._op.name, self.arguments, args, kwargs)
        results = self._results(tuple([(x.dtype, x.shape) for x in tensors]))
        operands = brought_to(self.device, self._op, list(map(asarray, tensors)))
        outputs = _submit(self._op, operands, results, self._described.writes)
        return as_result(self._described.names, outputs)

    def _ask_results(self, inputs: tuple[tuple[DType, Shape], ...]) -> list[Spec]:
        request = m.DescribeGraph(self.name, [(dtype.name, shape) for dtype, shape in inputs])
        return _specs(self.device, self.device.ask(request))

    def __repr__(self) -> str:
        return f"<shared graph {self.name!r} on {self.device}>"
