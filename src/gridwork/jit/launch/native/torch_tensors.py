"""Reads a PyTorch tensor, and tells autograd of a write, as `runtime/torch_storage.py` does in Python."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any, NamedTuple

from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.native.writer import FAIL, NULL, Unsupported, Writer, offset_of, pointer, small
from gridwork.runtime import dlpack, torch_storage
from gridwork.targets.llvm.text import Operand, word

_IMPLEMENTATION_BYTES, _STORAGE_BYTES, _VERSION_COUNTER_BYTES = 208, 64, 24


class _Offsets(NamedTuple):
    """Where PyTorch keeps what DLPack does not show. No call would be as quick as reading these."""

    implementation: int  # In the Python object. The next four are in the implementation.
    dispatch_keys: int
    autograd: int  # A pointer, which is null if autograd has never followed the tensor.
    version_counter: int  # A pointer, which is null for a tensor made in inference mode.
    storage: int
    version: int  # In the counter.
    data: int  # This and the next are in the storage.
    nbytes: int


def _words(array: Any) -> dict[int, int]:
    words = (ctypes.c_uint64 * (_IMPLEMENTATION_BYTES // 8)).from_address(array._cdata)
    return {8 * index: word for index, word in enumerate(words)}


def _dispatch_keys(array: Any) -> int:
    return sys.modules["torch"]._C._dispatch_keys(array).raw_repr()


def _probe(torch: Any) -> _Offsets:
    """Find each field by changing it. Anything but exactly one candidate is a ValueError."""
    plain = torch.empty(77, dtype=torch.complex64, device="cpu")
    ((implementation, keys),) = {
        (
            offset_of(probe._cdata, id(probe), type(probe).__basicsize__),
            offset_of(_dispatch_keys(probe), probe._cdata, _IMPLEMENTATION_BYTES),
        )
        for probe in (plain, plain.conj())
    }
    # Both share the storage, but only the first shares the version counter.
    detached, data = plain.detach(), plain.data
    before, shared, apart = _words(data), _words(detached), _words(plain)
    (counter,) = (at for at, word in shared.items() if word == apart[at] != before[at] and word >> 16 and not word % 8)
    data.requires_grad_()
    (autograd,) = (at for at, word in _words(data).items() if word and not before[at])

    halves = (ctypes.c_uint32 * (_VERSION_COUNTER_BYTES // 4)).from_address(shared[counter])
    old = list(halves)
    torch.autograd.graph.increment_version(plain)
    (version,) = (4 * index for index, half in enumerate(halves) if half == old[index] + 1 == plain._version)

    storage = plain.untyped_storage()
    within = (offset_of(number, storage._cdata, _STORAGE_BYTES) for number in (storage.data_ptr(), storage.nbytes()))
    storage_field = offset_of(storage._cdata, plain._cdata, _IMPLEMENTATION_BYTES)
    return _Offsets(implementation, keys, autograd, counter, storage_field, version, *within)


@functools.cache
def _offsets() -> _Offsets:
    torch = sys.modules["torch"]
    try:
        with torch.inference_mode(False):
            return _probe(torch)
    except (AttributeError, RuntimeError, ValueError):
        raise Unsupported from None


def read(
    code: Writer, found: Operand, example: Any, tensor: Tensor, is_written: bool
) -> tuple[Operand, list[Operand], list[Operand], Operand | None]:
    """The address, shape, strides and queue of a tensor like the example."""
    table, queue, offsets = dlpack.exchange_table(type(example)), tensor._storage.queue, _offsets()
    if table is None:
        raise Unsupported
    implementation = code.field("ptr", found, offsets.implementation)
    # These say whether a negation is still to be applied, for one.
    code.expect(code.field("i64", implementation, offsets.dispatch_keys), "eq", _dispatch_keys(example))
    with code.only_if(code.test(code.field("ptr", implementation, offsets.autograd), "ne", NULL)):
        _expect_no_gradient(code, found)
    if is_written:
        code.before_launch.append(functools.partial(_note_write, code, found, implementation))
    description = code.scratch("[6 x i64]")
    code.expect(code.c_call("i32", table.describe, found, description), "eq", 0)

    def field(type: str, name: str) -> Operand:
        return code.field(type, description, getattr(dlpack.Description, name).offset)

    kind, bits = dlpack.CODES[tensor.dtype]
    code.expect(field("i32", "code"), "eq", kind | bits << 8 | 1 << 16)  # With one lane.
    code.expect(field("i32", "ndim"), "eq", tensor.ndim)
    code.expect(field("ptr", "data"), "ne", NULL)
    address = code.binary("add", field("i64", "data"), field("i64", "byte_offset"))
    shape, strides = (code.words(field("ptr", name), tensor.ndim) for name in ("shape", "strides"))
    _expect_within_storage(code, implementation, address, shape, strides, tensor.dtype.itemsize)
    if queue is None:
        return address, shape, strides, None
    code.expect(field("i32", "device_id"), "eq", queue.gpu.ordinal)
    if code.is_first((table.current_stream, queue)):
        stream = code.scratch("i64")
        asked = code.c_call("i32", table.current_stream, small(dlpack.CUDA), small(queue.gpu.ordinal), stream)
        code.expect(asked, "eq", 0)
        code.expect(code.load("i64", stream), "eq", queue.handle)
    if queue.handle:
        stream_object = sys.modules["torch"].cuda.current_stream(queue.gpu.ordinal)
        code.own(code.python_call(code.constant(type(example).record_stream), found, code.helper(stream_object)))
    return address, shape, strides, code.constant(queue)


def _expect_within_storage(
    code: Writer, implementation: Operand, address: Operand, shape: list[Operand], strides: list[Operand], size: int
) -> None:
    """A storage can be made smaller than its tensors, as FSDP does to free one."""
    last = word(0)
    for extent, stride in zip(shape, strides, strict=True):
        last = code.binary("add", last, code.binary("mul", code.binary("sub", extent, word(1)), stride))
    offsets = _offsets()
    storage = code.field("ptr", implementation, offsets.storage)
    end = code.binary("add", code.field("i64", storage, offsets.data), code.field("i64", storage, offsets.nbytes))
    code.expect(code.binary("add", address, code.binary("mul", last, word(size))), "ult", end)


def _expect_no_gradient(code: Writer, found: Operand) -> None:
    torch = sys.modules["torch"]
    code.expect(code.integer(code.attribute(code.constant(torch.autograd.forward_ad), "_current_level")), "slt", 0)
    with code.only_if(code.test(code.attribute(found, "requires_grad"), "eq", code.constant(True))):
        is_enabled = code.c_call("ptr", "PyObject_CallNoArgs", code.constant(torch.is_grad_enabled))
        code.expect_is(code.own(is_enabled), False)


def _note_write(code: Writer, found: Operand, implementation: Operand) -> None:
    with code.only_if(code.test(code.load("i64", pointer(ctypes.addressof(torch_storage.protecting))), "ne", 0)):
        code.own(code.python_call(code.constant(torch_storage.expect_unprotected), found), if_null=FAIL)
    counter = code.field("ptr", implementation, _offsets().version_counter)
    with code.only_if(code.test(counter, "ne", NULL)):
        code.emit("i32", f"atomicrmw add {code.at(counter, _offsets().version)}, i32 1 monotonic")
