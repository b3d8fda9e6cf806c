"""Computes in 32 bits the offset of an element in an argument that is not huge.

The parts of `row * stride + column` may not fit, but the sum does wherever the access is made, so they may wrap.
"""

from __future__ import annotations

from gridwork.core.dtypes import i32, i64
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Function, Op, Region, Value, constant
from gridwork.ir.ops import COMPARISONS
from gridwork.passes.analyses.addresses import Indices
from gridwork.passes.analyses.launch_facts import LaunchFacts, is_access
from gridwork.passes.analyses.ranges import Linear, Scoped

_MOST_ELEMENTS = 2**30  # An offset less a constant of this size still fits.


def narrow_offsets(function: Function, facts: LaunchFacts) -> None:
    _Narrower(function, facts).region(function.body, None)


def _fits(value: Value) -> bool:
    return value.bounds is not None and i32.min <= value.bounds[0] and value.bounds[1] <= i32.max


class _Narrower:
    def __init__(self, function: Function, facts: LaunchFacts) -> None:
        self.facts, self.indices, self.made = facts, Indices(), Scoped()
        self.compared: dict[Op | None, set[Value]] = {}
        self.body = function.body

    def note_compared(self, loop: Op | None) -> None:
        """Find the terms whose upper halves a check needs anyway."""
        if loop not in self.compared:
            ops = (op for op in (loop.body if loop else self.body).walk() if op.name in COMPARISONS)
            wide = (value for op in ops for value in op.operands if value.type is i64 and not _fits(value))
            self.compared[loop] = {term for value in wide for term in self.indices.sum_of(value).terms}

    def region(self, region: Region, loop: Op | None) -> None:
        self.note_compared(loop)
        mark, ops, region.ops = self.made.mark(), region.ops, []
        builder = Builder(region, lambda: op.location)
        for op in ops:
            for inner in op.regions:
                self.region(inner, op if op.name == "for" else loop)
            if is_access(op) and self.is_worth_it(op, total := self.indices.sum_of(op.operands[2]), loop):
                op.operands[2] = builder.pure("add", self.base(total, builder), constant(total.offset, i64))
            builder.append(op)
        self.made.undo(mark)

    def is_worth_it(self, op: Op, total: Linear, loop: Op | None) -> bool:
        pointer, index = op.operands[1:3]
        wide = [term for term in total.terms if not _fits(term)]
        if not wide or _fits(index) or not self.facts.is_argument(pointer) or abs(total.offset) > _MOST_ELEMENTS // 2:
            return False
        if not any(term.op and term.op.name == "mul" and term not in self.compared[loop] for term in wide):
            return False
        if loop and loop.body.params[0] in total.terms:  # A pointer that steps along is as quick.
            return False
        element = op.attrs.get("element") or (op.results or op.operands)[-1].type
        size = op.attrs.get("unit", element.itemsize)
        return self.facts.holds(self.facts.spans_at_most(pointer, _MOST_ELEMENTS * size))

    def base(self, total: Linear, builder: Builder) -> Value:
        key = frozenset(total.terms.items())
        if key not in self.made:
            self.made.put(key, builder.pure("cast", self.low_sum(Linear(total.terms), builder), type=i64))
        return self.made[key]

    def low_sum(self, total: Linear, builder: Builder) -> Value:
        result = constant(total.offset, i32)
        for term in sorted(total.terms, key=lambda term: term.serial):  # What a loop does not change comes first.
            scaled = builder.pure("mul", self.low_word(term, builder), constant(total.terms[term], i32))
            result = builder.pure("add", result, scaled)
        return result

    def low_word(self, term: Value, builder: Builder) -> Value:
        if term not in self.made:
            if term.op and term.op.name == "mul" and term.op.operands[1].constant is None and not _fits(term):
                factors = (self.low_sum(self.indices.sum_of(factor), builder) for factor in term.op.operands)
                self.made.put(term, builder.pure("mul", *factors))
            else:
                self.made.put(term, builder.pure("cast", term, type=i32))
        return self.made[term]
