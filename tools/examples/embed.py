"""Embed each line of a text file with all-MiniLM-L6-v2, and save one row for each line as .npy.

One trio task tokenises ahead while two others each keep an executor computing.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeAlias

import numpy as np
import trio
from numpy.typing import NDArray
from tqdm import tqdm

import eagerly as eg
import minilm

EXECUTORS = 2
WINDOW_LINES = 1024  # held in memory at once, and sorted by length so that little is padding
BATCH_TOKENS = 1024  # padding included

Save: TypeAlias = Callable[[Sequence[int], NDArray[Any]], None]


class Batch(NamedTuple):
    rows: Sequence[int]  # line numbers, from 0
    ids: NDArray[np.int64]
    mask: NDArray[np.float32]


def batches(model: minilm.Model, lines: Iterator[str]) -> Iterator[Batch]:
    first = 0
    while window := list(islice(lines, WINDOW_LINES)):
        tokens = [model.tokenizer.encode(line).ids for line in window]
        longest_first = sorted(range(len(window)), key=lambda index: -len(tokens[index]))
        while longest_first:
            count = max(BATCH_TOKENS // len(tokens[longest_first[0]]), 1)
            chosen, longest_first = longest_first[:count], longest_first[count:]
            yield Batch([first + i for i in chosen], *minilm.pad([tokens[i] for i in chosen]))
        first += len(window)


async def embed(model: minilm.Model, lines: Iterator[str], save: Save) -> None:
    weights = {name: eg.asarray(array, copy=False) for name, array in model.weights.items()}
    send, receive = trio.open_memory_channel[Batch](EXECUTORS)

    async def tokenise() -> None:
        source = batches(model, lines)
        async with send:
            while batch := await trio.to_thread.run_sync(lambda: next(source, None)):
                await send.send(batch)

    async def compute(name: str) -> None:
        # One batch at a time already bounds memory, and a full queue would block the event loop.
        async with eg.Executor(name, in_flight_limit=None, in_flight_bytes=None):
            async for rows, ids, mask in receive:
                pending = minilm.forward(
                    eg, model.config, weights, eg.asarray(ids), eg.asarray(mask)
                )
                save(rows, await pending)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tokenise)
        for index in range(EXECUTORS):
            nursery.start_soon(compute, f"embed-{index}")


@contextmanager
def npy_rows(path: Path, count: int, width: int) -> Iterator[Save]:
    """Write a matrix's rows in any order. `path` appears only when the block has succeeded."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file, tqdm(total=count, unit=" lines") as progress:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()

            def save(rows: Sequence[int], vectors: NDArray[Any]) -> None:
                for row, vector in zip(rows, vectors.astype("<f4"), strict=True):
                    file.seek(start + row * vector.nbytes)
                    file.write(vector.tobytes())
                progress.update(len(rows))

            yield save
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def count_lines(file: TextIO) -> int:
    """Read `file` once and rewind it, so that a bad one is refused before any work is done."""
    count = 0
    for count, line in enumerate(file, 1):
        if "\0" in line:
            raise UnicodeError(f"line {count} holds a NUL character")
    file.seek(0)
    return count


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="default: TEXT_FILE, ending in .npy")
    parser.add_argument("--encoding", help="default: UTF-8")
    parser.add_argument("--model", default=minilm.NAME, help="a folder with the model's files")
    options = parser.parse_args(argv)
    source: Path = options.text_file
    try:
        with source.open(encoding=options.encoding or "utf-8-sig") as file:
            output = options.output or source.with_suffix(".npy")
            if output.is_dir() or (output.exists() and output.samefile(source)):
                sys.exit(f"error: cannot write over {output}; name another file with --output")
            count = count_lines(file)
            if not count:
                sys.exit(f"error: {source} is empty")
            model = minilm.load(options.model)
            with npy_rows(output, count, model.config.width) as save:
                # Lines appended since the count have no row.
                trio.run(embed, model, islice(file, count), save)
    except UnicodeError as error:
        sys.exit(
            f"error: {source} is not {options.encoding or 'UTF-8'} text ({error}); "
            "name its encoding, as in --encoding utf-16 or --encoding cp1252"
        )
    except (OSError, LookupError) as error:
        sys.exit(f"error: {error}")
    print(f"Saved {count:,} x {model.config.width} embeddings to {output}")


if __name__ == "__main__":
    main()
