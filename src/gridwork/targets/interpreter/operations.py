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
from gridwork.targets.interpreter.cfg import as_lanes
from gridwork.targets.interpreter.lanes import RANK_BITS, Batch, Group, Register, coordinates
from gridwork.targets.rules import Rules

if TYPE_CHECKING:
    from gridwork.targets.interpreter.launch import Launch

RULES = Rules(dict.fromkeys(("load", "store", "atomic"), access))
RULES.update(tensor_cores.RULES | mbarriers.RULES | tma.RULES | wgmma.RULES)
rule = RULES.rule


class Executor:
    def __init__(self, launch: Launch, batch: Batch) -> None:
        self.launch, self.batch, self.cfg, self.order = launch, batch, launch.cfg, launch.order
        self.registers: dict[Value, Register] = defaultdict(Register)
        self.faulted: np.ndarray | None = None
        # For each check of indices that has failed: when it last did in each lane, then the indices and extents.
        self.bad_indices: dict[Op, np.ndarray] = {}
        self.failed_checks = 0
        self.copies = tensor_cores.Copies(batch.size)
        self.barriers, self.bulk = mbarriers.Barriers(), tma.Bulk()
        self.order.begin(batch)
        for buffer in launch.buffers:
            buffer.renew(self.cfg, batch)

    def fault(self, group: Group, error: Error | None, uninitialised: Any = None) -> None:
        if self.faulted is None:
            self.faulted = np.zeros(self.batch.size, bool)
        self.faulted[group.lanes] = True
        if error:
            self.launch.note(error, uninitialised)

    def check_predicate(self, op: Op, group: Group, predicate: Any) -> None:
        if predicate.all() or not op.attrs["site"]:
            return
        failed, launch = group.only(~predicate) if predicate.ndim else group, self.launch
        error = None
        if launch.error is None:
            types = [parameter.type for parameter in self.cfg.function.body.params]
            parameters = [
                to_bits(number, u64 if isinstance(type, PointerType) else type)
                for number, type in zip(launch.arguments, types, strict=True)
            ]
            record = [*self.records(op, failed, [])[0].tolist(), *launch.grid, *launch.block, *parameters]
            error = launch.host.fault(record, self._blame(op.operands[0], failed.lanes[0]))
        self.fault(failed, error)

    def _blame(self, predicate: Value, lane: int) -> str:
        """Describe the bad index: that of the last check in the predicate to have failed in this lane."""
        sources = self.cfg.behind([predicate], lambda value: value.type is bool_)
        checks = [(self.bad_indices[value.op][:, lane], value.op) for value in sources if value.op in self.bad_indices]
        found, op = max(checks, key=lambda check: check[0][0], default=(np.zeros(1), None))
        return reports.bad_index(op.attrs["axes"], found[1:].tolist()) if op and found[0] else ""

    def records(self, op: Op, group: Group, values: Any) -> np.ndarray:
        blocks, ranks = coordinates(group["thread"] >> RANK_BITS, self.batch.grid), group["rank"]
        columns = [op.attrs["site"], *blocks, *coordinates(ranks, self.batch.block)]
        columns += [value.view(f"u{value.itemsize}") for value in values]
        records = np.empty((group.size, len(columns)), np.uint64)
        for index, column in enumerate(columns):
            records[:, index] = column
        return records


# Indices.


@rule("block_dim", "grid_dim")
def _launch_size(executor: Executor, op: Op, group: Group) -> Any:
    return np.int64((executor.batch.block if op.name == "block_dim" else executor.batch.grid)[op.attrs["axis"]])


@rule("thread_idx", "block_idx")
def _index(executor: Executor, op: Op, group: Group) -> Any:
    batch, axis = executor.batch, op.attrs["axis"]
    if (op.name, axis) not in group.memo:
        if op.name == "thread_idx":
            table, column = coordinates(np.arange(batch.block_size), batch.block)[axis], "rank"
        else:
            table, column = coordinates(np.arange(batch.blocks) + batch.first_block, batch.grid)[axis], "block"
        group.memo[op.name, axis] = table[group[column]] if (table != table[0]).any() else table[0]
    return group.memo[op.name, axis]


@rule("thread_rank")
def _thread_rank(executor: Executor, op: Op, group: Group) -> Any:
    return group["rank"]


