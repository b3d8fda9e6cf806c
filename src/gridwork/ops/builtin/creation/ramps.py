"""Evenly spaced numbers."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import DType, i64
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.plans import Plans
from gridwork.jit.launch.tables import OPERAND, OPTION
from gridwork.lang.numbers.conversion import rounded
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise.kernels import ELEMENTS_PER_CPU_BLOCK
from gridwork.ops.builtin.rows import partition
from gridwork.runtime.device import Queue


@partition.unchecked
def _ramp(out: Tensor, start: Any, step: Any, working: Any, length: CompiledIn) -> None:
    for base in range(0, length, block_dim.x):
        index = block_idx.x * length + base + thread_idx.x
        if index < len(out):
            out[index] = working(start) + rounded(working(index) * working(step))


def ramp(queue: Queue, dtype: DType, count: int, start: Any = 0, step: Any = 1, working: DType = i64) -> Tensor:
    """`start + i * step` for each `i` below `count`, computed in the type `working`."""
    return _ramps.call(queue, dtype, count, working(start), working(step), working)


def _launch(queue: Queue, dtype: DType, count: int, start: Any, step: Any, working: DType) -> Tensor:
    out = transfers.allocate(queue, dtype, (count,))
    length, threads = (ELEMENTS_PER_CPU_BLOCK, WARP_SIZE) if partition.is_cpu(queue) else (1024, partition.GPU_THREADS)
    if count:
        partition.launch(_ramp, queue, ceildiv(count, length), threads, out, start, step, working, length)
    return out


_ramps = Plans(_launch, [OPTION, OPTION, OPTION, OPERAND, OPERAND, OPTION])
