"""What only the OpenCL target does: its C, its ways of making barriers legal, and what it refuses."""

import ast
import functools
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from processes import finish, start

import gridwork as gw
from gridwork.jit import cache
from gridwork.runtime.opencl import buffers, sub_groups
from gridwork.runtime.storage import address_of
from gridwork.targets.opencl import coroutines

pytestmark = pytest.mark.no_ptxas
NAME_FIELDS = "id", "attr", "name", "module", "value"


def way_of(kernel):
    code = kernel.specializations[-1].code
    return "turns" if "goto suspend" in code else "skipping" if "if (!skip" in code else "direct"


def test_it_compiles_with_no_device_and_users_text_stays_out_of_the_c():
    @gw.kernel
    def barrier(local, kernel):
        assert kernel > 0, '*/ "%s\n#error'
        print("\\ ??/ */", local[0])

    code = barrier.compile(np.zeros(1, np.float32), 1, target="opencl").code
    assert "kernel void kernel_barrier(" in code and code.isascii()
    assert not re.search(r"#error|\?\?|%s|double", code)
    with pytest.raises(gw.LaunchError, match="opencl:gpu_48k"):
        barrier.compile(np.zeros(1), 1, target="opencl:gfx90a")


@pytest.mark.parametrize(
    ("dtype", "vector"), [("f4", "float4"), ("u1", "uchar16"), ("f2", "ushort8"), ("c8", "float4")]
)
def test_on_a_gpu_aligned_neighbours_move_as_a_vector(opencl, pretend, dtype, vector):
    pretend(arch="gpu_32k")

    @gw.kernel
    def doubles(x, out):
        held, first = gw.shared(x.dtype, (4, 16)), 16 * gw.thread_idx.x
        held[gw.thread_idx.x] = x[first:][:16].reshape(16)
        gw.barrier()
        out[first:][:16].reshape(16)[:] = 2 * held[3 - gw.thread_idx.x]

    x = np.arange(65).astype(dtype)
    on_device, out = opencl.tensor(x), opencl.zeros(64, x.dtype)
    for first in (0, 1):
        doubles[1, 4](on_device[first:], out)
        assert out.numpy().tolist() == (2 * x[first:][:64].reshape(4, 16)[::-1]).ravel().tolist()
    code = doubles.specializations[-1].code
    assert all(f"= *({space} {vector}_any *)" in code for space in ("global", "local")) and f"= ({vector})(" in code


