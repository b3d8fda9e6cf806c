"""Finds the collectives at which a scope's threads may not all be together, and so need a check at run time.

The frontend marks each call with a `collective`, which has these attributes:

- `scope`: whose threads make the call together. For a part, that is one warp or block, and `part` is the whole.
- `waits`: whether they wait for each other. If the grid's blocks may do so at different calls, `is_sync` is set.
- `shares_among`: if the call shares work out, the scope that each share goes to. Then no thread may be missing.

All threads must give it the same operands. The first `own` of those are the elements of a tensor in registers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from gridwork.core.errors import CompileError
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Function, Op, Region, Value, walk
from gridwork.ir.ops import TERMINATORS, moves_data
from gridwork.passes.analyses.uniformity import BLOCK, GRID, LEVELS
from gridwork.passes.optimise.whole_warps import WarpUniformity

OWN_MEMORY = (
    "A scope shares this work out among its threads, so it cannot {}: each thread has its own. Use `gw.shared`, "
    "`gw.workspace` or an argument. For one thread's own work, call `gw.thread`."
)


@dataclass
class Checks:
    """The run-time checks that a kernel needs. Each is listed by its `collective`."""

    counts: list[Op] = field(default_factory=list)  # Some threads may be missing.
    operands: list[Op] = field(default_factory=list)  # They may give different operands.
    tallies: list[Op] = field(default_factory=list)  # Some may be missing, and the others must not wait for them.
    apart: list[Op] = field(default_factory=list)  # Some threads of a block may be at another call, or past this one.
    blocks_apart: list[Op] = field(default_factory=list)  # Some blocks may be at another call.
    joins: dict[Op, Op] = field(default_factory=dict)  # Before each key, a thread that skipped the call is caught.
    loops: dict[Op, tuple[Op, ...]] = field(default_factory=dict)  # Those around each.
    finishing_second: list[Op] = field(default_factory=list)  # Each `if` whose first arm waits for its second to end.
    has_absent_lanes: bool = False  # Whether a lane may skip a call without having ended yet.

    def __len__(self) -> int:
        lists = self.counts, self.operands, self.tallies, self.apart, self.blocks_apart
        return sum(map(len, lists)) + self.has_absent_lanes


def level_of(collective: Op) -> int:
    """The level of the threads that must be at the same call. A grid's blocks may be at different ones."""
    return max(LEVELS[collective.attrs["scope"]], BLOCK)


def find_checks(function: Function, launch: tuple[Any, Any, Any], x_factor: int = 1) -> Checks:
    """Find the checks that a kernel needs. `x_factor` divides `block_dim.x`."""
    checks = Checks()
    ops = list(function.body.walk())
    calls = [op for op in ops if op.name == "collective"]
    is_plain = set(calls) <= set(function.body.ops) and not any(op.operands for op in calls)
    if not calls or (is_plain and not any(map(_is_return, ops))):
        return checks
    uniformity = _Uniformity(function, x_factor)
    _Shares(uniformity, checks, function, launch).region(function.body, [], [])
    waiting = {op for op in calls if op.attrs.get("waits") or op in checks.counts}
    if any(uniformity.of_control(op) > LEVELS[op.attrs["scope"]] for op in waiting):
        checks.has_absent_lanes = any(uniformity.of_control(op) > level_of(op) > BLOCK for op in waiting)
        unfinished = _Unfinished(function, x_factor, waiting)
        _Divergence(unfinished, checks, waiting).region(function.body, None, ())
        at_grid = [op for op in calls if op in waiting and op.attrs["scope"] == "grid"]
        if any(unfinished.of_control(op) > GRID for op in at_grid) and not all("is_sync" in op.attrs for op in at_grid):
            checks.blocks_apart = at_grid
        checks.finishing_second = unfinished.finishing_second
    return checks


def _is_return(op: Op) -> bool:
    return op.name == "exit" and "returns" in op.attrs


