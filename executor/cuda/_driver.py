"""Compiling, launching and graphs, by the CUDA driver. The unsafe code of the GPU is all here."""

import ctypes
import sys
import weakref
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import cupy

from ._kernels import BLOCK
from ._prelude import PRELUDE

# Contraction would make a result depend on which ops share a kernel. CuPy's own compiler is of no
# use here, since it always flushes subnormal numbers to zero.
_OPTIONS = ("--std=c++17", "--fmad=false")

_Handle = ctypes.c_void_p


def to_binary(source: str, architecture: str) -> bytes:
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(PRELUDE + source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture=sm_{architecture}"))
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        error.add_note(nvrtc.getProgramLog(program))
        raise
    finally:
        nvrtc.destroyProgram(program)


@lru_cache(maxsize=4096)
def compiled(source: str, index: int) -> Any:
    """The kernel of `source`, loaded on the current GPU, which is `index`."""
    module = cupy.cuda.Module()
    module.load(to_binary(source, cupy.cuda.Device(index).compute_capability))
    return module.get_function("kernel")


def _parameters(words: "array[int]") -> int:
    """CUDA wants an array of pointers to a kernel's parameters. Ours has one, the words.

    The last word is reserved to be that array.
    """
    address, count = words.buffer_info()
    words[-1] = address
    return address + 8 * (count - 1)


def launch(function: Any, blocks: int, words: "array[int]", stream: Any) -> None:
    cupy.cuda.driver.launchKernel(
        function.ptr, blocks, 1, 1, BLOCK, 1, 1, 0, stream.ptr, _parameters(words), 0
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise cupy.cuda.driver.CUDADriverError(status)


def record_behind_every_stream(event: Any) -> None:
    _call("cuCtxRecordEvent", _Handle(cupy.cuda.driver.ctxGetCurrent()), _Handle(event.ptr))


class _Node(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v1`."""

    _fields_ = (
        ("function", _Handle),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("parameters", _Handle),
        ("extra", _Handle),
    )


class Graph:
    """Launches, one after another, as a CUDA graph.

    It is built node by node. Capturing a stream instead would make any other thread's
    `cudaDeviceSynchronize` fail meanwhile.
    """

    def __init__(self, launches: Sequence[tuple[Any, int, "array[int]"]]) -> None:
        self._launches = launches  # whose functions must stay loaded
        self._nodes: list[tuple[_Handle, Any]] = []
        graph, self._executable = _Handle(), _Handle()
        _call("cuGraphCreate", ctypes.byref(graph), 0)
        weakref.finalize(self, _library().cuGraphDestroy, graph).atexit = False
        node = _Handle()
        for function, blocks, words in launches:
            params = _Node(function.ptr, (blocks, 1, 1), (BLOCK, 1, 1), 0, _parameters(words))
            before, node = node, _Handle()
            after = ctypes.byref(before), ctypes.c_size_t(bool(before))
            _call("cuGraphAddKernelNode", ctypes.byref(node), graph, *after, ctypes.byref(params))
            self._nodes.append((node, ctypes.byref(params)))
        flags = ctypes.c_ulonglong(0)
        _call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, flags)
        weakref.finalize(self, _library().cuGraphExecDestroy, self._executable).atexit = False

    def update(self, at: int) -> None:
        """Have later replays use the words that launch `at` has now."""
        _call("cuGraphExecKernelNodeSetParams", self._executable, *self._nodes[at])

    def replay(self, stream: Any) -> None:
        _call("cuGraphLaunch", self._executable, _Handle(stream.ptr))
