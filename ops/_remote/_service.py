"""The service's public functions. Its modules, and the libraries they need, load on first use."""

import importlib.util
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ...service._limits import WorkerLimits as WorkerLimits
from .._graphs import Graph

if TYPE_CHECKING:
    from ssl import SSLContext

    from ...service._addresses import Trust
    from ._sharing import WorkerDevice

__all__ = ["WorkerLimits", "connect", "serve", "worker_status"]

DEFAULT_ADDRESS = "127.0.0.1:7070"


def require(module: str = "msgspec", extra: str = "service") -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(f"this needs {module}: pip install 'eagerly[{extra}]'")


def connect(
    address: str = DEFAULT_ADDRESS,
    /,
    *,
    token: str | None = None,
    tls: "Trust" = None,
    timeout: float = 10.0,
) -> "WorkerDevice":
    """A device for the worker at `address`: `HOST:PORT` or `unix:PATH`.

    Raises `PermissionError` for a wrong token, and `ConnectionError` for any other refusal.

    Args:
        token: By default `EAGERLY_TOKEN`; or for a worker on this machine, the generated one.
        tls: True to verify the worker by the system's authorities, or a file of certificates to
            verify it by, or an `ssl.SSLContext`. By default True, unless the address is loopback.
        timeout: Seconds of silence after which the worker counts as lost. One that is computing
            is not silent.
    """
    require()
    from ...service._client import SocketLink
    from ._sharing import WorkerDevice

    return WorkerDevice(SocketLink(address, token, tls, timeout, wants_report=False))


def worker_status(
    address: str = DEFAULT_ADDRESS,
    /,
    *,
    token: str | None = None,
    tls: "Trust" = None,
    timeout: float = 10.0,
) -> dict[str, Any]:
    """A worker's health, clients, queues and memory, as plain data. Arguments are `connect`'s."""
    require()
    from ...service._client import SocketLink

    link = SocketLink(address, token, tls, timeout, wants_report=True)
    link.close()
    return link.greeting.as_dict()  # type: ignore[union-attr]


def serve(
    address: str = DEFAULT_ADDRESS,
    /,
    *,
    token: str | None = None,
    tls: "SSLContext | None" = None,
    limits: WorkerLimits | None = None,
    graphs: Mapping[str, Graph] | None = None,
    metrics: str | None = None,
    on_ready: Callable[[str], object] = lambda address: None,
) -> bool:
    """Be a worker until SIGTERM or Ctrl-C, then drain. Call it on the main thread.

    Returns whether all work ended; otherwise some still runs, on daemon threads.

    Args:
        token: By default `EAGERLY_TOKEN`, or else one that is generated into `~/.eagerly/token`.
        tls: A server's context. Any address but loopback or a Unix socket needs one.
        graphs: For any client to call, by name.
        metrics: A loopback address on which to offer Prometheus metrics.
        on_ready: Is given the address, with the real port, once clients can connect.
    """
    require()
    import trio

    from ...service import _addresses, _server, _tokens
    from ...service._worker import Worker
    from ._offers import GraphOffer

    where = _addresses.Address.parse(address)
    _addresses.check_server_tls(where, tls)
    token, file = _tokens.for_server(token)
    if file is not None:
        _server.logger.info("the token is in %s", file)
    worker = Worker(limits, {name: GraphOffer(graph) for name, graph in (graphs or {}).items()})
    with ExitStack() as stack:
        if metrics is not None:
            require("prometheus_client", "metrics")
            from ...service._metrics import exposed

            bound = stack.enter_context(exposed(worker, _addresses.Address.parse(metrics)))
            _server.logger.info("metrics are at http://%s/metrics", bound)
        trio.run(_server.Server(worker, token, tls).run, where, on_ready)
    return not worker.counts["running"]
