"""Devices by name."""

from __future__ import annotations

import os
import sys
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import LaunchError
from gridwork.runtime import check, cpu, cuda_device, opencl_device
from gridwork.runtime.cuda import CudaQueue
from gridwork.runtime.device import Device, Queue
from gridwork.runtime.opencl import OpenCLQueue

_default_queues: dict[str, Queue] = {}


def devices() -> list[Device]:
    """Every device that can run kernels here, GPUs first."""
    gpus = [*(gpu.device for gpu in cuda_device.gpus()), *opencl_device.gpus()]
    return [*gpus, cpu.device(), *(found.device for found in opencl_device.processors() if found.device not in gpus)]


def has_accelerator() -> bool:
    """Whether there is a GPU to run on."""
    return bool(cuda_device.gpus() or opencl_device.gpus())


def why_no_gpu() -> str | None:
    try:
        cuda_device.find_gpu(None)
    except LaunchError as problem:
        if sys.platform == "darwin":
            return "There is no CUDA device: macOS has no NVIDIA driver. Apple's GPUs are reached through OpenCL."
        if "no NVIDIA driver" in problem.message:
            library = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
            return f"{problem} {library} cannot be loaded. A container gets it from `docker run --gpus all`."
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return str(problem) if visible is None else f"{problem} CUDA_VISIBLE_DEVICES is {visible!r}."
    return None


def why_no_opencl() -> str | None:
    try:
        opencl_device.find_processor(0)
    except LaunchError as problem:
        return str(problem)
    return None


def best_device_name() -> str:
    if chosen := settings.default_device():
        return chosen
    usable = [gpu for gpu in cuda_device.gpus() if not gpu.driver.is_inherited]
    if usable:
        return max(usable, key=lambda gpu: gpu.device.compute_units * gpu.architecture).device.id
    others = (
        [] if cuda_device.gpus() else opencl_device.gpus()
    )  # After a fork, the same GPU is no use through OpenCL either.
    return max(others, key=lambda device: device.compute_units).id if others else "cpu"


def checks_everything() -> bool:
    """With GRIDWORK_DEVICE=check, a program gets the checker whichever real device it asks for."""
    return _kind_of(settings.default_device()) == "check"


def stand_in_for(device: Any) -> Any:
    kind = device.kind if isinstance(device, Device) else _kind_of(device)
    return settings.default_device() if kind in ("cpu", "cuda", "opencl") and checks_everything() else device


def _kind_of(name: Any) -> str:
    return str(name).strip().lower().partition(":")[0]


def new_queue(device: Any) -> Queue:
    name = device.id if isinstance(device, Device) else str(device).strip().lower()
    kind, _, ordinal = name.partition(":")
    if kind == "check":
        return check.CheckQueue(check.device(ordinal))
    if kind == "cpu" and ordinal in ("", "0"):
        return cpu.CpuQueue()
    if kind == "cuda" and (not ordinal or ordinal.isdecimal()):
        return CudaQueue(cuda_device.find_gpu(int(ordinal) if ordinal else None))
    if kind == "opencl" and (not ordinal or ordinal.isdecimal()):
        return OpenCLQueue(opencl_device.find_processor(int(ordinal or 0)))
    origin = " (from GRIDWORK_DEVICE)" if device == settings.default_device() else ""
    known = ", ".join(repr(found.id) for found in devices())
    raise LaunchError(f"There is no device {device!r}{origin}. The devices here are {known}.")


def default_queue(name: str) -> Queue:
    """The queue for launches on a device that name no context."""
    return _default_queues.get(name) or _default_queues.setdefault(name, new_queue(name))