class _Uniformity(WarpUniformity):
    """Uniformity that also knows that a scope's threads get the same result from a reduction."""

    def __init__(self, function: Function, x_factor: int) -> None:
        ops = list(function.body.walk())
        self._notes = {value: op for op in ops if op.name == "uniform" for value in op.operands}
        self._returns = list(filter(_is_return, ops))
        super().__init__(function, x_factor)

    def _propagate(self) -> None:
        for targets in self._feeds.values():
            targets[:] = [node for node in targets if node not in self._notes]
        for value, note in self._notes.items():
            self._levels[value] = LEVELS[note.attrs["scope"]]
            if note.attrs["unless_returned"]:
                self._flow([self._control[op] for op in (note, *self._returns)], [value])
        super()._propagate()


class _Unfinished(_Uniformity):
    """Uniformity that does not count a thread that skips the collectives and has nothing more to do."""

    def __init__(self, function: Function, x_factor: int, waiting: set[Op]) -> None:
        self._waiting = waiting
        self._idle: set[Op] = set()  # The operations after which there is nothing to do.
        self._skipped: set[Region] = set()
        self.finishing_second: list[Op] = []
        self._find_idle(function.body, True)
        super().__init__(function, x_factor)

    def _is_finishing(self, leave: Op) -> bool:
        return leave.target in self._idle

    def _is_skipped_by_finishing(self, region: Region) -> bool:
        return region in self._skipped

    def _find_idle(self, region: Region, is_idle: bool) -> bool:
        """Give whether there is nothing to do from the region's start, if that is so from its end."""
        for op in reversed(region.ops):
            if is_idle and op.regions:
                self._idle.add(op)
            if op.name in TERMINATORS:
                is_idle = op.name != "repeat" and (op.name != "leave" or op.target in self._idle)
            elif op.name in ("for", "loop"):
                self._skipped.update(op.regions if is_idle else ())
                self._find_idle(op.body, False)
                is_idle = False
            elif op.regions:
                are_idle = [self._find_idle(inner, is_idle) for inner in op.regions]
                is_idle = all(are_idle)
                if op.name == "if":
                    self._note_finishing_arms(op)
            else:
                is_idle = is_idle and not moves_data(op) and op not in self._waiting
        return is_idle

    def _note_finishing_arms(self, branch: Op) -> None:
        for arm, other in (branch.regions, branch.regions[::-1]):
            inside = set(arm.walk())
            leaves = [op.target for op in inside if op.name == "leave" and op.target not in inside]
            ends = leaves if arm.terminated else [*leaves, branch]
            if inside.isdisjoint(self._waiting) and self._idle.issuperset(ends):
                self._skipped.add(other)
                is_second = arm is branch.regions[1] and any(map(moves_data, inside))
                if is_second and not self._waiting.isdisjoint(other.walk()):
                    self.finishing_second.append(branch)


class _Divergence:
    """Finds the calls that threads may reach apart, and where those that skip one are next together with the rest."""

    def __init__(self, uniformity: _Unfinished, checks: Checks, waiting: set[Op]) -> None:
        self.uniformity, self.checks, self.waiting = uniformity, checks, waiting

    def region(self, region: Region, skipped: Op | None, loops: tuple[Op, ...]) -> Op | None:
        """Visit a region. `skipped` is the widest call that some threads may have skipped: give it as it ends up."""
        for op in region.ops:
            may_join = skipped and not loops and self.uniformity.of_control(op) <= level_of(skipped)
            if skipped and may_join and self._has_work(op):
                self.checks.joins[op], skipped = skipped, None
            if op.name in ("for", "loop"):  # A thread that skips a call may go round the loop to any other.
                skipped = self._widest([skipped, *filter(self._may_be_skipped, op.body.walk())])
                self.region(op.body, skipped, (*loops, op))
            elif op.regions:
                skipped = self._widest([self.region(inner, skipped, loops) for inner in op.regions])
            elif op in self.waiting:
                self.checks.loops[op] = loops
                if skipped := self._widest([skipped, op if self._may_be_skipped(op) else None]):
                    self.checks.apart.append(op)
        return skipped

    def _may_be_skipped(self, op: Op) -> bool:
        return op in self.waiting and self.uniformity.of_control(op) > level_of(op)

    def _widest(self, calls: list[Op | None]) -> Op | None:
        return min(filter(None, calls), key=level_of, default=None)

    def _has_work(self, op: Op) -> bool:
        """What a thread does on its way to a `return` does not count."""
        if not self.waiting.isdisjoint(walk([op])):
            return True
        going_on = [region for region in op.regions if not (region.ops and _is_return(region.ops[-1]))]
        return moves_data(op) or any(self._has_work(inner) for region in going_on for inner in region.ops)


