"""Train a small network with each batch shared among several devices, and again on one.

Each component holds a replica of the weights. They average their gradients, so they stay equal, and
the losses match those of a single device to rounding.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import eagerly as eg

FEATURES, HIDDEN, CLASSES = 32, 64, 4
ROWS_PER_DEVICE = 128
RATE = 0.5


def train(device: eg.Device | str, rows: int, steps: int) -> list[float]:
    """The loss at each step. On a parallel device, `rows` are shared among its components."""
    spread: Callable[[Any], eg.Tensor] = eg.asarray
    average: Callable[[eg.Tensor], eg.Tensor] = eg.asarray
    if isinstance(parallel := device, eg.ParallelDevice):
        spread = lambda array: parallel.pack(np.split(array, len(parallel.components)))  # noqa: E731
        average = lambda x: parallel.all_reduce(x, "mean")  # noqa: E731

    rng = np.random.default_rng(0)
    teacher = rng.normal(size=(FEATURES, CLASSES))
    with eg.device(device):
        shapes = (FEATURES, HIDDEN), (HIDDEN, CLASSES)
        weights = [eg.Variable(rng.normal(0, shape[0] ** -0.5, shape)) for shape in shapes]

    @eg.function
    def step(x: eg.Tensor, labels: eg.Tensor) -> eg.Tensor:
        with eg.GradientTape() as tape:
            loss = eg.nn.cross_entropy(eg.tanh(x @ weights[0]) @ weights[1], labels)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(RATE * average(gradient))
        return average(loss)

    losses = []
    for _ in range(steps):
        x = rng.normal(size=(rows, FEATURES))
        losses.append(step(spread(x), spread(np.argmax(x @ teacher, axis=1))))
    return list(map(float, losses))


def compare(components: Sequence[eg.Device | str], steps: int) -> tuple[list[float], list[float]]:
    """The losses on all of `components` together, and on `cpu:0` alone."""
    rows = ROWS_PER_DEVICE * len(components)
    return train(eg.ParallelDevice(components), rows, steps), train("cpu:0", rows, steps)


def show(components: Sequence[eg.Device], steps: int) -> None:
    shared, alone = compare(components, steps)
    print(f"loss on {', '.join(map(str, components))}: {shared[0]:.6f} -> {shared[-1]:.6f}")
    print(f"loss on one device: {alone[0]:.6f} -> {alone[-1]:.6f}")
    print(f"largest difference: {np.abs(np.subtract(shared, alone)).max():.1e}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--devices", nargs="+", default=["cpu:0", "cpu:1"], metavar="NAME")
    where.add_argument("--ray", type=int, metavar="N", help="start N workers on Ray instead")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args(argv)
    if options.steps < 1 or (options.ray is not None and options.ray < 1):
        parser.error("--steps and --ray must be at least 1")
    if options.ray:
        with eg.cluster.Cluster(options.ray) as cluster:
            return show(cluster.workers, options.steps)
    try:
        components = [eg.device(name).device for name in options.devices]
    except ValueError as error:
        parser.error(str(error))
    show(components, options.steps)


if __name__ == "__main__":
    main()
