"""The CPU back end: runs programs on the engine or, while that loads or if it cannot, on NumPy."""

from .._ir import _memory
from ._loader import forget_threads, stop_threads, warm_up
from ._running import DonatedInputs, engine_when_hot, num_threads, run, run_call, set_num_threads

release_memory = _memory.release
