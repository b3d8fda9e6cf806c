"""Reads each library's arrays, as `runtime/arrays.py` does in Python."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.native import torch_tensors
from gridwork.jit.launch.native.writer import FAIL, Unsupported, Writer, small
from gridwork.runtime.storage import DeviceStorage
from gridwork.runtime.torch_storage import TorchStorage
from gridwork.targets.llvm.text import Operand, word

# The fields of an array in NumPy's C interface.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(object.__basicsize__, object.__basicsize__ + 56, 8)
_WRITEABLE = 0x400


class View(NamedTuple):
    address: Operand
    shape: list[Operand]
    strides: list[Operand]  # In elements.
    queue: Operand | None  # None for a host array, which no queue orders.


def read(code: Writer, found: Operand, example: Any, tensor: Tensor, is_written: bool) -> View:
    """An array like the example, which Python has viewed as `tensor`."""
    memory, kind = tensor._storage, type(example)
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if memory.is_loan or not memory.freed_in_order or not tensor.size:
        raise Unsupported
    code.expect_type(found, kind)
    if kind is Tensor:
        return _read_tensor(code, found, example, is_written)
    if kind in (np.ndarray, np.memmap):
        view = _read_numpy(code, found, example, is_written)
    elif torch and kind in (torch.Tensor, torch.nn.Parameter):
        view = View(*torch_tensors.read(code, found, example, tensor, is_written))
    elif cupy and kind is cupy.ndarray:
        view = _read_cupy(code, found, example, memory.queue)
    else:
        raise Unsupported
    alignment = tensor.dtype.real.itemsize
    code.expect(code.binary("urem", view.address, word(alignment)), "eq", 0)
    return view


def _read_tensor(code: Writer, found: Operand, example: Tensor, is_written: bool) -> View:
    code.expect_is(code.slot(found, Tensor, "dtype"), example.dtype)
    memory, layout = code.slot(found, Tensor, "_storage"), code.slot(found, Tensor, "layout")
    code.expect_type(memory, type(example._storage))
    for name in ("on_host", "checked", "freed_in_order", "is_loan", *["writable"] * is_written):
        code.expect_is(code.slot(memory, DeviceStorage, name), getattr(example._storage, name))
    shape, strides = (_integers(code, code.slot(layout, Layout, name), example.ndim) for name in ("shape", "strides"))
    offset = code.binary("mul", code.integer(code.slot(found, Tensor, "_offset")), word(example.dtype.itemsize))
    if isinstance(example._storage, TorchStorage):
        start, queue = code.attribute(memory, "address"), code.attribute(memory, "queue")
        arguments = code.constant(TorchStorage.access), memory, code.constant(is_written)
        code.before_launch.append(lambda: code.own(code.python_call(*arguments), if_null=FAIL))
    else:
        start, queue = code.slot(memory, DeviceStorage, "address"), code.slot(memory, DeviceStorage, "queue")
    address = code.binary("add", code.integer(start), offset)
    if example._storage.queue is None:
        code.expect_is(queue, None)
        return View(address, shape, strides, None)
    return View(address, shape, strides, queue)


def _integers(code: Writer, found: Operand, count: int) -> list[Operand]:
    return [code.integer(item) for item in code.expect_tuple(found, (0,) * count)]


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
    shape, strides = (code.words(code.field("ptr", found, field), example.ndim) for field in (_SHAPE, _STRIDES))
    return View(code.field("i64", found, _DATA), shape, _in_elements(code, strides, example.itemsize), None)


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
