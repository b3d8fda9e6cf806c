"""One thread's way through whole tensors: unrolled where the shape is static, and in wide accesses where it can be."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import every, is_static, known, product, select, surely
from gridwork.core.structs import StructType
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import LoopHints
from gridwork.frontend.objects import lift
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Address
from gridwork.ir.nodes import GLOBAL, SHARED
from gridwork.lang.numbers.conversion import cast, expect_number
from gridwork.lang.python.ranges import Range
from gridwork.lang.tensors import storage as tensors
from gridwork.lang.tensors.storage import Run
from gridwork.lang.tensors.values import Expression, NoAddress, Registers, fits_in_registers, in_registers

WIDEST = 16  # Bytes in one access.
MOST_UNROLLED = 64  # Elements that are moved without a loop.


def on_parts(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`tensor` with each strided tensor in it changed."""
    if not tensor._parts:
        return change(tensor)
    return tensor._with_parts(tuple(on_parts(part, change) for part in tensor._parts))


def strided_parts(tensor: Tensor) -> list[Tensor]:
    return [inner for part in tensor._parts for inner in strided_parts(part)] if tensor._parts else [tensor]


def at(tensor: Tensor, *indices: Any) -> Tensor:
    """The view at leading indices that are known to be in bounds."""

    def step(part: Tensor) -> Tensor:
        rest = Layout._trusted(part.shape[len(indices) :], part.strides[len(indices) :])
        return part._view(
            rest, offset=sum(index * stride for index, stride in zip(indices, part.strides, strict=False))
        )

    return on_parts(tensor, step)


