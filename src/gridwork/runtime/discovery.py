"""Devices by name. A runtime other than the CPU's, CUDA's and the checker's is named only here."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import LaunchError
from gridwork.runtime import check, opencl
from gridwork.runtime.cpu import queues as cpu
from gridwork.runtime.cuda import devices as cuda_device
from gridwork.runtime.cuda.queues import CudaQueue
from gridwork.runtime.device import Device, Queue

# Each has `gpus()`, `all_devices()`, `new_queue(ordinal)` and `why_none()`.
_FURTHER_RUNTIMES = {"opencl": opencl}
REAL_KINDS = ("cuda", *_FURTHER_RUNTIMES, "cpu")

_default_queues: dict[str, Queue] = {}


def devices() -> list[Device]:
    """Every device that can run kernels here, GPUs first."""
    gpus = [*(gpu.device for gpu in cuda_device.gpus()), *_further_gpus()]
    further = (device for runtime in _FURTHER_RUNTIMES.values() for device in runtime.all_devices())
    return [*gpus, cpu.device(), *(device for device in further if device not in gpus)]


def _further_gpus() -> list[Device]:
    return [device for runtime in _FURTHER_RUNTIMES.values() for device in runtime.gpus()]


def has_accelerator() -> bool:
    """Whether there is a GPU to run on."""
    return bool(cuda_device.gpus() or _further_gpus())


def _why_no_cuda() -> str | None:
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


def why_some_are_missing() -> list[str]:
    """A sentence or two for each runtime that has no device."""
    return list(filter(None, [_why_no_cuda(), *(runtime.why_none() for runtime in _FURTHER_RUNTIMES.values())]))


def best_device_name() -> str:
    if chosen := settings.default_device():
        return chosen
    usable = [gpu for gpu in cuda_device.gpus() if not gpu.driver.is_inherited]
    if usable:
        return max(usable, key=lambda gpu: gpu.device.compute_units * gpu.architecture).device.id
    # After a fork, the same GPU is no use through another runtime either.
    others = [] if cuda_device.gpus() else _further_gpus()
    return max(others, key=lambda device: device.compute_units).id if others else "cpu"


def checks_everything() -> bool:
    """With GRIDWORK_DEVICE=check, a program gets the checker whichever real device it asks for."""
    return _kind_of(settings.default_device()) == "check"


def stand_in_for(device: Any) -> Any:
    kind = device.kind if isinstance(device, Device) else _kind_of(device)
    return settings.default_device() if kind in REAL_KINDS and checks_everything() else device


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
    if kind in _FURTHER_RUNTIMES and (not ordinal or ordinal.isdecimal()):
        return _FURTHER_RUNTIMES[kind].new_queue(int(ordinal or 0))
    origin = " (from GRIDWORK_DEVICE)" if device == settings.default_device() else ""
    known = ", ".join(repr(found.id) for found in devices())
    raise LaunchError(f"There is no device {device!r}{origin}. The devices here are {known}.")


def default_queue(name: str) -> Queue:
    """The queue for launches on a device that name no context."""
    return _default_queues.get(name) or _default_queues.setdefault(name, new_queue(name))


@functools.cache
def side_queue(name: str) -> Queue:
    """A queue for bookkeeping, which is never busy, and never being recorded into a CUDA graph."""
    return new_queue(name)
