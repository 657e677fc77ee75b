import json
import subprocess
import sysconfig
from pathlib import Path

import pytest

from eagerly.tools import cli

SCRIPT = """
import os, pickle, sys, threading, time
import numpy as np, eagerly as eg, neighbour

def last():
    pickle.dumps(last)

print(__name__, sys.argv)
os.chdir(os.path.dirname(__file__))
ex = eg.Executor()
ex.submit(time.sleep, 0.05)
ex.submit(last)
threading.Timer(0.01, eg.sort, [np.ones(300_000)]).start()
"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_an_unchanged_script_is_drained_and_keeps_its_exit_status(ending, status, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/neighbour.py").touch()
    (tmp_path / "app/main.py").write_text(SCRIPT + ending)
    command = [Path(sysconfig.get_path("scripts"), "eagerly"), "profile", "-o", "run.json"]
    command += ["-o", "run.html", "app/main.py", "-o", "--help"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == status, run.stderr
    assert run.stdout == "__main__ ['app/main.py', '-o', '--help']\n"
    assert "total ms" in run.stderr
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    outcomes = {e["name"]: e["args"]["outcome"] for e in events if e.get("cat") == "queued"}
    assert outcomes == {"sleep": "ok", "last": "ok", "sort": "ok"}
    assert (tmp_path / "run.html").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no file missing.py"),
        (["-o", "run.txt", __file__], "must end in .html or .json"),
        (["-o", "missing/run.json", __file__], "no folder"),
        (["--max-spans", "0", __file__], "not a positive"),
    ],
)
def test_a_mistake_is_refused_before_the_script_runs(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["profile", *arguments])
    assert message in capsys.readouterr().err
