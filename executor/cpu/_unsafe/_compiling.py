"""Loops of our own: terms, compiled by LLVM into one pass that keeps their values in registers.

Only operations whose result IEEE 754 or two's complement fixes are compiled, and LLVM is allowed no
short cut, so the bits are NumPy's. Like NumPy's loops, these trust the addresses that they get.
"""

import enum
import operator
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import zip_longest

import numpy as np

from ..._compiler import BOOL, CAST, CONSTANT, OPERAND, SELECT, Term, cast, name_of, operand, where
from ..._ir import MAPS, Call, DType
from . import _llvm
from ._loops import Loop, is_compilable, numpy_loop

_VECTOR_BYTES = 64  # of the widest dtype, in one turn of the loop
_MAX_LOOPS = 1024  # LLVM never frees their code

_RELATIONS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
_INTRINSICS = {"absolute": "fabs", **{n: n for n in ("sqrt", "floor", "ceil", "trunc", "rint")}}

# For each ufunc, by the kinds of its operands `a` and `b`, whose type is `T`: an instruction.
_INSTRUCTIONS: dict[str, dict[str, str]] = {
    "add": {"f": "fadd {T} {a}, {b}", "iu": "add {T} {a}, {b}", "b": "or {T} {a}, {b}"},
    "subtract": {"f": "fsub {T} {a}, {b}", "iu": "sub {T} {a}, {b}"},
    "multiply": {"f": "fmul {T} {a}, {b}", "biu": "mul {T} {a}, {b}"},
    "square": {"f": "fmul {T} {a}, {a}", "iu": "mul {T} {a}, {a}"},
    "divide": {"f": "fdiv {T} {a}, {b}"},
    "negative": {"f": "fneg {T} {a}", "iu": "sub {T} zeroinitializer, {a}"},
    "equal": {"f": "fcmp oeq {T} {a}, {b}", "biu": "icmp eq {T} {a}, {b}"},
    "not_equal": {"f": "fcmp une {T} {a}, {b}", "biu": "icmp ne {T} {a}, {b}"},
    "isnan": {"f": "fcmp uno {T} {a}, {a}"},
    **{
        name: {
            kinds: f"{compare}{relation} {{T}} {{a}}, {{b}}"
            for kinds, compare in (("f", "fcmp o"), ("i", "icmp s"), ("bu", "icmp u"))
        }
        for name, relation in _RELATIONS.items()
    },
    **{f"bitwise_{n}": {"biu": f"{n} {{T}} {{a}}, {{b}}"} for n in ("and", "or", "xor")},
    **{f"logical_{n}": {"b": f"{n} {{T}} {{a}}, {{b}}"} for n in ("and", "or", "xor")},
    **{name: {"b": "icmp eq {T} {a}, zeroinitializer"} for name in ("invert", "logical_not")},
}
_EXTREMES = {"maximum": operator.gt, "minimum": operator.lt}


class StrideKind(enum.Enum):
    """How an operand moves from one element to the next."""

    ZERO = enum.auto()
    UNIT = enum.auto()
    STRIDED = enum.auto()  # by the step that the loop is called with

    @staticmethod
    def of(step: int, itemsize: int) -> "StrideKind":
        if step == itemsize:
            return StrideKind.UNIT
        return StrideKind.STRIDED if step else StrideKind.ZERO


@lru_cache(maxsize=8192)
def compiles(call: Call) -> bool:
    """Whether a call can be part of a loop of our own."""
    dtypes = tuple(spec.dtype for spec in call.inputs)
    if call.op.kind not in MAPS or not is_compilable(*dtypes, call.output.dtype):
        return False
    if call.op.ufunc is None:
        return True
    loop = numpy_loop(call.op.ufunc, dtypes)
    if loop is None or len(set(loop.dtypes[:-1])) > 1:
        return False
    name, dtype = name_of(call.op.ufunc), loop.dtypes[0]
    if name in _EXTREMES:
        return dtype.kind != "f" or _ties_go_second(call.op.ufunc, dtype)
    return dtype.kind in ("f" if name in _INTRINSICS else "".join(_INSTRUCTIONS.get(name, ())))


@cache
def _ties_go_second(ufunc: np.ufunc, dtype: DType) -> bool:
    """Whether `ufunc` picks its second operand from 0.0 and -0.0, which varies by processor."""
    zeros = np.array([0.0, -0.0] * 70, dtype)
    return bool(ufunc(zeros[1:], zeros[:-1]).tobytes() == zeros[:-1].tobytes())


def has_room() -> bool:
    """Whether to compile more merged loops. Loops of one op are few, and need no limit."""
    return len(_llvm.addresses) < _MAX_LOOPS


