"""Starting or joining Ray. A process has one connection to it, which its clusters share."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import ray

from ..._base import RLock

_lock = RLock()  # guards the three below
_users = 0
_address: str | None = None
_undo = ExitStack()


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """The last to leave disconnects, unless it was the app that called `ray.init`."""
    global _users, _address, _undo
    with _lock:
        if not ray.is_initialized():
            _undo.close()
            with _keeping_sigterm(), ExitStack() as stack:
                _address = address or os.environ.get("RAY_ADDRESS") or "local"
                if _address == "local":
                    _start_private(stack)
                else:
                    ray.init(_address)
                    stack.callback(ray.shutdown)
                _undo = stack.pop_all()
        elif address not in (None, "auto", _address, current := _current_address()):
            raise ValueError(
                f"this process already uses the Ray at {current}, so it cannot use {address!r}; "
                "leave the address out to share that one"
            )
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _address = None
                _undo.close()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray replaces the handler with one that exits. That is welcome only where there was none."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler not in (None, signal.SIG_DFL, signal.getsignal(signal.SIGTERM)):
            signal.signal(signal.SIGTERM, handler)


def _current_address() -> str:
    return str(ray.get_runtime_context().gcs_address)


def _start_private(stack: ExitStack) -> None:
    """Start a Ray for this user and machine alone. Ray itself asks for a token by default."""
    # Ray lets every user read its folder of logs and spilled values, so put it in a private one.
    # The usual place on macOS makes the paths of its sockets too long.
    parent = os.environ.get("RAY_TMPDIR", "/tmp" if sys.platform == "darwin" else None)
    folder = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="eg-", dir=parent, ignore_cleanup_errors=True)
    )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    stack.callback(ray.shutdown, wait_for_processes=True)
    # These are private names, so pyproject.toml admits only versions of Ray that have them.
    # `init` has no option for either. Without the first, it swaps a loopback address for one that
    # other machines reach. The second is a process that runs even with no dashboard and no usage
    # reports, only to ask cloud providers' metadata addresses where it is.
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init("local", include_dashboard=False, _temp_dir=os.path.join(folder, "ray"))
