"""The sizes of a launch, what is compiled when, and faults."""

import copy
import mmap
import pickle
import sys
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gridwork as gw

N = gw.Dim("N")


def saxpy(a, x, y):
    i = gw.global_idx.x
    if i < len(x):
        y[i] += a * x[i]


@gw.kernel
def poke(out, index):
    out[index] = 1


@gw.kernel
def count_visits(visits, sizes):
    here = gw.global_idx
    visits[here.z, here.y, here.x] += 1
    if gw.grid.rank == 0:
        sizes[0] = gw.grid_dim.x, gw.grid_dim.y, gw.grid_dim.z
        sizes[1] = gw.block_dim.x, gw.block_dim.y, gw.block_dim.z


@pytest.mark.parametrize(
    ("grid", "block", "expected"),
    [
        (3, 33, [[3, 1, 1], [33, 1, 1]]),
        ((np.int32(2), 3), (5, 7), [[2, 3, 1], [5, 7, 1]]),
        ((2, 3, 4), (4, 3, 5), [[2, 3, 4], [4, 3, 5]]),
        (gw.dim3(z=2), gw.dim3(32, 32), [[1, 1, 2], [32, 32, 1]]),
        (np.array([1, 300]), (1,), [[1, 300, 1], [1, 1, 1]]),
    ],
)
def test_each_thread_runs_once(ctx, grid, block, expected):
    visits, sizes = np.zeros(np.prod(expected, axis=0)[::-1], np.int32), np.zeros((2, 3), np.int64)
    count_visits[grid, block](visits, sizes)
    assert sizes.tolist() == expected and (visits == 1).all()


def test_auto_fills_the_device(ctx):
    @gw.kernel(max_threads=128)
    def cover(out, sizes):
        for i in gw.grid.range(len(out)):
            out[i] += 1
        if gw.grid.rank == 0:
            sizes[0], sizes[1] = gw.grid_dim.x, gw.block_dim.x

    out, sizes = np.zeros(10_001, np.int32), np.zeros(2, np.int64)
    cover[gw.AUTO, gw.AUTO](out, sizes)
    assert (out == 1).all() and sizes[0] >= max(ctx.device.compute_units, 4) and sizes[1] == 128
    with pytest.raises(gw.LaunchError, match="`max_threads` is 128"):
        cover[1, 256](out, sizes)


def test_a_grid_of_no_blocks_does_nothing(ctx):
    out = np.zeros(1)
    for grid in (0, (4, 0), gw.dim3(1, 1, 0)):
        poke[grid, 32](out, 0)
    assert out[0] == 0
    with pytest.raises(gw.LaunchError, match="missing"):
        poke[0, 32](out)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (((1, 65536), 1), "grid's y is 65536.*65535"),
        ((2**31, 1), "grid's x is 2147483648.*2147483647"),
        ((-1, 1), "grid's x is -1"),
        (((2**31 - 1, 65535), 1), r"2\*\*44 blocks"),
        ((1, 2048), "block's x is 2048.*1024"),
        ((1, (64, 32)), "2048 threads, but the limit is 1024"),
        ((1, (1, 1, 65)), "block's z is 65.*64"),
        ((1, 0), "block's x is 0"),
        ((10 / 4, 1), r"not 2\.5.*ceildiv"),
        (((), 1), "one to three ints"),
        (((1, 1, 1, 1), 1), "one to three ints"),
        ((1, True), "block must be an int"),
        ((1, "32"), "block must be an int"),
        (4, r"poke\[grid, block\]"),
        ((1, 1, 1024), "must be a `gw.DeviceContext`"),
        ((1, 1, None, 0), r"poke\[grid, block\]"),
    ],
)
def test_a_bad_size_names_the_limit(sizes, message):
    with pytest.raises(gw.LaunchError, match=message):
        poke[sizes](np.zeros(1), 0)


def test_misuse_of_the_decorator_is_explained():
    with pytest.raises(gw.LaunchError, match=r"poke\[grid, block\]"):
        poke(np.zeros(1), 0)
    for options, message in [({"cheked": False}, "no option `cheked`"), ({"max_threads": 0}, "from 1 to 1024")]:
        with pytest.raises(gw.CompileError, match=message):
            gw.kernel(**options)
    with pytest.raises(gw.CompileError, match="takes a function"):
        gw.kernel(256)


def test_too_much_shared_memory_names_the_limit(ctx):
    @gw.kernel
    def stage(out, n):
        tile = gw.shared(gw.u8, n)
        tile[n - 1] = 7
        out[0] = tile[n - 1]

    out, limit = np.zeros(1), ctx.device.max_shared_bytes
    stage[1, 1](out, limit - 16 * (ctx.device.kind == "opencl"))  # NVIDIA's OpenCL keeps a little for itself.
    assert out[0] == 7
    with pytest.raises(gw.LaunchError, match=f"has {limit:,}"):
        stage[1, 1](out, limit + 1)
    with pytest.raises(gw.LaunchError, match=r"\(-1,\)"):
        stage[1, 1](out, -1)


