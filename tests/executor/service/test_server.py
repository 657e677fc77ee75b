"""One real server, which every test here shares, and its clients."""

import json
import os
import random
import socket
import ssl
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import eagerly as eg
from eagerly.service import _messages as m
from eagerly.service._channel import MARK, PREFIX
from eagerly.tools.cli import main
from tests import worker_ops
from tests.servers import TOKEN, eventually

DATA = np.arange(1000.0)


def works(device):
    return float(eg.sum(eg.asarray(DATA, device=device) * 2)) == 2 * DATA.sum()


def clients_named(server, name):
    return [each for each in server.status()["clients"] if each["name"] == name]


def client_numbers(server):
    return {each["number"] for each in server.status()["clients"]}


def test_an_operators_op_runs_in_the_workers_process(server, worker):
    assert int(worker_ops.process_id(eg.zeros(1, device=worker))) == server.process.pid


def test_an_op_that_the_worker_lacks_says_so(worker):
    mine = eg.define_op(lambda x: x, name="only_here")
    with pytest.raises(ValueError, match="there is no op 'only_here'"):
        mine(eg.zeros(1, device=worker)).numpy()


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("known", worker_ops.RefusedError),
        ("unknown", worker_ops.RefusedError),
        ("exit", RuntimeError),
    ],
)
def test_a_late_error_keeps_its_type_and_names_the_line_and_the_worker(server, worker, how, kind):
    line = sys._getframe().f_lineno + 1
    failed = worker_ops.refuse(eg.zeros(1, device=worker), how=how)
    with pytest.raises(kind, match="not this") as caught:
        failed.numpy()
    notes = " ".join(caught.value.__notes__)
    assert f"{__file__}:{line}" in notes and server.address in notes
    assert works(worker)


def test_a_graph_that_was_traced_on_the_host_branches_on_the_worker(worker):
    def halve(x):
        return eg.while_loop(lambda y: eg.max(y) > 1, lambda y: y / 2, x * 2) + 1

    graph = eg.function(halve).trace(eg.asarray(DATA))
    result = graph(eg.asarray(DATA, device=worker))
    assert result.device is worker
    np.testing.assert_array_equal(result.numpy(), DATA / 1024 + 1)


def test_long_batches_hold_up_no_other_executor_or_client(server, worker, tmp_path):
    gates, pending = [tmp_path / str(index) for index in range(4)], []
    for gate in gates:
        with eg.Executor().scope():
            pending.append(worker_ops.held(eg.zeros(1, device=worker), gate=str(gate)))
    eventually(lambda: all(gate.exists() for gate in gates))
    with server.connect() as other:
        assert works(worker) and works(other)
        assert int(worker_ops.process_id(eg.zeros(1, device=other)))
    assert sum(each["running"] for each in server.status()["clients"]) == 4
    for gate in gates:
        gate.unlink()
    assert [float(each[0]) for each in pending] == [1] * 4


def test_a_large_array_goes_both_ways_and_a_larger_one_is_refused(worker):
    array = np.random.default_rng(0).integers(256, size=30 << 20, dtype=np.uint8)
    there = eg.asarray(array, device=worker)
    assert np.array_equal(there.numpy(), array)
    with pytest.raises(MemoryError, match="past the limit of 41,943,040"):
        eg.asarray(np.zeros(41 << 20, np.uint8), device=worker).numpy()
    refused = eg.asarray(np.zeros(39 << 20, np.uint8), device=worker)
    with pytest.raises(MemoryError, match="this client past the limit of 67,108,864"):
        refused.numpy()
    assert refused.status.code is eg.Code.RESOURCE_EXHAUSTED
    assert works(worker)


def test_a_hundred_clients_compute_at_once(server):
    everyone = threading.Barrier(100, timeout=60)

    def client(number):
        with server.connect(timeout=60) as device, eg.Executor():
            x = eg.asarray(DATA + number, device=device)
            total = device.variable("hundred", 0)
            everyone.wait()
            total.assign_add(number)
            result = float(eg.sum(x * 2))
            everyone.wait()
            return result, int(total.read())

    with ThreadPoolExecutor(100) as pool:
        results = list(pool.map(client, range(100)))
    assert results == [(2 * (DATA + number).sum(), 4950) for number in range(100)]


def test_closing_frees_everything_and_old_tensors_say_why(server):
    others = client_numbers(server)  # the device contract's clients stay for the whole run
    with server.connect() as device:
        x = eg.asarray(DATA, device=device)
        eg.sync()
        (ours,) = client_numbers(server) - others
    with pytest.raises(ConnectionError, match="this client closed"):
        x.numpy()
    eventually(lambda: ours not in client_numbers(server))


