"""A `Link` to a Ray actor. Runners and clients call it, and a thread of Ray's gives the answers."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import (
    ActorHandleNotFoundError,
    ObjectStoreFullError,
    OutOfDiskError,
    RayError,
    RayTaskError,
)

from ..._base import RLock
from .. import _messages as m
from .._errors import rebuild
from .._limits import WorkerLimits
from .._messages import Answer
from .._remote import Link, unavailable
from ._actor import Actor, Stored


class RayLink(Link):
    """Making one asks Ray for the actor, and `ready_within` waits for it."""

    def __init__(self, load: Sequence[str], options: Mapping[str, Any]) -> None:
        if not ray.is_initialized():
            raise ConnectionError("Ray was shut down")
        self.label = "ray"
        self._lock = RLock()  # guards `failure` against `_futures`
        self._calling = RLock()  # held during a call to Ray, so that `close` can wait for it
        self._futures: set[Future[Any]] = set()
        actor_class: Any = ray.remote(
            max_restarts=0,  # a new process would give old ids to new values
            max_concurrency=WorkerLimits().requests,
            concurrency_groups={"reports": 1},  # so that a busy worker still answers
        )(Actor)
        self._actor = actor_class.options(**{"scheduling_strategy": "SPREAD", **options}).remote()
        reserved = options.get("num_cpus"), options.get("memory")
        self._started = self._call(self._actor.start, load, *reserved)

    def ready_within(self, seconds: float) -> bool:
        if not wait([self._started], max(seconds, 0)).done:
            return False
        self.label, theirs = self._started.result()
        if theirs != (ours := version("eagerly")):
            raise RuntimeError(f"the worker at {self.label} has eagerly {theirs}, not {ours}")
        return True

    def send(self, request: m.AnyRequest, payload: Any = None) -> Future[Answer]:
        return self._call(self._actor.handle, request, payload, is_answer=True)

    def export(self, request: m.Get, target: Link) -> Stored | None:
        if not isinstance(target, RayLink):
            return None
        stored: Stored | m.Failed = self._call(self._actor.export, request).result()
        if isinstance(stored, m.Failed):
            raise rebuild(stored, f"the worker at {self.label}")
        return stored

    def report(self, timeout: float) -> m.Report:
        future: Future[m.Report] = self._call(self._actor.report, concurrency_group="reports")
        try:
            return future.result(timeout)
        except TimeoutError:
            text = f"the worker at {self.label} did not answer in {timeout:g} seconds"
            raise TimeoutError(text) from None

    def close(self) -> None:
        self._lose("it was removed")
        with self._calling:
            if ray.is_initialized():
                with suppress(ActorHandleNotFoundError):  # it went with an earlier connection
                    ray.kill(self._actor)

    def _call(
        self, method: Any, *args: Any, is_answer: bool = False, **options: Any
    ) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self.failure is not None:
                raise unavailable(self)
            self._futures.add(future)
        try:
            with self._calling:
                # Without a connection, Ray would start a new instance, with its own defaults.
                if self.failure is not None or not ray.is_initialized():
                    raise RayError("Ray was shut down")
                call = (method.options(**options) if options else method).remote(*args).future()
        except BaseException as error:
            self._fail(future, error)
        else:
            call.add_done_callback(partial(self._settle, future, is_answer))
        return future

    def _settle(self, future: Future[Any], is_answer: bool, call: Future[Any]) -> None:
        try:
            result = call.result()
            if is_answer and result[1] is not None:
                result = result[0], result[1].copy()  # the object store may not outlive it
        except Exception as error:
            self._fail(future, error)
        else:
            if self._claim(future):
                future.set_result(result)

    def _fail(self, future: Future[Any], error: BaseException) -> None:
        if isinstance(error, RayTaskError):
            error = error.cause
        if isinstance(error, ObjectStoreFullError | OutOfDiskError):
            error = MemoryError(f"no room for a transfer of the worker at {self.label}: {error}")
        if isinstance(error, RayError):
            self._lose(" ".join(str(error).split()).rstrip("."))
        elif self._claim(future):
            future.set_exception(error)

    def _claim(self, future: Future[Any]) -> bool:
        with self._lock:
            pending = future in self._futures
            self._futures.discard(future)
        return pending

    def _lose(self, reason: str) -> None:
        with self._lock:
            self.failure = self.failure or reason
            futures, self._futures = self._futures, set()
        for future in futures:
            future.set_exception(unavailable(self))
