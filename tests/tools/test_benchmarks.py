"""The benchmarks run and judge rightly. Nothing here depends on how fast anything is."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tools.benchmarks import harness, libraries, report
from tools.benchmarks.harness import OURS, Case, Settings, Target, measure

QUICK = Settings(quick=True)
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def taking(monkeypatch):
    """Makes contenders that take so many seconds on a clock that only they move."""
    now, calls = [0.0], []
    clock = SimpleNamespace(perf_counter=lambda: now[0], process_time=float, sleep=float)
    monkeypatch.setattr(harness, "time", clock)

    def taking(seconds):
        def contender():
            now[0] += seconds
            calls.append(seconds)
            return 0

        return contender

    taking.calls = calls
    return taking


@pytest.mark.parametrize(
    ("target", "ratio", "verdict"),
    [
        (Target(["NumPy"], 3), "4.00x", "met"),
        (Target(["NumPy", "quick", "absent"], 3), "2.00x", "**missed**"),
        (Target(["quick"], 3, allowance=0.0005), "2.00x", "met"),
        (Target(["quick"]), "2.00x", ""),
        (Target(["absent"], 1), "", "peer not installed"),
    ],
)
def test_a_target_is_held_against_the_fastest_peer(taking, target, ratio, verdict):
    contenders = {OURS: taking(0.001), "NumPy": taking(0.004), "quick": taking(0.002)}
    (line,) = measure(Case("work", contenders, [target]), Settings())
    assert (line.ours, line.ratio, line.verdict) == ("1 ms ±0%", ratio, verdict)


def test_contenders_take_turns(taking):
    case = Case("work", {OURS: taking(1), "NumPy": taking(2)}, [Target(["NumPy"])], rounds=3)
    (line,) = measure(case, Settings())
    assert taking.calls == [1, 2] * 4
    assert line.first_call == "1 s / 2 s"


@pytest.mark.parametrize("results", [[[1, 3]], [[1, 2], [1, 3]], [[[1, 2]]]])
def test_a_wrong_result_is_refused_on_the_first_call_or_later(results):
    contenders = {OURS: iter(results).__next__, "NumPy": lambda: np.array([1, 2])}
    with pytest.raises(AssertionError, match="eagerly differs from NumPy"):
        list(measure(Case("work", contenders, []), QUICK))


@pytest.mark.slow
@pytest.mark.parametrize("row", sorted(set(report.ROWS) - {"every-op", "memory", "model"}))
def test_a_row_runs_without_peers(row, monkeypatch):
    monkeypatch.setattr(libraries, "installed", lambda module: False)
    lines = report.run_row(row, QUICK)
    assert lines
    assert [line.case for line in lines if line.verdict == report.FAILED] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "match"),
    [
        ("every-op", "elements"),  # not in this process, where other tests have registered ops
        pytest.param("memory", "Adam", marks=ON_LINUX),
        pytest.param("memory", "failure", marks=ON_LINUX),
        pytest.param("model", "of 1,", marks=[pytest.mark.real_model, pytest.mark.timeout(600)]),
    ],
)
def test_the_command_prints_a_table(row, match):
    command = [sys.executable, "-m", "tools.benchmarks", "--quick", row, "--match", match]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    header, _, *lines = [line for line in output.splitlines() if line.startswith("|")]
    assert lines
    for line in lines:
        assert match in line
        assert line.count("|") == header.count("|")
