"""The `eagerly` command. A sub-command is a parser whose `run` gives the exit status."""

import argparse
from collections.abc import Sequence

import eagerly as eg

from . import demo, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="eagerly", description=eg.__doc__)
    parser.add_argument("--version", action="version", version=f"eagerly {eg.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo.configure(commands.add_parser("demo", help=demo.__doc__, description=demo.__doc__))
    run.configure(commands.add_parser("run", help=run.__doc__, description=run.__doc__))
    options = parser.parse_args(argv)
    status: int = options.run(options)
    return status
