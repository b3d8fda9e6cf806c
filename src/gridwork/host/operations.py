"""What a tensor's methods do on the host."""

from __future__ import annotations

import contextlib
import functools
import numbers
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, c64, f32
from gridwork.core.errors import LaunchError, also_builtin
from gridwork.core.layout import views
from gridwork.core.structs import Record
from gridwork.core.tensor.operations import Operations
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.host.context import DeviceContext, context_of
from gridwork.jit.arguments import Variable
from gridwork.jit.launch import placement
from gridwork.jit.launch.plans import Plans, ViewPlans
from gridwork.jit.launch.tables import ARRAY, OPERAND, OPTION, OUT
from gridwork.lang.tensors import assignment as tensor_assignment
from gridwork.ops import builtin
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.runtime import arrays, discovery, dlpack, recording
from gridwork.runtime.cuda.memory import CapturedAllocation, CudaLease, DeviceAllocation
from gridwork.runtime.cuda.queues import borrow_current_streams, queue_for_stream
from gridwork.runtime.pool import Allocation
from gridwork.runtime.storage import as_ndarray


def constant(array: Any) -> Tensor:
    """A read-only copy of an array, which a kernel may capture."""
    source = transfers.from_host_data(array)
    return arrays.constant(transfers.to_numpy(source), source.dtype)


def array(data: Any, dtype: Any = None) -> Tensor:
    """A small tensor from nested lists: in a kernel in registers, and on the host on the current context."""
    if dtype is None and isinstance(data, list | tuple) and _has_only_python_numbers(data):
        dtype = {"f": f32, "c": c64}.get(transfers.from_host_data(data).dtype.kind)
    return context_of(placement.ambient_queue()).tensor(data, dtype)


def _has_only_python_numbers(data: Any) -> bool:
    return (
        all(map(_has_only_python_numbers, data))
        if isinstance(data, list | tuple)
        else isinstance(data, int | float | complex)
    )


registry.replaces(array)(tensor_assignment.array)


def _store(destination: Tensor, source: Any) -> None:
    if isinstance(source, np.generic | Variable):
        transfers.fill(destination, source)
    else:
        transfers.copy(destination, transfers.from_host_data(source, destination.dtype))


def _copy(tensor: Tensor) -> Tensor:
    return _to(tensor, tensor.ctx)


_stores, _copies = Plans(_store, [OUT, OPERAND]), Plans(_copy, [ARRAY])
_casts = Plans(lambda tensor, dtype: host_arithmetic.apply(dtype, (tensor,)), [ARRAY, OPTION])


@functools.cache
def _views(method: Any) -> Plans:
    return ViewPlans(lambda tensor, args: method(tensor, *args), [ARRAY, OPTION])


def _assign(tensor: Tensor, value: Any) -> None:
    if not isinstance(value, numbers.Number | np.generic):
        _stores.call(tensor, value._element if isinstance(value, Record) else value)
    elif recording.recorder():
        transfers.fill(tensor, value)
    else:
        _stores.call(tensor, transfers.as_element(tensor.dtype, value))


class _Callers(dict[Any, Any]):
    """For an operator, a ufunc or a type: something whose `call(*operands, out)` applies it to each element."""

    def __missing__(self, function: Any) -> Any:
        from gridwork.ops.dispatch import choice, registry  # Slow to import.

        name = getattr(function, "__name__", "")
        caller: Any = types.SimpleNamespace()
        if isinstance(function, DType):
            caller.call = lambda tensor, out: _casts.call(tensor, function)
        elif getattr(operator, name, None) is function:
            op = registry.ops[builtin.load(builtin.OPERATORS.get(name, name)).name]
            special = host_arithmetic.COMPILED_EXPONENTS if function is operator.pow else ()
            caller = choice.Dispatcher(
                op, lambda *given: host_arithmetic.apply(function, given[:-1], given[-1]), special
            )
        elif name in builtin.UFUNCS and function is getattr(np, name):
            caller.call = builtin.load(name)
        else:
            caller.call = lambda *given: host_arithmetic.apply(function, given[:-1], given[-1])
        return self.setdefault(function, caller)


