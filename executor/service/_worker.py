"""The worker: requests in, replies out. It knows no transport, and starts no thread.

A transport opens a `Session` for each client, and calls it from as many threads as it likes.
"""

import itertools
import os
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.metadata import version
from typing import Any, Protocol

import numpy as np

from .. import cpu
from .._api import Executor
from .._base import in_default_mode, quiet
from .._devices import check_size, decode_dtype
from .._ir import Array, Body, Spec, spec_like, spec_of
from . import _messages as m
from ._errors import describe
from ._ledger import Charge, Held, Ledger, peak_bytes
from ._limits import MAX_INLINE, MAX_PROGRAM_STEPS, MAX_PROGRAMS, WorkerLimits
from ._messages import Answer
from ._scripts import ClientGraph, arrays_in
from ._variables import Variables

_QUICK_NS = 1e6  # shorter work needs no compute slot, and is not worth a thread
_QUICK_INPUTS = 4096
_MIN_COMPUTE_SLOTS = 4


class Offer(Protocol):
    """A graph that any client may call. Its arguments and results are in C order."""

    def describe(self) -> m.Described: ...
    def bind(self, specs: Sequence[Spec]) -> tuple[Body, list[Spec]]: ...
    def __call__(self, arrays: Sequence[Array], executor: Executor) -> list[Array]: ...


class Worker:
    def __init__(
        self, limits: WorkerLimits | None = None, graphs: Mapping[str, Offer] | None = None
    ) -> None:
        self.limits, self.graphs = limits or WorkerLimits(), dict(graphs or {})
        self.ledger = Ledger("the worker", self.limits.total_bytes)
        shared = Ledger("the shared variables", self.limits.client_bytes, self.ledger)
        self.variables = Variables(shared)
        self.sessions: dict[int, Session] = {}
        self.draining = False
        self.lock = threading.Lock()  # guards `counts`, here and in sessions, and their graphs
        self.counts: Counter[str] = Counter()
        self._numbers, self._started = itertools.count(1), time.monotonic()
        self._version = version("eagerly")

    def open(self, name: str = "") -> "Session":
        session = Session(self, next(self._numbers), name)
        self.sessions[session.number] = session
        return session

    def count(self, what: str, change: int = 1, session: "Session | None" = None) -> None:
        with self.lock:
            self.counts[what] += change
            if session is not None:
                session.counts[what] += change

    def report(self) -> m.Report:
        return m.Report(
            "draining" if self.draining else "serving",
            self._version,
            os.getpid(),
            time.monotonic() - self._started,
            self.ledger.used,
            self.counts["requests"],
            self.counts["failures"],
            self.counts["refusals"],
            [session.report() for session in self.sessions.copy().values()],
            sorted(self.variables.values.copy()),
            sorted(self.graphs),
            self.limits,
        )


class _WouldBlockError(Exception):
    pass


