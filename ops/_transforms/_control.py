"""`cond` and `while_loop`: ops whose attributes are graphs. Neither waits for a value."""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import attrs
import numpy as np

from ... import cpu
from ..._base import count_references, map_leaves, strict_errstate, walk
from ..._devices import bind, device_for, transfer, with_subgraphs
from ..._ir import (
    CPU,
    Array,
    Call,
    Device,
    DType,
    Kind,
    Op,
    Shape,
    Spec,
    find_device,
    holds_devices,
    placed,
    spec_like,
    spec_of,
    substitute,
)
from ..._queues import ambient
from ..._running import turns
from .._array import asarray
from .._core import (
    PACK,
    TO_DEVICE,
    Operand,
    Tensor,
    Unplaced,
    apply,
    apply_several,
    chosen_device,
)
from .._graphs import CALL, Graph, detached
from .._parallel import ParallelDevice
from .._state import Variable, Write
from .._tracing import GraphTracer, Guard, Trace, graph_tracer
from ..random import KEY_DTYPE, KEY_SPEC, Generator, _next_key

__all__ = ["cond", "while_loop"]


@holds_devices
@lru_cache(maxsize=256)
def _bound(graph: Graph, specs: tuple[Spec, ...]) -> Call:
    return bind.__wrapped__(CALL, specs, (("graph", graph),))


def _runner(graph: Graph, arrays: Sequence[Array], device: Device = CPU) -> Callable[..., Any]:
    """What runs `graph` on values like these, and gives its results on `device`."""
    call = _bound(graph, tuple(map(spec_like, arrays)))
    if call.off_host or not all(spec.device.is_host for spec in call.inputs) or not device.is_host:
        return lambda *operands: _transferred(call.run(*operands), device)
    if strict_errstate() is not None:
        return call.run
    if call.inline:
        return lambda *operands: call.fast_run(*operands)
    return lambda *operands: cpu.run_call(call, operands, cpu.num_threads())[0]


def _transferred(values: Sequence[Any], device: Device) -> list[Any]:
    return [transfer(value, device, keep=True) for value in values]


def split_operands(graphs: Sequence[Graph], operands: Sequence[Any]) -> tuple[Any, Any]:
    """The operands of each of two graphs."""
    count = len(operands) - len(graphs[1].fed)
    return tuple(operands[:count]), tuple(operands[count:])


def _cond_rule(pred: Spec, *specs: Spec, branches: tuple[Graph, Graph]) -> list[Any]:
    true, false = (
        call.output.parts for call in map(_bound, branches, split_operands(branches, specs))
    )
    if _types(true) != _types(false):
        raise TypeError(f"cond: one branch gives {list(true)}, and the other {list(false)}")
    return [(x.shape, x.dtype) for x in true] or [((), bool)]


def _types(specs: Sequence[Spec]) -> list[tuple[Shape, DType]]:
    return [(spec.shape, spec.dtype) for spec in specs]


def _cond_cost(pred: Spec, *specs: Spec, branches: tuple[Graph, Graph]) -> float:
    return max(call.cost for call in map(_bound, branches, split_operands(branches, specs)))


def _run_cond(
    pred: Array, *arrays: Array, branches: tuple[Graph, Graph], device: Device = CPU
) -> Any:
    taken = int(not transfer(pred, CPU, keep=True))
    operands = split_operands(branches, arrays)[taken]
    results = _runner(branches[taken], operands, device)(*operands)
    return results or _transferred([np.array(not taken)], device)


def _loop_rule(
    *specs: Spec, graphs: tuple[Graph, Graph], carried: tuple[Shape, ...], keys: Shape
) -> list[Any]:
    before = [specs[places[-1]] for places in carried]
    after = _bound(graphs[1], split_operands(graphs, specs)[1]).output.parts
    if _types(before) != _types(after):
        raise TypeError(f"while_loop: the body is given {before}, but gives {list(after)}")
    for places, spec in zip(carried, after, strict=True):
        if any(_types([specs[at]]) != _types([spec]) for at in places):
            raise TypeError(f"while_loop: {spec} cannot take the place of operands {places}")
    if any(_types([specs[at]]) != _types([KEY_SPEC]) for at in keys):
        raise TypeError(f"while_loop: operands {keys} are not all random keys")
    return _types(before)


