"""`GradientTape`: reverse mode, as users see it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from .. import ops
from .._base import leaves, leaves_as, rebuild, walk
from .._ir import placed, spec_of
from .._queues import enter, leave, open_recorders
from ..ops._core import Tensor, Unplaced, constant
from ._core import Like, Record, Tape, after, fit, is_settled, laid_out_as, like, zeros_as

Unconnected: TypeAlias = Literal["error", "zeros", "none"]


class GradientTape:
    """Records the ops applied to watched values inside its `with` block, to differentiate them.

    Neither recording nor differentiating waits for a value.

    Args:
        persistent: Allows more than one call of `gradient` or `jacobian`. What was recorded is then
            kept until the tape is dropped.
        watch_accessed_variables: Whether each trainable variable that is read is watched.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._tape = Tape(watch_accessed_variables)
        self._persistent = persistent
        self._watched: dict[int, tuple[Record, Tensor, Tensor]] = {}  # by id; with its value then

    def __del__(self) -> None:
        if hasattr(self, "_tape"):
            open_recorders.discard(self._tape)
            self._tape.release()

    def __enter__(self) -> Self:
        self._check_usable()
        self._tape.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tape.stop()

    def _check_usable(self) -> None:
        if self._tape.is_spent:
            raise RuntimeError(
                "this tape is used up, since it has given a gradient; make it with "
                "`persistent=True` to ask for several"
            )

    def watch(self, tensors: Any, /) -> None:
        """Follow a tensor's present value, or a variable; or each of a nest of them."""
        self._check_usable()
        for tensor in leaves(tensors):
            check_differentiable(tensor, "what a tape watches")
            if type(tensor) is Tensor:
                tensor._read()._current()
                self._watched[id(tensor)] = self._tape.watch(tensor), tensor._snapshot(), tensor
            else:
                self._tape.variables.setdefault(tensor, Record())
                self._tape.only_read_elsewhere.discard(tensor)

    def watched_variables(self) -> tuple[Tensor, ...]:
        """The variables that are watched, in the order that they came to be."""
        return tuple(
            [x for x in tuple(self._tape.variables) if x not in self._tape.only_read_elsewhere]
        )

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Inside this block, the caller's ops give constants, as far as this tape knows."""
        pause, tape = object(), self._tape
        enter(pause, lambda around: tuple([each for each in around if each is not tape]))
        try:
            yield
        finally:
            leave(pause)

    def reset(self) -> None:
        """Forget all that was recorded and watched."""
        self._tape.release()
        self._tape.variables.clear()
        self._watched.clear()
        self._tape.is_spent = False

    def gradient(
        self,
        targets: Any,
        sources: Any,
        output_gradients: Any = None,
        *,
        unconnected: Unconnected = "error",
    ) -> Any:
        """The gradient of the sum of `targets`, for each of `sources` and nested as they are.

        Args:
            targets: A tensor, or lists, tuples and dicts of them.
            sources: Likewise: watched tensors, variables, or results recorded on the way. A watched
                tensor stands for the value that it had then, whatever was assigned to it later.
            output_gradients: Weights for the elements of the targets, nested as those are. None
                stands for ones.
            unconnected: What to give for a source that no target depends on.
        """
        ends = self._targets(targets)
        weights = [None] * len(ends)
        if output_gradients is not None:
            weights = leaves_as(targets, output_gradients, "output_gradients")
        starts = self._sources(sources, unconnected)
        seeds = list(map(_seed, ends, weights))
        found = self._gradients(ends, seeds, starts, sources, unconnected, self._persistent)
        return rebuild(sources, found)

    def jacobian(self, target: Tensor, sources: Any, *, unconnected: Unconnected = "error") -> Any:
        """For each source, the gradient of each element of `target`: `target.shape + source.shape`.

        It takes one backward pass for each element.
        """
        check_differentiable(target, "the target of a Jacobian")
        ends, starts = self._targets(target), self._sources(sources, unconnected)
        shape, size = target.shape, target.size
        rows = []
        with nullcontext() if self._persistent else self.stop_recording():
            for element in range(count := max(size, 1)):
                weight = constant(np.eye(1, size, element, target.dtype).reshape(shape))
                keep = self._persistent or element < count - 1
                seeds = [_seed(ends[0], weight)]
                rows.append(self._gradients(ends, seeds, starts, sources, unconnected, keep))
        jacobians = [
            None if each[0] is None else ops.stack(each)[:size].reshape(shape + each[0].shape)
            for each in zip(*rows, strict=True)
        ]
        return rebuild(sources, [each if each is None else each._snapshot() for each in jacobians])

    def _targets(self, targets: Any) -> list[Tensor]:
        self._check_usable()
        ends = leaves(targets)
        for target in ends:
            check_differentiable(target, "a target")
        return list(map(self._tape.value_of, ends))

    def _sources(self, sources: Any, unconnected: str) -> list[tuple[Record | None, Tensor]]:
        check_unconnected(unconnected)
        starts: list[tuple[Record | None, Tensor]] = []
        for source in leaves(sources):
            check_differentiable(source, "a source")
            if type(source) is not Tensor:
                starts.append((self._tape.variables.get(source), source))
            elif id(source) in self._watched:
                starts.append(self._watched[id(source)][:2])
            else:
                source._current()
                starts.append((self._tape.note_on(source), source))
        return starts

    def _gradients(
        self,
        ends: Sequence[Tensor],
        seeds: Sequence[Tensor],
        starts: Sequence[tuple[Record | None, Tensor]],
        sources: Any,
        unconnected: str,
        keep: bool,
    ) -> list[Any]:
        pairs = zip(map(self._tape.note_on, ends), seeds, strict=True)
        recorded = [(record, seed) for record, seed in pairs if record is not None]
        if not keep:
            self._tape.is_spent, self._watched = True, {}
        with Unplaced():
            found = self._tape.backward(recorded, [record for record, _ in starts], keep)
            return self._presented(found, seeds, starts, sources, unconnected)

    @staticmethod
    def _presented(
        found: dict[Record, Any],
        seeds: Sequence[Tensor],
        starts: Sequence[tuple[Record | None, Tensor]],
        sources: Any,
        unconnected: str,
    ) -> list[Any]:
        results: list[Any] = []
        for record, source in starts:
            gradient = found.get(record)  # type: ignore[arg-type]
            if gradient is not None:
                results.append(laid_out_as(gradient, source)._snapshot())  # it may be shared
            elif record in found or unconnected == "zeros":
                results.append(zeros_after(source, seeds))
            elif unconnected == "none":
                results.append(None)
            else:
                path, name = (
                    path_to(sources, len(results), "sources"),
                    getattr(source, "name", None),
                )
                label = f"{name!r}, {source._spec}" if name else source._spec
                raise unconnected_error(f"no target depends on {path} ({label})")
        return results


