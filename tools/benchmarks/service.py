"""A worker in another process, on loopback: pipelined small ops, and a large round trip."""

import multiprocessing
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import eagerly as eg

from . import isolation, libraries, ray_actors
from .harness import OURS, Case, Line, Settings, Target
from .libraries import uniform

SOCKET = "raw socket"


def _mixed(xp: Any, x: Any, b: Any, step: int) -> Any:
    if step % 2:
        return x @ b if step % 4 == 1 else x - b
    return x * 0.5 if step % 4 else xp.tanh(x)


# Each is one op, given the running value, a tensor and the number of the step.
STEPS: dict[str, Callable[[Any, Any, Any, int], Any]] = {
    "x + b": lambda xp, x, b, step: x + b,
    "x + step": lambda xp, x, b, step: x + float(step % 100),
    "tanh, @, * and - in turn": _mixed,
}


@contextmanager
def _worker() -> Iterator[eg.Device]:
    token = secrets.token_urlsafe()
    command = [sys.executable, "-m", "eagerly.tools", "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(
        [*command, "--log-level", "warning"],
        env={**os.environ, "EAGERLY_TOKEN": token},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout is not None
            with eg.connect(process.stdout.readline().strip(), token=token) as device:
                yield device
        finally:
            process.terminate()


def _fill(connection: socket.socket, view: memoryview) -> bool:
    """Receive into all of `view`. False if the peer has closed."""
    while view:
        if not (count := connection.recv_into(view, len(view), socket.MSG_WAITALL)):
            return False
        view = view[count:]
    return True


def _echo(parent: Connection) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        parent.send(listener.getsockname())
        with listener.accept()[0] as connection:
            length = bytearray(8)
            while _fill(connection, memoryview(length)):
                array = np.empty(int.from_bytes(length), np.uint8)
                _fill(connection, array.data)
                connection.sendall(array.data)


@contextmanager
def _raw_socket() -> Iterator[Callable[[Any], Any]]:
    """Sends an array's bytes to another process, which sends them back. Nothing is copied."""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=_echo, args=(there,), daemon=True)
    process.start()

    def round_trip(array: Any) -> Any:
        connection.sendall(array.nbytes.to_bytes(8))
        connection.sendall(array.data)
        result = np.empty_like(array)
        _fill(connection, result.data.cast("B"))
        return result

    with here, there, socket.create_connection(here.recv()) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield round_trip
    process.join()


def chain(name: str, steps: int, xp: Any, x: Any, b: Any) -> Any:
    apply = STEPS[name]
    for step in range(steps):
        x = apply(xp, x, b, step)
    return np.asarray(x)


def _small_ops(worker: eg.Device, name: str, settings: Settings, with_ray: bool) -> Iterator[Case]:
    steps = settings.size(5000)
    x, b = uniform(2, (4, 4))
    there = [eg.asarray(each, device=worker) + 0 for each in (x, b)]
    contenders: dict[str, Callable[[], Any]] = {OURS: partial(chain, name, steps, eg, *there)}
    expected = partial(chain, name, steps, np, x, b)
    title = f"{steps:,} pipelined ops on 16 elements: {name}"
    with_ray &= settings.match in title  # it takes seconds to start
    targets = [Target([ray_actors.PLAIN], 10), Target([ray_actors.COMPILED], 10)]
    with ExitStack() as stack:
        if with_ray:
            contenders |= stack.enter_context(ray_actors.contenders(STEPS[name], x, b, steps))
        yield Case(title, contenders, targets, expected, per=steps)


def _round_trip(worker: eg.Device, raw: Callable[[Any], Any], count: int) -> Case:
    (array,) = uniform(1, (count,))
    tensor = eg.asarray(array)
    contenders = {OURS: lambda: tensor.to_device(worker).numpy(), SOCKET: lambda: raw(array)}
    title = f"{array.nbytes / 2**20:g} MB there and back"
    return Case(title, contenders, [Target([SOCKET], 0.5)], lambda: array)


def service(settings: Settings) -> Iterator[Case | Line]:
    with_ray = libraries.installed("ray")
    if with_ray and not isolation.has_only_loopback():
        with_ray = False
        yield Line("Ray is left out, since it could reach other hosts", verdict=isolation.HOW)
    with _worker() as worker:
        for name in STEPS:
            yield from _small_ops(worker, name, settings, with_ray)
        with _raw_socket() as raw:
            for megabytes in 64, 200:
                yield _round_trip(worker, raw, settings.size(megabytes << 18))
