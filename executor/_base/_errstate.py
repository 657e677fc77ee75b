"""NumPy's floating-point error state, read and silenced cheaply. Any thread runs this."""

from contextvars import Context
from typing import Any

import numpy as np

# NumPy keeps its error state in a context variable. Running in a copy of a context where it is
# already set takes 0.1 us, and entering `np.errstate` takes 0.9.
_silent = Context()
_silent.run(np.seterr, all="ignore")
quiet = _silent.copy
(numpy_errstate,) = _silent


lenient_errstates: list[object] = [None]
"""The last state of `numpy_errstate` that was found not to raise."""


def strict_errstate() -> dict[str, Any] | None:
    """Arguments for `np.errstate`, if the caller asked for some floating-point error to raise."""
    state = numpy_errstate.get(None)
    if state is None or state is lenient_errstates[0]:
        return None
    modes = np.geterr()
    if "raise" not in modes.values():
        lenient_errstates[0] = state
        return None
    return {error: mode if mode == "raise" else "ignore" for error, mode in modes.items()}
