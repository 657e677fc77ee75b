"""The web endpoint and the trio pipeline: their answers, backpressure and cancellation."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import trio
import trio.testing

import eagerly as eg
import trio_pipeline
import web_endpoint
from trio_pipeline import Request, tone


@asynccontextmanager
async def serving(executor):
    """Gives a function that sends a request, and gives the connection."""
    endpoint = web_endpoint.Endpoint(executor)
    async with await asyncio.start_server(endpoint.serve, "127.0.0.1", 0) as server:

        async def send(target):
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(f"GET {target} HTTP/1.0\r\n\r\n".encode())
            return reader, writer

        yield send


async def answer(reader, writer):
    with closing(writer):
        head, body = (await reader.read()).split(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_the_endpoint_runs_as_a_script_and_stops_at_ctrl_c():
    command = [sys.executable, web_endpoint.__file__, "--port", "0"]
    # A shell's background job ignores SIGINT, and so would its child, unless we handle it here.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        signal.signal(signal.SIGINT, previous)
        try:
            url = urlsplit(server.stdout.readline().strip())
            with closing(HTTPConnection("127.0.0.1", url.port)) as connection:
                connection.request("GET", url.path)
                assert json.load(connection.getresponse())["area"] == pytest.approx(1.5, abs=0.05)
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def test_requests_await_room_and_one_that_hangs_up_is_cancelled(gate, monkeypatch):
    monkeypatch.setattr(web_endpoint, "MAX_REQUESTS", 2)
    executor = eg.Executor(in_flight_limit=16, on_error="continue")
    shut, counts = gate(executor), executor.statistics

    async def main():
        async with serving(executor) as send:
            _, quitter = await send("/mandelbrot?steps=10000")
            await until(lambda: counts().waiting_for_room == 1)
            patient = await send("/mandelbrot?steps=20")
            await until(lambda: counts().waiting_for_room == 2)
            assert 1 < counts().in_flight <= 16
            assert (await answer(*await send("/mandelbrot")))[0] == 503
            for target in "/other", "/mandelbrot?steps=0", "/mandelbrot?steps=x":
                assert (await answer(*await send(target)))[0] == 400
            quitter.close()
            await until(lambda: counts().cancelled)
            shut.open()
            assert await answer(*patient) == (200, {"area": pytest.approx(1.73, abs=0.05)})

    asyncio.run(main())
    assert counts().completed < 100


def test_the_pipeline_gives_each_pitch_in_order(capsys):
    trio.run(trio_pipeline.main)
    expected = [f"tone {hertz} is at {hertz} Hz" for hertz in range(110, 1000, 110)]
    expected[3] = "tone 440 was cancelled"
    assert capsys.readouterr().out.splitlines() == expected


def test_a_stalled_stage_holds_up_the_source_and_a_late_request_is_cancelled(gate):
    spectra, peaks = (eg.Executor(in_flight_limit=4, on_error="continue") for _ in range(2))
    shut, clock, taken, pitches = gate(spectra), trio.testing.MockClock(), [], []

    async def requests():
        for hertz in range(1, 21):
            taken.append(hertz)
            yield Request("", tone(hertz), 5 if hertz == 1 else 10)

    async def sink(name, hertz):
        pitches.append(hertz)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio_pipeline.run, requests(), sink, spectra, peaks)
            await trio.testing.wait_all_tasks_blocked()
            assert len(taken) <= 4
            clock.jump(6)
            await trio.testing.wait_all_tasks_blocked()
            assert (spectra.statistics().cancelled, peaks.statistics().cancelled) == (1, 2)
            shut.open()

    trio.run(main, clock=clock)
    assert pitches == [None, *range(2, 21)]
