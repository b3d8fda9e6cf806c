"""How many registers a kernel's threads take, which only NVIDIA's assembler knows."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from gridwork.core.errors import CompileError
from gridwork.jit.compiler import Specialization
from gridwork.runtime import discovery


class Usage(NamedTuple):
    registers: int | None
    local_bytes: int | None
    source: str


def usage_of(compiled: Specialization) -> Usage | None:
    """From a GPU of the target's architecture, else from `ptxas`. None if there is neither."""
    for device in discovery.devices():
        if f"{device.kind}:{device.arch}" == compiled.target:
            program = compiled._program(discovery.default_queue(device.id))
            return Usage(program.registers, program.local_bytes, f"the driver, on {device.name}")
    ptxas = _find_ptxas()
    return _ask_ptxas(ptxas, compiled.code, compiled.target.partition(":")[2]) if ptxas else None


def _find_ptxas() -> str | None:
    """On the PATH, in a CUDA toolkit, or in NVIDIA's wheels."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [Path(toolkit, "bin") for toolkit in toolkits if toolkit]
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        folders += sorted(Path(root).glob("*/bin"))
    return shutil.which("ptxas") or shutil.which("ptxas", path=os.pathsep.join(map(str, folders)))


def _ask_ptxas(ptxas: str, ptx: str, arch: str) -> Usage:
    arch += "a" * (f".target {arch}a" in ptx)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [os.path.abspath(ptxas), "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    report = done.stdout + done.stderr
    registers, stack = re.search(r"Used (\d+) registers", report), re.findall(r"(\d+) bytes stack frame", report)
    if done.returncode or not registers:
        raise CompileError(f"{ptxas} refused this kernel's PTX:\n{report.strip()}")
    return Usage(int(registers[1]), max(map(int, stack), default=0), "ptxas")