def _in_c_order(value: Any) -> Any:
    """Every turn must see the layouts of the first, whatever the graph was traced for."""
    return np.asarray(value, order="C") if type(value) is np.ndarray else value


def _carry(values: list[Any], carried: tuple[Shape, ...], results: Sequence[Any]) -> None:
    for places, result in zip(carried, results, strict=True):
        value = _in_c_order(result)
        for at in places:
            values[at] = value


def _run_loop(
    *arrays: Array,
    graphs: tuple[Graph, Graph],
    carried: tuple[Shape, ...],
    keys: Shape,
    device: Device = CPU,
) -> Any:
    """`carried` has, for each result of the body, the operands that it replaces."""
    values, count = list(arrays), len(graphs[0].fed)
    for at in keys:
        values[at] = _in_c_order(values[at])
    for at in itertools.chain(*carried):
        values[at] = _in_c_order(transfer(values[at], device, keep=True))
    test, body = map(_runner, graphs, split_operands(graphs, values), (CPU, device))
    call = _bound(graphs[1], tuple(map(spec_like, values[count:])))
    writes_in_place = call.targets and device is CPU and not (call.off_host or strict_errstate())
    for turn in turns():
        for at in keys:
            digest = hashlib.blake2s(
                b"%b:%d" % (transfer(arrays[at], CPU, True).tobytes(), turn)
            ).digest()
            values[at] = np.frombuffer(digest, KEY_DTYPE)
        if not test(*values[:count])[0]:
            break
        if writes_in_place:  # a failure discards the whole state, so no turn needs the one before
            holders = count_references([values[places[-1]] for places in carried])
            owned = {~(x[-1] - count) for x, n in zip(carried, holders, strict=True) if n == len(x)}
            donated = cpu.DonatedInputs(set(), lambda _: int, owned)
            _carry(
                values, carried, cpu.run_call(call, values[count:], cpu.num_threads(), donated)[0]
            )
        else:
            _carry(values, carried, body(*values[count:]))
    return [values[places[-1]] for places in carried]


def _forms(name: str, **options: Any) -> tuple[Op, Op, Op]:
    """The op for graphs of built-in ops, for those with a user's code, and for those on devices.

    With the last, the host reads each predicate, and all results end up on `device`.
    """
    plain = Op(name, Kind.OPAQUE, **options)

    def rule(*specs: Spec, device: str, **params: Any) -> list[Spec]:
        results = options["rule"](*specs, **params)
        return [
            placed(spec_of(shape, np.dtype(kind)), find_device(device)) for shape, kind in results
        ]

    def run(*values: Any, device: str, **params: Any) -> Any:
        return tuple(options["reference"](*values, device=find_device(device), **params))

    host_driven = attrs.evolve(
        plain, rule=rule, reference=run, cost=1.0, user_code=True, is_transfer=True
    )
    return plain, attrs.evolve(plain, user_code=True), host_driven


def _cond_loops(*, branches: tuple[Graph, Graph], **_: Any) -> bool:
    steps = (step for graph in branches for step in graph.steps)
    return any(step.op.loops is not None and step.op.loops(**step.attrs) for step in steps)


COND = _forms("cond", rule=_cond_rule, reference=_run_cond, cost=_cond_cost, loops=_cond_loops)
WHILE_LOOP = _forms(
    "while_loop",
    rule=_loop_rule,
    reference=_run_loop,
    cost=lambda *_, **__: math.inf,
    loops=lambda **_: True,
)
with_subgraphs.update({forms[0].name: forms[:2] for forms in (COND, WHILE_LOOP)})


