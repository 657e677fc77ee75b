"""Write docs/reference.md from the public names and their docstrings."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import eagerly as eg

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
NAMESPACES = ("linalg", "fft", "nn", "random", "cluster")

_INTRODUCTION = """\
# API reference

Every public name, with the first paragraph of its docstring; `help(eg.name)` has the rest.
`python -m tools.reference` writes this page.
"""


def _bare(parameter: inspect.Parameter) -> inspect.Parameter:
    default = parameter.default
    if callable(default) and default is not parameter.empty:  # its repr would hold an address
        default = ...
    return parameter.replace(annotation=parameter.empty, default=default)


def _row(name: str, thing: Any) -> str:
    if inspect.isfunction(thing) or (inspect.isclass(thing) and _is_made_by_users(thing)):
        bare = [
            _bare(parameter)
            for parameter in inspect.signature(thing).parameters.values()
            if parameter.name not in ("self", "cls")
        ]
        name += str(inspect.Signature(bare)).replace("Ellipsis", "...")
    summary = " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())
    cells = (cell.replace("|", r"\|") for cell in (f"`{name}`", summary))
    return f"| {' | '.join(cells)} |"


def _is_made_by_users(kind: type) -> bool:
    made = (eg.Executor, eg.Variable, eg.GradientTape, eg.ForwardAccumulator, eg.TensorSpec)
    return kind in (*made, eg.ParallelDevice, eg.WorkerLimits)


def _rows(name: str, thing: Any) -> Iterator[str]:
    yield _row(name, thing)
    if inspect.isclass(thing):
        for member in sorted(dir(thing)):
            value = inspect.getattr_static(thing, member)
            value = getattr(value, "__func__", value)
            ours = (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__
            inherited = thing is eg.Variable and hasattr(eg.Tensor, member)
            if ours and not member.startswith("_") and not inherited:
                yield _row(f"{name}.{member}", value)


def page() -> str:
    sections: defaultdict[str, list[str]] = defaultdict(list)
    constants = []
    titles = {"ops": "Arrays, tracing and devices", "gradients": "Gradients"}
    for name, thing in sorted(vars(eg).items()):
        if name.startswith("_") or inspect.ismodule(thing):
            continue
        if not callable(thing):
            constants.append(f"`{name}`")
            continue
        package = next((each for each in titles if hasattr(getattr(eg, each), name)), "")
        sections[titles.get(package, "Executors and workers")] += _rows(name, thing)
    ordered = {title: sections[title] for title in ("Executors and workers", *titles.values())}
    for namespace in NAMESPACES:
        module = getattr(eg, namespace)
        rows = (_rows(name, getattr(module, name)) for name in sorted(module.__all__))
        ordered[f"`eg.{namespace}`"] = [row for each in rows for row in each]
    tables = [
        "\n".join([f"## {title}", "", "| name | what it is |", "|---|---|", *rows, ""])
        for title, rows in ordered.items()
    ]
    return "\n".join(
        [_INTRODUCTION, *tables, f"## Dtypes and constants\n\n{', '.join(constants)}\n"]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
