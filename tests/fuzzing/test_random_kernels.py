"""Random kernels give CPython's results on every device. `run.py` tries many more than these do."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest
from comparing import GPU_PASSES, compare
from generator import write_program
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from run import program
from scope import Choices


@st.composite
def programs(draw):
    return write_program(Choices(lambda count: draw(st.integers(0, count - 1))))


def assert_agrees(source, device):
    verdict = compare(source, [device])
    assert not verdict.is_failure, f"{source}\n{verdict.kind}: {verdict.details}"
    return verdict


@pytest.mark.no_ptxas
@settings(max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(source=programs())
def test_a_random_kernel_gives_cpythons_results(ctx, source):
    assume(assert_agrees(source, ctx.device.id).kind != "unspecified")


@pytest.mark.parametrize("seed", range(3))
def test_a_random_kernel_also_assembles(ctx, seed):
    assert_agrees(program(seed)[0], ctx.device.id)


@pytest.mark.no_ptxas
@pytest.mark.parametrize("seed", range(10, 22))
def test_the_passes_for_a_gpu_keep_a_random_kernels_results(seed):
    assert_agrees(program(seed)[0], GPU_PASSES)


@pytest.mark.no_ptxas
@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86 processor")
def test_the_command_line_with_the_oldest_processor(monkeypatch, tmp_path):
    monkeypatch.setenv("GRIDWORK_CPU_MODEL", "x86-64")
    command = [sys.executable, Path(__file__).with_name("run.py"), "--count=4", "--seed=4", "--workers=1"]
    done = subprocess.run([*command, f"--out={tmp_path}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("4 programs")


@pytest.mark.no_ptxas
@pytest.mark.parametrize(
    ("only_on_the_device", "kind"),
    [("trace[me] += 1", "wrong result on cpu"), ("trace[me + 1000] = 1", "IndexError on cpu")],
)
def test_a_difference_is_noticed(only_on_the_device, kind):
    source = f"""\
import gridwork as gw
GRID, BLOCK, LAUNCHES = (1, 1, 1), (4, 1, 1), [{{"trace": ("i64", (4,), "plain", 0)}}]
ON_DEVICE = hasattr(gw, "kernel")

def kernel(trace):
    me = gw.grid.rank
    if ON_DEVICE and me == 2:
        {only_on_the_device}
"""
    assert compare(source, ["cpu"]).kind == kind
