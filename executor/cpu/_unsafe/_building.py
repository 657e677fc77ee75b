"""Getting `_native` as machine code: from the user's cache folder, or else by compiling it.

Numba compiles it in a process of its own. In ours it would take seconds that an exit or a fork must
wait for, replace the warning filters meanwhile, and race with the app's own import of Numba.
"""

import hashlib
import os
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, suppress
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs

from ..._base import own, write_atomically
from . import _llvm

SYMBOL_PREFIX = "eagerly_"

_DIGEST_BYTES = hashlib.sha256().digest_size


def object_code() -> bytes:
    """An object file with a function for each of `_native.EXPORTS`."""
    with own.lock:
        path = _cache_file()
    return _cached(path) or _compile_elsewhere(path) or _compile_here(path)


def _cache_file() -> Path:
    here = Path(__file__)
    sources = [
        here.with_name(name).read_bytes() for name in (here.name, "_native.py", "_layout.py")
    ]
    settings = _llvm.processor(), llvm.llvm_version_info, sysconfig.get_config_var("SOABI")
    key = hashlib.sha256(repr((sources, settings)).encode()).hexdigest()[:32]
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir()
    return Path(root, "eagerly", f"engine-{key}.bin")


def _with_digest(code: bytes) -> bytes:
    return hashlib.sha256(code).digest() + code


def _verified(content: bytes) -> bytes | None:
    code = content[_DIGEST_BYTES:]
    return code if _with_digest(code) == content else None


def _cached(path: Path) -> bytes | None:
    try:
        return _verified(path.read_bytes())
    except OSError:
        return None


def _compile_elsewhere(path: Path) -> bytes | None:
    """Compile in a child process, which fills the cache even if this one exits or gets Ctrl-C."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return None
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, path],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**environment, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,
        )
    except OSError:
        return None
    return _cached(path) or _verified(done.stdout)


def _run_time_functions(module: llvm.ModuleRef) -> list[str]:
    return [x.name for x in module.functions if x.name.startswith(("numba_", "NRT_"))]


def _compile_here(path: Path) -> bytes:
    with own.lock:
        from . import _native

        module = llvm.parse_assembly("")
        for function in _native.EXPORTS:
            part = llvm.parse_assembly(function.inspect_llvm())
            part.get_function(function.native_name).name = SYMBOL_PREFIX + function.__name__
            module.link_in(part)
        # Only the raising of an exception needs Numba's run time, and `_native` raises none.
        for name in _run_time_functions(module):
            module.link_in(llvm.parse_assembly(f"define weak void @{name}() {{ unreachable }}"))
        code: bytes = _llvm.target_machine().emit_object(module)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _with_digest(code))
    return code


def _main(path: Path) -> None:
    with ExitStack() as stack:
        with suppress(ImportError, OSError):  # of processes that start together, only one compiles
            import fcntl

            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_name("lock").open("wb")), fcntl.LOCK_EX)
        sys.stdout.buffer.write(_with_digest(_cached(path) or _compile_here(path)))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