def test_200_sizes_compile_once(ctx):
    kernel = gw.kernel(saxpy)
    for n in range(200):
        x, y = np.arange(n + 1, dtype=np.float32)[1:], np.ones(n, np.float32)
        kernel[gw.ceildiv(n, 64), 64](n / 2, x, y)
        np.testing.assert_array_equal(y, 1 + n / 2 * x)
    assert len(kernel.specializations) == 1


def test_the_log_says_why_each_compile_happens(monkeypatch, capsys):
    settings = types.SimpleNamespace(step=1)

    @gw.kernel
    def bump(x, n):
        x[0] += settings.step * gw.static(n)

    monkeypatch.setenv("GRIDWORK_LOG", "compile")
    x = np.zeros(4, np.float32)

    def reason(array, n=1, block=1):
        bump[1, block, gw.DeviceContext("cpu")](array, n)
        lines = [line for line in capsys.readouterr().err.splitlines() if "bump(" in line]
        return "".join(line.rpartition(": ")[2] for line in lines)

    assert reason(x) == "it is the first use"
    assert reason(x[1:]) == ""
    assert "gw.static is new" in reason(x, n=2)
    assert reason(x[::2]) == "`x` is f32[?] strided, not f32[?]"
    assert reason(x[::2], block=2) == "the block is (2, 1, 1)"
    settings.step = 2
    assert reason(x) == "the attribute `step` changed"
    assert len(bump.specializations) == 5


@pytest.mark.no_ptxas
def test_the_eighth_recompile_warns():
    @gw.kernel
    def read(out):
        out[0] = step

    out = np.zeros(1)
    with pytest.warns(RuntimeWarning, match="8 times.*`step`") as caught:
        for step in range(12):
            read[1, 1](out)
            assert out[0] == step
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.skipif(sys.platform != "linux", reason="relies on untouched memory costing nothing")
def test_a_huge_array_is_used_in_place():
    @gw.kernel
    def mark_end(x, info):
        x[len(x) - 1 - gw.thread_idx.x] = 7
        info[gw.thread_idx.x] = len(x)

    no_reserve = 0x4000
    x = np.frombuffer(mmap.mmap(-1, 2**32 + 8, mmap.MAP_PRIVATE | no_reserve), np.uint8)
    info, launch = np.zeros(4, np.int64), mark_end[1, 4, gw.DeviceContext("cpu")]
    launch(x[:4], info)
    tracemalloc.start()
    launch(x, info)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and info[0] == 2**32 + 8 and x[-5:].tolist() == [0, 7, 7, 7, 7]


def test_more_than_2_to_the_32_elements_on_a_gpu(gpu):
    @gw.kernel
    def number(x):
        if gw.global_idx.x < len(x):
            x[gw.global_idx.x] = gw.global_idx.x % 251

    n = 2**32 + 100
    if gpu.device.memory < 2 * n:
        pytest.skip("needs 9 GB on the GPU")
    x = gpu.empty(n, gw.u8)
    number[gw.ceildiv(n, 1024), 1024](x)
    np.testing.assert_array_equal(x[::10_000_019].numpy(), np.arange(0, n, 10_000_019) % 251)
    assert x[-1] == (n - 1) % 251


@pytest.mark.no_check("four billion threads")
def test_global_idx_past_2_to_the_32(ctx):
    @gw.kernel
    def last_block(out):
        if gw.block_idx.x == gw.grid_dim.x - 1:
            out[gw.thread_idx.x] = gw.global_idx.x

    out = np.zeros(1024, np.int64)
    last_block[2**22 + 2, 1024](out)
    np.testing.assert_array_equal(out, 2**32 + 1024 + np.arange(1024))


def test_compiling_needs_no_device():
    @gw.kernel
    def stage(x: gw.Tensor[gw.f32, N], n: gw.i32):
        tile = gw.shared(gw.f32, gw.block_dim.x)
        tile[gw.thread_idx.x] = x[gw.global_idx.x]
        gw.barrier()
        x[gw.global_idx.x] = tile[n]

    for args in [(), (np.zeros(9, np.float32), 1), (gw.Tensor[gw.f32, gw.DYNAMIC], gw.i32)]:
        for block in (128, 64):
            compiled = stage.compile(*args, target="cuda:sm_89", block=block)
            assert ".target sm_89" in compiled.code and "barrier" in compiled.ir
            assert (compiled.shared_bytes, compiled.registers, compiled.local_bytes) == (4 * block, None, None)
    assert len(stage.specializations) == 1
    assert "run:" in stage.compile(target="cpu").code
    with pytest.raises(gw.LaunchError, match="no target 'tpu'"):
        stage.compile(target="tpu")
    with pytest.raises(gw.LaunchError, match="sm_75 or later"):
        stage.compile(target="cuda:sm_50")
    with pytest.raises(gw.LaunchError, match="missing"):
        poke.compile(target="cpu")


