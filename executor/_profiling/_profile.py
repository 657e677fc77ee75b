"""`profile`: what the executors did, as data and as a table. Any thread runs this."""

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self

import attrs

from .._base import LOCK, Origin, locked, write_atomically
from .._ir import Spec
from .._queues import Log, Node, Outcome, Record, Wait, _probes, active, clock
from .._running import block, deadline_of
from . import _timeline


@attrs.frozen
class Span:
    """One op, function or wait. Times are nanoseconds since the profile began."""

    kind: Literal["queued", "inline"] | Wait
    name: str  # for a wait, what it is for
    executor: str
    thread: str  # that submitted it, or that waited
    origin: Origin
    submitted: int
    start: int | None  # None unless it has started
    end: int | None  # None until it has ended
    outcome: Outcome
    device: str | None  # None for a function or a wait
    operands: str
    batch: int | None  # the same for nodes that ran together
    batch_size: int  # above 1, `start` and `end` mark an estimated share of the batch's time
    on_engine: int  # how many of the batch's nodes ran in the engine
    id: int | None  # of a queued node
    after: tuple[int, ...]  # the ids of the nodes on other executors that it had to wait for

    @property
    def is_wait(self) -> bool:
        return self.kind in ("blocked", "awaiting")

    @property
    def duration(self) -> int:
        return 0 if self.start is None or self.end is None else self.end - self.start


