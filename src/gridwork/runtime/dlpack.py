"""DLPack, the format in which array libraries lend each other memory."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import weakref
from typing import Any

import numpy as np

from gridwork.core import dtypes
from gridwork.core.dtypes import DType
from gridwork.core.errors import LaunchError, first_caller
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.runtime.storage import DeviceStorage, as_ndarray

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
OTHER_VENDORS = {8: "Metal", 10: "ROCm", 14: "oneAPI"}
_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_SPECIAL = {dtypes.bf16: 4, dtypes.f8e4m3: 10, dtypes.f8e5m2: 12}
CODES = {dtype: (_SPECIAL.get(dtype, _KINDS[dtype.kind]), 8 * dtype.itemsize) for dtype in dtypes.ALL}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_frozen: collections.Counter[DeviceStorage] = collections.Counter()  # How many of JAX's arrays are over each.

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Description(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class ExchangeTable(ctypes.Structure):
    """The addresses of a library's C functions."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("others", ctypes.c_void_p * 4),
        ("describe", ctypes.c_void_p),  # (array, description)
        ("current_stream", ctypes.c_void_p),  # (device's type, its number, stream)
    )


def exchange_table(kind: type) -> ExchangeTable | None:
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    table = ExchangeTable.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    return table if table.major == 1 and table.describe and table.current_stream else None


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("description", Description),
    )


def _open(capsule: Any) -> tuple[Description, _Versioned | None]:
    """Its tensor, and what surrounds that since DLPack 1."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return Description.from_address(_capsule_pointer(capsule, name)), None
    versioned = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if versioned.major != 1:
        raise LaunchError(f"it is lent in DLPack {versioned.major}, and gridwork reads DLPack 1")
    return versioned.description, versioned


def _ask(array: Any, stream: int | None) -> tuple[Any, bool]:
    """A capsule, and whether it is over the array's own memory. A producer may copy unless it is asked not to."""
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1), copy=False), True
    except (BufferError, ValueError):
        return array.__dlpack__(stream=stream, max_version=(1, 1)), False
    except TypeError:
        pass
    try:  # It is older than `copy`, and so than copying.
        return array.__dlpack__(stream=stream, max_version=(1, 1)), True
    except TypeError:
        return array.__dlpack__(stream=stream), True


def borrow(array: Any, stream: int | None) -> tuple[Any, int, DType, Layout, bool]:
    """The capsule, which must be kept, then the address, type, layout and whether writes would reach the array."""
    capsule, is_own = _ask(array, stream)
    # The capsule is left unconsumed, so dropping it gives the memory back.
    found, versioned = _open(capsule)
    dtype = _DTYPES.get((found.code, found.bits))
    if dtype is None or found.lanes != 1:
        raise LaunchError(f"its DLPack type (code {found.code}, {found.lanes} x {found.bits} bits) is unknown")
    shape = tuple(found.shape[: found.ndim]) if found.ndim else ()
    layout = Layout._trusted(shape, tuple(found.strides[: found.ndim])) if found.strides else Layout.row_major(*shape)
    is_writable = is_own and not (versioned and versioned.flags & (_READ_ONLY | _IS_COPIED))
    return capsule, (found.data or 0) + found.byte_offset, dtype, layout, is_writable


def _is_called_by_jax() -> bool:
    frame, _ = first_caller()
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("jax.")


def _freeze(memory: DeviceStorage, borrowed: np.ndarray) -> None:
    """JAX relies on its arrays never changing, so the memory is read-only for as long as JAX has it."""

    def thaw() -> None:
        _frozen[memory] -= 1
        if not _frozen[memory]:
            del _frozen[memory]
            memory.writable = True

    _frozen[memory] += 1
    memory.writable = False
    weakref.finalize(borrowed, thaw)


def lend(tensor: Tensor, device: tuple[int, int], max_version: Any, is_copy: bool) -> Any:
    """A capsule for `tensor`. NumPy makes it, since its deleter is safe in any thread and at exit."""
    stand_in = tensor if tensor.dtype.is_complex else tensor.view(tensor.dtype.unsigned)
    memory = tensor._storage
    if memory in _frozen:  # That binds only gridwork, and older consumers refuse whatever is read-only.
        stand_in = stand_in._view(stand_in.layout, dataclasses.replace(memory.snapshot(), writable=True))
    array = as_ndarray(stand_in)
    if array.flags.writeable and _is_called_by_jax():
        _freeze(memory, array)
    capsule = array.__dlpack__(**({"max_version": max_version} if max_version else {}))
    description, versioned = _open(capsule)
    description.device_type, description.device_id = device
    description.code, description.bits = CODES[tensor.dtype]
    if versioned and is_copy:
        versioned.flags |= _IS_COPIED
    return capsule
