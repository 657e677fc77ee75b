"""`eagerly run`."""

import errno
from unittest.mock import Mock

import numpy as np
import pytest

import eagerly as eg
from eagerly.tools.cli import main

X = np.arange(6.0).reshape(2, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = eg.function(lambda x: (x * 2, eg.sum(x))).trace(eg.TensorSpec((None, 3), eg.float64))
    graph.save("graph")
    graph.extract(["x"], {"../twice": graph.outputs[0]}).save("named")
    np.save("x.npy", X)


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f8"), X[:0]])
def test_results_are_written_however_the_input_was_stored(array, capsys):
    np.save("x.npy", array)
    assert main(["run", "graph", "x.npy"]) == 0
    np.testing.assert_array_equal(np.load("output_0.npy"), array * 2)
    assert np.load("output_1.npy") == array.sum()
    assert "output_1.npy: float64[]" in capsys.readouterr().out


def test_an_outputs_name_cannot_leave_the_folder(tmp_path):
    assert main(["run", "named", "x.npy", "-o", "out"]) == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["___twice.npy"]


def test_earlier_results_are_replaced_only_when_asked_and_inputs_never(capsys):
    assert main(["run", "graph", "x.npy"]) == 0
    assert main(["run", "graph", "x.npy"]) == 1
    assert main(["run", "graph", "x.npy", "--force"]) == 0
    assert main(["run", "graph", "output_0.npy", "--force"]) == 1
    assert "output_0.npy is an input" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load("output_0.npy"), X * 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["graph"], "takes (x: float64[?, 3]), and 0 files"),
        (["graph", "missing.npy"], "missing.npy"),
        (["graph", "objects.npy"], "objects.npy is no .npy file of numbers"),
        (["graph", "named"], "named is no .npy file"),
        (["graph", "twice.npy"], "twice.npy goes on after its array"),
        (["graph", "wide.npy"], "not float64[3, 2]"),
        (["x.npy", "x.npy"], "no safetensors file"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(arguments, cause, capsys, tmp_path):
    np.save("objects.npy", np.array([None]))
    np.save("wide.npy", X.T)
    (tmp_path / "twice.npy").write_bytes((tmp_path / "x.npy").read_bytes() * 2)
    assert main(["run", *arguments]) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("output*"))


def test_a_full_disk_leaves_all_earlier_results_and_names_the_file(tmp_path, monkeypatch, capsys):
    assert main(["run", "graph", "x.npy", "-o", "out"]) == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    np.save("x.npy", X + 1)
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr("os.fsync", Mock(side_effect=[None, full]))
    assert main(["run", "graph", "x.npy", "-o", "out", "--force"]) == 1
    assert "output_1.npy: No space left" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
