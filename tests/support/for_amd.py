"""A pytest plugin that compiles and links, for AMD's GPUs, each kernel that a test compiles for the CPU.

`.ci/platforms/amd-compiler` gives it clang and ROCm's device libraries.
"""

import os
import subprocess

import pytest

from gridwork.core.locking import compiler_lock_and_stack
from gridwork.core.opencl_image import Image
from gridwork.jit import compiler
from gridwork.targets import opencl

CHIPS = "gfx1100", "gfx942"
_linked = set()


def _source(function, name, options, arguments, keywords, grid, block):
    """None if a launch there would be refused, as for an op's kernel that was sized for the CPU's shared memory."""
    target = opencl.describe("gpu_64k")
    with compiler.lock, compiler_lock_and_stack():
        session, plan = compiler.lower_kernel(function, name, options, arguments, keywords, target, grid, block)
        image = Image.unpack(opencl.generate(session.function, target, options).image)
    shared_bytes = compiler.known_shared_bytes(plan, arguments.values, grid, block) or 0
    return image.source if shared_bytes + image.exchange_bytes <= target.max_shared_bytes else None


def _link(source, chip, output):
    command = ["clang-19", "-x", "cl", "-cl-std=CL2.0", "-w", "-O3", "-DGW_AMD_SUB_GROUPS", "-Wl,--no-undefined"]
    command += [
        "--target=amdgcn-amd-amdhsa",
        f"-mcpu={chip}",
        f"--rocm-device-lib-path={os.environ['AMD_DEVICE_LIBS']}",
    ]
    done = subprocess.run([*command, "-o", output, "-"], input=source, capture_output=True, text=True)
    assert done.returncode == 0, f"clang refused this for {chip}:\n{done.stderr}\n{source}"


@pytest.fixture(autouse=True)
def compile_for_amd(tmp_path_factory):
    sources = set()

    def note(function, name, options, arguments, keywords, target, grid, block):
        if target.kind == "cpu":
            sources.add(_source(function, name, options, arguments, keywords, grid, block))

    compiler.observers.append(note)
    yield
    compiler.observers.remove(note)
    for source in sources - _linked - {None}:
        for chip in CHIPS:
            _link(source, chip, tmp_path_factory.getbasetemp() / "kernel.hsaco")
        _linked.add(source)


def pytest_sessionfinish(session):
    print(f"\n{len(_linked)} kernels were linked for {' and '.join(CHIPS)}.")
    if not _linked:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
