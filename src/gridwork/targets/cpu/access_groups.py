"""Groups neighbouring accesses, so that one test of "whole and in bounds" serves them all."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from gridwork.core.dtypes import bool_
from gridwork.ir.nodes import LOCAL, Op, Value, constant
from gridwork.ir.ops import is_pure, predicate_of
from gridwork.targets.cpu.lanes import LaneAnalysis

_FEWEST_ACCESSES = 3
_MOST_ACCESSES = 24
_LONGEST_GAP = 12  # Operations between two accesses. A group is emitted twice, so it should hold little else.


@dataclass
class AccessGroup:
    early: list[Op] = field(default_factory=list)  # What needs none of the group's loads: all of the predicates do.
    ops: list[Op] = field(default_factory=list)
    predicates: list[Value] = field(default_factory=list)

    def unpredicated(self) -> Iterator[Op]:
        for op in self.ops:
            if not is_pure(op):
                op = copy.copy(op)
                op.operands = [constant(True, bool_), *op.operands[1:]]
            yield op

    def results(self, uses: Counter[Value]) -> list[Value]:
        """The group's results that later code uses."""
        inside = Counter(value for op in self.ops for value in op.operands)
        return [value for op in self.ops for value in op.results if uses[value] > inside[value]]


def group(ops: list[Op], lanes: LaneAnalysis) -> Iterator[Op | AccessGroup]:
    index = 0
    while index < len(ops):
        accesses, end = _group_from(ops, index, lanes)
        if len(accesses.predicates) < _FEWEST_ACCESSES:
            yield ops[index]
            index += 1
        else:
            yield accesses
            index = end


def _is_regular_access(op: Op, lanes: LaneAnalysis) -> bool:
    if op.name not in ("load", "store") or op.operands[1].type is LOCAL:
        return False
    return not any(lanes.of(value).is_varying for value in op.operands[1:3])


def _group_from(ops: list[Op], start: int, lanes: LaneAnalysis) -> tuple[AccessGroup, int]:
    accesses, end = AccessGroup(), start
    loaded: set[Value] = set()
    for index in range(start, len(ops)):
        op = ops[index]
        if index > start and is_pure(op) and index - end < _LONGEST_GAP:
            if not loaded.isdisjoint(op.operands):
                loaded.add(op.result)
            continue
        if (
            not _is_regular_access(op, lanes)
            or predicate_of(op) in loaded
            or len(accesses.predicates) == _MOST_ACCESSES
        ):
            break
        for earlier in ops[end:index]:
            (accesses.ops if earlier.result in loaded else accesses.early).append(earlier)
        accesses.ops.append(op)
        accesses.predicates.append(predicate_of(op))
        loaded.update(op.results)
        end = index + 1
    return accesses, end
