"""Groups neighbouring accesses, so that one test of "whole and in bounds" serves them all."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from gridwork.core.dtypes import bool_
from gridwork.ir.nodes import LOCAL, Op, Value, constant
from gridwork.ir.ops import guard_of, is_pure
from gridwork.targets.cpu.lanes import Lanes

_FEWEST_ACCESSES = 3
_MOST_ACCESSES = 24
_LONGEST_GAP = 12  # Operations between two accesses. A stretch is emitted twice, so it should hold little else.


@dataclass
class Stretch:
    early: list[Op] = field(default_factory=list)  # What needs none of the stretch's loads: all of the guards do.
    ops: list[Op] = field(default_factory=list)
    guards: list[Value] = field(default_factory=list)

    def unguarded(self) -> Iterator[Op]:
        for op in self.ops:
            if not is_pure(op):
                op = copy.copy(op)
                op.operands = [constant(True, bool_), *op.operands[1:]]
            yield op

    def results(self, uses: Counter[Value]) -> list[Value]:
        """Those that later code uses."""
        inside = Counter(value for op in self.ops for value in op.operands)
        return [value for op in self.ops for value in op.results if uses[value] > inside[value]]


def group(ops: list[Op], lanes: Lanes) -> Iterator[Op | Stretch]:
    place = 0
    while place < len(ops):
        stretch, end = _stretch_from(ops, place, lanes)
        if len(stretch.guards) < _FEWEST_ACCESSES:
            yield ops[place]
            place += 1
        else:
            yield stretch
            place = end


def _is_regular_access(op: Op, lanes: Lanes) -> bool:
    if op.name not in ("load", "store") or op.operands[1].type is LOCAL:
        return False
    return not any(lanes.of(value).is_varying for value in op.operands[1:3])


def _stretch_from(ops: list[Op], start: int, lanes: Lanes) -> tuple[Stretch, int]:
    stretch, end = Stretch(), start
    loaded: set[Value] = set()
    for place in range(start, len(ops)):
        op = ops[place]
        if place > start and is_pure(op) and place - end < _LONGEST_GAP:
            if not loaded.isdisjoint(op.operands):
                loaded.add(op.result)
            continue
        if not _is_regular_access(op, lanes) or guard_of(op) in loaded or len(stretch.guards) == _MOST_ACCESSES:
            break
        for earlier in ops[end:place]:
            (stretch.ops if earlier.result in loaded else stretch.early).append(earlier)
        stretch.ops.append(op)
        stretch.guards.append(guard_of(op))
        loaded.update(op.results)
        end = place + 1
    return stretch, end
