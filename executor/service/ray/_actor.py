"""A worker as a Ray actor, with one session. Ray's threads run this, several at once."""

import importlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import ray

from ... import cpu
from .. import _messages as m
from .._errors import describe
from .._limits import WorkerLimits
from .._messages import Answer
from .._worker import Worker


class Stored(NamedTuple):
    """A payload in the object store. Ray fetches a bare reference itself, but not one in here."""

    reference: Any
    source: str  # the label of the worker that put it there, with which it is lost


class Actor:
    def start(self, load: Sequence[str], cpus: float | None, memory: int | None) -> tuple[str, str]:
        """Gives its label and version. Unlike those of `__init__`, its errors keep their class."""
        for module in load:
            importlib.import_module(module)
        if cpus:
            cpu.set_num_threads(max(int(cpus), 1))
        nbytes = int(memory or WorkerLimits().total_bytes)
        self._worker = Worker(WorkerLimits(client_bytes=nbytes, total_bytes=nbytes))
        self._session = self._worker.open()
        self._label = f"ray/{ray.util.get_node_ip_address()}/{os.getpid()}"
        return self._label, self.report().version

    def handle(self, request: m.AnyRequest, payload: Stored | m.Payload) -> Answer:
        if isinstance(payload, Stored):
            try:
                payload = ray.get(payload.reference)
            except ray.exceptions.ObjectLostError as error:
                text = f"the worker at {payload.source} is unavailable: {error}"  # type: ignore[union-attr]
                self._session.handle(m.Free(free=request.free))  # the client takes these as freed
                return describe(ConnectionError(text)), None
        if isinstance(payload, np.ndarray):
            if isinstance(room := self._session.admit(request, payload.nbytes), m.Failed):
                return room, None
            # A value that stayed in the object store would pin room that transfers need.
            payload = payload.copy()
            del room
        return self._session.handle(request, payload)  # type: ignore[arg-type]

    def export(self, request: m.Get) -> Stored | m.Failed:
        """Returning the payload would not do: Ray sends small results by way of the caller."""
        reply, payload = self._session.handle(request)
        return reply if isinstance(reply, m.Failed) else Stored(ray.put(payload), self._label)

    def report(self) -> m.Report:
        return self._worker.report()