@cache
def conversion(source: DType, target: DType, kind: StrideKind = StrideKind.UNIT) -> Loop:
    return compile_loop([source], [cast(operand(0, source), target)], [kind])


def compile_loop(
    dtypes: Sequence[DType], results: Sequence[Term], kinds: Sequence[StrideKind]
) -> Loop:
    """A loop that is called as NumPy's are, and fails on a float too large for its integer.

    Results move in unit steps, and may lie exactly on an operand.
    """
    dtypes = (*dtypes, *(term.dtype for term in results))
    lanes = _VECTOR_BYTES // max(dtype.itemsize for dtype in dtypes)
    passes = [_Pass(width, dtypes, kinds, results) for width in (lanes, 1)]
    loads = [
        f"%slot{at} = getelementptr ptr, ptr %arguments, i64 {at}\n%p{at} = load ptr, ptr %slot{at}"
        for at in range(len(dtypes))
    ]
    lines = [
        *(declaration for each in passes for declaration in each.declarations),
        "define i32 @main(ptr %context, ptr %arguments, ptr %lengths, ptr %steps, ptr %more) {",
        "entry:",
        *loads,
        *(line for each in passes for line in each.prologue),
        "%count = load i64, ptr %lengths",
        "br label %wide",
        *passes[0].loop("wide", "[0, %entry]", "narrow"),
        *passes[1].loop("narrow", f"[%i{lanes}, %wide]", "done"),
        "done: ret i32 0\nfailed: ret i32 1\n}",
    ]
    steps = tuple(
        None if kind is StrideKind.STRIDED else dtype.itemsize * (kind is not StrideKind.ZERO)
        for dtype, kind in zip_longest(dtypes, kinds)
    )
    pointers = _llvm.compile_function("\n".join(lines)), 0, 0
    return Loop(dtypes, pointers, None, passes[0].can_fail, len(results), steps)


