"""Run a worker, on which other processes compute through `eagerly.connect`."""

import argparse
import importlib
import logging
import os
import re
import ssl
import sys
from pathlib import Path

import attrs

import eagerly as eg

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+)(?:([KMGT])(?:iB)?)?", text)):
        raise ValueError(text)
    return int(match[1]) * _UNITS[match[2] or ""]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", default="127.0.0.1:7070", metavar="ADDRESS", help="HOST:PORT or unix:PATH")
    add("--token-file", type=Path, metavar="FILE", help="default: EAGERLY_TOKEN, else generated")
    add("--tls-cert", type=Path, metavar="FILE", help="PEM; needed unless on loopback")
    add("--tls-key", type=Path, metavar="FILE", help="PEM; default: in the certificate's file")
    add("--load", action="append", default=[], metavar="MODULE", help="import it, for its ops")
    add("--graph", action="append", default=[], metavar="NAME=FILE", help="offer a saved graph")
    add("--metrics", metavar="ADDRESS", help="offer Prometheus metrics on this loopback port")
    add("--log-level", default="info", choices=["debug", "info", "warning", "error"])
    limits = parser.add_argument_group("limits", "A SIZE is in bytes, or ends in K, M, G or T.")
    defaults = eg.WorkerLimits()
    for field in attrs.fields(eg.WorkerLimits):
        is_size = field.name.endswith("bytes")
        limits.add_argument(
            f"--max-{field.name.replace('_', '-')}",
            dest=field.name,
            type=size if is_size else type(field.default),
            default=getattr(defaults, field.name),
            metavar="SIZE" if is_size else "N",
            help=f"{field.metadata['help']} (default: %(default)s)",
        )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    level = options.log_level.upper()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level="WARNING")
    logging.getLogger("eagerly").setLevel(level)
    try:
        drained = _serve(options)
    except (OSError, ValueError, ImportError) as error:
        print(f"eagerly serve: {error}", file=sys.stderr)
        return 1
    if not drained:  # Python cannot safely unload while a thread is in compiled code
        logging.getLogger("eagerly.service").warning("work that was still running is abandoned")
        logging.shutdown()
        os._exit(1)
    return 0


def _serve(options: argparse.Namespace) -> bool:
    names = attrs.fields_dict(eg.WorkerLimits)
    limits = eg.WorkerLimits(**{name: getattr(options, name) for name in names})
    if options.load:
        sys.path.append(os.getcwd())
    for module in options.load:
        importlib.import_module(module)
    return eg.serve(
        options.listen,
        token=options.token_file and options.token_file.read_text("utf-8"),
        tls=_tls(options.tls_cert, options.tls_key),
        limits=limits,
        graphs=_graphs(options.graph),
        metrics=options.metrics,
        on_ready=lambda address: print(address, flush=True),
    )


def _tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise ValueError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise ValueError(f"cannot load {certificate} and its key: {error}") from None
    return context


def _graphs(pairs: list[str]) -> dict[str, eg.Graph]:
    graphs = {}
    for pair in pairs:
        name, _, file = pair.partition("=")
        if not (name and file) or name in graphs:
            raise ValueError(f"--graph takes NAME=FILE, with a name of its own, not {pair!r}")
        graphs[name] = eg.Graph.load(file)
    return graphs
