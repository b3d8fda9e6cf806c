"""A CUDA array of `f32` texels, and the texture object that samples it."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np

from gridwork.runtime.cuda.devices import Gpu
from gridwork.runtime.cuda.queues import clean_up

# The driver's numbers.
_ADDRESS_MODES = {"wrap": 0, "clamp": 1, "mirror": 2, "border": 3}
_FILTERS = {"nearest": 0, "linear": 1}
_FLOAT, _NORMALISED_COORDINATES, _ARRAY_RESOURCE = 0x20, 2, 0
_HOST_MEMORY, _ARRAY_MEMORY = 1, 3


def _fields(*groups: tuple[str, Any]) -> list[tuple[str, Any]]:
    return [(name, kind) for names, kind in groups for name in names.split()]


class _ArrayDescription(ctypes.Structure):  # CUDA_ARRAY3D_DESCRIPTOR
    _fields_ = _fields(("width height depth", c_size_t), ("format channels flags", c_uint))


class _CopyEnd(ctypes.Structure):  # Either half of CUDA_MEMCPY3D.
    _fields_ = _fields(
        ("x y z level", c_size_t),
        ("memory", c_int),
        ("host", c_void_p),
        ("device", c_uint64),
        ("array reserved", c_void_p),
        ("pitch height", c_size_t),
    )


class _Copy(ctypes.Structure):  # CUDA_MEMCPY3D
    _fields_ = _fields(("source destination", _CopyEnd), ("row_bytes height depth", c_size_t))


class _Resource(ctypes.Structure):  # CUDA_RESOURCE_DESC, whose union takes 128 bytes.
    _fields_ = _fields(("kind", c_int), ("array", c_void_p), ("rest_of_union", c_int * 30), ("flags", c_uint))


class _Sampling(ctypes.Structure):  # CUDA_TEXTURE_DESC. The rest is mipmaps and the border's colour, which are zero.
    _fields_ = _fields(("address", c_int * 3), ("filter", c_int), ("flags", c_uint), ("rest", c_int * 21))


class TextureObject:
    def __init__(self, gpu: Gpu, texels: np.ndarray, filter: str, address: str, normalised: bool) -> None:
        """`texels` is dense, and its last axis is the channels."""
        self.gpu = gpu
        *extents, channels = texels.shape
        width, height, depth = (*extents[::-1], 0, 0)[:3]  # Zero marks an axis that is absent.
        description = _ArrayDescription(width, height, depth, _FLOAT, channels, 0)
        self.array = gpu.get("cuArray3DCreate_v2", ctypes.byref(description))

        row_bytes, rows = width * channels * texels.itemsize, max(height, 1)
        source = _CopyEnd(memory=_HOST_MEMORY, host=texels.ctypes.data, pitch=row_bytes, height=rows)
        copy = _Copy(source, _CopyEnd(memory=_ARRAY_MEMORY, array=self.array), row_bytes, rows, max(depth, 1))
        gpu.call("cuMemcpy3DAsync_v2", ctypes.byref(copy), gpu.side_stream)
        gpu.call("cuStreamSynchronize", gpu.side_stream)

        modes = (c_int * 3)(*[_ADDRESS_MODES[address]] * 3)
        sampling = _Sampling(modes, _FILTERS[filter], _NORMALISED_COORDINATES * normalised)
        resource = _Resource(_ARRAY_RESOURCE, self.array)
        self.handle = gpu.get("cuTexObjectCreate", ctypes.byref(resource), ctypes.byref(sampling), None)

    def __del__(self) -> None:
        if hasattr(self, "array") and self.gpu.can_clean_up():
            clean_up(self.gpu, functools.partial(_destroy, self.gpu, self.array, getattr(self, "handle", None)))


def _destroy(gpu: Gpu, array: int, handle: int | None) -> None:
    if handle is not None:
        gpu.call("cuTexObjectDestroy", handle)
    gpu.call("cuArrayDestroy", array)