def test_shared_bytes_follow_the_example_arguments():
    @gw.kernel
    def stage(x):
        tile = gw.shared(gw.f64, len(x))
        tile[0] = 1
        x[0] = tile[0]

    sizes = [stage.compile(x, target="cuda:sm_80").shared_bytes for x in (np.zeros(16), np.zeros(32))]
    assert sizes == [128, 256]
    assert stage.compile(gw.Tensor[gw.f64, gw.DYNAMIC], target="cuda:sm_80").shared_bytes is None


def test_a_launch_uses_what_was_compiled_from_types(ctx):
    kernel = gw.kernel(saxpy)
    vector = gw.Tensor[gw.f32, gw.DYNAMIC]
    kernel.compile(float, vector, vector, target=ctx, block=32)
    y = np.ones(3, np.float32)
    kernel[1, 32](2.0, y, y)
    assert y.tolist() == [3, 3, 3] and len(kernel.specializations) == 1


def test_a_type_given_to_compile_may_be_a_compile_time_argument():
    @gw.kernel
    def cast(x, dtype):
        x[0] = dtype(x[0])

    assert "i16" in cast.compile(np.zeros(1), gw.i16, target="cuda:sm_80").ir


def test_a_launch_works_after_a_compile_error(ctx):
    @gw.kernel
    def call(out, function):
        out[0] = function(2)

    out = np.zeros(1)
    for _ in range(2):
        with pytest.raises(gw.CompileError):
            call[1, 1](out, lambda v: open(v))
        call[1, 1](out, lambda v: v + out_of_reach)
        assert out[0] == 5


out_of_reach = 3


def test_threads_compile_and_launch_together(ctx):
    kernel = gw.kernel(saxpy)

    def work(number):
        dtype = [np.float32, np.float64][number % 2]
        x, y = np.arange(3000, dtype=dtype), np.zeros(3000, dtype)
        on_device = ctx.tensor(y)
        for _ in range(5):
            kernel[12, 256, ctx](number, x, y)
            kernel[12, 256](number, ctx.tensor(x), on_device)
        return (y == 5 * number * x).all() and (on_device.numpy() == y).all()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(16)))
    assert len(kernel.specializations) == 2


def test_a_fault_is_raised_once_at_the_next_wait_or_launch(ctx):
    out = ctx.zeros(4)
    for wait in (ctx.synchronize, out.numpy, out[:1].item, lambda: (ctx.record().synchronize(), poke[1, 1](out, 0))):
        poke[1, 1](out, 4)
        with pytest.raises(IndexError, match=r"(?s)`out`.*\(4,\).*out\[index\] = 1") as caught:
            wait()
        assert isinstance(caught.value, gw.Error)
        ctx.synchronize()
    poke[1, 1](out, 1)
    assert out.numpy().tolist() == [0, 1, 0, 0]


def test_waiting_on_an_event_raises_an_earlier_fault(ctx):
    start = ctx.record()
    poke[1, 1](ctx.zeros(4), 4)
    with pytest.raises(IndexError):
        start.elapsed_ms(ctx.record())


def test_a_fault_with_host_arrays_is_raised_at_once_and_keeps_other_results(ctx):
    @gw.kernel
    def overrun(out):
        out[gw.thread_idx.x] = 1

    memory = np.zeros(8)
    with pytest.raises(IndexError, match=r"thread \(4, 0, 0\)"):
        overrun[1, 5](memory[:4])
    assert memory.tolist() == [1] * 4 + [0] * 4


def test_faults_among_threads_that_share_a_context(ctx):
    def fails(index):
        try:
            poke[1, 1, ctx](np.zeros(1), index)
        except IndexError:
            return 1
        return 0

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fails, [0, 1] * 50)) == [0, 1] * 50
        pool.submit(poke[1, 1], ctx.zeros(1), 1).result()
        with pytest.raises(IndexError):
            ctx.synchronize()


def test_kernels_can_be_pickled_and_copied():
    assert pickle.loads(pickle.dumps(poke)) is poke
    twin = copy.deepcopy(pickle.loads(pickle.dumps(gw.kernel(saxpy, checked=False))))
    y = np.ones(1)
    twin[1, 1](2, y, y)
    assert y[0] == 3
