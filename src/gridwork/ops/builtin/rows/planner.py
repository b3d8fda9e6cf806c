"""Launches a `Program`: as one kernel on whole rows, or on pieces of long ones, whose results are reduced again.

No thread waits for another block, and nothing is added atomically, so the bits repeat from run to run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType, i64
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.structs import as_dtype
from gridwork.core.target import MAX_THREADS_PER_BLOCK, WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lib.scopes import block, thread, warp
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.operands import common_stride, dense_copy, is_on, merged
from gridwork.ops.builtin.rows import kernels, partition
from gridwork.ops.builtin.rows.partition import GPU_THREADS, Partition
from gridwork.ops.builtin.rows.programs import Program, Step, reduction, sliced
from gridwork.ops.builtin.rows.teams import Column, Team
from gridwork.runtime.device import Queue

_in_passes, _search = map(partition.unchecked, (kernels.in_passes, kernels.search))
# With padding, softmax fits 32 registers. A program that needs masks is quicker if it may take 64.
_padded_in_registers = partition.unchecked(kernels.in_registers)
_in_registers = partition.unchecked(kernels.in_registers, max_threads=MAX_THREADS_PER_BLOCK, min_blocks=1)
# Within the 32 registers that `ptxas` would choose, it waits for each strided load before it starts the next.
_down_columns = partition.unchecked(kernels.in_passes, max_threads=GPU_THREADS, min_blocks=4)
_LEAST_STRIDED_STEPS = 32
_LEAST_LONG_ROW = 1 << 18
_FEW_ITEMS = 4


def run(
    queue: Queue, program: Program, shape: Sequence[int], axes: Sequence[int], outs: list[Tensor], operands: list[Any]
) -> None:
    """Carry out a program whose rows lie along `axes` of `shape`.

    Each tensor has that shape, but with extents of 1 along `axes` if it has a value for each row.
    """
    inputs = [_strided(queue, item) for item in operands if isinstance(item, Tensor)]
    leader = _leader([*inputs, *outs])
    in_memory = sorted(axes, key=lambda axis: -abs(leader.strides[axis]))
    if common_stride(leader, in_memory) is None and all(shape):
        given = iter(inputs)
        operands = [next(given) if isinstance(item, Tensor) else item for item in operands]
        return _in_stages(_Slabs(queue, tuple(shape), *_longest_run(leader, in_memory)), program, outs, operands)
    if not any(program.steps[number].is_per_element for number in program.results):
        axes = in_memory  # Any order will do.
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    outer, inner = _split([*inputs, *outs], kept, sorted(kept, key=lambda axis: -abs(leader.strides[axis])))
    order = [*outer, *inner, *axes]
    # An output that cannot be viewed as rows is written elsewhere, and then copied.
    targets = [out.permute(*order) for out in outs]
    written = [
        out
        if is_on(queue, out) and all(common_stride(out, group) is not None for group in (outer, inner, axes))
        else transfers.allocate(queue, out.dtype, target.shape).permute(*map(order.index, range(out.ndim)))
        for out, target in zip(outs, targets, strict=True)
    ]
    views = iter(
        partition.side_by_side(queue, *(merged(queue, item, outer, inner, axes) for item in (*inputs, *written)))
    )
    passed = [next(views) if isinstance(item, Tensor) else item for item in operands]
    run_on_rows(queue, program, math.prod(shape[axis] for axis in axes), list(views), passed)
    for out, target, result in zip(outs, targets, written, strict=True):
        if result is not out:
            transfers.copy(target, result.permute(*order))


def _longest_run(x: Tensor, axes: list[int]) -> tuple[list[int], list[int]]:
    """The neighbours among these axes that cover the most elements with one stride, and the others."""
    runs = (axes[start:stop] for start, stop in itertools.combinations(range(len(axes) + 1), 2))
    even = (run for run in runs if common_stride(x, run) is not None)
    longest = max(even, key=lambda run: math.prod(x.shape[axis] for axis in run))
    return longest, [axis for axis in axes if axis not in longest]


def _strided(queue: Queue, tensor: Tensor) -> Tensor:
    return dense_copy(queue, tensor) if tensor._parts or not is_on(queue, tensor) else tensor


def _leader(tensors: Sequence[Tensor]) -> Tensor:
    """The first of those that cover the most memory. Threads follow its layout."""
    return max(tensors, key=lambda x: math.prod(n for n, stride in zip(x.shape, x.strides, strict=True) if stride))


def _split(tensors: list[Tensor], *orders: list[int]) -> tuple[list[int], list[int]]:
    """The kept axes, in one of these orders, as two groups; such that least is copied to give each group one stride."""

    def copied(groups: tuple[list[int], list[int]]) -> int:
        return sum(x.size for x in tensors if any(common_stride(x, group) is None for group in groups))

    outer, inner = min(((kept[:cut], kept[cut:]) for kept in orders for cut in range(len(kept) + 1)), key=copied)
    leader = _leader(tensors)  # Threads go side by side along `inner`, so its neighbours should be there.
    has_neighbours = any(leader.strides[axis] == 1 and leader.shape[axis] > 1 for axis in outer)
    return (inner, outer) if has_neighbours else (outer, inner)


def run_on_rows(queue: Queue, program: Program, length: int, outs: list[Tensor], operands: list[Any]) -> None:
    """As `run`, for tensors that are (outer, inner, `length` or 1)."""
    tensors = [item for item in (*operands, *outs) if isinstance(item, Tensor)]
    full = [item for item in tensors if item.shape[2] == length]
    full = full or [tensors[0]._broadcast((*tensors[0].shape[:2], length), "")]
    rows = _leader(full)
    plan = plan_for(queue, program, rows, *full)
    if plan.pieces > 1:
        _in_stages(_Pieces(queue, plan, rows), program, outs, operands)
    else:
        launch(queue, program, plan, rows, outs, operands)


def plan_for(queue: Queue, program: Program, rows: Tensor, *others: Tensor) -> Partition:
    """Choose the team, and between pieces, whole rows in passes, and rows in registers."""
    (outer, inner, n), is_cpu = rows.shape, partition.is_cpu(queue)
    team = partition.reducing_team(queue, rows, *others, passes=program.passes)
    whole = partition.whole_rows(queue, rows, team)
    # With several passes, pieces cost a launch and a read from memory for each, so they are only for long rows.
    if team.is_across:
        is_long = n > team.lanes * (128 if not is_cpu and partition.leaves_idle(queue, whole) else 512)
    else:
        is_long = n >= max(_LEAST_LONG_ROW, 0 if is_cpu else outer * inner << 12)
    if is_long or program.passes == 1:
        return partition.in_pieces(queue, rows, team)
    if is_cpu and team.scope is warp and n <= WARP_SIZE:
        return whole._replace(team=team._replace(items=1), in_registers=True)
    if is_cpu or (team.is_across and (rows.strides[2] != 1 or type(team.scope) is Column)):
        return whole
    if n <= _FEW_ITEMS * WARP_SIZE:  # So that a thread does little for padding, and a warp's loads are of neighbours.
        items, lanes = min(max(n + n % 2, 2), _FEW_ITEMS), 1 << (max(ceildiv(n, _FEW_ITEMS), 1) - 1).bit_length()
        width = math.gcd(partition.vector_width(queue, rows, *others, most=items), n)
        team = Team(warp.split(lanes) if lanes > 1 else thread, lanes, width, items)
        return partition.whole_rows(queue, rows, team)._replace(in_registers=True)
    needed, most = ceildiv(n, team.items), queue.device.max_threads_per_block
    if partition.has_fixed_blocks(queue):
        needed, most = 1 << (needed - 1).bit_length(), GPU_THREADS
    if needed > most:
        return partition.whole_rows(queue, rows, Team(block, most, team.width))
    width = 1 if n % team.width else team.width
    if needed > WARP_SIZE:
        return Partition(Team(block, GPU_THREADS, width), needed + -needed % WARP_SIZE, outer * inner, n, 1, True)
    return partition.whole_rows(queue, rows, Team(warp, WARP_SIZE, width))._replace(in_registers=True)


def launch(
    queue: Queue, program: Program, plan: Partition, rows: Tensor, outs: list[Tensor], operands: list[Any]
) -> None:
    """One kernel, in which each piece is a row of its own."""
    held = _in_registers if program.padding is None else _padded_in_registers
    is_strided = plan.team.is_across and plan.length >= _LEAST_STRIDED_STEPS * plan.team.lanes
    looping = _down_columns if is_strided and queue.device.kind == "cuda" else _in_passes
    kernel, pieces = (held, ()) if plan.in_registers else (looping, (plan.length, plan.pieces))
    partition.launch(kernel, queue, *plan.sizes, program, plan.team, rows, *pieces, tuple(outs), *operands)


class _Pieces(NamedTuple):
    """Long rows, cut into pieces."""

    queue: Queue
    plan: Partition
    rows: Tensor

    def for_each(self, dtype: DType) -> Tensor:
        return partition.for_pieces(self.queue, dtype, self.rows, self.plan)

    def for_rows(self, dtype: DType) -> Tensor:
        return transfers.allocate(self.queue, dtype, (*self.rows.shape[:2], 1))

    def within(self, program: Program, outs: list[Tensor], operands: list[Any]) -> None:
        launch(self.queue, program, self.plan, self.rows, outs, operands)

    def across(self, program: Program, outs: list[Tensor], operands: list[Any]) -> None:
        run_on_rows(self.queue, program, self.plan.pieces, outs, operands)


class _Slabs(NamedTuple):
    """Rows along axes that no one stride goes through. A piece lies along `inner`, and the pieces along `outer`."""

    queue: Queue
    shape: tuple[int, ...]
    inner: list[int]
    outer: list[int]

    def _without(self, *axes: int) -> tuple[int, ...]:
        return tuple(1 if axis in axes else extent for axis, extent in enumerate(self.shape))

    def for_each(self, dtype: DType) -> Tensor:
        return transfers.allocate(self.queue, dtype, self._without(*self.inner))

    def for_rows(self, dtype: DType) -> Tensor:
        return transfers.allocate(self.queue, dtype, self._without(*self.inner, *self.outer))

    def within(self, program: Program, outs: list[Tensor], operands: list[Any]) -> None:
        each = self._without(*self.inner)
        spread = [x._broadcast(each, "") if isinstance(x, Tensor) and x.shape != self.shape else x for x in operands]
        run(self.queue, program, self.shape, self.inner, outs, spread)

    def across(self, program: Program, outs: list[Tensor], operands: list[Any]) -> None:
        run(self.queue, program, self._without(*self.inner), self.outer, outs, operands)


def _in_stages(pieces: _Pieces | _Slabs, program: Program, outs: list[Tensor], operands: list[Any]) -> None:
    """Reduce each piece for the reductions that need no other, reduce those results, and then do the rest."""
    steps, operands, waiting = list(program.steps), list(operands), set[int]()
    for number, step in enumerate(steps):
        if step.function is not None and any(i in waiting or steps[i].identity is not None for i in step.inputs):
            waiting.add(number)
    ready = [number for number, step in enumerate(steps) if step.identity is not None and number not in waiting]

    def read(tensor: Tensor, is_per_element: bool) -> Step:
        operands.append(tensor)
        return Step(None, (len(operands) - 1,), tensor.dtype, is_per_element)

    def part(results: list[tuple[int, Tensor]]) -> tuple[Program, list[Tensor], list[Any]]:
        made, used = sliced(steps, [number for number, _ in results], operands)
        return made, [out for _, out in results], used

    results = list(zip(program.results, outs, strict=True))
    if not ready and isinstance(pieces, _Pieces):  # The first piece stores a row's values.
        return pieces.within(program, outs, operands)
    if not ready:
        for is_per_element, launch_part in ((False, pieces.across), (True, pieces.within)):
            if chosen := [item for item in results if steps[item[0]].is_per_element == is_per_element]:
                launch_part(*part(chosen))
        return None
    is_last = not any(steps[number].is_per_element or steps[number].identity is not None for number in waiting)
    early = [(number, out) for number, out in results if is_last and steps[number].is_per_element]
    partials = []
    for number in ready:
        step, dtype = steps[number], as_dtype(steps[number].identity.dtype)
        partials.append((len(steps), partial := pieces.for_each(dtype)))
        steps += [step._replace(inputs=step.inputs[:1], dtype=dtype), read(partial, True)]
        steps[number] = step._replace(inputs=(len(steps) - 1, *step.inputs[1:]))
    pieces.within(*part([*partials, *early]))

    if is_last:
        totals = [(number, out) for number, out in results if not steps[number].is_per_element]
    else:
        totals = [(number, pieces.for_rows(steps[number].dtype)) for number in ready]
    pieces.across(*part(totals))
    if not is_last:
        for number, total in totals:
            steps[number] = read(total, False)
        _in_stages(pieces, *part(results))


def totals_of_pieces(queue: Queue, combine: Callable[..., Any], identity: Any, rows: Tensor, plan: Partition) -> Tensor:
    totals = partition.for_pieces(queue, as_dtype(identity.dtype), rows, plan)
    launch(queue, reduction(rows.dtype, combine, identity, totals.dtype, False), plan, rows, [totals], [rows])
    return totals


def search(queue: Queue, beats: Callable[..., Any], worst: Any, x: Tensor, axes: Sequence[int], out: Tensor) -> None:
    """Write the index of the first element of each row that no other `beats`. `out` is as for `run`, and dense."""
    groups = *_split([x := _strided(queue, x), out], [axis for axis in range(x.ndim) if axis not in axes]), axes
    (rows, out), known = partition.side_by_side(queue, merged(queue, x, *groups), merged(queue, out, *groups)), None
    while (plan := partition.in_pieces(queue, rows, partition.reducing_team(queue, rows))).pieces > 1:
        best, indices = (partition.for_pieces(queue, dtype, rows, plan) for dtype in (as_dtype(worst.dtype), i64))
        partition.launch(_search, queue, *plan.sizes, plan.team, beats, worst, rows, known, indices, best, plan.length)
        rows, known = best, indices
    partition.launch(_search, queue, *plan.sizes, plan.team, beats, worst, rows, known, out, None, plan.length)
