"""Servers that are killed, frozen, restarted and drained, and those with settings of their own."""

import signal
import stat
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import trustme

import eagerly as eg
from eagerly.service import _messages as m
from tests import worker_ops
from tests.servers import TOKEN, eventually

pytestmark = pytest.mark.slow

DATA = np.arange(1000.0)
OPS = "--load", "tests.worker_ops"


def works(device):
    return float(eg.sum(eg.asarray(DATA, device=device) * 2)) == 2 * DATA.sum()


def busy(device, gate):
    """A tensor whose op has started on the worker, and ends when `gate` is removed."""
    pending = worker_ops.held(eg.asarray(DATA, device=device), gate=str(gate))
    eventually(gate.exists)
    return pending


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_worker_fails_what_is_pending_and_local_work_goes_on(start_server, tmp_path, number):
    server = start_server(*OPS)
    worker = server.connect(timeout=2)
    old = eg.asarray(DATA, device=worker) + 1
    running = busy(worker, tmp_path / "gate")
    queued, local = old * 2, eg.asarray(DATA) + 1
    server.process.send_signal(number)
    for tensor in running, queued, old:
        with pytest.raises(ConnectionError, match=f"{server.address} is unavailable"):
            tensor.numpy(timeout=20)
    assert running.status.code is queued.status.code is eg.Code.UNAVAILABLE
    np.testing.assert_array_equal(local.numpy(), DATA + 1)


def test_a_frozen_worker_ends_an_upload_and_a_connect_and_serves_again_once_thawed(start_server):
    server = start_server()
    worker = server.connect(timeout=1)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(ConnectionError, match="nothing was heard for 1 seconds"):
        eg.asarray(np.zeros(64 << 20, np.uint8), device=worker).numpy(timeout=20)
    with pytest.raises(ConnectionError, match=r"did not answer in 0\.2 seconds"):
        server.connect(timeout=0.2)
    server.process.send_signal(signal.SIGCONT)
    assert works(server.connect())
    eventually(lambda: len(server.status()["clients"]) == 1)


def test_neither_a_long_computation_nor_an_idle_client_is_taken_for_lost(start_server, tmp_path):
    server = start_server(*OPS, "--max-keep-alive-seconds", 1.5, "--max-requests", 1)
    worker, idle = server.connect(timeout=1.5), server.connect(timeout=1.5)
    pending = busy(worker, tmp_path / "gate")
    with eg.Executor().scope():
        behind = eg.asarray(DATA, device=worker)
    with pytest.raises(TimeoutError):
        pending.numpy(timeout=4)
    (tmp_path / "gate").unlink()
    np.testing.assert_array_equal((pending - behind).numpy(), 1)
    assert works(idle)


def test_a_call_that_keeps_the_workers_gil_costs_no_client_its_session(start_server):
    server = start_server(*OPS, "--max-keep-alive-seconds", 1.5)
    worker, other = server.connect(timeout=1), server.connect(timeout=1)
    assert float(worker_ops.keep_the_gil(eg.ones((), device=worker), seconds=3)) == 1
    assert works(other)


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket's name
        yield Path(folder, "socket")


@pytest.mark.parametrize("unix", [False, True])
def test_a_restarted_worker_knows_no_old_tensor_and_takes_new_clients(
    start_server, socket_path, unix
):
    first = start_server(listen=f"unix:{socket_path}" if unix else "127.0.0.1:0")
    host, old = eg.asarray(DATA), eg.asarray(DATA, device=first.connect())
    (old + host).numpy()
    first.process.kill()
    first.process.wait()
    with pytest.raises(ConnectionError, match="cannot use the worker"):
        first.connect()
    second = start_server(listen=first.address)
    new = second.connect()
    for use in old + 1, old.to_device(new):
        with pytest.raises(ConnectionError, match="connect again"):
            use.numpy()
    np.testing.assert_array_equal((eg.ones(1, device=new) + host).numpy(), DATA + 1)
    with pytest.raises(AssertionError, match="in use"):
        start_server(listen=first.address)
    if unix:
        assert stat.S_IMODE(socket_path.stat().st_mode) == 0o600
    second.process.terminate()
    assert second.process.wait(30) == 0 and not socket_path.exists()


def test_sigterm_lets_queued_work_end_and_takes_no_new_client(start_server, tmp_path):
    server = start_server(*OPS)
    worker, idle = server.connect(), server.connect()
    result = eg.sort(busy(worker, tmp_path / "gate") * 2)
    server.process.terminate()
    eventually(lambda: server.status()["health"] == "draining")
    with pytest.raises(ConnectionError, match="shutting down"):
        server.connect()
    eventually(lambda: idle.link.failure == "it is shutting down")
    (tmp_path / "gate").unlink()
    np.testing.assert_array_equal(result.numpy(), (DATA + 1) * 2)
    assert server.process.wait(30) == 0


