"""Start-up, exit, signals and forks. Each test runs a program of its own."""

import os
import platform
import signal

import numpy as np
import pytest
from helpers import has_cuda
from processes import finish, run_script, start, write_script

import gridwork as gw

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals and fork")

SPIN = """
    @gw.kernel
    def spin(flags):
        flags[1] = 1
        while gw.atomic.load(flags, 0) == 0:
            pass

    @gw.kernel
    def count(flags):
        for _ in range(2**62):
            flags[1] = flags[1] * 3 + flags[0] + 1

    flags = np.zeros(2, np.int64)
    """


def test_importing_loads_no_heavy_library(tmp_path):
    done = run_script(tmp_path, "import sys; print(*sys.modules)")
    assert not {"llvmlite.binding", "ml_dtypes", "rich", "typer", "torch"} & set(done.stdout.split())
    assert not {"gridwork.cuda", "gridwork.lib.matmul.gpu", "gridwork.targets.cpu.emitter"} & set(done.stdout.split())


def test_faults_and_prints_that_nothing_waited_for_appear_at_exit_and_fail_the_process(ctx, tmp_path):
    done = run_script(
        tmp_path,
        """
        @gw.kernel
        def overrun(out, index):
            print("index", index)
            out[index] = 1

        kept = gw.DeviceContext()
        overrun[1, 1](kept.zeros(4), 4)
        overrun[1, 1](gw.DeviceContext().zeros(5), 5)
        never_closed = open(__file__ + ".log", "w")
        never_closed.write("kept")
        """,
        status=120,
        GRIDWORK_DEVICE=ctx.device.id,
    )
    assert sorted(done.stdout.splitlines()) == ["index 4", "index 5"]
    assert done.stderr.count("IndexError") == done.stderr.count("out[index] = 1") == 2
    assert (tmp_path / "script.py.log").read_text() == "kept"


def test_exit_is_quiet_with_everything_still_alive(ctx, tmp_path):
    done = run_script(
        tmp_path,
        """
        import atexit

        @gw.kernel
        def bump(out):
            for i in gw.grid.range(len(out)):
                out[i] += 1

        ctx = gw.DeviceContext()
        out, pinned, event = ctx.zeros(4096), ctx.enqueue_create_host_buffer(gw.f32, 4), ctx.record()
        capsule = None if out.ctx.device.kind == "opencl" else out.__dlpack__()
        bump[8, 64](out)
        atexit.register(lambda: (bump[8, 64](out), print(out[0])))
        """,
        GRIDWORK_DEVICE=ctx.device.id,
    )
    assert (done.stdout, done.stderr) == ("2.0\n", "")


def test_exit_is_quiet_when_gpu_objects_outlive_their_modules(tmp_path):
    done = run_script(
        tmp_path,
        f"""
        import sys
        {"" if has_cuda() else "import pretend_gpu"}

        ctx = gw.DeviceContext("cuda")
        # Python empties the modules that are still held, newest first.
        sys.held = list(sys.modules.values())
        np.held = [ctx.zeros(4), ctx.enqueue_create_host_buffer(gw.f32, 4), ctx.record()]
        """,
    )
    assert done.stderr == ""


def test_exit_does_not_crash_while_a_daemon_thread_is_in_a_kernel(tmp_path):
    done = run_script(
        tmp_path,
        """
        import threading, time

        @gw.kernel
        def churn(flags):
            tile = gw.shared(gw.i64, 100_000)
            while gw.atomic.load(flags, 0) == 0:
                for i in gw.block.range(len(tile)):
                    tile[i] = i
                gw.barrier()
                flags[1] = tile[flags[1]] + 1 & 1023 | 1

        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        flags, lingering = np.zeros(2, np.int64), Lingering()
        threading.Thread(target=churn[4, 32], args=(flags,), daemon=True).start()
        while not flags[1]:
            time.sleep(0.01)
        """,
    )
    assert done.stderr == ""


