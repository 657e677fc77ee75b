import html
import itertools
import json
import re
import sys
import threading
import weakref

import numpy as np
import pytest

import eagerly as eg
from eagerly._queues import _probes

SMALL, LARGE = eg.asarray(np.ones(4)), eg.asarray(np.ones(300_000))
NASTY = '</script><!-- <img src=x> "{{data}}" \u2028'


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    assert _probes.logs is None
    assert not _probes.following


def named(profile, name):
    (span,) = (span for span in profile.spans() if span.name == name)
    return span


def test_a_node_has_its_times_executor_device_and_line(ex):
    with eg.profile() as p, ex.scope():
        y, line = eg.sort(LARGE), sys._getframe().f_lineno
        y.numpy()
    eg.sort(LARGE).numpy()
    span = named(p, "sort")
    assert 0 < span.submitted <= span.start < span.end
    assert (span.kind, span.executor, span.device, span.outcome) == ("queued", "ex", "cpu:0", "ok")
    assert (span.origin, span.operands) == (eg.Origin(__file__, line), "float64[300000]")


def test_ops_that_run_on_their_caller_are_recorded_and_stay_there(ex):
    traced, variable, target = eg.function(lambda x: x * x), eg.Variable(SMALL), SMALL + 0
    traced(SMALL).numpy()
    eg.sync()
    with eg.profile() as p, ex.scope():
        for _ in range(2):  # the second takes the cached path
            SMALL + SMALL
        eg.tanh(SMALL)
        traced(SMALL)
        variable.assign_add(1)
        target[0] = 2
    assert [span.kind for span in p.spans()] == ["inline"] * 6
    assert {span.origin.filename for span in p.spans()} == {__file__}
    assert ex.statistics().inline == ex.statistics().completed == 6


def chain_behind(gate, ex):
    shut = gate(ex)
    with ex.scope():
        y = eg.sum(eg.tanh(LARGE * 2 + 1))
    shut.open()
    y.numpy()
    ex.sync()


def test_batches_and_their_outputs_are_the_same_with_a_profile(gate, monkeypatch):
    programs, run = [], eg.cpu.run
    monkeypatch.setattr(eg.cpu, "run", lambda p, *rest: programs.append(p) or run(p, *rest))
    chain_behind(gate, eg.Executor())
    with eg.profile():
        chain_behind(gate, eg.Executor())
    assert [(len(each.instructions), each.outputs) for each in programs] == [(4, (3,))] * 2


def test_the_nodes_of_a_batch_share_its_time_and_the_summary_says_so(ex, gate):
    with eg.profile() as p:
        chain_behind(gate, ex)
    spans = [span for span in p.spans() if span.device]
    assert {(span.batch, span.batch_size) for span in spans} == {(spans[0].batch, 4)}
    assert all(a.end == b.start for a, b in itertools.pairwise(spans))
    assert named(p, "tanh").duration > named(p, "add").duration
    assert re.search(r"~[\d.,]+ .* tanh\n", p.summary())
    assert f"{__file__}:{spans[0].origin.lineno}" in p.summary()
    assert "estimated cost" in p.summary()


def test_it_holds_no_argument_and_no_value(ex, no_collector):
    with eg.profile() as p, ex.scope():
        argument, y = threading.Event(), eg.cumulative_sum(LARGE[:20_000] > 0)
        references = [weakref.ref(argument), weakref.ref(y.numpy().base)]
        ex.submit(lambda x: x, argument)
        ex.submit(int).result()
        del argument, y
    assert [reference() for reference in references] == [None, None]
    assert named(p, "<lambda>").outcome == "ok"


def test_outcomes_are_told_apart(ex, gate):
    with eg.profile() as p:
        shut = gate(ex)
        ex.submit(int, "x")
        ex.submit(float)
        ex.submit(str).cancel()
        shut.open()
    p.wait()
    outcomes = {span.name: span.outcome for span in p.spans() if span.kind == "queued"}
    assert outcomes == {"gate": "ok", "int": "failed", "float": "skipped", "str": "cancelled"}
    assert named(p, "float").start is None
    with pytest.raises(ValueError):
        ex.sync()


def test_leaving_waits_for_nothing_and_nodes_are_followed_to_their_end(ex, gate, tmp_path):
    with eg.profile() as p:
        shut = gate(ex)
        ex.submit(int)
    assert "Nodes that have not finished: 2" in p.summary()
    p.save(tmp_path / "early.json")
    with pytest.raises(TimeoutError):
        p.wait(0)
    shut.open()
    p.wait()
    assert [span.outcome for span in p.spans()] == ["ok", "ok"]


