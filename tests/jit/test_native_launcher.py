"""A launcher that was made for one kind of call must give Python's answer to every other."""

import dataclasses
import gc
import inspect
import re
import sys
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from processes import finish, start

import gridwork as gw
from gridwork.jit.launch import placement
from gridwork.jit.launch.native import kinds
from gridwork.runtime.cpu import queues as cpu

pytestmark = pytest.mark.no_ptxas
N = gw.Dim("N")


@pytest.fixture(params=[device.id for device in gw.devices()])
def ctx(request):
    with gw.DeviceContext(request.param) as context:
        yield context
        context.synchronize()


@pytest.fixture
def learn(monkeypatch):
    """Repeat a launch until Python no longer sees it."""
    seen, run = [], placement.run_with_arrays
    monkeypatch.setattr(placement, "run_with_arrays", lambda *launch: (seen.append(1), run(*launch)))

    def repeat(launch):
        for _ in range(300):
            seen.clear()
            launch()
            if not seen:
                return
        pytest.fail("The launch stayed in Python")

    return repeat


def scaled(out, x, factor=2.0):
    i = gw.global_idx.x
    if i < len(out):
        out[i] = x[i] * factor


def test_other_tests_pass_through_it():
    files = [next(Path(__file__).parents[1].glob(f"*/test_{name}.py")) for name in ("arguments", "faults", "launch")]
    variables = {"GRIDWORK_TEST_DEVICES": gw.devices()[0].id, "GRIDWORK_TEST_PTXAS": "0", "PYTEST_ADDOPTS": None}
    options = ["-p", "always_native", "-p", "no:cacheprovider", "-k", "not 2_to_the_32"]
    text = finish(start("-m", "pytest", "-q", *files, *options, **variables)).stdout
    native, declined = map(int, re.search(r"native=(\d+) declined=(\d+)", text).groups())
    assert native > 10 * declined


def test_other_arrays_and_numbers(ctx, learn):
    kernel, out, x = gw.kernel(scaled), ctx.zeros(8), ctx.tensor(np.arange(32, dtype=np.float32))
    learn(lambda: kernel[1, 32](out, x, 3.0))
    for view in (x[3:], x[::2], x[::-1], x.astype(gw.i32), x.reshape(8, 4)[:, 1], x.numpy()):
        for factor in (0.5, 7, True, np.float32(1.5), 2.0**63):
            kernel[1, 32](out, view, factor)
            assert out.numpy().tolist() == [float(value) * factor for value in np.asarray(view)[:8]]
    kernel[1, 32](out[:0], x[:0], 3.0)
    kernel[0, 32](out, x, 3.0)
    kernel[1, 4](out, x, factor=3.0)
    assert out.numpy()[3] == 9 and out.numpy()[4] == 4 * 2.0**63


def test_numpy_arrays_that_it_must_not_take(learn):
    kernel, out, x = gw.kernel(scaled), np.zeros(4, np.float32), np.arange(4, dtype=np.float32)
    learn(lambda: kernel[1, 32](out, x))
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    packed = np.array([(value, 0) for value in x], "f4,u1")["f0"]
    for view in (x.astype(">f4"), misaligned, packed):
        out[:] = -1
        kernel[1, 32](out, view)
        assert out.tolist() == [0, 2, 4, 6]
    out.flags.writeable = False
    with pytest.raises(gw.LaunchError, match="read-only"):
        kernel[1, 32](out, x)
    with pytest.raises(gw.LaunchError, match="masked"):
        kernel[1, 32](x, np.ma.array(x))


@pytest.mark.parametrize(
    "sizes", [(-1, 32), (2**31, 32), (2**70, 32), (1.0, 32), (True, 32), (1, 2000), (1, 32, 64), (1,), ((1, 70000), 32)]
)
def test_bad_sizes_are_still_explained(ctx, learn, sizes):
    kernel, out = gw.kernel(scaled), ctx.zeros(8)
    learn(lambda: kernel[1, 32](out, out))
    learn(lambda: kernel[(1, 1), 32, ctx](out, out))
    with pytest.raises(gw.LaunchError):
        kernel[sizes](out, out)


