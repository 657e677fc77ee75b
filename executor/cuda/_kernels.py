"""From a fused group to kernels: their source, and the words that a launch gives them.

Lengths and strides are launch arguments ("words"), so one kernel serves every size. Each thread
makes its own results, in an order that only the shapes decide. This module needs no GPU.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import attrs

from .._compiler import Lowered, coalesce, fuse, operand
from .._ir import (
    MAPS,
    Call,
    DType,
    Kind,
    Program,
    Shape,
    Spec,
    broadcast_strides,
    holds_devices,
    spec_of,
)
from ._scalars import Functions, NotCovered, c_type, cast, literal, working

BLOCK = 256
_VECTOR_BYTES = 16
_VECTOR_FROM = 2**14  # elements; fewer do not repay the time that longer code takes to compile
_FAN_IN, _WARP = 64, 32  # a thread folds at most `_FAN_IN` elements, which also bounds the error
# Up to here a product takes less time than a call of cuBLAS, and can be part of a graph.
_SMALL_PRODUCT, _SMALL_INNER = 2**22, 512


@attrs.frozen
class Pointer:
    """A word that a launch fills with an address. A scalar's value goes in the next two."""

    word: int
    binding: int  # among the group's operands, results and temporary
    offset: int
    is_scalar: bool


@attrs.frozen
class Kernel:
    source: str  # to follow the prelude
    blocks: int
    words: tuple[int, ...]
    pointers: tuple[Pointer, ...]


@holds_devices
@lru_cache(maxsize=8192)
def covers(call: Call) -> bool:
    kind = call.op.kind
    if kind is Kind.VIEW:
        return True
    if not call.batchable or kind in (Kind.COMPOSITE, Kind.OPAQUE):
        return False
    if kind is Kind.PRODUCT and call.output.dtype.kind in "fc":
        inner = call.inputs[0].shape[-1]
        work = inner * call.output.size
        return not work or (work <= _SMALL_PRODUCT and inner <= _SMALL_INNER)
    try:
        lower(Program.of(call))
    except NotCovered:
        return False
    return True


def groups_of(program: Program) -> list[list[int]]:
    """The fusion plan, with each reduction apart, so that its order never depends on the batch."""

    def sweep(at: int) -> object:
        call = program.instructions[at][0]
        return call.output.shape if call.op.kind in MAPS else at

    return [list(run) for group in fuse(program) for _, run in groupby(group.members, sweep)]


@lru_cache(maxsize=1024)
def lower(group: Program) -> Lowered:
    call, slots = group.instructions[0]
    if not call.output.size or not group.outputs:
        return Lowered([])
    if call.op.kind is Kind.REDUCTION:
        return _reduction(call)
    if call.op.kind is Kind.PRODUCT:
        return Lowered([_product(call, [~slot for slot in slots])])
    return Lowered([_map(group)])


