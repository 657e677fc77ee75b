"""Making graphs of graphs. `refine`, `extract` and `import_graph` become methods of `Graph`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from ..._ir import LENGTH, GraphBuilder, SizeExpr, Step, live_slots, spec_of
from .._array import GUARD
from .._core import TensorSpec
from ._graph import Effect, Graph, Input, Value


class Editor(GraphBuilder[Input]):
    """Builds a graph while walking through the steps of another, `old`.

    Attributes:
        moved: for slots of `old`, the new ones.
    """

    def __init__(self, old: Graph) -> None:
        super().__init__()
        self.old = old
        self.moved: dict[int, int] = {}
        self.effects: list[Effect] = []
        self.labels: dict[int, str] = {}
        self._counts: list[int] = []  # for each old step, how many new ones come before it

    def old_steps(self) -> Iterator[tuple[int, Step]]:
        """Go through the steps of `old`, noting where its writes belong among the new ones."""
        for pair in enumerate(self.old.steps):
            self._counts.append(len(self.steps))
            yield pair
        self._counts.append(len(self.steps))

    def keep_input(self, slot: int, name: str | None = None) -> None:
        given = self.old.inputs[~slot]
        self.moved[slot] = self.add_input(attrs.evolve(given, name=name) if name else given)

    def add_step(self, step: Step, label: str | None = None) -> int:
        if label:
            self.labels[len(self.steps)] = label
        return super().add_step(step)

    def keep_step(self, at: int, label: str | None = None) -> None:
        self.moved[at] = self.add_step(self.old.steps[at].moved(self.moved.__getitem__), label)

    def keep_effects(self, effects: Sequence[Effect]) -> None:
        moved = self.moved
        self.effects += [Effect(moved[a], moved[b], self._counts[n]) for a, b, n in effects]

    def graph(self, like: Graph | None = None) -> Graph:
        """The result, with the outputs, effects and names of `like`; by default, of `old`."""
        like, move = like or self.old, self.moved.__getitem__
        self.keep_effects(like.effects)
        outputs, controls = tuple(map(move, like.outputs)), tuple(map(move, like.controls))
        parts = tuple(self.inputs), tuple(self.steps), outputs, tuple(self.effects)
        return Graph(*parts, like.name, like.output_names, controls, self.labels)


def refine(self: Graph, value: Value, shape: Sequence[int | None]) -> Graph:
    """The graph in which `value` has the lengths in `shape` that are not None."""
    slot = self.slot_of(value)
    have = self.spec_of(slot)
    want = TensorSpec(shape, have.dtype)
    pairs = list(zip(have.shape, want.shape, strict=False))
    conflict = f"{self.name_of(slot)} is {have}, which conflicts with {want}"
    if len(have.shape) != len(want.shape) or any(None not in p and p[0] != p[1] for p in pairs):
        raise ValueError(conflict)
    news = {axis: new for axis, (old, new) in enumerate(pairs) if old is None and new is not None}
    if news and not self.specs[slot].known:
        raise ValueError(f"the lengths of {self.name_of(slot)} depend on data")
    resized = {self.specs[slot].shape[axis]: n for axis, n in news.items()}
    equalities = [SizeExpr("==", SizeExpr(LENGTH, slot, axis), n) for axis, n in news.items()]
    guards = [Step(GUARD, (("holds", each),), ()) for each in equalities] if slot >= 0 else []
    # The traced sizes must satisfy the new shape. If changing this value's alone fails, change
    # every free length that was equal to one of them.
    errors = []
    for together in (False, True):
        inputs = list(self.inputs)
        for index, each in enumerate(inputs):
            if each.free:
                lengths = enumerate(each.spec.shape)
                sizes = [
                    resized.get(n, n) if together and a in each.free else n for a, n in lengths
                ]
                fixed = news if ~index == slot else {}
                spec = spec_of(
                    tuple(fixed.get(*pair) for pair in enumerate(sizes)), each.spec.dtype
                )
                free = tuple(axis for axis in each.free if axis not in fixed)
                inputs[index] = attrs.evolve(each, spec=spec, free=free)
        refined = attrs.evolve(self, inputs=tuple(inputs), steps=(*self.steps, *guards))
        try:
            refined.check()
        except (ValueError, IndexError) as error:
            errors.append(error)
        else:
            return refined
    raise ValueError(f"{conflict} ({errors[-1]}); try refining the arguments") from errors[-1]


def extract(
    self: Graph,
    inputs: Sequence[Value],
    outputs: Sequence[Value] | Mapping[str, Value],
    *,
    controls: Sequence[Value] = (),
    name: str | None = None,
) -> Graph:
    """The function from `inputs` to `outputs`, which a mapping gives names.

    `controls` are run as well: a step that may fail, or one whose result a variable is given. No
    other write is kept.
    """
    starts, kept = self.slots_of(inputs), self.slots_of(controls)
    ends = self.slots_of(list(outputs.values()) if isinstance(outputs, Mapping) else outputs)
    effects = tuple(effect for effect in self.effects if effect.value in kept)
    editor = Editor(self)
    for slot in starts:
        if slot in editor.moved:
            raise ValueError(f"{self.name_of(slot)} is among the inputs twice")
        free = self.spec_of(slot).free
        spec = spec_of(self.specs[slot].shape, self.specs[slot].dtype)
        editor.moved[slot] = editor.add_input(Input(spec, None, self.name_of(slot), free))
    reads = [() if at in editor.moved else slots for at, slots in enumerate(self._reads())]
    needed = live_slots(reads, [*ends, *kept, *(effect.target for effect in effects)])
    for slot in sorted((slot for slot in needed - {*starts} if slot < 0), reverse=True):
        if self.inputs[~slot].source is None:
            raise ValueError(
                f"the outputs need {self.name_of(slot)}, which is not among the inputs"
            )
        editor.keep_input(slot, self.name_of(slot))
    for at, step in editor.old_steps():
        if step.op is GUARD and self.is_relaxed:
            _keep_guard(editor, at, needed)
        elif at in needed and at not in editor.moved:
            editor.keep_step(at, self.name_of(at))
    names = tuple(outputs) if isinstance(outputs, Mapping) else ()
    extracted = editor.graph(Graph((), (), ends, effects, name or self.name, names, kept))
    extracted.check()
    return extracted


def _keep_guard(editor: Editor, at: int, needed: set[int]) -> None:
    """Any later step may rest on a guard. If it cannot be checked, only these sizes are safe."""
    if all(slot in editor.moved for slot in editor.old.steps[at].measured()):
        editor.keep_step(at)
    elif any(slot > at and slot not in editor.moved for slot in needed):
        editor.inputs = [attrs.evolve(each, free=()) for each in editor.inputs]


class Imported(NamedTuple):
    """What `Graph.import_graph` gives."""

    graph: Graph
    returns: tuple[str, ...]  # the names, in `graph`, of the values that were asked for
    unused: tuple[Value, ...]  # the keys of `input_map` that matched nothing


def import_graph(
    self: Graph,
    other: Graph,
    *,
    prefix: str,
    input_map: Mapping[Value, Value] | None = None,
    returns: Sequence[Value] | None = None,
) -> Imported:
    """This graph followed by the steps of `other`, whose names get `prefix/` in front.

    Args:
        input_map: For values of `other`, the values of this graph that stand in their place. The
            arguments that it leaves out become further arguments.
        returns: The values of `other` that become further outputs; by default, its outputs.
    """
    if not prefix or any(name.startswith(f"{prefix}/") for name in self.names):
        raise ValueError(f"the prefix {prefix!r} is empty, or {self.name} already uses it")
    ends = other.outputs if returns is None else other.slots_of(returns)
    editor = Editor(other)
    editor.inputs, editor.steps = list(self.inputs), list(self.steps)
    editor.effects, editor.labels = list(self.effects), dict(self.labels)
    unused, guards = [], []
    for key, value in (input_map or {}).items():
        slot = self.slot_of(value)
        try:
            replaced = other.slot_of(key)
        except KeyError:
            unused.append(key)
            continue
        want, have = other.spec_of(replaced), self.spec_of(slot)
        if not want.admits(self.specs[slot]):
            raise ValueError(f"{other.name_of(key)} is {want}, but {self.name_of(slot)} is {have}")
        if any(effect.target == replaced for effect in other.effects):
            raise ValueError(f"{other.name} writes to {other.name_of(key)}, so it cannot be mapped")
        for axis in have.free:
            if (length := want.shape[axis]) is not None:
                guards.append(SizeExpr("==", SizeExpr(LENGTH, slot, axis), length))
        editor.moved[replaced] = slot
    for guard in guards:
        editor.add_step(Step(GUARD, (("holds", guard),), ()))
    # A variable that both use is one input, and the imported steps see what was written to it.
    variables = {id(variable): self.names[name] for name, variable in self.variables.items()}
    latest, targets = {effect.target: effect.value for effect in self.effects}, {}
    for index, each in enumerate(other.inputs):
        if ~index in editor.moved:
            continue
        if (shared := variables.get(id(each.source))) is None:
            editor.keep_input(~index, f"{prefix}/{other.name_of(~index)}")
        else:
            editor.moved[~index], targets[~index] = latest.get(shared, shared), shared
    for at, _ in editor.old_steps():
        if at not in editor.moved:
            editor.keep_step(at, f"{prefix}/{other.name_of(at)}")
    added = tuple(editor.moved[slot] for slot in ends)
    controls = (*self.controls, *(editor.moved[slot] for slot in other.controls))
    editor.keep_effects(other.effects)
    for index, effect in enumerate(other.effects, len(self.effects)):
        if effect.target in targets:
            editor.effects[index] = editor.effects[index]._replace(target=targets[effect.target])
    names = self.output_names and (
        *self.output_names,
        *(f"{prefix}/{other.name_of(slot)}" for slot in ends),
    )
    parts = tuple(editor.inputs), tuple(editor.steps), self.outputs + added, tuple(editor.effects)
    joined = Graph(*parts, self.name, names, controls, editor.labels)
    joined.check()
    return Imported(joined, tuple(map(joined.name_of, added)), tuple(unused))
