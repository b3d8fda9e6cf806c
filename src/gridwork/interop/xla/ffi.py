"""The structs of XLA's foreign function interface, from `xla/ffi/api/c_api.h`, as far as the handler reads them.

Every field is taken as a word, so one of 32 bits has padding or its neighbour above it. `a__b` is C's `a.b`.
A number stands for a field that is not used, since releases rename some.
"""

from __future__ import annotations

import ctypes

MAJOR, MINOR = 0, 3
EXTENSION_METADATA = 1
CANCELLED, INTERNAL = 1, 13


def _words(names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Metadata_Extension(ctypes.Structure):
    _fields_ = _words("extension_base__struct_size extension_base__type extension_base__next metadata")


class Metadata(ctypes.Structure):
    _fields_ = _words(
        "struct_size api_version__struct_size api_version__extension_start api_version__major_version traits"
    )


class CallFrame(ctypes.Structure):
    _fields_ = _words(
        """struct_size extension_start api ctx stage
        args__struct_size args__extension_start args__size args__types args__args
        rets__struct_size rets__extension_start rets__size rets__types rets__rets
        attrs__struct_size attrs__extension_start attrs__size attrs__types attrs__names attrs__attrs"""
    )


class Buffer(ctypes.Structure):
    _fields_ = _words("struct_size extension_start dtype data")


class Scalar(ctypes.Structure):
    _fields_ = _words("dtype value")


class Error_Create_Args(ctypes.Structure):
    _fields_ = _words("struct_size extension_start message errc")


class Stream_Get_Args(ctypes.Structure):
    _fields_ = _words("struct_size extension_start ctx stream")


class DeviceOrdinal_Get_Args(ctypes.Structure):
    _fields_ = _words("struct_size extension_start ctx device_ordinal")


class Api(ctypes.Structure):
    _fields_ = _words(
        """struct_size extension_start
        api_version__struct_size api_version__extension_start api_version__major_version internal_api
        XLA_FFI_Error_Create 1 2 3 XLA_FFI_Stream_Get 5 6 7 8 9 10 11 12 13 14 15 16 XLA_FFI_DeviceOrdinal_Get"""
    )
