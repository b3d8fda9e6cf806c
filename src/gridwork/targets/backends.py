"""The table of back ends. Each is a folder whose `__init__.py` has the functions that the protocols here list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from gridwork.core.errors import LaunchError
from gridwork.core.plan import Binary
from gridwork.core.target import Machine, Options, Target
from gridwork.ir.nodes import Function


class Backend(Protocol):
    def describe(self, arch: str | None) -> Target:
        """The target for an architecture, or for the default one. A LaunchError if there is none."""

    def generate(self, function: Function, target: Target, options: Options) -> Binary:
        """The code that the runtime loads."""

    def listing(self, function: Function, target: Target, options: Options, binary: Binary) -> str:
        """That code as text."""


class QuickBackend(Backend, Protocol):
    """A back end with a quick tier. See `jit/tiers.py`."""

    def generate_quickly(self, function: Function, target: Target, options: Options) -> Binary:
        """Code that gives the same bits as `generate`'s, several times sooner."""


class PackageBackend(Backend, Protocol):
    """A back end whose code can go in a package."""

    def packaged_archs(self) -> Sequence[str | None]:
        """What a package is built for if it names no architecture."""

    def machine_of(self, target: Target) -> Machine:
        """What it takes to run a target's code."""

    def suitability(self, machine: Machine, binary: Binary, arch: str) -> int | None:
        """How well the code suits a device of this architecture: higher is better, and None if it cannot run there."""

    def source_in(self, machine: Machine, binary: Binary) -> str:
        """The code as text, or "" for machine code. A ValueError if the back end could not have made it."""


# Each is imported when it is first wanted, since most programs need one or two.


def _cpu() -> PackageBackend:
    from gridwork.targets import cpu

    return cpu


def _cuda() -> PackageBackend:
    from gridwork.targets import cuda

    return cuda


def _opencl() -> PackageBackend:
    from gridwork.targets import opencl

    return opencl


def _interpreter() -> Backend:
    from gridwork.targets import interpreter

    return interpreter


PACKAGE_BACKENDS: dict[str, Callable[[], PackageBackend]] = {"cpu": _cpu, "cuda": _cuda, "opencl": _opencl}
BACKENDS: dict[str, Callable[[], Backend]] = {**PACKAGE_BACKENDS, "check": _interpreter}


def backend(kind: str) -> Backend:
    return BACKENDS[kind]()


def parse_target(name: str) -> Target:
    """The target that a name such as "cuda:sm_89" or "cpu" stands for."""
    kind, _, arch = str(name).partition(":")
    if kind not in BACKENDS:
        raise LaunchError(f'There is no target {name!r}. Try "cpu", "cuda:sm_89" or "opencl".')
    return backend(kind).describe(arch or None)
