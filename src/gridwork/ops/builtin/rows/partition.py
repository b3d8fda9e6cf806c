"""Chooses the team that takes each row, and the pieces that long rows are cut into."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import AUTO, WARP_SIZE, Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch.python import run_length, target_of
from gridwork.lib.scopes import block, thread, warp
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.rows.teams import GPU_THREADS, Column, Team
from gridwork.runtime import recording
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of

_SMALL = 1 << 15  # So few elements are not worth a second launch.
_LEAST_COLUMNS = 16
_NEAREST_CACHE = 32 * 1024  # Of a CPU's core, in bytes.
_RESIDENT_THREADS = 2048  # Of a multiprocessor.
_LEAST_STEPS = 4  # For each thread that shares a column.
_FOR_WHOLE_ROWS = 1 << 22  # Elements. With more, memory is quicker if a block reads a kilobyte of each row.
_FOR_WHOLE_LINES = 1 << 20  # Elements. With more, a warp's accesses should cover a line, and not four sectors.


def unchecked(function: Any, **options: Any) -> Kernel:
    return Kernel(function, Options(checked=False, **options))


def launch(kernel: Kernel, queue: Queue, blocks: int | None, threads: int, *args: Any) -> None:
    """With no count of blocks, the grid is `AUTO`."""
    if recorder := recording.recorder():
        return recorder.launch(kernel, (AUTO if blocks is None else blocks, threads), args, {})
    return kernel._launch_on(queue, blocks, threads, *args)


def is_cpu(queue: Queue) -> bool:
    """Whether to plan for a CPU. `check` takes a GPU's plans."""
    return queue.device.kind == "cpu"


def blocks_can_wait(queue: Queue) -> bool:
    return queue.launches_cooperatively


def has_fixed_blocks(queue: Queue) -> bool:
    """Whether each size of block is compiled, so that one above `GPU_THREADS` may not fit."""
    return target_of(queue.device.kind, queue.device.arch).fixed_block


def _least_columns(queue: Queue, outer: int, n: int) -> int:
    """For threads to go side by side. A CPU's idle lanes cost less than gathers, if a block has enough to do."""
    if is_cpu(queue):
        return min(max(ceildiv(64, max(n, 1)), 4), _LEAST_COLUMNS)
    return _LEAST_COLUMNS // 2 if outer >= _LEAST_COLUMNS else _LEAST_COLUMNS  # A warp goes on into the next.


def side_by_side(queue: Queue, *tensors: Tensor) -> list[Tensor]:
    """Swap `outer` and `inner` if `inner` is too short, since a block's teams take neighbours along it."""
    (outer, inner, n), (between, across, along) = tensors[0].shape, tensors[0].strides
    least = _least_columns(queue, outer, n) if abs(across) < abs(along) else _LEAST_COLUMNS
    if not is_cpu(queue) and n <= WARP_SIZE and abs(across) < min(abs(along), abs(between)):
        least = 2  # Each thread has a row, and a warp goes on into the next `outer`.
    turned = [tensor.permute(1, 0, 2) for tensor in tensors] if inner < min(outer, least) else tensors
    return [with_usual_strides(tensor) for tensor in turned]


def with_usual_strides(tensor: Tensor) -> Tensor:
    """Give each axis of one element the stride of the usual case, which has been compiled."""
    (outer, inner, n), (between, across, along) = tensor.shape, tensor.strides
    along = along if n > 1 else 1
    return tensor._view(Layout._trusted(tensor.shape, (between * (outer > 1), across * (inner > 1), along)))


def vector_width(queue: Queue, *tensors: Tensor, most: int = 16) -> int:
    """How many neighbours along a row can be moved at once, in all of these."""
    width = min(run_length(queue.device, tensors), most)
    for tensor in tensors:
        *outer, along = tensor.strides
        if along != 1 or address_of(tensor) % (width * tensor.dtype.itemsize) or any(step % width for step in outer):
            return 1
    return 1 if is_cpu(queue) else width


