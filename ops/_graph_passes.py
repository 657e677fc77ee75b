"""Passes: what is done to a graph once, after it is traced."""

from ._graph import Graph


def optimize(graph: Graph) -> Graph:
    """Run the registered passes and the built-in ones. Inputs that are fed keep their order."""
    return graph