class _Shares:
    """Finds the calls that share work out among threads of which some may be missing, or may be given other work."""

    def __init__(self, uniformity: _Uniformity, checks: Checks, function: Function, launch: Any) -> None:
        self.uniformity, self.checks, self.launch = uniformity, checks, launch
        self.parameters = {value: launch[0].get(index) for index, value in enumerate(function.body.params)}

    def region(self, region: Region, returns: list[Op], early_returns: list[Op]) -> None:
        """Visit a region.

        `returns` keeps the one so far on which threads differ most. `early_returns` are the `if …: return`s above.
        """
        for op in region.ops:
            if op.name in ("for", "loop", "exit"):
                earlier = [*returns, *filter(_is_return, walk([op]))]
                returns[:] = [max(earlier, key=self.uniformity.of_control)] if earlier else []
            elif op.name == "collective" and "shares_among" in op.attrs:
                self._call(op, max(map(self.uniformity.of_control, returns), default=GRID), early_returns)
            for inner in op.regions:
                self.region(inner, returns, early_returns)
            if op.name == "if" and any(arm.ops and _is_return(arm.ops[-1]) for arm in op.regions):
                early_returns = [*early_returns, op]

    def _call(self, call: Op, returned: int, early_returns: list[Op]) -> None:
        scope, part, control = call.attrs["scope"], call.attrs.get("part"), self.uniformity.of_control(call)
        waits = call.attrs.get("waits")
        level = LEVELS[part if part and not waits else scope]
        if any(self.uniformity.of_value(value) > level for value in call.operands[: call.attrs["own"]]):
            raise CompileError(OWN_MEMORY.format("read registers that may differ between threads"), call.location)
        if any(self.uniformity.of_value(value) > level for value in call.operands):
            self.checks.operands.append(call)
        # One thread of a warp or a block is enough to take a share that goes to all of it.
        if returned > level or level < control <= LEVELS[call.attrs["shares_among"]]:
            for early_return in early_returns if not part and scope in ("warp", "block", "grid") else ():
                self._refuse_if_it_splits(call, early_return)
            (self.checks.counts if waits or not (part or level == GRID) else self.checks.tallies).append(call)

    def _refuse_if_it_splits(self, call: Op, early_return: Op) -> None:
        """Refuse `if i >= n: return` where `n` is plainly inside a scope. Any other is left to the run."""
        scope, block, test = call.attrs["scope"], self.launch[2], early_return.operands[0].op
        if test is None or test.name not in ("lt", "le") or self.uniformity.of_value(test.result) <= LEVELS[scope]:
            return
        size = {"warp": math.gcd(block[0], WARP_SIZE), "block": block[0], "grid": math.inf}[scope]
        a, b = test.operands
        for index, bound, inclusive in ((a, b, "le"), (b, a, "lt")):
            number = self.parameters.get(bound, bound.constant)
            if _is_thread_index(index) and number is not None and (number + (test.name == inclusive)) % size:
                where = next(op.location for op in walk([early_return]) if _is_return(op))
                raise CompileError(
                    f"This needs every thread of the {scope}, but some may have taken the `return` on line "
                    f"{where.line if where else '?'}, and their share would be skipped. Put an `if` around each "
                    "thread's own work in place of it.",
                    call.location,
                )


def _is_thread_index(value: Value) -> bool:
    """Whether it is `thread_idx.x`, the thread's rank, or `global_idx.x`."""
    if value.op and value.op.name == "add" and (first := value.op.operands[0].op) and first.name == "mul":
        names = [factor.op.name if factor.op else None for factor in first.operands]
        return names == ["block_idx", "block_dim"] and _is_thread_index(value.op.operands[1])
    return value.op is not None and value.op.name in ("thread_idx", "thread_rank") and not value.op.attrs.get("axis")