def test_annotations_are_still_checked(ctx, learn):
    @gw.kernel
    def weigh(points: gw.Tensor[gw.f32, N, 3], out: gw.Tensor[gw.f32, N], count: gw.i8):
        i = gw.global_idx.x
        if i < len(out):
            out[i] = points[i, 2] * count

    points, out = ctx.tensor(np.arange(24, dtype=np.float32).reshape(4, 6)), ctx.zeros(4)
    dense = ctx.tensor(points[:, :3])
    learn(lambda: weigh[1, 32](dense, out, 1))
    weigh[1, 32](points[:, :3], out, -128)
    assert out.numpy().tolist() == [-128 * value for value in (2, 8, 14, 20)]
    for args, message in [((dense, out[1:], 1), "N is 4"), ((points, out, 1), "says 3"), ((dense, out, 128), "fit")]:
        with pytest.raises(gw.LaunchError, match=message):
            weigh[1, 32](*args)


def test_what_a_kernel_reads_may_change(ctx, learn, monkeypatch):
    offset, table, out = 1, [10], ctx.zeros(1, gw.i64)

    @gw.kernel
    def total(out, function, size: gw.Static[int], n):
        out[0] = function(offset + table[0] + size + gw.static(n)) + abs(0)

    def double(x):
        return 2 * x

    def result(*args):
        total[1, 1](out, *args)
        return out.item()

    learn(lambda: result(double, 100, 1000))
    assert [result(double, 100, 2000), result(double, 200, 1000)] == [4222, 2422]
    assert result(lambda x: -x, 100, 1000) == -1111
    offset = 2
    assert result(double, 100, 1000) == 2224
    offset, table[0] = 1, 20
    assert result(double, 100, 1000) == 2242
    table[0] = 10
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "abs", lambda x: 5)
        assert result(double, 100, 1000) == 2227
    double.__code__ = (lambda x: 3 * x).__code__
    assert result(double, 100, 1000) == 3333


