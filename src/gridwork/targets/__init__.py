"""From IR to code. Each target is a folder with `describe(arch)`, `generate(...)` and `listing(...)`."""

from types import ModuleType

from gridwork.core.errors import LaunchError
from gridwork.core.target import Target
from gridwork.targets import cpu, cuda, interpreter, opencl

BACKENDS: dict[str, ModuleType] = {"cpu": cpu, "cuda": cuda, "opencl": opencl, "check": interpreter}


def parse_target(name: str) -> Target:
    """The target that a name such as "cuda:sm_89" or "cpu" stands for."""
    kind, _, arch = str(name).partition(":")
    if kind not in BACKENDS:
        raise LaunchError(f'There is no target {name!r}. Try "cpu", "cuda:sm_89" or "opencl".')
    return BACKENDS[kind].describe(arch or None)
