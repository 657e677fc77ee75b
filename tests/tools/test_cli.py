import subprocess
import sysconfig
from pathlib import Path

import pytest

import eagerly as eg
from eagerly.tools import cli, demo


def test_the_installed_command_gives_its_version(tmp_path):
    command = Path(sysconfig.get_path("scripts"), "eagerly")
    output = subprocess.check_output([command, "--version"], cwd=tmp_path, text=True)
    assert output.split() == ["eagerly", eg.__version__]


@pytest.mark.parametrize("argv", [[], ["nonsense"], ["demo", "--detail", "0"]])
def test_a_bad_command_line_shows_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert "usage: eagerly" in capsys.readouterr().err


def test_the_demo_agrees_with_numpy_and_shows_both_times(capsys):
    assert cli.main(["demo", "--detail", "3"]) == 0
    output = capsys.readouterr().out
    for part in "####", "  NumPy ", "  eagerly ", "'top'", "'bottom'", "identical":
        assert part in output


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    step = demo._step

    def miscount(x, *others):
        real, imag, count = step(x, *others)
        return real, imag, count * (0.5 if isinstance(x, eg.Tensor) else 1)

    monkeypatch.setattr(demo, "_step", miscount)
    assert cli.main(["demo", "--detail", "1"]) == 1
    assert "differ" in capsys.readouterr().out
