"""Graphs in files: safetensors, with JSON in the metadata. docs/graph-files.md has the format."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from ..._base import write_atomically
from ..._devices import (
    MAX_AXES,
    MAX_NESTING,
    RETIRED_OPS,
    bind_untrusted,
    check_size,
    decode_dtype,
    decode_slot,
    decode_step,
    encode_step,
    expect,
)
from ..._ir import UNKNOWN, Array, Call, Op, ParamItems, Spec, Step, spec_like, spec_of
from .._core import PACK, Tensor
from .._state import Variable
from ..random import KEY_SPEC, Generator
from ._editing import Editor
from ._graph import Effect, Graph, Input

FORMAT, VERSION = "eagerly.graph", 1
_MAX_TEXT = 1 << 25  # bytes in the header, which holds the graph's JSON


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    import safetensors.numpy

    writer = _Writer()
    text = json.dumps(writer.graph(graph), separators=(",", ":"), allow_nan=False)
    try:  # so that no file is written that would not load
        _check_header_size(len(json.dumps(text)) + 256 * (len(writer.arrays) + 1))
        _Reader(writer.arrays, 2**63).graph(json.loads(text), 0)
    except ValueError as error:
        raise ValueError(f"{graph.name} cannot be saved: {error}") from error
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "graph": text,
        "sha256": _checksum(text, writer.arrays),
    }
    write_atomically(path, safetensors.numpy.save(writer.arrays, metadata))


def load(path: str | os.PathLike[str], max_bytes: int) -> Graph:
    import safetensors

    with open(path, "rb") as file:
        size, header_size = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    try:
        if size > max_bytes:
            raise ValueError(f"its {size:,} bytes are more than max_bytes={max_bytes:,}")
        if header_size <= size:
            _check_header_size(header_size)
        try:
            with safetensors.safe_open(path, "numpy") as content:
                metadata = content.metadata() or {}
                _check_version(metadata)
                arrays = {key: content.get_tensor(key) for key in content.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:
            raise ValueError(f"it is cut short, damaged or no safetensors file: {error}") from None
        text = metadata.get("graph", "")
        if metadata.get("sha256") != _checksum(text, arrays):
            raise ValueError("its checksum does not match, so it was altered or damaged")
        return _Reader(arrays, max_bytes).graph(json.loads(text), 0)
    except RecursionError:
        raise ValueError(f"cannot load {path}: it is nested too deeply") from None
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise ValueError(f"cannot load {path}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return f"{error} is missing" if type(error) is KeyError else str(error)


def _check_header_size(size: int) -> None:
    if size > _MAX_TEXT:
        raise ValueError(f"a header of {size:,} bytes is larger than the limit of {_MAX_TEXT:,}")


def _check_version(metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError("it is a safetensors file, but holds no eagerly graph")
    if (version := metadata.get("version")) != str(VERSION):
        raise ValueError(
            f"it has format version {version!r:.20}, and this release reads {VERSION}; "
            "upgrade eagerly"
        )


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"\n{key} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).data)
    return digest.hexdigest()


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._sources: dict[int, dict[str, Any]] = {}  # by identity: inputs may share one

    def graph(self, graph: Graph) -> dict[str, Any]:
        return {
            "name": graph.name,
            "inputs": list(map(self._input, graph.inputs)),
            "steps": [encode_step(step, self.graph) for step in graph.steps],
            "outputs": list(graph.outputs),
            "output_names": list(graph.output_names),
            "effects": list(map(list, graph.effects)),
            "controls": list(graph.controls),
            "labels": list(map(list, graph.labels.items())),
        }

    def _input(self, each: Input) -> dict[str, Any]:
        spec, source = each.spec, each.source
        data = {"name": each.name, "dtype": spec.dtype.name, "shape": list(spec.shape)}
        if source is None:
            return {**data, "kind": "argument", "free": list(each.free)}
        if id(source) not in self._sources:
            self._sources[id(source)] = self._source(source, str(len(self._sources)))
        return {**data, **self._sources[id(source)]}

    def _source(self, source: Any, key: str) -> dict[str, Any]:
        if isinstance(source, Generator):
            state = [source._secret.hex(), source._seeded, source._count]
            return {"kind": "generator", "id": key, "state": state}
        value = source.numpy() if isinstance(source, Tensor) else source
        # Sums depend on the order of the axes in memory, so that is kept.
        order = sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis]))
        order = list(range(value.ndim)) if value.flags.c_contiguous else order
        stored = np.asarray(value.transpose(order), order="C")
        if stored.dtype.kind == "c":  # safetensors has no complex128
            stored = stored[..., None].view(stored.real.dtype)
        self.arrays[key] = stored
        data = {"kind": "constant", "id": key, "order": order}
        if isinstance(source, Variable):
            return {**data, "kind": "variable", "state": [source.name, source.trainable]}
        return data


def _with_copies(graph: Graph, retired: Mapping[int, str]) -> Graph:
    """Finish migrating the steps that had a retired op, and now have its view, by packing each.

    Later steps rely on that layout. Slots shift, so every value is labelled with its old name.
    """
    if not all(0 <= effect.after <= len(graph.steps) for effect in graph.effects):
        raise ValueError("a write is out of order")
    labels = {at: f"{op}_{at}" for at, op in retired.items()}
    editor = Editor(graph := attrs.evolve(graph, labels={**labels, **graph.labels}))
    for index in range(len(graph.inputs)):
        editor.keep_input(~index, graph.name_of(~index) if ~index in graph.labels else None)
    for at, step in editor.old_steps():
        editor.keep_step(at, None if at in retired else graph.name_of(at))
        if at in retired:
            copy = Step(PACK, (), (editor.moved[at],), step.origin)
            editor.moved[at] = editor.add_step(copy, graph.name_of(at))
    return editor.graph()


class _Reader:
    def __init__(self, arrays: Mapping[str, Array], max_bytes: int) -> None:
        self._arrays, self._max_bytes = arrays, max_bytes
        self._sources: dict[tuple[str, str], tuple[Any, Spec]] = {}

    def graph(self, data: Any, depth: int) -> Graph:
        if depth > MAX_NESTING:
            raise ValueError("graphs are nested too deeply")

        def items(key: str) -> list[Any]:
            return expect(expect(data, dict, "a graph")[key], list, key)

        inputs = tuple(map(self._input, items("inputs")))
        if depth and (
            items("effects") or any(x.source is not None and not x.is_constant for x in inputs)
        ):
            raise ValueError("only the outermost graph may have variables and generators")
        steps: list[Step] = []
        retired: dict[int, str] = {}
        for at, step in enumerate(items("steps")):
            try:
                if (op := expect(step, dict, "a step")["op"]) in tuple(RETIRED_OPS):  # any JSON
                    retired[at], step = op, {**step, "op": RETIRED_OPS[op]}
                steps.append(decode_step(step, len(inputs), at, self.graph, depth))
            except (ValueError, TypeError, LookupError) as error:
                raise ValueError(f"step {at}: {_cause(error)}") from error

        def slots(values: list[Any]) -> tuple[int, ...]:
            return tuple([decode_slot(slot, len(inputs), len(steps)) for slot in values])

        graph = Graph(
            inputs,
            tuple(steps),
            slots(items("outputs")),
            tuple(
                Effect._make((*slots([a, b]), expect(n, int, "a count")))
                for a, b, n in items("effects")
            ),
            expect(data["name"], str, "a name"),
            tuple(expect(name, str, "a name") for name in items("output_names")),
            slots(items("controls")),
            {slots([slot])[0]: expect(name, str, "a name") for slot, name in items("labels")},
        )
        graph = _with_copies(graph, retired) if retired else graph
        graph.check(self._bind)
        return graph

    def _bind(self, op: Op, inputs: tuple[Spec, ...], params: ParamItems) -> Call:
        try:
            call = bind_untrusted(op, inputs, params)
            check_size(call.output, self._max_bytes)
        except Exception as error:  # a rule that is given nonsense may raise anything
            operands = ", ".join(map(repr, inputs[:8]))
            raise ValueError(f"{op.name}({operands}) is not valid: {_cause(error)}") from error
        return call

    def _input(self, data: Any) -> Input:
        kind, name = expect(data, dict, "an input")["kind"], expect(data["name"], str, "a name")
        shape = tuple(expect(n, int, "a length") for n in expect(data["shape"], list, "a shape"))
        if len(shape) > MAX_AXES or min(shape, default=0) < (UNKNOWN if kind == "argument" else 0):
            raise ValueError(f"{shape!r:.80} is no shape")
        spec = spec_of(shape, decode_dtype(data["dtype"]))
        check_size(spec, self._max_bytes)
        if kind == "argument":
            free = tuple(expect(n, int, "an axis") for n in expect(data["free"], list, "free"))
            if not set(free) <= set(range(spec.ndim)):
                raise ValueError(f"{free!r:.80} are not axes of {spec}")
            return Input(spec, None, name, free)
        key = (expect(kind, str, "a kind"), expect(data["id"], str, "an id"))
        if key not in self._sources:
            self._sources[key] = self._source(data, spec)
        source, actual = self._sources[key]
        if (actual.shape, actual.dtype) != (spec.shape, spec.dtype):
            raise ValueError(f"{kind} {key[1]} is declared as {spec}, but holds {actual}")
        return Input(actual, source, name)

    def _source(self, data: dict[str, Any], spec: Spec) -> tuple[Any, Spec]:
        if data["kind"] == "generator":
            generator, (secret, seeded, count) = Generator(), data["state"]
            generator._secret = bytes.fromhex(secret)
            generator._seeded = expect(seeded, bool, "seeded")
            generator._count = expect(count, int, "a count")
            return generator, KEY_SPEC
        if data["kind"] not in ("constant", "variable"):
            raise ValueError(f"there is no kind of input {data['kind']!r:.80}")
        array = np.require(self._arrays[data["id"]], requirements=["C", "A"])
        decode_dtype(array.dtype.name)
        if spec.dtype.kind == "c" and array.dtype == np.finfo(spec.dtype).dtype:
            array = array.view(spec.dtype).squeeze(-1)
        if array.dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
            raise ValueError(f"tensor {data['id']} has booleans that are neither 0 nor 1")
        if sorted(order := data["order"]) != list(range(array.ndim)):
            raise ValueError(f"{order!r:.80} is no order of {array.ndim} axes")
        array = array.transpose([order.index(axis) for axis in range(array.ndim)])
        if data["kind"] == "constant":
            array.setflags(write=False)
            return array, spec_like(array)
        name, trainable = data["state"]
        name = name if name is None else expect(name, str, "a name")
        variable = Variable(array, name=name, trainable=expect(trainable, bool, "trainable"))
        return variable, variable._spec
