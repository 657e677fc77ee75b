"""eagerly and its peers behind one face, so that an expression is written once."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import attrs
import numpy as np
import scipy.special
from numpy.typing import DTypeLike, NDArray

import eagerly as eg

from .harness import OURS

EAGER_PEERS = ("NumPy", "PyTorch", "JAX", "TensorFlow")


@attrs.frozen
class Library:
    xp: Any  # has tanh, exp, log, sqrt and erf
    put: Callable[[NDArray[Any]], Any]
    get: Callable[[Any], NDArray[Any]]  # waits


def _softmax(x: NDArray[Any], axis: int = -1) -> Any:
    return scipy.special.softmax(x, axis)


def _gelu(x: NDArray[Any]) -> Any:
    return x * scipy.special.ndtr(x)


def _layer_norm(x: NDArray[Any], weight: NDArray[Any], bias: NDArray[Any], eps: float) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps) * weight + bias


NUMPY = SimpleNamespace(
    **vars(np),
    erf=scipy.special.erf,
    nn=SimpleNamespace(softmax=_softmax, gelu=_gelu, layer_norm=_layer_norm),
)
"""NumPy, with what eagerly has beyond it."""


def installed(module: str) -> bool:
    return find_spec(module) is not None


@cache
def libraries() -> dict[str, Library]:
    """Ours, NumPy, and the peers that are installed."""
    found = {
        OURS: Library(eg, eg.asarray, eg.Tensor.numpy),
        "NumPy": Library(NUMPY, np.asarray, np.asarray),
    }
    if installed("torch"):
        import torch

        found["PyTorch"] = Library(torch, torch.from_numpy, torch.Tensor.numpy)
    if installed("jax"):
        import jax

        jax.config.update("jax_enable_x64", True)  # or it would turn float64 into float32
        namespace = SimpleNamespace(**vars(jax.numpy), erf=jax.lax.erf)
        found["JAX"] = Library(namespace, jax.numpy.asarray, np.asarray)
    if installed("tensorflow"):
        import tensorflow as tf

        tf.config.experimental.set_synchronous_execution(False)
        found["TensorFlow"] = Library(tf.math, tf.constant, np.asarray)
    return found


def uniform(count: int, shape: int | tuple[int, ...], dtype: DTypeLike = "f4") -> list[Any]:
    """`count` different arrays of values from 0.1 to 1, the same on every run."""
    rng = np.random.default_rng(0)
    return [rng.uniform(0.1, 1, shape).astype(dtype) for _ in range(count)]
