"""What one element of a ufunc, a `scalar_fn` or a cast is in CUDA C++, with NumPy's semantics."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._compiler import BOOL, CAST, CONSTANT, OPERAND, SELECT, Term, operand, term_of
from .._ir import Call, DType

HALF, FLOAT = np.dtype(np.float16), np.dtype(np.float32)

_TYPES = {
    "b1": "bool",
    "i1": "signed char",
    "i2": "short",
    "i4": "int",
    "i8": "i64",
    "u1": "unsigned char",
    "u2": "unsigned short",
    "u4": "unsigned",
    "u8": "u64",
    "f2": "half",
    "f4": "float",
    "f8": "double",
    "c8": "complex<float>",
    "c16": "complex<double>",
}

_SAME_NAME = """sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt erf rint
    signbit"""
_ROUNDING, _ANY = ("ceil", "floor", "trunc"), "biufc"

# For each ufunc, by the kinds of its loop's dtype `T`: an expression of `a`, `b` and `c`. Integers
# are computed in `U`, which is unsigned, since a compiler may assume that signed ones never wrap.
_UFUNCS: dict[str, dict[str, str]] = {
    **{name: {"f": f"{name}(a)"} for name in _SAME_NAME.split()},
    **{name: {"f": f"{name}(a)", "biu": "a"} for name in _ROUNDING},
    **{f"arc{n}": {"f": f"a{n}(a)"} for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: {"f": f"{name}(a, b)"} for name in ("copysign", "hypot", "nextafter")},
    "arctan2": {"f": "atan2(a, b)"},
    "add": {"b": "a || b", "iu": "U(a) + U(b)", "fc": "a + b"},
    "subtract": {"iu": "U(a) - U(b)", "fc": "a - b"},
    "multiply": {"b": "a && b", "iu": "U(a) * U(b)", "fc": "a * b"},
    "divide": {"fc": "a / b"},
    "square": {"iu": "U(a) * U(a)", "fc": "a * a"},
    "reciprocal": {"f": "1 / a"},
    "positive": {_ANY: "a"},
    "negative": {"iu": "-U(a)", "f": "-a", "c": "T{-a.re, -a.im}"},
    "conjugate": {"biuf": "a", "c": "T{a.re, -a.im}"},
    "absolute": {"bu": "a", "i": "a < 0 ? -U(a) : U(a)", "f": "fabs(a)", "c": "hypot(a.re, a.im)"},
    "sign": {"iuf": "a != a ? a : T((a > 0) - (a < 0))"},
    "power": {"u": "integer_power(a, b)", "f": "pow(a, b)"},
    "floor_divide": {
        "u": "b ? a / b : 0",
        "i": "b == 0 ? 0 : b == -1 ? T(-U(a)) : T(a / b - (a % b && (a < 0) != (b < 0)))",
        "f": "floored_quotient(a, b)",
    },
    "remainder": {
        "u": "b ? a % b : 0",
        "i": "b == 0 || b == -1 ? 0 : floored_remainder(T(a % b), b)",
        "f": "fmod(a, b) == 0 ? copysign(T(0), b) : floored_remainder(fmod(a, b), b)",
    },
    "logaddexp": {"f": "a == b ? a + log(T(2)) : greatest(a, b) + log1p(exp(-fabs(a - b)))"},
    "maximum": {_ANY: "greatest(a, b)"},
    "minimum": {_ANY: "least(a, b)"},
    "clip": {"biuf": "least(greatest(a, b), c)"},
    "equal": {_ANY: "a == b"},
    "not_equal": {_ANY: "a != b"},
    "less": {_ANY: "a < b"},
    "less_equal": {_ANY: "a <= b"},
    "greater": {_ANY: "b < a"},
    "greater_equal": {_ANY: "b <= a"},
    "logical_and": {_ANY: "truth(a) && truth(b)"},
    "logical_or": {_ANY: "truth(a) || truth(b)"},
    "logical_xor": {_ANY: "truth(a) != truth(b)"},
    "logical_not": {_ANY: "!truth(a)"},
    "isnan": {_ANY: "a != a"},
    "isinf": {"biu": "false", "f": "isinf(a)", "c": "isinf(a.re) || isinf(a.im)"},
    "isfinite": {"biu": "true", "f": "isfinite(a)", "c": "isfinite(a.re) && isfinite(a.im)"},
    "invert": {"b": "!a", "iu": "~a"},
    "bitwise_and": {"biu": "a & b"},
    "bitwise_or": {"biu": "a | b"},
    "bitwise_xor": {"biu": "a ^ b"},
    "left_shift": {"iu": "u64(b) < 8 * sizeof(T) ? U(a) << b : 0"},
    "right_shift": {"iu": "u64(b) < 8 * sizeof(T) ? T(a >> b) : T(a < 0 ? -1 : 0)"},
}


class NotCovered(Exception):
    """No kernel of ours computes this."""


def c_type(dtype: DType) -> str:
    return _TYPES[f"{dtype.kind}{dtype.itemsize}"]


def working(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return FLOAT if dtype == HALF else dtype


def cast(text: str, source: DType, target: DType) -> str:
    if source == target:
        return text
    if source == HALF:
        return cast(f"widen({text})", FLOAT, target)
    if target == BOOL:
        return f"truth({text})"
    if target.kind == "c":
        parts = (f"({text}).re", f"({text}).im") if source.kind == "c" else (text, "0")
        part = c_type(np.finfo(target).dtype)
        return f"{c_type(target)}{{{part}({parts[0]}), {part}({parts[1]})}}"
    if source.kind == "c":
        return cast(f"({text}).re", np.finfo(source).dtype, target)
    if target == HALF:
        return f"narrow({text if source.kind == 'f' else f'float({text})'})"
    if source.kind == "f" and target.kind in "iu":
        text = f"whole({text})"
    return f"({c_type(target)})({text})"


def literal(value: Any, dtype: DType) -> str:
    words = np.array(value, dtype).tobytes().ljust(16, b"\0")
    low, high = np.frombuffer(words, np.uint64)
    return f"scalar<{c_type(dtype)}>(0, {low:#x}ull, {high:#x}ull)"


class Functions:
    """Writes expressions, and keeps the definitions of the functions that they call."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def element(self, call: Call, operands: Sequence[str]) -> str:
        """One element of an elementwise op, a cast or a selection."""
        dtypes = (spec.dtype for spec in call.inputs)
        return self.text(term_of(call, [*map(operand, operands, dtypes)]))

    def text(self, term: Term) -> str:
        """The C++ for a term. Each of its operands holds its own C++ as its value."""
        if term.how == OPERAND:
            return str(term.value)
        if term.how == CONSTANT:
            return literal(term.value, term.dtype)
        name, dtype, parts = term.how, term.parts[0].dtype, [*map(self.text, term.parts)]
        if name == CAST:
            return cast(parts[0], dtype, term.dtype)
        if name == SELECT:
            return "({} ? {} : {})".format(*parts)
        texts = [text for kinds, text in _UFUNCS.get(name, {}).items() if dtype.kind in kinds]
        mixed = any(part.dtype != dtype for part in term.parts)
        if not texts or mixed or (name == "nextafter" and dtype == HALF):
            raise NotCovered
        wide, result = working(dtype), working(term.dtype)
        parameters = ", ".join(f"{c_type(wide)} {letter}" for letter in "abc"[: len(parts)])
        function = f"{name}_{wide.name}"
        self.definitions[function] = (
            f"INLINE {c_type(result)} {function}({parameters}) {{ "
            f"using T = {c_type(wide)}; using U = {'u64' if wide.itemsize > 4 else 'unsigned'}; "
            f"return {texts[0]}; }}"
        )
        arguments = ", ".join(cast(part, dtype, wide) for part in parts)
        return cast(f"{function}({arguments})", result, term.dtype)
