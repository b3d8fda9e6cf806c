"""Adds up the sums over each piece of K, in an order that repeats, and finishes them."""

from __future__ import annotations

from typing import Any

from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.indices import block_dim, block_idx
from gridwork.ops.builtin.elementwise.kernels import coordinates
from gridwork.ops.builtin.elementwise.launch import divisor
from gridwork.ops.builtin.matmul import kernels
from gridwork.ops.builtin.rows import partition
from gridwork.ops.builtin.rows.teams import Team
from gridwork.runtime.device import Queue


@partition.unchecked
def _add(team: Team, sums: Tensor, out: Tensor, inner_axes: Any, is_turned: CompiledIn, finish: Any) -> None:
    if (index := block_idx.x * (block_dim.x // team.lanes) + team.number) < sums.shape[1]:
        total = sums.dtype(0)
        for piece in unroll(range(team.scope.rank, len(sums), team.lanes), by=4):
            total += sums[piece, index]
        (i, *place), total = coordinates(index, inner_axes), team.scope.sum(total)
        if team.scope.rank == 0:
            row, col = place[::-1] if is_turned else place
            out[i, row, col] = total if finish is None else kernels.epilogue_of(finish)(total, row, col)


def add_pieces(queue: Queue, out: Tensor, sums: Tensor, finish: Any, is_turned: bool = False) -> None:
    """`sums` is dense, and has `out`'s shape after an axis of pieces; or its transpose's, if it `is_turned`."""
    team, threads = partition.down_columns(queue, out.size, len(sums)), partition.GPU_THREADS
    arguments = team, sums.reshape(len(sums), -1), out, tuple(map(divisor, sums.shape[2:])), is_turned, finish
    partition.launch(_add, queue, ceildiv(out.size, threads // team.lanes), threads, *arguments)
