"""Streams, events, memory, graphs and DLPack, on a GPU."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagerly as eg
from eagerly._running._reading import wait_for
from tests.servers import eventually

pytestmark = pytest.mark.usefixtures("gpu")

DATA = np.arange(2.0**16, dtype="f4")


@pytest.fixture
def cupy(gpu):
    import cupy

    return cupy


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


@pytest.fixture
def x(gpu):
    """On the GPU, with the kernels for `x + 1` and `x * 2` loaded: loading may wait for the GPU."""
    tensor = eg.asarray(DATA, device=gpu)
    (tensor + 1).numpy(), (tensor * 2).numpy()
    return tensor


@pytest.fixture
def stall(gpu, cupy, no_leftovers):
    """`stall(executor or stream)` holds that stream up until what it returns is called."""
    source = """extern "C" __global__ void stall(volatile int* flag) {
        for (long long end = clock64() + 10000000000; !*flag && clock64() < end;);
    }"""
    kernel = cupy.RawKernel(source, "stall")
    flags = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), np.int32, 1)
    flags[0] = 0

    def start(target):
        if isinstance(target, eg.Executor):
            with target.scope():
                target = wait_for(eg.ones(2, device=gpu)._current()).buffer.block.stream.raw
        with target:
            kernel((1,), (1,), (flags.ctypes.data,))
        return lambda: flags.fill(1)

    yield start
    flags.fill(1)
    cupy.cuda.runtime.deviceSynchronize()


@pytest.fixture
def calls(monkeypatch):
    """The names of the launches, replays and updates of graphs, as they happen."""
    from eagerly.cuda import _driver

    seen = []

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (seen.append(name), real(*args)))

    spy(_driver, "launch"), spy(_driver.Graph, "replay"), spy(_driver.Graph, "update")
    return seen


def launched(tensor):
    """Wait until the tensor's work is on a stream, and give its address."""
    return wait_for(tensor._current()).buffer.address


def test_an_executor_waits_for_another_on_the_gpu_and_not_on_the_host(x, stall):
    first, second, third = eg.Executor(), eg.Executor(), eg.Executor()
    resume = stall(first)
    with first.scope():
        y = x + 1
    with second.scope():
        z = y * 2
    launched(z)
    with third.scope():
        np.testing.assert_array_equal((x * 2).numpy(timeout=30), DATA * 2)
    for wait in (first.sync, second.sync, z.numpy):
        with pytest.raises(TimeoutError):
            wait(timeout=0.01)
    resume()
    np.testing.assert_array_equal(z.numpy(), (DATA + 1) * 2)


def test_copies_pass_an_executors_computing(x, gpu, stall):
    large = np.random.default_rng(0).random(5_000_001)
    np.testing.assert_array_equal(eg.asarray(large, device=gpu).numpy(), large)
    stall(eg.current_executor())
    launched(x + 1)
    np.testing.assert_array_equal(eg.asarray(large, device=gpu).numpy(timeout=30), large)


@pytest.mark.parametrize("how", ["tensor", "drain", "aclose"])
def test_awaiting_really_waits_and_leaves_the_loop_free(x, stall, how):
    executor = eg.Executor()
    resume = stall(executor)

    async def main():
        with executor.scope():
            y = x + 1
        waiter = asyncio.ensure_future(y if how == "tensor" else getattr(executor, how)())
        done, _ = await asyncio.wait([waiter], timeout=0.05)
        resume()
        await waiter
        return done

    assert not asyncio.run(main())


def test_memory_is_not_reused_while_another_stream_reads_it(x, stall):
    reader = eg.Executor()
    resume, y = stall(reader), x + 1
    with reader.scope():
        z = y * 2
    launched(z)
    address = launched(y)
    del y
    assert launched(x * 2) != address
    eg.sync()
    resume()
    np.testing.assert_array_equal(z.numpy(), (DATA + 1) * 2)


def test_dropped_tensors_give_their_memory_back(x, cupy):
    def work():
        for _ in range(20):
            eg.sum(eg.sort(x + DATA)[::2] * 2).numpy()
        eg.sync()
        return cupy.get_default_memory_pool().used_bytes()

    gc.collect()
    assert work() + DATA.nbytes > work()


