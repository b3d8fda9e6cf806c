"""OpenCL's devices, and their compilers. pyopencl is imported only when they are looked for."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.ptxas_faults import avoid_ptxas_faults
from gridwork.core.target import MAX_THREADS_PER_BLOCK
from gridwork.runtime.device import Device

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
        return cl.get_platforms(), "the drivers list none that has OpenCL 1.2's full profile and a working compiler"
    except cl.Error:
        return [], "no OpenCL driver is installed, or no .icd file in /etc/OpenCL/vendors or OCL_ICD_VENDORS names it"


@functools.cache
def _open(is_pocl: bool) -> list[Processor]:
    found, first = [], len(_open(False)) if is_pocl else 0
    for platform in _platforms()[0]:
        import pyopencl as cl

        if (platform.name == _POCL) == is_pocl:
            with contextlib.suppress(cl.Error):  # A driver with no hardware.
                found += platform.get_devices()
    usable = sorted(filter(_is_usable, found), key=lambda handle: not handle.type & cl.device_type.GPU)
    return [Processor(cl, handle, ordinal) for ordinal, handle in enumerate(usable, first)]


def _is_usable(handle: Any) -> bool:
    is_recent = not handle.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    is_whole = handle.profile == "FULL_PROFILE" and handle.compiler_available
    # PoCL 3 builds nothing on an x86 processor that is newer than its LLVM, and calls that `generic`.
    is_unknown = "PoCL 3." in handle.platform.version and re.search("x86_64.*-generic$", handle.version)
    return bool(is_recent and is_whole and not is_unknown and handle.available and handle.endian_little)


def processors() -> list[Processor]:
    """GPUs first."""
    with _opening:
        return _open(False) + _open(True)


def gpus() -> list[Device]:
    """PoCL is not asked, since it then starts threads and takes over signals in a program that may never use it."""
    with _opening:
        return [found.device for found in _open(False) if found.is_gpu and not found.is_inherited]


def why_none() -> str | None:
    return None if processors() else f"There is no OpenCL device: {_platforms()[1]}."


def find_processor(ordinal: int) -> Processor:
    if reason := why_none():
        raise LaunchError(reason)
    found = processors()
    if ordinal >= len(found):
        raise LaunchError(f"There is no opencl:{ordinal}. OpenCL has {', '.join(item.device.id for item in found)}.")
    return found[ordinal]


class Processor:
    def __init__(self, cl: Any, handle: Any, ordinal: int) -> None:
        self.cl, self.handle = cl, handle
        self.driver_version = f"{handle.platform.name} {handle.driver_version}, {handle.version.strip()}"
        self.is_gpu = bool(handle.type & cl.device_type.GPU)
        self.extensions = set(handle.extensions.split())
        self._newest_c = "2.0" if handle.opencl_c_version.startswith("OpenCL C 2") else "1.2"
        optional = set()
        if handle.version.startswith("OpenCL 3"):
            with contextlib.suppress(AttributeError, cl.Error):  # pyopencl may have been built for an older OpenCL.
                optional, self._newest_c = {feature.name for feature in handle.opencl_c_features}, "3.0"
        if "__opencl_c_subgroups" in optional:
            self.extensions.add("cl_khr_subgroups")
        self._has_device_fence = {"__opencl_c_atomic_order_seq_cst", "__opencl_c_atomic_scope_device"} <= optional
        self.residence_lock = threading.Lock()
        self.last_resident: Any = None  # The event of the last launch whose blocks all run at once.
        # PoCL 7.1's optimiser can make the only thread of a block run a loop twice.
        self.spoils_lone_threads = handle.platform.name == _POCL and "PoCL 3." not in handle.platform.version
        if handle.platform.name == _POCL:  # Or 7.1 reads memory again after a barrier, and so may get a later value.
            os.environ.setdefault("POCL_PREGION_VALUE_REMAT", "0")
        self._process = os.getpid()
        features = {"f64"} if "cl_khr_fp64" in self.extensions else set()
        if {"cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics"} <= self.extensions:
            features.add("atomic64")
            if self._has_device_fence or self._newest_c == "2.0" or "cl_nv_compiler_options" in self.extensions:
                features.add("grid_sync")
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

    @functools.cached_property
    def times_markers(self) -> bool:
        """Whether a marker tells when it passed. Some drivers give one time for all, or refuse to say."""
        with self.calling(), contextlib.suppress(self.cl.Error):
            queue = self.cl.CommandQueue(self.context, properties=self.cl.command_queue_properties.PROFILING_ENABLE)
            (first := self.cl.enqueue_marker(queue)).wait()
            time.sleep(0.001)
            (second := self.cl.enqueue_marker(queue)).wait()
            return second.profile.end > first.profile.end
        return False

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
        is_pocl, is_nvidia = self.handle.platform.name == _POCL, "cl_nv_compiler_options" in self.extensions
        # OpenCL C 3.0 is the least tried of a driver's languages, so it is asked for only where it adds something.
        fences = self._has_device_fence and "gw_device_fence" in source and not (is_pocl or is_nvidia)
        needs_3 = fences or any(option.endswith("_SUB_GROUPS") for option in more_options)
        language = self._newest_c if needs_3 or self._newest_c == "2.0" else "1.2"
        options = ["-w", f"-cl-std=CL{language}", *["-DGW_ORDERS_MEMORY"] * fences]
        if self.handle.single_fp_config & self.cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        options += ["-DGW_NVIDIA"] * is_nvidia + ["-DGW_POCL"] * is_pocl
        options += ["-DGW_SOFT_F64"] * ("f64" not in self.device.features)
        options += more_options
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", self.cl.CompilerWarning)
            program = self.cl.Program(self.context, source).build(options, cache_dir=False)  # Drivers keep caches.
            # NVIDIA's binary is PTX, which its assembler can get wrong.
            if is_nvidia and (safe := avoid_ptxas_faults(ptx := program.binaries[0].decode())) != ptx:
                program = self.cl.Program(self.context, [self.handle], [safe.encode()]).build(options)
            return program
