"""The state of a batch as it runs, and the operations that need more than their operands."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from gridwork.core.arithmetic import to_bits
from gridwork.core.dtypes import bool_, u64
from gridwork.core.errors import Error
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Op, PointerType, Value
from gridwork.targets.interpreter import mbarriers, reports, tensor_cores, tma, wgmma
from gridwork.targets.interpreter.accesses import access
from gridwork.targets.interpreter.arithmetic import all_within, in_range
from gridwork.targets.interpreter.lanes import RANK_BITS, Batch, Group, Register, coordinates
from gridwork.targets.interpreter.program import as_lanes
from gridwork.targets.rules import Rules

if TYPE_CHECKING:
    from gridwork.targets.interpreter.launch import Launch

RULES = Rules(dict.fromkeys(("load", "store", "atomic"), access))
RULES.update(tensor_cores.RULES | mbarriers.RULES | tma.RULES | wgmma.RULES)
rule = RULES.rule


class Machine:
    def __init__(self, launch: Launch, batch: Batch) -> None:
        self.launch, self.batch, self.program, self.order = launch, batch, launch.program, launch.order
        self.registers: dict[Value, Register] = defaultdict(Register)
        self.faulted: np.ndarray | None = None
        # For each check of indices that has failed: when it last did in each lane, then the indices and extents.
        self.bad_indices: dict[Op, np.ndarray] = {}
        self.failed_checks = 0
        self.copies = tensor_cores.Copies(batch.size)
        self.barriers, self.bulk = mbarriers.Barriers(), tma.Bulk()
        self.order.begin(batch)
        for buffer in launch.buffers:
            buffer.renew(self.program, batch)

    def fault(self, group: Group, error: Error | None, uninitialised: Any = None) -> None:
        if self.faulted is None:
            self.faulted = np.zeros(self.batch.size, bool)
        self.faulted[group.lanes] = True
        if error:
            self.launch.note(error, uninitialised)

    def check_guard(self, op: Op, group: Group, guard: Any) -> None:
        if guard.all() or not op.attrs["site"]:
            return
        failed, launch = group.only(~guard) if guard.ndim else group, self.launch
        error = None
        if launch.error is None:
            types = [parameter.type for parameter in self.program.function.body.params]
            parameters = [
                to_bits(number, u64 if isinstance(type, PointerType) else type)
                for number, type in zip(launch.arguments, types, strict=True)
            ]
            record = [*self.records(op, failed, [])[0].tolist(), *launch.grid, *launch.block, *parameters]
            error = launch.host.fault(record, self._blame(op.operands[0], failed.lanes[0]))
        self.fault(failed, error)

    def _blame(self, guard: Value, lane: int) -> str:
        """Of the checks that the guard is made from, the one that failed last in this lane has the bad index."""
        sources = self.program.behind([guard], lambda value: value.type is bool_)
        checks = [(self.bad_indices[value.op][:, lane], value.op) for value in sources if value.op in self.bad_indices]
        found, op = max(checks, key=lambda check: check[0][0], default=(np.zeros(1), None))
        return reports.bad_index(op.attrs["axes"], found[1:].tolist()) if op and found[0] else ""

    def records(self, op: Op, group: Group, values: Any) -> np.ndarray:
        blocks, ranks = coordinates(group["thread"] >> RANK_BITS, self.batch.grid), group["rank"]
        columns = [op.attrs["site"], *blocks, *coordinates(ranks, self.batch.block)]
        columns += [value.view(f"u{value.itemsize}") for value in values]
        records = np.empty((group.size, len(columns)), np.uint64)
        for place, column in enumerate(columns):
            records[:, place] = column
        return records


# Indices.


@rule("block_dim", "grid_dim")
def _launch_size(machine: Machine, op: Op, group: Group) -> Any:
    return np.int64((machine.batch.block if op.name == "block_dim" else machine.batch.grid)[op.attrs["axis"]])


@rule("thread_idx", "block_idx")
def _index(machine: Machine, op: Op, group: Group) -> Any:
    batch, axis = machine.batch, op.attrs["axis"]
    if (op.name, axis) not in group.memo:
        if op.name == "thread_idx":
            table, column = coordinates(np.arange(batch.block_size), batch.block)[axis], "rank"
        else:
            table, column = coordinates(np.arange(batch.blocks) + batch.first_block, batch.grid)[axis], "block"
        group.memo[op.name, axis] = table[group[column]] if (table != table[0]).any() else table[0]
    return group.memo[op.name, axis]


@rule("thread_rank")
def _thread_rank(machine: Machine, op: Op, group: Group) -> Any:
    return group["rank"]


# Memory.


@rule("shared", "workspace", "table")
def _allocation(machine: Machine, op: Op, group: Group, *extents: Any) -> Any:
    return machine.launch.numbers[op.result]


@rule("local")
def _local(machine: Machine, op: Op, group: Group) -> Any:
    number = machine.launch.numbers[op.result]
    buffer = machine.launch.buffers[number]
    buffer.storage.initialised.reshape(machine.batch.size, buffer.pitch)[group.lanes] = 0  # It is new at each call.
    return number


@rule("keep_apart", "pin", "same_in_warp", "setmaxnreg", "tma_prefetch", "follow_last_launch")
def _hint(machine: Machine, op: Op, group: Group, value: Any = None) -> Any:
    """It matters only to an optimiser, or to the hardware."""
    return value


@rule("address")
def _address(machine: Machine, op: Op, group: Group, pointer: Any) -> Any:
    return np.array([buffer.address for buffer in machine.launch.buffers], np.uint64)[pointer]


@rule("fence")
def _fence(machine: Machine, op: Op, group: Group) -> None:
    assert machine.order.handoffs is not None
    machine.order.handoffs.fence(group, op.attrs["scope"])


@rule("in_bounds")
def _in_bounds(machine: Machine, op: Op, group: Group, *numbers: Any) -> Any:
    for place in range(0, len(numbers), 2):
        if (extent := numbers[place + 1]).ndim or not all_within(numbers[place], 0, extent):
            break
    else:
        return np.True_
    valid = functools.reduce(operator.and_, map(in_range, numbers[::2], numbers[1::2]))
    if valid.all():
        return np.True_
    if op not in machine.bad_indices:
        machine.bad_indices[op] = np.zeros((1 + len(numbers), machine.batch.size), np.int64)
    machine.failed_checks += 1
    for row, number in zip(machine.bad_indices[op], (machine.failed_checks * ~valid, *numbers), strict=True):
        row[group.lanes] = number
    return valid


# Warps. The scheduler lets a group through only with all that is left of each of its warps.


@rule("shuffle")
def _shuffle(machine: Machine, op: Op, group: Group, value: Any, lane: Any) -> Any:
    if not value.ndim:
        return value
    if "seats" not in group.memo:
        seats = np.full(machine.batch.blocks * machine.batch.warps_in_block * WARP_SIZE, -1)
        seats[group["warp"] * WARP_SIZE + group["rank"] % WARP_SIZE] = np.arange(group.size)
        group.memo["seats"] = seats
    sources = group.memo["seats"][group["warp"] * WARP_SIZE + (lane & (WARP_SIZE - 1))]
    return np.where(sources < 0, value, value[sources])


@rule("ballot")
def _ballot(machine: Machine, op: Op, group: Group, flag: Any) -> Any:
    bits = as_lanes(flag, group.size).astype(np.int64) << (group["rank"] & (WARP_SIZE - 1))
    return np.bincount(group["warp"], weights=bits).astype(np.uint32)[group["warp"]]


@rule("elect")
def _elect(machine: Machine, op: Op, group: Group) -> Any:
    tensor_cores.is_whole(machine, op, group)
    return group["rank"] % WARP_SIZE == 0


@rule("head_count")
def _head_count(machine: Machine, op: Op, group: Group) -> Any:
    return machine.batch.running_in("block")[group["block"]].astype(np.uint32)


# Messages.


@rule("require")
def _require(machine: Machine, op: Op, group: Group, guard: Any) -> None:
    machine.check_guard(op, group, guard)


@rule("faulted")
def _faulted(machine: Machine, op: Op, group: Group) -> Any:
    return np.False_ if machine.faulted is None else machine.faulted[group.lanes]


@rule("fail")
def _fail(machine: Machine, op: Op, group: Group, *values: Any) -> None:
    machine.fault(group, machine.launch.host.fault(machine.records(op, group, values)[0].tolist(), ""))


@rule("print")
def _print(machine: Machine, op: Op, group: Group, *values: Any) -> None:
    machine.launch.host.print(machine.records(op, group, values))
