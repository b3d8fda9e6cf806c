"""Tensors inside a kernel: their memory, their bounds checks, and their elements."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.aliases import Bool, Int, Number
from gridwork.core.arithmetic import to_bits
from gridwork.core.dtypes import DType, bool_, i64, u8, u64
from gridwork.core.layout import views
from gridwork.core.layout.layout import POINT, Layout, as_tree
from gridwork.core.layout.symbolic import Symbolic, as_index, known, surely
from gridwork.core.promotion import NumberType
from gridwork.core.structs import as_dtype, number_types
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.storage import Complaint, Storage
from gridwork.core.tensor.tensor import Flat, Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.frontend import registry
from gridwork.frontend.guards import owners_of
from gridwork.frontend.registry import Composite
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import Address, NegativeLiteral, Origins, Scalar, describe, scalar, storage_of
from gridwork.ir.nodes import CONSTANT, GLOBAL, LOCAL, Value, constant, identity
from gridwork.lang.numbers.conversion import as_type, cast, expect_number, value_of
from gridwork.lang.numbers.integer_facts import computed_alike
from gridwork.lang.python.compile_time import static
from gridwork.lang.python.ranges import Sequence
from gridwork.lang.tensors import freshness, watching

MAX_CONSTANT_BYTES = 1 << 20
_MOST_UNPACKED = 16
Message = tuple[Any, ...]
_NO_ROOTS = Origins()

last_indexed = SessionVar[Tensor | None](lambda: None)  # For the message of a fault.
wholes = SessionVar[dict[Value, Tensor]](dict)  # Each argument and allocation, by its pointer.


@dataclasses.dataclass(frozen=True, eq=False)
class KernelStorage(Storage):
    address: Any  # An `Address`, or the `Registers` of a small tensor that has none.
    origins: Origins  # (name, shape as a message) for each tensor that this may be a view of.
    checked: Any  # A bool, known or not.
    valid: Any = True  # Whether the indices that led to this view were in bounds.
    roots: Origins = _NO_ROOTS  # The pointer of each argument that this may be a view of, and None for allocations.
    overwritten: Any = False  # For a view in a variable: see `references.py`.
    unreadable: Any = False

    from_end = NegativeLiteral

    def check(self, tensor: Tensor, indices: list[tuple[Any, Any, int]]) -> Storage:
        checked = self._check(tensor, indices)
        if not (indices and active().is_differentiating and _is_whole(tensor, indices)):
            return checked
        values, axes = [value_of(index, i64) for index, *_ in indices], tuple(axis for *_, axis in indices)
        mark = active().builder.pure("indexed", *values, type=bool_, axes=axes)
        return dataclasses.replace(checked, valid=checked.valid & scalar(mark))

    def _check(self, tensor: Tensor, indices: list[tuple[Any, Any, int]]) -> KernelStorage:
        if indices and active().target.interpreted:
            last_indexed.set(tensor)
            return dataclasses.replace(self, valid=self.valid & watching.in_bounds(indices))
        if self.checked is False or not indices:
            return self
        valid = self.valid
        for index, extent, _ in indices:
            valid = valid & (scalar(in_range(index, extent)) | (self.checked ^ True))
        last_indexed.set(tensor)
        return dataclasses.replace(self, valid=valid)

    def require(self, condition: Bool, message: str | Complaint) -> Storage:
        if surely(condition ^ True):
            raise ValueError(str(message))
        if surely(condition) or (self.checked is False and not active().target.interpreted):
            return self
        require(condition, message)
        return dataclasses.replace(self, valid=self.valid & condition)

    def unchecked(self) -> Storage:
        return dataclasses.replace(self, checked=False)


def _is_whole(tensor: Tensor, indices: list[tuple[Any, Any, int]]) -> bool:
    """Whether these are surely indices of the argument or the allocation itself, and not of its tiles or its `flat`."""
    address = tensor._storage.address
    whole = wholes.get().get(address.value) if isinstance(address, Address) else None
    if type(whole) is not Tensor or whole.dtype is not tensor.dtype or not surely(tensor._offset == 0):
        return False
    pairs = [*zip(whole.shape + whole.strides, tensor.shape + tensor.strides, strict=False)]
    pairs += [(extent, tensor.shape[axis] if axis < tensor.ndim else -1) for _, extent, axis in indices]
    return whole.ndim == tensor.ndim and all(identity(value_of(a, i64)) == identity(value_of(b, i64)) for a, b in pairs)


def require(condition: Bool, message: str | Complaint) -> None:
    """Note a ValueError unless `condition` holds."""
    texts, values = (
        (message.template.split("{}"), message.values) if isinstance(message, Complaint) else ([message], ())
    )
    pieces = [piece for text, value in zip(texts[:-1], values, strict=False) for piece in (text, *as_message(value))]
    site = active().add_site(ValueError, *pieces, texts[-1].rstrip("."))
    active().emit("require", [value_of(condition, bool_)], site=site)


def new_memory(address: Any, shape: tuple[Any, ...], name: str) -> KernelStorage:
    return KernelStorage(address, Origins([(name, as_message(shape))]), active().options.checked)


def new_tensor(pointer: Value, dtype: DType, layout: Layout, name: str) -> Tensor:
    if active().target.interpreted:
        watching.describe(pointer, name, dtype, layout)
    roots = Origins([None if pointer.op else pointer])
    memory = dataclasses.replace(new_memory(Address(pointer), layout._axes(), name), roots=roots)
    is_strided = layout._is_strided()
    tensor = Tensor._make(memory, dtype, layout if is_strided else POINT)
    wholes.get()[pointer] = tensor if is_strided else Mapped.over(tensor, layout)
    return wholes.get()[pointer]


def in_range(index: Any, extent: Int) -> Value:
    if isinstance(index, int) and not 0 <= index <= i64.max:
        return constant(False, bool_)
    return active().builder.pure("inrange", value_of(index, i64), value_of(extent, i64))


def as_message(value: Any) -> Message:
    """A number, a shape or a layout. What depends only on the launch's arguments is filled in if it is reported."""
    if isinstance(value := known(value), Scalar):
        return (active().slicer.expression(value.value) or "?",)
    if isinstance(value, Layout) and not value._swizzles:
        return *as_message(value.shape), ":", *as_message(value.strides)
    if not isinstance(value, tuple):
        return (str(value),)
    pieces = [piece for item in value for piece in (", ", *as_message(item))]
    return "(", *pieces[1:], ",)" if len(value) == 1 else ")"


