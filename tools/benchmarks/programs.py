"""Five whole programs, each written once against the array API, in every library and mode."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import eagerly as eg

from .harness import OURS, Case, Line, Settings, Target, measure, verdict
from .libraries import installed
from .service import _worker

STEPS = 3
TRACED, SERVED = "eagerly traced", "eagerly served"


def k_means(xp: Any, points: Any, centres: Any) -> Any:
    clusters = xp.arange(centres.shape[0])
    for _ in range(STEPS):
        distances = xp.sum((points[:, None, :] - centres[None, :, :]) ** 2, axis=-1)
        members = xp.astype(xp.argmin(distances, axis=1)[:, None] == clusters, points.dtype)
        centres = (members.T @ points) / xp.sum(members, axis=0)[:, None]
    return centres


def heat(xp: Any, start: Any) -> Any:
    u = xp.asarray(start, copy=True)
    for _ in range(STEPS):
        middle = u[1:-1, 1:-1]
        laplacian = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * middle
        u = _assigned(u, np.s_[1:-1, 1:-1], middle + 0.2 * laplacian)
    return u


def _assigned(x: Any, key: Any, value: Any) -> Any:
    if hasattr(x, "at"):  # JAX's arrays cannot be written to
        return x.at[key].set(value)
    x[key] = value
    return x


def n_body(xp: Any, position: Any, velocity: Any, mass: Any) -> Any:
    for _ in range(STEPS):
        offset = position[None, :, :] - position[:, None, :]
        squared = xp.sum(offset * offset, axis=-1) + 0.01
        pull = mass / (squared * xp.sqrt(squared))
        velocity = velocity + 0.01 * xp.sum(offset * pull[:, :, None], axis=1)
        position = position + 0.01 * velocity
    return position


def filter_bank(xp: Any, frames: Any, window: Any, responses: Any) -> Any:
    spectrum = xp.fft.rfft(frames * window, axis=-1)
    levels = []
    for band in range(responses.shape[0]):
        filtered = xp.fft.irfft(spectrum * responses[band, :], n=frames.shape[-1], axis=-1)
        levels.append(10 * xp.log10(xp.mean(filtered**2, axis=-1) + 1e-12))
    return xp.stack(levels, axis=-1)


def logistic_regression(xp: Any, x: Any, y: Any) -> Any:
    x = (x - xp.mean(x, axis=0)) / xp.std(x, axis=0)
    weights, bias, losses = xp.zeros(x.shape[1], dtype=x.dtype), 0.0, []
    for _ in range(3 * STEPS):
        p = 1 / (1 + xp.exp(-(x @ weights + bias)))
        losses.append(-xp.mean(y * xp.log(p) + (1 - y) * xp.log(1 - p)))
        error = p - y
        weights = weights - 0.5 * (x.T @ error / x.shape[0] + 0.01 * weights)
        bias = bias - 0.5 * xp.mean(error)
    return xp.concat([weights, xp.stack(losses)])


def _blobs(rng: np.random.Generator, size: int) -> list[Any]:
    centres = rng.normal(0, 3, (16, 8))
    nearest = centres[np.arange(size // centres.size) % len(centres)]
    return [nearest + rng.normal(size=nearest.shape), centres]


def _plate(rng: np.random.Generator, size: int) -> list[Any]:
    return [rng.random((int(size**0.5),) * 2)]


def _bodies(rng: np.random.Generator, size: int) -> list[Any]:
    count = int((size / 3) ** 0.5)
    return [*rng.normal(size=(2, count, 3)), rng.random(count) / count]


def _sound(rng: np.random.Generator, size: int) -> list[Any]:
    bands = np.exp(-((np.linspace(0, 5, 257) - np.arange(1, 5)[:, None]) ** 2))
    return [rng.normal(size=(size // 512, 512)), np.hanning(512), bands]


def _samples(rng: np.random.Generator, size: int) -> list[Any]:
    x = rng.normal(1, 2, (size // 20, 20))
    return [x, (x @ rng.normal(size=20) + rng.normal(size=len(x)) > 0).astype(float)]


# Each with what makes its inputs, given how many elements its largest array is to have.
PROGRAMS: dict[str, tuple[Callable[..., Any], Callable[..., list[Any]]]] = {
    "k-means": (k_means, _blobs),
    "heat stencil": (heat, _plate),
    "n-body": (n_body, _bodies),
    "FFT filter bank": (filter_bank, _sound),
    "logistic regression": (logistic_regression, _samples),
}
SIZES = {"small": 10_000, "large": 2_000_000, "10x large": 20_000_000}
PEERS = ("NumPy", "PyTorch", "JAX", "jax.jit")


def _contenders(
    program: Callable[..., Any], arrays: list[Any], worker: eg.Device
) -> dict[str, Callable[[], Any]]:
    """Each has the inputs in its own memory beforehand, and brings the result back to NumPy."""

    def contender(run: Callable[..., Any], put: Callable[[Any], Any]) -> Callable[[], Any]:
        inputs = list(map(put, arrays))
        return lambda: np.asarray(run(*inputs))

    def served(*inputs: eg.Tensor) -> Any:
        with eg.device(worker):
            return program(eg, *inputs).numpy()

    found = {
        OURS: contender(partial(program, eg), eg.asarray),
        TRACED: contender(eg.function(partial(program, eg)), eg.asarray),
        SERVED: contender(served, partial(eg.asarray, device=worker)),
        "NumPy": contender(partial(program, np), np.asarray),
    }
    if installed("torch") and installed("array_api_compat"):
        import array_api_compat.torch as torch

        found["PyTorch"] = contender(partial(program, torch), torch.asarray)
    if installed("jax"):
        import jax

        jax.config.update("jax_enable_x64", True)  # or it would turn float64 into float32
        found["JAX"] = contender(partial(program, jax.numpy), jax.numpy.asarray)
        found["jax.jit"] = contender(jax.jit(partial(program, jax.numpy)), jax.numpy.asarray)
    return found


def programs(settings: Settings) -> Iterator[Line]:
    """Eager code beside each of the others; then everyone's geometric mean against NumPy."""
    others = (*PEERS, TRACED, SERVED)
    with _worker() as worker:
        for label, size in SIZES.items():
            gains = defaultdict[str, list[float]](list)
            for name, (program, make_inputs) in PROGRAMS.items():
                if settings.match not in (title := f"{name}, {label}"):
                    continue
                arrays = make_inputs(np.random.default_rng(0), max(settings.size(size), 4096))
                least = {"NumPy": 1} if label == "large" else {}
                targets = [Target([each], least.get(each)) for each in others]
                contenders = _contenders(program, arrays, worker)
                case = Case(title, contenders, targets, rounds=3 if label == "10x large" else 5)
                lines = dict(zip(others, measure(case, settings), strict=True))
                yield from lines.values()
                gains[OURS].append(gain := lines.pop("NumPy").margin)
                for other, line in lines.items():
                    if other in contenders:
                        gains[other].append(gain / line.margin)
                del arrays, contenders, case  # before the next program's are made
            for name, each in gains.items():
                mean, held = statistics.geometric_mean(each), (name, label) == (OURS, "large")
                judged = ("2x", verdict(mean / 2)) if held else ("", "")
                title = f"geometric mean of {len(each)}, {label}"
                yield Line(title, name, "NumPy", f"{mean:.2f}x", *judged)
