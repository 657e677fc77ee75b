"""Random programs give NumPy's results, and the same bits however they are scheduled.

A program is a list of Python statements. It is written step by step while NumPy and a synchronous
executor both run it, and is then run again in each of the ways in `RUNS`. Where the two may differ
by rounding, NumPy carries on from eagerly's value, so that differences cannot grow.

Set EAGERLY_PROGRAMS to try more programs, and EAGERLY_SEED to try other ones.
"""

import contextvars
import math
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st

import eagerly as eg
from tests.merging import merging_at_once

PROGRAMS = int(os.environ.get("EAGERLY_PROGRAMS", "120"))
SEED = int(os.environ.get("EAGERLY_SEED", "0"))

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", "float16", *INTEGERS, *["float32", "float64"] * 6]
SCALARS = [0, 1, 2, 3, -1, 100, True, 0.5, -0.0, 2.0, -1.25, 1e30, math.inf]
SHAPES = [
    *[(), (1,), (0,), (7,), (3, 0), (1, 5), (4, 4), (2, 3, 4), (3, 1, 2, 3)],
    *[(1031,), (33, 33), (64, 64), (70, 129), (5, 17, 33), (4, 32, 32), (2000, 3), (2, 3, 20, 20)],
    *[(20_011,), (300_007,), (300, 300), (3, 70_001), (50_000, 5), (9, 130, 130)],
]
MAX_SIZE = 400_000

# Functions that show a NaN's sign, such as `signbit`, are left out: that sign is not promised.
EXACT_UNARY = "abs negative square sqrt floor ceil sign isnan isfinite logical_not".split()  # noqa: SIM905
ROUNDED_UNARY = "tanh exp log log1p sin cos atan".split()  # noqa: SIM905
ROUNDED_BINARY = "maximum minimum atan2 hypot logaddexp pow".split()  # noqa: SIM905
OPERATORS = [*"+-*" * 4, "/", "/", "%", "&", "|", "^", "<", "<=", "==", "!=", ">"]
REDUCTIONS = "sum sum prod prod max min mean var std any all argmax argmin count_nonzero".split()  # noqa: SIM905


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.kind == "f":
        bits = f"u{actual.itemsize}"
        actual, expected = (np.where(x != x, np.nan, x).view(bits) for x in (actual, expected))
    if not np.array_equal(actual, expected):
        np.testing.assert_array_equal(actual, expected)


def assert_close(actual, expected, scale):
    """Equal to rounding, where `scale` is the size of the terms; unless those might overflow."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.kind != "f":
        return assert_same_bits(actual, expected)
    info = np.finfo(actual.dtype)
    scale = np.asarray(scale, np.float64)
    error = abs(actual.astype(np.float64) - expected)
    close = error <= 8 * float(info.eps) * scale + float(info.tiny)
    assert np.all(close | ~(scale < float(info.max) / 8))


def random_array(number, shape, dtype):
    rng, dtype = np.random.default_rng(number), np.dtype(dtype)
    values = np.asarray(rng.normal(0, 2, shape))
    if dtype.kind != "f":
        return np.asarray(values > 0 if dtype.kind == "b" else (values * 8).astype(int), dtype)
    if values.size and number % 4 == 0:
        values.flat[rng.integers(values.size, size=4)] = [np.nan, -np.inf, 0.0, -0.0]
    return values.astype(dtype)


ROW_WRITES = {
    "assign": "x[i] = i % 2",
    "in place": "x[i] *= x[i]",
    "through a view": "x[i][...] = x[i][::-1].copy()",
}


def write_rows(x, how, first=0, step=1):
    for i in range(min(len(x), 9))[first::step]:
        exec(ROW_WRITES[how], {"x": x, "i": i})


def write_rows_on_threads(x, how):
    """Three threads each write their own rows, on the caller's executor or on their own."""
    contexts = [contextvars.copy_context(), contextvars.copy_context(), contextvars.Context()]
    with ThreadPoolExecutor(3) as pool:
        writes = [pool.submit(c.run, write_rows, x, how, at, 3) for at, c in enumerate(contexts)]
    for write in writes:
        write.result()


def namespace(xp, read, threads=True):
    """What statements see. `see(x)` reads a value, which must then never change."""
    seen = []
    return {
        "xp": xp,
        "np": np,
        "inf": math.inf,
        "new": lambda *recipe: xp.asarray(random_array(*recipe)),
        "see": lambda x: seen.append(read(x)),
        "seen": seen,
        "on_threads": write_rows_on_threads if threads and xp is eg else write_rows,
    }


