"""Show a worker's health, clients, queues and memory."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import eagerly as eg


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", nargs="?", default="127.0.0.1:7070", metavar="ADDRESS")
    add("--token-file", type=Path, metavar="FILE", help="default: as for `eagerly serve`")
    add("--tls", nargs="?", const=True, metavar="CA_FILE", help="use TLS, and trust this file")
    add("--timeout", type=float, default=10.0, metavar="SECONDS")
    add("--json", action="store_true", help="print all of the report, as JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """The exit status is 0 only for a worker that takes new clients."""
    try:
        token = options.token_file and options.token_file.read_text("utf-8")
        report = eg.worker_status(
            options.address, token=token, tls=options.tls, timeout=options.timeout
        )
    except (OSError, ValueError, ImportError) as error:
        print(f"eagerly status: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=2) if options.json else _text(options.address, report))
    return int(report["health"] != "serving")


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"


def _text(address: str, report: dict[str, Any]) -> str:
    """Names come from clients, so they are quoted, which escapes what a terminal would obey."""
    limits, clients = report["limits"], report["clients"]
    lines = [
        f"{address} is {report['health']}: eagerly {report['version']}, pid {report['pid']}, "
        f"up {report['seconds']:,.0f} s",
        f"memory     {_size(report['nbytes'])} of {_size(limits['total_bytes'])}; "
        f"{_size(limits['client_bytes'])} for each client",
        f"requests   {report['requests']:,}, of which {report['failures']:,} failed",
        f"variables  {', '.join(map(repr, report['variables'])) or 'none'}",
        f"graphs     {', '.join(map(repr, report['graphs'])) or 'none'}",
        f"clients    {len(clients)} of {limits['connections']}; {report['refusals']:,} refused",
    ]
    if clients:
        lines += ["", "client  running  waiting   requests   values         memory  name"]
    lines += [
        f"{each['number']:>6}  {each['running']:>7}  {each['waiting']:>7}  {each['requests']:>9,}  "
        f"{each['values']:>7,}  {_size(each['nbytes']):>13}  {each['name']!r}"
        for each in clients
    ]
    return "\n".join(lines)
