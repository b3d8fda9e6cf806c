"""Reads each library's arrays, as `runtime/arrays.py` does in Python. `words.py` compiles it."""

from __future__ import annotations

import ctypes

from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.native import kinds
from gridwork.jit.launch.native.kinds import torch_fields
from gridwork.jit.launch.native.objects import (
    CONTENTS,
    INVALID,
    answer,
    attribute,
    integer,
    integer_attribute,
    item,
    length,
    type_of,
)
from gridwork.jit.launch.native.words import FALSE, TRUE, Address, Word, api, increment32, int32, load8, load32, stack
from gridwork.runtime import dlpack, torch_storage
from gridwork.runtime.storage import DeviceStorage
from gridwork.runtime.torch_storage import TorchStorage

MOST_AXES = 8
ON_HOST, WRITABLE, CHECKED = 1, 2, 4
# The words of an array in NumPy's C interface.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(CONTENTS, CONTENTS + 7)
_WRITEABLE = 0x400
_PROTECTING = Address(ctypes.addressof(torch_storage.protecting))
_DEVICE_TYPE, _DEVICE_ID, _NDIM, _CODE = (
    getattr(dlpack.Description, name).offset for name in ("device_type", "device_id", "ndim", "code")
)


class View(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_int64),
        ("itemsize", ctypes.c_int64),
        ("dtype", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("flags", ctypes.c_int64),
        ("traits", ctypes.c_int64),  # PyTorch's dispatch keys, which say whether a negation is pending, for one.
        ("queue", ctypes.c_int64),  # 0 for a host array, which no queue orders.
        ("torch", ctypes.c_int64),  # The tensor whose version a write raises, or 0.
        ("shape", ctypes.c_int64 * MOST_AXES),
        ("strides", ctypes.c_int64 * MOST_AXES),  # In elements.
    )


class Stream(ctypes.Structure):
    """A library's current stream on one GPU, which a call's arrays ask for only once. `key` starts as 0."""

    _fields_ = (("key", ctypes.c_int64), ("queue", ctypes.c_int64), ("torch_stream", ctypes.c_int64))


def kind_of(value: Word) -> Word:
    if type_of(value) is Tensor:
        return kinds.TENSOR
    found = api.PyDict_GetItem(kinds.by_type, type_of(value)) or answer(kinds.classify, type_of(value), 0)
    return integer(found) if found else kinds.OTHER


def read_array(array: Word, kind: Word, view: View, stream: Stream) -> Word:
    """Fill in `view`, and give whether that could be done. If not, an error may be set."""
    view.traits, view.torch, view.queue = 0, 0, 0
    if kind == kinds.TENSOR:
        return _read_tensor(array, view, stream)
    if kind == kinds.TORCH:
        return _read_torch(array, view, stream)
    if kind == kinds.NUMPY:
        return _read_numpy(array, view)
    return kind == kinds.CUPY and _read_cupy(array, view, stream)


def note_write(view: View) -> Word:
    """Tell autograd. It gives 0, with an error set, if the write is refused."""
    if view.torch:
        if _PROTECTING[0] and not answer(torch_storage.expect_unprotected, view.torch, 0):
            return 0
        if counter := _field(_field(view.torch, torch_fields.implementation), torch_fields.version_counter):
            increment32(counter + torch_fields.version)
    return 1


def reach(view: View, direction: Word) -> Word:
    """The address of its first byte, for -1, or that after its last, for 1."""
    offset = direction > 0
    for axis in range(view.rank):
        if view.strides[axis] * direction > 0:
            offset += view.strides[axis] * (view.shape[axis] - 1)
    return view.address + offset * view.itemsize


def _field(start: Word, offset: Word) -> Word:
    return (start + offset)[0]


def _read_axes(shape: Word, strides: Word, view: View) -> Word:
    """From two tuples."""
    view.rank = length(shape)
    if view.rank > MOST_AXES:
        return 0
    for axis in range(view.rank):
        view.shape[axis], view.strides[axis] = integer(item(shape, axis)), integer(item(strides, axis))
        if view.shape[axis] == INVALID or view.strides[axis] == INVALID:
            return 0
    return 1


def _copy_axes(rank: Word, shape: Word, strides: Word, view: View) -> Word:
    """From two C arrays."""
    view.rank = rank
    for axis in range(min(rank, MOST_AXES)):
        view.shape[axis], view.strides[axis] = shape[axis], strides[axis]
    return rank <= MOST_AXES


def _take_type(key: Word, view: View) -> Word:
    """Also see that the address is aligned for it."""
    found = key and (api.PyDict_GetItem(kinds.element_types, key) or answer(kinds.element_type, key, 0))
    if not found or found is None:
        return 0
    view.dtype, view.itemsize = item(found, 0), integer(item(found, 1))
    return not view.address & (integer(item(found, 2)) - 1)


def _strides_in_elements(view: View) -> Word:
    for axis in range(view.rank):
        if view.strides[axis] % view.itemsize:
            return 0
        view.strides[axis] //= view.itemsize
    return 1


