"""`DeviceContext`: the queue that users see."""

from __future__ import annotations

import copyreg
import functools
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, bool_, c64, f32
from gridwork.core.errors import LaunchError
from gridwork.core.layout.layout import as_shape
from gridwork.core.structs import as_dtype
from gridwork.core.target import Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch import placement
from gridwork.jit.launch.plans import Plans
from gridwork.jit.launch.tables import OPTION, Context
from gridwork.jit.specs import StaticSpec
from gridwork.ops.builtin.copy import transfers
from gridwork.runtime import arrays, discovery, recording
from gridwork.runtime.device import Device, Event, Queue


class DeviceContext(Context):
    """An ordered queue of work on one device: "cuda", "cuda:1", "opencl:0", "cpu" or "check".

    With no name it is the device in GRIDWORK_DEVICE, else the best GPU, else the CPU.
    """

    __module__ = "gridwork"

    def __init__(self, device: str | Device | None = None) -> None:
        self._queue = discovery.new_queue(
            discovery.best_device_name() if device is None else discovery.stand_in_for(device)
        )
        self._queue.context = self

    @classmethod
    def of(cls, array: Any) -> DeviceContext:
        """The queue of an array's owner: for PyTorch and CuPy, their current stream."""
        queue = None if isinstance(array, np.ndarray) else arrays.view_of(array)._storage.queue
        return context_of(queue.for_work() if queue else discovery.default_queue(discovery.stand_in_for("cpu")))

    @property
    def device(self) -> Device:
        """The device that runs this queue's work."""
        return self._queue.device

    def __enter__(self) -> DeviceContext:
        placement.current.queues.append(self._queue)
        return self

    def __exit__(self, *details: object) -> None:
        placement.current.queues.pop()

    def enqueue_function(self, function: Any, /, *args: Any, grid_dim: Any, block_dim: Any, **kwargs: Any) -> None:
        """Launch a kernel, or a plain function as one."""
        kernel = function if hasattr(function, "specializations") else _kernel_for(StaticSpec(function))
        kernel[grid_dim, block_dim, self](*args, **kwargs)

    def enqueue_create_buffer(self, dtype: Any, n: int) -> Tensor:
        """`n` uninitialised elements on the device."""
        return transfers.allocate(self._queue, _dtype(dtype), _shape((n,)))

    def enqueue_create_host_buffer(self, dtype: Any, n: int) -> Tensor:
        """`n` uninitialised elements of pinned host memory, which copies need not wait for."""
        return transfers.allocate(self._queue, _dtype(dtype), _shape((n,)), on_host=True)

    def empty(self, shape: Any, dtype: Any = None) -> Tensor:
        """A new tensor whose elements are not set. It holds `f32` by default."""
        return _allocations.call(self._queue, shape, dtype)

    def zeros(self, shape: Any, dtype: Any = None) -> Tensor:
        """A new tensor of zeros. It holds `f32` by default."""
        return self.full(shape, 0, dtype)

    def full(self, shape: Any, value: Any, dtype: Any = None) -> Tensor:
        """A new tensor with `value` in every element."""
        if dtype is None and not isinstance(value, float):
            dtype = getattr(value, "dtype", {bool: bool_, complex: c64}.get(type(value)))
        tensor = self.empty(shape, dtype)
        tensor.fill(value)
        return tensor

    def tensor(self, data: Any, dtype: Any = None) -> Tensor:
        """A dense copy of any array, or of nested lists, on this device."""
        wanted = None if dtype is None else _dtype(dtype)
        source = transfers.detached(transfers.from_host_data(data, wanted))
        has_no_data = isinstance(data, list | tuple) and not source.size
        tensor = transfers.allocate(self._queue, wanted or (f32 if has_no_data else source.dtype), source.shape)
        transfers.copy(tensor, source, self._queue)
        return tensor

    def enqueue_copy(self, dst: Any, src: Any) -> None:
        """Copy between any two arrays of one shape and type."""
        if isinstance(dst, np.ndarray) and dst.flags.writeable and not (dst.dtype.isnative and dst.flags.aligned):
            staged = np.empty(dst.shape, dst.dtype.newbyteorder("="))
            self.enqueue_copy(staged, src)
            recording.before_write(dst)
            dst[...] = staged
            return
        destination = arrays.view_of(dst, "The destination")
        source = transfers.detached(transfers.from_host_data(src, destination.dtype))
        if (destination.shape, destination.dtype) != (source.shape, source.dtype):
            raise LaunchError(
                f"A copy needs one shape and type, but the destination is {destination.dtype} {destination.shape} "
                f"and the source is {source.dtype} {source.shape}. To convert or broadcast, write `dst[...] = src`."
            )
        transfers.copy(destination, source, self._queue)

    def synchronize(self) -> None:
        """Wait for all queued work. If a kernel failed, raise its error."""
        recording.catch_up()
        self._queue.synchronize()

    def record(self) -> Event:
        """An event that passes once the work queued so far has finished."""
        recording.catch_up()
        event = self._queue.record()
        event._queue = self._queue
        return event

    def wait(self, event: Event) -> None:
        """Hold later work on this queue until `event` has passed."""
        if not isinstance(event, Event):
            raise LaunchError(f"`wait` takes an event from `ctx.record()`, not {type(event).__name__}.")
        recording.catch_up()
        self._queue.wait(event)
        if event._queue is not None:
            self._queue.inherit_faults(event._queue)

    def __reduce__(self) -> tuple[Any, ...]:
        """A queue cannot leave its process, so this gives that process's default one on the same device."""
        return _default_context, (self.device.id,)

    def __deepcopy__(self, memo: Any) -> DeviceContext:
        return self

    def __repr__(self) -> str:
        return f"DeviceContext({self.device.id!r})"


def _empty(queue: Queue, shape: Any, dtype: Any) -> Tensor:
    return transfers.allocate(queue, _dtype(f32 if dtype is None else dtype), _shape(shape))


_allocations = Plans(_empty, [OPTION] * 3)


def context_of(queue: Queue) -> DeviceContext:
    if queue.context is None:
        queue.context = object.__new__(DeviceContext)
        queue.context._queue = queue
    return queue.context


def _default_context(device: str) -> DeviceContext:
    return context_of(discovery.default_queue(device))


# An address means nothing in another process, or once its owner is gone, so a tensor is pickled and copied by value.
for _kind in (Tensor, Mapped):
    copyreg.pickle(_kind, lambda tensor: (DeviceContext.tensor, (tensor.ctx, tensor.numpy(), tensor.dtype)))


@functools.lru_cache(maxsize=256)
def _kernel_for(function: StaticSpec) -> Kernel:
    return Kernel(function.value, Options())


def _dtype(spec: Any) -> DType:
    try:
        return as_dtype(spec)
    except TypeError as error:
        raise LaunchError(str(error)) from None


def _shape(shape: Any) -> tuple[int, ...]:
    try:
        return as_shape(shape.tolist() if isinstance(shape, np.ndarray) else shape)
    except (TypeError, ValueError) as error:
        raise LaunchError(str(error)) from None
