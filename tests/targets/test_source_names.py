"""Profilers and `compute-sanitizer` see a kernel's Python name, and its files and lines."""

import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import assembling
import helpers
import numpy as np
import pytest
from processes import write_script

import gridwork as gw

X = np.zeros(8, np.float32)
TABLE = gw.constant(np.arange(64, dtype=np.float32))


def ptx_of(function, *arguments, arch="sm_90"):
    code = gw.kernel(function).compile(*arguments, target=f"cuda:{arch}").code
    if assembling.is_wanted():
        assembling.assemble(code, arch)
    return code


def place_of(instruction, code):
    """The file and the line of the first such instruction."""
    files = dict(re.findall(r'\.file\s+(\d+) "(.*)"', code))
    file, line = re.findall(r"\.loc\s+(\d+) (\d+)", code[: code.index(instruction)])[-1]
    return Path(files[file]).name, int(line)


def named(name):
    def function(x):
        x[0] = TABLE[int(x[1]) // int(x[2])] + gw.block.sum(x[3])

    function.__name__ = name
    return function


NAMES = {name: name for name in ("saxpy", "add", "exp", "memcpy", "main", "table0", "_private")}
NAMES |= {"<lambda>": "lambda", "größe": "gru00f6u00dfe", 'a"b c': "a_b_c", "": "kernel_"}
RESERVED = "_ A7 WARP_SZ function_name inlined_at vprintf __cuda_sm20_div_s64 gridwork_shared 2d".split()
NAMES |= {name: f"kernel_{name}" for name in RESERVED}


@pytest.mark.parametrize("name", NAMES)
def test_the_entry_has_the_functions_name_unless_that_is_reserved(name):
    assert f".entry {NAMES[name]}(" in ptx_of(named(name), X)


def third(v):
    return v / 3


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_instructions_have_the_lines_of_the_users_own_functions(arch):
    code = ptx_of(helpers._apply, third, X, X, arch=arch)
    lines, first = inspect.getsourcelines(helpers._apply._function)
    assert place_of("div.rn.f32", code) == ("test_source_names.py", third.__code__.co_firstlineno + 1)
    assert place_of("ld.global.b32", code) == ("helpers.py", first + len(lines) - 1)
    assert "debug" not in re.search(r"\.target.*", code)[0]  # That would turn the assembler's optimiser off.


def test_the_librarys_instructions_have_the_line_of_the_call():
    function = named("total")
    assert place_of("shfl.sync", ptx_of(function, X)) == ("test_source_names.py", function.__code__.co_firstlineno + 1)


def load(path, blank_lines=0):
    path.write_text("\n" * blank_lines + "def double(x):\n    x[0] += x[0]\n")
    return runpy.run_path(str(path))["double"]


def test_cached_code_is_not_used_for_a_kernel_that_has_moved(tmp_path):
    for name, blank_lines in (("a.py", 0), ("a.py", 5), ("b.py", 5)):
        assert place_of("st.global", ptx_of(load(tmp_path / name, blank_lines), X)) == (name, blank_lines + 2)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these names")
@pytest.mark.parametrize("name", ['a"\n.entry b(){}//', "C:\\users\\new\\", "größe 核", "\udcff"], ids=ascii)
def test_a_files_name_stays_text(tmp_path, name):
    code = ptx_of(load(tmp_path / name.replace("/", "")), X)
    assert len(re.findall(r'^\s*\.file\s+1 "[^"\n]*"$', code, re.MULTILINE)) == 1
    assert len(re.findall(r"^[^\"\n]*\.entry", code, re.MULTILINE)) == 1


def test_compute_sanitizer_shows_the_name_and_the_line(gpu, tmp_path):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if sanitizer is None:
        pytest.skip("compute-sanitizer is not installed")
    if any(name.startswith("NV_SANITIZER_") for name in os.environ):
        pytest.skip("this test is itself running under compute-sanitizer")
    script = write_script(
        tmp_path,
        """
        @gw.kernel(checked=False)
        def overrun(out, index):
            out[0] = 1
            out[index] = 2

        ctx = gw.DeviceContext("cuda")
        overrun[1, 1, ctx](ctx.zeros(4, gw.f32), 1 << 28)
        ctx.synchronize()
        """,
    )
    line = script.read_text().splitlines().index("    out[index] = 2") + 1
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(gw.__file__).parent.parent), *sys.path])}
    command = [sanitizer, "--show-backtrace", "device", sys.executable, script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert re.search(rf"\boverrun\b.*script\.py:{line}\b|script\.py:{line}:overrun", done.stdout), (
        done.stdout + done.stderr
    )
