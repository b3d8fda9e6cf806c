"""OpenCL devices: finding them, and the code loaded on them. pyopencl is imported only when they are looked for."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from gridwork.core.dtypes import bool_
from gridwork.core.errors import CompileError, LaunchError
from gridwork.core.opencl_image import Image
from gridwork.core.plan import Binary, LaunchPlan
from gridwork.core.target import MAX_THREADS_PER_BLOCK
from gridwork.runtime import messages
from gridwork.runtime.device import Device, Program, Triple

_LACKING = {
    "grid_sync": "waits at grid scope, but {} cannot run all of its blocks at once. Split it into two launches",
    "f64": "uses f64, which {} does not have. Pass f32 arrays, and convert with `gw.f32`",
    "atomic64": "has a 64-bit atomic, which {} does not have. Use 32-bit elements",
}
_THREADS_PER_GPU_UNIT, _BLOCKS_PER_CORE = 2048, 4
_CPU_STACK_BYTES = 4 << 20  # A CPU's driver keeps a whole block's arrays on one stack, and crashes if they overflow it.
_opening = threading.Lock()


@functools.cache
def _open() -> tuple[list[Processor], str]:
    try:
        import pyopencl as cl
    except ImportError as problem:
        if problem.name == "pyopencl":
            return [], 'pyopencl is not installed. It comes with `pip install "gridwork[opencl]"`'
        return [], f"pyopencl cannot be imported ({problem})"
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return [], "no OpenCL driver is installed, or no .icd file in /etc/OpenCL/vendors or OCL_ICD_VENDORS names it"
    found = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):  # A driver with no hardware.
            found += platform.get_devices()
    usable = sorted(filter(_is_usable, found), key=lambda handle: not handle.type & cl.device_type.GPU)
    reason = "gridwork needs OpenCL 1.2's full profile, with a compiler" if found else "the drivers list none"
    return [Processor(cl, handle, ordinal) for ordinal, handle in enumerate(usable)], reason


def _is_usable(handle: Any) -> bool:
    is_recent = not handle.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    is_whole = handle.profile == "FULL_PROFILE" and handle.compiler_available
    return bool(is_recent and is_whole and handle.available and handle.endian_little)


def processors() -> list[Processor]:
    """GPUs first."""
    with _opening:
        return _open()[0]


def find_processor(ordinal: int) -> Processor:
    if not (found := processors()):
        raise LaunchError(f"There is no OpenCL device: {_open()[1]}.")
    if ordinal >= len(found):
        raise LaunchError(f"There is no opencl:{ordinal}. OpenCL has {', '.join(item.device.id for item in found)}.")
    return found[ordinal]


class Processor:
    def __init__(self, cl: Any, handle: Any, ordinal: int) -> None:
        self.cl, self.handle = cl, handle
        self.is_gpu = bool(handle.type & cl.device_type.GPU)
        self.extensions = set(handle.extensions.split())
        self._process = os.getpid()
        features = {"f64"} if "cl_khr_fp64" in self.extensions else set()
        if {"cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics"} <= self.extensions:
            features.add("atomic64")
        self.device = Device(
            id=f"opencl:{ordinal}",
            kind="opencl",
            name=handle.name.strip(),
            arch=f"{'gpu' if self.is_gpu else 'cpu'}_{handle.local_mem_size // 1024}k",
            memory=handle.global_mem_size,
            compute_units=handle.max_compute_units,
            max_threads_per_block=min(handle.max_work_group_size, MAX_THREADS_PER_BLOCK),
            max_shared_bytes=handle.local_mem_size // 1024 * 1024,
            features=frozenset(features),
        )

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    @functools.cached_property
    def context(self) -> Any:
        return self.cl.Context([self.handle])

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Around each use of the driver."""
        if self.is_inherited:
            raise LaunchError(
                'OpenCL cannot be used in a process that was forked after it was opened. Start processes with "spawn".'
            )
        try:
            yield
        except self.cl.MemoryError as error:
            raise LaunchError(f"There is no room on {self.device.id} ({error}).") from None
        except self.cl.Error as error:
            raise LaunchError(f"The driver of {self.device.id} reports: {error}") from None

    def build_options(self) -> list[str]:
        options = ["-w", "-cl-std=CL2.0" if self.handle.opencl_c_version.startswith("OpenCL C 2") else "-cl-std=CL1.2"]
        if self.handle.single_fp_config & self.cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        return options + ["-DGW_NVIDIA"] * ("cl_nv_compiler_options" in self.extensions)


