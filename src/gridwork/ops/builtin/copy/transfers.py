"""Allocating, filling and copying tensors, on any devices and with any strides."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.errors import LaunchError
from gridwork.core.layout import views
from gridwork.core.layout.layout import Layout
from gridwork.core.structs import StructType, find_struct
from gridwork.core.target import Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.jit.arguments import Variable, current_value
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch import placement
from gridwork.lang.tensors.access import on_parts
from gridwork.ops.builtin.copy import kernels
from gridwork.ops.builtin.elementwise import launch as elementwise
from gridwork.runtime import arrays, discovery, recording, write_back
from gridwork.runtime.check import note_written
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import DeviceStorage, address_of, as_ndarray, byte_span
from gridwork.runtime.torch_storage import TorchStorage

copy_elements = Kernel(kernels.copy_elements, Options(checked=False))
_copy_where = Kernel(kernels.copy_where, Options(checked=False))
_BLOCK, _MOST_BLOCKS = 256, 1 << 16
_row_major = functools.lru_cache(maxsize=256, typed=True)(Layout.row_major)
_MOST_AXES = 64  # NumPy's limit.


def allocate(queue: Queue, dtype: DType, shape: tuple[int, ...], on_host: bool = False) -> Tensor:
    if recorder := recording.recorder():
        return recorder.allocate(queue, dtype, shape)
    layout = _row_major(*shape)
    size = math.prod(shape) * dtype.itemsize
    allocation = (queue.allocate_host if on_host else queue.allocate)(size)
    storage = DeviceStorage(allocation.address, allocation, queue, on_host or queue.uses_host_memory)
    if planner := recording.planner():
        planner.refuse() if on_host else planner.allocated(storage, size)
    if journal := recording.journal():
        journal.ignore(allocation)
    return Tensor._make(storage, dtype, layout)


def wait_for(tensor: Tensor) -> None:
    recording.refuse_plan()
    if recorder := recording.recorder():
        recorder.read()
    if tensor._storage.queue is not None:
        tensor._storage.queue.wait_for_results()


def from_host_data(data: Any, dtype: DType | None = None) -> Tensor:
    """A tensor over an array, or over a copy of anything that NumPy can make one of."""
    try:
        if (tensor := None if isinstance(data, np.generic) else arrays.as_tensor(data)) is not None:
            return tensor
    except LaunchError as problem:  # Converting may mend a NumPy array; if not, the error comes again below.
        if (
            hasattr(data, "__dlpack__")
            and not isinstance(data, np.ndarray)
            and not isinstance(problem, arrays.NeedsCopy)
        ):
            raise LaunchError(f"The data cannot be used: {problem}.") from None
    if _has_masked_elements(data):
        raise LaunchError(f"The data cannot be used: {arrays.MASKED}.")
    try:
        if isinstance(dtype, StructType) and not isinstance(data, np.ndarray):
            data = _as_structs(data, dtype)
        array = np.asarray(data) if dtype is None else np.asarray(dtype.within_range(data), dtype.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise LaunchError(f"This {type(data).__name__} cannot be made into an array of numbers: {error}") from None
    usable = find_struct(array.dtype)
    usable_dtype = usable.dtype if usable else array.dtype.newbyteorder("=")
    return arrays.view_of(np.array(array, dtype=usable_dtype, subok=True), "The data")


def _has_masked_elements(data: Any, depth: int = _MOST_AXES) -> bool:
    if isinstance(data, list | tuple):
        has_arrays = any(issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, data)))
        return has_arrays and depth > 0 and any(_has_masked_elements(item, depth - 1) for item in data)
    return isinstance(data, np.ndarray) and hasattr(data, "mask") and np.asarray(data.mask).tobytes().count(1) > 0


def detached(tensor: Tensor) -> Tensor:
    """The same view, for a copy that the user has asked for, which no gradient is meant to pass through."""
    if type(tensor._storage) is not TorchStorage:
        return tensor
    memory = tensor._storage.snapshot()
    return on_parts(tensor, lambda part: part._view(part.layout, memory))


def _as_structs(data: Any, dtype: StructType) -> Any:
    return [_as_structs(item, dtype) for item in data] if isinstance(data, list) else dtype(data)


def to_numpy(tensor: Tensor) -> np.ndarray:
    if recorder := recording.recorder():
        tensor = recorder.realise(tensor)
        with recording.sent_to(None):
            return to_numpy(tensor)
    result = np.empty(tensor.shape, tensor.dtype.dtype)
    if not recording.count and type(tensor._storage) is DeviceStorage and tensor._storage.queue and is_dense(tensor):
        _download(tensor, result)
        return result
    if journal := recording.journal():
        journal.ignore(result)
    copy(arrays.view_of(result), detached(tensor))
    return result


def _download(tensor: Tensor, result: np.ndarray) -> None:
    """What `copy` would do, in a tenth of the host's time. A program often waits for just one number."""
    queue = tensor._storage.queue
    if tensor._storage.on_host:
        queue.wait_for_results()
        ctypes.memmove(result.ctypes.data, address_of(tensor), result.nbytes)
    else:
        (queue := queue.for_work()).finish()
        queue.copy(result.ctypes.data, address_of(tensor), result.nbytes)
        queue.wait_for_results()


