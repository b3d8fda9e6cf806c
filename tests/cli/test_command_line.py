"""`gridwork devices`, `show` and `cache`, and the folders that each platform expects."""

import os
import re
import sys
import types
from pathlib import Path

import assembling
import numpy as np
import pytest
from typer.testing import CliRunner

import gridwork as gw
from gridwork.cli import app, resources
from gridwork.core import settings
from gridwork.runtime import discovery
from gridwork.runtime.cuda import devices as cuda_device
from gridwork.runtime.cuda import driver as cuda_driver

pytestmark = pytest.mark.no_ptxas

KERNELS = """\
from typing import NamedTuple
import gridwork as gw

class Range(NamedTuple):
    low: float
    high: float

@gw.kernel
def reverse(x: gw.Tensor[gw.f32, gw.DYNAMIC]):
    tile = gw.shared(gw.f32, gw.block_dim.x)
    tile[gw.thread_idx.x] = x[gw.global_idx.x]
    gw.barrier()
    x[gw.global_idx.x] = tile[gw.block_dim.x - 1 - gw.thread_idx.x]

def double(x):
    return 2 * x

@gw.kernel
def apply(x, function, limits, count: gw.Static[int]):
    for i in range(count):
        x[i, 0] = gw.clamp(function(x[i, 1]), *limits)

@gw.kernel
def broken(x):
    x[0] = open("file")

@gw.kernel
def square(x, out):
    out[0] = x[0, gw.static(x.shape[1]) - 1] ** 2
"""

TILE_KERNELS = """\
import gridwork as gw
from gridwork import block

@gw.kernel
def product(a, b, out):
    total = block.zeros((64, 64))
    for _, left in block.pipeline(range(0, a.shape[1], 64), lambda k: block.load(a[:, k:], (64, 64)), stages=3):
        total += left @ block.load(b, (64, 64))
    block.store(out, (total * 2 + 1).astype(gw.f16))

@gw.kernel
def centre(x, size: gw.Static[int]):
    row = block.load(x, size)
    block.store(x, row - row.mean())
"""


@pytest.fixture
def gridwork(tmp_path, monkeypatch):
    (tmp_path / "shown_kernels.py").write_text(KERNELS)
    (tmp_path / "shown_tiles.py").write_text(TILE_KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def run(*words, status=0):
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    yield run
    sys.modules.pop("shown_kernels", None)
    sys.modules.pop("shown_tiles", None)


def test_show_gives_each_stage(gridwork):
    output = gridwork("show", "shown_kernels:reverse", "--target", "cuda:sm_89", "--block", "128")
    stages = dict(re.findall(r"^== (\w+) ==\n(.*?)(?=^== |\Z)", output, re.MULTILINE | re.DOTALL))
    marks = {
        "source": "def reverse(",
        "frontend": "= shared ",
        "ir": "= shared_at ",
        "llvm": "define ptx_kernel",
        "code": ".target sm_89",
        "resources": "512 bytes a block",
    }
    assert list(stages) == list(marks) and all(marks[stage] in text for stage, text in stages.items())
    if assembling.find_ptxas() and "from ptxas" in output:
        assert 4 <= int(re.search(r"Registers +(\d+) a thread", output)[1]) <= 32
    else:
        assert not assembling.find_ptxas() or "from the driver" in output


def test_show_takes_a_file_and_arguments(gridwork):
    words = ["show", "shown_kernels.py:apply", "f64[:, :]", "double", "Range(float, 2.5)", "count=3", "--target", "cpu"]
    output = gridwork(*words)
    assert "apply(x: f64[?, ?], function: double, limits: Range(float, float), count: 3)" in output
    assert "define " in output and "Registers" not in output
    assert gridwork(*words, "--stage", "ir").startswith("kernel ")


@pytest.mark.parametrize(
    ("arch", "loader", "instruction", "storer"),
    [("sm_90", "TMA", "wgmma", "by TMA"), ("sm_89", "cp.async", "mma.sync", "through each warp's panel")],
)
def test_show_says_what_became_of_each_tile(gridwork, arch, loader, instruction, storer):
    words = ["shown_tiles:product", *["f16[:, :]"] * 3, "--target", f"cuda:{arch}", "--block", "128"]
    *table, _, total = gridwork("show", *words, "--stage", "tiles").splitlines()
    assert [re.split(r"  +", line)[::3] for line in table] == [
        ["Line", "Where it lives"],
        ["shown_tiles.py:7", f"shared memory, 3 stages of 8,192 bytes; loaded by {loader}"],
        ["shown_tiles.py:8", f"registers, 32 a thread; multiplied by {instruction}"],
        ["shown_tiles.py:8", "shared memory, 8,192 bytes; loaded up to 16 bytes at a time"],
        ["shown_tiles.py:9", f"registers, 32 a thread; stored {storer}"],
    ]
    assert re.split(r"  +", table[2])[1:3] == ["left @ block.load(b, (64, 64))", "f32[64, 64]"]
    assert total == "Tiles take 32,768 bytes of a block's shared memory."


def test_show_tells_of_reductions_and_spills(gridwork):
    def shown(size, *stage):
        return gridwork(
            "show", "shown_tiles:centre", "f32[:]", size, "--target", "cuda:sm_89", "--block", "128", *stage
        )

    small, large = shown("1024"), shown("65536", "--stage", "tiles")
    assert "== tiles ==" in small and "warps meet in shared memory" in small and "global memory" not in small
    assert "spilled to global memory, 262,144 bytes" in large and re.search(r"spill [\d,]+ to global memory", large)
    assert "no tiles" in gridwork("show", "shown_kernels:reverse", "--target", "cpu", "--stage", "tiles")


def test_show_names_a_backward_kernel_by_the_users_arguments(gridwork):
    output = gridwork("show", "shown_kernels:square", "f32[:, 64]", "f32[:]", "--target", "cpu", "--backward")
    assert re.search(r"^Kernel +(.*)", output, re.MULTILINE)[1] == "square_backward(x: f32[?, 64], out: f32[?])"


def test_show_says_when_it_cannot_count_registers(gridwork, monkeypatch):
    monkeypatch.setattr(resources, "_find_ptxas", lambda: None)
    assert "unknown" in gridwork("show", "shown_kernels:reverse", "--target", "cuda:sm_87", "--stage", "resources")


def test_show_asks_the_gpu_for_registers(gridwork, gpu):
    output = gridwork("show", "shown_kernels:reverse")
    assert 4 <= int(re.search(r"Registers +(\d+) a thread, from the driver", output)[1]) <= 32


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["shown_kernels"], "`module:kernel`"),
        (["absent.py:reverse"], "cannot be imported"),
        (["shown_kernels:absent"], "It has reverse, apply, broken"),
        (["shown_kernels:apply"], "After the kernel's name, give"),
        (["shown_kernels:broken", "double(1)"], "cannot be understood"),
        (["shown_kernels:broken", "f32[:]"], 'x[0] = open("file")'),
        (["shown_kernels:square", "f32[:, :]", "f32[:]"], "Write it in the argument, as in 'f32[:, 64]'"),
        (["shown_kernels:reverse", "--block", "wide"], "whole numbers"),
        (["shown_kernels:reverse", "--target", "tpu"], "no target 'tpu'"),
    ],
)
def test_show_names_mistakes(gridwork, words, message):
    assert message in gridwork("show", *words, status=2)