def test_running_out_of_memory_fails_that_node_and_its_dependents(x, gpu, gate):
    with eg.Executor(in_flight_bytes=None).scope():  # so that they are one batch
        shut = gate()
        before, huge = x + 1, eg.ones(2**40, device=gpu)
        dependent, after = huge[:3] + 1, x * 2
        shut.open()
    with pytest.raises(MemoryError, match="cuda:0"):
        dependent.numpy()
    assert huge.status.code is eg.Code.RESOURCE_EXHAUSTED
    np.testing.assert_array_equal((before + after).numpy(), 3 * DATA + 1)


@pytest.fixture
def pool(cupy):
    """CuPy's, with nothing left in it that is about to be freed."""
    gc.collect()
    for _ in range(2):
        eg.ones(2, device="cuda:0").numpy()
        cupy.cuda.runtime.deviceSynchronize()
        eg.sync()
    gc.disable()
    yield cupy.get_default_memory_pool()
    gc.enable()
    cupy.get_default_memory_pool().set_limit(0)


def test_a_tensor_that_has_been_read_is_freed_when_it_is_dropped(gpu, pool):
    before = pool.used_bytes()
    (eg.asarray(DATA, device=gpu) + 1).numpy()
    eventually(lambda: pool.used_bytes() < before + DATA.nbytes)


@pytest.mark.parametrize("wrap", [lambda function: function, eg.function], ids=["plain", "traced"])
@pytest.mark.parametrize("combine", [eg.add, eg.matmul, lambda a, b: eg.tile(a, (1, b.size))])
def test_running_out_of_memory_pins_no_operand(gpu, pool, wrap, combine):
    before = pool.used_bytes()
    y = eg.ones((2**20, 1), device=gpu)
    failed = wrap(lambda a: combine(a + 1, a.T))(y)
    with pytest.raises(MemoryError):
        eg.sync()
    del y
    eg.sync()
    eventually(lambda: pool.used_bytes() < before + 2**20)
    assert failed.status.code is eg.Code.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("function", [eg.sort, eg.argsort, eg.unique_values, eg.fft.rfft])
def test_running_out_of_memory_inside_cupy_gives_no_wrong_result(gpu, pool, function):
    array = np.random.default_rng(0).permutation(2**20).astype("f8")
    expected, y, failures = function(array).numpy(), eg.asarray(array, device=gpu), 0
    for room in range(0, 80 << 20, 4 << 20):
        eg.sync()
        pool.free_all_blocks()
        pool.set_limit(pool.total_bytes() + room)
        try:
            np.testing.assert_allclose(function(y).numpy(), expected, atol=1e-3)
        except MemoryError:
            failures += 1
    assert failures < 20


def test_graphs_give_up_their_memory_before_an_op_runs_out(gpu, pool):
    @eg.function
    def step(a):
        for _ in range(3):
            a = eg.nn.softmax(a)
        return a[0, 0] + 1

    y = eg.ones((1024, 1024), dtype="f4", device=gpu)
    for _ in range(4):
        float(step(y))
    eg.sync()
    kept = pool.used_bytes()
    with pytest.raises(MemoryError):
        eg.ones(2**40, device=gpu).numpy()
    assert pool.used_bytes() <= kept - y.nbytes


def test_a_closed_executor_leaves_its_memory_to_the_next(gpu, pool):
    pool.free_all_blocks()
    before, executors = pool.total_bytes(), [eg.Executor() for _ in range(20)]
    for executor in executors:
        with executor:
            total = eg.sum(eg.ones(2**26, dtype="u1", device=gpu))
        del total
    assert pool.total_bytes() < before + 4 * 2**26


def test_work_that_waits_on_the_gpu_pins_no_more_than_the_limit(x, gpu, pool, stall):
    executor = eg.Executor(in_flight_bytes=int(4 * DATA.nbytes * gpu.byte_weight))
    resume, before = stall(executor), pool.used_bytes()

    def feed():
        with executor.scope():
            for _ in range(40):
                launched(eg.asarray(DATA, device=gpu) + 1)

    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(TimeoutError):
            thread.submit(feed).result(0.5)
        assert pool.used_bytes() <= before + 8 * DATA.nbytes
        resume()


