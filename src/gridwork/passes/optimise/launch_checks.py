"""Leaves to the launch the checks that it can make once for all threads.

Where `i < len(x)` is known, `y[i]` needs no check if `len(x) <= len(y)`. That holds in every launch of most programs,
and one that breaks it is compiled again, with the check.
"""

from __future__ import annotations

from gridwork.core.dtypes import bool_, i64, u64
from gridwork.core.expression import Expression, apply, leaf
from gridwork.ir.nodes import Op, Value, constant
from gridwork.ir.ops import can_fail, predicate_of
from gridwork.passes.analyses.conditions import conjuncts
from gridwork.passes.analyses.launch_facts import WIDEST, LaunchFacts, all_of, in_order
from gridwork.passes.analyses.launch_slice import launch_can_compute
from gridwork.passes.analyses.ranges import Linear, Ranges

_LARGEST = 2**58  # The host adds up a few terms of this size with no overflow.
_LONGEST = 40  # Operations that lead to a value which a guard reads.


class LaunchChecks:
    """`simplify` shows it each pure operation that it could not decide, in order."""

    def __init__(self, facts: LaunchFacts, ranges: Ranges) -> None:
        self.facts, self.ranges, body = facts, ranges, facts.function.body
        self.checks = {part for op in body.walk() if can_fail(op) for part in conjuncts(predicate_of(op))}
        self.sizes = [Op("block_dim", types=[i64], axis=axis).result for axis in range(3)]
        self.costs = dict.fromkeys([*body.params, *self.sizes], 0)  # Of the values that the launch knows.
        self.tests: dict[frozenset[tuple[Value, int]], tuple[int, Expression]] = {}  # The strictest on each sum.

    def decide(self, op: Op) -> Value | None:
        operands = [value for value in op.operands if value.constant is None]
        # `gw.AUTO` has no grid yet, and an op's plan is replayed at other addresses.
        is_known = launch_can_compute(op.name) and op.name not in ("grid_dim", "address")
        if is_known and all(value in self.costs for value in operands):
            if (cost := 1 + sum(self.costs[value] for value in operands)) <= _LONGEST:
                self.costs[op.result] = cost
        if op.name in ("floordiv", "mod", "and") and op.result.type is not bool_ and op.result not in self.costs:
            self._assume_sign(op.operands[1], least=int(op.name != "and"))
        if op.name == "and" and self._is_surely_aligned(*op.operands):
            return constant(0, op.result.type)
        return constant(True, bool_) if op.result in self.checks and self._passes(op) else None

    def _passes(self, check: Op) -> bool:
        if check.name == "inrange":
            index, extent = map(self.ranges.linear, check.operands)
            if self._is_natural(extent.plus(index, -1).plus(Linear({}, -1))) and self._is_natural(index):
                return True
        test = self.facts.expression(check.result) if check.result in self.costs else None
        return test is not None and self.facts.holds(test)

    def _assume_sign(self, value: Value, least: int) -> None:
        """A divisor is nearly always positive, and so is a mask that is made from a size."""
        is_mask_or_divisor = least or (value.op is not None and value.op.name in ("add", "sub"))
        if value in self.costs and is_mask_or_divisor and self.ranges.interval(value)[0] < least:
            if self._is_natural(self.ranges.linear(value).plus(Linear({}, -least))):
                self.ranges.assume_at_most(constant(least, value.type), value)

    def _is_surely_aligned(self, address: Value, mask: Value) -> bool:
        if not (address.op and address.op.name == "address" and mask.constant in (1, 3, 7, WIDEST - 1)):
            return False
        pointer = address.op.operands[0]
        if pointer.op and pointer.op.name == "workspace_at":
            return True
        return self.facts.is_argument(pointer) and self.facts.holds(self.facts.is_aligned(pointer, mask.constant + 1))

    def _is_natural(self, total: Linear) -> bool:
        """Whether a sum is not negative, given a guard if need be."""
        return self.ranges.is_at_least(total, 0) or any(
            self._holds(self._at_the_blocks_end(bound)) for bound in self.ranges.lower_bounds(total)
        )

    def _at_the_blocks_end(self, total: Linear) -> Linear:
        """A lower bound of a sum that has the block's shape in place of the thread's place in it."""
        for value, times in total.terms.items():
            if value.op and value.op.name == "thread_idx" and self.facts.target.is_gpu:
                size = self.sizes[value.op.attrs["axis"]]
                total = total.plus(Linear({value: 1}), -times).plus(Linear({size: 1}, -1), min(times, 0))
        return total

    def _holds(self, total: Linear) -> bool:
        strictest = self.tests.get(key := frozenset(total.terms.items()))
        if strictest and strictest[0] <= total.offset:
            return True
        if (test := self._test(total)) is None or not self.facts.holds(test):
            return False
        if strictest:
            self.facts.forget(strictest[1])  # The new one implies it.
        self.tests[key] = total.offset, test
        return True

    def _test(self, total: Linear) -> Expression | None:
        """`total >= 0`, if the launch knows each term."""
        if not total.terms or any(value not in self.costs for value in total.terms) or abs(total.offset) > _LARGEST:
            return None
        number, tests = leaf("constant", total.offset), []
        for value in in_order(total.terms):
            times, term = total.terms[value], self.facts.expression(value)
            if term is None or value.type is u64 or abs(times) > _LARGEST:
                return None
            term = term if value.type is i64 else Expression((*term.steps, ("cast", i64, len(term.steps) - 1)))
            # A parameter's bounds hold in every launch. Another value's hold only where it stands.
            low, high = (value.op is None and value.bounds) or (value.type.min, value.type.max)
            if max(-low, high) > (most := _LARGEST // abs(times)):
                tests.append(apply("inrange", apply("add", term, most), 2 * most))
            if abs(times) != 1:
                term = apply("mul", term, abs(times))
            number = apply("add" if times > 0 else "sub", number, term)
        return all_of([*tests, apply("le", 0, number)])
