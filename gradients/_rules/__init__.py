"""A derivative for each op. Importing this fills the table."""

from . import (
    _convolution,
    _devices,
    _elementwise,
    _fft,
    _linalg,
    _nn,
    _pooling,
    _reductions,
    _structure,
    _traced,
)