class Profile:
    """A record of all threads and executors, made inside its `with` block. Made by `profile`."""

    def __init__(self, max_spans: int) -> None:
        if operator.index(max_spans) < 1:
            raise ValueError(f"max_spans must be at least 1, not {max_spans}")
        self._log, self._began = Log(max_spans), 0

    def __enter__(self) -> Self:
        with LOCK:
            if self._began:
                raise RuntimeError("a profile records only once; make another")
            self._began = clock()
            _probes.logs = (*(_probes.logs or ()), self._log)
        return self

    def __exit__(self, *exc_info: object) -> None:
        with LOCK:
            _probes.logs = tuple(log for log in _probes.logs or () if log is not self._log) or None

    @property
    def dropped(self) -> int:
        """How many spans came after `max_spans` was reached."""
        return self._log.dropped

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every node that was recorded has settled. It raises no node's failure."""
        deadline = deadline_of(timeout)
        while last := self._last_pending():
            for node in last:
                block(node, deadline)

    @locked
    def _last_pending(self) -> list[Node]:
        """The last of each queue's, as references to the others would keep them from fusing."""
        ours = {record.seq for record in self._log.records if record.outcome == "pending"}
        last = {q: n for q in active for n in q.nodes if n.seq in ours and not n.done}
        return list(last.values())

    def spans(self) -> list[Span]:
        """What has been recorded, as of now, in the order in which it was recorded."""
        cached = lru_cache(4096)(Origin.at), lru_cache(4096)(_operands)
        return [_span(record, self._began, *cached) for record in self._log.records[:]]

    def summary(self, rows: int = 15) -> str:
        """Tables of where the time went: by op, by line, and in waits. Each has up to `rows`."""
        return self._summary(self.spans(), rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for Perfetto, if `path` ends in .json, or a timeline page, if in .html."""
        path = Path(path)
        if path.suffix.lower() == ".json":
            spans = self.spans()
            text = _timeline.trace(spans, self._now(spans), self._caveats(spans))
        elif path.suffix.lower() == ".html":
            text = self._page()
        else:
            raise ValueError(f"a profile is saved as .json or .html, not as {path.name!r}")
        write_atomically(path, text.encode())

    def _repr_html_(self) -> str:
        return _timeline.framed(self._page())

    def __repr__(self) -> str:
        return f"<Profile of {len(self._log.records):,} spans, {self.dropped:,} dropped>"

    def _page(self) -> str:
        spans = self.spans()
        return _timeline.page(spans, self._now(spans), self._caveats(spans), self._summary(spans))

    @staticmethod
    def _now(spans: Sequence[Span]) -> int:
        """The last time that anything is known to have happened."""
        return max((span.end or span.start or span.submitted for span in spans), default=0)

    def _caveats(self, spans: Sequence[Span]) -> list[str]:
        caveats = []
        if self.dropped:
            caveats.append(
                f"Only the first {len(spans):,} spans were kept, and {self.dropped:,} were "
                "dropped; raise max_spans to keep more."
            )
        if pending := sum(span.outcome == "pending" and not span.is_wait for span in spans):
            caveats.append(f"Nodes that have not finished: {pending:,}; their time is not counted.")
        return caveats

    def _summary(self, spans: Sequence[Span], rows: int = 15) -> str:
        work = [span for span in spans if not span.is_wait]
        waits = [span for span in spans if span.is_wait]
        inline = sum(span.kind == "inline" for span in work)
        batches = {span.batch for span in work if span.device} - {None}
        title = (
            f"{self._now(spans) / 1e6:,.3f} ms; ops and functions: {len(work):,} "
            f"({inline:,} on their callers); batches: {len(batches):,}; waits: {len(waits):,}"
        )
        parts = [
            "\n".join([title, *self._caveats(spans)]),
            _table("op", work, lambda span: span.name, rows),
            _table("line", work, lambda span: str(span.origin), rows),
            _table("wait", waits, _describe_wait, rows),
        ]
        if any(span.batch_size > 1 for span in work):
            parts.append("~ includes shares of batches, which are divided by estimated cost.")
        return "\n\n".join(filter(None, parts))


def profile(*, max_spans: int = 200_000) -> Profile:
    """Record, inside a `with` block, each op, function and wait of every thread.

    Leaving the block waits for nothing. Nodes that are still queued are followed to their end.

    Args:
        max_spans: how many to keep. Later ones are only counted.
    """
    return Profile(max_spans)


def _span(
    record: Record, began: int, origin_at: Callable[..., Origin], operands: Callable[..., str]
) -> Span:
    def since(time: int) -> int | None:
        return max(time - began, 0) if time else None

    batch, output = record.batch, record.output
    device = (*output.parts, output)[0].device.name if output else None
    return Span(
        kind=record.wait or ("queued" if record.seq else "inline"),
        name=record.name,
        executor=record.executor,
        thread=record.thread,
        origin=origin_at(record.code, record.offset),
        submitted=since(record.submitted) or 0,
        start=since(record.start),
        end=since(record.end),
        outcome=record.outcome if record.end else "pending",
        device=device,
        operands=operands(record.inputs),
        batch=batch.number if batch else None,
        batch_size=batch.size if batch else 1,
        on_engine=batch.on_engine if batch else 0,
        id=record.seq or None,
        after=record.after,
    )


def _operands(specs: Sequence[Spec]) -> str:
    return ", ".join(map(repr, specs[:8])) + ", ..." * (len(specs) > 8)


def _describe_wait(span: Span) -> str:
    return f"{span.kind} for {span.name} on {span.executor!r} at {span.origin}"


def _table(title: str, spans: Iterable[Span], key: Callable[[Span], str], rows: int) -> str:
    groups = defaultdict(list)
    for span in spans:
        groups[key(span)].append(span)
    totals = {name: sum(span.duration for span in group) for name, group in groups.items()}
    whole = sum(totals.values()) or 1
    lines = [f"{'total ms':>12} {'%':>5} {'count':>9} {'mean us':>12}  {title}"]
    for name in sorted(totals, key=totals.__getitem__, reverse=True)[:rows]:
        group, total = groups[name], totals[name]
        estimated = "~" * any(span.batch_size > 1 for span in group)
        lines.append(
            f"{f'{estimated}{total / 1e6:,.3f}':>12} {100 * total / whole:5.1f} {len(group):9,} "
            f"{total / len(group) / 1e3:12,.1f}  {name}"
        )
    if len(groups) > rows:
        lines.append(f"{'':43}and {len(groups) - rows:,} more")
    return "\n".join(lines) if groups else ""
