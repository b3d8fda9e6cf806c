"""Collectives in a kernel whose threads can all go through the code together.

OpenCL has one barrier, which every thread of the block must reach. So a thread never jumps past one alone. It sets
`skip` to the number of the place where it is wanted again, and until then takes part only in the barriers.
"""

from __future__ import annotations

import itertools

from gridwork.core.target import LANE_SCOPES, WARP_SIZE
from gridwork.ir.nodes import Function, Op, walk
from gridwork.ir.ops import TERMINATORS, WARP_EXCHANGES, is_collective
from gridwork.passes.analyses.uniformity import BLOCK
from gridwork.passes.optimise.whole_warps import WarpUniformity
from gridwork.targets.opencl import helpers
from gridwork.targets.opencl.emitter import Emitter, holders
from gridwork.targets.opencl.memory import FENCES

_FOR_GOOD = -1


class Lockstep(Emitter):
    def __init__(self, function: Function, on_cpu: bool) -> None:
        super().__init__(function)
        self.on_cpu = on_cpu
        self.collective = holders(function.body, is_collective)
        self.all_here = True  # Whether no thread is skipping.
        self.some_ended = False
        self.masked: dict[Op, int] = {}  # The blocks that threads leave by skipping, and their numbers.
        self.labels = itertools.count(1)
        self.run_end: str | None = None

    def body(self) -> None:
        if not self.collective:
            return super().body()
        self.uniformity = WarpUniformity(self.function)
        # If LLVM joined up the tests of `skip`, barriers would land in branches, and PoCL 3 might compile for ever.
        self.top.add("volatile " * self.on_cpu + "int skip = 0;")
        self.top.add("uint turn = 0, poll = 0;")
        *ops, last = self.function.body.ops
        self.together(ops if last.name == "exit" else [*ops, last])
        if self._fits_sub_groups():
            self.need(helpers.SUB_GROUPS)

    def _fits_sub_groups(self) -> bool:
        is_whole_warps = self.block is not None and self.block[1:] == (1, 1) and self.block[0] % WARP_SIZE == 0
        return is_whole_warps and any(op.name in WARP_EXCHANGES for op in self.collective)

    def attributes(self) -> list[str]:
        return [helpers.SUB_GROUP_SIZE] * self._fits_sub_groups()

    def together(self, ops: list[Op]) -> None:
        for holds_collective, group in itertools.groupby(ops, self.collective.__contains__):
            if not holds_collective:
                self._straight_run(list(group))
                continue
            for op in group:
                self.mark(op)
                if not op.regions:
                    getattr(self, f"_{op.name}")(op)
                elif self._keeps_all_together(op):
                    self.nested(op, {"if": self._arm, "block": self.together}.get(op.name, self._iteration))
                else:
                    self._masked(op)

    def _iteration(self, ops: list[Op]) -> None:
        self.together(ops)
        if self.on_cpu:  # PoCL 3 may never leave a loop whose threads part after its last barrier.
            self.code.add("barrier(CLK_LOCAL_MEM_FENCE);")

    def _arm(self, ops: list[Op]) -> None:
        """PoCL 3 can run a loop wrongly if it comes between an arm's last barrier and its end."""
        stop = len(ops) - bool(ops and ops[-1].name in TERMINATORS)
        self.together(ops[:stop])
        if self.on_cpu and stop and ops[stop - 1].name != "barrier":
            self.code.add("barrier(CLK_LOCAL_MEM_FENCE);")
        self.together(ops[stop:])

    def _is_uniform(self, op: Op) -> bool:
        return self.uniformity.of_control(op) <= BLOCK

    def _ways_out(self, ops: list[Op]) -> list[Op]:
        """The jumps to the end of one of `ops`, or further."""
        inside = set(walk(ops)) - set(ops)
        return [op for op in walk(ops) if op.name == "exit" or (op.name == "leave" and op.target not in inside)]

    def _keeps_all_together(self, op: Op) -> bool:
        deciders = op.operands[: {"if": 1, "for": 3}.get(op.name, 0)]
        return (
            self.all_here
            and not (self.on_cpu and op.name == "if" and self._has_only_lone_barriers(op))
            and all(self.uniformity.of_value(value) <= BLOCK for value in deciders)
            and all(self._is_uniform(jump) and not self._skips(jump) for jump in self._ways_out([op]))
        )

    def _has_only_lone_barriers(self, branch: Op) -> bool:
        """PoCL 3 can run threads past the end of a loop beside a barrier in an `if`. These cost little to pass."""
        return all(op.name in ("if", "block", "barrier") for op in walk([branch]) if op in self.collective)

    def _note_exits(self, ops: list[Op]) -> None:
        self.some_ended |= any(op.name == "exit" and not self._is_uniform(op) for op in walk(ops))

    def _skips(self, jump: Op) -> bool:
        return self.some_ended if jump.name == "exit" else jump.target in self.masked

    def _straight_run(self, ops: list[Op]) -> None:
        self._note_exits(ops)
        skips = any(map(self._skips, self._ways_out(ops)))
        if self.all_here and not skips:
            return self.plain(ops)
        self.declare(self.outliving(ops))
        self.run_end = self.fresh("next")
        with self.code.braces("" if self.all_here else "if (!skip)"):
            self.plain(ops)
        if skips:
            self.code.add(f"{self.run_end}:;")
        self.all_here = False

    def on_leave(self, op: Op) -> None:
        if not self._skips(op):
            return super().on_leave(op)
        self.assign(op.target.results, op.operands)
        self.code.add(f"skip = {self.masked[op.target]}; goto {self.run_end};")

    def on_exit(self, op: Op) -> None:
        self.code.add(f"skip = {_FOR_GOOD}; goto {self.run_end};" if self.some_ended else "goto finish;")

    def on_unreachable(self, op: Op) -> None:
        """Emit nothing among collectives, where a jump would look to the driver like a way round the barriers."""
        if not self.collective:
            super().on_unreachable(op)

    def _masked(self, op: Op) -> None:
        code, end, were_all_here = self.code, next(self.labels), self.all_here
        self._note_exits([op])
        stays = not any(jump.target is not op and self._skips(jump) for jump in self._ways_out([op]))
        if op.name == "block":
            self.masked[op] = end
            self.declare(op.results)
            with code.braces():
                self.together(op.body.ops)
        elif op.name == "if":
            self._masked_arms(op, end)
        else:
            self.all_here = False
            self.enter_loop(op)
            self.need(helpers.ANY)
            with code.braces("while (true)"):
                if op.name == "for":
                    code.add(f"if (!skip && !({self.goes_on(op)})) skip = {end};")
                code.add(f"if (!gw_any({self.board('stamps')}, ++poll, !skip)) break;")
                self._iteration(op.body.ops)
            self.end_loop(op)
        code.add(f"if (skip == {end}) skip = 0;")
        self.all_here = were_all_here and stays

    def _masked_arms(self, op: Op, end: int) -> None:
        code, (then, otherwise) = self.code, op.regions
        second = next(self.labels) if otherwise.ops else end
        self.all_here = False
        code.add(f"if (!skip && !{self.operand(op.operands[0])}) skip = {second};")
        with code.braces():
            self.together(then.ops)
        if otherwise.ops:
            code.add(f"skip = skip == {second} ? 0 : skip ? skip : {end};")
            with code.braces():
                self.together(otherwise.ops)

    def _barrier(self, op: Op) -> None:
        is_in_warp = op.attrs["scope"] in LANE_SCOPES and self._fits_sub_groups()
        self.code.add(f"{'gw_warp_barrier' if is_in_warp else 'barrier'}({FENCES});")

    def _ballot(self, op: Op) -> None:
        self.need(helpers.BALLOT)
        flag = "!skip && " * (not self.all_here) + self.operand(op.operands[0])
        self.define(op.result, f"gw_ballot({self.board('flags')}, ++turn, rank, {flag})")

    def _shuffle(self, op: Op) -> None:
        self.need(helpers.SHUFFLE if self.all_here else helpers.SHUFFLE_AMONG)
        values, lane, moved = self.board("values"), self.operand(op.operands[1]), []
        for half in self.halves(op.operands[0]):
            if self.all_here:
                is_one_lane = self._fits_sub_groups() and self.uniformity.of_value(op.operands[1]) <= BLOCK
                call = f"gw_{'broadcast' if is_one_lane else 'shuffle'}({values}, ++turn, rank, {half}, {lane})"
            else:
                call = f"gw_shuffle_among({values}, {self.board('flags')}, ++turn, rank, !skip, {half}, {lane})"
            moved.append(self.fresh("moved"))
            self.code.add(f"uint {moved[-1]} = {call};")
        self.define(op.result, self.from_halves(op.result.type, moved))
