"""How many cores and how much memory this process may use."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc/self")


def usable_cores() -> int:
    """The least that the affinity mask, the cgroups and the usual settings allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [allowed or 1]
    settings = [os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "PYTHON_CPU_COUNT")]
    for setting in (*settings, str(sys._xoptions.get("cpu_count"))):
        limits += _numbers(setting.replace(",", " "))[:1]  # OpenMP takes one for each level
    for group in _cgroups("cpu"):
        quota = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us")
        if len(quota_and_period := [*quota, *_read(group / "cpu.cfs_period_us")]) == 2:
            limits.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
    return min(limits)


def usable_memory() -> int:
    """The machine's memory in bytes, or the cgroups' limit if that is lower."""
    if not hasattr(os, "sysconf"):
        return 16 << 30
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups("memory"):
        limits += _read(group / "memory.max") + _read(group / "memory.limit_in_bytes")
    return min(limits)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of the process's groups and of their ancestors, in either version of cgroups."""
    try:
        memberships = [line.split(":", 2) for line in _lines("cgroup")]
        mounts = [line.split() for line in _lines("mountinfo") if " - cgroup" in line]
    except OSError:
        return
    for _, controllers, group in memberships:
        for _, _, _, root, place, *_, kind, _, options in mounts:
            in_v1 = controller in controllers.split(",") and controller in options.split(",")
            if in_v1 or (kind == "cgroup2" and not controllers):
                below = (
                    Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
                )
                yield from (place / each for each in (below, *below.parents))


def _lines(name: str) -> list[str]:
    return os.fsdecode((_PROC / name).read_bytes()).splitlines()


def _read(path: Path) -> list[int]:
    try:
        return _numbers(path.read_text("ascii"))
    except OSError:
        return []


def _numbers(text: str) -> list[int]:
    """Those above zero. "max" and -1 stand for no limit."""
    return [int(word) for word in text.split() if word.isdecimal() and int(word)]