class _Block:
    """A branch, or a loop's test or body, traced. `state` are the specs of its arguments."""

    def __init__(self, name: str, run: Callable[..., Any], state: Sequence[Spec] = ()) -> None:
        self.tracer = tracer = (type(outer) if (outer := graph_tracer()) else GraphTracer)(name)
        self.outputs: list[int] = []

        def to_output(leaf: Any) -> Any:
            if leaf is None or type(leaf) is Write:
                return None
            tensor = _packed(leaf)
            self.outputs.append(tracer.symbol(tensor).slot)
            return tensor._spec

        with tracer.recording():
            arguments = [tracer.argument(spec)._snapshot() for spec in state]  # free to assign to
            self.specs = map_leaves(to_output, run(*arguments))

    def conforms(self, specs: Any) -> bool:
        """Whether its results are like `specs`. If so, they take the order of the keys there."""
        if sorted(_structure_of(self.specs)) != sorted(_structure_of(specs)):
            return False
        slots = dict(zip((p for p, spec in walk(self.specs) if spec), self.outputs, strict=True))
        self.outputs = [slots[path] for path, spec in walk(specs) if spec]
        return True

    def finish(self, written: Sequence[Variable]) -> Graph:
        """Its graph, which gives the values of these variables instead of writing them."""
        versions = [self.tracer.versions_of(variable)[1].slot for variable in written]
        return attrs.evolve(self.tracer.graph((*self.outputs, *versions)), effects=())


def _packed(value: Any) -> Tensor:
    tensor = asarray(value)._read()
    tensor._current()
    return tensor if tensor._spec.contiguous else apply(PACK, tensor)


def _sources(graph: Graph) -> list[Any]:
    return [each.source for each in graph.fed_inputs]


def _submit(
    forms: tuple[Op, Op, Op],
    graphs: Sequence[Graph],
    sources: Sequence[Any],
    written: Sequence[Variable],
    /,
    **params: Any,
) -> Sequence[Tensor]:
    """Apply the op, and write its last results to variables. Gives the others."""
    op, params = _choose_form(forms, graphs, sources, params)
    count = len(graphs[-1].outputs) - len(written)

    def run() -> Sequence[Tensor]:
        operands = [_next_key(x) if isinstance(x, Generator) else x for x in sources]
        results = apply_several(op, *operands, **params)
        with Unplaced():
            for variable, value in zip(written, results[count:], strict=False):
                variable.assign(value)
        return results[:count]

    if written and graph_tracer() is None:  # one node, so that the writes are atomic
        return Trace(GraphTracer(op.name), run)(())  # type: ignore[no-any-return]
    return run()


def _choose_form(
    forms: tuple[Op, Op, Op],
    graphs: Sequence[Graph],
    sources: Sequence[Any],
    params: dict[str, Any],
) -> tuple[Op, dict[str, Any]]:
    op = forms[any(graph.has_user_code for graph in graphs)]
    specs = [x._spec for x in sources if isinstance(x, Tensor)]
    calls = [call for graph in graphs for call in graph._traced_calls]
    if all(spec.device.is_host for spec in specs) and not any(call.off_host for call in calls):
        return op, params
    device = chosen_device(None, device_for(specs))
    if isinstance(device, ParallelDevice) and all(
        call.op is TO_DEVICE and call.output.device is device
        for call in calls
        if call.op.is_transfer
    ):  # with no collective, each component can branch or loop independently
        return op, {name: substitute(x, Graph, _without_copies) for name, x in params.items()}
    device = chosen_device(None, device_for([*specs, *graphs[-1].bind().output.parts]))
    return forms[2], {**params, "device": device.name}


def _without_copies(graph: Graph) -> Graph:
    """`graph` as one component runs it: what was copied to every component is there already."""
    no_copy = (("device", CPU.name), ("keep", True))
    steps = [x._replace(params=no_copy) if x.op is TO_DEVICE else x for x in graph.steps]
    return attrs.evolve(graph, steps=tuple(steps))


def _predicate(name: str, value: Any) -> Tensor:
    pred = asarray(value)
    if pred.dtype != bool or pred.size != 1:
        raise TypeError(f"{name} needs one boolean to go by, not {pred._spec}")
    return pred