def as_element(dtype: DType, value: Any) -> Any:
    """A number of this type, or a variable that passes one."""
    if type(value) is Variable:
        return Variable(value.given, value.slot, as_element(dtype, value.value))
    if isinstance(value, complex | np.complexfloating) and not dtype.is_complex:
        raise LaunchError(f"A tensor of {dtype} cannot be filled with the complex number {value}.")
    return dtype.holding(value)


def fill(tensor: Tensor, value: Any) -> None:
    """`value` is a number or a variable."""
    dtype, queue = tensor.dtype, tensor._storage.queue
    if recorder := recording.recorder():
        return recorder.fill(tensor, value)
    if (home := _queue_for_plan(tensor)) and tensor._storage.writable and not tensor._parts and dtype.kind != "V":
        return elementwise.launch(home, dtype, tensor, [as_element(dtype, value)])
    recording.refuse_plan()
    element = np.array(as_element(dtype, current_value(value)))
    memory = tensor._storage
    if not memory.on_host and memory.writable and memory.freed_in_order and is_dense(tensor):
        memory.access(writes=True)
        recording.before_write(tensor)
        if not tensor.size or queue.fill(address_of(tensor), element.tobytes(), tensor.size):
            return
    copy(tensor, arrays.view_of(element))


def copy(destination: Tensor, source: Tensor, queue: Queue | None = None) -> None:
    """`destination[...] = source`, converting and broadcasting. It waits only if an ordinary host array is involved."""
    if not destination._storage.writable:
        raise LaunchError("The destination is read-only.")
    if not views.broadcast(Layout._trusted(source.shape, (0,) * source.ndim), destination.shape)[1]:
        raise LaunchError(f"A tensor of shape {source.shape} cannot be copied to one of shape {destination.shape}.")
    if not _can_convert(source.dtype, destination.dtype):
        raise LaunchError(f"A tensor of {source.dtype} cannot be copied to one of {destination.dtype}.")
    if recorder := recording.recorder():
        return recorder.store(destination, source)
    source._storage.access(writes=False)
    destination._storage.access(writes=True)
    recording.before_write(destination)
    note_written(destination)
    if home := _queue_for_plan(destination, source):
        if not _is_one_block(destination, source):
            return _launch_copy(home, destination, source)
        recording.planner().copy(home, destination, source, size := source.size * source.dtype.itemsize)
        if None in (destination._storage.queue, source._storage.queue):
            home.wait_for_results()
        return home.copy(address_of(destination), address_of(source), size)
    recording.refuse_plan()
    on_device = [side._storage.queue for side in (destination, source) if not side._storage.on_host]
    if not on_device:
        _copy_on_host(destination, source)
    elif on_device[0].device is not on_device[-1].device:
        copy(destination, arrays.view_of(to_numpy(source)), queue)
    else:
        queue = queue if queue is not None and queue.device is on_device[0].device else on_device[0].for_work()
        owners = {side._storage.queue for side in (destination, source)} - {None, queue}
        for owner in owners:
            queue.follow(owner)
        _copy_through(queue, destination, source)
        for owner in owners:
            owner.order_after(queue)
        if destination._storage.queue in owners:
            destination._storage.queue.inherit_faults(queue)
        if destination._storage.is_loan:  # Its owner cannot know to wait.
            queue.wait_for_results()
        elif not (destination._storage.freed_in_order and source._storage.freed_in_order):
            queue.keep_alive((destination, source))


def _queue_for_plan(*tensors: Tensor) -> Queue | None:
    """While a plan is being made, the queue whose kernels can reach all of these with no waiting."""
    queue = recording.planner() and recording.planner().queue
    return queue if queue and all(placement.is_at_home(tensor._storage, queue) for tensor in tensors) else None


def _is_one_block(destination: Tensor, source: Tensor) -> bool:
    """Whether a copy only has to move bytes."""
    is_same_kind = destination.dtype is source.dtype and destination.size == source.size
    return is_same_kind and is_dense(destination) and is_dense(source) and not overlap(destination, source)


