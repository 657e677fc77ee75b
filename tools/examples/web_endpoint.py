"""A web endpoint on asyncio: GET /mandelbrot?steps=200 gives the area of the set, as JSON.

A request awaits room before it queues each piece of its work, so a burst of them cannot fill the
memory or block the loop. When a client hangs up, the rest of its work is cancelled.
"""

import argparse
import asyncio
import json
from contextlib import closing, suppress
from http import HTTPStatus
from urllib.parse import parse_qs, urlsplit

import eagerly as eg

MAX_STEPS = 10_000
MAX_REQUESTS = 64  # being served; any more are turned away
HEADER_SECONDS = 10
SIDE = 400
NODES_PER_STEP = 2


async def area(executor: eg.Executor, steps: int) -> float:
    """The area of the points that are still near the origin after `steps` of z = z*z + c."""
    with executor.scope() as request:
        try:
            async with executor.scope(reserve=8):
                axis = eg.linspace(-2, 2, SIDE, dtype=eg.float32)
                z = c = axis + axis[:, None] * 1j
            for _ in range(steps):
                async with executor.scope(reserve=NODES_PER_STEP):
                    z = z * z + c
            async with executor.scope(reserve=8):
                share = eg.mean(eg.abs(z) <= 2)
            return 16 * float(await share)
        finally:
            request.cancel()  # a cancelled task stops waiting, but its nodes would still run


class Endpoint:
    def __init__(self, executor: eg.Executor) -> None:
        self.executor = executor
        self.requests = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, EOFError, TimeoutError):
            try:
                async with asyncio.timeout(HEADER_SECONDS):
                    steps = parse(await reader.readuntil(b"\r\n\r\n"))
            except (ValueError, asyncio.LimitOverrunError):
                usage = f"use GET /mandelbrot?steps=N, with N from 1 to {MAX_STEPS}"
                return await reply(writer, HTTPStatus.BAD_REQUEST, error=usage)
            if self.requests >= MAX_REQUESTS:
                return await reply(writer, HTTPStatus.SERVICE_UNAVAILABLE, error="try again later")
            self.requests += 1
            work = asyncio.create_task(area(self.executor, steps))
            hang_up = asyncio.create_task(until_closed(reader))
            try:
                await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                hang_up.cancel()
                self.requests -= 1
            if work.done():
                await reply(writer, HTTPStatus.OK, area=work.result())


def parse(head: bytes) -> int:
    method, target, _ = head.decode("latin-1").split(" ", 2)
    url = urlsplit(target)
    steps = int(parse_qs(url.query).get("steps", ["200"])[0])
    if method != "GET" or url.path != "/mandelbrot" or not 1 <= steps <= MAX_STEPS:
        raise ValueError(target)
    return steps


async def until_closed(reader: asyncio.StreamReader) -> None:
    with suppress(ConnectionError):
        while await reader.read(4096):
            pass


async def reply(writer: asyncio.StreamWriter, status: HTTPStatus, **body: object) -> None:
    head = f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n\r\n"
    writer.write(f"{head}{json.dumps(body)}\n".encode())
    await writer.drain()


async def main(port: int) -> None:
    # With "continue", one request's failure stays with those who read its result.
    async with eg.Executor("web", in_flight_limit=64, on_error="continue") as executor:
        server = await asyncio.start_server(Endpoint(executor).serve, "127.0.0.1", port)
        print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mandelbrot", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    with suppress(KeyboardInterrupt):
        asyncio.run(main(parser.parse_args().port))
