"""CPUs: each warp is one masked vector of 32 lanes."""

from __future__ import annotations

import functools
import re
import sys
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import LaunchError
from gridwork.core.plan import Binary
from gridwork.core.target import Machine, Options, Target
from gridwork.ir.nodes import Function
from gridwork.targets.llvm import toolchain

# Portable levels, with the features that change what is emitted. LLVM aborts on some other names.
_X86_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "",
    "x86-64-v3": "+avx2,+f16c,+fma",
    "x86-64-v4": "+avx2,+f16c,+fma,+avx512f",
}
_V2 = ("cx16", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_X86_REQUIREMENTS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "x86-64": ()}
_LONG_KERNEL = 4000  # Lines of LLVM's IR.
_GATHER = """
define <8 x float> @probe(<8 x ptr> %at, <8 x i1> %on) {
  %read = call <8 x float> @llvm.masked.gather(<8 x ptr> align 4 %at, <8 x i1> %on, <8 x float> zeroinitializer)
  ret <8 x float> %read
}
"""


def describe(arch: str | None) -> Target:
    return _describe(arch or settings.cpu_model())


@functools.cache
def _describe(arch: str | None) -> Target:
    llvm = toolchain.binding()
    host, triple = llvm.get_host_cpu_name(), llvm.get_process_triple()
    levels = _X86_LEVELS if triple.startswith("x86_64") else {}
    if arch in (None, host):
        arch, features = host, llvm.get_host_cpu_features().flatten()
    elif arch in levels:
        features = levels[arch]
    else:
        raise LaunchError(f"A CPU target is one of {', '.join([host, *levels])}, not {arch!r}.")
    intrinsics = {"popcount", "leading_zeros", "trailing_zeros", "maximum", "minimum"}
    if "+f16c" in features.split(",") or triple.startswith(("aarch64", "arm64")):
        intrinsics |= {"f16_to_f32", "f32_to_f16"}
    return Target("cpu", arch, frozenset(intrinsics), features, fixed_block=True)


@functools.cache
def _has_gather(machine: Any) -> bool:
    """Whether LLVM uses the gather instruction. Its branch for each lane takes minutes to compile in a long kernel."""
    return "vgather" in machine.emit_assembly(toolchain.optimise(_GATHER, machine, speed_level=1))


def _compile(function: Function, target: Target) -> tuple[Any, Any, tuple[int, int]]:
    from gridwork.targets.cpu import emitter, gathers, scheduler  # A program that runs on a GPU never needs them.

    machine = toolchain.machine(toolchain.host_triple(), target.arch, target.features, jit=True)
    warp = emitter.emit_warp(function, {*target.features.split(","), *[gathers.HAS_GATHER] * _has_gather(machine)})
    text, scratch_bytes = scheduler.module(warp)
    # The passes have done most of what LLVM's second level adds. It still helps to untangle resumptions.
    level = 2 if warp.suspends and len(warp.code.lines) < _LONG_KERNEL else 1
    module = toolchain.optimise(text, machine, speed_level=level)
    if "+avx512f" in warp.features:
        module = _with_opaque_masks(module, machine)
    return machine, module, (scratch_bytes, warp.work_bytes)


def _with_opaque_masks(module: Any, machine: Any) -> Any:
    """LLVM 22 never finishes selecting AVX-512 for a sum with a widened mask, if it knows that some lanes are off."""
    opaque = (
        r'  %"\1.bits" = bitcast <32 x i1> \3 to i32\n'
        r'  %"\1.opaque" = call i32 asm "", "=r,0"(i32 %"\1.bits") memory(none)\n'
        r'  %"\1.flags" = bitcast i32 %"\1.opaque" to <32 x i1>\n'
        r'  %\1 = \2 <32 x i1> %"\1.flags" to'
    )
    text, count = re.subn(r"  %([\w.]+) = ([sz]ext)(?: nneg)? <32 x i1> (%[\w.]+) to", opaque, str(module))
    return toolchain.parse_for(text, machine) if count else module


def generate(function: Function, target: Target, options: Options) -> Binary:
    machine, module, sizes = _compile(function, target)
    return Binary(machine.emit_object(module), *sizes)


def generate_quickly(function: Function, target: Target, options: Options) -> Binary:
    """Code that gives the same bits, several times sooner, and runs several times more slowly."""
    from gridwork.targets.cpu import emitter, scheduler

    machine = toolchain.machine(toolchain.host_triple(), target.arch, target.features, jit=True, is_quick=True)
    warp = emitter.emit_warp(function, set(target.features.split(",")), is_brief=True)
    text, scratch_bytes = scheduler.module(warp)
    return Binary(machine.emit_object(toolchain.parse_for(text, machine)), scratch_bytes, warp.work_bytes)


def linkable_object(functions: dict[str, Function], target: Target) -> bytes:
    """An object file for a C linker. It exports only each function's `run`, by the name that it is listed under."""
    llvm = toolchain.binding()
    context, whole = llvm.create_context(), None
    for name, function in functions.items():
        module = toolchain.parse(str(_compile(function, target)[1]), context)
        for symbol in (*module.functions, *module.global_variables):
            if symbol.name == "run":
                symbol.name = name
            elif not symbol.is_declaration:
                symbol.linkage = "internal"
        whole = module if whole is None else whole.link_in(module) or whole
    host = llvm.Target.from_triple(llvm.get_process_triple())
    options = {"cpu": target.arch, "features": target.features, "reloc": "pic", "codemodel": "small"}
    return host.create_target_machine(opt=3, **options).emit_object(whole)


def listing(function: Function, target: Target, options: Options, binary: Binary) -> str:
    machine, module, _ = _compile(function, target)
    return machine.emit_assembly(module)


@functools.cache
def _host() -> tuple[str, frozenset[str]]:
    """This processor's family and operating system, and its features."""
    llvm = toolchain.binding()
    family = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    return f"{family} {sys.platform}", frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)


def packaged_archs() -> list[str | None]:
    """x86's portable levels, since this processor's own features would suit few others."""
    platform, features = _host()
    if not platform.startswith("x86_64"):
        return [None]
    best = next(level for level, needed in _X86_REQUIREMENTS.items() if features.issuperset(needed))
    return [best, "x86-64-v3"] if best == "x86-64-v4" else [best]


def machine_of(target: Target) -> Machine:
    own = tuple(feature[1:] for feature in target.features.split(",") if feature.startswith("+"))
    return Machine("cpu", target.arch, _host()[0], _X86_REQUIREMENTS.get(target.arch, own))


def suitability(machine: Machine, binary: Binary, arch: str) -> int | None:
    platform, features = _host()
    return len(machine.features) if machine.platform == platform and features.issuperset(machine.features) else None


def source_in(machine: Machine, binary: Binary) -> str:
    return ""