def test_cache_info_and_clear(gridwork, tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("GRIDWORK_CACHE_DIR", str(folder))
    assert "Entries  0" in gridwork("cache", "info") and "Deleted 0" in gridwork("cache", "clear")
    gw.kernel(lambda x: x.fill(1)).compile(np.zeros(1), target="cpu")
    (entry,) = folder.rglob("*.gwcode")
    output = gridwork("cache", "info")
    assert all(
        part in output for part in (str(folder), "Entries  1", f"{entry.stat().st_size / 1024:.1f} KiB", "1 GiB")
    )
    others = {folder / "notes.gwcode", entry.with_name("notes.tmp")}
    for path in (*others, entry.with_suffix(".12-34.tmp")):
        path.touch()
    assert "Deleted 1 entry" in gridwork("cache", "clear")
    assert {path for path in folder.rglob("*") if path.is_file()} == others


@pytest.mark.parametrize(
    ("platform", "problem", "advice"),
    [
        ("linux", None, "no NVIDIA driver is installed. libcuda.so.1 cannot be loaded"),
        ("win32", None, "no NVIDIA driver is installed. nvcuda.dll cannot be loaded"),
        ("darwin", None, "Apple's GPUs are reached through OpenCL"),
        ("linux", "the driver lists none", "the driver lists none. CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_devices_says_why_there_is_no_gpu(gridwork, monkeypatch, platform, problem, advice):
    def load(name):
        tried.append(name)
        raise OSError

    tried = []
    gw.devices()  # The CPU describes itself once, on the real platform.
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(cuda_driver.ctypes, "CDLL", load)
        patch.setattr(cuda_device, "_open", (lambda: ([], problem)) if problem else cuda_device._open.__wrapped__)
        patch.setattr(cuda_device, "find_gpu", cuda_device.find_gpu.__wrapped__)
        for module in (cuda_driver, discovery):
            patch.setattr(module, "sys", types.SimpleNamespace(platform=platform))
        assert advice in gridwork("devices")
    assert set(tried) == (set() if problem else {"nvcuda.dll" if platform == "win32" else "libcuda.so.1"})


@pytest.mark.parametrize(
    ("platform", "variables", "expected"),
    [
        ("linux", {}, "~/.cache"),
        ("linux", {"XDG_CACHE_HOME": os.path.abspath("/caches")}, os.path.abspath("/caches")),
        ("linux", {"XDG_CACHE_HOME": "relative"}, "~/.cache"),
        ("darwin", {}, "~/Library/Caches"),
        ("win32", {"LOCALAPPDATA": "C:/Users/u/AppData/Local"}, "C:/Users/u/AppData/Local"),
        ("win32", {"LOCALAPPDATA": ""}, "~/AppData/Local"),
    ],
)
def test_the_cache_is_where_the_platform_keeps_caches(monkeypatch, platform, variables, expected):
    monkeypatch.setattr(settings, "sys", types.SimpleNamespace(platform=platform))
    for name in ("GRIDWORK_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert settings.cache_folder() == Path(expected, "gridwork").expanduser()