def test_a_wrong_token_is_refused_and_not_logged(server):
    with pytest.raises(PermissionError, match="the token is wrong"):
        eg.connect(server.address, token="some-other-token")
    with pytest.raises(PermissionError):
        eg.worker_status(server.address, token=TOKEN[:-1])
    assert "the token is wrong" in server.log and "some-other-token" not in server.log


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda frame: frame(m.Hello(m.VERSION + 1, TOKEN)), "protocol version 1, not 2"),
        (lambda frame: frame(m.Hello(m.VERSION, "wrong", pulse_for=1)), "token is wrong"),
        (lambda frame: frame(m.Hello(m.VERSION, TOKEN, pulse_for=0)), "no such client"),
        (lambda frame: frame(m.Get(1)), "malformed"),
        (lambda frame: PREFIX.pack(MARK, 0, 5000, 0), "limit of 4,096"),
        (lambda frame: PREFIX.pack(MARK, 0, 10, 1), "limit of 0"),
        (lambda frame: b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "does not speak"),
    ],
)
def test_only_a_hello_of_this_version_opens_a_session(server, raw, data, cause):
    client = raw(server)
    client.socket.sendall(data(raw.frame))
    assert cause in client.receive().reason
    assert client.receive() is None


def test_a_client_s_number_does_not_claim_its_pulse(server, raw):
    welcome = raw(server).ask(m.Hello(m.VERSION, TOKEN, "owner"))
    (number,) = [each["number"] for each in server.status()["clients"] if each["name"] == "owner"]
    assert "no such client" in raw(server).ask(m.Hello(m.VERSION, TOKEN, pulse_for=number)).reason
    (owner := raw(server)).socket.sendall(
        raw.frame(m.Hello(m.VERSION, TOKEN, pulse_for=welcome.pulse_for))
    )
    assert owner.socket.recv(4) == b"beat"


def test_an_address_that_cannot_be_bound_is_named(server, tmp_path):
    missing, long = f"unix:{tmp_path}/missing/socket", f"unix:{tmp_path}/{'x' * 200}"
    for address in server.address, missing, long:
        with pytest.raises(OSError, match=f"cannot listen on {address}: "):
            eg.serve(address, token=TOKEN)
    with pytest.raises(OSError, match=f"cannot listen on {server.address}: .*in use"):
        eg.serve("127.0.0.1:0", token=TOKEN, metrics=server.address)


@pytest.mark.parametrize("lengths", [(2**32 - 1, 0), (10, 2**63)])
def test_an_oversized_message_is_refused_before_it_is_sent(server, raw, lengths):
    client = raw(server).greet()
    client.socket.sendall(PREFIX.pack(MARK, 1, *lengths))
    assert "more than the limit" in client.receive().reason


def test_cut_and_malformed_messages_harm_only_their_own_connection(server, worker, raw):
    script = {"inputs": 1, "ops": [{"op": "sin", "attrs": {}, "operands": []}]}
    script = json.dumps({**script, "steps": [[0, -1]], "outputs": [0]}).encode()
    stream = b"".join(
        [
            raw.frame(m.Put("float32", (2, 3)), bytes(24)),
            raw.frame(m.Run(7, [1], script, {"divide": "raise"})),
            raw.frame(m.Run(7, [m.Inline("int8", (2,), b"ab")], free=[5])),
            raw.frame(m.CallGraph("score", [1])),
            raw.frame(m.UseVariable("nobody's", "read")),
            raw.frame(m.Get(1)),
        ]
    )
    rng, before = random.Random(0), server.status()["nbytes"]
    for _ in range(200):
        data = bytearray(stream[: rng.choice([None, rng.randrange(len(stream))])])
        for _ in range(rng.randrange(4) if data else 0):
            data[rng.randrange(len(data))] = rng.randrange(256)
        client = raw(server).greet("fuzz")
        with suppress(OSError):  # the worker may hang up first
            client.socket.sendall(data)
            client.socket.shutdown(socket.SHUT_WR)
            while client.receive() is not None:
                pass
        client.close()
    eventually(lambda: not clients_named(server, "fuzz") and server.status()["nbytes"] <= before)
    assert works(worker) and "Traceback" not in server.log


