"""Random tensors, whose values depend on the seed and on the order of the calls, and nothing else.

Each draw takes the next key of its generator at the call, and queues a pure op on that key. So it
does not matter when, or on which executor, the op runs.
"""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from .._base import RLock
from .._ir import CPU, Array, DType, Op, Shape, Spec, spec_of
from .._queues import ambient
from . import _array as xp
from ._core import (
    Example,
    Operand,
    Sampler,
    Tensor,
    apply,
    as_shape,
    beside,
    constant,
    current_tracer,
    int_tuple,
    opaque,
)

__all__ = [
    "Generator",
    "bernoulli",
    "choice",
    "default_rng",
    "exponential",
    "integers",
    "normal",
    "permutation",
    "random",
    "seed",
    "shuffle",
    "standard_normal",
    "uniform",
]

Seed: TypeAlias = int | Sequence[int] | None
Size: TypeAlias = int | Sequence[int] | None

KEY_DTYPE = np.dtype(np.uint64)
KEY_SPEC = spec_of((4,), KEY_DTYPE)
_INT64 = np.dtype(np.int64)
_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))

_lock = RLock()  # guards every generator's count of keys
_process_salt = os.urandom(16)  # part of every unseeded key
_scratch = threading.local()


def _after_fork() -> None:
    global _lock, _process_salt
    _lock, _process_salt = RLock(), os.urandom(16)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _stream(key: Array) -> "np.random.Generator":
    """NumPy's generator, started from `key`. Each thread reuses one, as a new one costs 15 us."""
    try:
        stream: np.random.Generator = _scratch.stream
    except AttributeError:
        stream = _scratch.stream = np.random.Generator(np.random.PCG64DXSM(0))
    a, b, c, d = key.tolist()
    stream.bit_generator.state = {
        "bit_generator": "PCG64DXSM",
        "state": {"state": a << 64 | b, "inc": c << 64 | d | 1},
        "has_uint32": 0,
        "uinteger": 0,
    }
    return stream


def _distribution(
    name: str,
    sample: Callable[..., Any],
    cost: float,
    example: Callable[[Sampler], Example],
    **forms: type,
) -> Op:
    """An op of a key and further operands. The params `shape` and `dtype` are its result's.

    `sample` takes NumPy's generator, the further operands and the params.
    """

    def reference(key: Array, *operands: Array, **params: Any) -> Any:
        return sample(_stream(key), *operands, **params)

    def rule(*specs: Spec, shape: Shape, dtype: DType, **params: Any) -> tuple[Shape, DType]:
        return shape, dtype

    def total_cost(*specs: Spec, shape: Shape, **params: Any) -> float:
        return 3000 + cost * (math.prod(shape) + sum(spec.size for spec in specs))

    def keyed_example(draw: Sampler) -> Example:
        operands, params = example(draw)
        return [draw.array((4,), KEY_DTYPE, 0, 2**62), *operands], params

    options = {"cost": total_cost, "forms": forms, "example": keyed_example}
    return opaque(f"random_{name}", reference, rule, **options)


def _floats(name: str, method: str, cost: float) -> Op:
    return _distribution(
        name,
        lambda stream, *, shape, dtype: getattr(stream, method)(shape, dtype),
        cost,
        lambda draw: ([], {"shape": draw.shape(), "dtype": draw.dtype("f", half=False)}),
    )


def _integers_example(draw: Sampler) -> Example:
    dtype = draw.dtype("iu")
    params = {"shape": draw.shape(), "dtype": dtype, "endpoint": draw.choice([False, True])}
    return [np.array(1, dtype), np.array(9, dtype)], params


def _choice_example(draw: Sampler) -> Example:
    shape = draw.shape()
    count = math.prod(shape) + 2
    params = {
        "shape": shape,
        "dtype": _INT64,
        "count": count,
        "replace": draw.choice([False, True]),
    }
    return draw.choice([[], [np.full(count, 1 / count)]]), params


RANDOM_UNIFORM = _floats("uniform", "random", 3)
RANDOM_NORMAL = _floats("normal", "standard_normal", 10)
RANDOM_EXPONENTIAL = _floats("exponential", "standard_exponential", 6)
RANDOM_INTEGERS = _distribution(
    "integers",
    lambda stream, *bounds, shape, **params: stream.integers(*bounds, shape, **params),
    5,
    _integers_example,
    endpoint=bool,
)
RANDOM_CHOICE = _distribution(
    "choice",
    lambda stream, *p, shape, dtype, count, replace: stream.choice(count, shape, replace, *p),
    40,
    _choice_example,
    count=int,
    replace=bool,
)
"""Indices below `count`, with the probabilities in the second operand if there is one."""
RANDOM_PERMUTATION = _distribution(
    "permutation",
    lambda stream, *, shape, dtype: stream.permutation(*shape),
    12,
    lambda draw: ([], {"shape": draw.shape(1, 1), "dtype": _INT64}),
)


