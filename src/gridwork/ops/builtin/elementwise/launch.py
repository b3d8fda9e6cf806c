"""Launches `out = function(*operands)` over any strides. Its kernels take extents and strides at run time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE, Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch.python import run_length
from gridwork.ops.builtin.elementwise import kernels, short_rows, transposed
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of

_in_runs = Kernel(kernels.in_runs, Options(checked=False))
_one_by_one = Kernel(kernels.one_by_one, Options(checked=False))
_in_rows = Kernel(kernels.in_rows, Options(checked=False))
_in_short_rows = Kernel(short_rows.in_short_rows, Options(checked=False))
_in_tiles = Kernel(transposed.in_tiles, Options(checked=False))
_BLOCK, _MOST_ITEMS = 256, 4
_MOST_TURNED_BYTES = 16  # Of one element of each operand. Their tiles then fit any GPU's shared memory.
_LEAST_LONG_ROW, _LEAST_SHORT_ROWS = 64, 256  # Fewer rows are not worth compiling another kernel for.
_MOST_PACKED_BYTES = 256  # Of one element of each tensor. Their short rows then fit a CPU's shared memory.
_LEAST_FOR_TILES = 1 << 14  # Elements. Fewer stay in the nearest cache, however they are read.


def launch(queue: Queue, function: Any, out: Tensor | tuple[Tensor, ...], operands: list[Any]) -> None:
    """Each operand is a number or a strided tensor shaped like `out`, and overlaps it only element for element.

    For a tuple of tensors, the function gives a tuple.
    """
    outs = out if isinstance(out, tuple) else (out,)
    if not outs[0].size:
        return
    views = collapsed(outs[0], [*outs[1:], *operands])
    run = _launch_in_rows if queue.device.kind == "cpu" else _launch_in_runs
    if (axis := _axis_to_turn(views[len(outs) :])) is not None:
        order = *(other for other in range(views[0].ndim - 1) if other != axis), axis, views[0].ndim - 1
        run, views = _launch_in_tiles, [item.permute(*order) if isinstance(item, Tensor) else item for item in views]
    run(queue, function, views[: len(outs)], views[len(outs) :])


def _runs_down(item: Any, axis: int) -> bool:
    return isinstance(item, Tensor) and item.strides[axis] == 1 and abs(item.strides[-1]) > 1


def _axis_to_turn(operands: list[Any]) -> int | None:
    """Where an operand has its neighbours, if that is not along the result's rows."""
    for item in operands:
        for axis in range(item.ndim - 1) if isinstance(item, Tensor) and item.size >= _LEAST_FOR_TILES else ():
            if _runs_down(item, axis) and min(item.shape[axis], item.shape[-1]) >= transposed.LEAST_SIDE:
                return axis
    return None


def _launch_in_tiles(queue: Queue, function: Any, outs: list[Tensor], operands: list[Any]) -> None:
    *tile, warps = transposed.ON_CPU if queue.device.kind == "cpu" else transposed.ON_GPU
    tiles = *outs[0].shape[:-2], *map(ceildiv, outs[0].shape[-2:], tile)
    sizes = [item.dtype.itemsize if _runs_down(item, -2) else 0 for item in operands]
    turned = tuple(size > 0 and sum(sizes[: at + 1]) <= _MOST_TURNED_BYTES for at, size in enumerate(sizes))
    arguments = function, turned, tuple(map(divisor, tiles[1:])), tuple(outs), *operands
    _in_tiles._launch_on(queue, math.prod(tiles), warps * WARP_SIZE, *arguments)


def _flat_if_dense(items: list[Any]) -> list[Any]:
    dense, flat = Layout.row_major(*items[0].shape).strides, Layout._trusted((items[0].size,), (1,))
    return [item._view(flat) if isinstance(item, Tensor) and item.strides == dense else item for item in items]