class _Pass:
    """The text of a loop that takes `lanes` elements at a time, for as long as so many are left."""

    def __init__(
        self,
        lanes: int,
        dtypes: Sequence[DType],
        kinds: Sequence[StrideKind],
        results: Sequence[Term],
    ) -> None:
        self.declarations: dict[str, None] = {}
        self.can_fail = False
        self._lanes, self._lines = lanes, list[str]()
        self._names: dict[str, str] = {}  # by instruction
        self._known: dict[int, tuple[Term, str]] = {}  # by id; holding the term keeps that unique
        fixed = [self._prepare(at, dtypes[at], kind) for at, kind in enumerate(kinds)]
        self.prologue, self._lines = self._lines, []
        self._operands = [*map(self._read, range(len(kinds)), dtypes, kinds, fixed)]
        self._misfit = "false"
        values = [self._value(term) for term in results]
        for at, value in enumerate(values, len(kinds)):  # after all loads: it may alias one
            stored = self._type(dtypes[at], in_memory=True)
            if dtypes[at] == BOOL:
                value = self._emit(f"zext {self._type(BOOL)} {value} to {stored}")
            address = self._address(at, dtypes[at])
            self._lines.append(f"store {stored} {value}, ptr {address}, align 1")

    def loop(self, name: str, start: str, then: str) -> list[str]:
        n = self._lanes
        return [
            f"{name}:\n%i{n} = phi i64 {start}, [%next{n}, %{name}.body]",
            f"%next{n} = add i64 %i{n}, {n}\n%fits{n} = icmp sle i64 %next{n}, %count",
            f"br i1 %fits{n}, label %{name}.body, label %{then}\n{name}.body:",
            *self._lines,
            f"br i1 {self._misfit}, label %failed, label %{name}",
        ]

    def _emit(self, instruction: str) -> str:
        if instruction not in self._names:
            name = self._names[instruction] = f"%v{self._lanes}.{len(self._names)}"
            self._lines.append(f"{name} = {instruction}")
        return self._names[instruction]

    def _type(self, dtype: DType, in_memory: bool = False) -> str:
        return f"<{self._lanes} x {'i1' if dtype == BOOL and not in_memory else _item(dtype)}>"

    def _address(self, at: int, dtype: DType) -> str:
        return self._emit(f"getelementptr {_item(dtype)}, ptr %p{at}, i64 %i{self._lanes}")

    def _prepare(self, at: int, dtype: DType, kind: StrideKind) -> str:
        """What is loaded before the loop: an operand of stride 0, or a strided one's step."""
        if kind is StrideKind.ZERO:
            single = f"<1 x {_item(dtype)}>"
            value = self._emit(f"load {single}, ptr %p{at}, align 1")
            copies = f"<{self._lanes} x i32> zeroinitializer"
            return self._emit(f"shufflevector {single} {value}, {single} poison, {copies}")
        if kind is StrideKind.STRIDED:
            return self._emit(
                f"load i64, ptr {self._emit(f'getelementptr i64, ptr %steps, i64 {at}')}"
            )
        return ""

    def _read(self, at: int, dtype: DType, kind: StrideKind, prepared: str) -> str:
        stored, item, value = self._type(dtype, in_memory=True), _item(dtype), prepared
        if kind is StrideKind.UNIT:
            value = self._emit(f"load {stored}, ptr {self._address(at, dtype)}, align 1")
        elif kind is StrideKind.STRIDED:
            value, address = "poison", f"%p{at}"
            step = self._emit(f"mul i64 %i{self._lanes}, {prepared}")
            for lane in range(self._lanes):
                address, step = self._emit(f"getelementptr i8, ptr {address}, i64 {step}"), prepared
                element = self._emit(f"load {item}, ptr {address}, align 1")
                value = self._emit(f"insertelement {stored} {value}, {item} {element}, i32 {lane}")
        return self._emit(f"icmp ne {stored} {value}, zeroinitializer") if dtype == BOOL else value

    def _value(self, term: Term) -> str:
        pending = [term]  # recursion could go too deep for a long chain of terms
        while pending:
            if id(top := pending[-1]) in self._known:
                pending.pop()
            elif unknown := [part for part in top.parts if id(part) not in self._known]:
                pending += reversed(unknown)
            else:
                parts = (self._known[id(part)][1] for part in top.parts)
                self._known[id(top)] = top, self._compute(top, *parts)
        return self._known[id(term)][1]

    def _compute(self, term: Term, a: str = "", b: str = "", c: str = "") -> str:
        how, dtype, result = term.how, term.dtype, self._type(term.dtype)
        if how == OPERAND:
            return self._operands[int(term.value)]
        if how == CONSTANT:  # LLVM writes even a float as the bits of a double
            number = f"{np.float64(term.value).view('u8'):#018x}"
            item = f"{_item(dtype)} {number if dtype.kind == 'f' else int(term.value)}"
            return f"splat ({'i1' + item[2:] if dtype == BOOL else item})"
        if how == SELECT:
            return self._emit(f"select {self._type(BOOL)} {a}, {result} {b}, {result} {c}")
        first = term.parts[0]
        if how == CAST:
            return self._cast(first, a, dtype)
        if how in _EXTREMES:
            second = term.parts[1]
            if second.how == CONSTANT and abs(second.value) > 0:  # neither a zero nor a NaN
                return self._value(where(_EXTREMES[how](second, first), second, first))
            chosen = where(_EXTREMES[how](first, second), first, second)
            return self._value(where(first != first, first, chosen))
        if how in _INTRINSICS:
            name = f"@llvm.{_INTRINSICS[how]}.v{self._lanes}f{8 * dtype.itemsize}"
            self.declarations[f"declare {result} {name}({result})"] = None
            return self._emit(f"call {result} {name}({result} {a})")
        (text,) = (text for kinds, text in _INSTRUCTIONS[how].items() if first.dtype.kind in kinds)
        return self._emit(text.format(T=self._type(first.dtype), a=a, b=b))

    def _cast(self, term: Term, value: str, dtype: DType) -> str:
        source = term.dtype
        if dtype == BOOL:
            return self._value(term != np.zeros((), source)[()])
        wider = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind == "f" and dtype.kind == "f":
            how = "fpext" if wider else "fptrunc"
        elif source.kind == "f":
            how = "fptosi" if dtype.kind == "i" else "fptoui"
            # Each compiler converts a float that does not fit in its own way, so NumPy must.
            limits = np.iinfo(dtype)
            self._fail_unless((term > float(limits.min - 1)) & (term < float(limits.max + 1)))
        elif dtype.kind == "f":
            how = "sitofp" if source.kind == "i" else "uitofp"
        elif wider:
            how = "sext" if source.kind == "i" else "zext"
        else:
            how = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        value = self._emit(f"{how} {self._type(source)} {value} to {self._type(dtype)}")
        return self._emit(f"freeze {self._type(dtype)} {value}")

    def _fail_unless(self, condition: Term) -> None:
        mask = f"i{self._lanes}"
        bits = self._emit(f"bitcast {self._type(BOOL)} {self._value(condition)} to {mask}")
        misfit = self._emit(f"icmp ne {mask} {bits}, -1")
        self._misfit, self.can_fail = self._emit(f"or i1 {self._misfit}, {misfit}"), True


def _item(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"
