"""Variables and graphs that a worker's clients share by name."""

import numpy as np
import pytest

import eagerly as eg

WEIGHT = np.arange(6.0).reshape(3, 2)


def test_a_variable_outlives_its_client_and_a_read_never_changes(server, worker):
    with server.connect() as other:
        other.variable("weights", WEIGHT).assign_add(1)
    shared = worker.variable("weights")
    before = shared.read()
    shared.assign_sub(before * 2)
    assert (shared.shape, shared.dtype, before.device) == ((3, 2), np.float64, worker)
    np.testing.assert_array_equal(shared.read().numpy(), -WEIGHT - 1)
    np.testing.assert_array_equal(before.numpy(), WEIGHT + 1)
    np.testing.assert_array_equal(worker.variable("weights", WEIGHT).read(), -WEIGHT - 1)
    shared.delete()
    with pytest.raises(KeyError, match="no variable 'weights'"):
        worker.variable("weights")
    with pytest.raises(KeyError):
        shared.read().numpy()


def test_a_value_that_does_not_fit_raises_at_the_call(worker):
    shared = worker.variable("fit", np.zeros(300, np.int32))
    for mistake in (
        lambda: shared.assign(np.zeros(1, np.int32)),
        lambda: shared.assign_add(0.5),
        lambda: worker.variable("fit", np.zeros(300)),
        eg.function(shared.read),
    ):
        with pytest.raises((TypeError, ValueError), match="'fit'"):
            mistake()
    assert shared.assign(7).result().tolist() == [7] * 300


def test_a_failure_skips_later_shared_writes(worker, gate):
    shared, count = worker.variable("skipped", 0.0), worker.graph("count")
    before, shut = int(count([0])), gate()
    eg.take(eg.zeros(1, device=worker), eg.asarray([5]))
    skipped = shared.assign(1.0)
    count([1])
    shut.open()
    with pytest.raises(IndexError):
        eg.sync()
    with pytest.raises((eg.AbortedError, IndexError)):
        skipped.result()
    assert (float(shared.read()), int(count([0]))) == (0, before + 1)


def test_a_graph_serves_any_length_and_leaves_its_results_on_the_worker(worker):
    score = worker.graph("score")
    for rows in 1, 50:
        x = np.random.default_rng(0).random((3, rows))
        results = score(x=eg.asarray(x, device=worker).T)
        assert (results["scores"].shape, results["scores"].device) == ((rows, 2), worker)
        np.testing.assert_allclose(results["scores"] + 1, np.tanh(x.T @ WEIGHT) + 1)
        np.testing.assert_array_equal(eg.reshape(results["turned"], (-1,)), x.reshape(-1))
    with pytest.raises(ValueError, match=r"takes float64\[\?, 3\] as x"):
        score(np.zeros((2, 2)))
    with pytest.raises(KeyError, match="no graph 'absent'; it has"):
        worker.graph("absent")


def test_a_graphs_variables_are_shared_and_survive_a_failed_call(server, worker):
    before = int(worker.graph("count")([0]))
    with server.connect() as other:
        with pytest.raises(IndexError):
            other.graph("count")([9]).numpy()
        assert int(other.graph("count")([1])) == before + 10
    assert int(worker.graph("count")([0])) == before + 11


def test_a_shared_graph_gives_no_silent_gradient(worker):
    with pytest.raises(Exception, match="graph 'score'"):
        eg.grad(lambda x: eg.sum(worker.graph("score")(x)["scores"]))(eg.ones((1, 3)))


@pytest.mark.parametrize(
    ("name", "kind"), [(5, TypeError), ("x" * 257, ValueError)], ids=["5", "x"]
)
def test_a_bad_name_does_not_cost_the_session(worker, name, kind):
    kept = eg.arange(100, device=worker)
    for find in worker.variable, worker.graph:
        with pytest.raises(kind, match="name"):
            find(name)
    assert int(eg.sum(kept)) == 4950