def access(element: Tensor) -> tuple[list[Value], int]:
    """The predicate and the pointer of a write to a view of rank 0, and the site that reports its fault."""
    freshness.note_store()
    return _predicated_pointer(element._storage), _site(element._storage)


def _predicated_pointer(memory: KernelStorage) -> list[Value]:
    return [value_of(memory.valid, bool_), memory.address.value]


def _site(memory: KernelStorage) -> int:
    return 0 if memory.valid is True else active().add_site(IndexError, *_fault_message(memory))


def report_if_invalid(memory: KernelStorage) -> None:
    """Note the fault of an access that has no `load` or `store` to do so."""
    if memory.valid is not True:
        active().emit("require", [value_of(memory.valid, bool_)], site=_site(memory))


def _fault_message(memory: KernelStorage) -> Message:
    session = active()
    pieces: list[Any] = []
    for name, shape in sorted(memory.origins, key=lambda origin: origin[0]):
        pieces += [" or ", name, " of shape ", *shape]
    indexed, node = last_indexed.get(), session.node
    written = ""
    if session.frame and not session.frame.source.is_library and not session.target.hides_source:
        target = node.value if isinstance(node, ast.Subscript) else next(iter(getattr(node, "args", ())), None)
        written = f"`{ast.unparse(target)}`" if isinstance(target, ast.Name | ast.Attribute) else ""
    if not written or indexed is None or indexed._storage.origins is not memory.origins:
        return "An index is out of bounds for ", *pieces[1:]
    shape = as_message(indexed.shape)
    if memory.origins == {(written, shape)}:
        return "An index is out of bounds for ", *pieces[1:]
    if len(memory.origins) == 1 and next(iter(memory.origins))[1] == shape:
        return "An index is out of bounds for ", written, " (", pieces[1], ") of shape ", *shape
    return "An index is out of bounds for ", written, " of shape ", *shape, ", a view of ", *pieces[1:]


class Run(NamedTuple):
    """Asks for a later element of `width` neighbours that start here, and promises that they are aligned as one."""

    position: int
    width: int


