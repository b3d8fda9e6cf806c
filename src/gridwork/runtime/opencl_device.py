"""OpenCL devices: finding them, and the code loaded on them. pyopencl is imported only when they are looked for."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gridwork.core.dtypes import bool_, f64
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
_WARP_TRIAL = """
__attribute__((intel_reqd_sub_group_size(32))) __attribute__((reqd_work_group_size(128, 1, 1)))
kernel void trial(global uint *found) {
    uint rank = get_local_id(0);
    found[rank] = intel_sub_group_shuffle(rank, rank % 32 ^ 31);
}"""
_POCL = "Portable Computing Language"
_opening = threading.Lock()


@functools.cache
def _platforms() -> tuple[list[Any], str]:
    """And why there is no device, if there is none."""
    try:
        import pyopencl as cl
    except ImportError as problem:
        if problem.name == "pyopencl":
            return [], 'pyopencl is not installed. It comes with `pip install "gridwork[opencl]"`'
        return [], f"pyopencl cannot be imported ({problem})"
    try:
        return cl.get_platforms(), "the drivers list none that has OpenCL 1.2's full profile and a compiler"
    except cl.Error:
        return [], "no OpenCL driver is installed, or no .icd file in /etc/OpenCL/vendors or OCL_ICD_VENDORS names it"


@functools.cache
def _open(is_pocl: bool) -> list[Processor]:
    found, first = [], len(_open(False)) if is_pocl else 0
    for platform in _platforms()[0]:
        import pyopencl as cl

        if (platform.name == _POCL) == is_pocl:
            if is_pocl:  # Or PoCL 7.1 reads memory again after a barrier, in place of keeping what it read before.
                os.environ.setdefault("POCL_PREGION_VALUE_REMAT", "0")
            with contextlib.suppress(cl.Error):  # A driver with no hardware.
                found += platform.get_devices()
    usable = sorted(filter(_is_usable, found), key=lambda handle: not handle.type & cl.device_type.GPU)
    return [Processor(cl, handle, ordinal) for ordinal, handle in enumerate(usable, first)]


def _is_usable(handle: Any) -> bool:
    is_recent = not handle.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    is_whole = handle.profile == "FULL_PROFILE" and handle.compiler_available
    return bool(is_recent and is_whole and handle.available and handle.endian_little)


def processors() -> list[Processor]:
    """GPUs first."""
    with _opening:
        return _open(False) + _open(True)


def gpus() -> list[Device]:
    """PoCL is not asked, since it then starts threads and takes over signals in a program that may never use it."""
    with _opening:
        return [found.device for found in _open(False) if found.is_gpu and not found.is_inherited]


def find_processor(ordinal: int) -> Processor:
    if not (found := processors()):
        raise LaunchError(f"There is no OpenCL device: {_platforms()[1]}.")
    if ordinal >= len(found):
        raise LaunchError(f"There is no opencl:{ordinal}. OpenCL has {', '.join(item.device.id for item in found)}.")
    return found[ordinal]


class Processor:
    def __init__(self, cl: Any, handle: Any, ordinal: int) -> None:
        self.cl, self.handle = cl, handle
        self.is_gpu = bool(handle.type & cl.device_type.GPU)
        self.extensions = set(handle.extensions.split())
        # PoCL 7.1's optimiser can make the only thread of a block run a loop twice.
        self.spoils_lone_threads = handle.platform.name == _POCL and "PoCL 3." not in handle.platform.version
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

    def build(self, source: str, more_options: Sequence[str] = ()) -> Any:
        options = ["-w", "-cl-std=CL2.0" if self.handle.opencl_c_version.startswith("OpenCL C 2") else "-cl-std=CL1.2"]
        if self.handle.single_fp_config & self.cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        options += ["-DGW_NVIDIA"] * ("cl_nv_compiler_options" in self.extensions)
        options += more_options
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", self.cl.CompilerWarning)
            return self.cl.Program(self.context, source).build(options, cache_dir=False)  # Drivers keep caches.

    @functools.cached_property
    def has_warps(self) -> bool:
        """Whether a sub-group can be 32 neighbouring threads. OpenCL leaves their order open, so this tries it."""
        if not {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= self.extensions:
            return False
        cl, found = self.cl, np.zeros(128, np.uint32)
        try:
            queue, buffer = (
                cl.CommandQueue(self.context),
                cl.Buffer(self.context, cl.mem_flags.READ_WRITE, found.nbytes),
            )
            cl.Kernel(self.build(_WARP_TRIAL), "trial")(queue, found.shape, found.shape, buffer)
            cl.enqueue_copy(queue, found, buffer)
        except cl.Error:
            return False
        return bool((found == np.arange(len(found)) ^ 31).all())


class OpenCLProgram(Program):
    """The driver builds it at its first launch, after the checks that give better messages than the driver would."""

    def __init__(self, processor: Processor, binary: Binary, plan: LaunchPlan) -> None:
        self.processor, self.plan, self.image = processor, plan, Image.unpack(binary.image)
        device = processor.device
        for feature in self.image.features:
            if feature not in device.features:
                message = f"This kernel {_LACKING[feature].format(device.id)}."
                raise LaunchError(message, dict(plan.features).get(feature))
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
            self._kernel = self._kernels[is_optimised] = self._kernels.get(is_optimised) or self._build(is_optimised)
            if "shared" in self.image.hidden:
                self._check_shared(shared_bytes, self._fixed_bytes + -self._fixed_bytes % 16)
            self._checked = block, shared_bytes
        return self._kernel

    def _check_shared(self, shared_bytes: int, more: int) -> None:
        device = self.processor.device
        if shared_bytes + more > device.max_shared_bytes:
            raise LaunchError(
                f"This launch needs {shared_bytes:,} bytes of shared memory a block, and {more:,} more for the driver "
                f"and for threads to exchange values through, but {device.id} has {device.max_shared_bytes:,}."
            )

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

    def _build(self, is_optimised: bool) -> Any:
        processor, cl, source = self.processor, self.processor.cl, self.image.source
        options = ["-DGW_SUB_GROUPS"] * ("GW_SUB_GROUPS" in source and processor.has_warps)
        try:
            program = processor.build(source, options + ["-cl-opt-disable"] * (not is_optimised))
        except cl.RuntimeError as error:
            raise CompileError(f"The driver of {processor.device.id} refused this kernel:\n{error}") from None
        self.tables = self._read_only(self.image.tables) if self.image.tables else None
        kernel = cl.Kernel(program, self.image.entry)
        kernel.set_scalar_arg_dtypes(self._types)
        self._fixed_bytes = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, processor.handle)
        return kernel

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """An estimate, since OpenCL does not say. If blocks may wait for each other, a low one."""
        if self.plan.spins:
            return self.processor.device.compute_units if self.processor.is_gpu else 1
        each = max(_THREADS_PER_GPU_UNIT // max(threads, 64), 1) if self.processor.is_gpu else _BLOCKS_PER_CORE
        return each * self.processor.device.compute_units
