"""Where the benchmarks and the tests may start Ray."""

import socket

HOW = "run it under tools/loopback-only"


def has_only_loopback() -> bool:
    """With its own defaults Ray probes outside addresses, so it must have no way to reach them."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]