def _launch_in_runs(queue: Queue, function: Any, outs: list[Tensor], operands: list[Any]) -> None:
    size, dense = outs[0].size, Layout.row_major(*outs[0].shape).strides
    views = _flat_if_dense([*outs, *operands])
    tensors = [view for view in views if isinstance(view, Tensor)]
    width = run_length(queue.device, tensors)
    rest = size, tuple(map(divisor, outs[0].shape[1:])), tuple(views[: len(outs)]), *views[len(outs) :]
    if all(x.strides == dense for x in outs):
        is_aligned = all(address_of(item) % (width * item.dtype.itemsize) == 0 for item in tensors if item.ndim == 1)
        runs = kernels.Runs(width, is_aligned)
        _in_runs._launch_on(queue, ceildiv(size, width * _BLOCK), _BLOCK, function, runs, *rest)
    else:
        items = min(width, _MOST_ITEMS)
        _one_by_one._launch_on(queue, ceildiv(size, items * _BLOCK), _BLOCK, function, items, *rest)


def _launch_in_short_rows(queue: Queue, function: Any, outs: list[Tensor], operands: list[Any]) -> None:
    (_, *inner, width), size, views = outs[0].shape, outs[0].size, _flat_if_dense([*outs, *operands])
    rows = short_rows.ELEMENTS_PER_BLOCK // width
    arguments = function, size, width, rows, tuple(map(divisor, inner)), tuple(views[: len(outs)]), *views[len(outs) :]
    _in_short_rows._launch_on(queue, ceildiv(size, rows * width), WARP_SIZE, *arguments)


def _launch_in_rows(queue: Queue, function: Any, outs: list[Tensor], operands: list[Any]) -> None:
    packed_bytes = sum(item.dtype.itemsize for item in (*outs, *operands) if isinstance(item, Tensor))
    is_short = outs[0].shape[-1] < min(_LEAST_LONG_ROW, outs[0].size // _LEAST_SHORT_ROWS)
    if is_short and packed_bytes <= _MOST_PACKED_BYTES:
        return _launch_in_short_rows(queue, function, outs, operands)
    views = [item[..., 0] if isinstance(item, Tensor) and item.strides[-1] == 0 else item for item in operands]
    blocks, inner_axes = (
        ceildiv(outs[0].size, kernels.ELEMENTS_PER_CPU_BLOCK),
        tuple(map(divisor, outs[0].shape[1:])),
    )
    return _in_rows._launch_on(queue, blocks, WARP_SIZE, function, inner_axes, tuple(outs), *views)


def collapsed(out: Tensor, operands: list[Any]) -> list[Any]:
    """`out` and the operands with the fewest axes that describe them all, in the order that `out` has in memory."""
    tensors = [item for item in (out, *operands) if isinstance(item, Tensor)]
    axes = zip(out.shape, *(tensor.strides for tensor in tensors), strict=True)
    merged: list[tuple[int, list[int]]] = []
    for extent, *steps in sorted((axis for axis in axes if axis[0] != 1), key=lambda axis: -abs(axis[1])):
        if merged and merged[-1][1] == [step * extent for step in steps]:
            extent *= merged.pop()[0]
        merged.append((extent, steps))
    merged = merged or [(1, [1] * len(tensors))]
    if len(merged) == 1:  # As one row, so that a matrix that happens to have one needs no code of its own.
        merged.insert(0, (1, [step * merged[0][0] for step in merged[0][1]]))
    shape, steps_by_axis = zip(*merged, strict=True)
    layouts = (Layout._trusted(shape, strides) for strides in zip(*steps_by_axis, strict=True))
    return [item._view(next(layouts)) if isinstance(item, Tensor) else item for item in (out, *operands)]


def divisor(extent: int) -> kernels.Divisor:
    """Granlund and Montgomery's constants, for dividends below 2**63."""
    shift = (extent - 1).bit_length()
    return kernels.Divisor(extent, np.uint64(-(-(1 << (63 + shift)) // extent)), np.uint8(shift))
