"""Graphs as data: calling, editing, printing and storing them."""

from ._calling import as_argument, as_arguments
from ._graph import Effect, Graph, Input, Value, as_result
from ._methods import GraphMethods
from ._passes import optimize, simplify
from ._routine import CALL, Routine, detached