def _filled(specs: Any, results: Sequence[Tensor]) -> Any:
    remaining = iter(results)
    return map_leaves(lambda spec: spec and next(remaining), specs)


def _structure_of(specs: Any) -> list[tuple[str, str]]:
    return [
        (repr(path), repr(spec and placed(spec.example or spec, CPU))) for path, spec in walk(specs)
    ]


def cond(
    pred: Operand, true_fn: Callable[..., Any], false_fn: Callable[..., Any], /, *operands: Any
) -> Any:
    """`true_fn(*operands)` if `pred` is true, and otherwise `false_fn(*operands)`.

    Unless `pred` is a Python or NumPy boolean, both functions are traced, and the ops of one run
    when its value is known. They must return the same nest, with the same shapes and dtypes.
    """
    if isinstance(pred, bool | np.bool):
        return (true_fn if pred else false_fn)(*operands)
    pred = _predicate("cond", pred)
    true, false = (_Block("a branch of cond", partial(f, *operands)) for f in (true_fn, false_fn))
    if not false.conforms(true.specs):
        raise TypeError(f"cond: one branch gives {true.specs}, and the other {false.specs}")
    custom = true.tracer.has_custom_gradient or false.tracer.has_custom_gradient
    if custom and ambient.get().interceptors and graph_tracer() is None:
        return (true_fn if pred else false_fn)(*operands)  # a tape must see that Python code run
    written = list(dict.fromkeys([*true.tracer.written, *false.tracer.written]))
    graphs = true.finish(written), false.finish(written)
    sources = [pred, *_sources(graphs[0]), *_sources(graphs[1])]
    branches = tuple(map(detached, graphs))
    return _filled(true.specs, _submit(COND, graphs, sources, written, branches=branches))


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], state: Any, /) -> Any:
    """Replace `state` by `body_fn(*state)` for as long as `cond_fn(*state)` is true, and give it.

    A state that is no list or tuple is passed as one argument. Each function is traced once, and
    the body must keep the state's nest, shapes and dtypes.
    """
    is_spread = isinstance(state, list | tuple)
    given = map_leaves(_packed, state if is_spread else (state,))
    tensors = [leaf for _, leaf in walk(given)]
    specs = map_leaves(lambda leaf: leaf._spec, given)

    def run_test(*arguments: Tensor) -> Tensor:
        return _predicate("while_loop", cond_fn(*_filled(specs, arguments)))

    def run_body(*arguments: Tensor) -> Any:
        result = body_fn(*_filled(specs, arguments))
        return result if is_spread and isinstance(result, list | tuple) else (result,)

    carried_specs = [tensor._spec for tensor in tensors]
    guard = Guard(roots := [body_fn, cond_fn], ["body_fn", "cond_fn"])
    test = _Block("the test of while_loop", run_test, carried_specs)
    body = _Block("the body of while_loop", run_body, carried_specs)
    if reason := guard.why_not_reusable(roots):
        raise TypeError(f"while_loop runs its Python code once, not for each turn, but {reason}")
    if not body.conforms(specs):
        raise TypeError(f"while_loop: the body is given {specs}, but gives {body.specs}")
    if test.tracer.written:
        raise TypeError("while_loop: the test cannot write to a variable; do that in the body")
    written = body.tracer.written
    if not tensors and not written:
        raise ValueError("while_loop: the body changes no tensor of the state and no variable")
    graphs = test.finish(()), body.finish(written)
    sources = [x for graph in graphs for x in (*tensors, *_sources(graph)[len(tensors) :])]
    carried = [(at, len(graphs[0].fed) + at) for at in range(len(tensors))]
    places = [tuple([at for at, x in enumerate(sources) if x is each]) for each in written]
    results = _submit(
        WHILE_LOOP,
        graphs,
        sources,
        written,
        graphs=tuple(map(detached, graphs)),
        carried=(*carried, *places),
        keys=tuple([at for at, x in enumerate(sources) if isinstance(x, Generator)]),
    )
    final = _filled(specs, results)
    return final if is_spread else final[0]
