"""Where tensors live."""

from typing import TypeAlias

import attrs


@attrs.frozen(repr=False)
class Device:
    kind: str
    index: int

    def __repr__(self) -> str:
        return f"{self.kind}:{self.index}"


DeviceLike: TypeAlias = Device | str | None

CPU = Device("cpu", 0)


def check_device(device: DeviceLike) -> None:
    if device is not None and device not in (CPU, "cpu", "cpu:0"):
        raise ValueError(f"there is no device {device!r}; the only one is {CPU}")
