"""Describes a launch to `start.py`: a `Launch` has what never changes, and an array of words has the rest."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

from gridwork.core.expression import Expression, leaf
from gridwork.jit.launch.native.words import address_of
from gridwork.runtime import messages
from gridwork.runtime.cpu.queues import CpuProgram
from gridwork.runtime.cuda.devices import CudaProgram
from gridwork.runtime.cuda.driver import Driver
from gridwork.runtime.device import Queue, Triple

IN_PYTHON, ON_A_GPU, ON_THE_CPU = range(3)
# The words. The kernel's own parameters come next, and then those of its tensor maps.
GRID, SHARED, WORKSPACE, ZEROED, IS_BRIEF, VALUES = 0, 3, 4, 5, 6, 7


def _of_words(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names]


class CudaFunctions(ctypes.Structure):
    _fields_ = _of_words(
        *("cuCtxGetCurrent", "cuCtxSetCurrent", "cuStreamIsCapturing", "cuMemsetD8Async", "cuTensorMapEncodeTiled"),
        *("cuLaunchKernel", "cuLaunchCooperativeKernel", "cuLaunchKernelEx", "is_inherited"),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("block", ctypes.c_int64 * 3),
        *_of_words("where", "word_count", "value_count", "function", "number"),
        ("in_python", ctypes.py_object),  # It takes the queue, the words as bytes, and whether to wait.
        *_of_words("scratch_bytes"),  # The CPU's.
        *_of_words("context", "ordinal", "offsets", "parameter_bytes", "map_count", "is_cooperative", "starts_early"),
    )


cuda = CudaFunctions()


@functools.cache
def _find_functions(driver: Driver) -> None:
    for name, _ in CudaFunctions._fields_:
        if name in driver.functions:
            setattr(cuda, name, address_of(driver.functions[name]))
    cuda.is_inherited = ctypes.addressof(driver.inherited)


def in_python(function: Any, word_count: int) -> Launch:
    """Work that no compiled code does."""
    return Launch(where=IN_PYTHON, word_count=word_count, in_python=function)


def describe(program: Any, block: Triple, shared_bytes: int) -> Launch:
    """It serves launches with up to `shared_bytes`, and keeps the program loaded."""
    plan, count = program.plan, len(program.plan.parameters)
    packer = messages.packer(["q"] * VALUES + messages.parameter_format(plan)[:count], slot_bytes=8)
    finish = functools.partial(_launch_in_python, program, block, packer)
    launch = in_python(finish, VALUES + count + len(map_words(program)))
    launch.block, launch.value_count, launch.number = block, count, program.number
    if isinstance(program, CpuProgram) and not plan.prints:
        launch.where, launch.function = ON_THE_CPU, address_of(program.run)
        launch.scratch_bytes = program.work_bytes + program.scratch_bytes
    elif isinstance(program, CudaProgram) and not plan.prints:
        _find_functions(program.gpu.driver)
        launch.where, launch.function = ON_A_GPU, program.function(math.prod(block), shared_bytes)
        launch.context, launch.ordinal = program.gpu.context, program.gpu.ordinal
        launch.offsets, launch.parameter_bytes = ctypes.addressof(program.offsets), program.packer.size
        launch.map_count, launch.is_cooperative = len(plan.tensor_maps), plan.needs_residency
        launch.starts_early = plan.starts_early
    return launch


def size_words(program: Any) -> list[Expression]:
    """How to compute the words from `SHARED` up to `VALUES`."""
    plan, zero = program.plan, leaf("constant", 0)
    zeroed = plan.workspace.zeroed_bytes if plan.workspace else zero
    return [plan.shared_size, plan.workspace_size, zeroed, plan.is_brief if isinstance(program, CpuProgram) else zero]


def map_words(program: Any) -> list[Expression]:
    return program.map_words if isinstance(program, CudaProgram) else []


def _launch_in_python(program: Any, block: Triple, packer: Any, queue: Queue, packed: bytes, waits: bool) -> None:
    words = packer.unpack_from(packed)
    launch = queue.launch_and_wait if waits else queue.launch
    launch(program, words[GRID:SHARED], block, words[SHARED], words[VALUES:])