def test_structs_and_shared_memory_sized_at_launch(ctx, learn):
    class Pair(NamedTuple):
        out: object
        size: int

    @dataclasses.dataclass
    class Settings:
        pair: Pair
        value: float

    @gw.kernel
    def through_shared(settings):
        tile = gw.shared(gw.f32, settings.pair.size)
        tile[len(tile) - 1] = settings.value
        settings.pair.out[0] = tile[settings.pair.size - 1]

    settings = Settings(Pair(ctx.zeros(1), 4), 1.0)
    learn(lambda: through_shared[1, 1](settings))
    room = ctx.device.max_shared_bytes
    for size in (1, 5000, 15000 if room >= 64 * 1024 else room // 5):
        settings.pair, settings.value = settings.pair._replace(size=size), float(size)
        through_shared[1, 1](settings)
        assert settings.pair.out.item() == size
    for size, message in [(-1, "shape"), (2**28, "bytes of shared memory")]:
        with pytest.raises(gw.LaunchError, match=message):
            through_shared[1, 1](Settings(settings.pair._replace(size=size), 1.0))


def test_a_grid_barrier_and_printing(ctx, learn, capsys):
    @gw.kernel
    def count(out):
        out[0] = gw.grid.sum(1)

    out, say = ctx.zeros(1, gw.i64), gw.kernel(lambda n: print(n))
    learn(lambda: count[2, 32](out))
    count[3, 32](out)
    assert out.item() == 96
    with pytest.raises(gw.LaunchError, match="at most"):
        count[1 << 20, 32](out)
    learn(lambda: say[1, 1](1))
    say[1, 1](2)
    ctx.synchronize()
    assert capsys.readouterr().out.endswith("1\n2\n")


def test_faults_reach_the_queue_that_had_them(ctx, learn):
    kernel, other = gw.kernel(scaled), gw.DeviceContext(ctx.device)
    out, theirs = ctx.zeros(8), other.zeros(8)
    learn(lambda: kernel[1, 32](out, out))
    learn(lambda: kernel[1, 32](theirs, theirs))
    kernel[1, 32](theirs, theirs[:4])
    kernel[1, 32](out, out)
    ctx.synchronize()
    other._queue.record()._wait()  # Unlike a public wait, this leaves the fault for the next launch.
    with pytest.raises(IndexError, match="`x`"):
        kernel[1, 32](theirs, theirs)
        if ctx.device.kind == "opencl":  # Only a wait raises there.
            other.synchronize()
    other.synchronize()


def test_a_fault_on_host_arrays_is_raised_at_once(learn):
    kernel, out = gw.kernel(scaled), np.zeros(8, np.float32)
    learn(lambda: kernel[1, 32](out, out))
    with pytest.raises(IndexError, match="`x`"):
        kernel[1, 32](out, out[:4])


def test_it_follows_the_current_context_and_the_environment(learn, monkeypatch):
    race, out = gw.kernel(lambda out: out.fill(gw.thread_idx.x)), np.zeros((), np.int64)
    monkeypatch.delenv("GRIDWORK_DEVICE", raising=False)
    learn(lambda: race[1, 2](out))
    with gw.DeviceContext("check"), pytest.raises(gw.RaceError):
        race[1, 2](out)
    monkeypatch.setenv("GRIDWORK_DEVICE", "check")
    with pytest.raises(gw.RaceError):
        race[1, 2](out)


def _each(out):
    for i in gw.grid.range(len(out)):
        out[i] = 1


def _nested(out):
    for i in range(len(out)):
        for j in range(gw.thread_idx.x, len(out), 32):
            out[j] = 1


def _backwards(out):
    for i in range(len(out) - 1, -1, -1):
        out[i] = 1


def _as_far_as_data_say(out):
    for i in range(int(out[0]) + len(out)):
        out[i % len(out)] = 1


def _striding(out):
    for i in range(gw.global_idx.x, len(out), gw.grid.size):
        out[i] = 1


def _by_rows(out):
    for _, j in gw.grid.range((2, len(out))):
        out[j] = 1


def _heavy(out):
    for i in gw.grid.range(len(out)):
        out[i] = 1 + abs(np.sin(out[i]) + np.exp(out[i]))


@pytest.mark.parametrize(
    ("function", "brief", "long"),
    [
        *[(function, 10**4, 10**5) for function in (_each, _striding)],
        (_by_rows, 1000, 10**5),
        (_heavy, 1000, 4 * 10**4),
        (_nested, 20, 1000),
        (_backwards, 0, 10**4),
        (_as_far_as_data_say, 0, 9),
    ],
)
def test_only_a_brief_launch_stays_on_the_callers_thread(learn, monkeypatch, function, brief, long):
    kernel, shared, run = gw.kernel(function), [], cpu._run_interruptibly
    monkeypatch.setattr(cpu, "_run_interruptibly", lambda *job: (shared.append(1), run(*job)))
    for _ in ("in Python", "natively"):
        for n, is_shared in [(long, True), *[(brief, False)] * (brief > 0)]:
            shared.clear()
            kernel[2, 32](out := np.zeros(n))
            assert out.all() and bool(shared) == is_shared
        learn(lambda: kernel[2, 32](out))


def test_it_has_the_signature_that_pythons_has(learn):
    kernel, out = gw.kernel(scaled), np.zeros(8, np.float32)
    learn(lambda: kernel[1, 32](out, out))
    assert str(inspect.signature(kernel[1, 32])) == "(*args, **kwargs)"


def test_a_launch_that_was_kept_from_the_start_becomes_native(learn):
    launch, out = gw.kernel(scaled)[1, 32], np.zeros(8, np.float32)
    learn(lambda: launch(out, out))


def test_it_can_be_turned_off(learn, monkeypatch):
    kernel, out = gw.kernel(scaled), np.zeros(8, np.float32)
    monkeypatch.setenv("GRIDWORK_LAUNCHER", "python")
    with pytest.raises(pytest.fail.Exception, match="stayed in Python"):
        learn(lambda: kernel[1, 32](out, out))


def test_torch_tensors(ctx, learn):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if ctx.device.kind == "opencl":
        pytest.skip("PyTorch has no such device")
    kernel, x = gw.kernel(scaled), torch.arange(8.0, device=ctx.device.id)
    out = torch.zeros(4, device=x.device)
    learn(lambda: kernel[1, 32](out, x))
    for view in (x[3:], x[::2], x.int(), x.bfloat16(), x[1].expand(4), torch.nn.Parameter(x, False)):
        kernel[1, 32](out, view)
        assert torch.equal(out, 2.0 * view[:4])
    for view, message in [(torch._neg_view(x), "resolve_neg"), (x.to_sparse(), "sparse"), (x.to("meta"), "meta")]:
        with pytest.raises(gw.LaunchError, match=message):
            kernel[1, 32](out, view)


def test_torchs_fields_are_found_whatever_the_heap_holds():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    rng, kept, found = np.random.default_rng(0), [], set()
    for _ in range(1000):
        for size in rng.choice([1, 3, 77, 154], rng.integers(6)):
            x = torch.ones(size, requires_grad=bool(rng.integers(2)))
            kept.append([x, x * 2, x.detach(), x[:1]][rng.integers(4)])
        while len(kept) > rng.integers(300):
            del kept[rng.integers(len(kept))]
        found.add(kinds._probe(torch))
    assert len(found) == 1


def test_torchs_fields_are_found_inside_its_transforms():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    can_read = kinds._can_read.__wrapped__
    with torch.inference_mode():
        assert can_read(torch)
    assert torch.func.grad(lambda x: x * can_read(torch))(torch.ones(())) == 1


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_it_keeps_to_the_owners_stream(gpu, learn, library):
    peer = pytest.importorskip(library, reason=f"needs {library}")
    is_torch, kernel = library == "torch", gw.kernel(scaled)
    x, out = (peer.ones(1 << 24, dtype=peer.float32, **({"device": "cuda"} if is_torch else {})) for _ in range(2))
    learn(lambda: kernel[1 << 16, 256](out, x))
    peer.cuda.synchronize() if is_torch else peer.cuda.Device().synchronize()
    with peer.cuda.stream(peer.cuda.Stream()) if is_torch else peer.cuda.Stream(non_blocking=True):
        if is_torch:
            learn(lambda: kernel[1 << 16, 256](out, x))
        for _ in range(50):
            x += 1
        kernel[1 << 16, 256](out, x)
        assert float(out.min()) == float(out.max()) == 102


def test_threads_share_a_launcher(ctx, learn):
    def add_one(total):
        gw.atomic.add(total, 0, 1)

    bump, total = gw.kernel(add_one), ctx.zeros(1, gw.i32)
    learn(lambda: bump[1, 1](total))
    total.fill(0)

    def work():
        for step in range(1000):
            bump[1, 1](total)
            if step % 100 == 0:
                ctx.synchronize()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.item() == 4000


def test_it_leaks_no_references(ctx, learn):
    @dataclasses.dataclass
    class Box:
        x: object
        factor: float

    def in_a_loop(out, box, function):
        for _ in range(len(out)):
            scaled(out, box.x, function(box.factor))

    for function in (lambda out, box, function: scaled(out, box.x, function(box.factor)), in_a_loop):
        kernel, out, shift = gw.kernel(function), ctx.zeros(8), 1
        box, sizes, shifted = Box(ctx.zeros(8), 1.5), (1, 32, ctx), lambda x: x + shift
        learn(lambda: kernel[sizes](out, box, shifted))
        watched = [out, box, box.x, box.factor, sizes, shifted, ctx._queue, ctx.device, function.__code__, None, True]
        while gc.collect():  # What one pass frees can leave more garbage, which holds the device.
            pass
        before = list(map(sys.getrefcount, watched))
        for _ in range(500):
            kernel[sizes](out, box, shifted)
            kernel[sizes](out[:0], box, shifted)  # Which it passes on to Python.
        gc.collect()
        after = list(map(sys.getrefcount, watched))
        assert after[:-2] == before[:-2] and max(abs(np.subtract(after, before))) < 100
        gone = [weakref.ref(item) for item in (out, box.x, kernel)]
        watched = out = box = None
        assert [item() for item in gone[:2]] == [None, None]
        kernel = None
        gc.collect()
        assert gone[2]() is None
