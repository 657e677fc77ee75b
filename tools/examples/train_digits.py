"""Train a small convolutional net on scikit-learn's digits, and save its weights as safetensors.

While one executor trains, a second measures each epoch's snapshot on the held-out images.
"""

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import eagerly as eg
from optimizers import Adam

BATCH = 32
SHAPES = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "dense": (10, 32 * 4 * 4)}


def load_data() -> list[Any]:
    """Images to train on, held-out images, and the labels of each."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    split = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    return list(split)


def initial_weights(rng: np.random.Generator) -> dict[str, eg.Variable]:
    arrays = {}
    for layer, shape in SHAPES.items():
        arrays[f"{layer}.weight"] = rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        arrays[f"{layer}.bias"] = np.zeros(shape[0])
    return {name: eg.Variable(array, dtype=eg.float32, name=name) for name, array in arrays.items()}


def logits(weights: Mapping[str, eg.Tensor], x: eg.Tensor) -> eg.Tensor:
    for layer in "conv1", "conv2":
        x = eg.nn.conv2d(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"], padding="same")
        x = eg.nn.relu(x)
    x = eg.reshape(eg.nn.max_pool2d(x, 2), (x.shape[0], -1))
    return x @ weights["dense.weight"].T + weights["dense.bias"]


def train(epochs: int, seed: int) -> tuple[dict[str, Any], float]:
    """The last weights, and their accuracy on the held-out images."""
    images, held_images, labels, held_labels = load_data()
    rng = np.random.default_rng(seed)
    weights = initial_weights(rng)
    adam, scores = Adam(list(weights.values()), rate=3e-3), []
    batches = math.ceil(len(images) / BATCH)

    @eg.function
    def step(x: eg.Tensor, labels: eg.Tensor) -> eg.Tensor:
        with eg.GradientTape() as tape:
            loss = eg.nn.cross_entropy(logits(weights, x), labels)
        adam.step(tape.gradient(loss, adam.weights))
        return loss

    with (
        eg.Executor("evaluate") as evaluator,
        eg.Executor("train"),
        tqdm(total=epochs * batches, unit=" steps") as progress,
    ):
        for _ in range(epochs):
            for rows in np.array_split(rng.permutation(len(images)), batches):
                loss = step(eg.asarray(images[rows]), eg.asarray(labels[rows]))
                loss.add_done_callback(lambda _: progress.update())
            # A snapshot is the variables' values at this point of the queue. It copies nothing.
            snapshot = {name: eg.asarray(weight) for name, weight in weights.items()}
            with evaluator.scope():
                guesses = eg.argmax(logits(snapshot, eg.asarray(held_images)), axis=1)
                scores.append(eg.mean(guesses == held_labels))
                scores[-1].add_done_callback(
                    lambda score: progress.set_postfix_str(f"held-out accuracy {float(score):.1%}")
                )
        return {name: weight.numpy() for name, weight in weights.items()}, float(scores[-1])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("digits.safetensors"))
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if options.epochs < 1 or options.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")
    if options.output.is_dir() or not options.output.parent.is_dir():
        parser.error(f"cannot write a file at {options.output}")
    weights, accuracy = train(options.epochs, options.seed)
    try:
        options.output.write_bytes(save(weights))
    except OSError as error:
        sys.exit(f"error: {error}")
    print(f"Held-out accuracy {accuracy:.1%}. Saved the weights to {options.output}")


if __name__ == "__main__":
    main()