class Session:
    """One client's values and programs, which no other can name."""

    def __init__(self, worker: Worker, number: int, name: str) -> None:
        self._worker, self.number, self.name = worker, number, name
        self._ledger = Ledger("this client", worker.limits.client_bytes, worker.ledger)
        self._values: dict[int, Held] = {}
        self._graphs: OrderedDict[int, ClientGraph] = OrderedDict()
        self._ids, self._started, self._closed = itertools.count(1), time.monotonic(), False
        # The system shares the cores among threads, so each client gets equally many.
        self._compute_slots = threading.Semaphore(max(cpu.num_threads(), _MIN_COMPUTE_SLOTS))
        self._calls: set[Executor] = set()  # one for each call of a graph that is under way
        self.counts: Counter[str] = Counter()

    def admit(self, request: m.AnyRequest, nbytes: int) -> Charge | m.Failed:
        """Find room for a payload before it is received. The room lasts until it is dropped."""
        self._free(request)
        try:
            return self._ledger.reserve(nbytes)
        except MemoryError as error:
            self._worker.count("requests", 1, self)
            return self._failed(error)

    def handle(self, request: m.AnyRequest, payload: m.Payload = None) -> Answer:
        """Carry out a request. It may block, and never raises. It keeps the payload uncopied."""
        answer = self._answer(request, payload, may_block=True)
        assert answer is not None
        return answer

    def handle_nowait(self, request: m.AnyRequest) -> Answer | None:
        """`handle`, or None, with nothing done, if that might take long."""
        return self._answer(request, None, may_block=False)

    def close(self) -> None:
        """Free everything. Batches that have not started never will, and loops stop."""
        self._closed = True
        for executor in self._calls.copy():
            executor._abandon()
        self._worker.sessions.pop(self.number, None)
        self._values.clear()
        with self._worker.lock:
            self._graphs.clear()
        cpu.release_memory()

    def report(self) -> m.ClientReport:
        counts = [self.counts[what] for what in ("running", "waiting", "requests")]
        seconds, nbytes = time.monotonic() - self._started, self._ledger.used
        return m.ClientReport(self.number, self.name, seconds, len(self._values), nbytes, *counts)

    def _answer(self, request: m.AnyRequest, payload: m.Payload, may_block: bool) -> Answer | None:
        self._free(request)
        try:
            answer = quiet().run(in_default_mode, self._dispatch, request, payload, may_block)
        except _WouldBlockError:
            return None
        except BaseException as error:  # an operator's op may raise anything
            answer = self._failed(error), None
        self._worker.count("requests", 1, self)
        return answer

    def _failed(self, error: BaseException) -> m.Failed:
        self._worker.count("failures")
        return describe(error)

    def _free(self, request: m.AnyRequest) -> None:
        for key in request.free:
            self._values.pop(key, None)

    def _dispatch(self, request: m.AnyRequest, payload: m.Payload, may_block: bool) -> Answer:
        match request:
            case m.Run():
                return self._run(request, may_block), None
            case m.Get():
                return self._get(request, may_block)
            case m.Put():
                return self._put(request, payload), None
            case m.Free():
                return m.Done(), None
            case _ if not may_block:
                raise _WouldBlockError
            case m.UseVariable():
                return self._use_variable(request), None
            case m.DescribeGraph():
                return self._describe_graph(request), None
            case m.CallGraph():
                return self._call_graph(request), None

    def _operand(self, operand: m.Operand) -> Held:
        if isinstance(operand, m.Inline):
            inline = _unpacked(operand)
            if not operand.data:
                self._checked(inline.spec)
            return inline
        held = self._values.get(operand)
        if held is None:
            raise KeyError(f"this client has no value {operand}")
        return held

    def _checked(self, spec: Spec) -> Spec:
        if not spec.size or spec.nbytes > self._ledger.limit:
            try:
                check_size(spec, self._ledger.limit)
            except ValueError as error:
                raise MemoryError(str(error)) from None
        return spec

    def _keep(self, arrays: Sequence[Array]) -> m.Done:
        made = {next(self._ids): self._ledger.hold(array) for array in arrays}
        self._values.update(made)
        if self._closed:
            self._values.clear()
        last = arrays[-1].tobytes() if arrays and arrays[-1].nbytes <= MAX_INLINE else None
        return m.Done(list(made), [array.shape for array in arrays], last)

    def _put(self, request: m.Put, payload: m.Payload) -> m.Done:
        array = m.array_of(b"" if payload is None else payload, request.dtype, request.shape)
        _reserved = self._ledger.reserve(self._checked(spec_like(array)).nbytes or 1)
        return self._keep([array])

    def _get(self, request: m.Get, may_block: bool) -> Answer:
        array, spec, charge = self._operand(request.value)
        if not spec.contiguous:
            if not may_block and spec.nbytes > _QUICK_NS / 4:
                raise _WouldBlockError
            charge = self._ledger.reserve(spec.nbytes)
        payload = m.payload_of(array).view(_Counted)
        payload.charge = charge
        return m.Done(shapes=[spec.shape]), payload

    def _run(self, request: m.Run, may_block: bool) -> m.Reply:
        if not may_block and (request.script is not None or len(request.inputs) > _QUICK_INPUTS):
            raise _WouldBlockError
        graph = self._graph_for(request)
        if graph is None:
            return m.Forgotten()
        inputs = list(map(self._operand, request.inputs))
        arrays, specs = [x.array for x in inputs], tuple([x.spec for x in inputs])
        bound = graph.bind(specs) if may_block else graph.bound_already(specs)
        if bound is None or not (may_block or max(bound.cost, graph.last_ns / 4) < _QUICK_NS):
            raise _WouldBlockError
        with self._compute_slot(bound.cost) as threads:
            if bound.program is None or request.errstate:
                errstate: Any = request.errstate or {}
                with np.errstate(**errstate):
                    return self._keep(arrays_in(graph.run_stepwise(arrays, self._ledger)))
            _reserved, start = self._ledger.reserve(bound.nbytes), time.perf_counter_ns()
            try:
                return self._keep(arrays_in(cpu.run(bound.program, arrays, threads)[0]))
            finally:
                graph.last_ns = time.perf_counter_ns() - start

    def _graph_for(self, request: m.Run) -> ClientGraph | None:
        graphs, key = self._graphs, request.program
        new = None if request.script is None else ClientGraph(request.script, self._ledger.limit)
        with self._worker.lock:
            if new is not None:
                graphs[key] = new
            if key not in graphs:
                return None
            graphs.move_to_end(key)
            if new is not None:
                self._forget_oldest_graphs()
            return new or graphs[key]

    def _forget_oldest_graphs(self) -> None:
        graphs = self._graphs
        steps = sum(graph.size for graph in graphs.values())
        while len(graphs) > MAX_PROGRAMS or (steps > MAX_PROGRAM_STEPS and graphs):
            steps -= graphs.popitem(last=False)[1].size

    @contextmanager
    def _compute_slot(self, cost: float) -> Iterator[int]:
        """Wait until this client may compute. Gives the number of threads to use."""
        if cost < _QUICK_NS:
            yield max(cpu.num_threads() - self._worker.counts["running"], 1)
            return
        count = self._worker.count
        count("waiting", 1, self)
        with self._compute_slots:
            count("waiting", -1, self)
            if self._closed:
                raise ConnectionError("the client has gone")
            threads = max(cpu.num_threads() - self._worker.counts["running"], 1)
            count("running", 1, self)
            try:
                yield threads
            finally:
                count("running", -1, self)

    def _use_variable(self, request: m.UseVariable) -> m.Reply:
        variables, name = self._worker.variables, request.name
        operand = None if request.operand is None else self._operand(request.operand)
        if request.action == "open":
            return m.Described(_plain([variables.open(name, operand)]))
        if request.action == "delete":
            variables.delete(name)
            return m.Done()
        # Reserved first, so that a write cannot be made and then fail for lack of memory.
        _reserved = self._ledger.reserve(variables.read(name).spec.nbytes or 1)
        if request.action == "read":
            return self._keep([variables.read(name).array])
        if operand is None:
            raise TypeError(f"{request.action} needs an operand")
        return self._keep([variables.write(name, request.action, operand).array])

    def _offer(self, name: str) -> Offer:
        graphs = self._worker.graphs
        if name not in graphs:
            raise KeyError(f"the worker has no graph {name!r}; it has {sorted(graphs)}")
        return graphs[name]

    def _describe_graph(self, request: m.DescribeGraph) -> m.Described:
        offer = self._offer(request.name)
        if request.inputs is None:
            return offer.describe()
        specs = [self._checked(spec_of(shape, decode_dtype(x))) for x, shape in request.inputs]
        return m.Described(_plain(offer.bind(specs)[1]))

    def _call_graph(self, request: m.CallGraph) -> m.Done:
        offer, inputs = self._offer(request.name), list(map(self._operand, request.inputs))
        body, results = offer.bind([spec_of(x.spec.shape, x.spec.dtype) for x in inputs])
        copies = [spec for spec in (*results, *(x.spec for x in inputs)) if not spec.contiguous]
        self._calls.add(executor := Executor("served graph", mode="sync"))
        try:
            with self._compute_slot(np.inf):
                nbytes = peak_bytes(body.program) + sum(spec.nbytes for spec in copies)
                _reserved = self._ledger.reserve(nbytes)
                return self._keep(offer([np.asarray(x.array, order="C") for x in inputs], executor))
        finally:
            self._calls.remove(executor)


class _Counted(np.ndarray[Any, np.dtype[np.uint8]]):
    """A payload that counts against its client for as long as it waits to be sent."""

    charge: Charge | None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.view(np.ndarray).__reduce_ex__(protocol)


@lru_cache(maxsize=4096)
def _unpacked(inline: m.Inline) -> Held:
    """The same scalars come again and again. The array is read-only."""
    array = m.array_of(inline.data, inline.dtype, inline.shape)
    return Held(array, spec_like(array))


def _plain(specs: Sequence[Spec]) -> list[tuple[str, tuple[int, ...]]]:
    return [(spec.dtype.name, spec.shape) for spec in specs]
