"""The OpenCL runtime, as `discovery.py` sees it."""

from gridwork.runtime.device import Device, Queue
from gridwork.runtime.opencl.devices import find_processor, gpus, processors, why_none
from gridwork.runtime.opencl.queues import OpenCLQueue

__all__ = ["all_devices", "gpus", "new_queue", "why_none"]


def all_devices() -> list[Device]:
    return [found.device for found in processors()]


def new_queue(ordinal: int) -> Queue:
    return OpenCLQueue(find_processor(ordinal))
