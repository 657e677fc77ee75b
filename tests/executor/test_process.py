"""Promise 10, Ctrl-C and fork: what only a process of its own can show."""

import os
import signal
import sys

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
        from eagerly._runner import scheduler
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
        while threading.active_count() > 2 or scheduler.ticks_left:
            time.sleep(0.01)
        assert len(os.listdir("/proc/self/fd")) == descriptors
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_normal_exit_drains_the_queues_and_reports_an_unseen_failure_once(script):
    done = script("""
        import atexit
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
            while not any(e.waiters for e in (*queue.nodes, *queue.marks, *queue.line)):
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
        from eagerly import _batches
        warnings.simplefilter("ignore", DeprecationWarning)
        eg.warm_up()
        a, b = (eg.Variable(np.full(10**6, value)) for value in (1, 10))
        computed, forked, compute = threading.Event(), threading.Event(), _batches.compute
        def compute_and_wait(queue, *rest):
            compute(queue, *rest)
            eg._runner.computing.discard(queue)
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
        from eagerly._runner import computing
        warnings.simplefilter("ignore", DeprecationWarning)
        matrix = eg.asarray(np.eye(600))
        for _ in range(3):
            product = matrix @ matrix @ matrix
            while not computing and not product.done():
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
