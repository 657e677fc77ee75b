"""Which package may import which, read from the syntax trees."""

import ast
import graphlib
import sys
import tomllib
from collections import Counter
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

import pytest

import eagerly as eg

ROOT = Path(__file__).parent.parent
FOLDERS = {
    "executor": "eagerly",
    "ops": "eagerly.ops",
    "gradients": "eagerly.gradients",
    "tools": "eagerly.tools",
}
ORDER = """
    _base _ir _compiler cpu _devices cuda _queues _running _api _profiling service
    ops._core ops._array ops._state ops.linalg ops.nn ops.fft ops.random ops._numpy ops._graphs
    ops._tracing ops._parallel ops._transforms ops._remote ops.cluster ops
    gradients._core gradients._rules gradients
""".split()  # noqa: SIM905
"""Each may import those before it."""

FRONT_DOORS = {"eagerly", "eagerly.ops", "eagerly.gradients"}
SLOW = {
    *(f"eagerly.cpu.{name}" for name in ("_engine", "_gufuncs")),
    *(f"eagerly.cpu._unsafe.{name}" for name in ("_building", "_llvm", "_native")),
    *(f"eagerly.ops.{name}" for name in ("_graphs._files", "_remote._offers", "_remote._sharing")),
    "eagerly.cuda._gpu",
    "eagerly.service",
}
"""These load a slow or optional library, so no interface has them, and functions import them."""

REGISTRY_READER = Path("tools/benchmarks/every_op.py")
UNSHIPPED = (Path("tools/benchmarks"), Path("tools/examples"))
MAX_FILES = 22


def module_of(path):
    name = ".".join([FOLDERS[path.parts[0]], *path.with_suffix("").parts[1:]])
    return name.removesuffix(".__init__")


def package_of(path):
    return module_of(path.with_name("__init__.py"))


SOURCES = sorted(path.relative_to(ROOT) for top in FOLDERS for path in (ROOT / top).rglob("*.py"))
MODULES = set(map(module_of, SOURCES))


class Import(NamedTuple):
    source: str  # what follows `from` or `import`
    name: str  # in full
    place: str  # "head", "foot", "function", "types", or "base" for a class that `extend`s

    @property
    def module(self):
        return self.name if self.name in MODULES else self.source


@cache
def imports_of(path, text=None):
    return list(_imports_of(path, text))


def _imports_of(path, text):
    def visit(node, place):
        if isinstance(node, ast.Import):
            yield from (Import(each.name, each.name, place) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package_of(path))
            yield from (Import(source, f"{source}.{each.name}", place) for each in node.names)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            place = "function"
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            place = "base" if "Extended" in "".join(map(ast.unparse, node.orelse)) else "types"
        for child in ast.iter_child_nodes(node):
            yield from visit(child, place)

    place = "head"
    for node in ast.parse(text or (ROOT / path).read_bytes()).body:
        yield from visit(node, place)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            place = "foot"


def room_of(module):
    rooms = [room for room in ORDER if f"{module}.".startswith(f"eagerly.{room}.")]
    return max(rooms, key=len, default=None)


def is_slow(module):
    return any(f"{module}.".startswith(f"{each}.") for each in SLOW)


def fault_in(path, each):
    importer, top = module_of(path), each.source.partition(".")[0]
    if top != "eagerly":
        if top in FOLDERS and not (top == "tools" == path.parts[0]):
            return "by its folder's name, a package is imported a second time"
        is_standard = top in sys.stdlib_module_names or top in ("attrs", "numpy")
        is_late = each.place in ("foot", "function") and path.parts[0] != "tools"
        return "late" if is_standard and is_late and top not in ("fcntl", "html", "ssl") else None
    if path.parts[0] == "tools":
        is_public = "._" not in each.name and room_of(each.name) is None
        is_own = each.name.startswith("eagerly.tools")
        return None if is_public or is_own or path == REGISTRY_READER else "private"
    if each.place == "foot" or (each.place == "function" and not is_slow(each.module)):
        return "late"
    here, there = room_of(importer), room_of(each.module)
    if importer == "eagerly" or each.place == "base":
        return None if there else "upward"
    if there is None or ORDER.index(there) > ORDER.index(here):
        return "upward"
    is_inside = here == there or importer in FRONT_DOORS or is_slow(each.module)
    return None if is_inside or each.source in (f"eagerly.{there}", *FRONT_DOORS) else "private"


def test_imports_go_down_the_order_through_interfaces():
    assert len(SOURCES) > 200
    faults = {
        f"{path}: {each.name}": fault
        for path in SOURCES
        for each in imports_of(path)
        if (fault := fault_in(path, each))
    }
    assert faults == {}


def test_no_modules_import_each_other_in_a_circle():
    needs = {
        module_of(path): {each.module for each in imports_of(path) if each.place == "head"}
        for path in SOURCES
    }
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= MODULES


@pytest.mark.parametrize(
    ("path", "source", "fault"),
    [
        ("executor/_queues/_node.py", "from ..ops import Tensor", "upward"),
        ("executor/_queues/_node.py", "from .. import Executor", "upward"),
        ("executor/_ir/_op.py", "if TYPE_CHECKING:\n    from .._queues import Node", "upward"),
        ("executor/_queues/_node.py", "from .._ir._op import Op", "private"),
        ("executor/_queues/_node.py", "def late():\n    from .._ir import Op", "late"),
        ("executor/_queues/_node.py", "class Node: ...\nfrom ._queue import Queue", "late"),
        ("executor/__init__.py", "from .tools import cli", "upward"),
        ("ops/_core/_tensor.py", "from ... import ops", "upward"),
        ("ops/_core/_tensor.py", "from .._array import asarray", "upward"),
        ("ops/_core/_tensor.py", "import executor._ir", "by its folder's name"),
        ("gradients/_tape.py", "from eagerly import tanh", "upward"),
        ("tools/cli.py", "from .._queues import Node", "private"),
        ("tools/examples/embed.py", "from eagerly.ops._core import apply", "private"),
    ],
)
def test_a_forbidden_import_is_noticed(path, source, fault):
    (each,) = imports_of(Path(path), source)
    assert fault_in(Path(path), each).startswith(fault)


def test_only_the_engines_unsafe_package_handles_addresses():
    packages = {
        package_of(path)
        for path in SOURCES
        for each in imports_of(path)
        if path.is_relative_to("executor/cpu") and each.source.startswith(("ctypes", "llvmlite"))
    }
    assert packages == {"eagerly.cpu._unsafe"}


def test_importing_eagerly_loads_no_slow_or_optional_library(script):
    done = script("\nprint(*sys.modules)")
    loaded = set(done.stdout.split())
    assert "eagerly" in loaded, done.stderr
    assert not loaded & {"cupy", "llvmlite", "msgspec", "numba", "ray"}


def test_no_folder_is_crowded():
    assert max(Counter(path.parent for path in SOURCES).values()) <= MAX_FILES


def test_every_package_is_shipped_but_benchmarks_and_examples():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    shipped = [path for path in SOURCES if not any(map(path.is_relative_to, UNSHIPPED))]
    assert set(settings["packages"]) == set(map(package_of, shipped))


def test_the_frames_of_every_package_but_the_tools_count_as_eagerly_s():
    packages = {package_of(path) for path in SOURCES if path.parts[0] != "tools"}
    assert packages == eg._base.OUR_PACKAGES
