"""Adam, written in ordinary ops on variables."""

from collections.abc import Sequence

import eagerly as eg


class Adam:
    """Each step is scaled by running means of the gradient and of its square."""

    def __init__(
        self,
        weights: Sequence[eg.Variable],
        rate: float = 1e-3,
        decays: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        self.weights, self.rate, self.decays, self.eps = weights, rate, decays, eps
        self.means = [eg.Variable(eg.zeros_like(each), trainable=False) for each in weights]
        self.squares = [eg.Variable(eg.zeros_like(each), trainable=False) for each in weights]
        self.steps = eg.Variable(0)  # a trace would freeze a Python number

    def step(self, gradients: Sequence[eg.Tensor]) -> None:
        self.steps += 1
        first, second = self.decays
        # The means start at zero. Correcting the two scalars for that spares passes over arrays.
        correction, dtype = eg.sqrt(1 - second**self.steps), self.weights[0].dtype
        rate = eg.astype(self.rate * correction / (1 - first**self.steps), dtype)
        eps = eg.astype(self.eps * correction, dtype)
        for weight, mean, square, g in zip(
            self.weights, self.means, self.squares, gradients, strict=True
        ):
            mean.assign_add((g - mean) * (1 - first))
            square.assign_add((g * g - square) * (1 - second))
            weight.assign_sub(mean * rate / (eg.sqrt(square) + eps))
