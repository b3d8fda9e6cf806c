"""The widest group of threads that agree on each value, and on whether each operation runs."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.core.target import LANE_SCOPES
from gridwork.ir.nodes import LOCAL, Function, Op, Region, Value, constant
from gridwork.ir.ops import carried_values, initial_values
from gridwork.ir.ops.declaration import TRAITS, Uniform

GRID, BLOCK, WARP, THREAD = 0, 1, 2, 7  # Between the last two come groups of 16, 8, 4 and 2 lanes.


def level_of_group(lanes: int) -> int:
    return THREAD - (lanes.bit_length() - 1)


LEVELS = {"grid": GRID, "block": BLOCK, "thread": THREAD} | {name: level_of_group(n) for name, n in LANE_SCOPES.items()}
_DECLARED_LEVELS = {Uniform.GRID: GRID, Uniform.BLOCK: BLOCK, Uniform.WARP: WARP, Uniform.THREAD: THREAD}


class Uniformity:
    """For each value and operation, the widest group of threads that agree on it. Exited threads do not count."""

    def __init__(self, function: Function) -> None:
        self._feeds: dict[Any, list[Any]] = defaultdict(list)  # The nodes are values, regions and jump targets.
        self._levels: dict[Any, int] = {}
        self._control: dict[Op, Any] = {}
        self._connect(function.body, function.body, [])
        self._propagate()

    def _propagate(self) -> None:
        pending = list(self._levels)
        while pending:
            source = pending.pop()
            for node in self._feeds[source]:
                if self._levels.get(node, GRID) < self._levels[source]:
                    self._levels[node] = self._levels[source]
                    pending.append(node)

    def of_value(self, value: Value) -> int:
        return self._levels.get(value, GRID)

    def of_control(self, op: Op) -> int:
        return self._levels.get(self._control[op], GRID)

    def _is_finishing(self, leave: Op) -> bool:
        """Whether the threads that take this jump are no longer counted."""
        return False

    def _is_skipped_by_finishing(self, region: Region) -> bool:
        """Whether those that the branch or the loop's bounds keep out of `region` are no longer counted."""
        return False

    def _flow(self, sources: list[Any], targets: list[Any]) -> None:
        for source in sources:
            self._feeds[source] += targets

    def _connect(self, region: Region, control: Any, enclosing: list[Op]) -> None:
        """`control` stands for whether control gets here. An operation stands for whether it is left early."""
        for op in region.ops:
            self._control[op] = control
            if op.name == "leave":
                crossed = [] if self._is_finishing(op) else enclosing[enclosing.index(op.target) + 1 :]
                self._flow([control], [*crossed, *op.target.results])
                for operand, result in zip(op.operands, op.target.results, strict=True):
                    self._flow([operand], [result])
            elif op.name == "repeat":
                for operand, carried in zip(op.operands, carried_values(op.target), strict=True):
                    self._flow([operand], [carried])
            elif op.regions:
                self._connect_nested(op, control, enclosing)
                after = object()
                self._flow([control, op], [after])
                control = after
            else:
                self._connect_plain(op)

    def _connect_nested(self, op: Op, control: Any, enclosing: list[Op]) -> None:
        deciders = op.operands[: {"if": 1, "for": 3}.get(op.name, 0)]
        if op.name in ("for", "loop"):
            carried = carried_values(op)
            for pair in [*zip(initial_values(op), carried, strict=True), *zip(carried, op.results, strict=False)]:
                self._flow([pair[0]], [pair[1]])
            self._flow(deciders, op.results + (op.body.params[:1] if deciders else []))
            self._flow([op], [op.body])
        for inner in op.regions:
            self._flow([control] if self._is_skipped_by_finishing(inner) else [control, *deciders], [inner])
            self._connect(inner, inner, [*enclosing, op])

    def _connect_plain(self, op: Op) -> None:
        if _is_warp_index(op):
            self._levels[op.result] = WARP
            return
        if level := op.results and own_level(op):
            self._levels.update(dict.fromkeys(op.results, level))
        for source in () if op.name == "ballot" else op.operands[1:] if op.name == "shuffle" else op.operands:
            if source.constant is None:
                self._feeds[source] += op.results


def own_level(op: Op) -> int:
    """The widest group that gets one result from the same operands."""
    level = _DECLARED_LEVELS[TRAITS[op.name].uniform]
    is_within_warp = level == WARP and op.attrs.get("scope", "warp") != "warp"
    return THREAD if is_within_warp or (op.name == "load" and op.operands[1].type is LOCAL) else level


def _is_warp_index(op: Op) -> bool:
    source = op.operands[0].op if op.name == "shr" else None
    return source is not None and source.name == "thread_rank" and (op.operands[1].constant or 0) >= 5


def resolve_partial_blocks(function: Function) -> None:
    """Answer each `may_be_partial`. A thread that skips a call and runs to the kernel's end has returned, too."""
    ops = list(function.body.walk())
    questions = [op for op in ops if op.name == "may_be_partial"]
    if questions:
        uniformity = Uniformity(function)
        exits = [op for op in ops if op.name == "exit"]
        returns = [op for op in exits if "returns" in op.attrs]
        for op in questions:
            points = op, *(exits if op.attrs["or_failed"] else returns)
            is_partial = any(uniformity.of_control(control) > BLOCK for control in points)
            op.name, op.operands, op.attrs = "cast", [constant(is_partial, bool_)], {}
