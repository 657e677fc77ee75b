"""Automatic differentiation: tapes, forward mode, and a rule for each op.

It all runs on the client that records or differentiates, and only applies ops.
"""

from . import _rules as _rules
from ._checker import check_gradients
from ._core._primitives import stop_gradient
from ._custom import custom_gradient, define_gradient, recompute_grad
from ._forward import ForwardAccumulator
from ._functions import grad, jvp, value_and_grad, vjp
from ._graphs import add_gradients
from ._tape import GradientTape

__all__ = [
    "ForwardAccumulator",
    "GradientTape",
    "add_gradients",
    "check_gradients",
    "custom_gradient",
    "define_gradient",
    "grad",
    "jvp",
    "recompute_grad",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