def _shape(size: Size, *parameters: Any) -> Shape:
    """The shape of a draw: `size`, to which the parameters must broadcast, or else theirs."""
    shapes = parameters and [each.shape for each in parameters if isinstance(each, Tensor)]
    if size is None:
        return np.broadcast_shapes(*shapes) if shapes else ()
    shape = as_shape(size)
    if shapes and np.broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(f"parameters of shapes {shapes} cannot be broadcast to size {shape}")
    return shape


def _float_dtype(dtype: DTypeLike) -> DType:
    resolved = np.dtype(dtype)
    if resolved not in _FLOATS:
        raise TypeError(f"random floats are float32 or float64, not {resolved}")
    return resolved


def _parameter(
    name: str, value: Operand, dtype: DType, low: float = -math.inf, high: float = math.inf
) -> float | Tensor:
    """A Python float or a tensor of `dtype`. Tensors are not checked, since that would wait."""
    if isinstance(value, (int, float)):
        if low <= value <= high:
            return float(value)
    elif isinstance(value, Tensor) or np.all(np.clip(value, low, high) == value):
        return xp.astype(value, dtype, copy=False)
    raise ValueError(f"{name} must be from {low} to {high}, not {value}")


def _rescale(x: Tensor, scale: float | Tensor, shift: float | Tensor) -> Tensor:
    if isinstance(scale, Tensor) or isinstance(shift, Tensor):
        x = beside(x, scale, shift)
    if isinstance(scale, Tensor) or scale != 1:
        x = x * scale
    return x + shift if isinstance(shift, Tensor) or shift != 0 else x


