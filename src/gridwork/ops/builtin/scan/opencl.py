"""`cumsum` in two reads: one for the sum of each piece, and one that goes along each piece a tile at a time."""

import operator
from typing import Any

from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import thread_idx
from gridwork.lang.threads.synchronisation import type_of_number
from gridwork.lib.scopes import barrier, block
from gridwork.ops.builtin import OPENCL, operands
from gridwork.ops.builtin.rows import partition, planner
from gridwork.ops.builtin.rows.teams import job_of, piece_of
from gridwork.ops.builtin.scan import ops as scans
from gridwork.ops.builtin.scan.kernels import THREADS, before_and_total, or_zero
from gridwork.ops.dispatch.declaring import implement
from gridwork.runtime.device import Queue

_BYTES_PER_THREAD = 64
_LEAST_FOR_A_BLOCK = 257


@partition.unchecked
def _scan_pieces(
    items: CompiledIn, zero: Any, x: Tensor, out: Tensor, totals: Any, length: int, exclusive: CompiledIn
) -> None:
    """Scan one piece of a row with each block. A tile is transposed in shared memory, so a thread adds `items` alone.

    `totals` has the sum of each piece, or is None for whole rows.
    """
    job = job_of(block, x, 1 if totals is None else totals.shape[2])
    source, target = (piece_of(item, job, length) for item in (x, out))
    tile = shared(type_of_number(zero), (THREADS, items + 1))  # The padding keeps threads in different banks.
    numbers = tuple([k * THREADS + thread_idx.x for k in range(items)])
    start = carried = zero
    if totals is not None:
        for piece in unroll(range(thread_idx.x, job.piece, THREADS), by=1):
            start += totals[job.outer, job.inner, piece]
        start = block.sum(start)
    for base in unroll(range(0, len(source), THREADS * items), by=1):
        values = tuple([or_zero(source, base + number, zero) for number in numbers])
        for number, value in zip(numbers, values, strict=True):
            tile[divmod(number, items)] = value
        barrier()
        partial = [zero]
        for k in unroll(range(items)):
            partial.append(partial[-1] + tile[thread_idx.x, k])
        before, total = before_and_total(block, partial[-1])
        for k in unroll(range(items)):
            tile[thread_idx.x, k] = start + (carried + (before + partial[k + (not exclusive)]))
        carried += total
        barrier()
        for number in numbers:
            if base + number < len(target):
                target[base + number] = tile[divmod(number, items)]


def scan_rows(queue: Queue, x: Tensor, out: Tensor, exclusive: bool) -> Tensor:
    zero = operands.working_type(out.dtype)(0)
    source, target = partition.side_by_side(queue, x, out)
    team, n = partition.team_for(queue, source), x.shape[2]
    if team.lanes == 1 or n < _LEAST_FOR_A_BLOCK:
        return scans.scan_rows(queue, x, out, exclusive)
    items = _BYTES_PER_THREAD // zero.itemsize
    items = items if n > THREADS * items // 2 else min(items, 4)
    team = team._replace(scope=block, lanes=THREADS)
    plan, totals = partition.whole_rows(queue, source, team), None
    if partition.leaves_idle(queue, plan) and (cut := partition.in_pieces(queue, source, team)).pieces > 1:
        length = ceildiv(cut.length, THREADS * items) * THREADS * items
        plan = cut._replace(length=length, pieces=ceildiv(n, length))
        totals = planner.totals_of_pieces(queue, operator.add, zero, source, plan)
    partition.launch(_scan_pieces, queue, *plan.sizes, items, zero, source, target, totals, plan.length, exclusive)
    return out


@implement(scans.cumsum, name=OPENCL, target="opencl")
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *, exclusive: bool = False) -> Any:
    return scans.scan_by("cumsum", scan_rows, a, axis, dtype, out, exclusive)
