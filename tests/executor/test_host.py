"""The default threads, and a worker's default memory, keep to the host's limits."""

import os

import pytest

import eagerly as eg
from eagerly._base import _host

V2 = "0::/pod/app\n", "1 0 0:1 / {root} rw - cgroup2 cgroup2 rw\n"
V1 = (
    "3:cpu,cpuacct:/docker/app\n2:memory:/docker/app\n",
    "1 0 0:1 /docker {root} rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /docker {root} rw - cgroup cgroup rw,memory\n",
)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine of 16 cores, with the given cgroups."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(_host, "_PROC", tmp_path)
    for name in "OMP_NUM_THREADS", "PYTHON_CPU_COUNT":
        monkeypatch.delenv(name, raising=False)

    def make(version, files):
        files = {"cgroup": version[0], "mountinfo": version[1].format(root=tmp_path), **files}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


@pytest.mark.parametrize(
    ("version", "files", "cores"),
    [
        (V2, {"pod/app/cpu.max": "max 100000"}, 16),
        (V2, {"pod/app/cpu.max": "250000 100000"}, 3),
        (V2, {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "5000 100000"}, 1),
        (V1, {"app/cpu.cfs_quota_us": "-1", "app/cpu.cfs_period_us": "100000"}, 16),
        (V1, {"app/cpu.cfs_quota_us": "400000", "app/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_cores_follow_a_quota(host, version, files, cores):
    host(version, files)
    assert _host.usable_cores() == cores


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "PYTHON_CPU_COUNT"])
@pytest.mark.parametrize(("value", "cores"), [("1", 1), ("4,2", 4), ("99", 16), ("default", 16)])
def test_cores_follow_the_usual_settings(host, monkeypatch, name, value, cores):
    monkeypatch.setenv(name, value)
    assert _host.usable_cores() == cores


@pytest.mark.parametrize(
    ("version", "name"), [(V2, "pod/memory.max"), (V1, "app/memory.limit_in_bytes")]
)
def test_a_workers_memory_follows_a_limit(host, version, name):
    host(version, {name: "4000000", "pod/app/memory.max": "max"})
    assert eg.WorkerLimits().total_bytes == 3_000_000
