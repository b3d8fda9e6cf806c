"""Calls gridwork's handler as XLA's CUDA back end would, for a machine that has no such back end."""

import ctypes
import re

from gridwork.interop.xla import ffi, handler
from gridwork.jit.launch.native import library

_errors = []


def _callback(kind, function):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(kind))(lambda request: function(request.contents) or 0)


def _pointers(structs):
    return (ctypes.c_int64 * len(structs))(*map(ctypes.addressof, structs))


def run(program, stream, outputs, inputs):
    """Run the one custom call in the text of a program, on addresses. Gives its error's message, or None."""
    callbacks = {
        "XLA_FFI_Stream_Get": _callback(ffi.Stream_Get_Args, lambda request: setattr(request, "stream", stream)),
        "XLA_FFI_DeviceOrdinal_Get": _callback(
            ffi.DeviceOrdinal_Get_Args, lambda request: setattr(request, "device_ordinal", 0)
        ),
        "XLA_FFI_Error_Create": _callback(
            ffi.Error_Create_Args, lambda request: _errors.append(ctypes.string_at(request.message).decode()) or 1
        ),
    }
    table = ffi.Api(**{name: ctypes.cast(function, ctypes.c_void_p).value for name, function in callbacks.items()})
    number = ctypes.c_int64(int(re.search(r"call = (\d+)", program)[1]))
    attribute = ffi.Scalar(value=ctypes.addressof(number))
    buffers = [ffi.Buffer(data=address) for address in (*outputs, *inputs)]
    operands, attributes = _pointers(buffers), _pointers([attribute])
    frame = ffi.CallFrame(
        api=ctypes.addressof(table),
        args__size=len(buffers),
        args__args=ctypes.addressof(operands),
        rets__size=len(outputs),
        rets__rets=ctypes.addressof(operands),
        attrs__attrs=ctypes.addressof(attributes),
    )
    handle = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(library.address_of(handler.handle))
    return _errors.pop() if handle(ctypes.byref(frame)) else None