def test_waits_say_who_was_blocked_and_why(gate, background, until):
    ex = eg.Executor("ex", in_flight_limit=1)
    with eg.profile() as p:
        shut = gate(ex)
        for wait in shut.handle.result, ex.sync, lambda t: eg.wait([shut.handle], t):
            with pytest.raises(TimeoutError):
                wait(0)
        thread = background(ex.submit, int)
        until(lambda: p.spans()[-1].name == "room")
        shut.open()
        thread.result()
    p.wait()
    me = threading.current_thread().name
    assert [(span.name, span.thread) for span in p.spans() if span.kind == "blocked"][:4] == [
        ("the result of gate", me),
        ("all earlier nodes", me),
        ("the next of several handles", me),
        ("room", thread.name),
    ]
    assert "blocked for room on 'ex'" in p.summary()


def test_coroutines_and_awaits_are_recorded(ex, loop):
    async def nap():
        await loop.sleep(0)

    with eg.profile() as p:

        @loop.run
        async def main():
            await ex.submit(nap)

    assert named(p, "nap").duration > 0
    wait = named(p, "the result of nap")
    assert (wait.kind, wait.origin.filename) == ("awaiting", __file__)


def test_past_the_cap_spans_are_counted_and_every_output_says_so(ex, tmp_path):
    with eg.profile() as outer, eg.profile(max_spans=3) as p, ex.scope():
        for _ in range(10):
            SMALL + 1
    assert (len(p.spans()), p.dropped, len(outer.spans())) == (3, 7, 10)
    p.save(tmp_path / "p.json")
    for text in p.summary(), (tmp_path / "p.json").read_text(), p._repr_html_():
        assert "7 were dropped" in text


def test_the_trace_has_slices_that_do_not_overlap_and_flows_bound_to_them(gate, tmp_path):
    left, right = eg.Executor("left"), eg.Executor("right")
    with eg.profile() as p:
        shut = gate(left)
        with left.scope():
            a = eg.tanh(LARGE) + 1
        with right.scope():
            eg.sort(a)
        left.submit(float)
        right.after(left)
        right.submit(int)
        shut.open()
        right.sync()
    p.save(tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    assert all({"ph", "name", "pid"} <= event.keys() for event in events)
    slices = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"]))
    for one, other in itertools.pairwise(slices):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"]
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}

    def around(end):
        lane = (e for e in slices if (e["pid"], e["tid"]) == (end["pid"], end["tid"]))
        (found,) = (e for e in lane if e["ts"] <= end["ts"] <= e["ts"] + e["dur"])
        return titles[found["pid"]], found["name"]

    starts, ends = ([e for e in events if e["ph"] == phase] for phase in "sf")
    arrows = []
    for start, end in zip(starts, ends, strict=True):
        assert all(start[key] == end[key] for key in ("id", "cat", "name"))
        assert start["ts"] < end["ts"] and end["bp"] == "e"
        arrows.append((*around(start), *around(end)))
    assert arrows == [
        ("executor left", "add", "executor right", "sort"),
        ("executor left", "float", "executor right", "int"),
    ]
    assert "batch of 2" in {e["name"] for e in slices}


def test_the_page_is_self_contained_and_keeps_names_as_text(tmp_path):
    with eg.profile() as p, eg.Executor(NASTY) as ex:
        function = lambda: None  # noqa: E731
        function.__name__ = NASTY
        ex.submit(function)
    p.save(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text("utf-8")
    assert page.count("</script>") == 2
    assert not re.search("<img|<!--|https?:|innerHTML", page)
    data = json.loads(re.search('type="application/json">(.*?)</script>', page)[1])
    assert (data["labels"][0][0], data["lanes"][0]["title"]) == (NASTY, f"executor {NASTY}")
    assert (
        html.unescape(re.fullmatch('<iframe [^<]*srcdoc="([^"<]*)"></iframe>', p._repr_html_())[1])
        == page
    )


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="max_spans"):
        eg.profile(max_spans=0)
    with eg.profile() as p, pytest.raises(RuntimeError, match="only once"):
        p.__enter__()
    with pytest.raises(ValueError, match=r"\.json or \.html, not as 'run\.txt'"):
        p.save(tmp_path / "run.txt")
    assert "ops and functions: 0" in p.summary()
