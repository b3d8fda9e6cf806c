"""`gw.cuda`: what only NVIDIA GPUs have."""

from gridwork.lang.nvidia.hopper.groups import (
    barrier_arrive,
    barrier_sync,
    cluster_rank,
    cluster_sync,
    elect,
    setmaxnreg,
)
from gridwork.lang.nvidia.hopper.mbarriers import mbarrier
from gridwork.lang.nvidia.hopper.tma import fence_async, tensor_map, tma_commit, tma_load, tma_store, tma_wait
from gridwork.lang.nvidia.hopper.wgmma import wgmma, wgmma_commit, wgmma_fence, wgmma_operand, wgmma_wait
from gridwork.lang.nvidia.ptx import asm
from gridwork.lang.nvidia.tensor_cores import cp_async, cp_async_commit, cp_async_wait, ldmatrix, mma, stmatrix

# fmt: off
__all__ = [  # noqa: RUF022 (grouped by subject)
    "asm", "mma", "ldmatrix", "stmatrix", "cp_async", "cp_async_commit", "cp_async_wait",
    "mbarrier", "barrier_sync", "barrier_arrive", "cluster_rank", "cluster_sync", "elect", "setmaxnreg",
    "tensor_map", "tma_load", "tma_store", "tma_commit", "tma_wait", "fence_async",
    "wgmma", "wgmma_operand", "wgmma_fence", "wgmma_commit", "wgmma_wait",
]
# fmt: on
