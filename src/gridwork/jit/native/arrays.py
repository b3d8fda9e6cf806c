"""Reads each library's arrays, as `runtime/arrays.py` does in Python."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.layout import Layout
from gridwork.core.tensor import Tensor
from gridwork.jit.native.writer import NULL, Unsupported, Writer, offset_of, small
from gridwork.runtime import dlpack
from gridwork.runtime.memory import RealMemory
from gridwork.targets.llvm.text import Operand, word

# The fields of an array in NumPy's C interface.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(object.__basicsize__, object.__basicsize__ + 56, 8)
_WRITEABLE = 0x400
_TORCH_IMPLEMENTATION_BYTES = 208


class View(NamedTuple):
    address: Operand
    shape: list[Operand]
    strides: list[Operand]  # In elements.
    queue: Operand | None  # None for a host array, which no queue orders.


def read(code: Writer, found: Operand, example: Any, tensor: Tensor, is_written: bool) -> View:
    """An array like the example, which Python has viewed as `tensor`."""
    memory, kind = tensor._memory, type(example)
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if memory.is_loan or not memory.freed_in_order or not tensor.size:
        raise Unsupported
    code.expect_type(found, kind)
    if kind is Tensor:
        return _read_tensor(code, found, example, is_written)
    if kind in (np.ndarray, np.memmap):
        view = _read_numpy(code, found, example, is_written)
    elif torch and kind in (torch.Tensor, torch.nn.Parameter):
        view = _read_torch(code, found, example, tensor)
    elif cupy and kind is cupy.ndarray:
        view = _read_cupy(code, found, example, memory.queue)
    else:
        raise Unsupported
    alignment = tensor.dtype.real.itemsize
    code.expect(code.binary("urem", view.address, word(alignment)), "eq", 0)
    return view


def _read_tensor(code: Writer, found: Operand, example: Tensor, is_written: bool) -> View:
    code.expect_is(code.slot(found, Tensor, "dtype"), example.dtype)
    memory, layout = code.slot(found, Tensor, "_memory"), code.slot(found, Tensor, "layout")
    code.expect_type(memory, RealMemory)
    for name in ("on_host", "checked", "freed_in_order", "is_loan", *["writable"] * is_written):
        code.expect_is(code.slot(memory, RealMemory, name), getattr(example._memory, name))
    shape, strides = (_integers(code, code.slot(layout, Layout, name), example.ndim) for name in ("shape", "strides"))
    offset = code.binary("mul", code.integer(code.slot(found, Tensor, "_offset")), word(example.dtype.itemsize))
    address = code.binary("add", code.integer(code.slot(memory, RealMemory, "address")), offset)
    queue = code.slot(memory, RealMemory, "queue")
    if example._memory.queue is None:
        code.expect_is(queue, None)
        return View(address, shape, strides, None)
    return View(address, shape, strides, queue)


def _integers(code: Writer, found: Operand, count: int) -> list[Operand]:
    return [code.integer(item) for item in code.expect_tuple(found, (0,) * count)]


def _words(code: Writer, start: Operand, count: int) -> list[Operand]:
    return [code.field("i64", start, 8 * place) for place in range(count)]


def _in_elements(code: Writer, byte_strides: list[Operand], itemsize: int) -> list[Operand]:
    if itemsize & itemsize - 1:
        for stride in byte_strides:
            code.expect(code.binary("srem", stride, word(itemsize)), "eq", 0)
        return [code.binary("sdiv", stride, word(itemsize)) for stride in byte_strides]
    for stride in byte_strides:
        code.expect(code.binary("and", stride, word(itemsize - 1)), "eq", 0)
    return [code.binary("ashr", stride, word(itemsize.bit_length() - 1)) for stride in byte_strides]


def _read_numpy(code: Writer, found: Operand, example: np.ndarray, is_written: bool) -> View:
    dtype = code.field("ptr", found, _DTYPE)
    with code.only_if(code.test(dtype, "ne", code.constant(example.dtype))):
        code.expect_equal(dtype, example.dtype)
    code.expect(code.field("i32", found, _RANK), "eq", example.ndim)
    if is_written:
        code.expect(code.binary("and", code.field("i32", found, _FLAGS), small(_WRITEABLE)), "ne", 0)
    shape, strides = (_words(code, code.field("ptr", found, field), example.ndim) for field in (_SHAPE, _STRIDES))
    return View(code.field("i64", found, _DATA), shape, _in_elements(code, strides, example.itemsize), None)


@functools.cache
def _torch_fields() -> tuple[int, int]:
    """Where a tensor has its implementation, and where that has its dispatch keys."""
    torch = sys.modules["torch"]
    try:
        plain = torch.empty(1, dtype=torch.complex64, device="cpu")
        places = {
            (
                offset_of(probe._cdata, id(probe), type(probe).__basicsize__),
                offset_of(_dispatch_keys(probe), probe._cdata, _TORCH_IMPLEMENTATION_BYTES),
            )
            for probe in (plain, plain.conj())
        }
        (found,) = places
    except (AttributeError, RuntimeError, ValueError):
        raise Unsupported from None
    return found


def _dispatch_keys(array: Any) -> int:
    return sys.modules["torch"]._C._dispatch_keys(array).raw_repr()


def _read_torch(code: Writer, found: Operand, example: Any, tensor: Tensor) -> View:
    table, queue = dlpack.exchange_table(type(example)), tensor._memory.queue
    if table is None:
        raise Unsupported
    # DLPack does not say whether a negation is still to be applied, say. These keys do, and no call is as quick.
    implementation, keys = _torch_fields()
    code.expect(code.field("i64", code.field("ptr", found, implementation), keys), "eq", _dispatch_keys(example))
    description = code.scratch("[6 x i64]")
    code.expect(code.c_call("i32", table.describe, found, description), "eq", 0)

    def field(type: str, name: str) -> Operand:
        return code.field(type, description, getattr(dlpack.Description, name).offset)

    kind, bits = dlpack.CODES[tensor.dtype]
    code.expect(field("i32", "code"), "eq", kind | bits << 8 | 1 << 16)  # With one lane.
    code.expect(field("i32", "ndim"), "eq", tensor.ndim)
    code.expect(field("ptr", "data"), "ne", NULL)
    address = code.binary("add", field("i64", "data"), field("i64", "byte_offset"))
    shape, strides = (_words(code, field("ptr", name), tensor.ndim) for name in ("shape", "strides"))
    if queue is None:
        return View(address, shape, strides, None)
    code.expect(field("i32", "device_id"), "eq", queue.gpu.ordinal)
    if code.is_first((table.current_stream, queue)):
        stream = code.scratch("i64")
        asked = code.c_call("i32", table.current_stream, small(dlpack.CUDA), small(queue.gpu.ordinal), stream)
        code.expect(asked, "eq", 0)
        code.expect(code.load("i64", stream), "eq", queue.stream)
    if queue.stream:
        stream_object = sys.modules["torch"].cuda.current_stream(queue.gpu.ordinal)
        code.own(code.python_call(code.constant(type(example).record_stream), found, code.helper(stream_object)))
    return View(address, shape, strides, code.constant(queue))


def _read_cupy(code: Writer, found: Operand, example: Any, queue: Any) -> View:
    code.expect_equal(code.attribute(found, "dtype"), example.dtype)
    data, ordinal = code.attribute(found, "data"), queue.gpu.ordinal
    code.expect(code.integer(code.attribute(data, "device_id")), "eq", ordinal)
    if code.is_first((type(example), queue)):
        stream = code.python_call(code.constant(sys.modules["cupy"].cuda.get_current_stream), code.constant(ordinal))
        code.expect(code.integer(code.attribute(code.own(stream), "ptr")), "eq", queue.stream)
    shape, strides = (_integers(code, code.attribute(found, name), example.ndim) for name in ("shape", "strides"))
    address = code.integer(code.attribute(data, "ptr"))
    return View(address, shape, _in_elements(code, strides, example.itemsize), code.constant(queue))
