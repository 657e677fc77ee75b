"""A graph for people to read: as a listing, and as Graphviz."""

import os
import textwrap
from typing import Any

import numpy as np

from ..._ir import SizeExpr, Step, find
from .._array import GUARD
from .._core import Tensor
from .._state import Variable
from ._graph import Graph


def _attribute(graph: Graph, value: Any) -> str:
    if type(value) is tuple:
        return f"({', '.join(_attribute(graph, item) for item in value)}{',' * (len(value) == 1)})"
    if isinstance(value, SizeExpr):
        return value.describe(graph.name_of)
    if isinstance(value, Graph):
        return value.name
    return str(value) if isinstance(value, np.dtype) else repr(value)


def _params(graph: Graph, step: Step) -> list[str]:
    shown = [pair for pair in step.params if not pair[0].startswith("_")]
    return [f"{name}={_attribute(graph, value)}" for name, value in shown]


def _declaration(graph: Graph, slot: int) -> str:
    spec = graph.specs[slot]
    return f"{graph.name_of(slot)}: {spec if spec.parts else graph.spec_of(slot)}"


def _source(source: Any) -> str:
    if isinstance(source, np.ndarray):
        return repr(source.item()) if source.ndim == 0 else "constant"
    if isinstance(source, Tensor):
        return "variable" if isinstance(source, Variable) else "captured tensor"
    return "argument" if source is None else "random key"


def listing(graph: Graph) -> str:
    lines = [
        f"{_declaration(graph, ~index)} = {_source(each.source)}"
        for index, each in enumerate(graph.inputs)
        if each.source is not None
    ]
    writes: dict[int, list[str]] = {}
    for target, value, after in graph.effects:
        writes.setdefault(after, []).append(f"{graph.name_of(target)} <- {graph.name_of(value)}")
    lines += writes.get(0, [])
    for at, step in enumerate(graph.steps):
        given = ", ".join([*map(graph.name_of, step.operands), *_params(graph, step)])
        line = f"{step.op.name}({given})"
        if step.op is not GUARD:
            line = f"{_declaration(graph, at)} = {line}"
        if step.origin is not None:
            line += f"  # {os.path.basename(step.origin.filename)}:{step.origin.lineno}"
        lines += [*map(listing, find(step.params, Graph)), line, *writes.get(at + 1, [])]
    results = list(map(graph.name_of, graph.outputs))
    if graph.output_names:
        results = list(map("{}={}".format, graph.output_names, results))
    lines.append(f"return {', '.join(results)}".rstrip())
    arguments = ", ".join(f"{name}: {spec}" for name, spec in graph.arguments.items())
    return f"graph {graph.name}({arguments}):\n" + textwrap.indent("\n".join(lines), "    ")


def _quoted(*lines: str) -> str:
    """Text that Graphviz shows as it is: neither escapes nor entities in it take effect."""
    escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}
    shown = ("".join(escapes.get(c, c if c.isprintable() else "?") for c in x) for x in lines)
    return '"' + "\\n".join(shown) + '"'


def dot(graph: Graph) -> str:
    lines = ["node [shape=box]"]
    for index, each in enumerate(graph.inputs):
        label = _quoted(_declaration(graph, ~index), _source(each.source))
        lines.append(f"{~index} [label={label}, shape=ellipse]")
    for at, step in enumerate(graph.steps):
        label = _quoted(_declaration(graph, at), step.op.name, *_params(graph, step))
        lines.append(f"{at} [label={label}]")
        lines += [f"{slot} -> {at}" for slot in step.operands]
        lines += [f"{slot} -> {at} [style=dotted]" for slot in dict.fromkeys(step.measured())]
    for index, slot in enumerate(graph.outputs):
        label = _quoted(graph.output_names[index] if graph.output_names else f"output {index}")
        lines += [f"output{index} [label={label}, shape=plain]", f"{slot} -> output{index}"]
    lines += [f"{value} -> {target} [style=dashed]" for target, value, _ in graph.effects]
    return f"digraph {_quoted(graph.name)} {{\n" + "".join(f"  {x};\n" for x in lines) + "}\n"
