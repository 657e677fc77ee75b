"""Promise 10, Ctrl-C and fork: what only a process of its own can show."""

import os
import platform
import signal
import subprocess
import sys
import textwrap

import pytest

posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")


def test_importing_starts_no_thread_and_use_changes_nothing_process_wide(script):
    done = script("""
        assert threading.active_count() == 1 and len(sys._current_frames()) == 1
        assert not {"trio", "asyncio", "numba"} & sys.modules.keys()
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return handlers, sys.getswitchinterval(), np.geterr(), dict(os.environ)
        before = state()
        async def nothing(): pass
        with eg.Executor() as ex:
            ex.submit(nothing)
            eg.sort(eg.asarray(np.ones(10**6)))
        assert state() == before
    """)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_idle_executors_hold_no_thread_or_descriptor(script):
    done = script("""
        async def nothing(): pass
        eg.Executor().submit(nothing).result()
        descriptors = len(os.listdir("/proc/self/fd"))
        executors = [eg.Executor() for _ in range(1000)]
        barrier = threading.Barrier(20)
        eg.wait([ex.submit(barrier.wait) for ex in executors[:20]])
        eg.wait([ex.submit(int) for ex in executors])
        for ex in executors[::3]:
            ex.close()
        del executors[1::3]
        while threading.active_count() > 2:
            time.sleep(0.01)
        assert len(os.listdir("/proc/self/fd")) == descriptors
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_normal_exit_drains_the_queues_and_reports_an_unseen_failure_once(script):
    done = script("""
        import atexit; eg._api._lifecycle._PATIENCE_SECONDS = 0
        exiting = threading.Event()
        atexit.register(exiting.set)
        async def double(value): return 2 * value
        first, second = eg.Executor(), eg.Executor()
        first.submit(exiting.wait)
        with first.scope():
            x = eg.sum(eg.asarray(np.ones(10**6)) + 1)
            eg.take(eg.asarray([1]), eg.asarray([9])) + 1
        second.submit(print, eg.Executor().submit(double, x))
        second.submit(lambda: eg.Executor().submit(print, "nested"))
    """)
    assert (done.returncode, done.stdout) == (0, "4000000.0\nnested\n")
    assert done.stderr.count("nobody saw it") == 1
    assert "take" in done.stderr
    assert "script.py:10" in done.stderr


def test_the_exiting_thread_drains_alone_if_no_thread_can_start(script):
    done = script("""
        import _thread
        def refuse(*args): raise RuntimeError("can't start new thread")
        _thread.start_new_thread = threading.Thread.start = refuse
        async def double(value): return 2 * value
        x = eg.sum(eg.asarray(np.ones(10**6)) + 1)
        eg.Executor().submit(print, eg.Executor().submit(double, x))
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "4000000.0\n", "")


def test_exit_does_not_wait_for_a_loop_that_has_stopped(script):
    done = script("""
        import asyncio
        ex, started = eg.Executor(), asyncio.Event()
        async def forever():
            started.set()
            await asyncio.Event().wait()
        async def main():
            ex.submit(forever), ex.submit(forever), ex.submit(print, "drained")
            await started.wait()
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
    """)
    assert (done.returncode, done.stdout) == (0, "drained\n")


@posix_only
def test_one_sigint_ends_any_wait_and_uncaught_skips_the_backlog(script):
    done = script("""
        import asyncio, trio
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ex = eg.Executor(in_flight_limit=2)
        ex.submit(threading.Event().wait)
        backlog = ex.submit(print, "backlog")
        queue = ex._queue
        def interrupt_once_waiting():
            while not any(e.waiters for e in (*queue.nodes, *queue.marks, *queue.admission_queue)):
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        async def read(): await backlog
        waits = [backlog.result, ex.sync, lambda: ex.submit(int)]
        for wait in [*waits, lambda: trio.run(read), lambda: asyncio.run(read())]:
            try:
                threading.Thread(target=interrupt_once_waiting).start()
                wait()
            except KeyboardInterrupt:
                print(ex.statistics().in_flight, ex.statistics().waiting_for_room)
        threading.Thread(target=interrupt_once_waiting).start()
        ex.sync()
    """)
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "2 0\n" * 5)