# Memory.


@rule("shared", "workspace", "table")
def _allocation(executor: Executor, op: Op, group: Group, *extents: Any) -> Any:
    return executor.launch.numbers[op.result]


@rule("local")
def _local(executor: Executor, op: Op, group: Group) -> Any:
    number = executor.launch.numbers[op.result]
    buffer = executor.launch.buffers[number]
    buffer.backing.initialised.reshape(executor.batch.size, buffer.pitch)[group.lanes] = 0  # It is new at each call.
    return number


@rule("keep_apart", "pin", "same_in_warp", "setmaxnreg", "tma_prefetch", "grid_dependency_sync")
def _hint(executor: Executor, op: Op, group: Group, value: Any = None) -> Any:
    """Pass over what matters only to an optimiser, or to the hardware."""
    return value


@rule("address")
def _address(executor: Executor, op: Op, group: Group, pointer: Any) -> Any:
    return np.array([buffer.address for buffer in executor.launch.buffers], np.uint64)[pointer]


@rule("fence")
def _fence(executor: Executor, op: Op, group: Group) -> None:
    assert executor.order.handoffs is not None
    executor.order.handoffs.fence(group, op.attrs["scope"])


@rule("in_bounds")
def _in_bounds(executor: Executor, op: Op, group: Group, *numbers: Any) -> Any:
    for index in range(0, len(numbers), 2):
        if (extent := numbers[index + 1]).ndim or not all_within(numbers[index], 0, extent):
            break
    else:
        return np.True_
    valid = functools.reduce(operator.and_, map(in_range, numbers[::2], numbers[1::2]))
    if valid.all():
        return np.True_
    if op not in executor.bad_indices:
        executor.bad_indices[op] = np.zeros((1 + len(numbers), executor.batch.size), np.int64)
    executor.failed_checks += 1
    for row, number in zip(executor.bad_indices[op], (executor.failed_checks * ~valid, *numbers), strict=True):
        row[group.lanes] = number
    return valid


# Warps. The scheduler lets a group through only with all that is left of each of its warps.


@rule("shuffle")
def _shuffle(executor: Executor, op: Op, group: Group, value: Any, lane: Any) -> Any:
    if "is_whole" in op.attrs and op.attrs["scope"] == "warp":
        tensor_cores.is_whole(executor, op, group)
    if not value.ndim:
        return value
    if "seats" not in group.memo:
        seats = np.full(executor.batch.blocks * executor.batch.warps_in_block * WARP_SIZE, -1)
        seats[group["warp"] * WARP_SIZE + group["rank"] % WARP_SIZE] = np.arange(group.size)
        group.memo["seats"] = seats
    sources = group.memo["seats"][group["warp"] * WARP_SIZE + (lane & (WARP_SIZE - 1))]
    return np.where(sources < 0, value, value[sources])


@rule("ballot")
def _ballot(executor: Executor, op: Op, group: Group, flag: Any) -> Any:
    bits = as_lanes(flag, group.size).astype(np.int64) << (group["rank"] & (WARP_SIZE - 1))
    return np.bincount(group["warp"], weights=bits).astype(np.uint32)[group["warp"]]


@rule("elect")
def _elect(executor: Executor, op: Op, group: Group) -> Any:
    tensor_cores.is_whole(executor, op, group)
    return group["rank"] % WARP_SIZE == 0


@rule("barrier_count")
def _barrier_count(executor: Executor, op: Op, group: Group) -> Any:
    return executor.batch.running_in("block")[group["block"]].astype(np.uint32)


# Messages.


@rule("require")
def _require(executor: Executor, op: Op, group: Group, predicate: Any) -> None:
    executor.check_predicate(op, group, predicate)


@rule("faulted")
def _faulted(executor: Executor, op: Op, group: Group) -> Any:
    return np.False_ if executor.faulted is None else executor.faulted[group.lanes]


@rule("fail")
def _fail(executor: Executor, op: Op, group: Group, *values: Any) -> None:
    executor.fault(group, executor.launch.host.fault(executor.records(op, group, values)[0].tolist(), ""))


@rule("print")
def _print(executor: Executor, op: Op, group: Group, *values: Any) -> None:
    executor.launch.host.print(executor.records(op, group, values))