def test_ctrl_c_ends_a_wait_for_the_gpu(x, stall):
    y, executor = eg.astype(x, "c8"), eg.current_executor()
    expected = eg.exp(y).numpy()
    resume = stall(executor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        result = eg.exp(y)  # which goes by the host, on the thread that waits for it
        result.numpy()
    with pytest.raises(TimeoutError):  # so it did not end with the stall
        executor.sync(0.1)
    resume()
    np.testing.assert_array_equal(result.numpy(), expected)


def test_a_forked_child_is_refused_the_gpu_and_keeps_the_cpu():
    script = """if True:
        import os, eagerly as eg
        x = eg.ones(9, device="cuda:0") + 1
        eg.wait([x])
        if not os.fork():
            print(float(eg.sum(eg.ones(2**20))), eg.sync())
            for use in x.numpy, (x + 1).numpy:
                try:
                    use()
                except RuntimeError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        print(float(eg.sum(x)))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    refusal = "cuda:0 cannot be used after fork; start the process with `spawn`"
    assert done.stdout.splitlines() == ["1048576.0 None", refusal, refusal, "18.0"], done.stderr


@pytest.mark.parametrize(
    "function",
    [
        lambda a: eg.cumulative_sum(eg.reshape(a, (-1,))),
        lambda a: eg.cumulative_sum(a, axis=1),
        lambda a: a @ a.T,
        lambda a: a @ a[0],
        lambda a: eg.abs(eg.fft.rfft(a)),
    ],
    ids=["scan", "row scans", "product", "vector product", "fft"],
)
def test_other_streams_work_does_not_change_a_result(gpu, function):
    y = eg.asarray(np.random.default_rng(0).standard_normal((64, 2**16), "f4"), device=gpu)
    expected, results = function(y).numpy(), []
    for executor in [eg.Executor() for _ in range(8)] * 4:
        with executor.scope():
            results.append(function(y))
    assert all(np.array_equal(result.numpy(), expected) for result in results)


def test_more_elements_than_32_bits_can_count(gpu, cupy):
    if cupy.cuda.Device(0).mem_info[0] < 2**34:
        pytest.skip("the GPU has too little memory")
    y = eg.ones(2**32 + 5, dtype="u1", device=gpu) + 1
    assert (int(eg.sum(y)), int(y[-1])) == (2**33 + 10, 2)


def test_a_queued_run_is_one_launch(x, gate, calls):
    shut, y = gate(), x
    for _ in range(5):
        y = eg.tanh(y * 0.5 + x) - 1
    shut.open()
    eg.sync()
    assert calls == ["launch"]


def test_a_traced_function_replays_as_a_graph_on_new_operands(gpu, calls):
    def chain(y, m, rate):
        for _ in range(20):
            y = eg.tanh(y @ m + m)
        return y * rate

    traced, rng = eg.function(chain), np.random.default_rng(0)
    m, cases = eg.asarray(rng.random((8, 8)) / 8, device=gpu), []
    for step in range(8):
        operands = [eg.asarray(each, device=gpu) for each in (rng.random((8, 8)), float(step))]
        calls.clear()
        cases.append((traced(operands[0], m, operands[1]), operands))
        eg.sync()
    assert calls == ["update", "update", "replay"]
    for result, (y, rate) in cases:
        np.testing.assert_array_equal(result.numpy(), chain(y, m, rate).numpy())


def test_dlpack_shares_memory_only_when_asked(x, cupy, torch):
    assert cupy.from_dlpack(x, copy=False).data.ptr == launched(x)
    assert launched(x) not in (cupy.from_dlpack(x).data.ptr, torch.from_dlpack(x).data_ptr())
    for theirs in (cupy.asarray(DATA).reshape(4, -1).T, torch.tensor(DATA).cuda().view(4, -1).T):
        ours = eg.from_dlpack(theirs, copy=False)
        assert ours.device == "cuda:0"
        assert launched(ours) == cupy.from_dlpack(theirs).data.ptr
        assert launched(eg.from_dlpack(theirs)) != launched(ours)
        np.testing.assert_array_equal((ours + 1).numpy(), DATA.reshape(4, -1).T + 1)
        assert eg.from_dlpack(theirs, device="cpu").device == "cpu:0"


def test_dlpack_exports_scalars_views_and_to_the_host(x, gpu, torch):
    assert torch.from_dlpack(eg.asarray(2.5, device=gpu)).item() == 2.5
    for view in (np.s_[::-1], np.s_[3::2], np.s_[:0]):
        np.testing.assert_array_equal(torch.from_dlpack(x[view]).cpu(), DATA[view])
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), DATA)
    with pytest.raises(BufferError, match="without a copy"):
        x[::-1].__dlpack__(copy=False)


def test_dlpack_imports_any_layout_and_refuses_what_no_kernel_can_read(cupy, torch):
    base = cupy.asarray(DATA).reshape(256, -1)
    for theirs in base[::-1, 3::2], base[:0], base[1, 2], cupy.broadcast_to(base[3], base.shape):
        for copy in False, None:
            ours = eg.from_dlpack(theirs, copy=copy)
            np.testing.assert_array_equal(ours.numpy(), theirs.get())
            np.testing.assert_array_equal(
                eg.sort(eg.reshape(ours, -1)), np.sort(theirs.get(), None)
            )
    with pytest.raises((TypeError, BufferError), match=r"dtype|float"):
        eg.from_dlpack(torch.ones(3, dtype=torch.bfloat16, device="cuda"), copy=True)
    with pytest.raises(BufferError, match="not aligned"):
        eg.from_dlpack(cupy.zeros(9, "u1")[1:].view("f4"))


def test_a_consumers_stream_waits_for_ours(x, cupy, torch, stall):
    with cupy.cuda.Stream(non_blocking=True) as first, torch.cuda.stream(torch.cuda.Stream()):
        resume, y = stall(eg.current_executor()), x + 1
        shared, second = (cupy.from_dlpack(y), torch.from_dlpack(y)), torch.cuda.current_stream()
        assert not first.done and not second.query()
        resume()
        np.testing.assert_array_equal(shared[0].get(), DATA + 1)
        np.testing.assert_array_equal(shared[1].cpu(), DATA + 1)


def test_our_streams_wait_for_a_producers(x, cupy, stall):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        theirs, source = cupy.zeros(DATA.shape, "f4"), cupy.asarray(DATA)
        resume = stall(stream)
        theirs.data.copy_from_device_async(source.data, DATA.nbytes)
        y = eg.from_dlpack(theirs, copy=False) + 1
    launched(y)
    resume()
    np.testing.assert_array_equal(y.numpy(), DATA + 1)


def test_memory_is_not_reused_while_a_consumer_reads_it(x, cupy, stall):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        result, shared = cupy.empty(DATA.shape, "f4"), cupy.from_dlpack(x + 1, copy=False)
        resume = stall(stream)
        result.data.copy_from_device_async(shared.data, DATA.nbytes)
        address = shared.data.ptr
        del shared
        assert launched(x * 2) != address
        resume()
        np.testing.assert_array_equal(result.get(), DATA + 1)


def test_threads_share_traced_functions_and_pass_values_between_executors(gpu):
    m = eg.asarray(np.random.default_rng(0).random((256, 256), "f4") / 256, device=gpu)

    @eg.function
    def step(y):
        for _ in range(3):
            y = eg.nn.softmax(y * 9 + m) * 50
        return y @ m

    def work(seed):
        executors, y = [eg.Executor() for _ in range(3)], m + float(seed)
        for count in range(60):
            with executors[count % 3].scope():
                y = step(y)[::-1] + np.full(256, count / 60, "f4") * y
        return y.numpy()

    expected = list(map(work, range(4)))
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(work, [0, 1, 2, 3] * 3)), expected * 3)
