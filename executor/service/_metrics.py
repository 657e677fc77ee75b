"""A worker's report as Prometheus metrics. No label holds a client's text."""

from collections.abc import Iterator
from contextlib import contextmanager

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ._addresses import Address
from ._worker import Worker


class _Reports(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        report = self._worker.report()
        clients = report.clients
        for name, text, value in (
            ("draining", "1 after SIGTERM", report.health == "draining"),
            ("clients", "Connected clients", len(clients)),
            ("values", "Values held for clients", sum(each.values for each in clients)),
            ("memory_bytes", "Memory that counts against the limits", report.nbytes),
            ("batches_running", "Long batches that run", sum(each.running for each in clients)),
            ("batches_waiting", "Long batches that wait", sum(each.waiting for each in clients)),
        ):
            yield GaugeMetricFamily(f"eagerly_{name}", text, value)
        for name, text, value in (
            ("requests", "Requests answered", report.requests),
            ("failures", "Requests that failed", report.failures),
            ("refusals", "Connections refused or ended for a fault", report.refusals),
        ):
            yield CounterMetricFamily(f"eagerly_{name}", text, value)


@contextmanager
def exposed(worker: Worker, address: Address) -> Iterator[Address]:
    if address.path or not address.is_local:
        raise ValueError(f"metrics need no token, so they take a loopback port, not {address}")
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Reports(worker))
    prometheus_client.ProcessCollector(registry=registry)
    with address.binding():
        server, _ = prometheus_client.start_http_server(address.port, address.target, registry)
    try:
        yield Address(address.host, server.server_port)
    finally:
        server.shutdown()
        server.server_close()
