"""Decides which lanes run next, holds them at barriers, and notices when they can never finish.

The lowest stretch runs first. A loop that may be waiting for another warp gives way, along with the rest of its
warps. When nothing else can run, a round ends, and all that gave way go on.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gridwork.core.errors import BarrierError, RaceError, UninitializedError
from gridwork.targets.interpreter import reports
from gridwork.targets.interpreter.convergence import Convergence
from gridwork.targets.interpreter.lanes import Group
from gridwork.targets.interpreter.operations import Machine
from gridwork.targets.interpreter.program import Stretch, scope_of
from gridwork.targets.interpreter.translation import translate

Places = dict[int, list[Group]]  # By the number of a stretch.
_TURNS_BEFORE_GIVING_WAY = 128
_REPEATS_THAT_PROVE_A_CYCLE = 3  # A value read before memory last changed is gone after one.


class Scheduler:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.batch, self.program = machine, machine.batch, machine.program
        self.ready: Places = {0: [self.batch.everyone()]}
        self.waiting: dict[Stretch, Group] = {}  # By the stretch that ends in their collective.
        self.spinning: Places = {}
        self.held: Places = {}  # The other lanes of the spinning ones' warps.
        self.turns: dict[Stretch, tuple[int, int]] = {}  # Of each loop in this round, and memory's version at the last.
        self.convergence = Convergence(machine)
        self.cycle = _CycleFinder()
        self.stuck_in_step: BarrierError | None = None

    def run(self) -> None:
        stretches, batch = self.program.stretches, self.batch
        while batch.running:
            if not self.ready:
                self.unblock()
            number = min(self.ready)
            stretch, group = stretches[number], batch.merge(self.ready.pop(number))
            condition = self.execute(stretch, group)
            if stretch.ending == "jump":
                self.send(group, stretch.successors[0])
            elif stretch.ending == "branch":
                taken, others = batch.split(group, condition)
                self.send(taken, stretch.successors[0])
                self.send(others, stretch.successors[1])
            else:
                getattr(self, f"on_{stretch.ending}")(stretch, group)
        if self.stuck_in_step:
            raise self.stuck_in_step

    def execute(self, stretch: Stretch, group: Group) -> Any:
        stretch.run = stretch.run or translate(stretch)
        if not self.program.has_collectives:
            return stretch.run(self.machine, group)
        self.convergence.note_run(stretch, group)
        launch, was_clean = self.machine.launch, self.machine.launch.error is None
        # A race or an unwritten element is only the symptom, in lanes that have gone round a barrier.
        try:
            condition = stretch.run(self.machine, group)
        except RaceError as error:
            raise self.convergence.skipped_by(stretch, group, self.waiting) or error from None
        if was_clean and isinstance(launch.error, UninitializedError):
            cause = self.convergence.skipped_by(stretch, group, self.waiting)
            launch.error = cause or self.convergence.missed_by_ended(launch.error.location, group) or launch.error
        return condition

    def send(self, group: Group | None, stretch: Stretch) -> None:
        if group is not None:
            self.ready.setdefault(stretch.number, []).append(group)

    def on_exit(self, stretch: Stretch, group: Group) -> None:
        if self.program.has_collectives:
            self.convergence.note_exit(stretch, group)
        self.batch.retire(group)

    def on_unreachable(self, stretch: Stretch, group: Group) -> None:
        raise AssertionError("a thread reached code that the compiler marked as unreachable")

    # Collectives.

    def on_wait(self, stretch: Stretch, group: Group) -> None:
        if earlier := self.waiting.pop(stretch, None):
            group = self.batch.merge([earlier, group])
        scope = scope_of(stretch.cause)
        complete: Group | None = group
        if group.size < self.batch.running:
            complete, rest = (None, group) if scope == "grid" else self.batch.split(group, self.is_whole(group, scope))
            if rest:
                self.waiting[stretch] = rest
        if complete:
            if stretch.cause.name == "barrier":
                self.machine.order.barrier(complete, scope)
            self.release(stretch, complete)

    def on_join(self, stretch: Stretch, group: Group) -> None:
        self.convergence.note_join(stretch, group, self.waiting)
        self.send(group, stretch.successors[0])

    def is_whole(self, group: Group, scope: str) -> np.ndarray:
        """For each lane, whether all that is left of its warp or block is in the group."""
        units = group[scope]
        return np.bincount(units)[units] == self.batch.running_in(scope)[units]

    def release(self, stretch: Stretch, group: Group) -> None:
        for error in self.convergence.errors_on_release(stretch, group):
            self.machine.launch.stop(error)
        self.send(group, stretch.successors[0])

    def unblock(self) -> None:
        for stretch in list(self.waiting):  # Those that they were waiting for may have returned since.
            self.on_wait(stretch, self.waiting.pop(stretch))
        if self.ready:
            return
        if self.spinning:
            self.next_round()
        elif all(
            scope_of(stretch.cause) == "grid" and self.is_whole(group, "block").all()
            for stretch, group in self.waiting.items()
        ):
            self.machine.order.barrier(self.batch.everyone(), "grid")
            while self.waiting:
                self.release(*self.waiting.popitem())
        else:
            raise self.convergence.divergence(self.waiting)

    # Loops.

    def on_repeat(self, stretch: Stretch, group: Group) -> None:
        loop, head = stretch.cause, stretch.successors[0]
        polls = loop in self.program.polling
        if polls or loop.name == "loop":
            version = self.machine.launch.memory_version
            turns, last_version = self.turns.get(head, (0, version))
            self.turns[head] = turns + 1, version
            if turns >= _TURNS_BEFORE_GIVING_WAY or (polls and version == last_version):
                self.give_way(head, group)
                return
        self.send(group, head)

    def give_way(self, head: Stretch, group: Group) -> None:
        self.spinning.setdefault(head.number, []).append(group)
        if self.stuck_in_step or not self.ready:
            return
        is_spinning = np.zeros(self.batch.blocks * self.batch.warps_in_block, bool)
        is_spinning[group["warp"]] = True
        for number in list(self.ready):
            others = self.batch.merge(self.ready.pop(number))
            held, free = self.batch.split(others, is_spinning[others["warp"]])
            self.send(free, self.program.stretches[number])
            if held:
                self.held.setdefault(number, []).append(held)

    def next_round(self) -> None:
        for places in (self.spinning, self.held):
            for number, groups in places.items():
                self.ready.setdefault(number, []).extend(groups)
        if self.cycle.has_closed(self.machine.launch.memory_version, self.state):
            number = min(self.spinning)
            loop, group = self.program.stretches[number].loops[-1], self.batch.merge(self.spinning[number])
            if self.stuck_in_step or not self.held:
                waiter = next(((stretch.cause, others.first_thread) for stretch, others in self.waiting.items()), None)
                raise reports.endless_loop(self.batch, loop, group.first_thread, waiter)
            # Let the lanes of each warp part. If the kernel then finishes, a thread was waiting for its own warp.
            self.stuck_in_step = reports.spin_on_own_warp(self.batch, loop, group.first_thread)
            self.cycle = _CycleFinder()
        self.spinning, self.held, self.turns = {}, {}, {}

    def state(self) -> list[Any]:
        """All that decides what happens next, apart from memory."""
        places = [(self.program.stretches[number], self.batch.merge(groups)) for number, groups in self.ready.items()]
        state: list[Any] = []
        for stretch, group in sorted([*places, *self.waiting.items()], key=lambda place: place[0].number):
            state += [stretch, group.lanes.tobytes()]
            for value in (value for loop in stretch.loops for value in self.program.steering(loop)):
                state.append(self.machine.registers[value].read(group, self.batch).tobytes())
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
