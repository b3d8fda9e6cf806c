"""`sort`, `argsort` and `sort_pairs`. All are stable, and put NaNs last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import DType, f8e4m3, i32, i64
from gridwork.core.errors import also_builtin
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.kernel import Kernel
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.ops.builtin.rows import partition
from gridwork.ops.builtin.scan import ops as scans
from gridwork.ops.builtin.sort import cpu, kernels, merging
from gridwork.ops.builtin.sort.kernels import Order, Pairs
from gridwork.ops.dispatch.declaring import op
from gridwork.runtime.device import Queue


class Pass(NamedTuple):
    """What sorts long rows by one digit."""

    count: Kernel
    scan_rows: Callable[..., Tensor]
    scatter: Kernel


_ALONE = Pass(partition.unchecked(cpu.count), scans.scan_rows, partition.unchecked(cpu.scatter))
TOGETHER = Pass(
    partition.unchecked(kernels.count_together),
    scans.scan_rows,
    partition.unchecked(kernels.scatter_together, max_threads=kernels.THREADS, min_blocks=2),
)
_sort_short, _merge, _gather = map(partition.unchecked, (merging.sort_short, merging.merge, kernels.gather))
_MOST_FOR_MERGING = 1 << 18  # Keys in all. Their three launches for each digit would cost more than the work.
_sort_side_by_side, _sort_in_cache = map(partition.unchecked, (cpu.sort_side_by_side, cpu.sort_in_cache))
_KINDS = (None, "stable", "mergesort", "quicksort", "heapsort")


@op("gridwork.sort", samples=samples.along_axes())
def sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    """A copy that rises along an axis; with `axis=None`, of all elements."""
    return sort_by(TOGETHER, "sort", a, axis, kind)


@op("gridwork.argsort", samples=samples.along_axes())
def argsort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    """The indices that would sort along an axis."""
    return sort_by(TOGETHER, "argsort", a, axis, kind)


@op("gridwork.sort_pairs", samples=samples.matrices(np.int32, np.float32))
def sort_pairs(keys: Any, values: Any, bits: int | None = None) -> tuple[Tensor, Tensor]:
    """Both, in the order that sorts `keys` along its last axis. `values` may have more axes, or hold structs.

    With `bits`, only that many of an integer key's lowest bits count, which takes fewer passes.
    """
    return sort_pairs_by(TOGETHER, keys, values, bits)


def sort_pairs_by(on_a_gpu: Pass, keys: Any, values: Any, bits: int | None) -> tuple[Tensor, Tensor]:
    keys, values = operands.real_numbers("sort_pairs", keys), transfers.from_host_data(values)
    if not keys.ndim or values.shape[: keys.ndim] != keys.shape:
        shapes = f"the shapes are {keys.shape} and {values.shape}"
        raise also_builtin(ValueError, f"`sort_pairs` needs an axis of keys, and a value for each, but {shapes}.")
    if bits is not None:
        if not keys.dtype.is_integer:
            raise also_builtin(TypeError, f"`bits` is for integer keys, not {keys.dtype}.")
        if not 0 <= (bits := operands.integer("`bits`", bits)) <= keys.dtype.bits:
            raise also_builtin(ValueError, f"`bits` must be from 0 to {keys.dtype.bits} for {keys.dtype}, not {bits}.")
    queue, axis = host_arithmetic.queue_for([keys, values]), keys.ndim - 1
    if values.ndim == keys.ndim and values.dtype.kind != "V" and values.dtype.itemsize <= 8:
        return _sorted(on_a_gpu, queue, keys, axis, values, values.dtype, bits)
    sorted_keys, indices = _sorted(on_a_gpu, queue, keys, axis, None, i64, bits)
    out = transfers.allocate(queue, values.dtype, values.shape)
    if out.size:
        groups = range(axis), [axis], range(keys.ndim, values.ndim)
        views = (operands.merged(queue, item, *groups) for item in (values, out))
        partition.launch(_gather, queue, None, partition.GPU_THREADS, indices.reshape(-1, keys.shape[-1]), *views)
    return sorted_keys, out


def sort_by(on_a_gpu: Pass, name: str, a: Any, axis: Any, kind: Any) -> Tensor:
    if not (kind is None or isinstance(kind, str)) or kind not in _KINDS:
        raise also_builtin(ValueError, f"`kind` must be one of {_KINDS}, not {kind!r}. Each gives a stable sort.")
    x = operands.real_numbers(name, a)
    queue = host_arithmetic.queue_for([x])
    if axis is None:
        x, axis = operands.merged(queue, x, range(x.ndim)), 0
    axis, wants_indices = operands.one_axis(name, axis, x.ndim), name == "argsort"
    keys, indices = _sorted(on_a_gpu, queue, x, axis, None, i64 if wants_indices else None, None)
    return indices if wants_indices else keys


def _order(dtype: DType, bits: int) -> Order:
    unsigned, sign = dtype.unsigned, (dtype.kind in "if") << dtype.itemsize * 8 - 1
    if not dtype.is_float:
        return Order(False, unsigned(sign), unsigned((1 << bits) - 1))
    return Order(
        True, unsigned(sign), np.array(dtype(dtype.max if dtype is f8e4m3 else np.inf)).view(unsigned.dtype)[()]
    )


def _sorted(
    on_a_gpu: Pass, queue: Queue, keys: Tensor, axis: int, values: Any, value_type: Any, bits: int | None
) -> tuple[Any, Any]:
    """With a `value_type` but no `values`, those are the indices."""
    results = [dtype and transfers.allocate(queue, dtype, keys.shape) for dtype in (keys.dtype, value_type)]
    if not keys.size:
        return results[0], results[1]

    def as_bits(tensor: Any) -> Any:
        if tensor is None:
            return None
        rows = operands.as_rows(queue, tensor, axis)
        rows = rows.permute(1, 0, 2) if rows.shape[1] == 1 else rows
        return partition.with_usual_strides(rows).view(tensor.dtype.unsigned)

    source, target = Pairs(as_bits(keys), as_bits(values)), Pairs(*map(as_bits, results))
    bits = keys.dtype.bits if bits is None else bits
    (outer, inner, n), order = source.keys.shape, _order(keys.dtype, bits)
    is_cpu, tile = partition.is_cpu(queue), merging.TILE
    most_per_lane = 6 if value_type else 16 if keys.dtype.bits == 64 else 64  # Beyond that, digits beat the network.
    if is_cpu and n <= most_per_lane * min(outer * inner, WARP_SIZE):
        partition.launch(_sort_side_by_side, queue, ceildiv(outer * inner, WARP_SIZE), WARP_SIZE, order, source, target)
    elif is_cpu and n <= cpu.TILE:
        partition.launch(_sort_in_cache, queue, outer * inner, WARP_SIZE, order, source, target)
    elif not is_cpu and n <= tile:
        size_bits = (n - 1).bit_length()
        blocks = ceildiv(outer * inner << size_bits, tile)
        partition.launch(_sort_short, queue, blocks, merging.THREADS, order, source, target, size_bits, None)
    elif not is_cpu and keys.size <= _MOST_FOR_MERGING and bits > kernels.DIGIT_BITS:
        _by_merging(queue, order, source, target)
    else:
        _by_digits(on_a_gpu, queue, order, source, target, max(ceildiv(bits, kernels.DIGIT_BITS), 1))
    return results[0], results[1]


def _spare(queue: Queue, like: Pairs) -> Pairs:
    return Pairs(*(None if item is None else transfers.allocate(queue, item.dtype, item.shape) for item in like))


def _by_merging(queue: Queue, order: Order, source: Pairs, target: Pairs) -> None:
    (outer, inner, n), threads = source.keys.shape, merging.THREADS
    bits, all_bits, runs = merging.TILE.bit_length() - 1, (n - 1).bit_length(), ceildiv(n, merging.TILE)
    written, blocks = _spare(queue, target), outer * inner * ceildiv(n, threads)
    partition.launch(_sort_short, queue, outer * inner * runs, threads, order, source, written, bits, runs)
    for left in range(ceildiv(all_bits - bits, merging.MOST_WAY_BITS), 0, -1):
        way_bits = ceildiv(all_bits - bits, left)  # As even as can be, since the work grows with the ways.
        source, written = written, target if left == 1 else _spare(queue, target)
        partition.launch(_merge, queue, blocks, threads, order, source, written, bits, 1 << way_bits)
        bits += way_bits


def _by_digits(on_a_gpu: Pass, queue: Queue, order: Order, source: Pairs, target: Pairs, passes: int) -> None:
    outer, inner, n = source.keys.shape
    widest = max(4, *(item.dtype.itemsize for item in target if item is not None))
    has_room = queue.device.max_shared_bytes >= 3 * kernels.TILE_BYTES  # For keys, values and histograms.
    tile_bytes = kernels.TILE_BYTES if has_room else kernels.TILE_BYTES // 2
    (count, scan_rows, scatter), threads, length = (
        (_ALONE, WARP_SIZE, cpu.TILE) if partition.is_cpu(queue) else (on_a_gpu, kernels.THREADS, tile_bytes // widest)
    )
    rows, tiles = outer * inner, ceildiv(n, length)
    index_type = i32 if n <= i32.max else i64
    counts, starts = (transfers.allocate(queue, index_type, (rows, kernels.DIGITS, tiles)) for _ in range(2))

    # Between passes, rows are contiguous.
    turns = [target if target.keys.strides[2] == 1 or passes < 3 else _spare(queue, target)]
    turns.append(_spare(queue, target) if passes > 1 else target)
    for number in range(passes):
        left, shift = passes - 1 - number, number * kernels.DIGIT_BITS
        written = turns[left % 2] if left else target
        partition.launch(count, queue, rows * tiles, threads, order, shift, Pairs(source.keys, None), counts, length)
        scan_rows(queue, counts.reshape(1, rows, -1), starts.reshape(1, rows, -1), exclusive=True)
        partition.launch(scatter, queue, rows * tiles, threads, order, shift, source, written, starts, length)
        source = written
