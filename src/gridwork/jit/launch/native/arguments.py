"""Checks arguments against their specs, and lists the numbers to pass, as `jit/arguments.py` does in Python."""

from __future__ import annotations

import ctypes
import functools
import sys
import types
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, bool_, f64, i64, u64
from gridwork.core.plan import LaunchPlan
from gridwork.core.target import MAX_EXTENT
from gridwork.core.tensor.annotations import Dim
from gridwork.frontend.own_attributes import ANY, is_computed_by_host, slots_of
from gridwork.jit.arguments import Arguments
from gridwork.jit.bundles import Bundle
from gridwork.jit.launch.example import Unsupported
from gridwork.jit.launch.native import arrays, kinds, library
from gridwork.jit.launch.native.expressions import cast
from gridwork.jit.launch.native.writer import NULL, Writer
from gridwork.jit.specs import NumberSpec, StaticSpec, TensorSpec, has_fixed_key
from gridwork.targets.llvm.text import Operand, word


class Reader:
    def __init__(self, code: Writer, plan: LaunchPlan, examples: Arguments) -> None:
        self.code, self.plan, self.examples = code, plan, examples
        self.values: list[Operand] = []
        self.queues: list[Operand] = []  # One for each array. It is 0 for a host array.
        self.written: list[Operand] = []  # The views of those that may be written.
        self._stream = code.array([word(0)] * (ctypes.sizeof(arrays.Stream) // 8))
        self._dims: dict[Dim, Operand] = {}

    def read(self, found: Operand, example: Any, spec: Any) -> None:
        code = self.code
        if isinstance(spec, TensorSpec):
            self._read_array(found, example, spec)
        elif isinstance(spec, NumberSpec):
            self.values.append(_read_number(code, found, example, spec))
        elif isinstance(spec, StaticSpec):
            _expect_static(code, found, example)
        elif spec.kind is Bundle:
            raise Unsupported
        elif spec.names is None:
            for item in zip(code.expect_tuple(found, example), example, spec.fields, strict=True):
                self.read(*item)
            self._expect_no_own_attributes(found, example, ())
        else:
            code.expect_type(found, type(example))
            self._expect_no_own_attributes(found, example, spec.names)
            for name, field in zip(spec.names, spec.fields, strict=True):
                self.read(code.attribute(found, name), getattr(example, name), field)

    def _expect_no_own_attributes(self, found: Operand, example: Any, passed: tuple[str, ...]) -> None:
        """Where the kernel took an attribute from the class, or found none."""
        code, own = self.code, self.examples.own_attributes
        names = sorted(
            name for owner, name in (own.wanted if own else ()) if owner is type(example) and name not in passed
        )
        kind = type(example)
        if ANY in names or any(name in slots_of(kind) or is_computed_by_host(kind, name) for name in names):
            raise Unsupported
        if names and hasattr(example, "__dict__"):
            attributes = code.attribute(found, "__dict__")
            for name in names:
                code.expect(
                    code.c_call("ptr", "PyDict_GetItem", attributes, code.constant(sys.intern(name))), "eq", NULL
                )

    def _read_array(self, found: Operand, example: Any, spec: TensorSpec) -> None:
        code, position = self.code, len(self.values)
        is_written = position in self.plan.written or position in self.plan.exposed
        view, (address, queue, shape, strides) = _read_view(code, found, example, is_written, self._stream)
        self.values.append(address)
        self.queues.append(queue)
        self.written += [view] * is_written
        for extent, rule in zip(shape, spec.shape, strict=True):
            if rule is None or (isinstance(rule, Dim) and self._dims.setdefault(rule, extent) is extent):
                code.expect_between(extent, 1, MAX_EXTENT)
                self.values.append(extent)
            else:
                code.expect(extent, "eq", self._dims[rule] if isinstance(rule, Dim) else rule)
        _expect_strides(code, shape, strides, spec)
        self.values += [stride for stride, known in zip(strides, spec.strides, strict=True) if known is None]


def _read_view(
    code: Writer, found: Operand, example: Any, is_written: bool, stream: Operand
) -> tuple[Operand, tuple[Any, ...]]:
    """An array of the same kind as the example: its `View`, and its address, queue, shape and strides."""
    kind, like = kinds.classify(type(example)), arrays.View()
    read = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
    try:
        is_read = read(library.address_of(arrays.read_array))(
            example, kind, ctypes.byref(like), ctypes.byref(arrays.Stream())
        )
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        is_read = False
    if not is_read or 0 in like.shape[: like.rank]:
        raise Unsupported
    view = code.alloca(f"[{ctypes.sizeof(like)} x i8]")

    def field(name: str, count: int = 1) -> list[Operand]:
        return code.words(code.at(view, getattr(arrays.View, name).offset), count)

    code.expect_type(found, type(example))
    code.expect(code.library(arrays.read_array, found, word(kind), view, stream), "ne", 0)
    code.constant(ctypes.cast(like.dtype, ctypes.py_object).value)
    for name in ("dtype", "rank", "traits"):
        code.expect(field(name)[0], "eq", getattr(like, name))
    flags = arrays.ON_HOST | arrays.CHECKED | arrays.WRITABLE * is_written
    code.expect(code.binary("and", field("flags")[0], word(flags)), "eq", like.flags & flags)
    code.expect(queue := field("queue")[0], "ne" if like.queue else "eq", 0)
    axes = field("shape", like.rank), field("strides", like.rank)
    return view, (field("address")[0], queue if like.queue else word(0), *axes)


def _expect_strides(code: Writer, shape: list[Operand], strides: list[Operand], spec: TensorSpec) -> None:
    """Those compiled in must be right; and where they would be, quicker code must get the launch."""
    dense = 1
    for axis in reversed(range(len(spec.shape))):
        is_dense = code.binary("or", code.test(strides[axis], "eq", dense), code.test(shape[axis], "eq", 1))
        code.expect(is_dense, "eq", int(spec.strides[axis] is not None))
        if spec.strides[axis] is None or not isinstance(extent := spec.shape[axis], int):
            break
        dense *= extent
    if len(spec.shape) > 1 and spec.strides[-1] is None:
        code.expect(strides[-2], "ne" if spec.strides[-2] is None else "eq", 1)


def _read_number(code: Writer, found: Operand, example: Any, spec: NumberSpec) -> Operand:
    dtype = spec.dtype
    if dtype.is_complex or (dtype.is_float and dtype.bits < 32) or (spec.weak and dtype is u64):
        raise Unsupported
    code.expect_type(found, type(example))
    given: DType
    if isinstance(example, bool | np.bool_):
        given, number = bool_, code.test(found, "eq", code.constant(type(example)(True)))
    elif isinstance(example, int | np.integer):
        given, number = i64, code.integer(found)
        if dtype is bool_:
            code.expect_between(number, 0, 1)
        elif dtype.is_integer and dtype is not i64:
            code.expect_between(number, dtype.min, min(dtype.max, i64.max))
    elif isinstance(example, float | np.float32):
        given, number = f64, code.c_call("double", "PyFloat_AsDouble", found)
    else:
        raise Unsupported
    return cast(code, number, given, dtype)


def _expect_static(code: Writer, found: Operand, example: Any) -> None:
    code.expect_type(found, type(example))
    if type(example) in (bool, int, str):
        code.expect_equal(found, example)
        return

    def ask_python() -> None:
        code.expect_true(code.helper(functools.partial(_compiles_as, StaticSpec(example))), found)

    if isinstance(example, types.FunctionType) and not (
        example.__closure__ or example.__defaults__ or example.__kwdefaults__
    ):
        # Its code can be replaced, as notebooks do when they reload a module.
        current = code.attribute(found, "__code__")
        code.expect_is(current, example.__code__)
    elif not has_fixed_key(example):
        ask_python()
        return
    with code.only_if(code.test(found, "ne", code.constant(example))):
        ask_python()


def _compiles_as(spec: StaticSpec, value: Any) -> bool:
    return StaticSpec(value) == spec