def _parts_of(element: Tensor, run: Run | None) -> list[tuple[Value, dict[str, Any]]]:
    """The index of each part of an element, and the attributes of its access."""
    count, size = 1 + element.dtype.is_complex, element.dtype.real.itemsize
    first = count * element._offset
    if run is None:
        attrs = {"holds": element.dtype.real} if active().is_differentiating else {}
        return [(value_of(first + part, i64), attrs) for part in range(count)]
    positions = range(run.position * count, (run.position + 1) * count)
    return [
        (value_of(first, i64), {"beyond": index, "align": size * math.gcd(index, run.width * count)})
        for index in positions
    ]


def load(element: Tensor, run: Run | None = None) -> Number:
    """The number in a view of rank 0 of addressable memory."""
    session, dtype = active(), element.dtype
    freshness.note_load(element._storage)
    operands, site = _predicated_pointer(element._storage), _site(element._storage)
    stored = u8 if dtype is bool_ else storage_of(dtype)
    parts = [
        session.emit("load", [*operands, index], [stored], site=site, **attrs).result
        for index, attrs in _parts_of(element, run)
    ]
    return scalar(parts[0]) != 0 if dtype is bool_ else Scalar(parts[0], NumberType(dtype), *parts[1:])


def store(element: Tensor, value: Any, run: Run | None = None) -> None:
    expect_writable(element)
    number = cast(element.dtype, expect_number(value, "A tensor's element"))
    parts = cast(u8, number).parts if element.dtype is bool_ else number.parts
    operands, site = access(element)
    for (index, attrs), part in zip(_parts_of(element, run), parts, strict=True):
        active().emit("store", [*operands, index, part], site=site, **attrs)


def expect_writable(tensor: Tensor) -> None:
    if tensor._storage.address.value.type is CONSTANT:
        raise TypeError("This tensor is a constant, and cannot be written. Pass a writable array as an argument.")


def base_is_aligned(tensor: Tensor, alignment: int) -> Any:
    """Whether the address of offset 0 is a multiple of `alignment`, which is at most 16."""
    pointer = tensor._storage.address.value
    if pointer.type is not GLOBAL or alignment <= tensor.dtype.real.itemsize:
        return True
    return tested_address(pointer) % alignment == 0


def can_view_as(tensor: Tensor, dtype: DType) -> Any:
    sizes = [{part.real.itemsize for part in number_types(kind)} for kind in (tensor.dtype, dtype)]
    if tensor._storage.address.value.type is LOCAL and len(sizes[0] | sizes[1]) > 1 and dtype is not tensor.dtype:
        raise TypeError("Local memory can be viewed only as numbers of the same size. Use `gw.bitcast` and shifts.")
    return base_is_aligned(tensor, dtype.real.itemsize)


def flat_offset(tensor: Tensor, index: Any) -> Any:
    is_dense = tensor.layout._is_dense() if tensor.ndim > 1 else False
    if isinstance(is_dense, Scalar):
        try:
            is_dense = static(is_dense)  # Worth a second variant of the kernel, since it saves the divisions.
        except ValueError:
            is_dense = False
    return index if is_dense else views.flat_offset(tensor.layout, index)


# `expressions.py` adds the operations that touch elements.


def table(data: bytes, dtype: DType, shape: tuple[int, ...], **attrs: Any) -> Tensor:
    """A read-only tensor whose elements are part of the compiled code."""
    pointer = active().emit("table", types=[CONSTANT], data=data, **attrs).result
    return new_tensor(pointer, dtype, Layout.row_major(*shape), "a constant")


def lookup_table(numbers: list[Any], result: NumberType, index: Any) -> Any:
    """`numbers[index]`, for constants."""
    typed = [cast(u8 if result.dtype is bool_ else result.dtype, number) for number in numbers]
    parts = [part for number in typed for part in number.parts]
    data = b"".join(to_bits(part.constant, part.type).to_bytes(part.type.itemsize, "little") for part in parts)
    entries = table(data, result.dtype, (len(numbers),))
    entries._storage = dataclasses.replace(entries._storage, checked=True)
    return as_type(entries[index], result)


def _capture_array(array: np.ndarray) -> Tensor:
    if any(isinstance(owner, np.ndarray) and owner.flags.writeable for owner in owners_of(array)):
        raise TypeError(_CAPTURED)
    captured = _as_table(array, as_dtype(array.dtype))
    active().guards.array(array)
    return captured