class Writer:
    """Writes a program, and holds a synchronous run of it to NumPy after each statement."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, dtype
        self.statements = []
        self.names = []
        self.model = namespace(np, np.array)
        self.ours = namespace(eg, lambda x: x.numpy().copy())
        self.rng = random.Random(0)

    def step(self, number):
        self.rng = random.Random(number)
        kinds = {self.input: 1, self.unary: 4, self.binary: 7, self.where: 1, self.cast: 2}
        kinds |= {self.reduce: 3, self.product: 2, self.view: 5, self.gather: 1}
        kinds |= {self.assign: 3, self.in_place: 2, self.out: 1, self.see: 0.5}
        kinds |= {self.write_from_threads: 0.7}
        if not self.names:
            self.input()
        self.rng.choices(list(kinds), list(kinds.values()))[0]()
        while len(self.names) > 1 and self.rng.random() < 0.12 * len(self.names):
            self.both(f"del {self.names.pop(self.rng.randrange(len(self.names) - 1))}")

    def finish(self):
        for name in self.names:
            self.both(f"see({name})")
        for actual, expected in zip(self.ours["seen"], self.model["seen"], strict=True):
            assert_same_bits(actual, expected)
        return self.statements, self.ours["seen"]

    def emit(self, statement):
        note(statement)
        self.statements.append(statement)
        exec(statement, self.ours)

    def both(self, statement):
        """Add a statement, unless NumPy refuses it."""
        try:
            exec(statement, self.model)
        except (TypeError, ValueError, OverflowError, IndexError):
            return
        self.emit(statement)

    def define(self, expression, scale=None, is_view=False):
        """Add a variable. With `scale`, a function of NumPy's result, it may differ by rounding."""
        try:
            expected = eval(expression, self.model)
            expected, is_scalar = np.asarray(expected), isinstance(expected, np.generic)
        except (TypeError, ValueError, OverflowError, IndexError):
            return None
        if expected.size > MAX_SIZE:
            return None
        name = f"v{len(self.statements)}"
        self.emit(f"{name} = {expression}")
        actual = self.ours[name].numpy()
        if scale is None:
            assert_same_bits(actual, expected)
        elif (size := scale(expected)) is not None:
            assert_close(actual, expected, size)
        # What is computed with no axes is a scalar, which `+=` replaces and a view does not change.
        is_array = actual.ndim or (expression.startswith(("new", "xp.astype")) and not is_scalar)
        self.model[name] = expected if is_view else actual.copy("K") if is_array else actual[()]
        self.names.append(name)
        return name

    def pick(self):
        name = self.names[-1] if self.rng.random() < 0.6 else self.rng.choice(self.names)
        return name, self.model[name]

    def unless_contiguous(self, scale, *operands):
        arrays = [self.model[name] for name in operands if name in self.model]
        return None if all(array.flags.c_contiguous for array in arrays) else scale

    def input(self, shape=None, dtype=None):
        dtype = dtype or self.rng.choice([self.dtype, self.dtype, self.rng.choice(DTYPES)])
        shape = self.shape if shape is None else shape
        return self.define(f"new({self.rng.randrange(1000)}, {shape}, '{dtype}')")

    def partner(self, shape, dtype=None):
        """An operand that broadcasts to `shape`: a scalar, a variable or a new input."""
        chance = self.rng.random()
        if chance < 0.25:
            return f"({self.rng.choice(SCALARS)})"
        fitting = [
            name
            for name in self.names
            if (x := self.model[name]).ndim <= len(shape)
            and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
            and (dtype is None or np.can_cast(x.dtype, dtype, "same_kind"))
        ]
        if fitting and chance < 0.7:
            return self.rng.choice(fitting)
        if self.rng.random() < 0.5:
            shape = tuple(self.rng.choice([1, n]) for n in shape[self.rng.randrange(2) :])
        return self.input(shape, dtype)

    def unary(self):
        name, _ = self.pick()
        function = self.rng.choice(EXACT_UNARY + ROUNDED_UNARY)
        scale = self.unless_contiguous(abs, name) if function in ROUNDED_UNARY else None
        self.define(f"xp.{function}({name})", scale)

    def binary(self):
        name, x = self.pick()
        left, right = self.rng.sample([name, self.partner(x.shape)], 2)
        if self.rng.random() < 0.8:
            self.define(f"{left} {self.rng.choice(OPERATORS)} {right}")
        else:
            scale = self.unless_contiguous(lambda result: abs(result) + 1.0, left, right)
            self.define(f"xp.{self.rng.choice(ROUNDED_BINARY)}({left}, {right})", scale)

    def where(self):
        name, x = self.pick()
        other = self.partner(x.shape)
        if other != "(-1)" or x.dtype.kind != "u":  # NumPy wraps it round, and eagerly refuses it
            self.define("xp.where({} > 0, {}, {})".format(name, *self.rng.sample([name, other], 2)))

    def cast(self):
        name, x = self.pick()
        dtype = self.rng.choice(DTYPES)
        # What a float that does not fit an integer becomes is up to the loop that NumPy picks.
        undefined = x.dtype.kind == "f" and dtype in INTEGERS
        scale = self.unless_contiguous(lambda _: None, name) if undefined else None
        self.define(f"xp.astype({name}, '{dtype}')", scale)

    def reduce(self):
        name, x = self.pick()
        function = self.rng.choice(REDUCTIONS)
        axes = tuple(axis for axis in range(-x.ndim, 0) if self.rng.random() < 0.5)
        axis = self.rng.choice([None, axes, *axes])
        if function in ("mean", "var", "std") and not x.size:
            return  # NumPy warns

        def scale(result):
            if function in ("prod", "var", "std") and result.dtype.kind == "f":
                return None  # no simple bound holds
            terms = np.sum(abs(x.astype(np.float64)), axis).reshape(result.shape)
            return terms * (x.size / max(result.size, 1) if function == "sum" else 1)

        if function == "prod" and x.dtype.kind == "f":  # or nearly every long one is 0 or inf
            name = self.define(f"1 + xp.sign({name}) / 64")
            x = self.model[name]
        call = f"xp.{function}({name}, axis={axis}, keepdims={self.rng.random() < 0.5})"
        self.define(call, self.unless_contiguous(scale, name))

    def product(self):
        left, x = self.pick()
        if not x.ndim or (x.size > 30_000 and x.dtype.char not in "fd"):
            return
        inner, columns = x.shape[-1], self.rng.choice([1, 3, 40] if x.size < 100_000 else [2])
        shape = self.rng.choice([(inner,), (inner, columns), (*x.shape[:-2], inner, columns)])
        if math.prod(shape) > MAX_SIZE:
            return
        if len(shape) > 1 and self.rng.random() < 0.4:
            right = self.input((*shape[:-2], columns, inner), x.dtype) + ".mT"
        else:
            right = self.input(shape, self.rng.choice([x.dtype, x.dtype, None]))
        terms = [abs(operand.astype(np.float64)) for operand in (x, eval(right, self.model))]
        self.define(f"{left} @ {right}", lambda _: inner * (terms[0] @ terms[1]))

    def basic_key(self, shape):
        def item(length):
            at = self.rng.randrange(-length, length) if length else ":"
            return str(self.rng.choice([":", ":", "::-1", "::2", "1:", ":-1", "-2::-3", at]))

        items = [item(length) for length in shape[: self.rng.randint(1, 4)]]
        if self.rng.random() < 0.15:
            items.insert(self.rng.randint(0, len(items)), "None")
        return ", ".join([*items, "..."])

    def array_key(self, name, x):
        if not x.ndim or self.rng.random() < 0.5:
            return f"{name} > 0"
        axis = self.rng.randrange(x.ndim)
        indices = self.rng.sample(range(-x.shape[axis], 0), min(x.shape[axis], 3))
        return ":, " * axis + self.rng.choice([f"{indices}", f"xp.asarray({indices}, dtype=int)"])

    def view(self):
        name, x = self.pick()
        axes = tuple(self.rng.sample(range(x.ndim), x.ndim))
        shape = self.rng.choice([(x.size,), x.shape[::-1], (*x.shape[:1], 1, -1)])
        sliced = f"{name}[{self.basic_key(x.shape)}]"
        choices = [sliced, sliced, sliced, f"{name}.T", f"xp.permute_dims({name}, {axes})"]
        choices += [f"xp.reshape({name}, {shape})", f"xp.broadcast_to({name}, {(2, *x.shape)})"]
        self.define(self.rng.choice(choices), is_view=True)

    def gather(self):
        name, x = self.pick()
        key = self.array_key(name, x)
        # A length that depends on data is reduced away, since asking for it would wait at a gate.
        self.define(f"xp.sum({name}[{key}])" if ">" in key else f"{name}[{key}]")

    def target(self):
        """Something to write to, and NumPy's value of it."""
        name, x = self.pick()
        while True:
            last = self.rng.random() < 0.7
            by_array = last and self.rng.random() < 0.3
            name += f"[{self.array_key(name, x) if by_array else self.basic_key(x.shape)}]"
            x = eval(name, self.model)
            if last:
                return name, x, () if ">" in name else x.shape

    def assign(self):
        target, x, shape = self.target()
        value = self.partner(shape, x.dtype)
        # NumPy's own assignment goes wrong for some overlaps, such as those of a mask.
        model_value = f"np.copy({value})" if value in self.model else value
        try:
            exec(f"{target} = {model_value}", self.model)
        except (TypeError, ValueError, OverflowError):
            return
        self.emit(f"{target} = {value}")

    def in_place(self):
        name, x = self.pick()
        target, x, shape = self.target() if self.rng.random() < 0.5 else (name, x, x.shape)
        self.both(f"{target} {self.rng.choice('++-*/&')}= {self.partner(shape, x.dtype)}")

    def write_from_threads(self):
        name, x = self.pick()
        if x.ndim > 1 and x.size and x.flags.writeable:
            self.both(f"on_threads({name}, '{self.rng.choice(list(ROW_WRITES))}')")

    def out(self):
        name, x = self.pick()
        function = self.rng.choice(["add", "subtract", "multiply"])
        left, right = self.rng.choice([name, f"xp.flip({name})"]), self.partner(x.shape)
        self.both(f"np.{function}({left}, {right}, out={name})")

    def see(self):
        self.both(f"see({self.pick()[0]})")


