"""Launches `function(index, *arguments)` for each index below a count.

It is for counts that depend on data, so that no plan would serve twice. A plain launch is native for any count.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.target import WARP_SIZE
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.ops.builtin.elementwise.kernels import ELEMENTS_PER_CPU_BLOCK
from gridwork.ops.builtin.rows import partition
from gridwork.runtime import recording
from gridwork.runtime.device import Queue

_GPU_TURNS = 4


def for_each_index(function: Callable[..., None]) -> Callable[..., None]:
    """Gives `launch(queue, count, *arguments)`. At least one of the arguments must be a tensor of that queue."""

    def on_a_cpu(count: int, *arguments: Any) -> None:
        start = block_idx.x * ELEMENTS_PER_CPU_BLOCK
        for base in range(start, min(start + ELEMENTS_PER_CPU_BLOCK, count), WARP_SIZE):
            if (index := base + thread_idx.x) < count:
                function(index, *arguments)

    def on_a_gpu(count: int, *arguments: Any) -> None:
        for turn in unroll(range(_GPU_TURNS)):
            if (index := (block_idx.x * _GPU_TURNS + turn) * block_dim.x + thread_idx.x) < count:
                function(index, *arguments)

    for kernel in (on_a_cpu, on_a_gpu):
        kernel.__name__ = function.__name__
    for_cpus = partition.unchecked(on_a_cpu), WARP_SIZE, ELEMENTS_PER_CPU_BLOCK
    for_gpus = partition.unchecked(on_a_gpu), partition.GPU_THREADS, _GPU_TURNS * partition.GPU_THREADS

    def launch(queue: Queue, count: int, *arguments: Any) -> None:
        kernel, threads, length = for_cpus if partition.is_cpu(queue) else for_gpus
        if count and recording.count:
            partition.launch(kernel, queue, -(-count // length), threads, count, *arguments)
        elif count:
            kernel[-(-count // length), threads](count, *arguments)

    return launch