def _read_tensor(tensor: Tensor, view: View, stream: Stream) -> Word:
    storage: DeviceStorage = tensor._storage
    layout: Layout = tensor.layout
    if type_of(storage) is DeviceStorage:
        view.address, view.queue = integer(storage.address), 0 if storage.queue is None else storage.queue
    elif type_of(storage) is not TorchStorage or not _read_torch_storage(storage, view, stream):
        return 0
    offset = integer(tensor._offset)
    if storage.is_loan is TRUE or storage.freed_in_order is FALSE or offset == INVALID or view.address == INVALID:
        return 0
    view.dtype, view.itemsize = tensor.dtype, integer_attribute(tensor.dtype, "itemsize")
    view.address += offset * view.itemsize
    view.flags = ON_HOST * (storage.on_host is TRUE) | WRITABLE * (storage.writable is TRUE)
    view.flags |= CHECKED * (storage.checked is TRUE)
    return _read_axes(layout.shape, layout.strides, view)


def _read_numpy(array: Word, view: View) -> Word:
    view.address, view.flags = array[_DATA], ON_HOST | CHECKED | WRITABLE * (array[_FLAGS] & _WRITEABLE != 0)
    has_axes = _copy_axes(int32(array[_RANK]), array[_SHAPE], array[_STRIDES], view)
    return has_axes and _take_type(array[_DTYPE], view) and _strides_in_elements(view)


def _read_cupy(array: Word, view: View, stream: Stream) -> Word:
    data = attribute(array, "data")
    key = data and -1 - integer_attribute(data, "device_id")
    if key != stream.key:
        queue = answer(kinds.cupy_queue, data, 0)
        stream.key, stream.queue = key, 0 if queue is None else queue
    if not stream.queue:
        return 0
    view.address, view.queue, view.flags = integer_attribute(data, "ptr"), stream.queue, WRITABLE | CHECKED
    shape, strides = api.PyObject_GetAttr(array, "shape"), api.PyObject_GetAttr(array, "strides")
    has_axes = shape and strides and _read_axes(shape, strides, view)
    api.Py_DecRef(shape)
    api.Py_DecRef(strides)
    return has_axes and _take_type(attribute(array, "dtype"), view) and _strides_in_elements(view)


def _read_torch(array: Word, view: View, stream: Stream) -> Word:
    described: dlpack.Description = stack(6)
    if not _needs_no_gradient(array, view) or int32(torch_fields.describe(array, described)) or not described.data:
        return 0
    view.address, view.flags = described.data + described.byte_offset, WRITABLE | CHECKED
    view.itemsize = load8(described + _CODE + 1) // 8
    view.dtype = kinds.by_dlpack_code[load8(described + _CODE) * 32 + view.itemsize]
    if not view.dtype or view.address & (view.itemsize - 1):
        return 0
    if not _copy_axes(load32(described + _NDIM), described.shape, described.strides, view):
        return 0
    # A storage can be made smaller than its tensors, as FSDP does to free one.
    storage = _field(_field(array, torch_fields.implementation), torch_fields.storage)
    if reach(view, 1) > _field(storage, torch_fields.data) + _field(storage, torch_fields.nbytes):
        return 0
    if load32(described + _DEVICE_TYPE) == dlpack.CPU:
        view.flags |= ON_HOST
        return 1
    view.queue = load32(described + _DEVICE_TYPE) == dlpack.CUDA and _torch_queue(
        load32(described + _DEVICE_ID), stream
    )
    if not view.queue or stream.torch_stream is None:
        return view.queue
    # It may have been made on another stream, which could reuse its memory too soon.
    return answer(attribute(type_of(array), "record_stream"), array, stream.torch_stream)


def _read_torch_storage(storage: TorchStorage, view: View, stream: Stream) -> Word:
    if _PROTECTING[0] or kind_of(storage.owner) != kinds.TORCH:
        return 0
    untyped, ordinal = integer(storage._handle), integer(storage._ordinal)
    if _field(untyped, torch_fields.nbytes) < integer(storage._end) or not _needs_no_gradient(storage.owner, view):
        return 0
    view.address = _field(untyped, torch_fields.data) + integer(storage._start)
    view.queue = ordinal >= 0 and _torch_queue(ordinal, stream)
    return ordinal < 0 or view.queue is storage._queue


def _needs_no_gradient(array: Word, view: View) -> Word:
    implementation = _field(array, torch_fields.implementation)
    view.torch, view.traits = array, _field(implementation, torch_fields.dispatch_keys)
    if not _field(implementation, torch_fields.autograd):
        return 1
    if integer_attribute(torch_fields.forward_ad, "_current_level") != -1:
        return 0
    return attribute(array, "requires_grad") is FALSE or answer(torch_fields.is_grad_enabled, 0, 0) is FALSE


def _torch_queue(ordinal: Word, stream: Stream) -> Word:
    """That of PyTorch's current stream, or 0."""
    if stream.key != ordinal + 1:
        handle = stack(1)
        if int32(torch_fields.current_stream(dlpack.CUDA, ordinal, handle)):
            return 0
        key = api.PyLong_FromLongLong(handle[0] * 256 + ordinal)
        found = key and (api.PyDict_GetItem(kinds.torch_streams, key) or answer(kinds.torch_stream, key, 0))
        api.Py_DecRef(key)
        if not found or found is None:
            return 0
        stream.key, stream.queue, stream.torch_stream = ordinal + 1, item(found, 0), item(found, 1)
    return stream.queue
