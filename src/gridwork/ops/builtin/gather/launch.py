"""Gathers and scatters over any strides. The code depends on how many axes are left, never on sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gridwork.core.dtypes import f32, i32, i64, u32, u64
from gridwork.core.errors import also_builtin
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.creation.ramps import ramp
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.elementwise import launch as elementwise
from gridwork.ops.builtin.elementwise.kernels import ELEMENTS_PER_CPU_BLOCK
from gridwork.ops.builtin.gather import kernels
from gridwork.ops.builtin.rows import partition
from gridwork.runtime import recording
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of

_side_by_side, _by_elements, _by_rows = map(
    partition.unchecked, (kernels.side_by_side, kernels.by_elements, kernels.by_rows)
)
_LEAST_LONG_ROW = 12


class Picks(NamedTuple):
    """Arrays of indices for some axes of a tensor. Their broadcast shape is inserted at `place` among the others."""

    axes: Sequence[int]
    indices: Sequence[Tensor]
    place: int
    are_distinct: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return operands.broadcast_shape([item.shape for item in self.indices], IndexError)

    def table(self, x: Tensor) -> Tensor:
        """`x` as the kernels take it."""
        others = [(x.shape[axis], x.strides[axis]) for axis in range(x.ndim) if axis not in self.axes]
        others[self.place : self.place] = [(extent, 0) for extent in self.shape]
        modes = [(x.shape[axis], x.strides[axis]) for axis in self.axes] + others
        return x._view(Layout._trusted(*zip(*modes, strict=True)))

    def aligned(self, item: Tensor, x: Tensor) -> Tensor:
        """An array like the indices, with an axis of 1 for each of `x`'s that comes after them."""
        return item[(..., *[None] * (x.ndim - len(self.axes) - self.place))]


def gather(x: Tensor, picks: Picks) -> Tensor:
    x = operands.strided(x)
    return read(picks.table(x), [picks.aligned(item, x) for item in picks.indices])


def read(table: Tensor, indices: Sequence[Tensor]) -> Tensor:
    queue = arithmetic.queue_for([table, *indices])
    out = transfers.allocate(queue, table.dtype, table.shape[len(indices) :])
    _launch(queue, None, *_in_words(queue, table, out, indices), indices)
    return out


def _in_words(queue: Queue, table: Tensor, out: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Whole rows as the widest numbers that they can be, since a GPU's thread works out an address for each."""
    if partition.is_cpu(queue) or recording.recorder() or table.dtype.kind == "V" or not (out.ndim and out.size):
        return table, out
    size, (*steps, along) = table.dtype.itemsize, table.strides
    if along != 1 or any(item.ndim and item.shape[-1] > 1 for item in indices):
        return table, out
    grain = math.gcd(u64.itemsize, address_of(table), *(n * size for n in (*steps, table.shape[-1])))
    word = u64 if grain == u64.itemsize else u32
    return (table.view(word), out.view(word)) if size < word.itemsize <= grain else (table, out)


def scatter(x: Tensor, picks: Picks, values: Tensor, adds: bool = False) -> None:
    """Store or add `values`, which has `x`'s type. Of several stores to one element, the last stays."""
    arithmetic.expect_writable(x)
    queue = arithmetic.queue_for([x, values, *picks.indices])
    is_atomic = adds and not partition.is_cpu(queue)
    if x._parts or (is_atomic and x.dtype.itemsize < (2 if x.dtype.is_float else 4)):
        wide = operands.dense_copy(queue, x, x.dtype if x._parts else f32 if x.dtype.is_float else i32)
        scatter(wide, picks, operands.values_for(wide, values), adds)
        return transfers.copy(x, wide)
    values, *indices = (_apart(queue, item, x) for item in (values, *picks.indices))
    if is_atomic and x.dtype.is_complex:
        for part in range(2):
            scatter(operands.part_of(x, part), picks._replace(indices=indices), operands.part_of(values, part), adds)
        return None
    table, where = picks.table(x), None
    shape = table.shape[len(indices) :]
    values = values._broadcast(shape, f"Values of shape {values.shape} cannot be broadcast to the indexed {shape}.")
    if not (adds or picks.are_distinct or partition.is_cpu(queue)) and values.size and math.prod(picks.shape) > 1:
        where = picks.aligned(_are_last(queue, table.shape[: len(indices)], indices, picks.shape), x)
    update = kernels.add_atomically if is_atomic else kernels.add if adds else kernels.store
    indices = [picks.aligned(item, x) for item in indices]
    return _launch(queue, update, table, values, indices, where, in_order=not picks.are_distinct)


def _apart(queue: Queue, source: Tensor, destination: Tensor) -> Tensor:
    """`source`, or a copy if writing `destination` could change it. A graph has no addresses yet to compare."""
    if source._parts or recording.recorder() or transfers.overlap(source, destination):
        return operands.dense_copy(queue, source)
    return source


def _are_last(queue: Queue, extents: tuple[int, ...], indices: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """Whether each place among the indices is the last to name its element. Only the named ones are touched."""
    count = math.prod(shape)
    order = ramp(queue, i32 if count <= i32.max else i64, count).reshape(shape)
    table = Picks(range(len(extents)), indices, 0).table(transfers.allocate(queue, order.dtype, extents))
    for update in (kernels.store_atomically, kernels.raise_atomically):
        _launch(queue, update, table, order, indices)
    return read(table, indices) == order


def _launch(
    queue: Queue,
    update: Any,
    table: Tensor,
    values: Tensor,
    indices: Sequence[Tensor],
    where: Tensor | None = None,
    in_order: bool = False,
) -> None:
    """With `in_order`, one core of a CPU does it all, which is quicker than atomics."""
    count, size = len(indices), values.size
    if not size:
        return
    if 0 in table.shape[:count]:
        raise also_builtin(IndexError, "An array of indices cannot pick from an axis that has no elements.")
    given = [
        None if item is None else operands.strided(item)._broadcast(values.shape, "") for item in (where, *indices)
    ]
    row_major, first = values._view(Layout.row_major(*values.shape)), table[(*[0] * count, ...)]
    views = elementwise.collapsed(row_major, [first, values, *given])
    _, first, *views = [item[0] if item is not None and len(item) == 1 else item for item in views]
    table = table._view(Layout._trusted(table.shape[:count] + first.shape, table.strides[:count] + first.strides))
    has_whole_rows = not any(item.strides[-1] for item in views[2:])
    own, mask, *picked = [None if item is None else _flat_if_even(item) for item in views]
    inner_axes = tuple(map(elementwise.divisor, first.shape[1:]))
    arguments = kernels.Moves(update, table, own, tuple(picked), mask), size, inner_axes
    if not partition.is_cpu(queue):
        items, threads = 1 if table.dtype.kind == "V" else 4, partition.GPU_THREADS
        partition.launch(_side_by_side, queue, ceildiv(size, items * threads), threads, *arguments, items)
        return
    length, is_long = (
        size if in_order else ELEMENTS_PER_CPU_BLOCK,
        first.ndim > 1 and first.shape[-1] >= _LEAST_LONG_ROW,
    )
    threads = 1 if in_order and not (is_long and has_whole_rows) else WARP_SIZE
    kernel, options = (_by_rows, (has_whole_rows,)) if is_long else (_by_elements, ())
    partition.launch(kernel, queue, ceildiv(size, length), threads, *arguments, length, *options)


def _flat_if_even(tensor: Tensor) -> Tensor:
    stride = operands.common_stride(tensor, range(tensor.ndim))
    return tensor if stride is None else tensor._view(Layout._trusted((tensor.size,), (stride,)))