def run_queued(statements, rng, executors=1, boundaries=0.0):
    """Run behind gates, so that batches end only at reads and, by chance, at `boundaries`."""
    gates = []

    def open_gates():
        while gates:
            gates.pop().set()

    def read(x):
        open_gates()
        return x.numpy()

    scope = namespace(eg, read)
    scope["on_threads"] = lambda *call: (open_gates(), write_rows_on_threads(*call))
    with ExitStack() as stack:
        pool = [stack.enter_context(eg.Executor(in_flight_bytes=None)) for _ in range(executors)]
        stack.callback(open_gates)
        executor = pool[0]
        for statement in statements:
            if rng.random() < boundaries:
                executor = rng.choice(pool)
                if rng.random() < 0.5:
                    open_gates()
                    rng.choice([executor.sync, lambda: None])()
            if not gates or rng.random() < boundaries / 2:
                gates.append(threading.Event())
                executor.submit(gates[-1].wait)
            with executor.scope():
                exec(statement, scope)
    return scope["seen"]


def run_in_long_batches(statements, rng):
    return run_queued(statements, rng)


def run_on_several_executors(statements, rng):
    return run_queued(statements, rng, executors=3, boundaries=0.25)


def run_freely(statements, rng):
    scope = namespace(eg, eg.Tensor.numpy)
    with eg.Executor(in_flight_limit=rng.choice([1, 3, 1024])):
        exec("\n".join(statements), scope)
    return scope["seen"]


