"""Products on a GPU in small blocks: a block for each tile of the result, and for each piece of K if they are few.

Any strides will do, no block waits for another, and small tiles leave room for several blocks on a multiprocessor. So
this is the quick way for all but large products.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from gridwork.core.dtypes import bf16, f16, f32, f64
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.threads.indices import block_idx
from gridwork.lib.matmul import epilogue
from gridwork.lib.matmul.epilogue import Finish
from gridwork.lib.matmul.loop import Worker
from gridwork.lib.matmul.plans import Tiling
from gridwork.lib.matmul.problem import checked
from gridwork.lib.scopes import block
from gridwork.lib.tiles.precisions import sum_type
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise.kernels import coordinates
from gridwork.ops.builtin.elementwise.launch import divisor
from gridwork.ops.builtin.matmul import costs, kernels
from gridwork.ops.builtin.matmul.costs import Cost
from gridwork.ops.builtin.matmul.pieces import add_pieces
from gridwork.ops.builtin.rows import partition
from gridwork.runtime.device import Queue


@dataclasses.dataclass(frozen=True)
class Choice:
    height: int
    width: int
    depth: int
    threads: int
    stages: int


# By the bytes in an element, and by whether both operands have aligned lines.
_COSTS = {
    (2, True): {
        Choice(32, 32, 16, 64, 2): Cost(56, 103, 268, 200),
        Choice(16, 64, 64, 128, 4): Cost(122, 256, 264),
        Choice(64, 16, 64, 128, 4): Cost(148, 241, 269),
        Choice(64, 64, 64, 128, 4): Cost(211, 437, 287),
        Choice(128, 128, 64, 256, 3): Cost(431, 1138, 479),
    },
    (2, False): {
        Choice(64, 16, 16, 64, 2): Cost(126, 167, 450, 200),
        Choice(32, 32, 16, 64, 2): Cost(163, 223, 684),
        Choice(16, 64, 16, 64, 2): Cost(126, 167, 450, 200),
        Choice(16, 64, 64, 128, 4): Cost(899, 754, 1643, 200),
        Choice(32, 64, 32, 128, 3): Cost(480, 600, 1200, 200),
        Choice(64, 64, 16, 128, 2): Cost(270, 450, 590, 200),
        Choice(128, 32, 16, 128, 2): Cost(340, 500, 650, 200),
        Choice(64, 128, 16, 128, 2): Cost(460, 800, 660, 200),
    },
    (4, True): {
        Choice(32, 32, 8, 64, 3): Cost(109, 64, 398),
        Choice(16, 64, 32, 128, 3): Cost(379, 102, 669),
        Choice(64, 16, 32, 128, 3): Cost(401, 103, 692),
        Choice(32, 64, 16, 128, 3): Cost(328, 82, 550),
        Choice(64, 64, 16, 128, 3): Cost(488, 150, 714),
        Choice(128, 128, 16, 256, 3): Cost(1619, 682, 1867, 200),
    },
    (4, False): {
        Choice(32, 32, 8, 64, 3): Cost(109, 157, 314),
        Choice(16, 64, 32, 128, 3): Cost(522, 170, 921),
        Choice(64, 16, 32, 128, 3): Cost(514, 168, 939),
        Choice(64, 64, 16, 128, 3): Cost(655, 315, 700),
        Choice(128, 32, 16, 128, 3): Cost(600, 500, 1200),
        Choice(128, 64, 16, 128, 3): Cost(1051, 951, 1355),
    },
    (8, True): {
        Choice(32, 32, 16, 64, 3): Cost(125, 183, 399),
        Choice(16, 64, 32, 128, 3): Cost(292, 356, 420),
        Choice(64, 16, 32, 128, 3): Cost(318, 325, 417),
        Choice(32, 64, 16, 128, 3): Cost(213, 311, 409),
        Choice(64, 64, 16, 128, 3): Cost(357, 717, 544),
        Choice(128, 128, 16, 256, 3): Cost(1157, 3704, 1228),
    },
    (8, False): {
        Choice(32, 32, 16, 64, 3): Cost(177, 265, 500),
        Choice(16, 64, 32, 128, 3): Cost(417, 348, 653),
        Choice(64, 16, 32, 128, 3): Cost(424, 327, 661),
        Choice(64, 64, 16, 128, 3): Cost(459, 1100, 725),
    },
}

# Those latencies are with operands in the L2 cache. A step of larger ones takes this many nanoseconds more.
_CACHED_BYTES, _WAIT_FOR_MEMORY = 32 << 20, 250


class Plan(NamedTuple):
    duration: float
    choice: Choice
    pieces: int


def choose(queue: Queue, out: Tensor, a: Tensor, b: Tensor) -> Plan | None:
    if queue.device.kind not in ("cuda", "check") or a.dtype is not b.dtype or a.dtype not in (f16, bf16, f32, f64):
        return None
    (count, m, n), units, moved = out.shape, queue.device.compute_units, costs.bytes_in(out, a, b)
    wait = _WAIT_FOR_MEMORY * (moved > _CACHED_BYTES)

    def plans(choice: Choice, cost: Cost) -> Iterator[Plan]:
        cost = cost._replace(latency=cost.latency + wait)
        tiles, steps = count * ceildiv(m, choice.height) * ceildiv(n, choice.width), ceildiv(a.shape[2], choice.depth)
        for pieces in {max(min(each * units // tiles, steps // 2), 1) for each in (0, 1, 2, 4, 8)}:
            adding = costs.LAUNCH + costs.of_moving(2 * pieces * out.size * max(a.dtype.itemsize, 4), units)
            duration = cost.of(tiles * pieces, ceildiv(steps, pieces), moved, units) + adding * (pieces > 1)
            yield Plan(duration, choice, pieces)

    table = _COSTS[a.dtype.itemsize, costs.has_aligned_lines(a) and costs.has_aligned_lines(b)]
    return min((plan for item in table.items() for plan in plans(*item)), key=lambda plan: plan.duration)


@partition.unchecked
def _multiply(
    out: Tensor, a: Tensor, b: Tensor, precision: Any, choice: CompiledIn, inner_axes: Any, steps: int, finish: Any
) -> None:
    """`out` has a batch for each piece of K, and a piece is `steps` tiles deep."""
    piece, i, row, col = coordinates(block_idx.x, inner_axes)
    _, problem = checked(a[i], b[i], out[piece, i], 1, 0, kernels.epilogue_of(finish), precision)
    shape, corner = (choice.height, choice.width), (row * choice.height, col * choice.width)
    own = range(piece * steps, min((piece + 1) * steps, ceildiv(a.shape[2], choice.depth)))
    sums = Worker(block, Finish()).product(problem, Tiling(*shape, choice.depth, choice.stages, shape), corner, own)
    epilogue.store(block, problem, Finish(), epilogue.kept(problem, sums), corner)


def launch(queue: Queue, plan: Plan, out: Tensor, a: Tensor, b: Tensor, precision: Any, finish: Any) -> None:
    _, choice, pieces = plan
    (count, m, n), all_steps = out.shape, max(ceildiv(a.shape[2], choice.depth), 1)
    steps = ceildiv(all_steps, pieces)
    pieces, tiles = ceildiv(all_steps, steps), (count, ceildiv(m, choice.height), ceildiv(n, choice.width))
    sums = out[None] if pieces == 1 else transfers.allocate(queue, sum_type(a.dtype, b.dtype), (pieces, *out.shape))
    arguments = sums, a, b, precision, choice, tuple(map(divisor, tiles)), steps, finish if pieces == 1 else None
    _multiply._launch_on(queue, pieces * tiles[0] * tiles[1] * tiles[2], choice.threads, *arguments)
    if pieces > 1:
        add_pieces(queue, out, sums, finish)
