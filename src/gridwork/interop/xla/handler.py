"""The function that XLA calls. It wraps XLA's buffers as tensors, and makes the launch. `words.py` compiles it."""

from __future__ import annotations

import ctypes
import sys

from gridwork.core.tensor.tensor import Tensor
from gridwork.interop.xla import calls, ffi
from gridwork.interop.xla.calls import Call
from gridwork.jit.launch.native import objects
from gridwork.jit.launch.native.objects import BYTES, answer, clone, item, length, shared, type_of
from gridwork.jit.launch.native.words import Address, Word, address_of, api, increment32, int32, load32, stack
from gridwork.runtime.storage import DeviceStorage

_ENTERED, _LEFT, _IS_CLOSED = (Address(ctypes.addressof(x)) for x in (calls.entered, calls.left, calls.is_closed))
_c = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
# The first two are C23's, and much quicker.
_MODE_FUNCTIONS = (_c.fegetmode, _c.fesetmode) if hasattr(_c, "fegetmode") else (_c.fegetenv, _c.fesetenv)
_get_float_mode, _set_float_mode = map(address_of, _MODE_FUNCTIONS)
_MODE_WORDS = 8  # More than any `fenv_t`.
_usual_mode = (ctypes.c_int64 * _MODE_WORDS)()
_MODE_FUNCTIONS[0](_usual_mode)
_REQUEST_BYTES = ctypes.sizeof(ffi.Stream_Get_Args)  # The other two are as long.
_UNKNOWN = b"This program has a gridwork op that another process traced. Trace it again here."


def handle(frame: ffi.CallFrame) -> Word:
    """It gives 0, or an `XLA_FFI_Error`."""
    extension: ffi.Metadata_Extension = frame.extension_start
    if extension and int32(extension.extension_base__type) == ffi.EXTENSION_METADATA:
        metadata: ffi.Metadata = extension.metadata
        metadata.api_version__major_version, metadata.traits = ffi.MAJOR | ffi.MINOR << 32, 0
        return 0
    increment32(_ENTERED)
    error = _error(frame, ffi.CANCELLED, b"Python is exiting.") if load32(_IS_CLOSED) else _enter_python(frame)
    increment32(_LEFT)
    return error


def _enter_python(frame: Word) -> Word:
    # XLA's threads flush subnormal floats to zero, which would reach kernels, the compiler and any new thread.
    mode = stack(_MODE_WORDS)
    _get_float_mode(mode)
    _set_float_mode(_usual_mode)
    is_new_thread = not api.PyGILState_GetThisThreadState()
    before = api.PyGILState_Ensure()
    if is_new_thread:  # Never released, so that the thread keeps its state, and its scratch memory with that.
        api.PyGILState_Ensure()
    error = _run(frame)
    api.PyGILState_Release(before)
    _set_float_mode(mode)
    return error


def _run(frame: ffi.CallFrame) -> Word:
    number: ffi.Scalar = frame.attrs__attrs[0]
    call: Call = _look_up(calls.by_number, number.value[0])
    if not call:
        return _error(frame, ffi.INTERNAL, _UNKNOWN)
    if call.client is None:
        return 0 if _launch(frame, call, None) else _failure(frame, call)
    table: ffi.Api = frame.api
    stream: ffi.Stream_Get_Args = stack(4)
    device: ffi.DeviceOrdinal_Get_Args = stack(4)
    stream.struct_size, stream.extension_start, stream.ctx = _REQUEST_BYTES, 0, frame.ctx
    device.struct_size, device.extension_start, device.ctx = _REQUEST_BYTES, 0, frame.ctx
    if error := table.XLA_FFI_Stream_Get(stream) or table.XLA_FFI_DeviceOrdinal_Get(device):
        return error
    queue = _queue(call, 256 * stream.stream + int32(device.device_ordinal))
    return 0 if queue and _launch(frame, call, queue) else _failure(frame, call)


def _look_up(table: Word, number: Word) -> Word:
    key = api.PyLong_FromLongLong(number)
    found = key and api.PyDict_GetItem(table, key)
    api.Py_DecRef(key)
    return found


def _queue(call: Word, number: Word) -> Word:
    key = api.PyLong_FromLongLong(number)
    found = key and (api.PyDict_GetItem(calls.queues, key) or answer(calls.find_queue, call, key))
    api.Py_DecRef(key)
    return found


def _launch(frame: ffi.CallFrame, call: Call, queue: Word) -> Word:
    """Whether it went well. The first operands are the outputs' zeros, and XLA puts each output in its zeros' place."""
    count, buffers, is_well = length(call.arguments), 0, 1
    given = stack(count)
    # A kernel keeps no tensor, so the templates themselves will do, for one thread at a time.
    turn, call.turn = call.turn, 0
    for index in range(count):
        given[index] = item(call.arguments, index)
        if type_of(given[index]) is Tensor:
            buffer: ffi.Buffer = (frame.rets__rets if buffers < frame.rets__size else frame.args__args)[buffers]
            given[index], buffers = given[index] if turn else _copy(given[index]), buffers + 1
            is_well = is_well and given[index] and _point(given[index], buffer.data, queue)
    result = is_well and api.PyObject_Vectorcall(call.launch, given, count, 0)
    api.Py_DecRef(result)
    if turn:
        call.turn = turn
        return result
    error = stack(3)
    api.PyErr_Fetch(error, error + 8, error + 16)
    for index in range(count):
        if given[index] and type_of(given[index]) is Tensor:
            _take_back(given[index])
    api.PyErr_Restore(error[0], error[1], error[2])
    return result


def _copy(template: Tensor) -> Word:
    tensor: Tensor = clone(template)
    if not (storage := tensor and clone(template._storage)):
        api.Py_DecRef(tensor)
        return 0
    api.Py_DecRef(tensor._storage)
    tensor._storage = storage
    return tensor


def _point(tensor: Tensor, address: Word, queue: Word) -> Word:
    storage: DeviceStorage = tensor._storage
    if number := api.PyLong_FromLongLong(address):
        api.Py_DecRef(storage.address)
        api.Py_DecRef(storage.queue)
        storage.address, storage.queue = number, shared(queue)
    return number


def _take_back(tensor: Tensor) -> None:
    """If the launch has kept the tensor or a view of it, using that must be an error."""
    storage = shared(tensor._storage)
    api.Py_DecRef(tensor)
    if load32(storage) != 1:  # Its reference count.
        answer(calls.take_back, storage, 0)
    api.Py_DecRef(storage)


def _failure(frame: Word, call: Word) -> Word:
    """Turn Python's pending exception into XLA's error."""
    parts = stack(3)
    api.PyErr_Fetch(parts, parts + 8, parts + 16)
    api.PyErr_NormalizeException(parts, parts + 8, parts + 16)
    if parts[2]:
        api.PyException_SetTraceback(parts[1], parts[2])
    text = objects.call(calls.explain, call, parts[1], 0)
    api.PyErr_Clear()
    error = _error(frame, ffi.INTERNAL, text + BYTES if text else b"A gridwork op failed.")
    api.Py_DecRef(text)
    for index in range(3):
        api.Py_DecRef(parts[index])
    return error


def _error(frame: ffi.CallFrame, code: Word, message: Word) -> Word:
    table: ffi.Api = frame.api
    request: ffi.Error_Create_Args = stack(4)
    request.struct_size, request.extension_start, request.message, request.errc = _REQUEST_BYTES, 0, message, code
    return table.XLA_FFI_Error_Create(request)
