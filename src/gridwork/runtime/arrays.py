"""Views other libraries' arrays as tensors, without copying."""

from __future__ import annotations

import ctypes
import sys
import weakref
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, find_dtype
from gridwork.core.errors import LaunchError
from gridwork.core.layout.layout import Layout
from gridwork.core.structs import find_struct
from gridwork.core.tensor.tensor import Tensor
from gridwork.runtime import discovery, dlpack
from gridwork.runtime.cuda import devices as cuda_device
from gridwork.runtime.cuda.queues import queue_for_stream
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import DeviceStorage, as_ndarray
from gridwork.runtime.torch_storage import TorchStorage

_POINTER_ORDINAL = 9
_DATA_FIELD = object.__basicsize__  # Where NumPy's C interface has an array's address. `.ctypes` is ten times slower.
MASKED = "it is a masked array, and a kernel would ignore the mask. Pass `.data` or `.filled(...)`"
_REFUSALS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)


class NeedsCopy(LaunchError):
    """A host array whose bytes a kernel cannot use as they lie."""

    def __init__(self, array: np.ndarray, memory: DeviceStorage | None = None) -> None:
        super().__init__("it is misaligned or byte-swapped")
        self.array, self.memory = array, memory


def as_tensor(array: Any) -> Tensor | None:
    """None if `array` is not an array. An error's message is a clause about "it"."""
    if isinstance(array, Tensor):
        return array
    if isinstance(array, np.ndarray):
        return _from_numpy(array)
    if isinstance(array, type):
        return None
    if (torch := sys.modules.get("torch")) and isinstance(array, getattr(torch, "Tensor", ())):
        return _from_torch(torch, array)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, getattr(cupy, "ndarray", ())):
        return _from_cupy(cupy, array)
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array)
    if hasattr(array, "__cuda_array_interface__"):
        return _from_cuda_interface(array, array.__cuda_array_interface__)
    try:
        buffer = memoryview(array)
    except TypeError:
        return _from_numpy(np.asarray(array)) if hasattr(array, "__array_interface__") else None
    except (ValueError, BufferError) as error:
        raise LaunchError(f"its buffer cannot be read ({error})") from None
    try:
        return _from_numpy(np.asarray(buffer))
    except ValueError:
        raise LaunchError(f"its buffer's format is {buffer.format!r}, which is not a type of number") from None


def _dtype_of(spec: Any) -> DType:
    try:
        dtype = find_dtype(spec) or find_struct(spec)
    except TypeError as error:
        raise LaunchError(str(error).rstrip(".").replace("The", "the", 1)) from None
    if dtype is None:
        raise LaunchError(f"its elements are {spec}, which is not a type of number that kernels have")
    return dtype


