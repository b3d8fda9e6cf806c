"""Which targets a package is built for, and which devices can run each. The back ends have the answers."""

from __future__ import annotations

from gridwork.core.errors import LaunchError
from gridwork.core.target import Machine, Target
from gridwork.packages.contents import Variant
from gridwork.targets.backends import PACKAGE_BACKENDS, parse_target


def targets_named(name: str) -> list[Target]:
    """The targets to build for. A name with no architecture, such as "cpu", may stand for several."""
    if name in PACKAGE_BACKENDS:
        backend = PACKAGE_BACKENDS[name]()
        return [backend.describe(arch) for arch in backend.packaged_archs()]
    target = parse_target(name)
    if target.kind not in PACKAGE_BACKENDS:
        raise LaunchError(f"A package cannot be built for {name!r}, which runs the IR that a package leaves out.")
    return [target]


def describe(target: Target) -> Machine:
    return PACKAGE_BACKENDS[target.kind]().machine_of(target)


def suitability(machine: Machine, variant: Variant, kind: str, arch: str) -> int | None:
    """How well a variant suits a device: higher is better, and None if it cannot run there."""
    is_its_kind = machine.kind == kind and kind in PACKAGE_BACKENDS
    return PACKAGE_BACKENDS[kind]().suitability(machine, variant.binary, arch) if is_its_kind else None


def source_of(machine: Machine, variant: Variant) -> str:
    """A variant's code as text, or "" if it is machine code or for an unknown kind. A ValueError if it is malformed."""
    return (
        PACKAGE_BACKENDS[machine.kind]().source_in(machine, variant.binary) if machine.kind in PACKAGE_BACKENDS else ""
    )
