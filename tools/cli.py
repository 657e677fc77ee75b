"""The `eagerly` command. A sub-command is a parser whose `run` gives the exit status."""

import argparse
from collections.abc import Sequence

import eagerly as eg

from . import demo, profile, run, serve, soak, status


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="eagerly", description=eg.__doc__)
    parser.add_argument("--version", action="version", version=f"eagerly {eg.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in demo, profile, run, serve, soak, status:
        name, text = module.__name__.rpartition(".")[2], module.__doc__
        module.configure(commands.add_parser(name, help=text, description=text))
    options = parser.parse_args(argv)
    code: int = options.run(options)
    return code
