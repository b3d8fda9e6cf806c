"""Models of barriers that count: `mbarrier`, and the meetings that stand for named and cluster barriers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gridwork.ir.nodes import Op
from gridwork.targets.interpreter import reports
from gridwork.targets.interpreter.cfg import as_lanes
from gridwork.targets.interpreter.lanes import Group

if TYPE_CHECKING:
    from gridwork.targets.interpreter.operations import Executor


@dataclass(eq=False)
class Counter:
    arrivals: int
    arrived: int = 0
    owed_bytes: int = 0
    phase: int = 0
    # For each copy: the phase that it counts towards, and the marks on its destination, which a wait removes.
    copies: list[tuple[int, np.ndarray, np.ndarray]] = field(default_factory=list)


class Barriers(dict[Any, Counter]):
    """The state of each barrier, by (block, memory, index), or for a named one by (block, number)."""

    def valid(self, executor: Executor, op: Op, group: Group, keys: list[Any]) -> list[Counter]:
        """The `mbarrier`s that `op` uses, and a fault if one has been invalidated."""
        for position, key in enumerate(keys):
            if key not in self:
                executor.launch.stop(reports.invalid_barrier(executor.batch, (op, group["thread"][position])))
                self[key] = Counter(1)
        return [self[key] for key in keys]


def _rows(group: Group, *values: Any) -> list[tuple[Any, ...]]:
    return list(zip(*(as_lanes(value, group.size).tolist() for value in values), strict=True))


def first_of_cluster(executor: Executor, blocks: Any) -> Any:
    return blocks - blocks % executor.launch.host.plan.cluster


def signal(executor: Executor, op: Op, group: Group, counters: list[Counter], changes: list[tuple[int, int]]) -> None:
    """Each lane adds (arrivals, owed bytes) to its counter, and releases what it has done."""
    assert executor.order.handoffs is not None
    executor.order.handoffs.atomic(group, counters, np.ones(group.size, bool), False, "release", "grid")
    executor.launch.memory_version += 1
    for index, (counter, (arrivals, owed_bytes)) in enumerate(zip(counters, changes, strict=True)):
        counter.arrived, counter.owed_bytes = counter.arrived + arrivals, counter.owed_bytes + owed_bytes
        if counter.arrived > counter.arrivals:
            act = op, group["thread"][index]
            executor.launch.stop(reports.too_many_arrivals(executor.batch, act, counter.arrivals))
        if counter.arrived >= counter.arrivals and not counter.owed_bytes:
            counter.arrived, counter.phase = 0, counter.phase + 1


def _acquire(executor: Executor, group: Group, counters: list[Counter], passes: list[bool]) -> np.ndarray:
    flags, passed = np.array(passes), [counter for counter, flag in zip(counters, passes, strict=True) if flag]
    if passed:
        assert executor.order.handoffs is not None
        executor.order.handoffs.atomic(group.only(flags), passed, np.zeros(len(passed), bool), True, "acquire", "grid")
    for counter in set(passed):
        while counter.copies and counter.copies[0][0] < counter.phase:
            _, marks, offsets = counter.copies.pop(0)
            marks[offsets] = 0
    return flags


def mbarrier_init(executor: Executor, op: Op, group: Group, pointer: Any) -> None:
    for block, memory in _rows(group, group["block"], pointer):
        for index, arrivals in enumerate(op.attrs["arrivals"]):
            executor.barriers[block, memory, index] = Counter(arrivals)


def mbarrier_inval(executor: Executor, op: Op, group: Group, pointer: Any) -> None:
    for block, memory in _rows(group, group["block"], pointer):
        for index in range(op.attrs["count"]):
            executor.barriers.pop((block, memory, index), None)


def mbarrier_arrive(executor: Executor, op: Op, group: Group, predicate: Any, *operands: Any) -> None:
    pointer, index, count, *rank = operands
    blocks = first_of_cluster(executor, group["block"]) + rank[0] if rank else group["block"]
    rows = [row[1:] for row in _rows(group, predicate, blocks, pointer, index, count) if row[0]]
    if rows:
        group = group.only(as_lanes(predicate, group.size))
        counters = executor.barriers.valid(executor, op, group, [row[:3] for row in rows])
        signal(executor, op, group, counters, [(1, row[3]) for row in rows])


def mbarrier_test(executor: Executor, op: Op, group: Group, pointer: Any, index: Any, parity: Any) -> Any:
    rows = _rows(group, group["block"], pointer, index, parity)
    counters = executor.barriers.valid(executor, op, group, [row[:3] for row in rows])
    passes = [counter.phase % 2 != row[3] for counter, row in zip(counters, rows, strict=True)]
    return _acquire(executor, group, counters, passes)


def _meetings(executor: Executor, op: Op, group: Group, number: Any) -> list[Counter]:
    blocks = first_of_cluster(executor, group["block"]) if op.attrs["in_cluster"] else group["block"]
    return [executor.barriers.setdefault(key, Counter(0)) for key in _rows(group, blocks, number)]


def barrier_arrive(executor: Executor, op: Op, group: Group, number: Any, count: Any) -> Any:
    tickets = []
    for index, counter in enumerate(_meetings(executor, op, group, number)):
        tickets.append(counter.phase)
        counter.arrivals = op.attrs["total"]
        signal(executor, op, group.only(np.array([index])), [counter], [(int(count), 0)])
    return np.array(tickets)


def barrier_test(executor: Executor, op: Op, group: Group, number: Any, ticket: Any) -> Any:
    counters = _meetings(executor, op, group, number)
    passes = [counter.phase > row[0] for counter, row in zip(counters, _rows(group, ticket), strict=True)]
    return _acquire(executor, group, counters, passes)


_MODELS = mbarrier_init, mbarrier_inval, mbarrier_arrive, mbarrier_test, barrier_arrive, barrier_test
RULES = {rule.__name__: rule for rule in _MODELS}
