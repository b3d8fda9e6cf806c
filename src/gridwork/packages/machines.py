"""Which targets a package is built for, and which devices can run each."""

from __future__ import annotations

import functools
import sys

from gridwork.core.errors import LaunchError
from gridwork.core.target import Target
from gridwork.packages.contents import Machine, Variant
from gridwork.targets import FURTHER_KINDS, backend, parse_target
from gridwork.targets.llvm import toolchain

_V2 = ("cx16", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_X86_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "x86-64": ()}


@functools.cache
def _host() -> tuple[str, frozenset[str]]:
    llvm = toolchain.binding()
    family = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    return f"{family} {sys.platform}", frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)


def targets_named(name: str) -> list[Target]:
    """Plain "cpu" stands for x86's portable levels, since this processor's own features would suit few others."""
    platform, features = _host()
    if name == "cpu" and platform.startswith("x86_64"):
        best = next(level for level, needed in _X86_LEVELS.items() if features.issuperset(needed))
        return [parse_target(f"cpu:{level}") for level in [best, *["x86-64-v3"] * (best == "x86-64-v4")]]
    if name in FURTHER_KINDS:
        return [parse_target(f"{name}:{arch}") for arch in backend(name).PACKAGED_ARCHS]
    target = parse_target(name)
    if target.interpreted:
        raise LaunchError(f"A package cannot be built for {name!r}, which runs the IR that a package leaves out.")
    return [target]


def describe(target: Target) -> Machine:
    if target.kind != "cpu":
        return Machine(target.kind, target.arch, "", ())
    own = tuple(feature[1:] for feature in target.features.split(",") if feature.startswith("+"))
    return Machine("cpu", target.arch, _host()[0], _X86_LEVELS.get(target.arch, own))


def suitability(machine: Machine, variant: Variant, kind: str, arch: str) -> int | None:
    """Higher is better. None if a device of this kind and architecture cannot run the variant."""
    if machine.kind != kind:
        return None
    if kind == "cpu":
        platform, features = _host()
        return len(machine.features) if machine.platform == platform and features.issuperset(machine.features) else None
    if kind == "cuda":
        built, present = (int(name.removeprefix("sm_")) for name in (machine.arch, arch))
        return built if built == present or (built < present and not is_for_one_generation(variant)) else None
    if kind in FURTHER_KINDS:
        return backend(kind).suitability(machine.arch, arch)
    return 0 if machine.arch == arch else None


def is_for_one_generation(variant: Variant) -> bool:
    """Later GPUs do not have `wgmma`."""
    return b".target sm_90a" in variant.binary.image[:512]