@posix_only
def test_after_fork_the_child_computes_and_the_parent_goes_on(script):
    done = script("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        async def one(): return 1
        ex, opened = eg.Executor(), threading.Event()
        settled = ex.submit(one)
        settled.result()
        failed = eg.Executor().submit(int, "x")
        eg.wait([failed])
        ex.submit(opened.wait)
        pending = ex.submit(print, "parent")
        if (child := os.fork()) == 0:
            try:
                pending.result()
            except eg.DeadlockError:
                with ex:
                    print(eg.sum(np.ones(10**6)).numpy(), ex.submit(one).result(), settled.result())
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        opened.set()
    """)
    assert (done.returncode, done.stdout) == (0, "1000000.0 1 1\nparent\n")
    assert done.stderr.count("nobody saw it") == 1


@posix_only
@pytest.mark.slow
def test_a_child_keeps_the_results_of_the_batch_that_fork_waited_for(script):
    done = script("""
        import warnings
        from eagerly._running import _batches
        warnings.simplefilter("ignore", DeprecationWarning)
        eg.warm_up()
        a, b = (eg.Variable(np.full(10**6, value)) for value in (1, 10))
        computed, forked, compute = threading.Event(), threading.Event(), _batches.compute
        def compute_and_wait(queue, *rest):
            compute(queue, *rest)
            eg._running.policy.release_core(queue)
            computed.set()
            forked.wait()
        @eg.function
        def step():
            product, total = a * b, a + b
            a.assign(product)
            b.assign(total)
        eg.current_executor().sync()
        _batches.compute = compute_and_wait
        step()
        computed.wait()
        if (child := os.fork()) == 0:
            os._exit(int([a.numpy()[0], b.numpy()[0]] != [10, 11]))
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    """)
    assert (done.returncode, done.stderr) == (0, "")


@posix_only
@pytest.mark.slow
def test_fork_during_a_threaded_product_on_a_worker(script):
    done = script("""
        import warnings
        from eagerly._running import policy
        warnings.simplefilter("ignore", DeprecationWarning)
        matrix = eg.asarray(np.eye(600))
        for _ in range(3):
            product = matrix @ matrix @ matrix
            while not policy.computing and not product.done():
                time.sleep(0)
            if (child := os.fork()) == 0:
                os._exit(int(eg.sum(matrix @ matrix).numpy() != 600))
            assert os.waitpid(child, 0)[1] == 0
            assert eg.sum(product).numpy() == 600
    """)
    assert (done.returncode, done.stderr) == (0, "")


@posix_only
@pytest.mark.parametrize("product", ["matrix @ matrix", "traced(matrix).numpy()"])
@pytest.mark.slow
def test_fork_while_another_thread_runs_products_outside_a_batch(script, product):
    done = script(f"""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        matrix, same = eg.asarray(np.eye(128, dtype="f4")), eg.define_op(lambda x: x + 0)
        traced, turns = eg.function(lambda x: same(x @ x @ x)), threading.Semaphore(0)
        def multiply():
            while True:
                {product}
                turns.release()
        threading.Thread(target=multiply, daemon=True).start()
        for _ in range(30):
            turns = threading.Semaphore(0)
            turns.acquire()
            if (child := os.fork()) == 0:
                os._exit(int(eg.sum(matrix @ matrix).numpy() != 128))
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
    """)
    assert (done.returncode, done.stderr) == (0, "")


@posix_only
@pytest.mark.parametrize("relax", [False, True])
@pytest.mark.slow
def test_a_child_can_call_a_function_that_was_being_traced_at_fork(script, relax):
    done = script(f"""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        parent, tracing, forked = os.getpid(), threading.Event(), threading.Event()
        @eg.function(relax_shapes={relax})
        def double(x):
            if os.getpid() == parent:
                tracing.set()
                forked.wait()
            return 2 * x
        threading.Thread(target=double, args=(eg.ones(2),)).start()
        tracing.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(int(double(eg.ones(2)).tolist() != [2, 2]))
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    """)
    assert (done.returncode, done.stderr) == (0, "")


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_of_multiprocessing_finishes_its_work_and_reports_its_failures(script, method):
    done = script(f"""
        import multiprocessing
        def slowly(text):
            time.sleep(0.1)
            print(text)
        def later():
            time.sleep(0.2)
            eg.Executor().submit(slowly, "thread")
        def child():
            eg.Executor().submit(slowly, "main")
            eg.take(eg.ones(1), 5)
            threading.Thread(target=later).start()
        if __name__ == "__main__":
            process = multiprocessing.get_context("{method}").Process(target=child)
            process.start()
            process.join()
    """)
    assert (done.stdout, done.stderr.count("nobody saw it")) == ("main\nthread\n", 1)


def test_a_daemon_thread_that_keeps_computing_does_not_hold_up_the_exit(script):
    done = script("""
        x, busy = eg.ones((300, 300)), threading.Barrier(3)
        def compute(step):
            step(), busy.wait()
            while True:
                step()
        for step in lambda: x @ x + 1, lambda: eg.Executor().submit(lambda: eg.sum(x @ x)):
            threading.Thread(target=compute, args=[step], daemon=True).start()
        busy.wait()
        eg.Executor().submit(lambda: (time.sleep(0.1), print("owed")))
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "owed\n", "")