def _as_table(array: np.ndarray, dtype: DType) -> Tensor:
    if array.nbytes > MAX_CONSTANT_BYTES:
        raise ValueError(f"A captured array can hold {MAX_CONSTANT_BYTES:,} bytes. Pass this one as an argument.")
    elements = np.zeros(array.shape, dtype.dtype)
    _copy_fields(elements, dtype.within_range(array).astype(dtype.dtype))
    return table(elements.tobytes(), dtype, array.shape, in_bank=True)


def _copy_fields(destination: np.ndarray, source: np.ndarray) -> None:
    """Copy structs without their padding, whose stray bytes would become part of the code, and of the cache's key."""
    if destination.dtype.names is None:
        destination[...] = source
    for name in destination.dtype.names or ():
        _copy_fields(destination[name], source[name])


def _capture_tensor(tensor: Tensor) -> Tensor:
    if isinstance(tensor._storage, KernelStorage):
        return tensor
    if not getattr(tensor._storage, "is_constant", False):
        raise TypeError(_CAPTURED)
    if isinstance(tensor, Mapped):
        raise TypeError(
            "Capture the constant itself, and give it its layout in the kernel with `gw.Tensor(t, layout)`."
        )
    return _as_table(np.asarray(tensor), tensor.dtype)


def _capture_pointer(pointer: Pointer) -> Pointer:
    window = _capture_tensor(pointer._window)
    return pointer if window is pointer._window else Pointer._make(window, pointer._position)


_CAPTURED = (
    "A kernel cannot capture a writable array, since it would miss later changes. "
    "Pass it as an argument, or freeze a copy with `gw.constant(array)`."
)


class _Rows(Sequence):
    def items(self, expected: int | None = None) -> list[Any]:
        """As in `math.hypot(*row)`. The kernel is compiled for the length of a short one."""
        if expected is None:
            with contextlib.suppress(ValueError):  # The launch does not know it.
                self.length = static(self.length) if static(self.length <= _MOST_UNPACKED) else self.length
        return super().items(expected)


def _rows(tensor: Tensor | Flat) -> Sequence:
    if isinstance(tensor, Tensor) and not tensor.ndim:
        raise active().error(f"A kernel cannot iterate over {describe(tensor)} of rank 0.")
    return _Rows(tensor.__len__(), tensor.__getitem__)


def _join_layout(parts: tuple[Any, ...]) -> Layout:
    shape, strides, swizzles = parts
    return Layout._trusted(as_tree(shape, "An extent"), as_tree(strides, "A stride"), swizzles)


def _join_mapped(parts: tuple[Any, ...]) -> Tensor:
    dtype, pieces, mapping, start, is_whole = parts
    return Mapped._of(dtype, pieces, _mapping=mapping, _start=as_index(start), _is_whole=is_whole is True)


registry.captures[np.ndarray] = _capture_array
registry.captures[Tensor] = _capture_tensor
registry.captures[Pointer] = _capture_pointer
registry.iterators[Tensor] = registry.iterators[Flat] = _rows
registry.composites[Layout] = Composite(lambda layout: (layout.shape, layout.strides, layout._swizzles), _join_layout)
registry.composites[Flat] = Composite(lambda flat: (flat.tensor,), lambda parts: Flat(*parts))
registry.composites[Tensor] = Composite(
    lambda tensor: (tensor._storage, tensor.dtype, tensor.layout, tensor._offset),
    lambda parts: Tensor._make(parts[0], parts[1], parts[2], as_index(parts[3])),
)
registry.composites[KernelStorage] = Composite(
    lambda memory: tuple(vars(memory).values()), lambda parts: KernelStorage(*parts)
)
registry.composites[Mapped] = Composite(
    lambda tensor: (tensor.dtype, tensor._parts, tensor._mapping, tensor._start, tensor._is_whole), _join_mapped
)
registry.composites[Pointer] = Composite(
    lambda pointer: (pointer._window, pointer._position), lambda parts: Pointer._make(parts[0], as_index(parts[1]))
)
registry.cpython_callables.update(map(id, (Tensor, Pointer)))
Symbolic._require = require
Symbolic._computed_alike = computed_alike


def tested_address(pointer: Value) -> Scalar:
    """A pointer as a number, for a test of it. Nothing may be reached through that number."""
    return scalar(active().builder.pure("address", pointer, type=u64, only_tested=True))
