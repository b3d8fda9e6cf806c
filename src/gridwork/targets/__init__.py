"""From IR to code. Each target is a folder with `describe(arch)`, `generate(...)` and `listing(...)`.

A target other than the CPU, CUDA and the checker is named only here. For packages, it also has `PACKAGED_ARCHS`,
`suitability(built_for, arch)` and `source_in(binary)`.
"""

import importlib
from types import ModuleType

from gridwork.core.errors import LaunchError
from gridwork.core.target import Target

FURTHER_KINDS = ("opencl",)
_FOLDERS = {"cpu": "cpu", "cuda": "cuda", "check": "interpreter"} | {kind: kind for kind in FURTHER_KINDS}


def backend(kind: str) -> ModuleType:
    """It is imported only now, since most programs need one or two."""
    return importlib.import_module(f"{__name__}.{_FOLDERS[kind]}")


def parse_target(name: str) -> Target:
    """The target that a name such as "cuda:sm_89" or "cpu" stands for."""
    kind, _, arch = str(name).partition(":")
    if kind not in _FOLDERS:
        raise LaunchError(f'There is no target {name!r}. Try "cpu", "cuda:sm_89" or "opencl".')
    return backend(kind).describe(arch or None)
