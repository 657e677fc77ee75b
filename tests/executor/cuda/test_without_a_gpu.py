"""The errors, and the source of kernels."""

import itertools
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import eagerly as eg
from eagerly._devices._binding import bind
from eagerly._ir._op import MAPS, Kind, registry
from eagerly._ir._program import Program
from eagerly._ir._spec import spec_of
from eagerly.cuda import open_device
from eagerly.cuda._kernels import covers, groups_of, lower
from eagerly.cuda._prelude import PRELUDE
from eagerly.cuda._scalars import Functions, c_type

OPS = [op for op in registry.values() if op.kind is Kind.ELEMENTWISE]
FLOAT32 = np.dtype("f4")


def cupy_with(count):
    return SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=count)))


def test_without_cupy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"cuda:99 needs CuPy.*eagerly\[cuda\]"):
        eg.zeros(3, device="cuda:99")


def test_without_a_driver_the_error_says_so(monkeypatch):
    def count():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setitem(sys.modules, "cupy", cupy_with(count))
    with pytest.raises(RuntimeError, match=r"needs an NVIDIA GPU.*InsufficientDriver"):
        open_device("cuda:0")


@pytest.mark.parametrize("name", ["cuda:2", "cuda:x", "cuda:-1", "cuda:"])
def test_a_gpu_that_is_not_there_is_refused(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy_with(lambda: 2))
    with pytest.raises(ValueError, match="there is no device"):
        open_device(name)


def calls_of(op, codes):
    for code in codes:
        count = op.ufunc.nin if op.ufunc else op.scalar_fn.__code__.co_argcount
        try:
            yield bind(op, (spec_of((3,), np.dtype(code)),) * count)
        except TypeError:
            continue


def test_every_elementwise_op_has_a_kernel_for_real_floats():
    calls = [call for op in OPS for call in calls_of(op, "fd")]
    assert len(calls) > 100
    assert [call for call in calls if not covers(call)] == []


def test_a_ufunc_is_not_taken_for_numpys_by_its_name():
    from scipy.special import expm1

    spec = spec_of((3,), FLOAT32)
    theirs = type(OPS[0])("expm1", Kind.ELEMENTWISE, lambda x: x, ufunc=expm1)
    assert covers(bind(registry["expm1"], (spec,))) and not covers(bind(theirs, (spec,)))


def normalising(shape):
    """`tanh(x * 2) / sum(tanh(x * 2), -1)`."""
    x, scalar = spec_of(shape, FLOAT32), spec_of((), FLOAT32)
    settings = ("axis", (1,)), ("keepdims", True), ("dtype", FLOAT32)
    total = bind(registry["sum"], (x,), settings)
    instructions = (
        (bind(registry["multiply"], (x, scalar)), (~0, ~1)),
        (bind(registry["tanh"], (x,)), (0,)),
        (total, (1,)),
        (bind(registry["divide"], (x, total.output)), (1, 2)),
    )
    return Program((x, scalar), instructions, (3,))


def kernels_of(program):
    groups = [program.extract(members, members[-1:])[0] for members in groups_of(program)]
    return [kernel for group in groups for kernel in lower(group).stages]


def test_a_run_is_one_kernel_with_vector_loads_and_scalars_by_value():
    program = normalising((512, 64))
    assert groups_of(program) == [[0, 1], [2], [3]]
    kernel = kernels_of(program)[0]
    assert "load<4>" in kernel.source
    assert [pointer.is_scalar for pointer in kernel.pointers] == [False, True, False]


def test_one_source_serves_many_sizes():
    small, large = (kernels_of(normalising(shape)) for shape in [(512, 200), (4099, 301)])
    assert [kernel.source for kernel in small] == [kernel.source for kernel in large]
    assert small[0].blocks < large[0].blocks


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_code_for_every_op_and_dtype_compiles(tmp_path):
    dtypes, x = "?bhilBHILefdFD", spec_of((3, 3), FLOAT32)
    calls = [call for op in OPS for call in calls_of(op, dtypes)]
    for source, target in itertools.product(map(np.dtype, dtypes), repeat=2):
        if source.kind != "c" or target.kind in "bc":
            calls.append(bind(registry["astype"], (spec_of((3,), source),), (("dtype", target),)))
    functions, lines = Functions(), []
    for at, call in enumerate(filter(covers, calls)):
        assert call.op.kind in MAPS
        value = functions.element(call, ["x"] * len(call.inputs))
        operand, result = c_type(call.inputs[0].dtype), c_type(call.output.dtype)
        lines.append(f"__device__ {result} f{at}({operand} x) {{ return {value}; }}")
    product = Program((x,), ((bind(registry["matmul"], (x, x)), (~0, ~0)),), (0,))
    for at, kernel in enumerate(kernels_of(normalising((512, 200))) + kernels_of(product)):
        lines.append(f"namespace n{at} {{ {kernel.source.replace('kernel(', f'k{at}(')} }}")
    path = tmp_path / "all.cu"
    path.write_text("\n".join([PRELUDE, *functions.definitions.values(), *lines]))
    command = ["nvcc", "-std=c++17", "-ptx", "-o", tmp_path / "all.ptx", path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
