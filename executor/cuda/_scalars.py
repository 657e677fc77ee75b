"""What one element of a ufunc, a formula or a cast is in CUDA C++, with NumPy's semantics."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._call import Call
from .._op import Kind
from .._spec import DType

BOOL, HALF, FLOAT, DOUBLE = (np.dtype(code) for code in "?efd")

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
        op, dtype = call.op, call.output.dtype
        terms = [
            Term(self, text, spec.dtype) for text, spec in zip(operands, call.inputs, strict=True)
        ]
        if op.kind is Kind.CAST:
            return terms[0].to(dtype)
        if op.kind is Kind.SELECT:
            return f"({terms[0].to(BOOL)} ? {terms[1].to(dtype)} : {terms[2].to(dtype)})"
        if op.ufunc is not None:
            return self.apply(op.ufunc, terms).to(dtype)
        assert op.formula is not None
        return self._follow(op.formula, terms, dtype, ())

    def apply(self, ufunc: np.ufunc, operands: Sequence[Any]) -> "Term":
        """`ufunc` of terms and numbers, by the loop that NumPy would pick."""
        *loop, result = ufunc.resolve_dtypes(
            (*(getattr(x, "dtype", type(x)) for x in operands), None)
        )
        dtype, name = loop[0], _name_of(ufunc)
        texts = [text for kinds, text in _UFUNCS.get(name, {}).items() if dtype.kind in kinds]
        if not texts or len(set(loop)) > 1 or (name == "nextafter" and dtype == HALF):
            raise NotCovered
        wide, function = working(dtype), f"{name}_{working(dtype).name}"
        parameters = ", ".join(f"{c_type(wide)} {letter}" for letter in "abc"[: len(loop)])
        self.definitions[function] = (
            f"INLINE {c_type(working(result))} {function}({parameters}) {{ "
            f"using T = {c_type(wide)}; using U = {'u64' if wide.itemsize > 4 else 'unsigned'}; "
            f"return {texts[0]}; }}"
        )
        arguments = ", ".join(cast(_text(x, dtype), dtype, wide) for x in operands)
        return Term(self, cast(f"{function}({arguments})", working(result), result), result)

    def _follow(
        self, formula: Callable[..., Any], terms: list["Term"], dtype: DType, path: tuple[bool, ...]
    ) -> str:
        """Run a formula on terms, once for each way through its branches."""
        self.answers = list(path)
        try:
            return _text(formula(*terms), dtype)
        except _Branch as branch:
            yes, no = (self._follow(formula, terms, dtype, (*path, way)) for way in (True, False))
            return f"({branch.args[0]} ? {yes} : {no})"


class _Branch(Exception):
    """A formula asked for the truth of a term."""


class Term(NDArrayOperatorsMixin):
    """An expression and its dtype. NumPy's ufuncs and operators make longer ones."""

    def __init__(self, functions: Functions, text: str, dtype: DType) -> None:
        self.functions, self.text, self.dtype = functions, text, dtype

    def to(self, dtype: DType) -> str:
        return cast(self.text, self.dtype, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise NotCovered
        return self.functions.apply(ufunc, inputs)

    def __bool__(self) -> bool:
        if not self.functions.answers:
            raise _Branch(self.to(BOOL))
        return self.functions.answers.pop(0)


def _text(operand: Any, dtype: DType) -> str:
    return operand.to(dtype) if isinstance(operand, Term) else literal(operand, dtype)


def _name_of(ufunc: Any) -> str:
    """The name of one of NumPy's ufuncs or of SciPy's `erf`. Anyone else's may have any name."""
    ufunc = ufunc.resolve_dtypes.__self__  # an op may hold a stand-in that loads it on first use
    name: str = ufunc.__name__
    home = sys.modules.get("scipy.special" if name == "erf" else "numpy._core.umath")
    return name if getattr(home, name, None) is ufunc else ""
