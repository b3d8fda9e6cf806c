"""Shared and local memory, and workspaces."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import DTypeLike, ShapeLike
from gridwork.core.dtypes import i64
from gridwork.core.errors import Location
from gridwork.core.layout.layout import Layout, as_shape, leaves
from gridwork.core.layout.symbolic import DYNAMIC, every, is_static, surely
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import SessionVar, active
from gridwork.ir.nodes import GLOBAL, LOCAL, SHARED, PointerType
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.python.compile_time import why_not_static
from gridwork.lang.tensors.storage import new_tensor

MAX_LOCAL_BYTES = 64 * 1024
_NEGATIVE = "The layout of new memory cannot have a negative extent or stride."

_local_sizes = SessionVar[dict[Location | None, int]](dict)


def _as_layout(shape: ShapeLike) -> tuple[Layout, tuple[Any, ...]]:
    """A layout, and numbers whose product is how many elements it needs."""
    if not isinstance(shape, Layout):
        return Layout.row_major(*as_shape(shape)), as_shape(shape)
    if any(number is DYNAMIC for number in leaves((shape.shape, shape.strides))):
        raise ValueError(f"New memory needs a size, but its layout is {shape}. Use run-time values, not DYNAMIC.")
    if surely(shape._lowest_offset() < 0):
        raise ValueError(_NEGATIVE)
    return shape, (shape.cosize,)


def _sized_at_launch(
    name: str, space: PointerType, what: str, dtype: DTypeLike, shape: ShapeLike, **attrs: Any
) -> Tensor:
    session, dtype = active(), as_dtype(dtype)
    layout, factors = _as_layout(shape)
    if any(isinstance(factor, int) and factor > i64.max for factor in factors):
        raise ValueError(f"No device has {what} for the shape {layout.shape}.")
    extents = [value_of(factor, i64) for factor in factors]
    if any(session.slicer.expression(extent) is None for extent in extents):
        raise ValueError(
            f"The size of `gw.{name}` is worked out before the kernel starts, so it can use only constants, scalar "
            "arguments, shapes, `block_dim` and `grid_dim`, with plain arithmetic."
        )
    pointer = session.emit(name, extents, [space], itemsize=dtype.itemsize, **attrs).result
    tensor = new_tensor(pointer, dtype, layout, what)
    if not isinstance(shape, Layout):
        return tensor
    return tensor._required(
        every(number >= 0 for number in (layout._lowest_offset(), *leaves(layout.shape))), _NEGATIVE
    )


@in_cpython
def shared(dtype: DTypeLike, shape: ShapeLike) -> Tensor:
    """Uninitialised memory that a block's threads share. Its size may depend on the arguments and `block_dim`."""
    active().shared_count += 1
    return _sized_at_launch("shared", SHARED, "shared memory", dtype, shape, number=active().shared_count)


@in_cpython
def workspace(dtype: DTypeLike, shape: ShapeLike, zeroed: bool = True) -> Tensor:
    """Global memory that the whole grid shares, for one launch. Its size may depend on the arguments and `grid_dim`."""
    if not isinstance(zeroed, bool):
        raise TypeError("`zeroed` must be True or False, and known while compiling.")
    return _sized_at_launch("workspace", GLOBAL, "a workspace", dtype, shape, zeroed=zeroed)


@in_cpython
def local(dtype: DTypeLike, shape: ShapeLike) -> Tensor:
    """Uninitialised memory of the thread's own. It becomes registers where it is indexed by constants."""
    session, dtype = active(), as_dtype(dtype)
    layout, _ = _as_layout(shape)
    for number in leaves((layout.shape, layout.strides)):
        if not is_static(number):
            raise ValueError(f"`gw.local` needs a size known while compiling, but this one {why_not_static(number)}")
    size = layout.cosize * dtype.itemsize
    # By the chain of calls, since a loop's body may be evaluated more than once.
    sizes = _local_sizes.get()
    sizes[session.location()] = size
    if sum(sizes.values()) > MAX_LOCAL_BYTES:
        raise ValueError(
            f"A thread can have {MAX_LOCAL_BYTES:,} bytes (64 KiB) of `gw.local` memory, and this makes "
            f"{sum(sizes.values()):,}. Use `gw.shared`, or a tensor that is an argument."
        )
    return new_tensor(session.emit("local", types=[LOCAL], size=size).result, dtype, layout, "local memory")
