"""Traced functions: a training step, a chain of small ops, the first call, and two streams."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import eagerly as eg

from .harness import OURS, Case, Settings, Target
from .libraries import installed, uniform
from .training import Contender, Task, _by_hand, _logits, _task

JIT = "jax.jit"


def _our_steps(task: Task) -> Contender:
    x, labels = eg.asarray(task.inputs), eg.asarray(task.labels)
    weights = [eg.Variable(each) for each in task.weights]

    @eg.function
    def step(x: eg.Tensor, labels: eg.Tensor) -> eg.Tensor:
        with eg.GradientTape() as tape:
            loss = eg.nn.cross_entropy(_logits(x, weights, eg.tanh), labels)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(gradient * task.rate)
        return loss

    def train() -> Any:
        for weight, first in zip(weights, task.weights, strict=True):
            weight.assign(first)
        for _ in range(task.steps):
            loss = step(x, labels)
        return loss.numpy(), weights[-1].numpy()

    return train


def _jax_steps(task: Task) -> Contender:
    import jax

    def loss_of(weights: Any, x: Any, labels: Any) -> Any:
        logs = jax.nn.log_softmax(_logits(x, weights, jax.numpy.tanh))
        return -jax.numpy.take_along_axis(logs, labels[:, None], 1).mean()

    def step(weights: Any, x: Any, labels: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, labels)
        return loss, [w - g * task.rate for w, g in zip(weights, gradients, strict=True)]

    compiled = jax.jit(step)
    first, x, labels = jax.device_put((task.weights, task.inputs, task.labels))

    def train() -> Any:
        weights = first
        for _ in range(task.steps):
            loss, weights = compiled(weights, x, labels)
        return np.asarray(loss), np.asarray(weights[-1])

    return train


def train_step(settings: Settings) -> Iterator[Case]:
    for widths, batch in ((64, 128, 10), 64), ((20, 32, 32, 4), 16), ((100, 200, 10), 128):
        task = _task(widths, batch, 2 if settings.quick else 100, adam=False)
        contenders = {OURS: _our_steps(task)}
        if installed("jax"):
            contenders[JIT] = _jax_steps(task)
        name = f"{'-'.join(map(str, widths))}, batch {batch}"
        yield Case(name, contenders, [Target([JIT], 2)], partial(_by_hand, task), task.steps, 1e-3)


def _chain(xp: Any, steps: int, x: Any, m: Any) -> Any:
    for _ in range(steps):
        x = xp.tanh(x @ m + m)
    return x


def _chain_inputs(side: int) -> list[Any]:
    x, m = uniform(2, (side, side))
    return [x, (m - 0.55) / side**0.5]  # small enough that rounding errors die out


def _chain_case(steps: int, side: int, target: float, afresh: bool) -> Case:
    """With `afresh`, each call is the first of a new function."""
    arrays = _chain_inputs(side)

    def contender(xp: Any, trace: Callable[[Any], Any]) -> Contender:
        inputs = list(map(xp.asarray, arrays))
        traced = trace(partial(_chain, xp, steps))
        if afresh:
            return lambda: np.asarray(trace(lambda x, m: _chain(xp, steps, x, m))(*inputs))
        return lambda: np.asarray(traced(*inputs))

    contenders = {OURS: contender(eg, eg.function)}
    contenders["NumPy"] = partial(_chain, np, steps, *arrays)
    if installed("jax"):
        import jax

        contenders[JIT] = contender(jax.numpy, jax.jit)
    name = f"{steps} steps of tanh(x@m + m), {side}x{side}"
    return Case(name, contenders, [Target([JIT], target)], rounds=3 if afresh else 7)


def chain(settings: Settings) -> Iterator[Case]:
    for steps, side in (100, 8), (300, 5), (40, 16):
        yield _chain_case(settings.size(steps), side, 4, afresh=False)


def first_call(settings: Settings) -> Iterator[Case]:
    for steps, side in (100, 8), (30, 48):
        yield _chain_case(settings.size(steps), side, 10, afresh=True)


def streams(settings: Settings) -> Iterator[Case]:
    steps, calls = settings.size(100), 8
    traced = eg.function(partial(_chain, eg, steps))

    def on_executors(executors: Sequence[eg.Executor], inputs: list[eg.Tensor]) -> Any:
        pending = []
        for index in range(calls):
            with executors[index % len(executors)].scope():
                pending.append(traced(*inputs))
        return [tensor.numpy() for tensor in pending]

    def on_threads(mapper: Callable[..., Iterator[Any]], arrays: list[Any]) -> Any:
        return list(mapper(lambda _: _chain(np, steps, *arrays), range(calls)))

    targets = [Target(["two NumPy threads"], 2), Target(["one executor"], 1.6)]
    with eg.Executor() as left, eg.Executor() as right, ThreadPoolExecutor(2) as threads:
        for side in 64, 40:
            arrays = _chain_inputs(side)
            inputs = list(map(eg.asarray, arrays))
            contenders = {
                OURS: partial(on_executors, [left, right], inputs),
                "one executor": partial(on_executors, [left], inputs),
                "two NumPy threads": partial(on_threads, threads.map, arrays),
            }
            name = f"{calls} chains of {steps} steps, {side}x{side}"
            yield Case(name, contenders, targets, partial(on_threads, map, arrays))