class Generator:
    """A stream of random tensors, with the methods of NumPy's `Generator` but other values.

    It may be shared by threads, copied and pickled. Without a seed, no two generators or processes
    draw alike, even after a fork.
    """

    def __init__(self, seed: Seed = None) -> None:
        if (tracer := current_tracer()) is not None:
            tracer.note_made(self)
        self.seed(seed)

    def seed(self, seed: Seed = None) -> None:
        """Start again from an integer, a sequence of integers, or with None, fresh entropy."""
        self._refuse_in_trace("seeded")
        if seed is None:
            secret = os.urandom(16)
        else:
            secret = b",".join(b"%x" % word for word in int_tuple(seed))
        with _lock:
            self._secret, self._seeded, self._count = secret, seed is not None, 0

    def __getstate__(self) -> tuple[bytes, bool, int]:
        """What a pickle holds: the secret, whether that is a seed, and how many keys were drawn."""
        with _lock:
            return self._secret, self._seeded, self._count

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # as the first release wrote it
            state = state["_secret"], state["_seeded"], state["_count"]
        self._secret, self._seeded, self._count = state

    def _refuse_in_trace(self, action: str) -> None:
        if (tracer := current_tracer()) is not None and not tracer.has_made(self):
            raise TypeError(
                f"a generator from outside {tracer.scope.name} cannot be {action} in it"
            )

    def _next_digest(self) -> bytes:
        with _lock:
            self._count += 1
            message = b"%b:%d" % (self._secret, self._count)
        return hashlib.blake2s(message + (b"" if self._seeded else _process_salt)).digest()

    def _draw(self, op: Op, *operands: Tensor, **params: Any) -> Tensor:
        if ambient.get().interceptors or (operands and {x.device for x in operands} != {CPU}):
            return apply(op, beside(_next_key(self), *operands), *operands, **params)
        # With no trace or device to tell, the key needs none of what `_next_key` does.
        key = Tensor(np.frombuffer(self._next_digest(), KEY_DTYPE), KEY_SPEC)
        return apply(op, key, *operands, **params)

    def spawn(self, n_children: int) -> "list[Generator]":
        """Independent generators: one for each thread makes draws from threads repeatable too."""
        self._refuse_in_trace("spawned")
        children = [Generator() for _ in range(n_children)]
        for child in children:
            child._secret, child._seeded = self._next_digest(), self._seeded
        return children

    def random(self, size: Size = None, dtype: DTypeLike = np.float64) -> Tensor:
        """Uniform floats from 0 up to, but not including, 1."""
        return self._draw(RANDOM_UNIFORM, shape=_shape(size), dtype=_float_dtype(dtype))

    def standard_normal(self, size: Size = None, dtype: DTypeLike = np.float64) -> Tensor:
        """Normal floats with mean 0 and standard deviation 1."""
        return self._draw(RANDOM_NORMAL, shape=_shape(size), dtype=_float_dtype(dtype))

    def uniform(
        self,
        low: Operand = 0.0,
        high: Operand = 1.0,
        size: Size = None,
        dtype: DTypeLike = np.float64,
    ) -> Tensor:
        """Uniform floats from `low` to `high`."""
        dtype = _float_dtype(dtype)
        start, end = _parameter("low", low, dtype), _parameter("high", high, dtype)
        width = end - start
        if isinstance(width, float) and not abs(width) <= float(np.finfo(dtype).max):
            raise OverflowError(f"uniform: the range from {start} to {end} is too wide for {dtype}")
        return _rescale(self.random(_shape(size, start, end), dtype), width, start)

    def normal(
        self,
        loc: Operand = 0.0,
        scale: Operand = 1.0,
        size: Size = None,
        dtype: DTypeLike = np.float64,
    ) -> Tensor:
        """Normal floats with mean `loc` and standard deviation `scale`."""
        dtype = _float_dtype(dtype)
        mean, spread = _parameter("loc", loc, dtype), _parameter("scale", scale, dtype, 0)
        return _rescale(self.standard_normal(_shape(size, mean, spread), dtype), spread, mean)

    def exponential(
        self, scale: Operand = 1.0, size: Size = None, dtype: DTypeLike = np.float64
    ) -> Tensor:
        """Exponential floats with mean `scale`."""
        dtype = _float_dtype(dtype)
        mean = _parameter("scale", scale, dtype, 0)
        draws = self._draw(RANDOM_EXPONENTIAL, shape=_shape(size, mean), dtype=dtype)
        return _rescale(draws, mean, 0)

    def bernoulli(self, p: Operand = 0.5, size: Size = None) -> Tensor:
        """Booleans, each true with probability `p`."""
        chance = _parameter("p", p, np.dtype(np.float64), 0, 1)
        return beside(self.random(_shape(size, chance)), chance) < chance

    def integers(
        self,
        low: Operand,
        high: Operand | None = None,
        size: Size = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
    ) -> Tensor:
        """Integers from `low` up to `high`, which is included only if `endpoint`.

        With no `high`, they are from 0 up to `low`.
        """
        dtype = np.dtype(dtype)
        if dtype.kind not in "iu":
            raise TypeError(f"integers needs an integer dtype, not {dtype}")
        if high is None:
            low, high = 0, low
        if isinstance(low, int | np.integer) and isinstance(high, int | np.integer):
            first, last = int(low), int(high) - (not endpoint)
            if first > last:
                raise ValueError(f"integers: there are none from {low} up to {high}")
            bounds = [beside(constant(np.array(bound, dtype))) for bound in (first, last)]
            shape, endpoint = _shape(size), True  # as `high` itself may not fit the dtype
        else:
            bounds = [xp.asarray(low), xp.asarray(high)]
            if any(bound.dtype.kind not in "iu" for bound in bounds):
                raise TypeError(f"integers needs integer bounds, not {[b.dtype for b in bounds]}")
            shape = _shape(size, *bounds)
        return self._draw(
            RANDOM_INTEGERS, *bounds, shape=shape, dtype=dtype, endpoint=bool(endpoint)
        )

    def permutation(self, x: Operand, axis: int = 0) -> Tensor:
        """A copy of `x` shuffled along `axis`; or for an integer, `arange(x)` shuffled."""
        if isinstance(x, int | np.integer):
            return self._draw(RANDOM_PERMUTATION, shape=_shape(int(x)), dtype=_INT64)
        x = xp.asarray(x)
        axis = normalize_axis_index(axis, x.ndim, "permutation")
        return xp.take(x, beside(self.permutation(x.shape[axis]), x), axis=axis)

    def shuffle(self, x: Tensor, axis: int = 0) -> None:
        """Shuffle `x` along `axis`, in place."""
        x[...] = self.permutation(x, axis)

    def choice(
        self,
        a: Operand,
        size: Size = None,
        replace: bool = True,
        p: Operand | None = None,
        axis: int = 0,
    ) -> Tensor:
        """Samples of `a` along `axis`, or for an integer of `arange(a)`, with probabilities `p`."""
        if not isinstance(a, int | np.integer):
            a = xp.asarray(a)
            axis = normalize_axis_index(axis, a.ndim, "choice")
            chosen = beside(self.choice(a.shape[axis], size, replace, p), a)
            return a[(*[slice(None)] * axis, chosen)]
        shape, weights = _shape(size), [] if p is None else [xp.asarray(p)]
        wanted = math.prod(shape)
        if a < (min(wanted, 1) if replace else wanted):
            raise ValueError(f"choice cannot take {wanted} of {a} with replace={replace}")
        if weights and weights[0].shape != (a,):
            raise ValueError(f"choice: p must have shape ({a},), not {weights[0].shape}")
        params = {"shape": shape, "dtype": _INT64, "count": int(a), "replace": bool(replace)}
        return self._draw(RANDOM_CHOICE, *weights, **params)


def _next_key(generator: Generator) -> Tensor:
    """The one source of the keys that draws are made from."""
    tracer = current_tracer()
    # One that the function itself seeds gives the same keys on every call, as it would untraced.
    if tracer is not None and (
        tracer.outer or not (generator._seeded and tracer.has_made(generator))
    ):
        key: Tensor = tracer.key_from(generator)
        return key
    return constant(np.frombuffer(generator._next_digest(), KEY_DTYPE).copy())


def default_rng(seed: Seed | Generator = None) -> Generator:
    """A new generator. Given a generator, that very one."""
    return seed if isinstance(seed, Generator) else Generator(seed)


_shared = Generator()
seed = _shared.seed
random = _shared.random
standard_normal = _shared.standard_normal
uniform = _shared.uniform
normal = _shared.normal
exponential = _shared.exponential
bernoulli = _shared.bernoulli
integers = _shared.integers
permutation = _shared.permutation
shuffle = _shared.shuffle
choice = _shared.choice
