"""A graph as a worker offers it to its clients. The worker's threads run this."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ..._api import Executor
from ..._ir import UNKNOWN, Array, Body, Spec
from ...service._messages import Described
from .._core import Tensor, constant
from .._graphs import Graph


class GraphOffer:
    def __init__(self, graph: Graph) -> None:
        if any(graph.inputs[~effect.target].source is None for effect in graph.effects):
            raise ValueError(f"{graph.name} writes to an argument, so it cannot be served")
        self._graph, self._arguments = graph, graph.arguments
        self._bound = lru_cache(maxsize=64)(self._bind)

    def describe(self) -> Described:
        graph = self._graph
        arguments = [
            (name, spec.dtype.name, tuple(UNKNOWN if n is None else n for n in spec.shape))
            for name, spec in self._arguments.items()
        ]
        return Described([], arguments, list(graph.output_names), bool(graph.effects))

    def bind(self, specs: Sequence[Spec]) -> tuple[Body, list[Spec]]:
        return self._bound(tuple(specs))

    def _bind(self, specs: tuple[Spec, ...]) -> tuple[Body, list[Spec]]:
        graph = self._graph
        if len(specs) != len(self._arguments):
            raise TypeError(f"{graph.name} takes the arguments {list(self._arguments)}")
        body = graph.bind(graph._fed_specs(specs))
        return body, list(body.output.parts[: len(graph.outputs)])

    def __call__(self, arrays: Sequence[Array], executor: Executor) -> list[Array]:
        with executor:
            results = self._graph(*map(constant, arrays))
        if isinstance(results, Tensor):
            results = (results,)
        tensors = results.values() if isinstance(results, dict) else results
        return [np.asarray(tensor.numpy(), order="C") for tensor in tensors]