@posix_only
@pytest.mark.parametrize("kernel", ["spin", "count"])
def test_ctrl_c_stops_a_cpu_kernel(tmp_path, kernel):
    script = f"""
    import signal, threading, time

    def announce():
        while not flags[1]:
            time.sleep(0.01)
        print("running", flush=True)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    threading.Thread(target=announce).start()
    try:
        {kernel}[1000, 64](flags)
    except KeyboardInterrupt:
        flags[:] = 1, 0
        spin[4, 64](flags)
        print("stopped", flags[1])
    """
    process = start(write_script(tmp_path, SPIN + script))
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert finish(process).stdout == "stopped 1\n"


@posix_only
def test_the_cpu_works_after_a_fork(tmp_path):
    done = run_script(
        tmp_path,
        """
        import multiprocessing, threading

        @gw.kernel
        def meet(arrived):
            # Ends only if two blocks run at once.
            gw.atomic.add(arrived, 0, 1)
            while gw.atomic.load(arrived, 0) < 2:
                pass

        def work(dtype):
            arrived = np.zeros(1, dtype)
            meet[2, 1](arrived)
            return int(arrived[0])

        work(np.int32)
        compiling = threading.Thread(target=work, args=(np.uint32,))
        compiling.start()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*pool.map_async(work, [np.int32, np.int64, np.uint32]).get(timeout=60))
        """,
        GRIDWORK_CPU_THREADS=2,
        GRIDWORK_CACHE_DIR=tmp_path,
    )
    assert done.stdout == "2 2 2\n"


def test_numba_can_share_the_process(tmp_path):
    pytest.importorskip("numba", reason="needs Numba")
    done = run_script(
        tmp_path,
        """
        import numba

        def add(x, amount):
            for i in range(len(x)):
                x[i] += amount

        x = np.zeros(3)
        for amount in (1, 0.5):
            numba.njit(add)(x, amount)
            gw.kernel(add)[1, 1](x, amount)
        print(*x)
        """,
        GRIDWORK_CACHE_DIR=tmp_path,
    )
    assert done.stdout == "3.0 3.0 3.0\n"


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86-64 processor")
@pytest.mark.parametrize("model", ["x86-64", "x86-64-v3"])
def test_older_processors_give_the_same_results(tmp_path, model):
    done = run_script(
        tmp_path,
        """
        import math

        @gw.kernel
        def mixture(out, x, order, half):
            i = gw.thread_idx.x
            tile = gw.shared(gw.f32, 45)
            tile[order[i]] = x[i]
            gw.barrier()
            half[i] = x[i]
            out[0, i], out[1, i], out[2, i] = tile[i], gw.fma(x[i], x[i], 1), math.floor(x[i]) + round(x[i])
            out[3, i], out[4, i], out[5, i] = x[i] % 3, gw.warp.shuffle_xor(x[i], 0), order[i].bit_count()
            out[6, i], out[7, i] = gw.fma(gw.f64(x[i]), 0.5, half[i]), math.sqrt(abs(x[i]))

        x, order = np.linspace(-11, 11, 45, dtype=np.float32), np.arange(45)[::-1].copy()
        out, half = np.zeros((8, 45), np.float32), np.zeros(45, np.float16)
        mixture[1, 45](out, x, order, half)
        expected = [x[::-1], x * x + 1, np.floor(x) + x.round(), x % 3, x, np.bitwise_count(order), 1.5 * x]
        np.testing.assert_array_equal(out, [*expected, abs(x) ** 0.5])
        print(mixture.specializations[0].target, "zmm" in mixture.specializations[0].code)
        """,
        GRIDWORK_CPU_MODEL=model,
    )
    assert done.stdout == f"cpu:{model} False\n"


@pytest.mark.no_ptxas
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it compiles for an x86 model")
def test_a_gather_is_not_written_out_lane_by_lane():
    """That took minutes to compile in a long kernel."""

    @gw.kernel
    def chase(x, hops: gw.Static[int]):
        place = gw.thread_idx.x
        for _ in gw.unroll(range(hops)):
            place = x[place]
        x[gw.thread_idx.x] = place

    few, many = (chase.compile(np.zeros(8, np.int32), hops, target="cpu:x86-64-v3").code for hops in (2, 12))
    assert many.count("\n\tj") - few.count("\n\tj") < 10 * 8
