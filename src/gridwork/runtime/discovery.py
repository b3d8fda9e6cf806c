"""Devices by name, and the table of runtimes."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gridwork.core import settings
from gridwork.core.errors import LaunchError
from gridwork.runtime import check, opencl
from gridwork.runtime.cpu import queues as cpu
from gridwork.runtime.cuda import devices as cuda_device
from gridwork.runtime.cuda.queues import CudaQueue
from gridwork.runtime.device import Device, Queue


class Runtime(NamedTuple):
    """How to find and open one kind of real device."""

    devices: Callable[[], list[Device]]
    new_queue: Callable[[int | None], Queue | None]  # By ordinal, if the name has one.
    gpus: Callable[[], list[Device]] = list  # It may be quicker than `devices`.
    best_gpu: Callable[[], Device | None] = lambda: None
    why_none: Callable[[], str | None] = lambda: None


def _cuda_gpus() -> list[Device]:
    return [gpu.device for gpu in cuda_device.gpus()]


def _best_cuda_gpu() -> Device | None:
    usable = [gpu for gpu in cuda_device.gpus() if not gpu.driver.is_inherited]
    return max(usable, key=lambda gpu: gpu.device.compute_units * gpu.architecture).device if usable else None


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


RUNTIMES = {  # The most preferred first.
    "cuda": Runtime(
        _cuda_gpus, lambda ordinal: CudaQueue(cuda_device.find_gpu(ordinal)), _cuda_gpus, _best_cuda_gpu, _why_no_cuda
    ),
    "cpu": Runtime(lambda: [cpu.device()], lambda ordinal: None if ordinal else cpu.CpuQueue()),
    "opencl": Runtime(opencl.all_devices, opencl.new_queue, opencl.gpus, opencl.best_gpu, opencl.why_none),
}
REAL_KINDS = tuple(RUNTIMES)  # The checker stands in for any of these, and is not listed as a device.

_default_queues: dict[str, Queue] = {}


def devices() -> list[Device]:
    """Every device that can run kernels here, GPUs first."""
    gpus = [device for runtime in RUNTIMES.values() for device in runtime.gpus()]
    return gpus + [device for runtime in RUNTIMES.values() for device in runtime.devices() if device not in gpus]


def has_accelerator() -> bool:
    """Whether there is a GPU to run on."""
    return any(runtime.gpus() for runtime in RUNTIMES.values())


def why_some_are_missing() -> list[str]:
    """A sentence or two for each runtime that has no device."""
    return [reason for runtime in RUNTIMES.values() if (reason := runtime.why_none())]


def best_device_name() -> str:
    if chosen := settings.default_device():
        return chosen
    # Only one runtime is asked: a GPU that it lost in a fork is no use through another either.
    best = next((runtime.best_gpu() for runtime in RUNTIMES.values() if runtime.gpus()), None)
    return best.id if best else "cpu"


def is_device_name(name: str) -> bool:
    """Whether `name` numbers a device of a kind that is here, as "cuda:0" does and "cuda:sm_89" does not."""
    kind, _, ordinal = name.partition(":")
    return kind in RUNTIMES and ordinal.isdecimal() and bool(RUNTIMES[kind].devices())


def checks_everything() -> bool:
    """Whether GRIDWORK_DEVICE=check gives a program the checker, whichever real device it asks for."""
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
    if kind in RUNTIMES and (not ordinal or ordinal.isdecimal()):
        if (queue := RUNTIMES[kind].new_queue(int(ordinal) if ordinal else None)) is not None:
            return queue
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