class OpenCLProgram(Program):
    """The driver builds it at its first launch, after the checks that give better messages than the driver would."""

    def __init__(self, processor: Processor, binary: Binary, plan: LaunchPlan) -> None:
        self.processor, self.plan, self.image = processor, plan, Image.unpack(binary.image)
        device = processor.device
        for feature in self.image.features:
            if feature not in device.features:
                message = f"This kernel {_LACKING[feature].format(device.id)}."
                raise LaunchError(message, dict(plan.features).get(feature))
        self._types: list[Any] = []  # Of the kernel's arguments. None is memory.
        for dtype in plan.parameters:
            self._types += [None, np.int64] if dtype is None else [np.uint8 if dtype is bool_ else dtype.dtype]
        self._types += [np.uint32 if name == "number" else None for name in self.image.hidden]
        size = struct.calcsize("".join("Q" if type is None else np.dtype(type).char for type in self._types))
        if size > (most := processor.handle.max_parameter_size):
            raise LaunchError(f"The arguments take {size:,} bytes, and {device.id} allows {most:,}.")
        self.number = messages.register(plan)
        self.lock = threading.Lock()  # A kernel's arguments are set one by one.
        self.tables: Any = None
        self._kernel: Any = None
        self._block: Triple | None = None  # The last that was checked.

    def kernel(self, block: Triple, shared_bytes: int) -> Any:
        """Call it with the lock held."""
        device, exchange = self.processor.device, self.image.exchange_bytes
        if shared_bytes + exchange > device.max_shared_bytes:
            raise LaunchError(
                f"This launch needs {shared_bytes:,} bytes of shared memory a block, and {exchange:,} more for its "
                f"threads to exchange values through, but {device.id} has {device.max_shared_bytes:,}."
            )
        if block != self._block:
            self._check_block(block)
            self._kernel, self._block = self._kernel or self._build(), block
        return self._kernel

    def _check_block(self, block: Triple) -> None:
        device, threads = self.processor.device, math.prod(block)
        limits = tuple(self.processor.handle.max_work_item_sizes[:3])
        if threads > device.max_threads_per_block or any(a > b for a, b in zip(block, limits, strict=True)):
            raise LaunchError(
                f"The block {block} is too large for {device.id}, which allows {device.max_threads_per_block} "
                f"threads, and at most {limits} along the axes."
            )
        if not self.processor.is_gpu and threads * self.image.private_bytes > _CPU_STACK_BYTES:
            raise LaunchError(
                f"The block's {threads} threads each have {self.image.private_bytes:,} bytes of arrays and variables, "
                f"but {device.id} has room for {_CPU_STACK_BYTES:,} in all. Use a smaller block."
            )

    def _build(self) -> Any:
        processor, cl = self.processor, self.processor.cl
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                # Drivers keep caches of their own.
                program = cl.Program(processor.context, self.image.source).build(
                    processor.build_options(), cache_dir=False
                )
        except cl.RuntimeError as error:
            raise CompileError(
                f"The driver of {processor.device.id} refused this kernel's OpenCL C:\n{error}"
            ) from None
        if self.image.tables:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            self.tables = cl.Buffer(processor.context, flags, hostbuf=self.image.tables)
        kernel = cl.Kernel(program, self.image.entry)
        kernel.set_scalar_arg_dtypes(self._types)
        return kernel

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """An estimate, since OpenCL does not say."""
        each = max(_THREADS_PER_GPU_UNIT // max(threads, 64), 1) if self.processor.is_gpu else _BLOCKS_PER_CORE
        return each * self.processor.device.compute_units
