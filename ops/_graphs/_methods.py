# mypy: disable-error-code="misc"
"""The methods of `Graph` that print, call, edit and store it."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from ..._base import extend
from .._core import Tensor
from . import _editing, _text
from ._calling import Caller
from ._graph import Graph, as_result


@extend(Graph)
class GraphMethods:
    __str__ = _text.listing
    refine = _editing.refine
    extract = _editing.extract
    import_graph = _editing.import_graph

    def to_dot(self: Graph) -> str:
        """The graph in Graphviz's language."""
        return _text.dot(self)

    def __call__(self: Graph, /, *args: Any, **kwargs: Any) -> Any:
        """Run it as one node. Gives a dict of named outputs, a tuple, or the only output."""
        return as_result(self.output_names, self._caller(args, kwargs))

    @cached_property
    def _caller(self: Graph) -> Callable[[Sequence[Any], Mapping[str, Any]], Sequence[Tensor]]:
        return Caller(self)

    def save(self: Graph, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically, with the present state of all that the graph captured."""
        from . import _files

        _files.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str], *, max_bytes: int = 8 << 30) -> "Graph":
        """Read a saved graph. Neither the file nor any value in it may exceed `max_bytes`."""
        from . import _files

        return _files.load(path, max_bytes)
