"""The list of rows, running one of them, and the table."""

import os
import pkgutil
import platform
import traceback
from contextlib import suppress
from importlib import metadata

import attrs

import eagerly as eg

from .harness import Line, Row, Settings, measure

# By name, so that a row's process imports only what that row needs.
ROWS = {
    "dispatch": "expressions:dispatch",
    "elementwise": "expressions:elementwise",
    "overlap": "executors:overlap",
    "streams": "executors:streams",
    "submit": "executors:submit",
    "await": "executors:awaiting",
    "any-one-op": "one_op:any_one_op",
    "model": "model:model",
    "train-step": "training:train_step",
    "wide-net": "training:wide_net",
    "traced-train-step": "tracing:train_step",
    "traced-chain": "tracing:chain",
    "first-call": "tracing:first_call",
    "traced-streams": "tracing:streams",
    "service": "service:service",
    "gpu-elementwise": "gpu:elementwise",
    "gpu-dispatch": "gpu:dispatch",
    "programs": "programs:programs",
    "start": "executors:start",
    "memory": "scaling:memory",
    "flatness": "scaling:flatness",
    "every-op": "every_op:every_op",
}
FAILED = "**FAILED**"

_WORST_FIRST = ("any-one-op", "every-op")
_COLUMNS = (
    "row",
    "case",
    "eagerly",
    "peer",
    "ratio",
    "target",
    "verdict",
    "first call: ours / peer",
)


def run_row(name: str, settings: Settings) -> list[Line]:
    row: Row = pkgutil.resolve_name(f"{__package__}.{ROWS[name]}")
    eg.warm_up()
    lines = []
    for case in row(settings):
        if isinstance(case, Line):
            lines.append(case)
        elif settings.match in case.name:
            try:
                lines += measure(case, settings)
            except Exception as error:
                lines.append(failure(case.name, error))
    return sorted(lines, key=lambda line: line.margin) if name in _WORST_FIRST else lines


def failure(case: str, error: Exception) -> Line:
    """Show an error without ending the run, whose other figures took long to measure."""
    error.add_note(f"in the case {case!r}")
    traceback.print_exception(error)
    return Line(case, verdict=FAILED)


def heading(settings: Settings) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in "eagerly", "numpy", "torch", "jax", "tensorflow", "tensorflow-cpu":
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return "\n".join(
        [
            f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores; "
            f"{', '.join(versions)}.",
            "A quick run: its figures and verdicts mean nothing."
            if settings.quick
            else "Times are medians ± half the interquartile range, with the engine loaded. "
            "A ratio is the peer's time over ours.",
            "",
            f"| {' | '.join(_COLUMNS)} |",
            "|---" * len(_COLUMNS) + "|",
        ]
    )


def markdown(row: str, line: Line) -> str:
    cells = attrs.astuple(line, filter=attrs.filters.exclude("margin"))
    return f"| {' | '.join([row, *cells])} |"
