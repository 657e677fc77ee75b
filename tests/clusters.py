"""A local Ray for the tests that are marked `ray`, and the guard on where they run."""

import pytest

import eagerly as eg
from tools.benchmarks import isolation


def require_isolation():
    if not isolation.has_only_loopback():
        pytest.fail(f"this starts Ray, and there is more than loopback here: {isolation.HOW}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("ray"):
        require_isolation()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Tests must leave its two workers healthy."""
    require_isolation()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # for Ray's token
        for name in "RAY_ADDRESS", "RAY_AUTH_MODE":
            patch.delenv(name, raising=False)
        with eg.cluster.Cluster(2, load=["tests.worker_ops"]) as started:
            yield started
