"""Ray as a peer: an actor that keeps its arrays, with one call for each op and no waiting.

It is driven in Ray's two fastest ways: plain calls with no results or events, and a compiled graph.
"""

import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import eagerly as eg

PLAIN, COMPILED = "Ray actor", "Ray actor, compiled graph"

_IN_FLIGHT = 64  # calls to a compiled graph


class _Keeper:
    def __init__(self, apply: Callable[..., Any], x: Any, b: Any, steps: int) -> None:
        self._apply, self._first, self._x, self._b, self._steps = apply, x, x, b, steps

    def step(self, step: int) -> Any:
        """Only the last step of a chain sends its value."""
        self._x = self._apply(np, self._x if step else self._first, self._b, step)
        return self._x if step == self._steps - 1 else None

    def pid(self) -> int:
        return os.getpid()


@contextmanager
def contenders(
    apply: Callable[..., Any], x: Any, b: Any, steps: int
) -> Iterator[dict[str, Callable[[], Any]]]:
    """Each does `x = apply(np, x, b, step)` for every step, and gives the last `x`."""
    import ray
    from ray.dag import InputNode

    def plain() -> Any:
        for step in range(steps - 1):
            step_quietly.remote(step)
        return ray.get(actor.step.remote(steps - 1))

    def compiled() -> Any:
        os.kill(pid, signal.SIGCONT)
        results: deque[Any] = deque()
        for step in range(steps):
            if len(results) == _IN_FLIGHT:
                results.popleft().get()
            results.append(graph.execute(step))
        last = [np.array(result.get()) for result in results][-1]
        os.kill(pid, signal.SIGSTOP)  # idle, it polls its channel on a core that the others need
        return last

    with eg.cluster.Cluster(0):  # only for its Ray
        keeper: Any = ray.remote(enable_task_events=False)(_Keeper)
        actor, looping = (keeper.remote(apply, x, b, steps) for _ in range(2))
        step_quietly, pid = actor.step.options(num_returns=0), ray.get(looping.pid.remote())
        with InputNode() as number:
            node = looping.step.bind(number)
        graph = node.experimental_compile(
            _max_inflight_executions=_IN_FLIGHT, _buffer_size_bytes=4096
        )
        try:
            yield {PLAIN: plain, COMPILED: compiled}
        finally:
            os.kill(pid, signal.SIGCONT)
            graph.teardown()