def team_for(queue: Queue, x: Tensor, *others: Tensor, passes: int = 1) -> Team:
    """The team that suits the length and the strides of `x`'s rows."""
    (outer, inner, n), (_, across, along) = x.shape, x.strides
    is_across = inner >= _least_columns(queue, outer, n) and abs(across) < abs(along)
    is_across |= not is_cpu(queue) and abs(along) > 1 and n <= WARP_SIZE  # Lanes along it would gain nothing.
    # A CPU's lanes would gather from rows of their own, again for each pass.
    most_for_a_thread = (16 if passes == 1 else 8) if not is_cpu(queue) else 47 if passes == 1 else 12
    if is_across or n <= most_for_a_thread:
        return Team(thread, 1, 1)
    if is_cpu(queue):
        return Team(warp, WARP_SIZE, 1)
    width = vector_width(queue, x, *others)
    if n > 8 * GPU_THREADS:
        return Team(block, GPU_THREADS, width)
    return Team(warp, WARP_SIZE, width) if n > 4 * WARP_SIZE else Team(warp.split(8), 8, width)


def down_columns(queue: Queue, columns: int, n: int) -> Team:
    """A thread for each column; or several, where columns are too few to fill a GPU."""
    wanted = min(queue.device.compute_units * _RESIDENT_THREADS // max(columns, 1), n // _LEAST_STEPS)
    if is_cpu(queue) or wanted < 4:
        return Team(thread, 1, 1)
    scope = Column(WARP_SIZE if wanted < WARP_SIZE or columns * n > _FOR_WHOLE_LINES else 8)
    return Team(scope, scope._lanes, 1)


def reducing_team(queue: Queue, x: Tensor, *others: Tensor, passes: int = 1) -> Team:
    """As `team_for`, for work that needs only reductions of its team."""
    team, columns = team_for(queue, x, *others, passes=passes), x.shape[0] * x.shape[1]
    are_interleaved = 1 < columns <= _LEAST_COLUMNS and max(map(abs, x.strides[:2])) < abs(x.strides[2])
    if are_interleaved and x.shape[2] > 8 * GPU_THREADS and not is_cpu(queue):  # A block for each would read them all.
        scope = Column(1 << (columns - 1).bit_length())
        return Team(scope, scope._lanes, 1)
    is_streamed = passes == 1 and columns >= GPU_THREADS and x.size > _FOR_WHOLE_ROWS  # Pieces fill the GPU as well.
    return down_columns(queue, columns, x.shape[2]) if team.lanes == 1 and not is_streamed else team


class Partition(NamedTuple):
    """How one launch shares out the rows."""

    team: Team
    threads: int
    groups: int  # The blocks that it takes to give each row a team.
    length: int  # Of a piece.
    pieces: int
    in_registers: bool = False

    @property
    def sizes(self) -> tuple[int, int]:
        return self.groups * self.pieces, self.threads


def whole_rows(queue: Queue, x: Tensor, team: Team) -> Partition:
    threads = WARP_SIZE if is_cpu(queue) else max(GPU_THREADS, team.lanes)
    (outer, inner, _), teams = x.shape, threads // team.lanes
    groups = outer * ceildiv(inner, teams) if is_cpu(queue) else ceildiv(outer * inner, teams)
    return Partition(team, threads, groups, x.shape[2], 1)


def leaves_idle(queue: Queue, plan: Partition) -> bool:
    """Whether the plan has too few blocks to fill the device."""
    return plan.groups < 2 * queue.device.compute_units


def in_pieces(queue: Queue, x: Tensor, team: Team) -> Partition:
    """Cut rows into enough pieces to fill the device, each so short that rounding does not build up."""
    plan, n, step = whole_rows(queue, x, team), x.shape[2], team.lanes * team.width
    # A core that goes far down some columns has lost their neighbours' cache lines and pages when it comes back.
    least, most = (16, 256) if not is_cpu(queue) else (32, 32) if team.lanes == 1 else (256, 512)
    if is_cpu(queue) and team.lanes == 1:  # Unless the rows are narrow.
        most = min(max(_NEAREST_CACHE // max(abs(x.strides[2]) * x.dtype.itemsize, 1), most), 256)
    is_short = x.size <= _SMALL and n <= 512 * step if is_cpu(queue) else n <= 32 * step
    if is_short:  # One launch is quicker.
        return plan
    wanted = ceildiv(16 * queue.device.compute_units, plan.groups)
    length = min(max(ceildiv(n, wanted * step), least), most) * step
    return plan._replace(length=length, pieces=max(ceildiv(n, length), 1))


def for_pieces(queue: Queue, dtype: DType, x: Tensor, plan: Partition) -> Tensor:
    """Memory for one number from each piece, in the order in which it is written."""
    outer, inner, _ = x.shape
    if plan.team.is_across:
        return with_usual_strides(transfers.allocate(queue, dtype, (outer, plan.pieces, inner)).permute(0, 2, 1))
    return transfers.allocate(queue, dtype, (outer, inner, plan.pieces))