def test_a_client_that_never_reads_stalls_only_itself(server, worker, raw):
    client, before = raw(server).greet("deaf"), server.status()["nbytes"]
    (key,) = client.ask(m.Put("uint8", (8 << 20,)), bytes(8 << 20)).values
    client.socket.sendall(raw.frame(m.Get(key)) * 1000)
    eventually(lambda: clients_named(server, "deaf")[0]["requests"] > 32)
    assert works(worker)
    (report,) = clients_named(server, "deaf")
    assert report["requests"] < 40 and report["nbytes"] < 11 << 20
    client.close()
    eventually(lambda: not clients_named(server, "deaf") and server.status()["nbytes"] <= before)


def test_status_shows_a_clients_text_as_text(server, raw, capsys, monkeypatch):
    raw(server).greet("\x1b[2J\nERROR forged")
    monkeypatch.setenv("EAGERLY_TOKEN", TOKEN)
    assert main(["status", server.address]) == 0
    for text in capsys.readouterr().out, server.log:
        assert r"'\x1b[2J\nERROR forged'" in text and "\x1b" not in text
    assert main(["status", server.address, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["graphs"] == ["count", "score"]
    monkeypatch.setenv("EAGERLY_TOKEN", "wrong")
    assert main(["status", server.address]) == 1
    assert "the token is wrong" in capsys.readouterr().err


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_connects_for_itself(server, worker):
    x = eg.asarray(DATA, device=worker)
    eg.sync()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            with pytest.raises(ConnectionError, match="belongs to the parent process"):
                (x + 1).numpy()
            del x
            worker.close()
            os._exit(not works(server.connect()))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal((x + 1).numpy(), DATA + 1)


@pytest.fixture
def no_sockets(monkeypatch):
    """So that a fault in a guard could not reach any address."""

    def refuse(*args, **kwargs):
        pytest.fail("a socket was made, or a name looked up")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    for name in "open_tcp_stream", "open_tcp_listeners", "run":
        monkeypatch.setattr(f"trio.{name}", refuse)
    monkeypatch.setattr("prometheus_client.start_http_server", refuse)


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.invalid:1"])
def test_any_address_but_loopback_needs_tls(address, no_sockets, capsys):
    with pytest.raises(ValueError, match="needs TLS"):
        eg.connect(address, token=TOKEN, tls=False)
    assert main(["serve", "--listen", address]) == 1
    assert "needs TLS" in capsys.readouterr().err
    with pytest.raises(ValueError, match="loopback port"):
        eg.serve("127.0.0.1:0", token=TOKEN, metrics=address)
    verifying = eg.service._addresses.client_tls(eg.service._addresses.Address.parse(address), None)
    assert verifying.check_hostname and verifying.verify_mode == ssl.CERT_REQUIRED


def test_the_generated_token_is_not_offered_to_another_machine(no_sockets, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("EAGERLY_TOKEN", raising=False)
    (tmp_path / ".eagerly").mkdir()
    (tmp_path / ".eagerly" / "token").write_text("secret")
    with pytest.raises(PermissionError, match="needs a token"):
        eg.connect("worker.invalid:1")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"address": "7070"}, "HOST:PORT"),
        ({"address": "::1:7070"}, "HOST:PORT"),
        ({"token": " "}, "1 to 1024 bytes"),
        ({"timeout": 0}, "timeout"),
        ({"tls": ssl._create_unverified_context()}, "must verify"),
    ],
)
def test_a_mistake_in_connecting_names_its_cause(no_sockets, arguments, cause):
    options = {"address": "127.0.0.1:1", "token": TOKEN, **arguments}
    with pytest.raises(ValueError, match=cause):
        eg.connect(options.pop("address"), **options)


def test_narrow_elements_count_at_their_own_size(worker):
    count = 9_000_000  # past the limit at 8 bytes each
    assert bool(eg.all(eg.zeros(count, dtype=eg.uint8, device=worker) + 1 > 0))


def test_an_op_may_have_more_small_operands_than_fit_in_a_message(worker, monkeypatch):
    monkeypatch.setattr("eagerly.service._client.MAX_HEADER", 8192)
    monkeypatch.setattr("eagerly.service._remote._INLINE_BUDGET", 4096)
    rows = np.arange(50 * 32.0).reshape(-1, 32)
    stacked = eg.stack([eg.asarray(row, device=worker) for row in rows])
    np.testing.assert_array_equal(stacked.numpy(), rows)


@pytest.mark.parametrize("value", [1e9, np.int64(1), 0, 2**64])
def test_a_limit_that_no_client_could_be_told_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="the limit client_bytes must be"):
        eg.WorkerLimits(client_bytes=value)
