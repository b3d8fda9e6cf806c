"""Long kernels: their quick code, the line that shows a slow compile, and the refusal of those that are too long."""

import functools
import io
import re
import time

import assembling
import numpy as np
import pytest
from helpers import has_cuda
from invalid_programs import load

import gridwork as gw
from gridwork.frontend import growth
from gridwork.jit import progress, tiers
from gridwork.targets import cuda

pytestmark = pytest.mark.no_ptxas


def mixture(x, whole, out, n):
    i, t, s = gw.global_idx.x, gw.thread_idx.x, gw.shared(gw.f32, 40)
    v = x[(i * 7 + n) % len(x)] * x[i] + np.exp(x[len(x) - 1 - i])
    s[t] = v
    gw.barrier()
    for j in range(n):
        v = v * 0.3 + s[(t + j) % 40] if v > x[i + j] else np.sqrt(abs(v))
    if i < 70:
        out[i] = v / 3 + gw.f32(whole[i] // (2 * i - 9) % 1001 + gw.i32(whole[i]) % 7)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Gives the result's bytes, and whether quick code made it."""
    monkeypatch.setenv("GRIDWORK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tiers, "LONG_KERNEL", 0)
    random = np.random.default_rng(0)
    x, whole = random.normal(size=1000).astype(np.float32), random.integers(-(2**62), 2**62, 80) >> np.arange(80) % 60

    def launch(kernel, n=3, length=70, device="cpu"):
        kernel[2, 40, gw.DeviceContext(device)](x, whole, out := np.zeros(length, np.float32), n)
        (variant,) = kernel.specializations
        return out.tobytes(), variant._quick_launches is not None

    return launch


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_quick_code_has_the_same_bits_and_faults_and_soon_gives_way(launch, monkeypatch, device):
    if device == "cuda" and not has_cuda():
        pytest.skip("needs an NVIDIA GPU")
    launch = functools.partial(launch, device=device)
    monkeypatch.setenv("GRIDWORK_WARM_START", "check")
    with pytest.raises(IndexError, match=r"(?s)69.*out\[i\] = v"):
        launch(gw.kernel(mixture), length=69)
    kernel = gw.kernel(mixture)
    results, were_quick = zip(*(launch(kernel) for _ in range(20)), strict=True)
    assert were_quick == (True,) * tiers.MOST_LAUNCHES + (False,) * (20 - tiers.MOST_LAUNCHES)
    assert len(set(results)) == 1 and any(results[0])
    assert launch(gw.kernel(mixture)) == (results[0], False)  # The cache has the full code now.


def test_a_gpus_quick_code_assembles_and_fuses_nothing_more():
    if assembling.find_ptxas() is None:
        pytest.skip("needs ptxas")
    x = np.zeros(80, np.float32)
    compiled = gw.kernel(mixture).compile(x, np.zeros(80, np.int64), x.copy(), 3, target="cuda:sm_89")
    code = cuda.generate_quickly(*compiled._inputs).image.decode()
    assembling.assemble(code, "sm_89")
    assert "mul.rn.f32" in code and not re.search(r"\b(add|sub|mul)\.f32", code)


def add(x, whole, out, n):
    for _ in range(n):
        out[0] = x[0]


def test_a_large_launch_a_tuning_and_compile_get_full_code(launch, monkeypatch):
    monkeypatch.setattr("gridwork.jit.cache.store", lambda *_: None)
    assert not launch(gw.kernel(add), n=1000)[1]
    arguments = np.zeros(1, np.float32), np.zeros(1, np.int64), np.zeros(1, np.float32), 1
    tensors = [gw.Tensor(array).to(gw.DeviceContext("cpu")) for array in arguments[:3]]
    uses = [
        lambda: launch(kernel, n=1000),
        lambda: kernel.compile(*arguments, target="cpu", block=40),
        lambda: gw.autotune(n=[1, 2])(lambda *given, n: kernel[2, 40](*given, n))(*tensors),
    ]
    for use in uses:
        kernel = gw.kernel(add)
        assert launch(kernel)[1]
        use()
        assert [variant._quick_launches for variant in kernel.specializations] == [None]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_compile_shows_on_a_terminal_and_is_erased(is_terminal, monkeypatch):
    def until_shown():
        deadline = time.monotonic() + (30 if is_terminal else 0.1)
        while not stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)

    def slow():
        gw.comptime(until_shown())

    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    gw.kernel(slow).compile(target="check")
    line = "gridwork: compiling slow for check:generic..."
    assert stream.getvalue() == f"{line}\r{' ' * len(line)}\r" * is_terminal


@pytest.mark.parametrize(
    "body, blamed",
    [
        (" for k in gw.unroll(range(60_000)):\n  x[k] += 1", "range(60_000)"),
        (" for j in gw.unroll(range(200)):\n  for k in gw.unroll(range(40)):\n   x[j] += x[k]", "range(200)"),
        (" x[0] = sum([x[k] for k in range(50_000)])", "range(50_000)"),
    ],
)
def test_a_kernel_that_would_take_minutes_is_refused_early_at_its_loop(body, blamed, monkeypatch):
    counted = []
    monkeypatch.setattr(
        growth.Growth, "count_access", lambda self, f=growth.Growth.count_access: counted.append(f(self))
    )
    with pytest.raises(gw.CompileError, match="would take minutes") as refusal:
        gw.kernel(load(f"import gridwork as gw\ndef kernel(x):\n{body}")["kernel"]).compile(np.zeros(4), target="check")
    assert blamed in refusal.value.location.text and len(counted) < 1000


def test_straight_code_has_the_same_limit(monkeypatch):
    monkeypatch.setattr(growth, "MOST_SECONDS", 1)
    with pytest.raises(gw.CompileError, match="would take minutes"):
        gw.kernel(load("def kernel(x):\n" + " x[0] += 1\n" * 60)["kernel"]).compile(np.zeros(4), target="check")