class _Writer:
    """Collects one kernel. Offsets and steps count elements."""

    def __init__(self, size: int) -> None:
        self.functions, self.lines = Functions(), list[str]()
        self._words, self._pointers = list[int](), list[Pointer]()
        self._index = "unsigned" if size < 2**31 else "u64"  # 64-bit division is far slower

    def word(self, value: int) -> str:
        self._words.append(value)
        return f"w.at[{len(self._words) - 1}]"

    def address(self, binding: int, dtype: DType, offset: int = 0) -> str:
        self._pointers.append(Pointer(len(self._words), binding, offset, False))
        return f"({c_type(dtype)}*){self.word(0)}"

    def scalar(self, binding: int, dtype: DType) -> str:
        self._pointers.append(Pointer(len(self._words), binding, 0, True))
        return f"scalar<{c_type(dtype)}>({self.word(0)}, {self.word(0)}, {self.word(0)})"

    def reader(self, binding: int, spec: Spec, offset: str) -> str:
        """An element of an operand."""
        if is_scalar(spec):
            return self.scalar(binding, spec.dtype)
        return f"({self.address(binding, spec.dtype)})[{offset}]"

    def split(self, index: str, name: str, lengths: Sequence[int]) -> list[str]:
        """Turn a position in C order into one coordinate for each length."""
        names = [f"{name}{axis}" for axis in range(len(lengths))]
        self.lines.append(f"index {names[0]} = {index};")
        for each, length in zip(names[:0:-1], lengths[:0:-1], strict=True):
            word = f"index({self.word(length)})"
            self.lines.append(f"index {each} = {names[0]} % {word}; {names[0]} /= {word};")
        return names

    def offset(self, coordinates: Sequence[str], steps: Sequence[int]) -> str:
        terms = [
            f"i64({at})" if step == 1 else f"i64({at}) * {self.word(step)}"
            for at, step in zip(coordinates, steps, strict=True)
            if step
        ]
        return " + ".join(terms) or "0"

    def finish(self, threads: int) -> Kernel:
        last = self.word(threads)
        lines = [
            *self.functions.definitions.values(),
            f"typedef {self._index} index;",
            f"struct Words {{ i64 at[{len(self._words)}]; }};",
            'extern "C" __global__ void kernel(const Words w) {',
            f"index thread = index(blockIdx.x) * {BLOCK} + threadIdx.x;",
            f"if (thread >= {last}) return;",
            *self.lines,
            "}",
        ]
        blocks = -(-threads // BLOCK)
        return Kernel("\n".join(lines), blocks, tuple(self._words), tuple(self._pointers))


def is_scalar(spec: Spec) -> bool:
    """Whether all elements share one address, as in any view of a scalar passed by value."""
    return spec.size > 0 and not any(spec.strides)


def _steps(spec: Spec, ndim: int) -> Shape:
    return tuple(stride // spec.dtype.itemsize for stride in broadcast_strides(spec, ndim))


def _merge(
    shape: Shape, axes: Sequence[int], operands: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """`coalesce`, along `axes`. It leaves at least one axis, which a kernel needs."""
    along = [[each[axis] for axis in axes] for each in operands]
    lengths, steps = coalesce([shape[axis] for axis in axes], along)
    return lengths or [1], [each or [0] for each in steps]


def _map(group: Program) -> Kernel:
    """A thread takes a few neighbours along the innermost axis through all the instructions."""
    model = group.instructions[0][0].output
    specs = [*group.inputs, *map(group.spec, group.outputs)]
    lengths, steps = _merge(model.shape, model.axis_order, [_steps(x, model.ndim) for x in specs])
    widest = max([4, *(x.dtype.itemsize for x in specs if not is_scalar(x))])
    width = _VECTOR_BYTES // widest if model.size >= _VECTOR_FROM else 1
    writer, packs = _Writer(model.size), [*lengths[:-1], -(-lengths[-1] // width)]
    lines, coordinates = writer.lines, writer.split("thread", "i", packs)
    lines.append(f"{coordinates[-1]} *= {width};")
    lines.append(
        f"int count = least<i64>({writer.word(lengths[-1])} - {coordinates[-1]}, {width});"
    )

    def place(binding: int) -> str:
        start, step = writer.address(binding, specs[binding].dtype), steps[binding][-1]
        offset = writer.offset(coordinates, steps[binding])
        return f"{start} + {offset}, {step if step in (0, 1) else writer.word(step)}, count"

    names = {at: f"v{at}" for at in range(len(group.instructions))}
    for at, spec in enumerate(group.inputs):
        if is_scalar(spec):
            lines.append(f"auto x{at} = {writer.scalar(at, spec.dtype)};")
        else:
            lines.append(f"auto x{at} = load<{width}>({place(at)});")
        names[~at] = f"x{at}" if is_scalar(spec) else f"x{at}.at[k]"
    lines += [f"Pack<{c_type(group.spec(at).dtype)}, {width}> y{at};" for at in group.outputs]
    lines += ["#pragma unroll", f"for (int k = 0; k < {width}; k++) {{"]
    for at, (call, slots) in enumerate(group.instructions):
        value = writer.functions.element(call, [names[slot] for slot in slots])
        lines.append(f"{c_type(call.output.dtype)} v{at} = {value};")
    lines += [*(f"y{at}.at[k] = v{at};" for at in group.outputs), "}"]
    for binding, at in enumerate(group.outputs, len(group.inputs)):
        lines.append(f"store({place(binding)}, y{at});")
    return writer.finish(math.prod(packs))


def _reduction(call: Call) -> Lowered:
    """Passes that each leave fewer partial results, until there is one for each result."""
    x, axes, output = call.inputs[0], call.attrs["axis"], call.output
    kernels, source, used = [], (0, 0), 0
    while (depth := math.prod(x.shape[axis] for axis in axes)) > _FAN_IN:
        lanes = -(-depth // (_FAN_IN * _WARP)) * _WARP
        # Neighbouring threads take neighbours in memory, and partial results follow the threads.
        along = not x.axis_order or x.axis_order[-1] in axes
        shape = (output.size, lanes) if along else (lanes, output.size)
        partial = spec_of(shape, working(output.dtype))
        kernels.append(_fold(call, x, axes, source, partial.dtype, (2, used), lanes, along))
        x, axes, source = partial, (int(along),), (2, used)
        used += -(-partial.nbytes // _VECTOR_BYTES) * _VECTOR_BYTES
    return Lowered([*kernels, _fold(call, x, axes, source, output.dtype, (1, 0), 1, True)], used)


def _fold(
    call: Call,
    x: Spec,
    axes: Shape,
    source: tuple[int, int],
    dtype: DType,
    target: tuple[int, int],
    lanes: int,
    along: bool,
) -> Kernel:
    ufunc, wide, results = call.op.ufunc, working(call.output.dtype), call.output.size
    assert ufunc is not None
    writer, steps = _Writer(max(x.size, results * lanes)), [_steps(x, x.ndim)]
    kept, (kept_steps,) = _merge(x.shape, [a for a in range(x.ndim) if a not in axes], steps)
    folded, (folded_steps,) = _merge(x.shape, sorted(axes, key=lambda a: -abs(x.strides[a])), steps)
    order = 1 if along else -1
    result, lane = writer.split("thread", "t", [results, lanes][::order])[::order]
    start = writer.offset(writer.split(result, "i", kept), kept_steps)
    writer.lines.append("auto element = [&](index at) {")
    offset = f"{start} + {writer.offset(writer.split('at', 'j', folded), folded_steps)}"
    if source[0]:
        value = f"({writer.address(source[0], x.dtype, source[1])})[{offset}]"
    else:
        narrowed = cast(writer.reader(0, x, offset), x.dtype, call.output.dtype)
        value = cast(narrowed, call.output.dtype, wide)
    folded_in = ufunc(operand("total", wide), operand("element(at)", wide))
    # Without an identity it is a maximum or a minimum, which may take an element twice.
    first = "element(0)" if ufunc.identity is None else literal(ufunc.identity, wide)
    depth, stride = writer.word(math.prod(folded)), writer.word(lanes)
    writer.lines += [
        f"return {value}; }};",
        f"{c_type(wide)} total = {first};",
        "#pragma unroll 4",
        f"for (i64 at = {lane}; at < {depth}; at += {stride})",
        f"total = {cast(writer.functions.text(folded_in), folded_in.dtype, wide)};",
        f"({writer.address(target[0], dtype, target[1])})[thread] = {cast('total', wide, dtype)};",
    ]
    return writer.finish(results * lanes)


def _product(call: Call, bindings: Sequence[int]) -> Kernel:
    (left, right), output = call.inputs, call.output
    wide, writer = working(output.dtype), _Writer(output.size)
    # Each operand's steps along the axes of the result, and along the one that is summed.
    rows, columns = left.ndim > 1, right.ndim > 1
    batch = output.ndim - rows - columns
    *left_steps, left_inner = _steps(left, batch + rows + 1)
    right_steps = list(_steps(right, batch + columns + 1))
    right_inner = right_steps.pop(batch)
    left_steps += [0] * columns
    right_steps[batch:batch] = [0] * rows
    lengths, steps = _merge(output.shape, range(output.ndim), [left_steps, right_steps])
    coordinates, factors = writer.split("thread", "i", lengths), []
    for binding, x, outer, inner in zip(
        bindings, call.inputs, steps, (left_inner, right_inner), strict=True
    ):
        value = writer.reader(binding, x, writer.offset([*coordinates, "k"], [*outer, inner]))
        factors.append(operand(cast(value, x.dtype, wide), wide))
    total = writer.functions.text(operand("total", wide) + factors[0] * factors[1])
    result = writer.address(max(bindings) + 1, output.dtype)
    writer.lines += [
        f"{c_type(wide)} total = {literal(0, wide)};",
        "#pragma unroll 8",
        f"for (i64 k = 0; k < {writer.word(left.shape[-1])}; k++) total = {total};",
        f"({result})[thread] = {cast('total', wide, output.dtype)};",
    ]
    return writer.finish(output.size)
