"""Lists the places where a mask is true, or the elements at those places."""

from __future__ import annotations

import gridwork.ops as ops
from gridwork.core.dtypes import i32, i64
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise.kernels import ELEMENTS_PER_CPU_BLOCK
from gridwork.ops.builtin.rows import partition


@partition.unchecked
def _compact(mask: Tensor, counts: Tensor, values: Tensor | None, out: Tensor, turns: CompiledIn) -> None:
    """`counts` is the mask's running sum."""
    for turn in unroll(range(turns), by=min(turns, 4)):
        index = (block_idx.x * turns + turn) * block_dim.x + thread_idx.x
        if index < len(mask) and mask[index]:
            out[counts[index] - 1] = index if values is None else values[index]


def flat(x: Tensor) -> Tensor:
    return x._view(Layout._trusted((x.size,), (1,))) if transfers.is_dense(x) else ops.ravel(x)


def compacted(mask: Tensor, values: Tensor | None = None) -> Tensor:
    """Both are vectors. It waits, to learn how many there are."""
    counts = ops.cumsum(mask, dtype=i32 if mask.size <= i32.max else i64)
    queue, total = counts._storage.queue, int(counts[-1]) if mask.size else 0
    out = transfers.allocate(queue, i64 if values is None else values.dtype, (total,))
    if total:  # No plan could serve, since the size is new each time. A plain launch is native for any size.
        threads = WARP_SIZE if partition.is_cpu(queue) else partition.GPU_THREADS
        turns = ELEMENTS_PER_CPU_BLOCK // threads if partition.is_cpu(queue) else 4
        _compact[ceildiv(mask.size, turns * threads), threads](mask, counts, values, out, turns)
    return out
