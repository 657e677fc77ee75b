"""What a worker allows its clients."""

from typing import Any

import attrs

from .._base import usable_memory

MAX_HEADER = 4 << 20
"""Bytes in a message besides its array."""

MAX_INLINE = 256
"""Bytes in an array that costs less to send with each use than to store and free."""

MAX_PROGRAMS, MAX_PROGRAM_STEPS = 256, 1 << 16
"""What a worker remembers for each client."""

MAX_OP_BYTES, MAX_OPERANDS = 4096, 1 << 15
"""For one step. Caches that all clients share keep its attributes and its operands' specs."""

MAX_IDS = 1 << 17
"""In one list of a request."""

MAX_VARIABLES = 4096


def _most_of_memory() -> int:
    return usable_memory() * 3 // 4


def _check(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    """Limits are sent to each client, so one that cannot travel would refuse them all."""
    if type(value) not in (int, field.type):
        kind = "an int" if field.type is int else "a float"
        raise TypeError(f"the limit {field.name} must be {kind}, not {value!r}")
    if not value > 0 or (type(value) is int and value >= 2**63):
        raise ValueError(f"the limit {field.name} must be above 0 and below 2**63, not {value}")


def _limit(default: Any, text: str) -> Any:
    return attrs.field(default=default, validator=_check, metadata={"help": text})


@attrs.frozen(kw_only=True)
class WorkerLimits:
    """A worker's limits. Each is also an option of `eagerly serve`."""

    message_bytes: int = _limit(1 << 30, "the largest array that a client may send")
    client_bytes: int = _limit(4 << 30, "memory for one client's tensors and running batches")
    total_bytes: int = _limit(attrs.Factory(_most_of_memory), "the same for all clients together")
    connections: int = _limit(256, "clients at once")
    requests: int = _limit(32, "requests of one client at once; its others wait")
    handshake_seconds: float = _limit(5.0, "time for TLS and the token")
    keep_alive_seconds: float = _limit(60.0, "silence after which a client is dropped")
    drain_seconds: float = _limit(30.0, "time for clients to finish after SIGTERM")