def test_barriers_that_all_reach_need_no_mask(opencl):
    @gw.kernel
    def rotate(x, turns):
        held, t = gw.shared(gw.i32, 64), gw.thread_idx.x
        if gw.block_idx.x == 1:
            return
        for _ in range(turns):
            held[t] = x[t]
            gw.barrier()
            x[t] = held[(t + 1) % 64]
            gw.barrier()
        x[t] += gw.warp.sum(t)

    x = np.arange(64, dtype=np.int32)
    rotate[2, 64](x, 3)
    assert x.tolist() == [(t + 3) % 64 + sum(range(t // 32 * 32, t // 32 * 32 + 32)) for t in range(64)]
    assert way_of(rotate) == "direct"


def test_threads_that_return_in_a_loop_still_reach_its_barriers(opencl):
    @gw.kernel
    def relay(out):
        counts, t = gw.shared(gw.i32, 8), gw.thread_idx.x
        if t < 8:
            counts[t] = 0
        gw.barrier()
        for turn in range(8):
            if t % 7 < turn:
                return
            gw.atomic.add(counts, turn, 1)
            gw.barrier()
            out[t] += counts[turn]

    out = np.zeros(50, np.int32)
    relay[1, 50](out)
    assert out.tolist() == [sum(u % 7 >= turn for turn in range(t % 7 + 1) for u in range(50)) for t in range(50)]
    assert way_of(relay) == "skipping"


def test_a_whole_block_returns_from_a_loop_before_single_threads_may(opencl):
    @gw.kernel
    def leaves(out, turns):
        t = gw.thread_idx.x
        if turns > 0:
            for turn in range(turns):
                gw.barrier()
                if turn > gw.block_idx.x * turns:
                    return
            if t % 2:
                return
        gw.barrier()
        out[gw.block_idx.x, t] = 1

    out = np.zeros((2, 4), np.int32)
    leaves[2, 4](out, 3)
    assert out.tolist() == [[0, 0, 0, 0], [1, 0, 1, 0]]


def test_warps_take_their_own_branches_and_numbers_of_turns(opencl):
    @gw.kernel
    def spin(out):
        t = gw.thread_idx.x
        value, warp = t << 33 | t, t // 32
        if warp == 1:
            value = gw.warp.ballot(t % 3 == 0)
        else:
            for _ in range(warp + 1):
                value = gw.warp.shuffle(value, t + 1)
        out[t] = value

    out = np.zeros(96, np.int64)
    spin[1, 96](out)
    sources = [(t + 1) % 32 for t in range(32)], [64 + (t + 3) % 32 for t in range(32)]
    first, last = ([t << 33 | t for t in lanes] for lanes in sources)
    assert out.tolist() == first + [sum(1 << t - 32 for t in range(33, 64, 3))] * 32 + last
    assert way_of(spin) == "skipping"


@pytest.mark.parametrize("way", sub_groups._WAYS, ids=lambda way: way.name)
def test_warps_are_sub_groups_where_those_fit(opencl, monkeypatch, way):
    processor, verdicts, holds_warps = opencl._queue.processor, [], sub_groups.holds_warps
    if not way.extensions <= processor.extensions:
        pytest.skip(f"needs {' and '.join(sorted(way.extensions))}")
    if (fixed := sub_groups._WAYS[0]).extensions <= processor.extensions:  # Left alone, Intel's are too narrow.
        build = functools.partial(type(processor).build, processor)
        sized = lambda source: source.replace("kernel void", f"{fixed.attribute} kernel void")
        monkeypatch.setattr(processor, "build", lambda source, options: build(sized(source), options))
    assert sub_groups._passes(processor, way)
    monkeypatch.setattr(sub_groups, "way_for", lambda processor: way)
    monkeypatch.setattr(sub_groups, "holds_warps", lambda *args: verdicts.append(holds_warps(*args)) or verdicts[-1])

    @gw.kernel
    def exchange(out):
        t = gw.thread_idx.x
        out[t, 0], out[t, 1] = gw.warp.shuffle(t, t + 1), gw.warp.ballot(t % 3 == 0)
        out[t, 3] = gw.warp.broadcast(t, 7)
        if t % 32 == 5:
            return
        out[t, 2] = gw.warp.shuffle(t, t + 1)

    for block in (32, 64, 128):
        exchange[1, block](out := np.zeros((block, 4), np.int64))
        for t, found in enumerate(out.tolist()):
            first, lane = t // 32 * 32, t % 32
            following, votes = first + (lane + 1) % 32, sum(1 << k for k in range(32) if (first + k) % 3 == 0)
            assert found == [following, votes, {4: t, 5: 0}.get(lane, following), first + 7]
    assert verdicts[:2] == [True, True]


def test_a_barrier_that_threads_go_round_before_they_return_is_an_error(ctx):
    @gw.kernel
    def hand_over(out):
        held, t = gw.shared(gw.i32, 32), gw.thread_idx.x
        if t % 2:
            gw.barrier()
            out[t // 2] = held[t // 2]
        if t % 2 == 0:
            held[t // 2] = t * t
            return

    with pytest.raises(gw.BarrierError):
        hand_over[1, 64](np.zeros(32, np.int32))


def test_a_thread_may_spin_on_a_later_one(opencl):
    @gw.kernel
    def countdown(whose, order):
        t = gw.thread_idx.x
        while gw.atomic.load(whose, 0, order="acquire") != t:
            pass
        order[gw.atomic.add(whose, 1, 1)] = t
        gw.atomic.store(whose, 0, t - 1, order="release")

    order = np.zeros(40, np.int32)
    countdown[1, 40](np.array([39, 0], np.int32), order)
    assert order.tolist() == list(range(39, -1, -1))


def test_a_spin_is_given_up_only_if_nothing_changes(opencl, monkeypatch):
    monkeypatch.setattr(coroutines, "_PATIENCE", 1 << 17)
    monkeypatch.setattr(cache, "fetch", lambda key, generate: generate())

    @gw.kernel
    def waits(flag, step):
        count = 0
        while gw.atomic.load(flag, 0) == 0 and count < 1 << 18:
            count += step
        flag[1] = count

    flag = np.zeros(2, np.int32)
    waits[1, 1](flag, 1)
    assert flag[1] == 1 << 18
    with pytest.raises(gw.BarrierError, match="gave up spinning"):
        waits[3, 1](flag, 0)


def test_a_deadlock_is_an_error(opencl):
    @gw.kernel
    def parted(out):
        if gw.thread_idx.x % 2:
            gw.barrier()
        else:
            gw.warp.sync()
        out[0] = 1

    with pytest.raises(gw.BarrierError, match="at another call"):
        parted[1, 32](np.zeros(1, np.int32))


def test_what_a_device_lacks_is_refused_with_its_line(opencl, pretend):
    def waits(x):
        gw.grid.sync()

    def counts(x):
        gw.atomic.add(x.view(gw.i64), 0, 1)

    pretend(features=frozenset())
    for function, cause in ((waits, "grid scope"), (counts, "64-bit atomic")):
        with pytest.raises(gw.LaunchError, match=cause) as caught:
            gw.kernel(function)[1, 1](opencl.zeros(2))
        assert f"line {function.__code__.co_firstlineno + 1}, in {function.__name__}" in str(caught.value)

    @gw.kernel
    def scales(x, factor, huge):
        x[0], x[1] = x[0] * factor, huge

    scales[1, 1](x := np.ones(2, np.float32), 0.1, 1e300)  # Python's floats need no f64.
    assert x.tolist() == [np.float32(0.1), np.inf]


def test_more_arguments_than_a_driver_takes(opencl):
    @gw.kernel
    def total(out, *numbers):
        out[0] = sum(numbers)

    out = np.zeros(3, np.float32)
    total[1, 1](out[2:], *range(200), True, np.int8(-3), np.float32(0.5), 0.25)
    assert out.tolist() == [0, 0, sum(range(200)) - 1.25]


def test_a_devices_limits_are_named(opencl):
    @gw.kernel
    def fills(x, size):
        held = gw.shared(gw.u8, size)
        held[0] = gw.warp.shuffle(x[0], 0)

    x = opencl.zeros(1, gw.u8)
    with pytest.raises(gw.LaunchError, match="exchange values"):
        fills[1, 32](x, opencl.device.max_shared_bytes)
    with pytest.raises(gw.LaunchError, match="no room"):
        opencl.empty(opencl.device.memory + 1, gw.u8)
    with pytest.raises(gw.LaunchError, match="There is no opencl:99"):
        gw.DeviceContext("opencl:99")
    with pytest.raises(BufferError, match="opencl:0 cannot be lent"):
        x.__dlpack__()


def test_a_dropped_buffer_is_used_again_only_by_the_one_queue_that_knew_it(opencl):
    @gw.kernel
    def sets(x):
        x[0] = 1

    def handle_of(tensor):
        return buffers.locate(address_of(tensor), tensor.ctx._queue.commands)[0]

    other, first = gw.DeviceContext(opencl.device), handle_of(opencl.empty(12345))
    assert handle_of(other.empty(12345)) is not first
    x = opencl.zeros(12340)
    assert handle_of(x) is first
    sets[1, 1, other](x)
    del x
    assert handle_of(opencl.empty(12345)) is not first
    other.synchronize()


def test_dropped_buffers_give_way_to_new_ones(opencl, pretend):
    pretend(memory=1 << 20)
    pool = buffers.Pool(opencl._queue.processor)
    for size in (1 << 16, 1 << 15, 1 << 14, 3 << 14):
        pool.allocate(size, opencl._queue.commands)
    assert [buffer.size for buffer in pool._kept] == [1 << 15, 1 << 14, 3 << 14]
    large = pool.allocate(1 << 19, opencl._queue.commands)
    assert large.buffer.size == 1 << 19 and not pool._kept


def test_a_package_runs_with_any_block(opencl, tmp_path):
    (tmp_path / "sums.py").write_text("""
import gridwork as gw

@gw.kernel
def totals(x: gw.Tensor[gw.i32, gw.DYNAMIC]):
    x[gw.thread_idx.x] = gw.block.sum(x[gw.thread_idx.x]) + gw.block_dim.x
""")
    finish(
        start(
            "-m",
            "gridwork",
            "build",
            tmp_path / "sums.py",
            "-o",
            tmp_path / "sums.gwk",
            "--target=opencl",
            "--block=64",
        )
    )
    package = gw.load(tmp_path / "sums.gwk")
    for block, step in ((64, 1), (45, -1)):
        x = np.arange(block, dtype=np.int32)[::step]
        package.totals[1, block](x)
        assert x.tolist() == [sum(range(block)) + block] * block


def test_a_processor_is_never_the_default_through_opencl(opencl, monkeypatch):
    monkeypatch.delenv("GRIDWORK_DEVICE", raising=False)
    assert not gw.DeviceContext().device.arch.startswith("cpu_")
    assert gw.has_accelerator() == (gw.devices()[0].id != "cpu")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_process_gets_an_error_and_pyopencl_is_imported_late(opencl):
    program = """
import os, sys, gridwork as gw
assert "pyopencl" not in sys.modules
x = gw.DeviceContext("opencl").zeros(4)
if not os.fork():
    try:
        x.numpy()
    except gw.LaunchError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "forked" in finish(start("-c", program)).stdout


def test_the_rest_of_gridwork_does_not_test_for_opencl():
    root = Path(gw.__file__).parent
    naming = {path.relative_to(root).as_posix() for path in root.rglob("*.py") if names_opencl(path)}
    lists = {"targets/backends.py", "runtime/discovery.py", "ops/builtin/__init__.py", "cli/doctor.py"}
    assert {name for name in naming if "opencl" not in name} == lists


def names_opencl(path):
    """In code, and not in a sentence."""
    words = (getattr(node, field, None) for node in ast.walk(ast.parse(path.read_text())) for field in NAME_FIELDS)
    return any(isinstance(word, str) and re.fullmatch(r"[\w.]*opencl[\w.]*", word, re.IGNORECASE) for word in words)


def test_the_devices_command_explains_a_missing_pyopencl():
    program = "import sys; sys.modules['pyopencl'] = None; from gridwork.cli import app; app(['devices'])"
    assert "pyopencl is not installed" in finish(start("-c", program)).stdout


def test_on_a_gpu_a_loop_around_the_grids_barrier_needs_no_coroutines():
    @gw.kernel
    def settles(x):
        while x[0]:
            gw.grid.sync()

    assert "goto suspend" not in settles.compile(np.zeros(1, np.int32), target="opencl").code


def test_events_are_timed_even_if_the_driver_has_no_clock(opencl, monkeypatch):
    for has_clock in {opencl._queue.processor.times_markers, False}:
        monkeypatch.setattr(opencl._queue, "_times_markers", has_clock)
        start = opencl.record()
        opencl.zeros(1 << 20)
        assert start.elapsed_ms(opencl.record()) > 0


def test_many_barriers_in_nested_loops(opencl):
    """PoCL 3.0 and 7.1 both lose some of these adds, if each barrier is one of their own."""

    @gw.kernel
    def scatter(ids, tall, wide, tall_sums, wide_sums):
        for _ in range(0, 6, ids[1] % 6 + 1):
            for _ in range(ids[1] % 6, 0, -1):
                gw.block.atomic_add(
                    tall_sums[gw.block_idx.x], gw.block.load(tall, (64, 3)), rows=gw.block.load(ids, 64)
                )
                gw.block.atomic_add(wide_sums[gw.block_idx.x], gw.block.load(wide, (3, 64)), rows=gw.block.load(ids, 3))

    ids, sums = np.arange(64) * 2 % 7, [np.zeros((1, 7, width), np.float32) for width in (3, 64)]
    scatter[1, 256, opencl](ids, np.ones((64, 3), np.float32), np.ones((3, 64), ml_dtypes.float8_e4m3fn), *sums)
    for found, rows in zip(sums, (ids, ids[:3]), strict=True):
        assert (found == 4 * np.bincount(rows, minlength=7)[:, None]).all()
