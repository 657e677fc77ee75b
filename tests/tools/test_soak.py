import re
import subprocess
import sys

import pytest

from eagerly.tools import _soak_scenarios, cli, soak


def run_soak(seconds, sabotage=""):
    source = "import sys, eagerly as eg\nfrom eagerly.tools import cli, soak\n"
    source += f"{sabotage}\nsys.exit(cli.main(['soak', '--seconds', '{seconds}']))"
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


@pytest.mark.slow
def test_a_short_soak_plays_every_scenario_and_finds_nothing():
    run = run_soak(4)
    assert (run.returncode, run.stderr) == (0, ""), run.stdout
    played = re.findall(r"(\w+) [\d,]+", run.stdout.splitlines()[-2])
    assert set(played) == {"interrupted", *(each.__name__ for each in _soak_scenarios.ALL)}


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        ("eg.sort = lambda x, axis: x", "wrong value"),
        ("eg.Executor._raise_owed = lambda *_: None", "lost error"),
        ("soak.HANG_SECONDS = 0; eg.sort = lambda *_, **__: __import__('time').sleep(99)", "hung"),
    ],
)
@pytest.mark.slow
def test_it_notices_a_broken_promise(sabotage, complaint):
    run = run_soak(60, sabotage)
    assert run.returncode == 1
    assert complaint in run.stdout + run.stderr


def test_it_tells_growth_from_warming_up():
    def complaints(blocks=lambda n: 100, resident=lambda n: 100, threads=lambda n: 10):
        return soak.growth([soak.Sample(blocks(n), resident(n), threads(n)) for n in range(10)])

    assert not complaints(blocks=lambda n: 100 + 50 * min(n, 3))
    assert "blocks" in complaints(blocks=lambda n: 100 + 5 * n)[0]
    assert "resident" in complaints(resident=lambda n: 100 + 50 * n)[0]
    assert "threads" in complaints(threads=lambda n: 1000 * n)[0]


@pytest.mark.parametrize("seconds", ["0", "inf", "nan", "soon"])
def test_its_length_is_bounded(seconds, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["soak", "--seconds", seconds])
    assert "--seconds" in capsys.readouterr().err