def store_changes(tensor: Tensor, before: np.ndarray, after: np.ndarray) -> None:
    """Write the elements that differ between two copies of a device's tensor, and no others."""
    for name in after.dtype.names or ():
        store_changes(tensor[name], before[name], after[name])
    if after.dtype.names:
        return
    where = np.asarray(write_back.changed(before, after))
    if where.all():
        copy(tensor, arrays.view_of(np.asarray(after, order="C")))
    elif where.any():
        sources = (arrays.view_of(np.ascontiguousarray(array)) for array in (after, where))
        blocks = min(-(-tensor.size // _BLOCK), _MOST_BLOCKS)
        _copy_where._launch_on(tensor._storage.queue.for_work(), blocks, _BLOCK, tensor, *sources)


def _can_convert(source: DType, destination: DType) -> bool:
    if isinstance(source, StructType):
        return isinstance(destination, StructType) and source.outline == destination.outline
    return destination.is_complex or not source.is_complex


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one stretch of bytes. A field of a larger struct has its neighbours' in between."""
    is_even = not tensor._parts and (not tensor.layout.shape or tensor.layout._is_dense())
    return is_even and not getattr(tensor.dtype, "inner", None)


def _copy_on_host(destination: Tensor, source: Tensor) -> None:
    wait_for(destination)
    wait_for(source)
    wanted, given = destination.dtype, source.dtype
    to_f8 = wanted.is_float and wanted.bits == 8 and wanted is not given
    saturates = to_f8 or (wanted.is_integer and given.is_float)  # Which NumPy does not.
    if saturates or destination._parts or source._parts:
        _launch_copy(discovery.default_queue("cpu"), _as_host_array(destination), _as_host_array(source))
        return
    values = as_ndarray(_stretched(source, destination), only_to_read=True)
    with np.errstate(over="ignore"):
        np.copyto(as_ndarray(destination), values, casting="unsafe")


def _as_host_array(tensor: Tensor) -> Tensor:
    """The same view, with no queue, so that a launch waits for it."""
    memory = dataclasses.replace(tensor._storage.snapshot(), queue=None)
    return on_parts(tensor, lambda part: part._view(part.layout, memory))


def _stretched(source: Tensor, destination: Tensor) -> Tensor:
    return source._broadcast(destination.shape, "")


def _is_pinned_for(tensor: Tensor, queue: Queue) -> bool:
    return tensor._storage.queue is not None and tensor._storage.queue.device is queue.device


def _copy_through(queue: Queue, destination: Tensor, source: Tensor) -> None:
    if _is_one_block(destination, source):
        waits = not (_is_pinned_for(destination, queue) and _is_pinned_for(source, queue))
        if waits and source.size == 1 and _is_pinned_for(destination, queue):
            # The driver takes ordinary memory at once. Another library's may be pinned, and so be read later.
            source, waits = arrays.view_of(as_ndarray(source, only_to_read=True).copy()), False
        if waits:
            queue.finish()
        queue.copy(address_of(destination), address_of(source), source.size * source.dtype.itemsize)
        if waits:
            queue.wait_for_results()
    elif not _is_pinned_for(destination, queue):
        staged = allocate(queue, destination.dtype, destination.shape)
        _copy_through(queue, staged, source)
        _copy_on_host(destination, arrays.view_of(to_numpy(staged)))
    elif not _is_pinned_for(source, queue):
        staged = allocate(queue, source.dtype, source.shape)
        _copy_through(
            queue,
            staged,
            arrays.view_of(to_numpy(source) if source._parts else np.asarray(as_ndarray(source), order="C")),
        )
        _launch_copy(queue, destination, staged)
    else:
        _launch_copy(queue, destination, source)


def overlap(a: Tensor, b: Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = (
        byte_span(side._span() if isinstance(side, Mapped) else side) for side in (a, b)
    )
    return a_start < b_end and b_start < a_end


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    if a._parts or b._parts:
        return False
    return (address_of(a), a.dtype.itemsize, a.layout) == (address_of(b), b.dtype.itemsize, b.layout)


def readable(queue: Queue, source: Tensor, destination: Tensor) -> Tensor:
    """`source` broadcast to `destination`, as strided memory that writing to `destination` cannot spoil."""
    if source._parts or (overlap(destination, source) and not _is_same_view(destination, source)):
        source = copy_of(queue, source)
    return _stretched(source, destination)


def copy_of(queue: Queue, source: Tensor) -> Tensor:
    staged = allocate(queue, source.dtype, source.shape)
    copy(staged, source) if recording.recorder() else _launch_copy(queue, staged, source)
    return staged


def _launch_copy(queue: Queue, destination: Tensor, source: Tensor) -> None:
    if _is_same_view(destination, source) and destination.dtype is source.dtype:  # As at the end of `t[i] += row`.
        return
    source = _stretched(copy_of(queue, source) if overlap(destination, source) else source, destination)
    if destination._parts or source._parts or destination.dtype.kind == "V":
        blocks = min(-(-destination.size // _BLOCK), _MOST_BLOCKS)
        copy_elements._launch_on(queue, blocks, _BLOCK, destination, source)
    else:
        elementwise.launch(queue, destination.dtype, destination, [source])
