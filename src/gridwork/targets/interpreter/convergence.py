"""Checks that the threads of a warp or a block come to each collective together."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gridwork.core.errors import BarrierError, Location
from gridwork.core.target import LANE_SCOPES
from gridwork.targets.interpreter import reports
from gridwork.targets.interpreter.cfg import BasicBlock, scope_of
from gridwork.targets.interpreter.lanes import Group, Register
from gridwork.targets.interpreter.operations import Executor


def _unit(wait: BasicBlock) -> str:
    return "block" if scope_of(wait.cause) == "grid" else scope_of(wait.cause)


def _mates(one: Group, other: Group, unit: str) -> tuple[int, int] | None:
    """A thread of each group, if two are in the same warp or block."""
    shared, here, there = np.intersect1d(one[unit], other[unit], return_indices=True)
    return (one["thread"][here[0]], other["thread"][there[0]]) if len(shared) else None


class Convergence:
    """A thread that has ended counts as arrived, unless it ended with no `return`, in the code after the collective."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.batch, self.cfg = executor, executor.batch, executor.cfg
        self.last_block = Register()  # The last basic block that each lane ran with work ahead of it.
        self.last_block.write(self.batch.everyone(), np.int64(-1), self.batch)
        self.ran_to_end: dict[int, list[Group]] = defaultdict(list)  # By their last place.
        self.skips: list[BarrierError] = []  # Each is reported if its threads end, and no better reason is found.

    def note_run(self, basic_block: BasicBlock, group: Group) -> None:
        if basic_block.has_work_ahead:
            self.last_block.write(group, np.int64(basic_block.number), self.batch)

    def note_exit(self, basic_block: BasicBlock, group: Group) -> None:
        if "returns" not in basic_block.cause.attrs and group.size < self.batch.running:
            positions = self.last_block.read(group, self.batch)
            for position in np.unique(positions).tolist():
                self.ran_to_end[position].append(group.only(positions == position) if positions.ndim else group)

    def note_join(self, basic_block: BasicBlock, group: Group, waiting: dict[BasicBlock, Group]) -> None:
        if not self.skips and (error := self.skipped_by(basic_block, group, waiting)):
            self.skips.append(error)

    def errors_on_release(self, wait: BasicBlock, group: Group) -> Iterator[BarrierError]:
        yield from (error for error in self.skips if error.location == wait.cause.location)
        for position in self.ran_to_end and self.ran_to_end.keys() & self.cfg.beyond(wait):
            for gone in self.ran_to_end[position]:
                if threads := _mates(group, gone, _unit(wait)):
                    yield reports.skipped_collective(self.batch, wait.cause, *threads)
        for loop in wait.loops:
            laps = self.executor.registers[self.cfg.laps[loop]].read(group, self.batch)
            units = group["warp" if _unit(wait) == "block" and "in_one_turn" not in wait.cause.attrs else _unit(wait)]
            if laps.ndim and (differ := (laps[1:] != laps[:-1]) & (units[1:] == units[:-1])).any():
                pair = slice(position := differ.argmax(), position + 2)
                yield reports.different_turns(self.batch, wait.cause, group["thread"][pair], laps[pair])

    def skipped_by(
        self, basic_block: BasicBlock, group: Group, waiting: dict[BasicBlock, Group]
    ) -> BarrierError | None:
        """The error, if these lanes have gone past a collective at which others of their own are waiting."""
        for wait, waiters in waiting.items():
            if basic_block.number in self.cfg.beyond(wait) and (threads := _mates(waiters, group, _unit(wait))):
                return reports.skipped_collective(self.batch, wait.cause, *threads)
        return None

    def missed_by_ended(self, position: Location | None, group: Group) -> BarrierError | None:
        """The error, if a library's collective at `position` misses the part of lanes that ended with no `return`."""
        for wait in self.cfg.basic_blocks:
            if wait.ending == "wait" and wait.cause.location == position and _unit(wait) == "block":
                for gone in itertools.chain.from_iterable(self.ran_to_end.values()):
                    if threads := _mates(group, gone, "block"):
                        return reports.skipped_collective(self.batch, wait.cause, *threads)
        return None

    def divergence(self, waiting: dict[BasicBlock, Group]) -> BarrierError:
        """Why none of these can go on."""
        for wait in sorted(waiting, key=lambda wait: (LANE_SCOPES.get(_unit(wait), math.inf), wait.number)):
            for other, others in waiting.items():
                if other is not wait and (threads := _mates(waiting[wait], others, _unit(wait))):
                    acts = (wait.cause, threads[0]), (other.cause, threads[1])
                    return reports.divergent_collectives(self.batch, _unit(wait), *acts)
        raise AssertionError("lanes wait for each other only if a warp or a block has parted")
