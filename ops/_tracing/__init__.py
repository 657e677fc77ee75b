"""From a Python function to a graph."""

from . import _decorator
from ._function import Trace
from ._guards import Guard
from ._recording import CUSTOM_RESULT, REREAD, GraphTracer, graph_tracer
from ._relaxing import prepare_example, varies
from ._retracing import Retrace, Rewriting
