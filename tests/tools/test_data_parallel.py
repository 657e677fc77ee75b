"""The data-parallel example."""

import numpy as np
import pytest

import data_parallel


@pytest.mark.parametrize("components", [["cpu:0", "cpu:1"], ["cpu:1", "cpu:2", "cpu:3"]])
def test_sharing_batches_gives_the_losses_of_one_device(components):
    shared, alone = data_parallel.compare(components, steps=20)
    np.testing.assert_allclose(shared, alone, rtol=1e-10)
    assert shared[-1] < shared[0] / 2


def test_the_command_reports_both_losses_or_an_unknown_device(capsys):
    data_parallel.main(["--steps", "2"])
    assert "loss on cpu:0, cpu:1" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        data_parallel.main(["--devices", "cpu:0", "tpu:0"])
    assert "no device 'tpu:0'" in capsys.readouterr().err
