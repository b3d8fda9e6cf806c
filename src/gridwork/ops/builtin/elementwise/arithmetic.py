"""Arithmetic on tensors on the host. Each element gets what the same expression gives in a kernel."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import DType, bool_, f32, f64, find_dtype
from gridwork.core.errors import CompileError, LaunchError, also_builtin
from gridwork.core.layout import views
from gridwork.core.locking import compiler_lock_and_stack
from gridwork.core.promotion import NumberType, promote, settle, type_of_constant
from gridwork.core.target import Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.guards import can_change
from gridwork.frontend.session import Session, activate
from gridwork.ir.nodes import Function
from gridwork.jit.arguments import Variable, current_value
from gridwork.jit.launch import placement
from gridwork.lang.tensors import expressions as tensor_expressions
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import launch as elementwise
from gridwork.ops.builtin.elementwise.kernels import WRAPPING
from gridwork.runtime import arrays, recording
from gridwork.runtime.device import Queue
from gridwork.targets import parse_target

COMPILED_EXPONENTS = (-1, 0.5, 2, 3)  # They need no `pow`.


def apply(function: Any, operands: tuple[Any, ...], out: Any = None) -> Any:
    """`function` of each element, with broadcasting."""
    if all(isinstance(current_value(value), numbers.Number) for value in operands):
        operands = transfers.from_host_data(current_value(operands[0])), *operands[1:]
    if recorder := recording.recorder():
        return recorder.apply(function, operands, out)
    if is_users(function) and (planner := recording.planner()):
        planner.has_users_code = True
    function, operands = with_exponent_compiled_in(function, operands)
    values, dtype, shape, queue, destination = check(function, operands, out)
    result = transfers.allocate(queue, dtype, shape) if destination is None or destination._parts else destination
    sources = [transfers.readable(queue, value, result) if isinstance(value, Tensor) else value for value in values]
    elementwise.launch(queue, function, result, sources)
    if destination is not None and destination is not result:
        transfers.copy(destination, result)
    return result if out is None else out


def is_users(function: Any) -> bool:
    """Whether what this function does may change from one call to the next."""
    return can_change(function)


class Work(NamedTuple):
    values: list[Any]
    dtype: DType
    shape: tuple[int, ...]
    queue: Queue
    destination: Tensor | None


def with_exponent_compiled_in(function: Any, operands: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    exponent = current_value(operands[-1])
    if function is operator.pow and type(exponent) in (int, float) and exponent in COMPILED_EXPONENTS:
        return _power(exponent), operands[:1]
    return function, operands


def check(function: Any, operands: tuple[Any, ...], out: Any) -> Work:
    values = [_as_operand(operand) for operand in operands]
    tensors = [value for value in values if isinstance(value, Tensor)]
    values = [typed_if_it_fits(value, [tensor.dtype for tensor in tensors]) for value in values]
    destination = None if out is None else arrays.view_of(out, "`out`")
    queue = queue_for(tensors if destination is None else [destination, *tensors])
    # A user's function may read a global that has changed since.
    find_type = _result_type.__wrapped__ if is_users(function) else _result_type
    default_float = f64 if any(item.dtype.real is f64 for item in tensors) else f32
    dtype = find_type(function, tuple(map(_type_of, values)), default_float, "f64" in queue.device.features)
    for value in map(current_value, values) if function in WRAPPING else ():
        if isinstance(value, int):
            dtype.holding(value)
    shapes = [tensor.shape for tensor in tensors]
    shape = views.broadcast_shape(shapes) if destination is None else destination.shape
    message = f"Tensors of shapes {' and '.join(map(str, shapes))} cannot be broadcast to {shape}."
    for tensor in tensors:
        tensor._required(tensor.ndim <= len(shape), message)._broadcast(shape, message)

    if destination is not None:
        expect_writable(destination, dtype)
    return Work(values, dtype, shape, queue, destination)


@functools.lru_cache(typed=True)
def _power(exponent: Any) -> Any:
    def power(base: Any) -> Any:
        return base**exponent

    power.exponent = exponent  # type: ignore[attr-defined]
    return power


def _as_operand(value: Any) -> Any:
    if isinstance(value, int | float | complex | Variable) or (
        isinstance(value, np.generic) and find_dtype(value.dtype)
    ):
        return value
    tensor = transfers.from_host_data(value)
    if tensor.dtype.kind == "V":
        raise also_builtin(TypeError, f"There is no arithmetic on a tensor of {tensor.dtype}. Pick a field.")
    return tensor


def typed_if_it_fits(value: Any, met: Sequence[DType]) -> Any:
    """A kernel cannot see the size of an int that is passed to it, and so would widen `x // 2` to 64 bits."""
    dtype = functools.reduce(promote, met, bool_)
    number = current_value(value)
    if not (type(number) is int and dtype.is_integer and dtype.min <= number <= dtype.max):
        return value
    return Variable(value.given, value.slot, dtype(number)) if type(value) is Variable else dtype(number)


def _type_of(value: Any) -> NumberType:
    value = current_value(value)
    if isinstance(value, int | float | complex):
        return type_of_constant(value)._replace(span=None)
    return NumberType(find_dtype(value.dtype))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _result_type(function: Any, types: tuple[NumberType, ...], default_float: DType, has_f64: bool) -> DType:
    """A float that comes from integers is `f64` if `f32` cannot hold them."""
    session = Session(Function("result_type"), parse_target("cpu"), Options(), default_float)
    try:
        with compiler_lock_and_stack(), activate(session):
            result = tensor_expressions.result_type(function, *map(tensor_expressions.unknown_number, types))
    except CompileError as error:
        raise also_builtin(TypeError, error.message) from None
    has_wide_integer = any(type.dtype.is_integer and type.dtype.bits >= 32 and not type.weak for type in types)
    return settle(result, f64 if result.adaptive and has_wide_integer and has_f64 else default_float)


def is_broadcast(tensor: Tensor) -> bool:
    """Whether several of its elements are one in memory."""
    if tensor._parts or not tensor.size:
        return False
    return any(extent > 1 and not step for extent, step in zip(tensor.shape, tensor.strides, strict=True))


def expect_writable(destination: Tensor, dtype: DType | None = None) -> None:
    if not destination._storage.writable:
        raise LaunchError("The destination is read-only.")
    if is_broadcast(destination):
        raise LaunchError("The destination is broadcast, so several results would go to one element.")
    try:
        if dtype is not None:
            tensor_expressions.expect_storable(dtype, destination.dtype)
    except TypeError as error:
        raise also_builtin(TypeError, str(error)) from None


def queue_for(tensors: list[Tensor]) -> Queue:
    memories = [tensor._storage for tensor in tensors]
    on_device = [memory.queue for memory in memories if not memory.on_host]
    for queue in on_device:
        if queue.device is not on_device[0].device:
            raise LaunchError(
                f"These tensors are on {on_device[0].device.id} and {queue.device.id}. Copy one with `.to(ctx)`."
            )
    return next(
        (queue for queue in (*on_device, *(item.queue for item in memories)) if queue), placement.ambient_queue()
    ).for_work()
