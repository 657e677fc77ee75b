"""Workers on many hosts, as Ray actors. Ray is imported when the first `Cluster` is made."""

import atexit
import operator
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from .._api import _lifecycle
from .._base import ClosedError, RLock
from .._ir import Device
from ._remote import require

if TYPE_CHECKING:
    from ..service.ray._link import RayLink
    from ._remote._sharing import WorkerDevice

__all__ = ["Cluster"]

# Ray's other options would restart an actor, share it, or let it outlive its client.
_OPTIONS = (
    "label_selector",
    "memory",
    "num_cpus",
    "resources",
    "runtime_env",
    "scheduling_strategy",
)


class Cluster:
    """Workers that this process owns. Leaving `with` closes it, and does not wait for pending ops.

    Args:
        workers: How many to start with.
        address: Of an existing Ray cluster, or "auto" to find one. By default the Ray that this
            process already uses, else that of `RAY_ADDRESS`, else a new one on this machine.
        load: Modules that each worker imports, for their ops.
        timeout, options: As for `add`, for which they become the defaults.
    """

    def __init__(
        self,
        workers: int = 1,
        *,
        address: str | None = None,
        load: Sequence[str] = (),
        timeout: float = 60.0,
        **options: Any,
    ) -> None:
        if operator.index(workers) < 0:
            raise ValueError(f"a cluster cannot have {workers} workers")
        if isinstance(load, str):
            raise TypeError(f"load takes a list of modules, not {load!r}")
        _check(timeout, options)
        require("ray", "cluster")
        require("msgspec", "cluster")
        from ..service.ray._runtime import connected

        self._load, self._timeout, self._options = tuple(load), timeout, options
        self._lock = RLock()  # guards the three below
        self._links: set[RayLink] = set()  # with those that are starting
        self._workers: dict[WorkerDevice, RayLink] = {}
        self._closed = False
        self._pid, self._ray = os.getpid(), ExitStack()
        self._ray.enter_context(connected(address))
        atexit.register(self._at_exit)
        try:
            self._start(workers, timeout, options)
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> "tuple[WorkerDevice, ...]":
        """Their devices, oldest first. A dead one stays until it is removed."""
        with self._lock:
            return tuple(self._workers)

    def add(self, *, timeout: float | None = None, **options: Any) -> "WorkerDevice":
        """Start one more worker, and give its device.

        Args:
            timeout: Seconds to wait for Ray to find it a place and start it.
            options: Ray's `num_cpus`, `memory`, `resources`, `label_selector`, `runtime_env` and
                `scheduling_strategy`. The first two also limit its threads and its tensors.
        """
        timeout = self._timeout if timeout is None else timeout
        _check(timeout, options)
        self._check_process()
        return self._start(1, timeout, {**self._options, **options})[0]

    def remove(self, worker: Device, /) -> None:
        """Stop a worker. Its tensors are lost, and ops that are still pending there fail."""
        self._check_process()
        with self._lock:
            device = self._find(worker)
            device.close()
            self._links.remove(self._workers.pop(device))

    def alive(self, worker: Device, /, timeout: float = 10.0) -> bool:
        """Whether it answers in time, which a busy one does. One that was removed does not."""
        from ._remote._sharing import WorkerDevice

        if isinstance(worker, WorkerDevice) and worker.link.failure is not None:
            return False
        try:
            self.status(worker, timeout)
        except (ConnectionError, TimeoutError):
            return False
        return True

    def status(self, worker: Device, /, timeout: float = 10.0) -> dict[str, Any]:
        """A worker's process id, queues and memory, as `worker_status` gives them."""
        self._check_process()
        with self._lock:
            link = self._workers[self._find(worker)]
        return link.report(timeout).as_dict()

    def close(self) -> None:
        """Stop every worker, and Ray too if it was started for them."""
        if os.getpid() != self._pid:
            return
        atexit.unregister(self._at_exit)
        with self._lock, self._ray:
            self._closed = True
            for device in self._workers:
                device.close()
            for link in self._links.difference(self._workers.values()):
                link.close()
            self._workers.clear()
            self._links.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "<closed cluster>" if self._closed else f"<cluster of {list(self.workers)}>"

    def _find(self, worker: Device) -> "WorkerDevice":
        for device in self._workers:
            if device == worker:
                return device
        raise ValueError(f"{worker!r} is not among this cluster's workers, {list(self._workers)}")

    def _start(self, count: int, timeout: float, options: dict[str, Any]) -> "list[WorkerDevice]":
        from ..service.ray._link import RayLink
        from ._remote._sharing import WorkerDevice

        links: list[RayLink] = []
        deadline = time.monotonic() + timeout
        try:
            with self._lock:
                self._check_open()
                for _ in range(count):
                    links.append(RayLink(self._load, options))
                self._links.update(links)
            late = (link for link in links if not link.ready_within(deadline - time.monotonic()))
            if next(late, None) is not None:
                raise TimeoutError(
                    f"Ray started no worker in {timeout:g} seconds; "
                    f"it may have no node with room for {options or 'one'}"
                )
            with self._lock:
                self._check_open()
                started = {WorkerDevice(link): link for link in links}
                self._workers.update(started)
        except BaseException:
            with self._lock:
                self._links.difference_update(links)
                for link in links:
                    link.close()
            raise
        return list(started)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:  # Ray's threads are gone, so a call to it would hang
            raise ConnectionError("the cluster belongs to the parent process")

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the cluster is closed")

    def _at_exit(self) -> None:
        """Ray's own hook comes before ours, so it would end the workers under queued work."""
        try:
            _lifecycle.finish_work()
        finally:
            self.close()


def _check(timeout: float, options: dict[str, Any]) -> None:
    if not 0 < timeout <= 1e6:
        raise ValueError(f"the timeout must be above 0 and at most 1e6 seconds, not {timeout}")
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"a worker has no option {min(unknown)!r}; it has {', '.join(_OPTIONS)}")
