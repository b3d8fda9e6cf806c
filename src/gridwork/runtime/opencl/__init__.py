"""The OpenCL runtime, as `discovery.py` sees it."""

from gridwork.runtime.device import Device, Queue
from gridwork.runtime.opencl.devices import find_processor, gpus, processors, why_none
from gridwork.runtime.opencl.queues import OpenCLQueue

__all__ = ["all_devices", "best_gpu", "gpus", "new_queue", "why_none"]


def all_devices() -> list[Device]:
    return [found.device for found in processors()]


def best_gpu() -> Device | None:
    return max(gpus(), key=lambda device: device.compute_units, default=None)


def new_queue(ordinal: int | None) -> Queue:
    return OpenCLQueue(find_processor(ordinal or 0))
