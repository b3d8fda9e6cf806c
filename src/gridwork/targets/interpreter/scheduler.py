"""Decides which lanes run next, holds them at barriers, and notices when they can never finish.

The lowest basic block runs first. A loop that may be waiting for another warp gives way, along with the rest of its
warps. When nothing else can run, a round ends, and all that gave way go on.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gridwork.core.errors import BarrierError, RaceError, UninitializedError
from gridwork.targets.interpreter import reports
from gridwork.targets.interpreter.cfg import BasicBlock, scope_of
from gridwork.targets.interpreter.convergence import Convergence
from gridwork.targets.interpreter.lanes import Group
from gridwork.targets.interpreter.operations import Executor
from gridwork.targets.interpreter.translation import translate

Places = dict[int, list[Group]]  # By the number of a basic block.
_TURNS_BEFORE_GIVING_WAY = 128
_REPEATS_THAT_PROVE_A_CYCLE = 3  # A value read before memory last changed is gone after one.


class Scheduler:
    def __init__(self, executor: Executor) -> None:
        self.executor, self.batch, self.cfg = executor, executor.batch, executor.cfg
        self.ready: Places = {0: [self.batch.everyone()]}
        self.waiting: dict[BasicBlock, Group] = {}  # By the basic block that ends in their collective.
        self.spinning: Places = {}
        self.held: Places = {}  # The other lanes of the spinning ones' warps.
        self.turns: dict[
            BasicBlock, tuple[int, int]
        ] = {}  # Of each loop in this round, and memory's version at the last.
        self.convergence = Convergence(executor)
        self.cycle = _CycleFinder()
        self.stuck_in_step: BarrierError | None = None

    def run(self) -> None:
        basic_blocks, batch = self.cfg.basic_blocks, self.batch
        while batch.running:
            if not self.ready:
                self.unblock()
            number = min(self.ready)
            basic_block, group = basic_blocks[number], batch.merge(self.ready.pop(number))
            condition = self.execute(basic_block, group)
            if basic_block.ending == "jump":
                self.send(group, basic_block.successors[0])
            elif basic_block.ending == "branch":
                taken, others = batch.split(group, condition)
                self.send(taken, basic_block.successors[0])
                self.send(others, basic_block.successors[1])
            else:
                getattr(self, f"on_{basic_block.ending}")(basic_block, group)
        if self.stuck_in_step:
            raise self.stuck_in_step

    def execute(self, basic_block: BasicBlock, group: Group) -> Any:
        basic_block.run = basic_block.run or translate(basic_block)
        if not self.cfg.has_collectives:
            return basic_block.run(self.executor, group)
        self.convergence.note_run(basic_block, group)
        launch, was_clean = self.executor.launch, self.executor.launch.error is None
        # A race or an unwritten element is only the symptom, in lanes that have gone round a barrier.
        try:
            condition = basic_block.run(self.executor, group)
        except RaceError as error:
            raise self.convergence.skipped_by(basic_block, group, self.waiting) or error from None
        if was_clean and isinstance(launch.error, UninitializedError):
            cause = self.convergence.skipped_by(basic_block, group, self.waiting)
            launch.error = cause or self.convergence.missed_by_ended(launch.error.location, group) or launch.error
        return condition

    def send(self, group: Group | None, basic_block: BasicBlock) -> None:
        if group is not None:
            self.ready.setdefault(basic_block.number, []).append(group)

    def on_exit(self, basic_block: BasicBlock, group: Group) -> None:
        if self.cfg.has_collectives:
            self.convergence.note_exit(basic_block, group)
        self.batch.retire(group)

    def on_unreachable(self, basic_block: BasicBlock, group: Group) -> None:
        raise AssertionError("a thread reached code that the compiler marked as unreachable")

    # Collectives.

    def on_wait(self, basic_block: BasicBlock, group: Group) -> None:
        if earlier := self.waiting.pop(basic_block, None):
            group = self.batch.merge([earlier, group])
        scope = scope_of(basic_block.cause)
        complete: Group | None = group
        if group.size < self.batch.running:
            complete, rest = (None, group) if scope == "grid" else self.batch.split(group, self.is_whole(group, scope))
            if rest:
                self.waiting[basic_block] = rest
        if complete:
            if basic_block.cause.name == "barrier":
                self.executor.order.barrier(complete, scope)
            self.release(basic_block, complete)

    def on_join(self, basic_block: BasicBlock, group: Group) -> None:
        self.convergence.note_join(basic_block, group, self.waiting)
        self.send(group, basic_block.successors[0])

    def is_whole(self, group: Group, scope: str) -> np.ndarray:
        """For each lane, whether all that is left of its warp or block is in the group."""
        units = group[scope]
        return np.bincount(units)[units] == self.batch.running_in(scope)[units]

    def release(self, basic_block: BasicBlock, group: Group) -> None:
        for error in self.convergence.errors_on_release(basic_block, group):
            self.executor.launch.stop(error)
        self.send(group, basic_block.successors[0])

    def unblock(self) -> None:
        for basic_block in list(self.waiting):  # Those that they were waiting for may have returned since.
            self.on_wait(basic_block, self.waiting.pop(basic_block))
        if self.ready:
            return
        if self.spinning:
            self.next_round()
        elif all(
            scope_of(basic_block.cause) == "grid" and self.is_whole(group, "block").all()
            for basic_block, group in self.waiting.items()
        ):
            self.executor.order.barrier(self.batch.everyone(), "grid")
            while self.waiting:
                self.release(*self.waiting.popitem())
        else:
            raise self.convergence.divergence(self.waiting)

    # Loops.

    def on_repeat(self, basic_block: BasicBlock, group: Group) -> None:
        loop, head = basic_block.cause, basic_block.successors[0]
        polls = loop in self.cfg.polling
        if polls or loop.name == "loop":
            version = self.executor.launch.memory_version
            turns, last_version = self.turns.get(head, (0, version))
            self.turns[head] = turns + 1, version
            if turns >= _TURNS_BEFORE_GIVING_WAY or (polls and version == last_version):
                self.give_way(head, group)
                return
        self.send(group, head)

    def give_way(self, head: BasicBlock, group: Group) -> None:
        self.spinning.setdefault(head.number, []).append(group)
        if self.stuck_in_step or not self.ready:
            return
        is_spinning = np.zeros(self.batch.blocks * self.batch.warps_in_block, bool)
        is_spinning[group["warp"]] = True
        for number in list(self.ready):
            others = self.batch.merge(self.ready.pop(number))
            held, free = self.batch.split(others, is_spinning[others["warp"]])
            self.send(free, self.cfg.basic_blocks[number])
            if held:
                self.held.setdefault(number, []).append(held)

    def next_round(self) -> None:
        for entries in (self.spinning, self.held):
            for number, groups in entries.items():
                self.ready.setdefault(number, []).extend(groups)
        if self.cycle.has_closed(self.executor.launch.memory_version, self.state):
            number = min(self.spinning)
            loop, group = self.cfg.basic_blocks[number].loops[-1], self.batch.merge(self.spinning[number])
            if self.stuck_in_step or not self.held:
                waiter = next(
                    ((basic_block.cause, others.first_thread) for basic_block, others in self.waiting.items()), None
                )
                raise reports.endless_loop(self.batch, loop, group.first_thread, waiter)
            # Let the lanes of each warp part. If the kernel then finishes, a thread was waiting for its own warp.
            self.stuck_in_step = reports.spin_on_own_warp(self.batch, loop, group.first_thread)
            self.cycle = _CycleFinder()
        self.spinning, self.held, self.turns = {}, {}, {}

    def state(self) -> list[Any]:
        """All that decides what happens next, apart from memory."""
        entries = [(self.cfg.basic_blocks[number], self.batch.merge(groups)) for number, groups in self.ready.items()]
        state: list[Any] = []
        for basic_block, group in sorted([*entries, *self.waiting.items()], key=lambda entry: entry[0].number):
            state += [basic_block, group.lanes.tobytes()]
            for value in (value for loop in basic_block.loops for value in self.cfg.steering(loop)):
                state.append(self.executor.registers[value].read(group, self.batch).tobytes())
        return state


class _CycleFinder:
    """Brent's method: compare each round's state with one that was saved, and save anew at each power of two."""

    def __init__(self) -> None:
        self.version = -1

    def has_closed(self, version: int, read_state: Any) -> bool:
        if version != self.version:
            self.version, self.rounds, self.repeats, self.saved = version, 0, 0, None
            return False
        state = read_state()
        self.rounds += 1
        if state == self.saved:
            self.repeats += 1
        elif self.rounds & (self.rounds - 1) == 0:
            self.saved, self.repeats = state, 0
        return self.repeats >= _REPEATS_THAT_PROVE_A_CYCLE
