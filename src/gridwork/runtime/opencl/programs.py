"""Code that is loaded on an OpenCL device, and the limits that a launch of it is held to."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import re
import struct
import threading
from typing import Any

import numpy as np

from gridwork.core.dtypes import bool_, f64
from gridwork.core.errors import CompileError, LaunchError, OutOfResources
from gridwork.core.opencl_image import Image
from gridwork.core.plan import Binary, LaunchPlan
from gridwork.runtime import messages
from gridwork.runtime.device import Program, Triple
from gridwork.runtime.opencl import roll_call, sub_groups
from gridwork.runtime.opencl.devices import Processor

_LACKING = {
    "grid_sync": "waits at grid scope, but {} has no atomics that order memory. Split it into two launches",
    "atomic64": "has a 64-bit atomic, which {} does not have. Use 32-bit elements",
}
_THREADS_PER_GPU_UNIT, _BLOCKS_PER_CORE = 2048, 4
_CPU_STACK_BYTES = 4 << 20  # A CPU's driver keeps a whole block's arrays on one stack, and crashes if they overflow it.


class OpenCLProgram(Program):
    """The driver builds it at its first launch, after the checks that give better messages than the driver would."""

    def __init__(self, processor: Processor, binary: Binary, plan: LaunchPlan) -> None:
        self.processor, self.plan, self.image = processor, plan, Image.unpack(binary.image)
        device = processor.device
        lines = dict(plan.features)
        for feature in self.image.features:
            if feature in _LACKING and feature not in device.features:
                raise LaunchError(f"This kernel {_LACKING[feature].format(device.id)}.", lines.get(feature))
        lacks_f64 = "f64" in set(self.image.features) - device.features and "GW_SOFT_F64" not in self.image.source
        if lacks_f64 or (plan.needs_residency and "roll" not in self.image.hidden):
            raise LaunchError(f"To run this kernel on {device.id}, build its package again with this gridwork.")
        self.address_places = [place for place, dtype in enumerate(plan.parameters) if dtype is None]
        self.hidden = [name for name in self.image.hidden if name != "numbers"]  # Which `arguments` does not give.
        self._rounded = [place for place in self.image.narrowed if plan.parameters[place] is f64]
        self._numbers = [  # The type of each parameter, or of its offset.
            np.dtype(np.int64 if dtype is None else np.uint8 if dtype is bool_ else dtype.dtype)
            for dtype in plan.parameters
        ]
        for place in self.image.narrowed:
            self._numbers[place] = np.dtype(np.float32 if place in self._rounded else np.int32)
        self._types: list[Any] = []  # Of the kernel's arguments. None is memory.
        for dtype, number in zip(plan.parameters, self._numbers, strict=True):
            self._types += [None] * (dtype is None) + [number] * ("numbers" not in self.image.hidden)
        self._types += [np.uint32 if name == "number" else None for name in self.image.hidden]
        size = struct.calcsize("".join("Q" if type is None else np.dtype(type).char for type in self._types))
        if size > (most := processor.handle.max_parameter_size):
            raise LaunchError(f"The arguments take {size:,} bytes, and {device.id} allows {most:,}.")
        self.number = messages.register(plan)
        self.lock = threading.Lock()  # A kernel's arguments are set one by one.
        self.tables: Any = None
        self._kernels: dict[bool, Any] = {}  # By whether it is optimised.
        self._kernel: Any = None
        self._checked: tuple[Triple, int] | None = None
        self._fixed_bytes = 0  # Of local memory, beside what a launch asks for.
        self._resident: dict[tuple[int, int], int] = {}

    def arguments(self, buffers: dict[int, Any], numbers: list[Any]) -> list[Any]:
        """Up to the hidden ones, and with "numbers". Where a parameter has a buffer, its number is the offset."""
        for place in self._rounded:
            numbers[place] = ctypes.c_float(numbers[place]).value
        if "numbers" in self.image.hidden:
            words = (np.array(*pair).tobytes().ljust(8, b"\0") for pair in zip(numbers, self._numbers, strict=True))
            return [*buffers.values(), self._read_only(b"".join(words))]
        for place in reversed(buffers):
            numbers.insert(place, buffers[place])
        return numbers

    def _read_only(self, data: bytes) -> Any:
        cl = self.processor.cl
        return cl.Buffer(self.processor.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def kernel(self, block: Triple, shared_bytes: int) -> Any:
        """Call it with the lock held."""
        if (block, shared_bytes) != self._checked:
            self._check_block(block)
            self._check_shared(shared_bytes, self.image.exchange_bytes)
            is_optimised = block != (1, 1, 1) or not self.processor.spoils_lone_threads
            self._kernel = self._kernels.get(is_optimised) or self._build(block, is_optimised)
            self._kernels[is_optimised] = self._kernel
            if "shared" in self.image.hidden:
                self._check_shared(shared_bytes, self._fixed_bytes + -self._fixed_bytes % 16)
            self._checked = block, shared_bytes
        return self._kernel

    def _check_shared(self, shared_bytes: int, more: int) -> None:
        device = self.processor.device
        if shared_bytes + more > device.max_shared_bytes:
            raise OutOfResources(
                f"This launch needs {shared_bytes:,} bytes of shared memory a block, and {more:,} more for the driver "
                f"and for threads to exchange values through, but {device.id} has {device.max_shared_bytes:,}."
            )

    def _check_block(self, block: Triple) -> None:
        device, threads = self.processor.device, math.prod(block)
        limits = tuple(self.processor.handle.max_work_item_sizes[:3])
        if threads > device.max_threads_per_block or any(a > b for a, b in zip(block, limits, strict=True)):
            raise OutOfResources(
                f"The block {block} is too large for {device.id}, which allows {device.max_threads_per_block} "
                f"threads, and at most {limits} along the axes."
            )
        if not self.processor.is_gpu and threads * self.image.private_bytes > _CPU_STACK_BYTES:
            raise OutOfResources(
                f"The block's {threads} threads each have {self.image.private_bytes:,} bytes of arrays and variables, "
                f"but {device.id} has room for {_CPU_STACK_BYTES:,} in all. Use a smaller block."
            )

    def _with_sub_groups(self, block: Triple, options: list[str]) -> Any:
        """None if the kernel has no use for them, or they do not fit it."""
        processor, cl = self.processor, self.processor.cl
        if "_SUB_GROUPS" in self.image.source and (way := sub_groups.way_for(processor)):
            with contextlib.suppress(cl.Error):
                kernel = cl.Kernel(processor.build(self.image.source, options + way.options), self.image.entry)
                return kernel if sub_groups.holds_warps(processor, way, kernel, block) else None
        return None

    def _build(self, block: Triple, is_optimised: bool) -> Any:
        processor, cl, options = self.processor, self.processor.cl, ["-cl-opt-disable"] * (not is_optimised)
        try:
            kernel = self._with_sub_groups(block, options)
            kernel = kernel or cl.Kernel(processor.build(self.image.source, options), self.image.entry)
        except cl.RuntimeError as error:
            raise CompileError(f"The driver of {processor.device.id} refused this kernel:\n{error}") from None
        self.tables = self._read_only(self.image.tables) if self.image.tables else None
        kernel.set_scalar_arg_dtypes(self._types)
        self._fixed_bytes = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, processor.handle)
        return kernel

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """Counted, if they wait at grid scope. If not, an estimate, and a low one if they may wait for each other."""
        if self.plan.needs_residency:
            return self.most_resident_blocks(threads, shared_bytes)
        if self.plan.spins:
            return self.processor.device.compute_units if self.processor.is_gpu else 1
        return self._filling(threads, _BLOCKS_PER_CORE)

    def _filling(self, threads: int, for_each_core: int) -> int:
        each = max(_THREADS_PER_GPU_UNIT // max(threads, 64), 1) if self.processor.is_gpu else for_each_core
        return each * self.processor.device.compute_units

    def most_resident_blocks(self, threads: int, shared_bytes: int) -> int:
        if (threads, shared_bytes) not in self._resident:
            with self.processor.calling():
                trial = functools.partial(self._launch_trial, threads, shared_bytes)
                count = roll_call.count_resident(self.processor, self._filling(threads, 1), trial)
            self._resident.setdefault((threads, shared_bytes), count)
        return self._resident[threads, shared_bytes]

    def _launch_trial(self, threads: int, shared_bytes: int, commands: Any, blocks: int, roll: Any) -> Any:
        """The same code, so that it takes the same room. It touches no other argument."""
        fixed = re.search(r"reqd_work_group_size\((\d+), (\d+), (\d+)\)", self.image.source)
        x, y, z = map(int, fixed.groups()) if fixed else (threads, 1, 1)
        arguments = self.arguments(dict.fromkeys(self.address_places), [0] * len(self.plan.parameters))
        hidden = {"roll": roll, "number": self.number, "shared": self.local_memory(shared_bytes)}
        with self.lock:
            kernel = self.kernel((x, y, z), shared_bytes)
            return kernel(commands, (blocks * x, y, z), (x, y, z), *arguments, *map(hidden.get, self.hidden))

    def local_memory(self, shared_bytes: int) -> Any:
        return self.processor.cl.LocalMemory(max(shared_bytes + -shared_bytes % 16, 16))
