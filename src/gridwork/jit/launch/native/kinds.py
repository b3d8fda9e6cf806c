"""What compiled code needs to know of each type of argument. Python works it out when the type is first met."""

from __future__ import annotations

import ctypes
import functools
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gridwork.core.caches import Cache
from gridwork.core.dtypes import DType, find_dtype
from gridwork.core.structs import find_struct
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.native.words import offset_of
from gridwork.jit.launch.tables import Context, Token
from gridwork.runtime import dlpack
from gridwork.runtime.cuda import devices as cuda_devices
from gridwork.runtime.cuda.queues import queue_for_stream
from gridwork.runtime.device import Device, Queue

# Arrays come first. A `NUMBER` has its bits in the object, and one that is known by `IDENTITY` never changes.
TENSOR, NUMPY, TORCH, CUPY, INT, FLOAT, NUMBER, SEQUENCE, QUEUE, CONTEXT, IDENTITY, OTHER = range(12)
_IMPLEMENTATION_BYTES, _STORAGE_BYTES, _VERSION_COUNTER_BYTES = 208, 64, 24


class TorchFields(ctypes.Structure):
    """Where PyTorch keeps what DLPack does not show. No call would be as quick as reading these."""

    _fields_ = (
        ("implementation", ctypes.c_int64),  # In the Python object. The next four are in the implementation.
        ("dispatch_keys", ctypes.c_int64),
        ("autograd", ctypes.c_int64),  # A pointer, which is null if autograd has never followed the tensor.
        ("version_counter", ctypes.c_int64),  # A pointer, which is null for a tensor made in inference mode.
        ("storage", ctypes.c_int64),
        ("version", ctypes.c_int64),  # In the counter.
        ("data", ctypes.c_int64),  # This and the next are in the storage.
        ("nbytes", ctypes.c_int64),
        ("describe", ctypes.c_int64),  # The rest are the addresses of functions and objects.
        ("current_stream", ctypes.c_int64),
        ("forward_ad", ctypes.c_int64),
        ("is_grad_enabled", ctypes.c_int64),
    )


torch_fields = TorchFields()
by_type = Cache(1024)
element_types = Cache(1024)  # By NumPy's dtype: the `DType`, its size and its alignment.
by_dlpack_code = (ctypes.c_int64 * (256 * 32))()  # At 32 times the code, plus the size: a `DType`'s address.
for _dtype, (_code, _) in dlpack.CODES.items():
    by_dlpack_code[32 * _code + _dtype.itemsize] = id(_dtype)
# By a stream's handle and its GPU: the queue, and PyTorch's object unless it is the default.
torch_streams = Cache(256)
_FIXED = {Tensor: TENSOR, np.ndarray: NUMPY, np.memmap: NUMPY, int: INT, float: FLOAT, complex: NUMBER}
_FIXED |= {tuple: SEQUENCE, list: SEQUENCE}
_UNCHANGING = (types.NoneType, bool, np.bool_, str, type, DType, np.dtype, np.ufunc, Device, Token)


def classify(kind: type) -> int:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if kind in _FIXED:
        found = _FIXED[kind]
    elif issubclass(kind, _UNCHANGING) or (torch and kind is torch.dtype):
        found = IDENTITY
    elif issubclass(kind, np.generic):
        found = NUMBER if find_dtype(kind) and kind is np.dtype(kind).type else OTHER
    elif torch and kind in (torch.Tensor, torch.nn.Parameter):
        found = TORCH if _can_read(torch) else OTHER
    elif issubclass(kind, Context):
        found = CONTEXT
    else:
        found = QUEUE if issubclass(kind, Queue) else CUPY if cupy and kind is cupy.ndarray else OTHER
    return by_type.put(kind, found)


def element_type(key: Any) -> tuple[DType, int, int] | None:
    dtype = find_dtype(key) or find_struct(key)
    is_usable = dtype and dtype.dtype == key  # Or it is byte-swapped, say.
    return element_types.put(key, (dtype, dtype.itemsize, dtype.real.itemsize) if dtype and is_usable else None)


def torch_stream(key: int) -> tuple[Queue, Any] | None:
    torch, (handle, ordinal) = sys.modules["torch"], divmod(key, 256)
    queue = queue_for_stream(cuda_devices.find_gpu(ordinal), handle, owner=torch)
    stream = torch.cuda.current_stream(ordinal) if handle else None
    return torch_streams.put(key, None if queue.is_transient else (queue, stream))


def cupy_queue(data: Any) -> Queue | None:
    """Only on its default stream is an array freed in order."""
    ordinal = data.device_id
    return None if sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr else _default_stream(ordinal)


@functools.cache
def _default_stream(ordinal: int) -> Queue:
    return queue_for_stream(cuda_devices.find_gpu(ordinal), 0)


@functools.cache
def _can_read(torch: Any) -> bool:
    try:
        with ThreadPoolExecutor(1) as thread:  # It is in none of the caller's modes or transforms.
            offsets = thread.submit(_probe, torch).result()
        table = dlpack.exchange_table(torch.Tensor)
    except (AttributeError, RuntimeError, ValueError):
        return False
    if table:
        found = *offsets, table.describe, table.current_stream, id(torch.autograd.forward_ad), id(torch.is_grad_enabled)
        ctypes.pointer(torch_fields)[0] = TorchFields(*found)
    return bool(table)


def _words(array: Any, end: int) -> dict[int, int]:
    words = (ctypes.c_uint64 * (end // 8)).from_address(array._cdata)
    return {8 * index: word for index, word in enumerate(words)}


def _probe(torch: Any) -> tuple[int, ...]:
    """Find each field by changing it. Anything but exactly one candidate is a ValueError."""
    # There is room in the object for five axes. With fewer, the rest of it is litter that can pass for a field.
    plain = torch.empty(1, 1, 1, 7, 11, dtype=torch.complex64, device="cpu")
    ((implementation, keys),) = {
        (
            offset_of(probe._cdata, id(probe), type(probe).__basicsize__),
            offset_of(torch._C._dispatch_keys(probe).raw_repr(), probe._cdata, _IMPLEMENTATION_BYTES),
        )
        for probe in (plain, plain.conj())
    }
    # Both share the storage, but only the first shares the version counter.
    detached, data = plain.detach(), plain.data
    # The keys are the last field. What follows them is a neighbour on the heap.
    before, shared, apart = (_words(probe, keys) for probe in (data, detached, plain))
    (counter,) = (at for at, word in shared.items() if word == apart[at] != before[at] and word >> 16 and not word % 8)
    data.requires_grad_()
    (autograd,) = (at for at, word in _words(data, keys).items() if word and not before[at])

    halves = (ctypes.c_uint32 * (_VERSION_COUNTER_BYTES // 4)).from_address(shared[counter])
    old = list(halves)
    torch.autograd.graph.increment_version(plain)
    (version,) = (4 * index for index, half in enumerate(halves) if half == old[index] + 1 == plain._version)

    storage = plain.untyped_storage()
    within = (offset_of(number, storage._cdata, _STORAGE_BYTES) for number in (storage.data_ptr(), storage.nbytes()))
    storage_field = offset_of(storage._cdata, plain._cdata, _IMPLEMENTATION_BYTES)
    return implementation, keys, autograd, counter, storage_field, version, *within
