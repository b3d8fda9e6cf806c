"""What a tensor's methods do on the host."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from gridwork.core import views
from gridwork.core.dtypes import c64, f32
from gridwork.core.errors import LaunchError, also_builtin
from gridwork.core.structs import Record
from gridwork.core.tensor import Tensor
from gridwork.frontend import registry
from gridwork.jit import host_arithmetic, placement, transfers
from gridwork.jit.context import DeviceContext, context_of
from gridwork.lang import tensor_assignment
from gridwork.runtime import arrays, discovery, dlpack, recording
from gridwork.runtime.cuda import borrow_current_streams, queue_for_stream
from gridwork.runtime.cuda_memory import CapturedAllocation, DeviceAllocation
from gridwork.runtime.device import Allocation
from gridwork.runtime.memory import OPERATIONS, as_ndarray


def constant(array: Any) -> Tensor:
    """A read-only copy of an array, which a kernel may capture."""
    # Over `bytes`, so that nothing can make it writable again.
    source = transfers.from_host_data(array)
    data = transfers.to_numpy(source)
    tensor = arrays.view_of(np.frombuffer(data.tobytes(), data.dtype).reshape(data.shape))
    tensor._memory.is_constant = True
    tensor._memory.owner = tensor._memory.owner, {}  # With the copies that launches make on GPUs.
    return Tensor._make(tensor._memory, source.dtype, tensor.layout)


def array(data: Any, dtype: Any = None) -> Tensor:
    """A small tensor from nested lists: in a kernel in registers, and on the host on the current context."""
    if dtype is None and isinstance(data, list | tuple) and _has_only_python_numbers(data):
        dtype = {"f": f32, "c": c64}.get(transfers.from_host_data(data).dtype.kind)
    return context_of(placement.ambient_queue()).tensor(data, dtype)


def _has_only_python_numbers(data: Any) -> bool:
    return (
        all(map(_has_only_python_numbers, data))
        if isinstance(data, list | tuple)
        else isinstance(data, int | float | complex)
    )


registry.replaces(array)(tensor_assignment.array)


def _assign(tensor: Tensor, value: Any) -> None:
    if isinstance(value, Record):
        transfers.copy(tensor, value._element)
    elif isinstance(value, numbers.Number | np.generic):
        transfers.fill(tensor, value)
    else:
        transfers.copy(tensor, transfers.from_host_data(value, tensor.dtype))


def _item(tensor: Tensor) -> Any:
    if tensor.size != 1:
        raise also_builtin(ValueError, f"`item` needs one element, but the shape is {tensor.shape}.")
    return transfers.to_numpy(tensor).item()


def _to(tensor: Tensor, ctx: Any) -> Tensor:
    if not isinstance(ctx, DeviceContext):
        ctx = context_of(discovery.default_queue(discovery.stand_in_for(ctx)))
    return ctx.tensor(tensor)


def _lent(tensor: Tensor) -> Tensor:
    """Ready a tensor for another library, which may then read and write it at any time."""
    if recorder := recording.recorder():
        tensor = recorder.lend(tensor)
    memory = tensor._memory
    memory.fix_address()
    if isinstance(memory.owner, Allocation):
        memory.owner.is_lent = True
    return tensor


@contextlib.contextmanager
def _map_to_host(tensor: Tensor) -> Iterator[np.ndarray]:
    if tensor._memory.on_host and not tensor._parts:
        transfers.wait_for(tensor := _lent(tensor))
        tensor._memory.access(writes=True)
        yield as_ndarray(tensor)
        return
    before = transfers.to_numpy(tensor)
    array = before.copy()
    array.flags.writeable = tensor._memory.writable
    try:
        yield array
    finally:
        if tensor._memory.writable:
            recorder = recording.recorder()
            tensor = recorder.realise(tensor) if recorder else tensor
            with recording.sent_to(None):
                transfers.store_changes(tensor, before, array)


def _as_array(tensor: Tensor, dtype: Any, copy: bool | None) -> np.ndarray:
    if tensor._memory.on_host and not tensor._parts and not copy:
        transfers.wait_for(tensor := _lent(tensor))
        return np.array(as_ndarray(tensor), dtype=dtype, copy=copy)
    if copy is False:
        raise also_builtin(ValueError, f"{_why_not_numpy(tensor)} cannot be a NumPy array without a copy.")
    return np.asarray(transfers.to_numpy(tensor), dtype=dtype)


def _why_not_numpy(tensor: Tensor) -> str:
    return "A nested or swizzled tensor" if tensor._parts else f"A tensor on {tensor.ctx.device.id}"


def _dlpack_device(tensor: Tensor) -> tuple[int, int]:
    if tensor._memory.on_host:
        return dlpack.CPU, 0
    queue = tensor._memory.queue
    return queue.dlpack_type, int(queue.device.id.partition(":")[2])


def _export(tensor: Tensor, stream: Any, max_version: Any, device: Any, copy: bool | None) -> Any:
    if tensor.dtype.kind == "V" or (tensor._parts and not copy):
        raise also_builtin(BufferError, "DLPack has only numbers and strides. Export one field, or a copy.")
    original = tensor
    if device is not None and tuple(device) != _dlpack_device(tensor):
        if tuple(device) != (dlpack.CPU, 0) or copy is False:
            raise also_builtin(BufferError, f"This tensor cannot be lent to DLPack's device {tuple(device)}.")
        tensor = arrays.view_of(transfers.to_numpy(tensor))
    elif _dlpack_device(tensor)[0] not in (dlpack.CPU, dlpack.CUDA):  # Others have no addresses to lend.
        problem = f"A tensor on {tensor.ctx.device.id} cannot be lent. Copy it with `.numpy()`."
        raise also_builtin(BufferError, problem)
    elif copy:
        tensor = tensor.to(tensor.ctx)
    is_copy, tensor = tensor is not original, _lent(tensor)
    memory = tensor._memory
    if memory.on_host:
        transfers.wait_for(tensor)
    elif stream == -1:  # DLPack's way to ask for no ordering.
        memory.queue.watch()
    else:
        borrow_current_streams()
        borrower = queue_for_stream(memory.queue.gpu, stream or 0)
        borrower.follow(memory.queue)
        if isinstance(memory.owner, DeviceAllocation | CapturedAllocation) and borrower is not memory.queue:
            memory.owner.borrowers.add(borrower)
    return dlpack.lend(tensor, _dlpack_device(tensor), max_version, is_copy=is_copy)


def _repr(tensor: Tensor) -> str:
    try:
        values = np.array2string(transfers.to_numpy(tensor), separator=", ", prefix="Tensor(")
    except LaunchError:
        values = f"shape={tensor.shape}"
    return f"Tensor({values}, dtype={tensor.dtype}, device={tensor.ctx.device.id!r})"


OPERATIONS.update(
    {
        "load": lambda element: transfers.to_numpy(element)[()],
        "assign": _assign,
        "apply": host_arithmetic.apply,
        "numpy_function": host_arithmetic.numpy_function,
        "can_view_as": lambda tensor, dtype: tensor._memory.address % dtype.real.itemsize == 0,
        "flat_offset": lambda tensor, index: views.flat_offset(tensor.layout, index),
        "struct_value": lambda element: element.dtype.plain_class(*transfers.to_numpy(element)[()]),
        "ctx": DeviceContext.of,
        "numpy": transfers.to_numpy,
        "item": _item,
        "to": _to,
        "copy": lambda tensor: _to(tensor, tensor.ctx),
        "map_to_host": _map_to_host,
        "__array__": _as_array,
        "__dlpack__": _export,
        "__dlpack_device__": _dlpack_device,
        "__repr__": _repr,
    }
)
