"""Untraced chains of elementwise ops: the rows dispatch and elementwise."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from .harness import Case, Settings, Target
from .libraries import EAGER_PEERS, Library, libraries, uniform

Expression: TypeAlias = Callable[..., tuple[Any, ...]]

LARGE = 4_000_000


def tanh_chain(xp: Any, x: Any, a: Any, b: Any) -> tuple[Any, ...]:
    for _ in range(5):
        x = xp.tanh(x * b + a) * b - a
    return (x,)


def adam(xp: Any, weight: Any, gradient: Any, mean: Any, square: Any) -> tuple[Any, ...]:
    """The tenth step."""
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    step = 0.001 * (mean / (1 - 0.9**10)) / (xp.sqrt(square / (1 - 0.999**10)) + 1e-8)
    return weight - step, mean, square


def black_scholes(xp: Any, spot: Any, strike: Any, years: Any) -> tuple[Any, ...]:
    """The prices of a European call and put."""
    rate, volatility = 0.02, 0.3

    def normal_cdf(d: Any) -> Any:
        return 0.5 + 0.5 * xp.erf(d * 0.5**0.5)

    deviation = volatility * xp.sqrt(years)
    d1 = (xp.log(spot / strike) + (rate + volatility**2 / 2) * years) / deviation
    discounted = strike * xp.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - deviation)
    return call, call - spot + discounted


EXPRESSIONS: dict[str, tuple[Expression, int]] = {  # each with its number of inputs
    "tanh chain": (tanh_chain, 3),
    "Adam": (adam, 4),
    "Black-Scholes": (black_scholes, 3),
}


def evaluate(library: Library, function: Expression, inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(library.get, function(*inputs)))


def _contenders(
    expression: Expression, arrays: Sequence[Any], stride: int = 1, jit: bool = False
) -> dict[str, Callable[[], Any]]:
    contenders: dict[str, Callable[[], Any]] = {}
    for name, library in libraries().items():
        inputs = [library.put(array) for array in arrays]
        inputs = [x[::stride] for x in inputs] if stride > 1 else inputs
        function = partial(expression, library.xp)
        contenders[name] = partial(evaluate, library, function, inputs)
        if jit and name == "JAX":
            import jax

            contenders["jax.jit"] = partial(evaluate, library, jax.jit(function), inputs)
    return contenders


def chained_adds(steps: int, xp: Any, x: Any, y: Any) -> tuple[Any, ...]:
    for _ in range(steps):
        x = x + y
    return (x,)


def dispatch(settings: Settings) -> Iterator[Case]:
    steps = settings.size(5000)
    chain = partial(chained_adds, steps)
    targets = [Target(["JAX"], 4), Target(["PyTorch"], 0.8)]
    targets += [Target(["NumPy"]), Target(["TensorFlow"])]
    for size, dtype in (16, "float32"), (100, "float64"):
        contenders = _contenders(chain, uniform(2, size, dtype))
        yield Case(f"{steps:,} chained adds, {dtype}[{size}]", contenders, targets, per=steps)


def elementwise(settings: Settings) -> Iterator[Case]:
    targets = [Target(EAGER_PEERS, 3), Target(["jax.jit"], 1.5)]
    variants = [(LARGE, "float32", 1), (LARGE, "float64", 1), (LARGE, "float32", 2)]
    variants += [(250_000, "float32", 1), (16_000_000, "float32", 1)]
    for full_size, dtype, stride in variants:
        size = settings.size(full_size)
        for title, (expression, count) in EXPRESSIONS.items():
            name = f"{title}, {dtype}[{size:,}]" + (", strided" if stride > 1 else "")
            if settings.match in name:
                arrays = uniform(count, size * stride, dtype)
                yield Case(name, _contenders(expression, arrays, stride, jit=True), targets)
