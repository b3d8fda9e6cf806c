"""The CUDA driver's C interface, through ctypes."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from gridwork.core.errors import LaunchError

OUT_OF_MEMORY, NOT_READY = 2, 600
_FORK_ADVICE = 'Start workers with multiprocessing\'s "spawn" method, or use the CPU in them.'
_NOT_INITIALISED = 3
_TIMED_OUT = 702
_FATAL = (700, 710, 714, 715, 716, 717, 718, 719)  # A bad address or instruction, after which the context refuses work.
_MISMATCHED = 803  # The library's version is not the kernel module's.
_HANDLE, _INT, _ADDRESS = POINTER(c_void_p), POINTER(c_int), POINTER(c_uint64)
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [_INT],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [_INT],
    "cuDeviceGet": [_INT, c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [_INT, c_int, c_int],
    "cuDeviceTotalMem_v2": [POINTER(c_size_t), c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxGetCurrent": [_HANDLE],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuThreadExchangeStreamCaptureMode": [_INT],
    "cuPointerGetAttribute": [_INT, c_int, c_uint64],
    "cuModuleLoadDataEx": [_HANDLE, c_char_p, c_uint, c_void_p, c_void_p],
    "cuModuleUnload": [c_void_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuFuncGetAttribute": [_INT, c_int, c_void_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": [_INT, c_void_p, c_int, c_size_t],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuLaunchCooperativeKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p],
    "cuStreamCreate": [_HANDLE, c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamQuery": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, c_void_p],
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuStreamGetCaptureInfo_v2": [c_void_p, _INT, _ADDRESS, _HANDLE, c_void_p, c_void_p],
    "cuUserObjectCreate": [_HANDLE, c_void_p, c_void_p, c_uint, c_uint],
    "cuGraphRetainUserObject": [c_void_p, c_void_p, c_uint, c_uint],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuEventCreate": [_HANDLE, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuMemPoolCreate": [_HANDLE, c_void_p],
    "cuMemPoolSetAttribute": [c_void_p, c_int, c_void_p],
    "cuMemAllocFromPoolAsync": [_ADDRESS, c_size_t, c_void_p, c_void_p],
    "cuMemFreeAsync": [c_uint64, c_void_p],
    "cuMemAlloc_v2": [_ADDRESS, c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemHostAlloc": [_ADDRESS, c_size_t, c_uint],
    "cuMemFreeHost": [c_uint64],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuArray3DCreate_v2": [_HANDLE, c_void_p],
    "cuArrayDestroy": [c_void_p],
    "cuMemcpy3DAsync_v2": [c_void_p, c_void_p],
    "cuTexObjectCreate": [_ADDRESS, c_void_p, c_void_p, c_void_p],
    "cuTexObjectDestroy": [c_uint64],
    "cuMemsetD8Async": [c_uint64, ctypes.c_ubyte, c_size_t, c_void_p],
    "cuMemsetD16Async": [c_uint64, ctypes.c_ushort, c_size_t, c_void_p],
    "cuMemsetD32Async": [c_uint64, c_uint, c_size_t, c_void_p],
}
_SINCE_CUDA_12: dict[str, list[Any]] = {  # Only graphs, and sm_90 and later, use these.
    "cuGraphInstantiateWithFlags": [_HANDLE, c_void_p, c_uint64],
    "cuLaunchKernelEx": [c_void_p] * 4,
    "cuOccupancyMaxActiveClusters": [_INT, c_void_p, c_void_p],
    "cuTensorMapEncodeTiled": [c_void_p, c_int, c_uint, c_uint64, *[c_void_p] * 4, *[c_int] * 4],
}
_SIGNATURES |= _SINCE_CUDA_12
# While any stream is being recorded into a graph, these spoil that recording, unless the thread has asked to make them.
_UNSAFE_IN_CAPTURE = (
    *("cuMemAlloc", "cuMemFree", "cuMemHost", "cuMemPool", "cuMemcpy", "cuArray", "cuTexObject", "cuModule", "cuFunc"),
    *("cuEventQuery", "cuEventSynchronize", "cuEventElapsedTime", "cuStreamQuery", "cuStreamSynchronize"),
    *("cuCtxSynchronize", "cuGraphInstantiate", "cuGraphExecDestroy"),
)
_RELAXED_CAPTURE = 2


class LaunchConfig(ctypes.Structure):  # CUlaunchConfig
    _fields_ = (
        ("sizes", c_uint * 7),  # The grid's, the block's, and the bytes of shared memory.
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class DriverError(LaunchError):
    code = 0


def _open_library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _in_relaxed_mode(function: Callable[..., int], exchange: Any) -> Callable[..., int]:
    def call(*arguments: Any) -> int:
        mode = c_int(_RELAXED_CAPTURE)
        exchange(mode)
        try:
            return function(*arguments)
        finally:
            exchange(mode)

    return call


class Driver:
    def __init__(self) -> None:
        try:
            library = _open_library()
            names = [name for name in _SIGNATURES if name not in _SINCE_CUDA_12 or hasattr(library, name)]
            self.functions: dict[str, Any] = {name: getattr(library, name) for name in names}
        except OSError:
            raise LaunchError("no NVIDIA driver is installed") from None
        except AttributeError:
            raise LaunchError("the NVIDIA driver is older than CUDA 11.3") from None
        for name, function in self.functions.items():
            function.argtypes = _SIGNATURES[name]
            if name.startswith(_UNSAFE_IN_CAPTURE):
                self.functions[name] = _in_relaxed_mode(function, self.functions["cuThreadExchangeStreamCaptureMode"])
        self.inherited = ctypes.c_bool()  # Native launchers read it too.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self.inherited, "value", True))
        self.call("cuInit", 0)

    @property
    def is_inherited(self) -> bool:
        return self.inherited.value

    def call(self, name: str, *arguments: Any) -> None:
        if self.inherited:
            raise LaunchError(
                f"This process was forked after the GPU was opened, and CUDA does not survive a fork. {_FORK_ADVICE}"
            )
        if code := self.functions[name](*arguments):
            raise self.error(name, code)

    @property
    def version(self) -> tuple[int, int]:
        """The newest CUDA that it serves."""
        major, rest = divmod(self.get("cuDriverGetVersion"), 1000)
        return major, rest // 10

    def error(self, name: str, code: int) -> DriverError:
        text = c_char_p()
        self.functions["cuGetErrorString"](code, ctypes.byref(text))
        message = f"The CUDA driver's {name} failed: {(text.value or b'unknown').decode()} (error {code})."
        if code == _NOT_INITIALISED:
            message += f" This happens in a process forked after another library opened the GPU. {_FORK_ADVICE}"
        elif code == _MISMATCHED:
            message += " This happens after the driver has been updated, until the machine is restarted."
        elif code == _TIMED_OUT:
            message += (
                " This GPU also drives a display, so the system stops any kernel that runs for more than a few seconds "
                "(two, on Windows). The GPU cannot be used again in this process. Split the work into shorter launches."
            )
        elif code in _FATAL:
            message += (
                " An earlier kernel caused this, and the GPU cannot be used again in this process. "
                "If that kernel is unchecked, run it with checks to find the line."
            )
        error = DriverError(message)
        error.code = code
        return error

    def get(self, name: str, *arguments: Any) -> Any:
        """Call a function whose first parameter receives its result."""
        result = new_result(name)
        self.call(name, result, *arguments)
        return result.value


def new_result(name: str) -> Any:
    return _SIGNATURES[name][0]._type_()
