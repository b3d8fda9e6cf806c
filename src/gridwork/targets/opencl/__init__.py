"""Any OpenCL 1.2 device: OpenCL C, which the driver compiles."""

from __future__ import annotations

import re

from gridwork.core.errors import LaunchError
from gridwork.core.opencl_image import Image
from gridwork.core.plan import Binary
from gridwork.core.target import Options, Target
from gridwork.ir.builder import copy_of
from gridwork.ir.nodes import Function
from gridwork.targets.opencl import arithmetic, lockstep, memory, turns
from gridwork.targets.opencl.emitter import Emitter

_LEAST_ARCH = "cl12_32k"  # OpenCL promises this much local memory.


def describe(arch: str | None) -> Target:
    """An architecture is the version of the language and the size of local memory."""
    if arch and not re.fullmatch(r"cl12_[1-9][0-9]{0,5}k", arch):
        raise LaunchError(f'An OpenCL target is "opencl", or one such as "opencl:cl12_48k", but this names {arch!r}.')
    native = frozenset({*arithmetic.INTRINSICS, *memory.INTRINSICS})
    return Target("opencl", arch or _LEAST_ARCH, native, is_gpu=True, fixed_block=True)


def generate(function: Function, target: Target, options: Options) -> Binary:
    function = copy_of(function)
    arithmetic.fuse_products(function)
    if turns.are_needed(function):
        emitter: Emitter = turns.Turns(function)
    else:
        emitter = lockstep.Lockstep(function)
    return Binary(emitter.image().pack())


def listing(function: Function, target: Target, options: Options, binary: Binary) -> str:
    return Image.unpack(binary.image).source