_callers = _Callers()


def _as_arrays(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_as_arrays, value))
    if not isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    # Writing to what may be a copy would be lost.
    array.flags.writeable = array.flags.writeable and value._storage.on_host and not value._parts
    return array


def _item(tensor: Tensor) -> Any:
    if tensor.size != 1:
        raise also_builtin(ValueError, f"`item` needs one element, but the shape is {tensor.shape}.")
    return transfers.to_numpy(tensor).item()


def _to(tensor: Tensor, ctx: Any) -> Tensor:
    if not isinstance(ctx, DeviceContext):
        ctx = context_of(discovery.default_queue(discovery.stand_in_for(ctx)))
    return ctx.tensor(tensor)


def _lent(tensor: Tensor) -> Tensor:
    """Ready a tensor for another library, which may then read and write it at any time."""
    if recorder := recording.recorder():
        tensor = recorder.lend(tensor)
    recording.refuse_plan()
    recording.before_write(tensor)
    memory = tensor._storage
    memory.fix_address()
    if isinstance(memory.owner, Allocation):
        memory.owner.is_lent = True  # type: ignore[misc]
    return tensor


@contextlib.contextmanager
def _map_to_host(tensor: Tensor) -> Iterator[np.ndarray]:
    if tensor._storage.on_host and not tensor._parts:
        transfers.wait_for(tensor := _lent(tensor))
        tensor._storage.access(writes=True)
        yield as_ndarray(tensor)
        return
    before = transfers.to_numpy(tensor)
    array = before.copy()
    array.flags.writeable = tensor._storage.writable
    try:
        yield array
    finally:
        if tensor._storage.writable:
            recorder = recording.recorder()
            tensor = recorder.realise(tensor) if recorder else tensor
            with recording.sent_to(None):
                transfers.store_changes(tensor, before, array)


def _as_array(tensor: Tensor, dtype: Any, copy: bool | None) -> np.ndarray:
    if tensor._storage.on_host and not tensor._parts and not copy:
        transfers.wait_for(tensor := _lent(tensor))
        return np.array(as_ndarray(tensor), dtype=dtype, copy=copy)
    if copy is False:
        raise also_builtin(ValueError, f"{_why_not_numpy(tensor)} cannot be a NumPy array without a copy.")
    return np.asarray(transfers.to_numpy(tensor), dtype=dtype)


def _why_not_numpy(tensor: Tensor) -> str:
    return "A nested or swizzled tensor" if tensor._parts else f"A tensor on {tensor.ctx.device.id}"


def _dlpack_device(tensor: Tensor) -> tuple[int, int]:
    if tensor._storage.on_host:
        return dlpack.CPU, 0
    queue = tensor._storage.queue
    return queue.dlpack_type, int(queue.device.id.partition(":")[2])


def _export(tensor: Tensor, stream: Any, max_version: Any, device: Any, copy: bool | None) -> Any:
    if tensor.dtype.kind == "V" or (tensor._parts and not copy):
        raise also_builtin(BufferError, "DLPack has only numbers and strides. Export one field, or a copy.")
    original = tensor
    if device is not None and tuple(device) != _dlpack_device(tensor):
        if tuple(device) != (dlpack.CPU, 0) or copy is False:
            raise also_builtin(BufferError, f"This tensor cannot be lent to DLPack's device {tuple(device)}.")
        tensor = arrays.view_of(transfers.to_numpy(tensor))
    elif _dlpack_device(tensor)[0] not in (dlpack.CPU, dlpack.CUDA):  # Others have no addresses to lend.
        problem = f"A tensor on {tensor.ctx.device.id} cannot be lent. Copy it with `.numpy()`."
        raise also_builtin(BufferError, problem)
    elif copy:
        tensor = tensor.to(tensor.ctx)
    is_copy, tensor = tensor is not original, _lent(tensor)
    memory = tensor._storage
    if memory.on_host:
        transfers.wait_for(tensor)
    elif stream == -1:  # DLPack's way to ask for no ordering.
        memory.queue.watch()
    else:
        borrow_current_streams()
        borrower = queue_for_stream(memory.queue.gpu, stream or 0)
        borrower.follow(memory.queue)
        if isinstance(memory.owner, CudaLease | DeviceAllocation | CapturedAllocation) and borrower is not memory.queue:
            memory.owner.borrowers.add(borrower)
    return dlpack.lend(tensor, _dlpack_device(tensor), max_version, is_copy=is_copy)