def run_traced(statements, rng):
    """The whole program as one function, of some of its inputs. It captures the others."""
    inputs = {
        line: eval(line.split(" = ")[1], namespace(eg, None))
        for line in statements
        if " = new(" in line
    }
    passed = {line: x for line, x in inputs.items() if rng.random() < 0.7}

    @eg.function
    def program(passed):
        scope = namespace(eg, eg.Tensor.copy, threads=False)
        for line in statements:
            if line in inputs:
                scope[line.split(" = ")[0]] = passed.get(line, inputs[line]).copy()
            else:
                exec(line, scope)
        return scope["seen"]

    first, again = ([x.numpy() for x in program(passed)] for _ in range(2))
    for pair in zip(first, again, strict=True):
        assert_same_bits(*pair)
    return again


def run_merged(statements, rng):
    with merging_at_once():
        return run_queued(statements, rng)


RUNS = [run_in_long_batches, run_merged, run_on_several_executors, run_freely, run_traced]
"""Each takes statements and a random generator, and gives the arrays that `see` read."""


@pytest.mark.timeout(120 + PROGRAMS)
@seed(SEED)
@settings(
    max_examples=PROGRAMS, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    shape=st.sampled_from(SHAPES),
    dtype=st.sampled_from(DTYPES),
    steps=st.lists(st.integers(0, 2**32), min_size=12, max_size=40, unique=True),
    schedule=st.integers(0, 2**32),
)
def test_random_programs_give_numpys_results_however_they_run(
    caplog, shape, dtype, steps, schedule
):
    assert eg.warm_up()
    caplog.clear()
    writer = Writer(shape, dtype)
    with eg.Executor(mode="sync"), np.errstate(all="ignore"):
        for step in steps:
            writer.step(step)
        statements, expected = writer.finish()
    for run in RUNS:
        note(run.__name__)
        seen = run(statements, random.Random(schedule))
        for actual, wanted in zip(seen, expected, strict=True):
            assert_same_bits(actual, wanted)
        assert not caplog.text  # a batch that the engine refuses is logged, and run another way
