"""Run a saved graph on .npy files, and write each result as one."""

import argparse
import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np

import eagerly as eg


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graph", type=Path, metavar="GRAPH", help="a file from Graph.save")
    parser.add_argument(
        "inputs", type=Path, nargs="*", metavar="INPUT.npy", help="one for each argument, in order"
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path(), metavar="FOLDER", help="(default: .)"
    )
    parser.add_argument("--force", action="store_true", help="replace results of an earlier run")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    try:
        _run(options.graph, options.inputs, options.output, options.force)
    except Exception as error:  # an op may raise anything
        notes = getattr(error, "__notes__", [])
        print(f"eagerly run: {error}", *notes, sep="\n  ", file=sys.stderr)
        return 1
    return 0


def _run(path: Path, inputs: list[Path], folder: Path, force: bool) -> None:
    graph = eg.Graph.load(path)
    if len(inputs) != len(graph.arguments):
        wanted = ", ".join(f"{name}: {spec}" for name, spec in graph.arguments.items())
        raise ValueError(f"{path} takes ({wanted}), and {len(inputs)} files were given")
    targets = [folder / f"{name}.npy" for name in _file_names(graph)]
    for target in filter(Path.exists, targets):
        if any(target.samefile(source) for source in (path, *inputs)):
            raise ValueError(f"{target} is an input; choose another folder with --output")
        if not force:
            raise ValueError(f"{target} exists; pass --force, or another folder with --output")
    results = graph(*map(_read, inputs))
    if isinstance(results, eg.Tensor):
        results = (results,)
    arrays = [x.numpy() for x in (results.values() if isinstance(results, dict) else results)]
    eg.sync()  # a step that no result depends on may have failed
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".eagerly-", dir=folder) as staging:
        staged = [Path(staging, target.name) for target in targets]
        for target, path, array in zip(targets, staged, arrays, strict=True):
            try:
                _write(path, array)
            except OSError as error:
                raise OSError(f"cannot write {target}: {error.strerror}") from None
        # Only now, so that a full disk leaves all the results of an earlier run.
        for target, path, array in zip(targets, staged, arrays, strict=True):
            path.replace(target)
            print(f"{target}: {array.dtype}{list(array.shape)}")


def _write(path: Path, array: np.ndarray[Any, Any]) -> None:
    with path.open("wb") as file:
        # Given a real file, NumPy writes by itself, and misses an error on closing it.
        np.lib.format.write_array(SimpleNamespace(write=file.write), array, allow_pickle=False)
        file.flush()
        os.fsync(file.fileno())


def _file_names(graph: eg.Graph) -> list[str]:
    """The outputs' names, made so that none leaves the folder or meets another."""
    names = [re.sub(r"[^\w-]", "_", name)[:100] for name in graph.output_names]
    if names and all(names) and len({name.casefold() for name in names}) == len(names):
        return names
    return [f"output_{index}" for index in range(len(graph.outputs))]


def _read(path: Path) -> eg.Tensor:
    with path.open("rb") as file:
        try:
            tensor = eg.asarray(np.lib.format.read_array(file, allow_pickle=False))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is no .npy file of numbers: {error}") from None
        if file.read(1):
            raise ValueError(f"{path} goes on after its array: it holds several, or is damaged")
    return tensor
