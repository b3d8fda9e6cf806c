"""NVIDIA GPUs: LLVM IR, then PTX, which the driver finishes."""

from __future__ import annotations

import re
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.plan import Binary
from gridwork.core.ptxas_faults import avoid_ptxas_faults
from gridwork.core.target import Machine, Options, Target
from gridwork.ir.nodes import Function
from gridwork.targets.cuda import approximations, hopper, packed, tensor_cores, textures  # noqa: F401 (it registers a rule)
from gridwork.targets.cuda.emitter import Emitter
from gridwork.targets.cuda.instructions import supported_intrinsics
from gridwork.targets.llvm import toolchain

# The lowest PTX version that serves each architecture. Any other runs the code for the newest before it.
_PTX_VERSIONS = {75: 70, 80: 70, 86: 71, 87: 74, 89: 78, 90: 80, 100: 86, 120: 87}


def describe(arch: str | None) -> Target:
    number = (arch or "").removeprefix("sm_").removesuffix("a")
    if not (arch or "").startswith("sm_") or not number.isdecimal() or int(number) < min(_PTX_VERSIONS):
        raise LaunchError(f'A CUDA target names sm_75 or later, as in "cuda:sm_89", but this names {arch!r}.')
    return Target(
        "cuda", f"sm_{number}", supported_intrinsics(int(number)).union(approximations.INSTRUCTIONS), is_gpu=True
    )


def llvm_machine_for(function: Function, target: Target, is_quick: bool = False) -> Any:
    ops = list(function.body.walk())
    level = max(known for known in _PTX_VERSIONS if known <= target.capability)
    version = max(_PTX_VERSIONS[level], *map(tensor_cores.ptx_version, ops))
    if level == 89 and any(map(packed.is_on_f8, ops)):
        version = max(version, 81)
    suffix = "a" * any(op.name in hopper.ONLY_ON_HOPPER for op in ops)
    return toolchain.machine("nvptx64-nvidia-cuda", f"sm_{level}{suffix}", f"+ptx{version}", is_quick=is_quick)


def optimised_module(function: Function, options: Options, machine: Any) -> Any:
    return toolchain.optimise(Emitter(function, options).module(), machine, speed_level=3)


def generate(function: Function, target: Target, options: Options) -> Binary:
    machine = llvm_machine_for(function, target)
    return Binary(avoid_ptxas_faults(machine.emit_assembly(optimised_module(function, options, machine))).encode())


def generate_quickly(function: Function, target: Target, options: Options) -> Binary:
    """Code that gives the same bits, several times sooner. The driver's assembler still optimises it."""
    machine = llvm_machine_for(function, target, is_quick=True)
    module = toolchain.optimise(Emitter(function, options).module(), machine, speed_level=0)
    return Binary(avoid_ptxas_faults(machine.emit_assembly(module)).encode())


def listing(function: Function, target: Target, options: Options, binary: Binary) -> str:
    return binary.image.decode()


def packaged_archs() -> list[str | None]:
    """No architecture, for which `describe` will ask: no GPU is the default."""
    return [None]


def machine_of(target: Target) -> Machine:
    return Machine("cuda", target.arch, "", ())


def suitability(machine: Machine, binary: Binary, arch: str) -> int | None:
    built, present = (int(name.removeprefix("sm_")) for name in (machine.arch, arch))
    return built if built == present or (built < present and not is_for_one_generation(binary)) else None


def is_for_one_generation(binary: Binary) -> bool:
    """Whether the code uses what later GPUs do not have, such as `wgmma`."""
    return b".target sm_90a" in binary.image[:512]


def source_in(machine: Machine, binary: Binary) -> str:
    if not re.fullmatch(r"sm_[0-9]{2,3}", machine.arch):
        raise ValueError("an unknown GPU")
    return binary.image.decode(errors="replace")
