"""The worker and its device, with no transport between them."""

import copy
import json
import random
import tracemalloc
import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly._devices._encoding import encode_step
from eagerly._ir._op import Kind, registry
from eagerly._ir._steps import Step
from eagerly._running import scheduler
from eagerly.ops._core._examples import Sampler
from eagerly.service import _messages as m
from eagerly.service import _worker
from eagerly.service._worker import Worker
from tests import worker_ops
from tests.servers import eventually

MB = 1 << 20
DATA = np.arange(1000.0)
OPS = [
    op
    for op in registry.values()
    if op.example and not (op.user_code or op.is_transfer or op.kind is Kind.COMPOSITE)
]


@pytest.fixture
def host():
    return Worker(eg.WorkerLimits(client_bytes=8 * MB, total_bytes=12 * MB))


def sent(device, kind):
    return [request for request in device.link.requests if isinstance(request, kind)]


def script(ops, steps, outputs, inputs=1):
    ops = [{"op": name, "attrs": attrs, "operands": []} for name, attrs in ops]
    return json.dumps({"inputs": inputs, "ops": ops, "steps": steps, "outputs": outputs}).encode()


def put(session, array):
    request = m.Put(array.dtype.name, array.shape)
    return session.handle(request, m.payload_of(array).copy())[0].values[0]


def test_queued_ops_and_their_scalars_go_as_one_message(host, direct, gate):
    device = direct(host)
    x = eg.asarray(DATA, device=device)
    shut = gate()
    for step in range(200):
        x = x + float(step)
    shut.open()
    np.testing.assert_array_equal(x.numpy(), DATA + sum(range(200)))
    assert [len(sent(device, kind)) for kind in (m.Put, m.Run, m.Get)] == [1, 1, 1]


def test_a_traced_function_and_its_constants_are_sent_once(host, direct):
    device, weights = direct(host), eg.asarray(DATA)
    traced = eg.function(lambda x: eg.tanh(x * weights) + 1)
    x = eg.asarray(DATA, device=device)
    for _ in range(5):
        np.testing.assert_array_equal(traced(x).numpy(), np.tanh(DATA * DATA) + 1)
    assert [run.script is not None for run in sent(device, m.Run)] == [True] + [False] * 4
    assert len(sent(device, m.Put)) == 2


def test_a_program_that_the_worker_forgot_is_sent_again(host, direct, monkeypatch):
    monkeypatch.setattr(_worker, "MAX_PROGRAMS", 1)
    x = eg.asarray(DATA, device=direct(host))
    for name in ["sin", "cos"] * 2:
        np.testing.assert_array_equal(getattr(eg, name)(x).numpy(), getattr(np, name)(DATA))
    assert len(x.device.link.session._graphs) == 1
    assert len(sent(x.device, m.Run)) == 6


def test_a_dropped_value_is_freed_with_nothing_to_follow(host, direct):
    x = eg.asarray(DATA, device=direct(host))
    view = (x + 1)[:2]
    eg.sync()
    assert 2 * DATA.nbytes <= host.ledger.used < 3 * DATA.nbytes
    del x
    eventually(lambda: host.ledger.used < 2 * DATA.nbytes)
    assert host.ledger.used > DATA.nbytes  # a view keeps all of its base
    del view
    eventually(lambda: host.ledger.used == 0)


def test_a_free_is_never_overtaken_by_the_op_that_needs_the_room(host, direct):
    device = direct(host)
    for _ in range(20):
        x = eg.asarray(np.zeros(5 * MB, np.uint8), device=device)
        eg.sync()
        del x


def test_values_go_between_workers_by_reference(direct):
    first, second = direct(Worker()), direct(Worker())
    there = (eg.asarray(DATA, device=first) + 1)[::-1].to_device(second)
    np.testing.assert_array_equal(there.numpy(), DATA[::-1] + 1)
    assert not sent(first, m.Get)


def test_a_client_cannot_name_the_values_or_programs_of_another(host):
    mine, theirs = host.open(), host.open()
    key = put(mine, DATA)
    mine.handle(m.Run(0, [key], script([("sin", {})], [[0, -1]], [0])))
    assert theirs.handle(m.Get(key, free=[key]))[0].types[0] == ("builtins", "KeyError")
    assert theirs.handle(m.Run(0, [key]))[0] == m.Forgotten()
    assert mine.handle(m.Get(key))[1].tobytes() == DATA.tobytes()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: eg.sum(x[:, None] * eg.concat([x, x])),
        lambda x: eg.sum(eg.sort(eg.broadcast_to(x, (1000, 1000)))),
        lambda x: eg.repeat(x, eg.full(1000, 10**5, device=x.device)),
        lambda x: eg.nonzero(eg.broadcast_to(x > 0, (1000, 1000)))[0],
        lambda x: eg.broadcast_to(x, (10**9, 1000)),
        lambda x: eg.broadcast_to(x, (1048, 1000)),
    ],
    ids=["intermediate", "scratch", "counts", "unknown lengths", "view", "read"],
)
def test_memory_is_refused_before_it_is_allocated(host, direct, work):
    x = eg.asarray(DATA, device=direct(host))
    eg.warm_up()
    with pytest.raises(MemoryError):  # the first time, modules are imported too
        work(x).numpy()
    eg.sync()
    scheduler.wait_for_token()
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match="limit of 8,388,608"):
            work(x).numpy()
        assert tracemalloc.get_traced_memory()[1] < 4 * MB
    finally:
        tracemalloc.stop()
    assert float(eg.sum(x)) == DATA.sum()


