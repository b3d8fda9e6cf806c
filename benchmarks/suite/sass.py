"""Compares machine code with CUDA C's, for those who have `nvcc`, `ptxas` and `cuobjdump` but no GPU."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import gridwork as gw

from . import peers

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([\w.]+)([^;]*);")
_LOADS = ("LDG", "LDS", "LDL", "LD")


class Loop(NamedTuple):
    """An innermost loop, as the assembler left it: an iteration may be several of the source's."""

    instructions: int
    loads: int
    bytes_loaded: int
    floats: int  # Floating-point instructions.
    wide_integers: int  # Instructions for the upper half of a 64-bit sum or comparison.

    def __str__(self):
        return f"{self.instructions} ({self.loads}L {self.bytes_loaded}B {self.floats}F {self.wide_integers}X)"


class Code(NamedTuple):
    registers: int
    stack: int  # Bytes, spills included.
    spills: int
    listing: str

    @property
    def instructions(self):
        return [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(self.listing) if name != "NOP"]

    @property
    def loops(self):
        instructions = self.instructions
        end = max(at for at, name, _ in instructions if name == "EXIT")  # Slow paths and subroutines lie beyond.
        jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in instructions if name.startswith("BRA")]
        spans = dict(sorted((start, at) for start, at in jumps if start < at <= end)).items()
        innermost = [(a, b) for a, b in spans if not any(a < c and d <= b for c, d in spans)]
        bodies = [[(name, rest) for at, name, rest in instructions if a <= at <= b] for a, b in innermost]
        # A thread that has failed reads the clock while it waits for the host.
        return [_loop([name for name, _ in body]) for body in bodies if "GLOBALTIMER" not in str(body)]

    @property
    def main_loop(self):
        """The one with the most work in it, and of two versions the shorter, which is the one without checks."""
        return max(self.loops, key=lambda loop: (loop.bytes_loaded + 4 * loop.floats, -loop.instructions), default=None)

    def resident_warps(self, threads):
        """How many an sm_90 multiprocessor's registers hold, of its 64."""
        warps = -(-threads // 32)
        return min(4 * (512 // (-(-self.registers // 8) * 8)), 64, 32 * warps) // warps * warps


def _loop(names):
    loads = [name for name in names if name.split(".")[0] in _LOADS]
    widths = [int(found[1]) // 8 if (found := re.search(r"\.[US]?(8|16|64|128)\b", name)) else 4 for name in loads]
    floats = sum(name.startswith(("FADD", "FMUL", "FFMA", "MUFU", "DADD", "DMUL", "DFMA")) for name in names)
    wide = sum(name.endswith((".X", ".EX")) or ".X." in name for name in names)
    return Loop(len(names), len(loads), sum(widths), floats, wide)


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout + done.stderr


@functools.cache
def assemble(text, suffix, arch):
    """Each kernel's code, by name, from CUDA C or PTX."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"source{suffix}").write_text(text)
        tool = ["nvcc", "-cubin", "-Xptxas"] if suffix == ".cu" else ["ptxas"]
        arch += "a" * (f".target {arch}a" in text)
        report = _run(*tool, "-v", f"-arch={arch}", f"source{suffix}", "-o", "code.cubin", cwd=folder)
        listings = _run("cuobjdump", "-sass", "code.cubin", cwd=folder).split("Function : ")[1:]
    found = {}
    for listing in listings:
        name = listing.split()[0]
        usage = rf"properties for {name}\s+(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) registers"
        stack, spills, registers = map(int, re.search(usage, report, re.DOTALL).groups())
        found[name] = Code(registers, stack, spills, listing)
    return found


def of_gridwork(launch, arch, checked=True):
    kernel = gw.kernel(launch.kernel, checked=checked)
    compiled = kernel.compile(*launch.arguments, target=f"cuda:{arch}", block=launch.block)
    (code,) = assemble(compiled.code, ".ptx", arch).values()
    return code


def of_c(case, launch, arch):
    return assemble(peers.c_source(case), ".cu", arch)[launch.kernel.__name__]
