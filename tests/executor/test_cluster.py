"""Workers as Ray actors. tests/devices/ holds one to the contract of every device."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import data_parallel
import eagerly as eg
from tests import clusters
from tests.servers import eventually
from tests.worker_ops import held, process_id
from tools.benchmarks import harness, libraries, report

on_ray = pytest.mark.ray
DATA = np.arange(1000.0)


def run(script, home):
    """What an app of its own prints, for what needs a process that has no Ray yet."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**environment, "HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def on(worker, data=DATA):
    x = eg.asarray(data, device=worker) + 0
    eg.wait([x])
    return x


def hold(x, gate):
    """An op that is running on the worker, on an executor of its own."""
    with eg.Executor().scope():
        y = held(x, gate=str(gate))
    eventually(gate.exists)
    return y


def check_unavailable(tensor, worker):
    with pytest.raises(ConnectionError, match=f"{worker.link.label} is unavailable"):
        tensor.numpy(30)
    assert tensor.status.code is eg.Code.UNAVAILABLE


@pytest.fixture
def spare(cluster):
    worker = cluster.add()
    yield worker
    if worker in cluster.workers:
        cluster.remove(worker)


def test_importing_it_does_not_import_ray(tmp_path):
    script = """
        import sys, eagerly.cluster, eagerly as eg
        from eagerly.cluster import Cluster
        print(Cluster is eg.cluster.Cluster, {"ray", "msgspec"} & set(sys.modules))
    """
    assert run(script, tmp_path) == "True set()\n"


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"workers": -1}, ValueError, "-1 workers"),
        ({"load": "my_ops"}, TypeError, "list of modules"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"max_restarts": 3}, TypeError, "no option 'max_restarts'"),
        ({}, ModuleNotFoundError, r"eagerly\[cluster\]"),
    ],
)
def test_a_mistake_raises_before_ray_starts(monkeypatch, arguments, error, text):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(error, match=text):
        eg.cluster.Cluster(**arguments)