def test_a_long_chain_needs_room_only_for_what_is_alive(host, direct, gate):
    x = eg.asarray(np.zeros(MB // 8), device=direct(host))
    shut = gate()
    for _ in range(50):
        x = x + 1
    shut.open()
    assert x.numpy()[0] == 50
    assert len(sent(x.device, m.Run)) == 1


def test_clients_together_are_held_to_the_total(host, direct):
    first, second, block = direct(host), direct(host), np.zeros(7 * MB, np.uint8)
    held = eg.asarray(block, device=first)
    with pytest.raises(MemoryError, match="the worker past the limit"):
        eg.asarray(block, device=second).numpy()
    first.close()
    assert eg.asarray(block, device=second).numpy().size == held.size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (script([("sin", {})], [[0, 0]], [0]), "neither an input nor an earlier step"),
        (script([("sin", {})], [[-1, -1]], [0]), "names op -1"),
        (script([("sin", {})], [[0, -1]], [1]), "slot 1"),
        (script([("sin", {})], [[0, -1]], [0], inputs=10**12), "takes 1000000000000 inputs"),
        (script([("os.system", {})], [[0, -1]], [0]), "there is no op"),
        (script([("asarray", {"dtype": {"dtype": "int8"}})], [[0, -1]], [0]), "private"),
        (script([("astype", {"dtype": {"dtype": "object"}})], [[0, -1]], [0]), "no dtype"),
        (script([("softmax", {"axis": [0]})], [], []), "no op for a worker"),
        (script([("roll", {"shift": [1] * 5000})], [], []), "more than 4,096 bytes"),
        (script([("reshape", {"shape": [2000]})], [[0, -1]], [0]), "reshape"),
        (script([("reshape", {"shape": [{"formula": ["+", 1, 1]}]})], [], []), "no op for a"),
        (script([("sin", {"out": {"graph": {}}})], [], []), "graph cannot be an attribute"),
        (b"[" * 100_000, "object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_program_is_refused_with_its_cause(host, text, cause):
    session = host.open()
    assert cause in session.handle(m.Run(0, [put(session, DATA)], text))[0].message


@pytest.mark.parametrize(
    ("dtype", "shape", "data"),
    [
        ("int8", (4,), b"abc"),
        ("O", (1,), bytes(8)),
        ("bool", (1,), b"\2"),
        ("int8", (0, 2**62), b""),
    ],
)
def test_bytes_must_be_the_array_that_they_are_said_to_be(host, dtype, shape, data):
    session = host.open()
    assert isinstance(session.handle(m.Put(dtype, shape), np.frombuffer(data, "u1"))[0], m.Failed)
    run = m.Run(0, [m.Inline(dtype, shape, data)], script([], [], [-1]))
    assert isinstance(session.handle(run)[0], m.Failed)


def test_a_client_cannot_spoil_the_calls_that_are_cached_for_others(host):
    session, spelling = host.open(), repr({"how": "known"})
    for how in "exit", "known":
        text = script([("refuse", {"how": how, "_spelling": spelling})], [[0, -1]], [0])
        reply = session.handle(m.Run(0, [put(session, DATA)], text))[0]
    assert reply.types[0] == (worker_ops.__name__, "RefusedError")


def _mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        value = copy.copy(value)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = _mutated(value[key], rng)
        return value
    odd = [None, True, -1, 0, 1, 2, 3, 63, -(2**63), 2**31, 2**62, 10**30, 0.5, "", [], [0, 0], {}]
    return rng.choice([*odd, [value], {"dtype": "complex64"}, {"float": "nan"}])


@pytest.mark.parametrize("rounds", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_any_op_with_spoilt_attributes_or_operands_fails_or_gives_readable_values(host, rounds):
    dtypes, outcomes = [np.dtype(code) for code in "?bilBefdD"], set()
    for op in OPS:
        seed = zlib.crc32(op.name.encode())
        rng, draw = random.Random(seed), Sampler(np.random.default_rng(seed), dtypes)
        for _ in range(rounds):
            session, (arrays, attrs) = host.open(), op.example(draw)
            attrs = encode_step(Step(op, tuple(attrs.items()), ()), None)["attrs"]
            if attrs and rng.random() < 0.6:
                attrs = _mutated(attrs, rng)
            else:
                at = rng.randrange(len(arrays) + 1)
                others = [draw.array(draw.shape(), draw.dtype()) for _ in range(rng.randrange(3))]
                arrays = [*arrays[:at], *others, *arrays[at + 1 :]]
            slots = [~at for at in range(len(arrays))]
            text = script([(op.name, attrs)], [[0, *slots]], [0], len(arrays))
            reply, _ = session.handle(m.Run(0, [put(session, x) for x in arrays], text))
            outcomes.add(type(reply))
            for key in getattr(reply, "values", ()):
                array = session._values[key].array
                assert type(array) is np.ndarray and array.dtype.kind in "biufc", text
                got, payload = session.handle(m.Get(key))
                assert isinstance(got, m.Failed) or payload.size == array.nbytes, text
            array = payload = None
            session.close()
    assert outcomes == {m.Done, m.Failed}
    assert host.ledger.used == 0
