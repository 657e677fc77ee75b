"""Which folder may import which, read from the syntax trees."""

import ast
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {
    "executor": "eagerly",
    "ops": "eagerly.ops",
    "gradients": "eagerly.gradients",
    "tools": "eagerly.tools",
}
LAYERS = list(PACKAGES)  # each may import those before it
FRONT_DOOR = Path("executor/__init__.py")
REGISTRY_READER = Path("tools/benchmarks/every_op.py")
UNSHIPPED = (Path("tools/benchmarks"), Path("tools/examples"))
SOURCES = sorted(path.relative_to(ROOT) for top in LAYERS for path in (ROOT / top).rglob("*.py"))


def package_of(path):
    return ".".join([PACKAGES[path.parts[0]], *path.parts[1:-1]])


def imported_names(path, source):
    """Dotted names of what is imported, inside functions and `TYPE_CHECKING` blocks too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package_of(path))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer_of(name):
    """The folder behind a name under `eagerly`; None if only the front door has it."""
    child = [*name.split("."), ""][1]
    if child in LAYERS:
        return child
    inner = {path.parts[1].removesuffix(".py") for path in SOURCES if path.parts[0] == "executor"}
    return "executor" if child in inner else None


def is_allowed(path, name):
    top, layer = path.parts[0], layer_of(name)
    if name.split(".")[0] != "eagerly":
        # By their folders' names, the layers would be imported a second time.
        return name.split(".")[0] not in LAYERS or (top == "tools" and name.startswith("tools."))
    if path == FRONT_DOOR:
        return layer != "tools"
    if top == "tools":
        return layer == "tools" or path == REGISTRY_READER or (layer is None and "._" not in name)
    return layer is not None and LAYERS.index(layer) <= LAYERS.index(top)


def violations(path, source):
    return [name for name in imported_names(path, source) if not is_allowed(path, name)]


def test_imports_follow_the_layers():
    assert FRONT_DOOR in SOURCES
    found = {str(path): violations(path, (ROOT / path).read_bytes()) for path in SOURCES}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("executor/_node.py", "from .ops import Tensor"),
        ("executor/_node.py", "from . import Executor"),
        ("executor/cpu/_plan.py", "def late():\n    from .. import ops"),
        ("executor/__init__.py", "from .tools import cli"),
        ("ops/_tensor.py", "from ..gradients import grad"),
        ("ops/_tensor.py", "import eagerly as eg"),
        ("ops/_tensor.py", "import executor._node"),
        ("gradients/_tape.py", "from eagerly import tanh"),
        ("gradients/_tape.py", "import tools.benchmarks"),
        ("tools/cli.py", "from .._node import Node"),
        ("tools/examples/embed.py", "from eagerly.ops._dispatch import apply"),
    ],
)
def test_a_forbidden_import_is_noticed(path, source):
    assert violations(Path(path), source)


def test_every_package_is_shipped_but_benchmarks_and_examples():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    shipped = [path for path in SOURCES if not any(map(path.is_relative_to, UNSHIPPED))]
    assert set(settings["packages"]) == set(map(package_of, shipped))
