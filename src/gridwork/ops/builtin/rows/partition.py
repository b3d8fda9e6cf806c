"""Chooses the team that takes each row, and the pieces that long rows are cut into."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE, Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch import recipes
from gridwork.jit.launch.python import run_length
from gridwork.lib.scopes import block, thread, warp
from gridwork.ops.builtin.rows.teams import Team
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of

GPU_THREADS = 256
LEAST_LONG_ROW = 1 << 18
_LEAST_COLUMNS = 16  # For threads to go side by side.


def unchecked(function: Any, **options: Any) -> Kernel:
    return Kernel(function, Options(checked=False, **options))


def launch(kernel: Kernel, queue: Queue, blocks: int | None, threads: int, *args: Any) -> None:
    """With no count of blocks, the grid is `AUTO`."""
    recipes.launch(kernel, queue, blocks, threads, *args)


def is_cpu(queue: Queue) -> bool:
    """`check` takes a GPU's plans."""
    return queue.device.kind == "cpu"


def blocks_can_wait(queue: Queue) -> bool:
    return "grid_sync" in queue.device.features


def are_long(rows: int, length: int) -> bool:
    """Whether a block for each row would take far longer than all blocks on each."""
    return length >= max(LEAST_LONG_ROW, rows << 12)


def side_by_side(*tensors: Tensor) -> list[Tensor]:
    """Teams in a block take neighbours along `inner`, so there should be enough of those."""
    outer, inner, _ = tensors[0].shape
    turned = [tensor.permute(1, 0, 2) for tensor in tensors] if inner < min(outer, _LEAST_COLUMNS) else tensors
    return [settled(tensor) for tensor in turned]


def settled(tensor: Tensor) -> Tensor:
    """An axis with one element may have any stride. It gets that of the usual case, which has been compiled."""
    (outer, inner, n), (between, across, along) = tensor.shape, tensor.strides
    along = along if n > 1 else 1
    return tensor._view(Layout._trusted(tensor.shape, (between * (outer > 1), across * (inner > 1), along)))


def run_width(queue: Queue, *tensors: Tensor) -> int:
    """How many neighbours along a row can be moved at once, in all of these."""
    width = run_length(queue.device, tensors)
    for tensor in tensors:
        *outer, along = tensor.strides
        if along != 1 or address_of(tensor) % (width * tensor.dtype.itemsize) or any(step % width for step in outer):
            return 1
    return 1 if is_cpu(queue) else width


def team_for(queue: Queue, x: Tensor, *others: Tensor) -> Team:
    (_, inner, n), (_, across, along) = x.shape, x.strides
    is_across = inner >= _LEAST_COLUMNS and abs(across) < abs(along)
    if is_across or n <= (WARP_SIZE if is_cpu(queue) else 8):
        return Team(thread, 1, 1)
    if is_cpu(queue):
        return Team(warp, WARP_SIZE, 1)
    width = run_width(queue, x, *others)
    if n > 8 * GPU_THREADS:
        return Team(block, GPU_THREADS, width)
    return Team(warp, WARP_SIZE, width) if n > 4 * WARP_SIZE else Team(warp.split(8), 8, width)


class Plan(NamedTuple):
    team: Team
    threads: int
    groups: int  # The blocks that it takes to give each row a team.
    length: int  # Of a piece.
    pieces: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.groups * self.pieces, self.threads


def whole_rows(queue: Queue, x: Tensor, team: Team) -> Plan:
    threads = WARP_SIZE if is_cpu(queue) else max(GPU_THREADS, team.lanes)
    return Plan(team, threads, x.shape[0] * ceildiv(x.shape[1], threads // team.lanes), x.shape[2], 1)


def leaves_idle(queue: Queue, plan: Plan) -> bool:
    """If it does, pieces are worth a second read."""
    return plan.groups < 2 * queue.device.compute_units


def length_of_pieces(queue: Queue, n: int, groups: int, step: int, least: int, most: int) -> int:
    """From `least` to `most` steps: enough pieces to fill the device, so short that rounding does not build up."""
    wanted = ceildiv(16 * queue.device.compute_units, groups)
    return min(max(ceildiv(n, wanted * step), least), most) * step


def in_pieces(queue: Queue, x: Tensor, team: Team) -> Plan:
    plan, n, step = whole_rows(queue, x, team), x.shape[2], team.lanes * team.width
    # A core that goes far down some columns has lost their neighbours' cache lines and pages when it comes back.
    least, most = (16, 256) if not is_cpu(queue) else (32, 32) if team.lanes == 1 else (256, 512)
    length = length_of_pieces(queue, n, plan.groups, step, least, most)
    return plan._replace(length=length, pieces=max(ceildiv(n, length), 1))
