"""The engine's cache, and what loading it does to the process."""

import time

import pytest

pytestmark = pytest.mark.slow

LOAD = """
    import warnings
    loader = threading.Thread(target=eg.warm_up)
    loader.start()
    count = 0
    while loader.is_alive():
        warnings.filterwarnings("ignore", f"filter {(count := count + 1)}")
        time.sleep(0.01)
    assert sum(bool(x[1]) and x[1].pattern.startswith("filter") for x in warnings.filters) == count
    assert eg.warm_up() and "numba" not in sys.modules
"""


def test_a_short_script_leaves_the_compiling_behind_and_a_damaged_cache_is_mended(script, tmp_path):
    folder = tmp_path / "cache" / "eagerly"
    settings = {"XDG_CACHE_HOME": folder.parent, "NUMBA_CACHE_DIR": ""}
    done = script(
        f"""
        x = eg.ones(10**6)
        print(eg.sum(x * x + 1).item())
        while not os.path.exists({str(folder)!r}):
            time.sleep(0.01)
    """,
        **settings,
    )
    assert (done.stdout, done.stderr, list(folder.glob("engine*"))) == ("2000000.0\n", "", [])
    while not list(folder.glob("engine*")):
        time.sleep(0.1)
    (cached,) = folder.glob("engine*")
    size = cached.stat().st_size
    cached.write_bytes(cached.read_bytes()[: size // 2])
    done = script(LOAD, **settings)
    assert (done.returncode, done.stderr) == (0, "") and cached.stat().st_size > size // 2


def test_the_engine_loads_with_nowhere_to_keep_it(script, tmp_path):
    (tmp_path / "file").touch()
    done = script(LOAD, XDG_CACHE_HOME=tmp_path / "file", NUMBA_CACHE_DIR="")
    assert (done.returncode, done.stderr) == (0, "")


def test_the_engine_loads_where_no_other_python_can_be_started(script, tmp_path):
    done = script("\nsys.frozen = True\nassert eg.warm_up()", NUMBA_CACHE_DIR=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
