"""Launches a fused kernel that has reductions."""

from __future__ import annotations

import functools
from typing import Any

from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs import kernels
from gridwork.graphs.programs import Fusion, Space
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch.python import run_length, target_of
from gridwork.jit.specs import StaticSpec
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.rows import partition
from gridwork.ops.builtin.rows.teams import HELD
from gridwork.runtime.device import Queue

_MOST_THREADS = 512


@functools.lru_cache(maxsize=512)
def _kernel(program: StaticSpec, way: str, width: int) -> Kernel:
    return partition.unchecked(kernels.on_rows(program.value[0], way, width), max_threads=_MOST_THREADS, min_blocks=2)


def pieces_for(queue: Any, space: Space) -> tuple[int, int]:
    """Their length and their number."""
    lanes = WARP_SIZE if partition.is_cpu(queue) else partition.GPU_THREADS
    step, groups = (lanes * 8, space.rows) if space.is_along_rows else (1, ceildiv(space.rows, lanes))
    length = partition.length_of_pieces(queue, space.length, groups, step, 4 if space.is_along_rows else 32, 128)
    return length, ceildiv(space.length, length)


def launch(queue: Queue, fusion: Fusion, program: StaticSpec, outs: list[Tensor], given: list[Any]) -> None:
    space, steps = fusion.space, fusion.program.steps
    kept, axes = ([axis % len(space.shape) for axis in group] for group in (space.kept, space.axes))
    length, pieces = fusion.length or space.length, ceildiv(space.length, fusion.length or space.length)

    def spread(tensor: Tensor, row_shape: Any) -> Tensor:
        """With the space's rank."""
        if row_shape is None:
            return tensor._broadcast(space.shape, "")
        return tensor._broadcast(row_shape, "").reshape(space.with_ones)

    views = [
        spread(x, how.shape) if isinstance(x, Tensor) else x for x, how in zip(given, fusion.operands, strict=True)
    ]
    is_full = [steps[number].is_per_element for number in fusion.program.results]
    targets = [x if full else x.reshape(*space.with_ones, pieces) for x, full in zip(outs, is_full, strict=True)]
    tensors = [item for item in (*views, *targets) if isinstance(item, Tensor)]
    # The axes that are kept become two, which need not have one stride between them.
    cuts = [(kept[:cut], kept[cut:]) for cut in range(len(kept) + 1)]
    outer, inner = min(
        cuts, key=lambda two: sum(operands.common_stride(x, part) is None for x in tensors for part in two)
    )

    def merged(tensor: Tensor, last: list[int]) -> Tensor:
        return partition.settled(
            operands.merged(queue, tensor, outer, inner, [*last, *range(len(space.shape), tensor.ndim)])
        )

    passed = [merged(x, axes) if isinstance(x, Tensor) else x for x in views]
    passed = [x if how.shape is None else x[:, :, 0] for x, how in zip(passed, fusion.operands, strict=True)]
    written = [merged(target, axes) for target in targets]
    full = [x for x in passed if isinstance(x, Tensor) and x.ndim == 3] + [
        x for x, on in zip(written, is_full, strict=True) if on
    ]
    shape = *written[0].shape[:2], space.length
    way, width, is_aligned, blocks, threads = _choose(queue, fusion, shape, length, full)
    rows = kernels.Rows(shape, length, pieces, is_aligned)
    partition.launch(
        _kernel(program, way, width), queue, shape[0] * blocks * pieces, threads, rows, tuple(written), *passed
    )
    for target, view in zip(targets, written, strict=True):
        if view._storage is not target._storage:  # It had to be copied, to be merged or to reach the device.
            order = target.permute(*kept, *axes, *range(len(space.shape), target.ndim))
            transfers.copy(order, view.reshape(order.shape))


def _choose(
    queue: Queue, fusion: Fusion, shape: Any, length: int, full: list[Tensor]
) -> tuple[str, int, bool, int, int]:
    """The kernel's way and width, whether rows are whole runs, the blocks for `inner` rows, and their threads."""
    threads = WARP_SIZE if partition.is_cpu(queue) else partition.GPU_THREADS
    if not fusion.space.is_along_rows:
        return "columns", 1, False, ceildiv(shape[1], threads), threads
    if partition.is_cpu(queue):
        return "warps", 1, False, shape[1], threads
    is_contiguous = bool(full) and all(tensor.strides[2] == 1 for tensor in full)
    width = min(run_length(queue.device, full), 8) if is_contiguous else 1
    is_aligned = width > 1 and shape[2] % width == 0 and partition.run_width(queue, *full) >= width
    if fusion.length:
        return "pieces", width, is_aligned, shape[1], threads
    if target_of(queue.device.kind, queue.device.arch).fixed_block:  # Each size would need compiling, and may not fit.
        return "blocks", width, is_aligned and length <= HELD * threads, shape[1], threads
    is_held = is_aligned and length <= HELD * _MOST_THREADS
    needed = ceildiv(length, (HELD if is_held else 4) * WARP_SIZE) * WARP_SIZE
    return "blocks", width, is_held, shape[1], min(needed, _MOST_THREADS)
