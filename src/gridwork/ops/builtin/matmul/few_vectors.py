"""A matrix times a few vectors. Memory sets its speed, so it is a sum along rows, by the row engine's teams."""

import functools
from collections.abc import Callable
from typing import Any

from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.python import run_length
from gridwork.lang.python.ranges import unroll
from gridwork.lib.scopes import block, thread, warp
from gridwork.lib.tiles.precisions import sum_type
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.matmul import cpu_columns
from gridwork.ops.builtin.matmul.pieces import add_pieces
from gridwork.ops.builtin.rows import partition
from gridwork.ops.builtin.rows.teams import Team, fold, is_past_end, job_of, read_vector
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of

_MOST_VECTORS, _MOST_ON_A_CPU = 8, 4
_DEPTH_FOR_A_VECTOR = 128  # On a CPU, that pays for adding up a warp's lanes.
_LEAST_FOR_A_WARP, _CPU_RUN_BYTES = 256, 32
_THREADS_PER_UNIT = 768  # That keep a GPU's memory busy.


@partition.unchecked
def _sum_products(
    team: Team, shape: CompiledIn, are_adjacent: CompiledIn, matrix: Tensor, vectors: Tensor, out: Tensor, length: int
) -> None:
    """`out[piece, batch, vector, row]` is the sum over one piece of K. A team takes `shape` rows and vectors.

    If its rows `are_adjacent` in memory, one load has an element of each. Otherwise they lie far apart.
    """
    (rows, count), kind, slots = shape, sum_type(matrix.dtype, vectors.dtype), ceildiv(matrix.shape[1], shape[0])
    batch, slot, piece = job = job_of(team.scope, matrix[:, :slots], len(out))
    if is_past_end(team.scope, job, matrix[:, :slots]):
        return
    numbers, first = tuple([slot * rows + r if are_adjacent else slot + r * slots for r in range(rows)]), piece * length

    def read(row: Tensor, start: int, width: int, exists: Any) -> Any:
        found = (kind(0),) * width
        if exists:
            found = tuple([kind(value) for value in read_vector(row, start, width)])
        return found

    def add(totals: Any, start: int, width: int) -> Any:
        k, last = first + start, vectors.shape[1] - 1
        right = [read(vectors[batch, min(v, last)], k, width, True) for v in range(count)]
        if are_adjacent:
            left = [(value,) for value in read(matrix[batch, :, k], numbers[0], rows, numbers[0] < matrix.shape[1])]
        else:
            left = [read(matrix[batch, number], k, width, number < matrix.shape[1]) for number in numbers]
        for w in unroll(range(width)):
            totals = tuple([total + left[at // count][w] * right[at % count][w] for at, total in enumerate(totals)])
        return totals

    for at, total in enumerate(fold(team, min(length, matrix.shape[2] - first), (kind(0),) * (rows * count), add)):
        row, vector, total = numbers[at // count], at % count, team.scope.sum(total)
        if team.scope.rank == 0 and row < out.shape[3] and vector < out.shape[2]:
            out[piece, batch, vector, row] = total


def suits(queue: Queue, a: Tensor, b: Tensor) -> bool:
    """Whether this beats tiles. A CPU has registers for few sums, and its warps take long to add their lanes."""
    (_, m, k), n = a.shape, b.shape[2]
    count, along = min(m, n), a.strides[2] if n <= m else b.strides[1]
    if not partition.is_cpu(queue):
        return count <= _MOST_VECTORS
    return count <= _MOST_ON_A_CPU and k >= (_DEPTH_FOR_A_VECTOR if along == 1 else WARP_SIZE) * (count - 1)


def launch(queue: Queue, out: Tensor, a: Tensor, b: Tensor, finish: Any) -> None:
    """As `ops.launch`, for a product that this `suits`."""
    (_, m, n), k, kind = out.shape, a.shape[2], sum_type(a.dtype, b.dtype)
    matrix, vectors = (a, b.permute(0, 2, 1)) if n <= m else (b.permute(0, 2, 1), a)
    if k > 1 and vectors.strides[2] != 1:
        vectors = transfers.copy_of(queue, vectors)
    matrix, vectors = (partition.with_usual_strides(item) for item in (matrix, vectors))
    fill: Callable[[Tensor], None]
    if partition.is_cpu(queue) and matrix.strides[1] == 1 and max(m, n) >= WARP_SIZE:
        length, fill = cpu_columns.PIECE, functools.partial(cpu_columns.launch, queue, kind, matrix.mT, vectors)
    else:
        length, fill = _by_teams(queue, matrix, vectors)
    pieces, turned = max(ceildiv(k, length), 1), out.mT if n <= m else out  # It is (batch, vector, row).
    is_direct = pieces == 1 and finish is None
    fill(sums := turned[None] if is_direct else transfers.allocate(queue, kind, (pieces, *turned.shape)))
    if not is_direct:
        add_pieces(queue, out, sums, finish, is_turned=n <= m)


def _by_teams(queue: Queue, matrix: Tensor, vectors: Tensor) -> tuple[int, Callable[[Tensor], None]]:
    """The length of a piece of K, and what launches the pieces' sums."""
    (_, height, k), is_cpu = matrix.shape, partition.is_cpu(queue)
    team, count = partition.team_for(queue, matrix, vectors, passes=2), 1 << (vectors.shape[1] - 1).bit_length()
    team = team._replace(scope=warp, lanes=WARP_SIZE) if team.scope is block else team
    if is_cpu and matrix.strides[1] == 1 and height >= 4 and k > 1:  # Idle lanes cost less than gathers.
        team = Team(thread, 1, 1)
    elif is_cpu and matrix.strides[2] == 1 and height >= WARP_SIZE and k < _LEAST_FOR_A_WARP:
        team = Team(thread, 1, _CPU_RUN_BYTES // max(matrix.dtype.itemsize, 4))  # Their runs are turned by shuffles.
    rows = 1 if height < (WARP_SIZE if team.lanes == 1 else 4) else 4 if count <= 2 else 2
    rows = max(rows // (2 * count), 1) if is_cpu else rows  # Each sum is a warp's worth of registers.
    offsets = address_of(matrix) // matrix.dtype.itemsize, matrix.strides[0], matrix.strides[2], height
    is_aligned = rows <= run_length(queue.device, [matrix]) and not any(item % rows for item in offsets)
    are_adjacent = team.lanes == 1 and matrix.strides[1] == 1 and is_aligned and not is_cpu

    plan, step = partition.whole_rows(queue, matrix[:, : ceildiv(height, rows)], team), team.lanes * team.width
    threads = queue.device.compute_units * (4 * WARP_SIZE if is_cpu else _THREADS_PER_UNIT)
    # In steps of a team. The most keeps rounding down, and down a CPU's columns keeps their pages in reach.
    least, most = (
        ((32 * count,) * 2 if is_cpu else (16, 1024)) if team.lanes == 1 else (256, 1024) if is_cpu else (8, 512)
    )
    length = min(max(ceildiv(k, max(threads // (plan.groups * plan.threads), 1) * step), least), most) * step

    def fill(sums: Tensor) -> None:
        arguments = team, (rows, count), are_adjacent, matrix, vectors, sums, length
        _sum_products._launch_on(queue, plan.groups * len(sums), plan.threads, *arguments)

    return length, fill