def _repr(tensor: Tensor) -> str:
    try:
        values = np.array2string(transfers.to_numpy(tensor), separator=", ", prefix="Tensor(")
    except LaunchError:
        values = f"shape={tensor.shape}"
    return f"Tensor({values}, dtype={tensor.dtype}, device={tensor.ctx.device.id!r})"


class HostOperations(Operations):
    item, assign = staticmethod(_item), staticmethod(_assign)
    to, describe = staticmethod(_to), staticmethod(_repr)
    as_array, map_to_host = staticmethod(_as_array), staticmethod(_map_to_host)
    dlpack, dlpack_device = staticmethod(_export), staticmethod(_dlpack_device)
    numpy, context = staticmethod(transfers.to_numpy), staticmethod(DeviceContext.of)  # type: ignore[assignment]

    def view(self, method: Any, tensor: Tensor, args: tuple[Any, ...]) -> Tensor:
        return _views(method).call(tensor, args)

    def can_view_as(self, tensor: Tensor, dtype: DType) -> bool:
        return tensor._storage.address % dtype.real.itemsize == 0

    def flat_offset(self, tensor: Tensor, index: Any) -> Any:
        return views.flat_offset(tensor.layout, index)

    def load(self, element: Tensor) -> Any:
        if (recorder := recording.recorder()) and recorder.carries_gradient(element):
            return element.copy()  # A NumPy scalar would drop it.
        return transfers.to_numpy(element)[()]

    def load_struct(self, element: Tensor) -> Any:
        return element.dtype.as_value(self.load(element))  # type: ignore[attr-defined]

    def copy(self, tensor: Tensor) -> Tensor:
        return _copies.call(tensor)

    def apply(self, function: Any, operands: tuple[Any, ...], out: Any) -> Any:
        return _callers[function].call(*operands, out)

    def reduce(self, tensor: Tensor, name: str, axis: Any, keepdims: bool) -> Any:
        return builtin.load(name)(tensor, axis, keepdims=keepdims)

    def function(self, name: str, *args: Any, **options: Any) -> Any:
        return builtin.load(name)(*args, **options)

    def gather(self, tensor: Tensor, key: Any) -> Tensor:
        """`tensor[key]`, for a key with arrays in it."""
        from gridwork.ops.builtin.gather import subscripts  # Slow to import.

        return subscripts.read(tensor, key)

    def scatter(self, tensor: Tensor, key: Any, value: Any) -> None:
        from gridwork.ops.builtin.gather import subscripts

        subscripts.write(tensor, key, value._element if isinstance(value, Record) else value)

    def matmul(self, a: Any, b: Any) -> Any:
        return builtin.load("matmul")(a, b)

    def numpy_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`where` and `clip` are ops. NumPy's other functions get arrays, unless that would drop a gradient."""
        tensor = next((item for item in args if isinstance(item, Tensor)), None)
        is_op = function in (np.where, np.clip) and len(args) == 3 and not kwargs
        if is_op and tensor is not None and all(map(tensor._accepts, args)):
            return builtin.load(function.__name__)(*args)
        if (recorder := recording.recorder()) and function.__name__ in {*builtin.NAMES, *builtin.ALIASES}:
            given = [item for arg in args for item in (arg if isinstance(arg, tuple | list) else [arg])]
            is_ours = function.__module__ in ("numpy", "numpy.fft")
            if is_ours and any(isinstance(item, Tensor) and recorder.carries_gradient(item) for item in given):
                return builtin.load(function.__name__)(*args, **kwargs)
        return function(*_as_arrays(args), **{name: _as_arrays(value) for name, value in kwargs.items()})
