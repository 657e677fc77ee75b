"""A profile's spans laid out on tracks, and written as trace events or as a page."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ._profile import Span

_MAX_PAGE_LANES = 6  # a thousand tasks may await at once


class Bar(NamedTuple):
    start: int
    end: int
    name: str
    span: "Span"  # for a batch, its first node
    is_batch: bool = False


def _tracks(spans: Sequence["Span"], now: int) -> dict[str, list[list[Bar]]]:
    """By title, lanes of bars that are in order and do not overlap."""
    work, waits = defaultdict[str, list[Bar]](list), defaultdict[str, list[Bar]](list)
    batches: dict[int | None, tuple[str, Bar]] = {}
    for span in spans:
        start = span.start if span.start is not None else span.end or span.submitted
        end = span.end or (start if span.start is None else now)
        if span.is_wait:
            bar = Bar(start, end, f"{span.kind} for {span.name}", span)
            waits[f"waits of {span.thread}"].append(bar)
            continue
        title = f"default of {span.thread}" if span.executor == "default" else span.executor
        work[title].append(Bar(start, end, span.name, span))
        if span.batch_size > 1:
            first = Bar(start, end, f"batch of {span.batch_size}", span, True)
            title, first = batches.get(span.batch, (title, first))
            batches[span.batch] = title, first._replace(end=end)
    above = defaultdict[str, list[Bar]](list)
    for title, bar in batches.values():
        above[title].append(bar)
    tracks = {f"executor {t}": _lanes(above[t]) + _lanes(work[t]) for t in sorted(work)}
    return tracks | {title: _lanes(waits[title]) for title in sorted(waits)}


def _lanes(bars: list[Bar]) -> list[list[Bar]]:
    lanes: list[list[Bar]] = []
    free: list[int] = []
    busy: list[tuple[int, int]] = []  # when each other lane comes free
    for bar in sorted(bars, key=lambda bar: bar[:2]):
        while busy and busy[0][0] <= bar.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(lanes)
        if lane == len(lanes):
            lanes.append([])
        lanes[lane].append(bar)
        heapq.heappush(busy, (bar.end, lane))
    return lanes


def _kind(bar: Bar) -> str:
    return "batch" if bar.is_batch else bar.span.kind


def _facts(bar: Bar) -> dict[str, Any]:
    """What many bars have in common."""
    span = bar.span
    if bar.is_batch:
        return {"executor": span.executor, "device": span.device, "in the engine": span.on_engine}
    facts = {
        "line": str(span.origin),
        "executor": span.executor,
        "thread": span.thread,
        "device": span.device,
        "operands": span.operands,
        "outcome": not span.is_wait and span.outcome,
        "time": span.batch_size > 1 and "an estimated share of its batch's",
    }
    return {name: value for name, value in facts.items() if value}


def _arrows(lanes: Sequence[list[Bar]]) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The lane and index of a node, and those of one on another executor that waited for it."""
    places = {
        bar.span.id: (row, at)
        for row, lane in enumerate(lanes)
        for at, bar in enumerate(lane)
        if bar.span.id and bar.span.start is not None and not bar.is_batch
    }
    for row, at in places.values():
        for source in lanes[row][at].span.after:
            if source in places:
                yield places[source], (row, at)


def trace(spans: Sequence["Span"], now: int, caveats: list[str]) -> str:
    """The trace event format. A track is a process and a lane a thread; times are microseconds."""
    events: list[dict[str, Any]] = []
    lanes, ids = [], []
    tracks = _tracks(spans, now)
    for pid, (title, track) in enumerate(tracks.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        for lane in track:
            lanes.append(lane)
            ids.append(where := {"pid": pid, "tid": len(tracks) + len(lanes)})
            name = "batches" if lane[0].is_batch else "waits" if lane[0].span.is_wait else "nodes"
            events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": name}})
            for bar in lane:
                args = _facts(bar) | ({"batch": bar.span.batch} if bar.span.batch else {})
                if _kind(bar) == "queued":
                    args["submitted (us)"] = bar.span.submitted / 1e3
                # Less 2 ns, or rounding could make neighbours overlap, and one would be dropped.
                times = {"ts": bar.start / 1e3, "dur": max(bar.end - bar.start - 2, 0) / 1e3}
                label = {"name": bar.name, "cat": _kind(bar)}
                events.append({"ph": "X", **label, **where, **times, "args": args})
    for number, ends in enumerate(_arrows(lanes), 1):
        for phase, (row, at) in zip(({"ph": "s"}, {"ph": "f", "bp": "e"}), ends, strict=True):
            middle = sum(lanes[row][at][:2]) // 2 / 1e3  # each end binds to the slice around it
            label = {"name": "dependency", "cat": "dependency"}
            events.append({**phase, **label, "id": number, **ids[row], "ts": middle})
    for caveat in caveats:
        events.append({"ph": "i", "s": "g", "name": caveat, "pid": 1, "ts": now / 1e3})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def page(spans: Sequence["Span"], now: int, caveats: list[str], summary: str) -> str:
    """One HTML file. A bar is [start, end, its entry in `labels`, submitted, batch]."""
    labels: dict[tuple[Any, ...], int] = {}
    lanes, rows = [], []
    for title, track in _tracks(spans, now).items():
        for depth, lane in enumerate(track):
            lanes.append(lane)
            bars = []
            for bar in lane:
                label = labels.setdefault((bar.name, _kind(bar), *_facts(bar).items()), len(labels))
                bars.append([bar.start, bar.end, label, bar.span.submitted, bar.span.batch or 0])
            rows.append({"title": title, "depth": min(depth, _MAX_PAGE_LANES - 1), "bars": bars})
    data = {
        "lanes": rows,
        "labels": list(labels),
        "arrows": list(_arrows(lanes)),
        "end": now,
        "caveats": caveats,
        "summary": summary,
    }
    # With no "<" in it, no name can end the script element or open a comment.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Path(__file__).with_suffix(".html").read_text("utf-8").replace("{{data}}", text)


def framed(document: str) -> str:
    """A page as an element of another, whose styles and scripts it cannot touch."""
    import html  # which takes 2 ms

    style = "width:100%;height:560px;border:0;resize:vertical"
    settings = f'title="profile" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {settings} srcdoc="{html.escape(document)}"></iframe>'
