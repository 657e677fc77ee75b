"""A pipeline on trio: a source of signals, two executors, and a sink for each one's pitch.

Channels and reservations are bounded, so a slow stage holds up those before it. Each request has a
deadline; one that misses it is cancelled, and the rest go on.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np
import trio
from numpy.typing import NDArray

import eagerly as eg

RATE = 2**16  # samples in a signal, which lasts one second
BUFFER = 2  # requests between two stages


class Request(NamedTuple):
    name: str
    signal: NDArray[np.float64]
    deadline: float = math.inf  # on trio's clock


class Started(NamedTuple):
    request: Request
    pitch: eg.Tensor
    work: eg.Scope


async def run(
    requests: AsyncIterator[Request],
    sink: Callable[[str, int | None], Awaitable[Any]],
    spectra: eg.Executor,
    peaks: eg.Executor,
) -> None:
    """Give `sink` each request's name and its pitch in Hz, in order; or None if it was too late."""
    send, receive = trio.open_memory_channel[Started](BUFFER)

    async def start() -> None:
        async with send:
            async for request in requests:
                async with spectra.scope(reserve=2) as work:
                    spectrum = eg.fft.rfft(eg.asarray(request.signal))
                    async with peaks.scope(reserve=2):
                        pitch = eg.argmax(eg.abs(spectrum))
                await send.send(Started(request, pitch, work))

    async def finish() -> None:
        async for request, pitch, work in receive:
            hertz = None
            with trio.move_on_at(request.deadline):
                hertz = int(await pitch)
            work.cancel()  # whatever of it has not started, on both executors
            await sink(request.name, hertz)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(start)
        nursery.start_soon(finish)


def tone(hertz: int) -> NDArray[np.float64]:
    return np.sin(np.linspace(0, 2 * np.pi * hertz, RATE, endpoint=False))


async def main() -> None:
    async def requests() -> AsyncIterator[Request]:
        for hertz in range(110, 1000, 110):
            patience = 0 if hertz == 440 else 60
            yield Request(f"tone {hertz}", tone(hertz), trio.current_time() + patience)

    async def show(name: str, hertz: int | None) -> None:
        print(name, "was cancelled" if hertz is None else f"is at {hertz} Hz")

    async with (
        eg.Executor("spectra", in_flight_limit=4, on_error="continue") as spectra,
        eg.Executor("peaks", in_flight_limit=4, on_error="continue") as peaks,
    ):
        await run(requests(), show, spectra, peaks)


if __name__ == "__main__":
    trio.run(main)
