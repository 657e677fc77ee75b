"""Machine code for this processor, from LLVM's text or from an object file. Any thread runs this.

LLVM is used under the fork guard, so neither a fork nor the exit can cut it short.
"""

import hashlib
from functools import cache

import llvmlite.binding as llvm

from ..._base import RLock, own

_lock = RLock()  # guards the compiler and `addresses`

addresses: dict[str, int] = {}
"""Of each function that was compiled from text, by its digest. LLVM never frees their code."""


def processor() -> tuple[str, str, str]:
    return (
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    )


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = processor()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, jit=True)


@cache
def _compiler() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


def compile_function(source: str) -> int:
    """The address of the function `@main` in `source`."""
    name = "main_" + hashlib.sha256(source.encode()).hexdigest()
    if name not in addresses:
        with own.lock, _lock:
            if name not in addresses:
                compiler = _compiler()
                module = llvm.parse_assembly(source.replace("@main", f"@{name}"))
                module.verify()
                compiler.add_module(module)
                addresses[name] = compiler.get_function_address(name)
                compiler.remove_module(module)
    return addresses[name]


def load_object(code: bytes, names: list[str]) -> list[int]:
    """The addresses of some of an object file's functions."""
    with own.lock, _lock:
        compiler = _compiler()
        compiler.add_object_file(llvm.ObjectFileRef.from_data(code))
        compiler.finalize_object()
        return [compiler.get_function_address(name) for name in names]
