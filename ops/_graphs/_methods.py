# mypy: disable-error-code="misc"
"""The methods of `Graph` that print, call, edit and store it."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from ..._base import extend
from .._core import Tensor
from . import _editing as _graph_editing
from . import _text as _graph_text
from ._calling import Caller
from ._graph import Graph, Value, as_result


@extend(Graph)
class GraphMethods:
    def __str__(self: Graph) -> str:
        return _graph_text.listing(self)

    def to_dot(self: Graph) -> str:
        """The graph in Graphviz's language."""
        return _graph_text.dot(self)

    def __call__(self: Graph, /, *args: Any, **kwargs: Any) -> Any:
        """Run it as one node. Gives a dict of named outputs, a tuple, or the only output."""
        return as_result(self.output_names, self._caller(args, kwargs))

    @cached_property
    def _caller(self: Graph) -> Callable[[Sequence[Any], Mapping[str, Any]], Sequence[Tensor]]:
        return Caller(self)

    def refine(self: Graph, value: Value, shape: Sequence[int | None]) -> "Graph":
        """The graph in which `value` has the lengths in `shape` that are not None."""
        return _graph_editing.refine(self, self.slot_of(value), shape)

    def extract(
        self: Graph,
        inputs: Sequence[Value],
        outputs: Sequence[Value] | Mapping[str, Value],
        *,
        controls: Sequence[Value] = (),
        name: str | None = None,
    ) -> "Graph":
        """The function from `inputs` to `outputs`, which a mapping gives names.

        `controls` are run as well: a step that may fail, or one whose result a variable is given.
        No other write is kept.
        """
        return _graph_editing.extract(self, inputs, outputs, controls, name or self.name)

    def import_graph(
        self: Graph,
        other: "Graph",
        *,
        prefix: str,
        input_map: Mapping[Value, Value] | None = None,
        returns: Sequence[Value] | None = None,
    ) -> "_graph_editing.Imported":
        """This graph followed by the steps of `other`, whose names get `prefix/` in front.

        Args:
            input_map: For values of `other`, the values of this graph that stand in their place.
                The arguments that it leaves out become further arguments.
            returns: The values of `other` that become further outputs; by default, its outputs.
        """
        return _graph_editing.import_graph(self, other, prefix, input_map or {}, returns)

    def save(self: Graph, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically, with the present state of all that the graph captured."""
        from . import _files as _graph_files

        _graph_files.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str], *, max_bytes: int = 8 << 30) -> "Graph":
        """Read a saved graph. Neither the file nor any value in it may exceed `max_bytes`."""
        from . import _files as _graph_files

        return _graph_files.load(path, max_bytes)