@pytest.mark.parametrize("twice", [False, True])
def test_draining_ends_at_its_limit_or_a_second_signal(start_server, tmp_path, twice):
    server = start_server(*OPS, "--max-drain-seconds", 1000 if twice else 0.2)
    pending = busy(server.connect(), tmp_path / "gate")
    server.process.terminate()
    if twice:
        eventually(lambda: "draining" in server.log)
        server.process.send_signal(signal.SIGINT)
    with pytest.raises(ConnectionError, match="shutting down"):
        pending.numpy(timeout=30)
    assert server.process.wait(30) == 1


def test_limits_on_connections_and_silence_refuse_some_and_serve_the_rest(start_server, raw):
    limits = "--max-handshake-seconds", 2, "--max-keep-alive-seconds", 2, "--max-connections", 2
    server = start_server(*limits)
    mute = [raw(server) for _ in range(150)]
    worker, vanished = server.connect(), raw(server).greet()
    vanished.ask(m.Put("int8", (10**6,)), bytes(10**6))
    with pytest.raises(ConnectionError, match="limit of 2 connections"):
        server.connect()
    assert all("no hello came" in each.receive().reason for each in mute)
    assert "nothing was heard for 2 seconds" in vanished.receive().reason
    assert server.status()["nbytes"] == 0
    assert works(worker) and works(server.connect())


def test_tls_is_verified(start_server, tmp_path):
    authority, trusted, other = trustme.CA(), tmp_path / "ca.pem", tmp_path / "other.pem"
    authority.cert_pem.write_to_path(trusted)
    trustme.CA().cert_pem.write_to_path(other)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "worker.pem"
    )
    server = start_server("--tls-cert", tmp_path / "worker.pem", *OPS)
    for tls in True, other:
        with pytest.raises(ConnectionError, match="certificate verify failed"):
            server.connect(tls=tls)
    with pytest.raises(ConnectionError, match="mismatch"):
        eg.connect(server.address.replace("127.0.0.1", "localhost"), token=TOKEN, tls=trusted)
    with pytest.raises(ConnectionError, match="TLS"):
        server.connect()
    array = np.random.default_rng(0).random(1 << 20)
    there = eg.asarray(array, device=server.connect(tls=trusted, timeout=1))
    there = worker_ops.keep_the_gil(there, seconds=2)
    np.testing.assert_array_equal((there + 1).numpy(), array + 1)


def test_a_token_is_generated_for_its_owner_alone_and_kept(start_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("EAGERLY_TOKEN", raising=False)
    server, file = start_server(token=None), tmp_path / ".eagerly" / "token"
    token = file.read_text().strip()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and len(token) > 40
    assert str(file) in server.log and token not in server.log
    assert works(server.connect(token=None))
    assert works(start_server(token=None).connect(token=token))
    assert works(start_server("--token-file", file).connect(token=token))
    file.chmod(0o644)
    with pytest.raises(AssertionError, match="other users can read"):
        start_server(token=None)


def test_metrics_count_clients_and_requests(start_server):
    server = start_server("--metrics", "127.0.0.1:0")
    assert works(server.connect())
    url = server.log.partition("metrics are at ")[2].split()[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        lines = response.read().decode().splitlines()
    assert "eagerly_clients 1.0" in lines and "eagerly_requests_total 0.0" not in lines


def test_ctrl_c_ends_a_wait_and_a_normal_exit_finishes_queued_writes(server, worker, tmp_path):
    program = f"""
import eagerly as eg
from tests import worker_ops
worker = eg.connect({server.address!r}, token={TOKEN!r})
try:
    worker_ops.held(eg.zeros(1, device=worker), gate={str(tmp_path / "gate")!r}).numpy()
except KeyboardInterrupt:
    worker.variable("last words", 0).assign(42)
    print(flush=True)
"""
    command = [sys.executable, "-W", "error", "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]) as client:
        eventually((tmp_path / "gate").exists)
        client.send_signal(signal.SIGINT)
        client.stdout.readline()
        (tmp_path / "gate").unlink()
    assert client.returncode == 0
    assert int(worker.variable("last words").read()) == 42


def test_a_write_after_a_lost_call_of_a_graph_is_made(start_server, tmp_path):
    eg.function(lambda a, b: a + b).trace(*[eg.asarray(DATA)] * 2).save(tmp_path / "add")
    first = start_server("--graph", f"add={tmp_path / 'add'}")
    add = first.connect().graph("add")
    add(DATA, DATA).numpy()
    first.process.kill()
    first.process.wait()
    with pytest.raises(ConnectionError):
        add(DATA, DATA).numpy()
    steps = start_server().connect().variable("steps", 0)
    steps.assign_add(1)
    eg.sync()
    assert steps.read().item() == 1


def test_a_loop_in_a_shared_graph_ends_with_its_client(start_server, tmp_path):
    endless = eg.function(lambda i: eg.while_loop(lambda i: i >= 0, lambda i: i + 1, i))
    endless.trace(eg.asarray(0)).save(tmp_path / "endless")
    server = start_server("--graph", f"endless={tmp_path / 'endless'}")
    client = server.connect()
    result = client.graph("endless")(0)
    eventually(lambda: server.status()["clients"][0]["running"])
    client.close()
    with pytest.raises(ConnectionError):
        result.numpy()
    eventually(lambda: server.status()["failures"])
    server.process.terminate()
    assert server.process.wait(30) == 0  # so no batch was abandoned
