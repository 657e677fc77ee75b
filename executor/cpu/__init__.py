"""The CPU back end: runs programs on the engine or, while that loads or if it cannot, on NumPy.

Runners call this from any thread.
"""

import itertools
import logging
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base import RLock, own, spawn, usable_cores
from .._ir import Host, Kind, Program, _memory
from ._loops import numpy_loop

if TYPE_CHECKING:
    from .._ir import Call
    from ._engine import Engine

# NumPy keeps the GIL for arrays up to this size, so nothing is gained by planning for them.
_TINY = 500
# Uses after which a small call of many steps is worth a plan, and worth loading the engine for.
_HOT, _VERY_HOT = 16, 4096
_ALONE_NS = 200_000  # below this, splitting one op saves less than running a plan costs

_loaded: "Engine | None" = None
_tried = False  # to load the engine
_is_busy = False  # a thread is loading the engine, or compiling for it
_loading = RLock()  # guards `_loaded` and `_tried`
_threads = usable_cores()


def num_threads() -> int:
    return _threads


def set_num_threads(n: int) -> None:
    """Limit the threads that run built-in ops at once. By default there is one for each core.

    That follows `OMP_NUM_THREADS`, `PYTHON_CPU_COUNT`, the affinity mask and a cgroup's quota.
    BLAS has threads of its own, which eagerly leaves as they are.
    """
    global _threads
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    _threads = operator.index(n)


class DonatedInputs(NamedTuple):
    """Inputs that nothing else will read, so results may be written over them.

    That cannot be done twice. So `prepare_commit` is first given the arrays that will hold the
    outputs, and the C function that it returns is called in one step with the writing.

    Assignments may write to the `writable` ones at any step, so that run must not be interrupted.
    """

    slots: set[int]
    prepare_commit: Callable[[list[Any]], Callable[[], object]]
    writable: Collection[int] = ()


def run(
    program: Program, inputs: Sequence[Any], threads: int, donated: DonatedInputs | None = None
) -> tuple[list[Any], int]:
    """The program's outputs, and how many of its instructions ran on the engine."""
    calls = (call for call, _ in program.instructions if call.op.kind is not Kind.VIEW)
    if any(call.nbytes > _TINY * 8 for call in calls) and (engine := engine_if_ready()):
        return engine.run(program, inputs, threads, donated)
    return program.interpret(inputs), 0


Host.run_on_engine = lambda program, inputs: run(program, inputs, _threads)[0]


def run_call(
    call: "Call", inputs: Sequence[Any], threads: int, donated: DonatedInputs | None = None
) -> tuple[Any, int]:
    """`run`, for one call. Alone, it needs the engine only to fuse its steps or to split it."""
    many_steps = call.body is not None or call.op.scalar_fn is not None
    if (many_steps or (call.batchable and call.cost > _ALONE_NS)) and (engine := engine_if_ready()):
        return engine.run_call(call, inputs, threads, donated)
    if donated and donated.writable and (body := call.body):
        return body.pack(
            body.program.interpret((*inputs, *body.constants), body, donated.writable)
        ), 0
    return call.run(*inputs), 0


def engine_when_hot(call: "Call") -> Callable[..., Any]:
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
    if not (_is_busy or _tried):
        in_background(warm_up)
    return _loaded


def in_background(job: Callable[[], object]) -> None:
    """Start `job`, unless another is under way or the process is exiting."""
    global _is_busy

    def run() -> None:
        global _is_busy
        try:
            job()
        finally:
            _is_busy = False

    if not _is_busy:
        is_started = False
        try:
            _is_busy = True
            is_started = spawn(run, "loader")
        finally:
            _is_busy = _is_busy and is_started


def warm_up() -> bool:
    """Load the batch engine now, and say whether it can be used.

    Otherwise it loads in the background when first wanted, and NumPy serves meanwhile, with the
    same results. Loading takes a tenth of a second, and some seconds the first time on a machine.
    """
    global _loaded, _tried
    with _loading:
        if not _tried:
            try:
                _loaded = _load()
            except Exception as error:
                logging.getLogger("eagerly").warning(
                    "the batch engine cannot be used, so ops run as NumPy calls: %r", error
                )
            _tried = True
    return _loaded is not None


def _load() -> "Engine":
    if sys.maxsize < 2**32 or np.lib.NumpyVersion(np.__version__).major != 2:
        raise RuntimeError("it needs a 64-bit Python and NumPy 2")
    numpy_loop(np.add, (np.dtype(float),) * 2)
    with own.lock:  # neither a fork nor the exit may cut an import in half
        from ._building import object_code
        from ._engine import Engine
    engine = Engine(object_code())
    engine.check()
    return engine


allocate, is_private, release_memory = _memory.allocate, _memory.is_private, _memory.release


def forget_threads() -> None:
    """In a forked child, which has none of the parent's threads."""
    global _is_busy
    _memory.reset_lock()
    _loading._at_fork_reinit()
    _is_busy = False
    if _loaded is not None:
        _loaded.crew = type(_loaded.crew)(_loaded.crew.native)


def stop_threads() -> None:
    if _loaded is not None:
        _loaded.crew.dismiss()
