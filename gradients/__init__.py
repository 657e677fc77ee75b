"""Automatic differentiation: tapes, forward mode, and a rule for each op."""

from . import _elementwise_rules as _elementwise_rules
from ._primitives import stop_gradient
from ._tape import GradientTape

__all__ = ["GradientTape", "stop_gradient"]
