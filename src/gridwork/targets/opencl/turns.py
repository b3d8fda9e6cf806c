"""Collectives in a kernel whose threads may wait for each other in different places.

Each thread is a coroutine. In a round, those that can go on run until they must wait, and say what for. Then all meet
at the kernel's one barrier, and each sees whether its wait is over. This is slower than `lockstep.py`.
"""

from __future__ import annotations

import itertools

from gridwork.core.opencl_image import STUCK
from gridwork.core.target import LANE_SCOPES
from gridwork.ir.nodes import Function, Op
from gridwork.passes.uniformity import BLOCK, WARP
from gridwork.passes.waiting import spinning_loops
from gridwork.passes.whole_warps import WarpUniformity
from gridwork.targets.opencl import helpers, memory
from gridwork.targets.opencl.emitter import COLLECTIVES, Emitter, holders

_END_OF_ROUND = f"""\
local uchar *states = (local uchar *)flags + (round & 1) * SLOTS;
volatile local uint *ran = stamps + (round & 1), *busy = ran + 2;
states[rank] = state;
if (ready) *ran = round;
if (state != ENDED && state != AT_BARRIER) *busy = round;
barrier({memory.FENCES});
if (*ran != round) break;
if (state == ENDED) ready = false;
else if (state == SPINNING) ready = true;
else if (state == AT_BARRIER) ready = *busy != round;
else ready = gw_lanes_have_met(states, rank, state % VOTE, &votes);"""
_OFFER = "values[(round & 1) * SLOTS + rank] = moved;"
_TAKE = "if (ready && source < THREADS && states[source] != ENDED) moved = values[(round & 1) * SLOTS + source];"


def are_needed(function: Function) -> bool:
    """A thread may spin on another, or wait at a barrier for one that has work to do further on before it ends."""
    if spinning_loops(function):
        return True
    barriers = [op for op in function.body.walk() if op.name == "barrier"]
    if not barriers:
        return False
    uniformity = WarpUniformity(function)
    return any(uniformity.of_control(op) > (WARP if op.attrs["scope"] in LANE_SCOPES else BLOCK) for op in barriers)


class Turns(Emitter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.spinning = spinning_loops(function)
        self.waiting = holders(function.body, lambda op: op.name in COLLECTIVES or op in self.spinning)
        self.shuffles = any(op.name == "shuffle" for op in self.waiting)
        self.places = 0
        self.heads: dict[Op, int] = {}

    def body(self) -> None:
        code = self.code
        self.need(helpers.LANES_HAVE_MET)
        for part in ("flags", "stamps", "values")[: 2 + self.shuffles]:
            self.board(part)
        self.top.add("uint place = 0, state = SPINNING, votes = 0, moved = 0, source = rank;")
        self.top.add("bool ready = true;")
        with code.braces("for (uint round = 1;; round++)"):
            with code.braces("if (ready)"):
                code.add("resume:")
                switch = len(code.lines)
                code.add("switch (place) {")
                self.resumable(self.function.body.ops)
                cases = "".join(f" case {place}: goto place{place};" for place in range(1, self.places + 1))
                code.lines[switch] += cases + " }"
                code.add("suspend:;")
            for line in [_OFFER] * self.shuffles + _END_OF_ROUND.splitlines() + [_TAKE] * self.shuffles:
                code.add(line)

    def epilogue(self) -> None:
        memory.report_fault(self, "state != ENDED", str(STUCK), [])

    def resumable(self, ops: list[Op]) -> None:
        for waits, group in itertools.groupby(ops, self.waiting.__contains__):
            stretch = list(group)
            if not waits:
                self.declare(self.outliving(stretch), self.top)
                with self.code.braces():
                    self.plain(stretch)
                continue
            for op in stretch:
                self.mark(op)
                self.declare(op.results, self.top)
                if op.name in ("for", "loop"):
                    self._loop(op)
                elif op.regions:
                    self.nested(op, self.resumable)
                else:
                    self._collective(op)

    def _new_place(self) -> int:
        self.places += 1
        return self.places

    def _loop(self, op: Op) -> None:
        """It repeats through the switch, since OpenCL need not allow a loop with two ways in."""
        self.declare(op.body.params, self.top)
        self.enter_loop(op)
        self.heads[op] = self._new_place()
        self.code.add(f"place{self.heads[op]}:")
        with self.code.braces(f"if ({self.goes_on(op)})"):
            self.resumable(op.body.ops)
        self.end_loop(op)

    def on_repeat(self, op: Op) -> None:
        super().on_repeat(op)
        if op.target in self.heads:
            way = "state = SPINNING; goto suspend;" if op.target in self.spinning else "goto resume;"
            self.code.add(f"place = {self.heads[op.target]}; {way}")

    def on_exit(self, op: Op) -> None:
        self.code.add("state = ENDED; goto suspend;")

    def _wait(self, state: object) -> None:
        place = self._new_place()
        self.code.add(f"place = {place}; state = {state}; goto suspend;")
        self.code.add(f"place{place}:;")

    def _collective(self, op: Op) -> None:
        lanes = LANE_SCOPES.get(op.attrs["scope"], "AT_BARRIER")
        if op.name == "barrier":
            self._wait(lanes)
        elif op.name == "ballot":
            self._wait(f"{lanes} + VOTE * {self.operand(op.operands[0])}")
            self.define(op.result, "votes")
        else:
            *lows, last = self.halves(op.operands[0])
            kept = [self.fresh("low") for _ in lows]
            self.code.add(f"source = (rank & ~31u) | ({self.operand(op.operands[1])} & 31);")
            for name, half in zip(kept, lows, strict=True):
                self.top.add(f"uint {name} = 0;")
                self.code.add(f"moved = {half};")
                self._wait(lanes)
                self.code.add(f"{name} = moved;")
            self.code.add(f"moved = {last};")
            self._wait(lanes)
            self.define(op.result, self.from_halves(op.result.type, [*kept, "moved"]))
