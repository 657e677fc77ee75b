"""Serve all-MiniLM-L6-v2 from one worker to several client processes, one for each text file.

    python embed_served.py export minilm.graph
    eagerly serve --graph minilm=minilm.graph
    python embed_served.py embed a.txt b.txt c.txt

Only the worker computes. Clients send token ids, and save one row for each line beside the file.
"""

import argparse
import multiprocessing
import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import eagerly as eg
import embed
import minilm

AHEAD = 2  # batches that are submitted before the first is read, so tokenising overlaps


def export(model: minilm.Model, path: Path) -> None:
    """One graph, with the weights in it, for batches of any number and length of sentences."""
    weights = {name: eg.asarray(array, copy=False) for name, array in model.weights.items()}

    def encode(ids: eg.Tensor, mask: eg.Tensor) -> eg.Tensor:
        return eg.asarray(minilm.forward(eg, model.config, weights, ids, mask))

    specs = (eg.TensorSpec((None, None), dtype) for dtype in (eg.int64, eg.float32))
    eg.function(encode).trace(*specs).save(path)


def embed_file(address: str, model_name: str, source: Path) -> str:
    model, output = minilm.load(model_name), source.with_name(f"{source.name}.npy")
    with source.open(encoding="utf-8-sig") as file, eg.connect(address) as worker:
        try:
            count = embed.count_lines(file)
        except UnicodeError as error:
            raise UnicodeError(f"{source} is not UTF-8 text ({error})") from None
        encode = worker.graph("minilm")
        pending: deque[tuple[Sequence[int], eg.Tensor]] = deque()
        with embed.npy_rows(output, count, model.config.width) as save:

            def save_all_but(ahead: int) -> None:
                while len(pending) > ahead:
                    rows, vectors = pending.popleft()
                    save(rows, vectors.numpy())

            for rows, ids, mask in embed.batches(model, islice(file, count)):
                pending.append((rows, encode(ids, mask)))
                save_all_but(AHEAD)
            save_all_but(0)
    return f"Saved {count:,} x {model.config.width} embeddings to {output}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=minilm.NAME, help="a folder with the model's files")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("export").add_argument("graph_file", type=Path)
    clients = commands.add_parser("embed")
    clients.add_argument("text_files", type=Path, nargs="+", help="in UTF-8")
    clients.add_argument("--worker", default="127.0.0.1:7070", metavar="ADDRESS")
    options = parser.parse_args(argv)
    try:
        if options.command == "export":
            export(minilm.load(options.model), options.graph_file)
            return
        files = list(dict.fromkeys(options.text_files))
        with ProcessPoolExecutor(min(len(files), 8), multiprocessing.get_context("spawn")) as pool:
            for line in pool.map(partial(embed_file, options.worker, options.model), files):
                print(line)
    except (OSError, LookupError, UnicodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