def test_the_tests_of_ray_refuse_any_interface_but_loopback(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(pytest.fail.Exception, match="loopback-only"):
        clusters.require_isolation()


def test_the_benchmarks_leave_ray_out_beside_any_interface_but_loopback(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(libraries, "installed", lambda module: True)
    monkeypatch.setitem(sys.modules, "ray", None)
    note, *lines = report.run_row("service", harness.Settings(quick=True, match="x + b"))
    assert "loopback-only" in note.verdict and lines and not any(line.ratio for line in lines)


@on_ray
def test_each_worker_is_a_process_with_the_ops_that_it_loaded(cluster):
    pids = [int(process_id(on(worker))) for worker in cluster.workers]
    assert pids == [cluster.status(worker)["pid"] for worker in cluster.workers]
    assert len({os.getpid(), *pids}) == 3


@on_ray
@pytest.mark.parametrize("count", [0, 1, 1000, 1 << 20])
def test_tensors_move_through_the_object_store_and_not_the_client(cluster, monkeypatch, count):
    import ray

    source, target = cluster.workers
    x, data = on(source, np.arange(2.0 * count))[::2], np.arange(2.0 * count)[::2]
    payloads, send = [], target.link.send

    def spy(request, payload=None):
        payloads.append(payload)
        return send(request, payload)

    with monkeypatch.context() as patch:
        patch.setattr(target.link, "send", spy)
        patch.setattr(source, "copy_out", lambda buffer: pytest.fail("the client read it"))
        eg.wait([y := x.to_device(target)])
    (stored,) = [payload for payload in payloads if payload is not None]
    # A value that Ray had passed inside a message, by way of this process, would be on no node.
    (place,) = ray.experimental.get_object_locations([stored.reference]).values()
    assert place["node_ids"] and place["object_size"] >= data.nbytes
    np.testing.assert_array_equal(y.numpy(), data)


@on_ray
def test_tensors_move_to_and_from_a_worker_on_a_socket(cluster, server):
    there = on(cluster.workers[0]).to_device(server.connect()) + 1
    np.testing.assert_array_equal(there.to_device(cluster.workers[1]).numpy(), DATA + 1)


@on_ray
def test_one_traced_function_and_its_gradient_span_workers(cluster):
    first, second = cluster.workers

    @eg.function
    def spanning(x):
        with eg.device(first):
            hidden = eg.sin(x)
            here = process_id(hidden)
        with eg.device(second):
            return eg.sum(hidden * hidden), here, process_id(hidden)

    total, *pids = spanning(eg.asarray(DATA))
    assert total.device is second and float(total) == pytest.approx(np.sum(np.sin(DATA) ** 2))
    assert list(map(int, pids)) == [cluster.status(each)["pid"] for each in (first, second)]
    gradient = eg.grad(lambda x: spanning(x)[0])(eg.asarray(DATA))
    np.testing.assert_allclose(gradient.numpy(), np.sin(2 * DATA), atol=1e-12)


@on_ray
def test_data_parallel_training_gives_the_losses_of_one_device(cluster, capsys):
    shared, alone = data_parallel.compare(cluster.workers, steps=20)
    np.testing.assert_allclose(shared, alone, rtol=1e-10)
    assert shared[-1] < shared[0] / 2
    data_parallel.main(["--ray", "2", "--steps", "2"])
    assert capsys.readouterr().out.count("@ray/") == 2
    assert all(map(cluster.alive, cluster.workers))  # the other cluster's end left Ray running


@on_ray
def test_adding_and_removing_leave_the_others_alone(cluster, tmp_path):
    before = cluster.workers
    kept = on(before[0])
    busy = hold(kept, tmp_path / "busy")
    added = cluster.add()
    assert cluster.workers == (*before, added) and all(map(cluster.alive, cluster.workers))
    pid, there = cluster.status(added)["pid"], on(added)
    eg.wait([moved := there.to_device(before[1])])
    pending = hold(there, tmp_path / "doomed")
    cluster.remove(added)
    check_unavailable(pending, added)
    assert cluster.workers == before and not cluster.alive(added)
    with pytest.raises(ValueError, match="not among this cluster's workers"):
        cluster.remove(added)
    (tmp_path / "busy").unlink()
    np.testing.assert_array_equal((busy + kept).numpy(), 2 * DATA + 1)
    np.testing.assert_array_equal(moved.numpy(), DATA)
    eventually(lambda: not Path(f"/proc/{pid}").exists())


@on_ray
def test_a_dead_actor_fails_only_what_depends_on_it(cluster, spare, tmp_path):
    other = cluster.workers[0]
    kept, lost = on(other), on(spare)
    pair = eg.ParallelDevice([other, spare])
    eg.wait([both := pair.pack([kept, lost])])
    running = hold(lost, tmp_path / "gate")
    dependent = running.to_device(other) + kept
    os.kill(cluster.status(spare)["pid"], signal.SIGKILL)
    for tensor in running, dependent:
        check_unavailable(tensor, spare)
    for make in lambda: lost + 1, lambda: lost.to_device(other), lambda: both + 1:
        check_unavailable(make(), spare)
    assert not cluster.alive(spare) and cluster.alive(other)
    np.testing.assert_array_equal((kept + eg.ones(1000)).numpy(), DATA + 1)


@on_ray
def test_a_source_that_dies_in_a_transfer_does_not_take_the_target_along(
    cluster, spare, monkeypatch
):
    import ray

    target, export, pid = cluster.workers[0], spare.link.export, cluster.status(spare)["pid"]

    def export_and_die(*arguments):
        stored = export(*arguments)
        os.kill(pid, signal.SIGKILL)

        def is_gone():
            try:
                ray.get(stored.reference)
            except ray.exceptions.OwnerDiedError:
                return True

        eventually(is_gone)
        dropped.clear()  # so that the request which fails is the one to carry this free
        return stored

    monkeypatch.setattr(spare.link, "export", export_and_die)
    dropped = [on(target, np.zeros(1 << 20))]
    check_unavailable(on(spare).to_device(target), spare)
    eventually(lambda: cluster.status(target)["nbytes"] < 8 << 20)
    np.testing.assert_array_equal(on(target).numpy(), DATA)


@on_ray
def test_a_frozen_worker_is_not_alive_until_it_thaws(cluster):
    worker = cluster.workers[1]
    x, pid = on(worker), cluster.status(worker)["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: not cluster.alive(worker, timeout=0.2))
        y = x + 1
    finally:
        os.kill(pid, signal.SIGCONT)
    assert cluster.alive(worker)
    np.testing.assert_array_equal(y.numpy(), DATA + 1)


@on_ray
def test_memory_is_limited_and_dropping_frees_it(cluster):
    with eg.cluster.Cluster(memory=1 << 20) as small:
        (worker,) = small.workers
        large = np.zeros(1 << 18)
        for source in eg.asarray(large), on(cluster.workers[0], large):
            with pytest.raises(MemoryError, match="1,048,576"):
                source.to_device(worker).numpy()
        x = on(worker)
        read = x.numpy()
        assert small.status(worker)["nbytes"] >= DATA.nbytes
        del x
        eventually(lambda: small.status(worker)["nbytes"] == 0)
    np.testing.assert_array_equal(read, DATA)
    with pytest.raises(eg.ClosedError):
        small.add()


@on_ray
def test_a_forked_child_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(cluster, "_pid", 0)
    worker = cluster.workers[0]
    assert not cluster.alive(worker)
    for use in cluster.add, lambda: cluster.status(worker), lambda: cluster.remove(worker):
        with pytest.raises(ConnectionError, match="belongs to the parent process"):
            use()


@on_ray
def test_a_worker_that_cannot_start_says_why(cluster):
    with pytest.raises(TimeoutError, match=r"room for .*abacus"):
        cluster.add(resources={"abacus": 1}, timeout=0.3)
    with pytest.raises(ModuleNotFoundError, match="no_such_ops"):
        eg.cluster.Cluster(load=["no_such_ops"])
    with pytest.raises(ValueError, match="already uses the Ray at"):
        eg.cluster.Cluster(address="127.0.0.1:1")
    assert list(map(cluster.alive, cluster.workers)) == [True, True]


@on_ray
def test_a_ray_that_we_start_is_private_and_outlasts_queued_work(tmp_path):
    script = """
        import atexit, os, signal, stat, subprocess, threading
        import ray, psutil, eagerly as eg
        from pathlib import Path

        # As if the machine had another address, which Ray would prefer.
        ray._private.services.node_ip_address_from_perspective = lambda address: "127.0.0.2"
        signal.signal(signal.SIGTERM, print)
        (worker,) = eg.cluster.Cluster().workers
        assert signal.getsignal(signal.SIGTERM) is print
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        ends = [c for each in family for c in each.net_connections() if c.status == "LISTEN"]
        assert {end.laddr.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}, ends
        assert not [each for each in family[1:] if "dashboard.py" in " ".join(each.cmdline())]
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.TOKEN
        folder = Path(ray._private.worker._global_node.get_temp_dir_path()).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        print(folder)

        executor, exiting = eg.current_executor(), threading.Event()
        atexit.register(exiting.set)
        executor.submit(exiting.wait)
        executor.submit(print, eg.sum(eg.ones(100, device=worker)))
    """
    folder, total = run(script, tmp_path).split()
    assert total == "100.0" and not Path(folder).exists()


@on_ray
def test_an_existing_cluster_of_two_nodes_is_used_and_left_running(tmp_path):
    script = """
        import numpy as np, pytest, ray, eagerly as eg
        from ray.cluster_utils import Cluster

        nodes, data = Cluster(), np.arange(1e5)
        nodes.add_node(resources={"left": 1}, include_dashboard=False)
        second = nodes.add_node(resources={"right": 1})

        ray.init(nodes.address)
        eg.cluster.Cluster(0).close()
        assert ray.is_initialized()
        cluster = eg.cluster.Cluster(1)
        ray.shutdown()
        assert not cluster.alive(cluster.workers[0])
        cluster.close()
        assert not ray.is_initialized()

        with eg.cluster.Cluster(0, address=nodes.address) as cluster:
            left, right = [cluster.add(resources={name: 1}) for name in ("left", "right")]
            lost = eg.asarray(data, device=right) + 1
            eg.wait([moved := lost.to_device(left)])
            nodes.remove_node(second, allow_graceful=False)
            with pytest.raises(ConnectionError, match=right.link.label):
                while True:  # the actor outlives its node for a moment
                    (lost + 1).numpy()
            read = (moved + 1).numpy()
        assert np.array_equal(read, data + 2)
        print(ray.is_initialized())
        nodes.shutdown()
    """
    assert run(script, tmp_path).split()[-1] == "False"
