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
from gridwork.ops.builtin import OPENCL
from gridwork.ops.builtin.rows import partition, reductions
from gridwork.ops.builtin.rows.teams import job_of
from gridwork.ops.builtin.scan import ops as scans
from gridwork.ops.builtin.scan.kernels import THREADS, before_and_total, or_zero
from gridwork.ops.dispatch.declaring import implement
from gridwork.runtime.device import Queue

_BYTES_EACH = 64
_LEAST_FOR_A_BLOCK = 257


@partition.unchecked
def _scan_pieces(
    each: CompiledIn, zero: Any, x: Any, out: Any, totals: Any, length: Any, exclusive: CompiledIn
) -> None:
    """A tile is turned round in shared memory, so that each thread can add up `each` neighbours by itself.

    `totals` has the sum of each piece, or is None for whole rows.
    """
    job = job_of(block, x, 1 if totals is None else totals.shape[2])
    source, target = (item[job.outer, job.inner, job.piece * length :][:length] for item in (x, out))
    tile = shared(type_of_number(zero), (THREADS, each + 1))  # The padding keeps threads in different banks.
    numbers = tuple([k * THREADS + thread_idx.x for k in range(each)])
    start = carried = zero
    if totals is not None:
        for piece in unroll(range(thread_idx.x, job.piece, THREADS), by=1):
            start += totals[job.outer, job.inner, piece]
        start = block.sum(start)
    for base in unroll(range(0, len(source), THREADS * each), by=1):
        values = tuple([or_zero(source, base + number, zero) for number in numbers])
        for number, value in zip(numbers, values, strict=True):
            tile[divmod(number, each)] = value
        barrier()
        partial = [zero]
        for k in unroll(range(each)):
            partial.append(partial[-1] + tile[thread_idx.x, k])
        before, total = before_and_total(block, partial[-1])
        for k in unroll(range(each)):
            tile[thread_idx.x, k] = start + (carried + (before + partial[k + (not exclusive)]))
        carried += total
        barrier()
        for number in numbers:
            if base + number < len(target):
                target[base + number] = tile[divmod(number, each)]


def scan_rows(queue: Queue, x: Tensor, out: Tensor, exclusive: bool) -> Tensor:
    zero = reductions.working_type(out.dtype)(0)
    source, target = partition.side_by_side(x, out)
    team, n = partition.team_for(queue, source), x.shape[2]
    if team.lanes == 1 or n < _LEAST_FOR_A_BLOCK:
        return scans.scan_rows(queue, x, out, exclusive)
    each = _BYTES_EACH // zero.itemsize
    each = each if n > THREADS * each // 2 else min(each, 4)
    team = team._replace(scope=block, lanes=THREADS)
    plan, totals = partition.whole_rows(queue, source, team), None
    if partition.leaves_idle(queue, plan) and (cut := partition.in_pieces(queue, source, team)).pieces > 1:
        length = ceildiv(cut.length, THREADS * each) * THREADS * each
        plan = cut._replace(length=length, pieces=ceildiv(n, length))
        totals = reductions.totals_of_pieces(queue, operator.add, zero, source, plan)
    partition.launch(_scan_pieces, queue, *plan.sizes, each, zero, source, target, totals, plan.length, exclusive)
    return out


@implement(scans.cumsum, name=OPENCL, target="opencl")
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *, exclusive: bool = False) -> Any:
    return scans.cumsum_by(scan_rows, a, axis, dtype, out, exclusive)
