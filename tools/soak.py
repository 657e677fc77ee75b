"""Run mixed work with failures, cancellations and interrupts, and check that all stays right."""

import _thread
import argparse
import contextvars
import faulthandler
import gc
import logging
import math
import mmap
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import eagerly as eg

from . import _soak_scenarios as scenarios
from ._soak_scenarios import Client, Shared

ROUNDS = 10  # between them all work has stopped, and the process is measured
HANG_SECONDS = 60
TASKS = 3  # in each event loop
MAX_THREADS = 32  # besides the engine's
# What the second half may add, for caches that are still filling and for fragmentation.
BLOCKS_SLACK, RESIDENT_SLACK = 0.05, 0.25


class Sample(NamedTuple):
    blocks: int  # that Python's allocator has handed out
    resident: int  # bytes, or 0 where the system does not say
    threads: int  # the most that there were during the round


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=_duration, default=600, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    parser.set_defaults(run=lambda options: Soak(options.seed).run(options.seconds))


def _duration(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


class Soak(logging.Handler):
    """One run. The seed fixes each client's choices, but not how the clients interleave."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed, self.shared = seed, Shared(seed)
        self.problems: list[str] = []
        self.counts = Counter[str]()
        self.started: dict[str, float] = {}  # by client, when its present scenario did
        self.until = 0.0
        self.peak_threads = 0
        self.armed = False  # the main thread is in a scenario, so an interrupt may strike
        self.injected = False  # the next SIGINT is ours, and not the user's
        self.stopped = threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        """Every failure here has a reader, so one that is logged has gone astray."""
        self.problems.append(f"eagerly logged: {self.format(record)}")

    def run(self, seconds: float) -> int:
        eg.warm_up()
        idle_threads = threading.active_count() + 1  # the scheduler stays
        logging.getLogger("eagerly").addHandler(self)
        warnings.filterwarnings("ignore", "coroutine .* never awaited")  # an interrupt came first
        sys.unraisablehook = self._on_unraisable
        signal.signal(signal.SIGINT, self._on_interrupt)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        samples: list[Sample] = []
        while len(samples) < ROUNDS and not (self.problems or self.stopped.is_set()):
            samples.append(sample := self._round(len(samples), seconds / ROUNDS))
            print(
                f"round {len(samples):2}: {self.counts.total():9,} scenarios, {sample.blocks:9,} "
                f"blocks, {sample.resident / 2**20:5,.0f} MB, up to {sample.threads} threads",
                flush=True,
            )
        cut_short = self.stopped.is_set()
        self.stopped.set()
        if len(samples) == ROUNDS:
            self.problems += growth(samples)
            self._attempt("end", partial(_await_threads, idle_threads))
        print(", ".join(f"{name} {count:,}" for name, count in sorted(self.counts.items())))
        print(*self.problems or ["cut short" if cut_short else "no problem found"], sep="\n")
        return 1 if self.problems or cut_short else 0

    def _round(self, number: int, seconds: float) -> Sample:
        import asyncio  # here, to keep them off the start of the other commands

        import trio

        def client(name: str, library: Any = None) -> Client:
            rng = random.Random(f"{self.seed} {number} {name}")
            return Client(name, rng, self.shared, library)

        async def under_trio() -> None:
            async with trio.open_nursery() as nursery:
                for task in range(TASKS):
                    nursery.start_soon(self._work, client(f"trio {task}", trio))

        async def under_asyncio() -> None:
            clients = [client(f"asyncio {task}", asyncio) for task in range(TASKS)]
            await asyncio.gather(*map(self._work, clients))

        self.until, self.peak_threads = time.monotonic() + seconds, 0
        self.started.clear()
        sys.setswitchinterval(2e-5 if number % 2 else 5e-3)  # short turns bring out races
        jobs: dict[str, Callable[[], object]] = {
            "trio": lambda: trio.run(under_trio),
            "asyncio": lambda: asyncio.run(under_asyncio()),
            "thread 0": lambda: _complete(self._work(client("thread 0"))),
            "thread 1": lambda: _complete(self._work(client("thread 1"))),
            "interrupter": partial(self._interrupt, client("interrupter").rng),
        }
        threads = [
            threading.Thread(None, self._attempt, name, (name, job), daemon=True)
            for name, job in jobs.items()
        ]
        for thread in threads:
            thread.start()
        self._attempt("main", partial(self._work_interrupted, client("main")))
        for thread in threads:
            thread.join()
        self._attempt("between rounds", self.shared.check)
        gc.collect()
        return Sample(sys.getallocatedblocks(), _resident_bytes(), self.peak_threads)

    @property
    def _goes_on(self) -> bool:
        return time.monotonic() < self.until and not (self.problems or self.stopped.is_set())

    def _attempt(self, name: str, job: Callable[[], object]) -> None:
        try:
            job()
        except BaseException:
            self.problems.append(f"{name}: {traceback.format_exc()}")

    async def _work(self, client: Client) -> None:
        while self._goes_on:
            await self._play(client)

    async def _play(self, client: Client) -> None:
        scenario = client.rng.choice(scenarios.ALL)
        self.started[client.name] = time.monotonic()
        await scenario(client)
        await client.finish()
        self.counts[scenario.__name__] += 1

    def _work_interrupted(self, client: Client) -> None:
        """Play on the main thread, where Ctrl-C strikes, in turn with and without it."""
        client.is_interrupted = True
        while self._goes_on:
            _complete(self._play(client))
            try:
                try:
                    self.armed = True
                    # In a copy, as an interrupt can keep any `with` block from being left.
                    contextvars.copy_context().run(_complete, self._play(client))
                finally:
                    self.armed = False
            except KeyboardInterrupt:
                self.counts["interrupted"] += 1
                client.recover()

    def _interrupt(self, rng: random.Random) -> None:
        while self._goes_on:
            time.sleep(rng.uniform(0, 0.02))
            self.peak_threads = max(self.peak_threads, threading.active_count())
            if self.armed and not self.injected:
                self.injected = True
                _thread.interrupt_main()

    def _on_interrupt(self, *_: object) -> None:
        injected, self.injected = self.injected, False
        if not injected:
            self.stopped.set()
        elif self.armed:
            self.armed = False
            raise KeyboardInterrupt

    def _on_unraisable(self, report: "sys.UnraisableHookArgs") -> None:
        if report.exc_type is not KeyboardInterrupt:  # which Python drops inside any finalizer
            self.problems.append("".join(traceback.format_exception(report.exc_value)))

    def _watch(self) -> None:
        while not self.stopped.wait(1):
            for name, since in self.started.copy().items():
                if time.monotonic() - since > HANG_SECONDS:
                    print(f"{name} has hung", *self.problems, sep="\n", file=sys.stderr, flush=True)
                    faulthandler.dump_traceback()
                    eg.dump()
                    os._exit(1)  # an ordinary exit would wait for the same work


def growth(samples: list[Sample]) -> list[str]:
    """What has grown from the middle of the run to its end."""
    middle, end = samples[len(samples) // 2 - 1 :][:2], samples[-2:]
    problems = []
    for field, slack in ("blocks", BLOCKS_SLACK), ("resident", RESIDENT_SLACK):
        before = max(getattr(sample, field) for sample in middle)
        after = min(getattr(sample, field) for sample in end)
        if after > before * (1 + slack):
            problems.append(f"memory grew: {field} went from {before:,} to {after:,}")
    if (peak := max(sample.threads for sample in samples)) > MAX_THREADS + (os.cpu_count() or 1):
        problems.append(f"there were {peak} threads at once")
    return problems


def _await_threads(count: int) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while threading.active_count() > count:
        scenarios.check(time.monotonic() < deadline, f"threads stayed: {threading.enumerate()}")
        time.sleep(0.05)


def _complete(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run a scenario for a client that blocks, and so never suspends."""
    with suppress(StopIteration):
        coroutine.send(None)


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0
