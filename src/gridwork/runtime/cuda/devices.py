"""NVIDIA GPUs: finding them, their memory pools, and the code loaded on them."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
import sys
import threading
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import CompileError, LaunchError, OutOfResources
from gridwork.core.plan import MAX_PARAMETER_BYTES, TENSOR_MAP_BYTES, Binary, LaunchPlan
from gridwork.core.target import SHARED_KIB
from gridwork.runtime import messages
from gridwork.runtime.cuda import tensor_maps
from gridwork.runtime.cuda.driver import NOT_READY, Driver, DriverError, LaunchConfig, new_result
from gridwork.runtime.device import Device, Program

# The driver's numbers for attributes and options.
_MAX_THREADS, _REGISTERS, _PROCESSORS, _MAJOR, _MINOR, _MAX_SHARED, _HAS_POOLS = 1, 12, 16, 75, 76, 97, 115
_LAUNCHES_COOPERATIVELY = 95
_FUNCTION_MAX_THREADS, _FUNCTION_LOCAL_BYTES, _FUNCTION_REGISTERS, _FUNCTION_MAX_SHARED = 0, 3, 4, 8
_JIT_MAX_REGISTERS, _JIT_LOG, _JIT_LOG_SIZE = 0, 5, 6
_POOL_RELEASE_THRESHOLD = 4
_NON_BLOCKING = 1
_INVALID_PTX, _PTX_TOO_NEW = 218, 222
# For the versions of PTX that kernels need, the CUDA that brought each, and its first driver.
_FIRST_RELEASES = {
    "7.4": ((11, 4), 470),
    "7.8": ((11, 8), 520),
    "8.0": ((12, 0), 525),
    "8.1": ((12, 1), 530),
    "8.4": ((12, 4), 550),
    "8.6": ((12, 7), 565),
    "8.7": ((12, 8), 570),
}

_OLDEST_ARCHITECTURE = 75
_SHARED_WITHOUT_ASKING = 48 * 1024
_opening = threading.Lock()


@functools.cache
def _open() -> tuple[list[Gpu], str]:
    pretended = settings.cuda_capability()
    try:
        driver = Driver()
        found = [Gpu(driver, ordinal, pretended) for ordinal in range(driver.get("cuDeviceGetCount"))]
    except LaunchError as problem:
        return [], str(problem).rstrip(".")
    for gpu in found:
        if gpu.architecture == 90 != gpu.own_architecture:
            raise LaunchError(
                f"GRIDWORK_CUDA_ARCH is sm_90, whose `wgmma` no other GPU has, and {gpu.device.id} is "
                f"sm_{gpu.own_architecture}. Use sm_89, or unset it."
            )
    usable = [gpu for gpu in found if gpu.architecture >= _OLDEST_ARCHITECTURE]
    return usable, "gridwork needs sm_75 (Turing) or later" if found else "the driver lists none"


def gpus() -> list[Gpu]:
    with _opening:
        return _open()[0]


@functools.cache
def find_gpu(ordinal: int | None) -> Gpu:
    for gpu in gpus():
        if ordinal in (None, gpu.ordinal):
            return gpu
    if gpus():
        raise LaunchError(f"There is no cuda:{ordinal}. The GPUs are {', '.join(gpu.device.id for gpu in gpus())}.")
    raise LaunchError(f"There is no CUDA device: {_open()[1]}.")


class Gpu:
    def __init__(self, driver: Driver, ordinal: int, pretended: int | None = None) -> None:
        self.driver = driver
        self.ordinal = ordinal
        # They wait to be unloaded until they cannot be running, and their records have been read.
        self.dropped_modules: dict[int, LaunchPlan] = {}
        self.handle = driver.get("cuDeviceGet", ordinal)
        self.architecture = self.own_architecture = 10 * self.attribute(_MAJOR) + self.attribute(_MINOR)
        shared_bytes = self.attribute(_MAX_SHARED)
        if pretended and pretended < self.architecture:
            self.architecture, shared_bytes = pretended, min(SHARED_KIB[pretended] * 1024, shared_bytes)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self.handle)
        features = {"f64", "atomic64", "tensor_cores"} | ({"tma"} if self.architecture >= 90 else set())
        features |= {"grid_sync"} if self.attribute(_LAUNCHES_COOPERATIVELY) else set()
        self.device = Device(
            id=f"cuda:{ordinal}",
            kind="cuda",
            name=name.value.decode(),
            arch=f"sm_{self.architecture}",
            memory=driver.get("cuDeviceTotalMem_v2", self.handle),
            compute_units=self.attribute(_PROCESSORS),
            max_threads_per_block=self.attribute(_MAX_THREADS),
            max_shared_bytes=shared_bytes,
            features=frozenset(features),
        )

    def can_clean_up(self, is_finalizing: Any = sys.is_finalizing) -> bool:
        """For a `__del__`, which must ask before it uses any global: at exit they may all be None."""
        return not is_finalizing() and not self.driver.is_inherited

    def attribute(self, number: int) -> int:
        return self.driver.get("cuDeviceGetAttribute", number, self.handle)

    @functools.cached_property
    def context(self) -> int:
        """The primary context, which PyTorch, CuPy and JAX use too."""
        return self.driver.get("cuDevicePrimaryCtxRetain", self.handle)

    def call(self, name: str, *arguments: Any) -> None:
        if code := self._attempt(name, arguments):
            raise self.driver.error(name, code)

    def get(self, name: str, *arguments: Any) -> Any:
        """Call a function whose first parameter receives its result."""
        result = new_result(name)
        self.call(name, result, *arguments)
        return result.value

    def has_finished(self, query: str, handle: int) -> bool:
        """Ask `cuStreamQuery` or `cuEventQuery`."""
        if (code := self._attempt(query, (handle,))) and code != NOT_READY:
            raise self.driver.error(query, code)
        return not code

    def _attempt(self, name: str, arguments: tuple[Any, ...]) -> int:
        driver, current = self.driver, ctypes.c_void_p()
        if not (driver.inherited or driver.functions["cuCtxGetCurrent"](current) or current.value != self.context):
            return driver.functions[name](*arguments)
        # Another library may have made another GPU current in this thread, and expects it to stay so.
        driver.call("cuCtxSetCurrent", self.context)
        try:
            return driver.functions[name](*arguments)
        finally:
            if current or self.ordinal:  # With no context current, libraries take the first GPU anyway.
                driver.call("cuCtxSetCurrent", current)

    def new_stream(self) -> int:
        return self.get("cuStreamCreate", _NON_BLOCKING)

    @functools.cached_property
    def side_stream(self) -> int:
        """For bookkeeping, which must not wait behind kernels."""
        return self.new_stream()

    @functools.cached_property
    def pool(self) -> int | None:
        """A pool of gridwork's own, so that other libraries' settings are left alone."""
        if not self.attribute(_HAS_POOLS):
            return None
        pinned, no_handles, on_device = 1, 0, 1
        pool = self.get("cuMemPoolCreate", (ctypes.c_int * 22)(pinned, no_handles, on_device, self.ordinal))
        kept = ctypes.c_uint64(self.device.memory // 4)  # Beyond this, freed memory goes back at each wait.
        self.call("cuMemPoolSetAttribute", pool, _POOL_RELEASE_THRESHOLD, ctypes.byref(kept))
        return pool


class CudaProgram(Program):
    def __init__(self, gpu: Gpu, binary: Binary, plan: LaunchPlan) -> None:
        self.gpu = gpu
        self._modules: list[int] = []
        self.image = binary.image
        self.plan = plan
        self.number = messages.register(plan)
        self.packer = messages.packer(messages.parameter_format(plan))
        self._resident: dict[tuple[int, int], int] = {}
        self.map_words = [word for placed in plan.tensor_maps for word in tensor_maps.words_of(placed)]
        size = self.packer.size
        if plan.tensor_maps:
            size += -size % TENSOR_MAP_BYTES + TENSOR_MAP_BYTES * len(plan.tensor_maps)
        if size > MAX_PARAMETER_BYTES:
            what = "arguments and tensor maps" if plan.tensor_maps else "arguments"
            raise LaunchError(f"The {what} take {size:,} bytes, and CUDA allows {MAX_PARAMETER_BYTES:,}.")
        self._function = self._load()
        self._most_threads = self._attribute(_FUNCTION_MAX_THREADS)
        self._shared_allowed = {self._function: _SHARED_WITHOUT_ASKING}
        self._narrower: dict[int, int] = {}
        self._lock = threading.Lock()
        self.registers = self._attribute(_FUNCTION_REGISTERS)
        self.local_bytes = self._attribute(_FUNCTION_LOCAL_BYTES)

    def __del__(self) -> None:
        if self._modules and self.gpu.can_clean_up():
            messages.register_again({self.number: self.plan})
            self.gpu.dropped_modules.update(dict.fromkeys(self._modules, self.plan))

    def _attribute(self, number: int) -> int:
        return self.gpu.get("cuFuncGetAttribute", number, self._function)

    def _load(self, registers: int | None = None) -> int:
        log = ctypes.create_string_buffer(8192)
        options = {_JIT_LOG: ctypes.addressof(log), _JIT_LOG_SIZE: len(log)}
        options |= {_JIT_MAX_REGISTERS: registers} if registers else {}
        keys, values = (ctypes.c_int * len(options))(*options), (ctypes.c_uint64 * len(options))(*options.values())
        try:
            self._modules.append(module := self.gpu.get("cuModuleLoadDataEx", self.image, len(options), keys, values))
            return self.gpu.get("cuModuleGetFunction", module, self.plan.name.encode())
        except DriverError as error:
            if error.code not in (_INVALID_PTX, _PTX_TOO_NEW):
                raise
            self._expect_recent_driver()
            raise CompileError(f"The driver refused this kernel's PTX:\n{log.value.decode(errors='replace')}") from None

    def _expect_recent_driver(self) -> None:
        written = re.search(r"^\.version (\S+)", self.image.decode(errors="replace"), re.MULTILINE)
        needed, release = _FIRST_RELEASES.get(written[1] if written else "", ((0, 0), 0))
        if (present := self.gpu.driver.version) < needed:
            raise LaunchError(
                f"The NVIDIA driver is too old for this kernel, which needs CUDA {needed[0]}.{needed[1]}. It has CUDA "
                f"{present[0]}.{present[1]}. Update the driver to version {release} or later. No toolkit is needed."
            ) from None

    def function(self, threads: int, shared_bytes: int) -> int:
        """The handle to launch. If its registers would not fit this many threads, it is assembled again with fewer."""
        if threads <= self._most_threads and shared_bytes <= self._shared_allowed[self._function]:
            return self._function
        with self._lock:
            function = self._function if threads <= self._most_threads else self._with_fewer_registers(threads)
            if shared_bytes > self.shared_allowed(function):
                self.gpu.call("cuFuncSetAttribute", function, _FUNCTION_MAX_SHARED, shared_bytes)
                self._shared_allowed[function] = shared_bytes
            return function

    def shared_allowed(self, function: int) -> int:
        return self._shared_allowed.get(function, _SHARED_WITHOUT_ASKING)

    def _with_fewer_registers(self, threads: int) -> int:
        rounded = -(-threads // 128) * 128  # Registers are dealt to four warps at a time, eight to a thread.
        if rounded not in self._narrower:
            function = self._load(self.gpu.attribute(_REGISTERS) // rounded // 8 * 8)
            if (most := self.gpu.get("cuFuncGetAttribute", _FUNCTION_MAX_THREADS, function)) < threads:
                raise OutOfResources(
                    f"This kernel uses {self.registers} registers a thread, so a block can have {most} threads, "
                    f"not {threads}. Lower its `max_registers`, or use a smaller block."
                )
            self._narrower[rounded] = function
        return self._narrower[rounded]

    @functools.cached_property
    def offsets(self) -> ctypes.Array[ctypes.c_int64]:
        """Of each parameter, once they are packed."""
        codes = self.packer.format[1:]
        starts = (struct.calcsize(codes[: index + 1]) - struct.calcsize(code) for index, code in enumerate(codes))
        return (ctypes.c_int64 * len(codes))(*starts)

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        if (threads, shared_bytes) not in self._resident:
            function = self.function(threads, shared_bytes)
            if (size := self.plan.cluster) > 1:
                launch = ctypes.byref(LaunchConfig((size, 1, 1, threads, 1, 1, shared_bytes)))
                count = max(self.gpu.get("cuOccupancyMaxActiveClusters", function, launch), 1) * size
            else:
                each = self.gpu.get("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared_bytes)
                count = max(each, 1) * self.gpu.device.compute_units
            self._resident[threads, shared_bytes] = count
        return self._resident[threads, shared_bytes]

    most_resident_blocks = resident_blocks