def with_shape(tensor: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """`tensor` with extents that are known to equal its own."""
    return on_parts(tensor, lambda part: part._view(Layout._trusted(shape, part.strides)))


def is_valid(*all_tensors: Tensor) -> Any:
    return every(part._storage.valid for tensor in all_tensors for part in strided_parts(tensor))


def known_valid(tensor: Tensor) -> Tensor:
    return on_parts(tensor, lambda part: part._view(part.layout, dataclasses.replace(part._storage, valid=True)))


# One element.


def read(element: Tensor) -> Any:
    """What a view of rank 0 holds. A struct is read as a tuple."""
    if isinstance(element, Expression):
        return element.compute([read(part) for part in element._parts])
    if isinstance(element.dtype, StructType):
        return tuple(_value_of(element[field.name]) for field in element.dtype.fields)
    address = element._storage.address
    return address.load(element) if isinstance(address, NoAddress) else tensors.load(element)


def is_read_whole(dtype: DType) -> bool:
    """Whether `read` gives a value. A struct's field that is too large for registers is given as a view."""
    fields = dtype.fields if isinstance(dtype, StructType) else ()
    return all(fits_in_registers(field.shape) and is_read_whole(field.dtype) for field in fields)


def _value_of(field: Tensor) -> Any:
    if not field.ndim:
        return read(field)
    if isinstance(field.dtype, StructType) and fits_in_registers(field.shape):
        return [_value_of(at(field, index)) for index in range(len(field))]
    return in_registers(read_all(field), field.dtype, field.shape) if fits_in_registers(field.shape) else field


def write(element: Tensor, value: Any) -> None:
    if isinstance(element.dtype, StructType):
        for field, item in zip(element.dtype.fields, element.dtype.values_of(value), strict=True):
            element[field.name].fill(lift(item))
    elif isinstance(element._storage.address, Registers):
        element._storage.address.store(element, value)
    else:
        tensors.store(element, value)


# All the elements of a static shape.


def _elements(tensor: Tensor) -> list[Tensor]:
    return [at(tensor, *indices) for indices in itertools.product(*map(range, tensor.shape))]


@in_cpython
def read_all(tensor: Tensor, is_wide: bool = False) -> list[Any]:
    """The elements in row-major order. `is_wide` promises that the tensor is valid, and aligned for wide accesses."""
    if isinstance(tensor, Expression):
        columns = [read_all(part, is_wide) for part in tensor._parts]
        return [tensor.compute(row) for row in zip(*columns, strict=True)]

    def wide(elements: list[tuple[Tensor, Run]]) -> tuple[Any, ...]:
        return tuple(tensors.load(*pair) for pair in elements)

    return list(_wide_or_narrow(tensor, is_wide, wide, lambda: tuple(map(read, _elements(tensor)))))


@in_cpython
def write_all(tensor: Tensor, values: list[Any], is_wide: bool = False) -> None:
    if not isinstance(tensor.dtype, StructType):
        values = [cast(tensor.dtype, expect_number(value, "A tensor's element")) for value in values]

    def wide(elements: list[tuple[Tensor, Run]]) -> None:
        for (element, run), value in zip(elements, values, strict=True):
            tensors.store(element, value, run)

    def narrow() -> None:
        for element, value in zip(_elements(tensor), values, strict=True):
            write(element, value)

    _wide_or_narrow(tensor, is_wide, wide, narrow)


def _wide_or_narrow(tensor: Tensor, is_wide: bool, wide: Callable[[Any], Any], narrow: Callable[[], Any]) -> Any:
    rows = tensor.reshape(-1) if not tensor._parts and tensor.ndim > 1 and surely(tensor.layout._is_dense()) else tensor
    width = _width(rows, rows.shape[-1]) if rows.ndim and rows.size else 1
    if width == 1:
        return narrow()

    def aligned_elements() -> list[tuple[Tensor, Run]]:
        valid = known_valid(rows)
        starts = [at(valid, *indices) for indices in list(itertools.product(*map(range, rows.shape)))[::width]]
        return [(start, Run(index, width)) for start in starts for index in range(width)]

    allowed = is_wide or is_valid(rows) & _is_aligned(rows, width)
    if allowed is False:
        return narrow()
    return control.branch(allowed, lambda: wide(aligned_elements()), lambda: kept_apart(narrow))


@in_cpython
def is_one_access(run: Tensor) -> Any:
    """Whether a tensor of rank 1 and static length can be moved at once."""
    return _width(run, run.size) == run.size and _is_aligned(run, run.size)


def kept_apart(accesses: Callable[[], Any]) -> Any:
    """Call `accesses`, and keep LLVM from merging them with another path's, which would keep only the narrow ones."""
    active().emit("keep_apart")
    result = accesses()
    active().emit("keep_apart")
    return result


def _width(tensor: Tensor, length: int) -> int:
    """How many elements one access could move, of runs of `length` along the last axis."""
    address = tensor._storage.address
    if (
        not active().target.has_wide_accesses
        or active().is_differentiating
        or isinstance(tensor.dtype, StructType)
        or not isinstance(address, Address)
    ):
        return 1
    width = math.gcd(length, WIDEST // tensor.dtype.itemsize)
    if isinstance(tensor, Mapped):  # A swizzle keeps together the elements that differ only below its base.
        width = math.gcd(width, *(1 << swizzle.base for swizzle in tensor._mapping._swizzles))
        width = width if tensor._mapping._swizzles and tuple not in map(type, tensor._mapping.shape) else 1
    is_spread = surely(strided_parts(tensor)[0].strides[-1] != 1)
    return 1 if is_spread or address.value.type not in (GLOBAL, SHARED) else width


def _is_aligned(tensor: Tensor, width: int) -> Any:
    """Whether each row is contiguous, and starts at a multiple of `width` elements."""
    part = strided_parts(tensor)[0]
    outer = [stride for extent, stride in zip(part.shape[:-1], part.strides, strict=False) if not surely(extent <= 1)]
    offsets = [part._offset, *outer, *([tensor._start] if isinstance(tensor, Mapped) else [])]
    starts_right = tensors.base_is_aligned(part, width * tensor.dtype.itemsize)
    return every([part.strides[-1] == 1, starts_right, *(offset % width == 0 for offset in offsets)])


# Any shape.

Visitor = Callable[[list[Tensor], bool], Any]


def each_run(views: list[Tensor], visit: Visitor, hints: LoopHints) -> None:
    """Cut tensors of one shape into pieces of a small static shape, and `visit(pieces, is_wide)` in row-major order."""
    if is_one_run(views):
        visit(views, False)
        return
    shape = views[0].shape
    done = _each_wide_run(views, visit, hints) if len(shape) == 1 else 0
    Range(done, shape[0], 1).each(lambda index: each_run([at(view, index) for view in views], visit, hints), hints)


def is_one_run(views: list[Tensor]) -> bool:
    shape = views[0].shape
    has_registers = any(isinstance(part._storage.address, Registers) for view in views for part in strided_parts(view))
    # An element of `@`, or of a reduction along an axis, is a loop of its own.
    is_costly = any(type(part._storage.address) is NoAddress for view in views for part in strided_parts(view))
    return is_static(*shape) and (
        product(shape) <= (4 if is_costly else MOST_UNROLLED) or (has_registers and fits_in_registers(shape))
    )


def copy_elements(destination: Tensor, source: Tensor) -> None:
    """Copy between tensors of one shape in row-major order, whether or not they overlap."""

    def move(runs: list[Tensor], is_wide: bool) -> None:
        write_all(runs[0], read_all(runs[1], is_wide), is_wide)

    each_run([destination, source], move, LoopHints())


def _each_wide_run(views: list[Tensor], visit: Visitor, hints: LoopHints) -> Any:
    """Visit as much of one axis as wide accesses can reach. Give how many elements that is."""
    stored = [inner for view in views for inner in _stored_parts(view)]
    candidates = [tensor for tensor in stored if _width(tensor, WIDEST) > 1]
    if not candidates:
        return 0
    length = min(_width(tensor, WIDEST) for tensor in candidates)
    allowed = is_valid(*views) & every(_is_aligned(tensor, length) for tensor in candidates)
    count = known(select(allowed, views[0].shape[0] // length, 0))

    def run(index: Any) -> None:
        def cut(part: Tensor) -> Tensor:
            (stride,) = part.strides
            is_contiguous = any(part is strided_parts(tensor)[0] for tensor in candidates)
            step = 1 if is_contiguous else stride
            return part._view(Layout._trusted((length,), (step,)), offset=index * length * step)

        visit([known_valid(on_parts(view, cut)) for view in views], True)

    Range(0, count, 1).each(run, hints)
    return known(count * length)


def _stored_parts(tensor: Tensor) -> list[Tensor]:
    is_computed = isinstance(tensor, Expression)
    return [inner for part in tensor._parts for inner in _stored_parts(part)] if is_computed else [tensor]
