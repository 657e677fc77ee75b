"""Automatic differentiation: tapes, forward mode, and a rule for each op.

It all runs on the client that records or differentiates, and only applies ops.
"""

from . import _convolution_rules as _convolution_rules
from . import _device_rules as _device_rules
from . import _elementwise_rules as _elementwise_rules
from . import _fft_rules as _fft_rules
from . import _linalg_rules as _linalg_rules
from . import _nn_rules as _nn_rules
from . import _pooling_rules as _pooling_rules
from . import _reduction_rules as _reduction_rules
from . import _structure_rules as _structure_rules
from . import _traced_rules as _traced_rules
from ._checker import check_gradients
from ._custom import custom_gradient, define_gradient, recompute_grad
from ._forward import ForwardAccumulator
from ._functions import grad, jvp, value_and_grad, vjp
from ._graphs import add_gradients
from ._primitives import stop_gradient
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