def check_differentiable(tensor: Any, role: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{role} must be a tensor or a variable, not {type(tensor).__name__}")
    if tensor._spec.dtype.kind not in "fc":
        raise TypeError(f"{role} must be real or complex, not {tensor._spec}; cast it first")


def check_unconnected(choice: str) -> None:
    if choice not in ("error", "zeros", "none"):
        raise ValueError(f"unconnected must be 'error', 'zeros' or 'none', not {choice!r}")


def as_direction(given: Any, model: Like, role: str) -> Tensor:
    """A user's gradient or tangent for `model`, which must have its shape."""
    direction = ops.asarray(given)
    direction._current()
    have, want = direction._spec, model._spec if isinstance(model, Tensor) else model
    if have.ndim != want.ndim or (have.known and want.known and have.shape != want.shape):
        raise ValueError(f"{role} has shape {have.shape}, but shape {want.shape} is needed")
    if have.dtype.kind == "c" and want.dtype.kind != "c":
        raise TypeError(f"{role} is {have.dtype}, but belongs to a value of {want.dtype}")
    return fit(direction._snapshot(), model)


def _seed(target: Tensor, weight: Any) -> Tensor:
    """The gradient that a backward pass starts from."""
    if weight is not None:
        return after(as_direction(weight, target, "an output gradient"), target)
    spec = target._spec
    if not spec.ndim and is_settled(target):  # the usual loss
        return Tensor(np.array(1, spec.dtype), spec)
    return after(constant(np.ones(spec.shape if is_settled(target) else (), spec.dtype)), target)


def zeros_after(model: Tensor, causes: Sequence[Tensor]) -> Tensor:
    """Zeros like `model` that, as any derivative does, depend on what was differentiated."""
    with Unplaced():
        zeros = zeros_as(like(model))
    for cause in causes:
        if not is_settled(cause):
            zeros = after(zeros, fit(cause, placed(spec_of((), zeros.dtype), zeros.device)))
    return zeros


def path_to(tree: Any, index: int, name: str) -> str:
    """How to reach a leaf, for a message."""
    return name + "".join(f"[{key!r}]" for key in list(walk(tree))[index][0])


def unconnected_error(finding: str) -> ValueError:
    return ValueError(
        f"{finding}. The usual causes: a tensor was not watched, or a variable is not trainable; "
        "the ops ran outside the `with` block; or the way leads through NumPy, `submit`, integers, "
        "a write to a variable or `stop_gradient`. If that is meant, pass "
        'unconnected="zeros" or unconnected="none"'
    )
