"""Copies, in a thread's local memory, of tensors that an assignment would overwrite before it has read them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import every, product, select
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.flow import control
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import Address
from gridwork.ir.nodes import LOCAL, Op, Value
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.tensors import storage as tensors
from gridwork.lang.tensors import watching
from gridwork.lang.tensors.access import copy_elements, strided_parts, with_shape
from gridwork.lang.tensors.overlap import at_launch
from gridwork.lang.threads.hooks import prologue

MOST_IN_A_TEMPORARY = 512
_MOST_BYTES = 32 * 1024  # It matters only for large structs.
_SIZES = (16, 128)  # A launch that needs less room gets less, since a GPU reserves it for every thread.

_in_use = SessionVar(int)
_arrays = SessionVar[dict[int, Value]](dict)


def with_temporaries(sources: list[Tensor], use: Callable[[list[Tensor]], None], too_large: Callable[[], None]) -> None:
    """Call `use` with a copy of each source; or else, if one has too many elements, `too_large`."""
    compact = [_without_repeats(source) for source in sources]
    capacities = list(map(_capacity, compact))

    def copy_and_use() -> None:
        first, copies = _in_use.get(), []
        _in_use.set(first + len(sources))
        for number, (source, small, (capacity, _)) in enumerate(zip(sources, compact, capacities, strict=True), first):
            copy = _temporary(number, small.dtype, small.shape, capacity)
            copy_elements(copy, small)
            strides = tuple(select(extent == 1, 0, step) for extent, step in zip(copy.shape, copy.strides, strict=True))
            copies.append(copy._view(Layout._trusted(source.shape, strides)))
        use(copies)
        _in_use.set(first)

    control.branch(every(fits for _, fits in capacities), copy_and_use, too_large)


def with_room(dtype: DType, capacity: int, use: Callable[[Tensor], None]) -> None:
    """Call `use` with an unchecked temporary of that many elements."""
    number = _in_use.get()
    with _in_use.holding(number + 1):
        use(_temporary(number, dtype, (capacity,), capacity).unchecked())


def repeats_along(tensor: Tensor) -> list[Any]:
    """For each axis, whether the tensor was broadcast along it."""
    return [every(part.strides[axis] == 0 for part in strided_parts(tensor)) for axis in range(tensor.ndim)]


def _without_repeats(tensor: Tensor) -> Tensor:
    pairs = zip(repeats_along(tensor), tensor.shape, strict=True)
    return with_shape(tensor, tuple(select(repeats, 1, extent) for repeats, extent in pairs))


def _capacity(tensor: Tensor) -> tuple[int, Any]:
    """How many elements to make room for, and whether that is enough."""
    most = min(MOST_IN_A_TEMPORARY, _MOST_BYTES // tensor.dtype.itemsize)
    if (bound := math.prod(map(upper_bound, tensor.shape))) <= most:
        return bound, True
    size = product(tensor.shape)
    for capacity in (capacity for capacity in _SIZES if capacity < most):
        if at_launch(size <= capacity) is True:
            return capacity, True
    return most, at_launch(size <= most)


def _temporary(number: int, dtype: DType, shape: tuple[Any, ...], capacity: int) -> Tensor:
    """The temporary with this number, grown to `capacity`. All of a kernel's assignments share the same few."""
    session, layout = active(), Layout.row_major(*shape)
    # Code that is differentiated must make its own memory, since that needs a gradient too.
    arrays, home = ({}, session.builder.region) if session.is_differentiating else (_arrays.get(), prologue.get())
    if number not in arrays:
        home.ops.append(op := Op("local", types=[LOCAL], size=0))
        arrays[number] = op.result
        if session.target.interpreted:
            watching.describe(op.result, "a temporary", dtype, Layout.row_major(capacity))
    attrs = arrays[number].op.attrs  # type: ignore[union-attr]
    attrs["size"] = max(attrs["size"], max(capacity, 1) * dtype.itemsize)
    memory = tensors.new_memory(Address(arrays[number]), shape, "a temporary")
    return Tensor._make(memory, dtype, layout)
