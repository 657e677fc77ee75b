"""Choosing between the engine and NumPy for a program or a call. Any thread runs this."""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from .._base import usable_cores
from .._ir import Call, Host, Kind, Program
from . import _loader

# NumPy keeps the GIL for arrays up to this size, so nothing is gained by planning for them.
_TINY = 500
# Uses after which a small call of many steps is worth a plan, and worth loading the engine for.
_HOT, _VERY_HOT = 16, 4096
_ALONE_NS = 200_000  # below this, splitting one op saves less than running a plan costs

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

    A table that overwrites its inputs must never run twice. So `prepare_commit` is first given the
    arrays that will hold the outputs, and returns a C function that marks the work as done. That is
    called right after the table, with no chance for Ctrl-C in between.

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
    if any(call.nbytes > _TINY * 8 for call in calls) and (engine := _loader.engine_if_ready()):
        return engine.run(program, inputs, threads, donated)
    return program.interpret(inputs), 0


Host.run_on_engine = lambda program, inputs: run(program, inputs, _threads)[0]


def run_call(
    call: Call, inputs: Sequence[Any], threads: int, donated: DonatedInputs | None = None
) -> tuple[Any, int]:
    """`run`, for one call. Alone, it needs the engine only to fuse its steps or to split it."""
    many_steps = call.body is not None or call.op.scalar_fn is not None
    is_worth_a_plan = many_steps or (call.batchable and call.cost > _ALONE_NS)
    if is_worth_a_plan and (engine := _loader.engine_if_ready()):
        return engine.run_call(call, inputs, threads, donated)
    if donated and donated.writable and (body := call.body):
        return body.pack(
            body.program.interpret((*inputs, *body.constants), body, donated.writable)
        ), 0
    return call.run(*inputs), 0


def engine_when_hot(call: Call) -> Callable[..., Any]:
    """The plain form of `call`, which hands over to the engine if it is used much."""
    uses = itertools.count()

    def run_plainly(*operands: Any) -> Any:
        count = next(uses)
        engine = _loader.engine_if_ready() if count >= _VERY_HOT else _loader.loaded
        if count >= _HOT and engine:
            return engine.run_call(call, operands, 1)[0]
        return call.run(*operands)

    return run_plainly
