"""The check device as a device, and the command line."""

import _thread
import math
import re
import signal
import subprocess
import threading
from fractions import Fraction
from pathlib import Path

import numpy as np
import packed_models
import processes
import pytest
from helpers import has_cuda, on_device

import gridwork as gw
from gridwork.ir.ops.declaration import TRAITS, Effect
from gridwork.lang.numbers.intrinsic import PORTABLE
from gridwork.targets.interpreter import arithmetic, operations


def test_it_is_not_listed_and_names_only_real_architectures():
    assert "check" not in [device.kind for device in gw.devices()]
    with pytest.raises(gw.LaunchError, match=r"sm_89, .* but not for 'sm_12'"):
        gw.DeviceContext("check:sm_12")


def test_it_can_stand_in_for_a_gpu():
    @gw.kernel
    def where(out, size):
        gw.shared(gw.u8, size)[0] = 1
        out[0] = gw.target.kind == "cuda" and gw.target.arch == "sm_89"

    for name, is_gpu, most in [
        ("check", False, 2**20),
        ("check:sm_89", True, 99 * 1024),
        ("check:sm_75", False, 2**16),
    ]:
        ctx, out = gw.DeviceContext(name), np.full(1, -1)
        where[1, 1, ctx](out, most)
        assert out[0] == is_gpu and ctx.device.id == name
        with pytest.raises(gw.LaunchError, match=f"{name} has {most:,}"):
            where[1, 1, ctx](out, most + 1)
    with pytest.raises(gw.CompileError, match="check:sm_89 cannot run inline PTX"):
        gw.DeviceContext("check:sm_89").enqueue_function(lambda: gw.cuda.asm("trap;"), grid_dim=1, block_dim=1)


def test_a_finding_waits_like_any_fault_and_leaves_the_context_usable():
    @gw.kernel
    def scribble(x, spread):
        x[gw.thread_idx.x * spread] = gw.thread_idx.x

    x = gw.DeviceContext("check").zeros(4)
    scribble[1, 4](x, 0)
    with pytest.raises(gw.RaceError):
        x.numpy()
    scribble[1, 4](x, 1)
    assert x.numpy().tolist() == [0, 1, 2, 3]


def test_ctrl_c_stops_a_kernel():
    @gw.kernel
    def count(x, limit):
        while x[0] < limit:
            x[0] += 1

    launch, x = count[1, 1, gw.DeviceContext("check")], np.zeros(1, np.int64)
    launch(x, 3)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        launch(x, 2**62)
    signal.signal(signal.SIGINT, earlier)
    launch(x, limit := x[0] + 5)
    assert x[0] == limit


def test_a_launch_too_large_to_check_is_refused():
    with pytest.raises(gw.LaunchError, match="too large to check"):
        gw.DeviceContext("check").enqueue_function(lambda: None, grid_dim=(2**30, 2**12), block_dim=1)


