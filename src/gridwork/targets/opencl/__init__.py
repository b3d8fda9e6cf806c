"""Any OpenCL 1.2 device: OpenCL C, which the driver compiles."""

from __future__ import annotations

import re

from gridwork.core.errors import LaunchError
from gridwork.core.opencl_image import Image
from gridwork.core.plan import Binary
from gridwork.core.target import Machine, Options, Target
from gridwork.ir.builder import copy_of
from gridwork.ir.nodes import Function, walk
from gridwork.ir.ops import WARP_EXCHANGES
from gridwork.targets.opencl import arithmetic, coroutines, lockstep, memory
from gridwork.targets.opencl.emitter import Emitter

_LEAST_ARCH = "gpu_32k"  # OpenCL promises this much local memory.
_MOST_EXCHANGES_ON_A_CPU = 12  # A CPU's driver cuts the kernel up at each barrier, and takes minutes over many.
_MOST_NESTED_BARRIERS = 3  # With more in loops and branches, PoCL 3 gets about one kernel in twenty wrong.


def describe(arch: str | None) -> Target:
    """The target for an architecture, which is the kind of processor and the size of its local memory."""
    if not (parts := re.fullmatch(r"[cg]pu_([1-9][0-9]{0,5})k", arch or _LEAST_ARCH)):
        raise LaunchError(f'An OpenCL target is "opencl", or one such as "opencl:gpu_48k", but this names {arch!r}.')
    intrinsics = frozenset({*arithmetic.INTRINSICS, *memory.INTRINSICS})
    return Target(
        "opencl",
        parts[0],
        intrinsics,
        is_gpu=True,
        fixed_block=True,
        emulates_warps=True,
        loops_over_threads=parts[0].startswith("cpu"),
        may_lack_features=True,
        shared_bytes=int(parts[1]) * 1024,
    )


def generate(function: Function, target: Target, options: Options) -> Binary:
    function = copy_of(function)
    on_cpu = target.loops_over_threads
    exchanges = sum(op.name in WARP_EXCHANGES for op in function.body.walk())
    # After the roll call's early return, PoCL 3 can drop what one thread does between two barriers.
    calls_roll = any(op.name == "resident" for op in function.body.walk())
    branches = (op for op in function.body.walk() if op.name in ("if", "for", "loop"))
    barriers = {op for op in walk(branches) if op.name == "barrier"}
    has_many = exchanges > _MOST_EXCHANGES_ON_A_CPU or len(barriers) > _MOST_NESTED_BARRIERS
    if coroutines.are_needed(function) or (on_cpu and (calls_roll or has_many)):
        emitter: Emitter = coroutines.Coroutines(function, on_cpu)
    else:
        emitter = lockstep.Lockstep(function, on_cpu)
    return Binary(emitter.image().pack())


def listing(function: Function, target: Target, options: Options, binary: Binary) -> str:
    return Image.unpack(binary.image).source


def packaged_archs() -> list[str | None]:
    return [_LEAST_ARCH, "cpu_32k"]


def machine_of(target: Target) -> Machine:
    return Machine("opencl", target.arch, "", ())


def suitability(machine: Machine, binary: Binary, arch: str) -> int | None:
    """A CPU's driver needs its own code, which a GPU's can run too."""
    return 1 if machine.arch[:3] == arch[:3] else 0 if machine.arch.startswith("cpu") else None


def source_in(machine: Machine, binary: Binary) -> str:
    return Image.unpack(binary.image).source
