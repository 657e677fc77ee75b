"""Run a Python script, and record what its executors do."""

import argparse
import atexit
import os
import sys
import types
from contextlib import suppress
from pathlib import Path

import eagerly as eg


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=_output,
        action="append",
        metavar="FILE",
        help="a .html page or a .json trace for Perfetto; may be repeated (default: profile.html)",
    )
    parser.add_argument(
        "--max-spans",
        type=_count,
        default=200_000,
        metavar="N",
        help="how many ops, functions and waits to keep (default: %(default)s)",
    )
    parser.add_argument("script", type=_script)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    parser.set_defaults(run=run)


def _output(text: str) -> Path:
    path = Path(text).absolute()  # the script may change directory
    if path.suffix.lower() not in (".html", ".json"):
        raise argparse.ArgumentTypeError(f"{text} must end in .html or .json")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def _script(text: str) -> str:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return text


def run(options: argparse.Namespace) -> int:
    """Run the script as Python would. The profile is saved as the process exits."""
    outputs = options.output or [_output("profile.html")]
    script = Path(options.script).absolute()
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(script)
    sys.argv = [options.script, *options.arguments]
    sys.path[0] = str(script.resolve().parent)
    profile = eg.profile(max_spans=options.max_spans).__enter__()
    atexit.register(_finish, profile, outputs, os.getpid())  # after its threads and its own hooks
    exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(module))
    return 0


def _finish(profile: eg.Profile, outputs: list[Path], pid: int) -> None:
    if os.getpid() != pid:
        return
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        # A deadlock here is a coroutine node whose loop will never run again.
        with suppress(eg.DeadlockError, KeyboardInterrupt):
            profile.wait()
    profile.__exit__()
    print(profile.summary(), file=sys.stderr)
    for path in outputs:
        profile.save(path)
        print(f"saved {path}", file=sys.stderr)
