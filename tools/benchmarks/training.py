"""Training steps of dense nets: forward pass, tape, gradients and update."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import attrs
import numpy as np

import eagerly as eg
from tools.examples.optimizers import Adam

from . import libraries
from .harness import OURS, PRODUCTS, Case, Settings, Target

Contender: TypeAlias = Callable[[], Any]


@attrs.frozen
class Task:
    """A contender starts from `weights`, takes `steps` steps, and gives its last loss and bias."""

    weights: list[Any]  # a matrix and a bias for each layer
    inputs: Any
    labels: Any
    steps: int
    adam: bool  # with relu; or else SGD, with tanh
    rate: float


def _task(widths: Sequence[int], batch: int, steps: int, adam: bool) -> Task:
    rng, weights = np.random.default_rng(0), []
    for rows, columns in pairwise(widths):
        weights += [rng.normal(0, 1 / math.sqrt(rows), (rows, columns)), np.zeros(columns)]
    inputs, labels = rng.normal(size=(batch, widths[0])), rng.integers(widths[-1], size=batch)
    weights = [each.astype("f4") for each in weights]
    return Task(weights, inputs.astype("f4"), labels, steps, adam, 1e-4 if adam else 0.1)


def _logits(x: Any, weights: Sequence[Any], activation: Callable[[Any], Any]) -> Any:
    for at in range(0, len(weights), 2):
        x = (activation(x) if at else x) @ weights[at] + weights[at + 1]
    return x


def _ours(task: Task) -> Contender:
    x, labels = eg.asarray(task.inputs), eg.asarray(task.labels)
    activation = eg.nn.relu if task.adam else eg.tanh

    def train() -> Any:
        weights = [eg.Variable(each) for each in task.weights]
        adam = Adam(weights, task.rate) if task.adam else None
        for _ in range(task.steps):
            with eg.GradientTape() as tape:
                loss = eg.nn.cross_entropy(_logits(x, weights, activation), labels)
            gradients = tape.gradient(loss, weights)
            if adam:
                adam.step(gradients)
            else:
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.assign_sub(gradient * task.rate)
        eg.sync()
        return loss.numpy(), weights[-1].numpy()

    return train


def _pytorch(task: Task) -> Contender:
    import torch

    x, labels = torch.from_numpy(task.inputs), torch.from_numpy(task.labels)
    activation = torch.relu if task.adam else torch.tanh

    def train() -> Any:
        weights = [torch.tensor(each, requires_grad=True) for each in task.weights]
        adam = torch.optim.Adam(weights, task.rate) if task.adam else None
        for _ in range(task.steps):
            loss = torch.nn.functional.cross_entropy(_logits(x, weights, activation), labels)
            if adam:
                adam.zero_grad()
                loss.backward()
                adam.step()
            else:  # by hand, which at these sizes is faster than `torch.optim.SGD`
                gradients = torch.autograd.grad(loss, weights)
                with torch.no_grad():
                    for weight, gradient in zip(weights, gradients, strict=True):
                        weight.sub_(gradient, alpha=task.rate)
        return loss.detach().numpy(), weights[-1].detach().numpy()

    return train


def _autograd(task: Task) -> Contender:
    import autograd
    import autograd.numpy as anp

    rows = np.arange(len(task.labels))

    def loss_of(weights: Sequence[Any]) -> Any:
        logits = _logits(task.inputs, weights, anp.tanh)
        logits = logits - anp.max(logits, axis=1, keepdims=True)
        return anp.mean(anp.log(anp.sum(anp.exp(logits), axis=1)) - logits[rows, task.labels])

    def train() -> Any:
        weights, both = task.weights, autograd.value_and_grad(loss_of)
        for _ in range(task.steps):
            loss, gradients = both(weights)
            pairs = zip(weights, gradients, strict=True)
            weights = [w - (g * task.rate).astype("f4", copy=False) for w, g in pairs]
        return loss, weights[-1]

    return train


def _products(task: Task) -> Contender:
    """For each layer: forward, then back to its matrix and, but for the first, to its input."""
    products = []
    for at, matrix in enumerate(task.weights[::2]):
        x, y = (np.ones((len(task.labels), width), "f4") for width in matrix.shape)
        products += [(x, matrix, y.copy()), (x.T, y, matrix.copy())]
        products += [(y, matrix.T, x.copy())] if at else []
    return lambda: [np.matmul(*each) for each in products * task.steps]


def _by_hand(task: Task) -> Any:
    """The same steps in NumPy, with the backward pass written out."""
    weights = [each.copy() for each in task.weights]
    moments = [np.zeros((2, *each.shape), "f4") for each in weights]
    hot = np.eye(len(weights[-1]), dtype="f4")[task.labels]
    for step in range(1, task.steps + 1):
        seen = [task.inputs]
        for at in range(0, len(weights), 2):
            logits = seen[-1] @ weights[at] + weights[at + 1]
            seen.append(np.maximum(logits, 0) if task.adam else np.tanh(logits))
        odds = np.exp(logits - logits.max(1, keepdims=True))
        chances = odds / odds.sum(1, keepdims=True)
        loss, g = -np.log(chances[hot > 0]).mean(), (chances - hot) / len(hot)
        gradients: list[Any] = []
        for x, matrix in zip(seen[-2::-1], weights[-2::-2], strict=True):
            gradients[:0] = x.T @ g, g.sum(0)
            g = (g @ matrix.T) * (x > 0 if task.adam else 1 - x * x)
        for weight, (mean, square), change in zip(weights, moments, gradients, strict=True):
            if task.adam:
                mean += 0.1 * (change - mean)
                square += 0.001 * (change * change - square)
                change = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
            weight -= task.rate * change
    return loss, weights[-1]


def _cases(
    nets: Sequence[tuple[Sequence[int], int]], steps: int, adam: bool, targets: Sequence[Target]
) -> Iterator[Case]:
    for widths, batch in nets:
        task = _task(widths, batch, steps, adam)
        contenders = {OURS: _ours(task)}
        if libraries.installed("torch"):
            contenders["PyTorch"] = _pytorch(task)
        if libraries.installed("autograd") and not adam:
            contenders["autograd"] = _autograd(task)
        if adam:
            contenders[PRODUCTS] = _products(task)
        name = f"{'-'.join(map(str, widths))}, batch {batch}"
        yield Case(name, contenders, targets, partial(_by_hand, task), steps, tolerance=1e-3)


def train_step(settings: Settings) -> Iterator[Case]:
    nets = [((64, 128, 10), 64), ((20, 32, 32, 4), 16), ((100, 200, 10), 128)]
    targets = [Target(["PyTorch"], 1), Target(["autograd"], 2)]
    return _cases(nets, 2 if settings.quick else 50, False, targets)


def wide_net(settings: Settings) -> Iterator[Case]:
    nets = [((784, 1024, 1024, 10), 256), ((500, 1500, 700, 20), 100)]
    if settings.quick:
        nets = [((49, 64, 64, 10), 16)]
    targets = [Target(["PyTorch"], 1.5), Target([PRODUCTS])]
    return _cases(nets, 2 if settings.quick else 20, True, targets)
