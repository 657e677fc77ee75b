"""The CPU back end: runs programs on the engine or, while that loads or if it cannot, on NumPy.

Runners call this from any thread.
"""

import itertools
import logging
import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._program import Program
from . import _memory
from ._loops import compiling, numpy_loop

if TYPE_CHECKING:
    from .._call import Call
    from ._engine import Engine

# NumPy keeps the GIL for arrays up to this size, so nothing is gained by planning for them.
_TINY = 500
# Uses after which a small call of many steps is worth a plan, and worth loading the engine for.
_HOT, _VERY_HOT = 16, 4096
_ALONE_NS = 200_000  # below this, splitting one op saves less than running a plan costs

_loaded: "Engine | None" = None
_tried = False  # to load the engine
_loader: threading.Thread | None = None  # the latest to load the engine or to compile for it
_hiring = threading.Lock()  # guards `_loader`
_threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def num_threads() -> int:
    return _threads


def set_num_threads(n: int) -> None:
    """Limit the threads that run built-in ops at once. The default is the number of usable cores.

    BLAS has threads of its own, which eagerly leaves as they are.
    """
    global _threads
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    _threads = operator.index(n)


class Spares(NamedTuple):
    """Inputs that nothing else will read, so results may be written over them.

    That cannot be done twice. So first `promise` is given the arrays that will hold the outputs;
    and the C function that it returns is called in one step with the writing.
    """

    slots: set[int]
    promise: Callable[[list[Any]], Callable[[], None]]


def run(
    program: Program, inputs: Sequence[Any], threads: int, spares: Spares | None = None
) -> tuple[list[Any], int]:
    """The program's outputs, and how many of its instructions ran on the engine."""
    if any(call.nbytes > _TINY * 8 for call, _ in program.instructions) and (
        engine := engine_if_ready()
    ):
        return engine.run(program, inputs, threads, spares)
    return program.interpret(inputs), 0


def run_call(
    call: "Call", inputs: Sequence[Any], threads: int, spares: Spares | None = None
) -> tuple[Any, int]:
    """`run`, for one call. Alone, it needs the engine only to fuse its steps or to split it."""
    many_steps = call.body is not None or call.op.formula is not None
    if (many_steps or (call.batchable and call.cost > _ALONE_NS)) and (engine := engine_if_ready()):
        return engine.run_call(call, inputs, threads, spares)
    return call.run(*inputs), 0


def quicken_when_hot(call: "Call") -> Callable[..., Any]:
    """The plain form of `call`, which hands over to the engine if it is used much."""
    uses = itertools.count()

    def run_plainly(*operands: Any) -> Any:
        count = next(uses)
        if count >= _HOT and (engine := engine_if_ready() if count >= _VERY_HOT else _loaded):
            return engine.run_call(call, operands, 1)[0]
        return call.run(*operands)

    return run_plainly


def engine_if_ready() -> "Engine | None":
    """The engine, or else None while it is loaded in the background."""
    if _loader is None and not _tried:
        in_background(warm_up)
    return _loaded


def in_background(job: Callable[[], object]) -> None:
    """Start `job`, unless another is under way or the process is exiting."""
    global _loader
    with _hiring, suppress(RuntimeError):
        if _loader is None or not _loader.is_alive():
            _loader = threading.Thread(target=job, name="eagerly loader", daemon=True)
            _loader.start()


def warm_up() -> bool:
    """Load the batch engine now, and say whether it can be used.

    Otherwise it loads in the background when first wanted, and NumPy serves meanwhile, with the
    same results. Loading takes under a second, and some seconds the first time on a machine.
    """
    global _loaded, _tried
    with compiling:
        if not _tried:
            try:
                if sys.maxsize < 2**32 or np.lib.NumpyVersion(np.__version__).major != 2:
                    raise RuntimeError("it needs a 64-bit Python and NumPy 2")
                numpy_loop(np.add, (np.dtype(float),) * 2)
                from ._engine import Engine

                engine = Engine()
                engine.check()
                _loaded = engine
            except Exception as error:
                logging.getLogger("eagerly").warning(
                    "the batch engine cannot be used, so ops run as NumPy calls: %r", error
                )
            _tried = True
    return _loaded is not None


allocate, is_private, release_memory = _memory.allocate, _memory.is_private, _memory.release


def finish_loading() -> None:
    """Wait for any import or compilation under way."""
    with _hiring:
        if _loader is not None and _loader.is_alive():
            _loader.join()
    with compiling:
        pass


def forget_threads() -> None:
    """In a forked child, which has none of the parent's threads."""
    _memory.reset_lock()
    _hiring._at_fork_reinit()  # type: ignore[attr-defined]
    compiling._at_fork_reinit()  # type: ignore[attr-defined]
    if _loaded is not None:
        _loaded.crew = type(_loaded.crew)()


def stop_threads() -> None:
    if _loaded is not None:
        _loaded.crew.dismiss()