def test_work_of_an_exit_handler_that_runs_after_ours_is_finished(tmp_path):
    source = """
        import atexit, time
        atexit.register(lambda: eg.Executor().submit(lambda: (time.sleep(0.1), print("late"))))
        import eagerly as eg
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "late\n"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="the option is new in Python 3.14")
def test_a_thread_that_inherits_its_context_has_its_own_executor(script):
    done = script(
        """
        with eg.Executor("parent") as ex, eg.GradientTape():
            def child():
                print(eg.current_executor().name, float(w * w))
                with ex.scope():
                    print(eg.current_executor().name)
            w = eg.Variable(2.0)
            thread = threading.Thread(target=child)
            thread.start(), thread.join()
    """,
        "-Xthread_inherit_context=1",
    )
    assert (done.stdout, done.stderr) == ("default 4.0\nparent\n", "")


def test_python_without_the_gil_is_refused():
    source = "import sys; sys._is_gil_enabled = lambda: False; import eagerly"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "ImportError: eagerly needs Python's GIL" in done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="sets MXCSR")
@pytest.mark.parametrize("bits", [0x8040, 0x4000], ids=["flush to zero", "round up"])
def test_a_threads_floating_point_mode_changes_no_result(script, bits):
    done = script(f"""
        import ctypes
        def compute():
            for x in inputs * 3:
                y = x.copy()
                y *= 0.3
                yield from (each.tobytes() for each in (x * 0.3, y, traced(x)))
        inputs = [eg.asarray(np.linspace(0, 1e-308, n)) for n in (9, 900_000)]
        traced = eg.function(lambda x: x * 0.3)
        expected = [np.multiply(x.numpy(), 0.3).tobytes() for x in inputs * 3 for _ in range(3)]
        libc, environment = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
        libc.fegetenv(environment)
        environment[7] |= {bits}
        libc.fesetenv(environment)
        assert np.multiply(inputs[1].numpy(), 0.3).tobytes() != expected[3]
        assert list(compute()) == expected
        libc.fegetenv(environment)
        assert environment[7] & {bits} == {bits}
    """)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_a_spawned_child_that_imports_eagerly_with_its_main_module_finishes_its_work(script):
    done = script("""
        import multiprocessing
        def child():
            eg.Executor().submit(lambda: time.sleep(0.2) or print("saved"))
        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "saved\n", "")


EXITS_AND_FORKS = {
    "work comes before exit handlers": """
        import concurrent.futures, tempfile
        folder = tempfile.TemporaryDirectory()
        def save():
            time.sleep(0.2)
            with concurrent.futures.ThreadPoolExecutor() as pool:
                print(pool.submit(os.path.isdir, folder.name).result())
            folder.cleanup()
        eg.Executor().submit(save)
    """,
    "an exit handler may stop a function": """
        import atexit
        stop = threading.Event()
        atexit.register(stop.set)
        eg.Executor().submit(lambda: print(stop.wait()))
    """,
    "an argument's finalizer submits at exit": """
        class Shard:
            def __del__(self):
                eg.Executor().submit(lambda: time.sleep(0.2) or print(True))
        eg.Executor().submit(lambda shard: time.sleep(0.2), Shard())
    """,
    "a signal's handler forks in the middle of a batch": """
        def respawn(*_):
            if not (child := os.fork()):
                os._exit(0)
            children.append(os.waitpid(child, 0))
            signal.setitimer(signal.ITIMER_REAL, 0.02 * (len(children) < 10))
        children, x = [], eg.asarray(np.ones(1_000_000))
        signal.signal(signal.SIGALRM, respawn)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        while len(children) < 10:
            eg.tanh(x).numpy()
        print(True)
    """,
    "a finalizer submits on a thread that a fork waits for": """
        import gc
        class Cycle:
            def __del__(self):
                eg.Executor().submit(int)
        x = eg.asarray(np.ones(1_000_000))
        gc.collect()
        cycle = Cycle()
        cycle.me = cycle
        del cycle
        y = x + 1
        time.sleep(0.002)
        if not os.fork():
            os._exit(0)
        print(os.wait()[1] == 0)
    """,
}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")
@pytest.mark.parametrize("case", EXITS_AND_FORKS)
def test_an_exit_or_a_fork_neither_hangs_nor_loses_work(script, case):
    done = script(EXITS_AND_FORKS[case], "-W", "ignore::DeprecationWarning")
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