def test_it_has_every_operation_that_can_reach_it():
    known = {*arithmetic.OPERATORS, *arithmetic.FUNCTIONS, *operations.RULES, *PORTABLE, "cast", "bitcast"}
    known |= {"barrier", "call_end", "resident", "collective", "uniform", "join"}  # These need no step.
    needed = {name for name, declared in TRAITS.items() if declared.effect is not Effect.CONTROL}
    for_other_targets = {"asm", "sample", "scratch", "named_barrier", "cluster_barrier", "mbarrier_wait"}
    for_other_targets |= {"opaque_false", "schedule_barrier", "after"}  # These only steer the assembler.
    for_other_targets |= {"red"}  # The checker is given an atomic for each element.
    for_other_targets |= packed_models.MODELS.keys() - PORTABLE  # These come from a pass.
    lowered = {"deferred", "shared_at", "workspace_at", "may_be_partial", "must_wait"}
    lowered |= {name for name in needed if name.startswith(("tile_", "ring_"))}
    lowered |= {"call", "effect_call", "indexed", "share_start", "share_index", "most_turns"}
    assert needed - known == for_other_targets | lowered


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_its_fma_rounds_once(dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    with np.errstate(all="ignore"):
        # Short fractions make ties, and a third operand near the product makes cancellation.
        a, b, c = (random.integers(-(2**30), 2**30, (3, 6000)) >> random.integers(0, 30, (3, 6000))).astype(dtype)
        a, b = np.ldexp([a, b], random.integers(info.minexp * 2 // 3 - 30, info.maxexp // 2 - 10, (2, 6000)))
        c = np.where(random.random(6000) < 0.3, -a * b, np.ldexp(c, np.frexp(a * b)[1] - random.integers(0, 110, 6000)))
    a, b, c = (x[np.isfinite(c)] for x in (a, b, c))
    with gw.DeviceContext("check"):
        results = on_device(gw.fma, a, b, c, dtype=dtype)
        edges = np.array([[-0.0, 1, -0.0], [info.max, 2, -info.max], [info.max, 2, -math.inf], [math.inf, 0, 1]], dtype)
        assert repr(on_device(gw.fma, *edges.T, dtype=dtype).tolist()) == repr(
            [-0.0, float(info.max), -math.inf, math.nan]
        )
    for x, y, z, result in zip(a.tolist(), b.tolist(), c.tolist(), results, strict=True):
        exact = Fraction(x) * Fraction(y) + Fraction(z)
        if abs(result) < info.max:
            neighbours = np.nextafter(result, np.array([-math.inf, math.inf], dtype))
            error, *others = (abs(Fraction(float(near)) - exact) for near in (result, *neighbours))
            assert error < min(others) or (error == min(others) and result.view(f"u{info.bits // 8}") % 2 == 0)


SCRIPT = """
import sys

@gw.kernel
def scribble(x, spread):
    x[gw.thread_idx.x * spread] = gw.thread_idx.x

if __name__ == "__main__":
    x = gw.DeviceContext("cuda").zeros(4)
    print(sys.argv[1:], x.ctx.device.id, x.to("cpu").ctx.device.id)
    scribble[1, 4, gw.DeviceContext("cpu") if "wait" in sys.argv else x.ctx](x, int(sys.argv[1]))
    if "wait" in sys.argv:
        scribble[1, 4](np.zeros(4), 0)
    sys.exit(3 if "fail" in sys.argv else 0)
"""


def command(*words):
    process = processes.start("-m", "gridwork", *words)
    stdout, stderr = process.communicate(timeout=300)
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def test_the_variable_moves_a_whole_program_onto_it(tmp_path):
    process = processes.start(processes.write_script(tmp_path, SCRIPT), 0, GRIDWORK_DEVICE="check")
    done = processes.finish(process, status=120)
    assert done.stdout == "['0'] check check\n" and "RaceError: Two threads race on `x[0]`" in done.stderr


def test_the_variable_checks_a_launch_on_arrays_that_live_on_a_gpu(monkeypatch):
    @gw.kernel
    def double(source, destination):
        destination[gw.thread_idx.x] = 2 * source[gw.thread_idx.x]

    x = gw.DeviceContext("cuda" if has_cuda() else "cpu").tensor(np.arange(8))
    x._storage.on_host = False  # With no GPU, the CPU's queue copies in its place.
    monkeypatch.setenv("GRIDWORK_DEVICE", "check")
    double[1, 4, gw.DeviceContext("cuda")](x[1::2], x[::2])
    assert x.numpy().tolist() == [2, 1, 6, 3, 10, 5, 14, 7]
    with pytest.raises(gw.RaceError):
        double[1, 7](x[1:], x[:-1])


def test_the_check_command(tmp_path):
    script = processes.write_script(tmp_path, SCRIPT)
    done = command("check", "--arch", "sm_90", script, 1, "--help", "fail")
    assert (done.returncode, done.stdout, done.stderr) == (3, "['1', '--help', 'fail'] check:sm_90 check:sm_90\n", "")
    done = command("check", script, 0)
    assert done.returncode == 1 and "nothing waited for it" in done.stderr
    done = command("check", script, 1, "wait")
    assert done.returncode == 1 and "gridwork.RaceError" in done.stderr
    assert all(str(script) in line for line in done.stderr.splitlines() if "File" in line)
    done = command("check", tmp_path / "absent.py")
    assert done.returncode == 2 and "There is no file" in done.stderr


def test_the_devices_command():
    done = command("devices")
    assert done.returncode == 0 and all(device.id in done.stdout for device in gw.devices())


def test_the_reports_in_the_manual_are_real(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "guide" / "debugging.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", page, re.DOTALL)
    assert len(blocks) == page.count("```text") + 1
    names = {"__name__": "manual"}
    for number, (code, report) in enumerate(blocks):
        (path := tmp_path / f"{number}.py").write_text(code, encoding="utf-8")
        exec(compile(code, path, "exec"), names)
        assert capsys.readouterr().out.replace(str(path), "example.py") == report