def _in_elements(address: int, dtype: DType, shape: Any, byte_strides: Any) -> Layout | None:
    """None if an element is misaligned."""
    size = dtype.itemsize
    strides = []
    is_aligned = address % dtype.real.itemsize == 0
    for axis, stride in enumerate(byte_strides):
        strides.append(stride // size)
        if stride % size and shape[axis] > 1:
            is_aligned = False
    return Layout._trusted(tuple(shape), tuple(strides)) if is_aligned or 0 in shape else None


def _from_numpy(array: np.ndarray) -> Tensor:
    if type(array) is not np.ndarray and hasattr(array, "mask"):
        raise LaunchError(MASKED)
    dtype, address = _dtype_of(array.dtype), ctypes.c_size_t.from_address(id(array) + _DATA_FIELD).value
    layout = _in_elements(address, dtype, array.shape, array.strides)
    if layout is None or array.dtype != dtype.dtype:
        raise NeedsCopy(np.asarray(array))
    lock = weakref.ref(array.base if isinstance(array.base, np.ndarray) else array)
    return Tensor._make(
        DeviceStorage(address, array, None, True, array.flags.writeable, resize_lock=lock), dtype, layout
    )


def _from_torch(torch: Any, array: Any) -> Tensor:
    if array.layout is not torch.strided or array.is_nested:
        raise LaunchError("it is a sparse or nested PyTorch tensor. Pass the dense tensors that it is made of")
    if array.is_conj() or array.is_neg():
        raise LaunchError("PyTorch has not yet applied its conjugation. Call `.resolve_conj().resolve_neg()` first")
    if array.is_cuda and torch.version.hip:  # PyTorch calls AMD's GPUs "cuda" too.
        raise _out_of_reach("ROCm")
    if array.device.type in ("mps", "xpu"):
        raise _out_of_reach(f"PyTorch's {array.device.type} device")
    if not (array.is_cuda or array.is_cpu):
        raise LaunchError(f"it is on PyTorch's {array.device.type} device, where gridwork cannot run")
    layout = Layout._trusted(tuple(array.shape), array.stride())
    try:
        has_memory = bool(array.data_ptr()) or not layout.size
        memory = TorchStorage(array, layout.size and layout.cosize * array.element_size())
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise LaunchError("it has no memory of its own, as when PyTorch traces or transforms a function")
    return _aligned(memory, _dtype_of(array.dtype), layout)


def _out_of_reach(owner: str) -> LaunchError:
    return LaunchError(
        f"it is in the memory of {owner}. gridwork reaches that GPU through OpenCL, which cannot see this memory. "
        "Copy it to the host, and from there with `ctx.tensor`"
    )


def _aligned(memory: DeviceStorage, dtype: DType, layout: Layout) -> Tensor:
    tensor = Tensor._make(memory, dtype, layout)
    if memory.address % dtype.real.itemsize and tensor.size:
        raise NeedsCopy(as_ndarray(tensor), memory) if memory.on_host else LaunchError("it is misaligned. Pass a copy")
    return tensor


def _from_cupy(cupy: Any, array: Any) -> Tensor:
    if cupy.cuda.runtime.is_hip:
        raise _out_of_reach("ROCm")
    ordinal = array.device.id
    stream = cupy.cuda.get_current_stream(ordinal)
    queue = queue_for_stream(cuda_device.find_gpu(ordinal), stream.ptr, stream)
    memory = DeviceStorage(array.data.ptr, array, queue, on_host=False, freed_in_order=not queue.handle)
    return _on_gpu(memory, array.dtype, array.shape, array.strides)


def _on_gpu(memory: DeviceStorage, spec: np.dtype[Any], shape: Any, byte_strides: Any) -> Tensor:
    dtype = _dtype_of(spec)
    strides = byte_strides or [stride * dtype.itemsize for stride in Layout.row_major(*shape).strides]
    layout = _in_elements(memory.address, dtype, shape, strides)
    if layout is None or not spec.isnative:
        raise LaunchError("it is a GPU array that is misaligned or byte-swapped. Pass a copy")
    return Tensor._make(memory, dtype, layout)


def _from_cuda_interface(array: Any, interface: dict[str, Any]) -> Tensor:
    address, read_only = interface["data"]
    if interface.get("mask") is not None:
        raise LaunchError("it has a mask, which a kernel would ignore")
    gpu = cuda_device.find_gpu(None)
    if address:
        gpu = cuda_device.find_gpu(gpu.get("cuPointerGetAttribute", _POINTER_ORDINAL, address))
    queue = queue_for_stream(gpu, interface.get("stream") or 0)
    memory = DeviceStorage(address, array, queue, on_host=False, writable=not read_only, freed_in_order=False)
    return _on_gpu(memory, np.dtype(interface["typestr"]), interface["shape"], interface.get("strides"))


def _from_dlpack(array: Any) -> Tensor:
    try:
        kind, ordinal = array.__dlpack_device__()
    except _REFUSALS as error:
        raise LaunchError(f"its library would not lend it ({error})") from error
    queue: Queue | None = None
    if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        queue = discovery.default_queue(f"cuda:{ordinal}")
    elif kind in dlpack.OTHER_VENDORS:
        raise _out_of_reach(dlpack.OTHER_VENDORS[kind])
    elif kind not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise LaunchError(f"it is on DLPack's device type {int(kind)}, where gridwork cannot run")
    try:
        capsule, address, dtype, layout, writable = dlpack.borrow(array, queue.stream if queue else None)
    except _REFUSALS as error:
        raise LaunchError(f"its library would not lend it ({error})") from error
    writable = writable and not type(array).__module__.startswith("jax")  # JAX's arrays must never change.
    memory = DeviceStorage(
        address, (array, capsule), queue, queue is None, writable, freed_in_order=False, is_loan=True
    )
    return _aligned(memory, dtype, layout)


def view_of(array: Any, what: str = "This array") -> Tensor:
    try:
        tensor = as_tensor(array)
    except LaunchError as problem:
        raise LaunchError(f"{what} cannot be used: {problem}.") from None
    if tensor is None:
        raise LaunchError(f"{what} must be a tensor or another library's array, not {type(array).__name__}.")
    return tensor


def constant(data: np.ndarray, dtype: DType) -> Tensor:
    """A copy over `bytes`, so that nothing can make it writable again."""
    tensor = view_of(np.frombuffer(data.tobytes(), data.dtype).reshape(data.shape))
    storage = tensor._storage
    storage.is_constant, storage.owner = True, (storage.owner, {})  # With the copies that launches make on GPUs.
    return Tensor._make(storage, dtype, tensor.layout)
