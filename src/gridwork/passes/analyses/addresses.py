"""An index as a sum of terms and a constant, which shows its neighbours and its alignment."""

from __future__ import annotations

import math

from gridwork.core.dtypes import i64
from gridwork.core.expression import Expression, apply
from gridwork.ir.nodes import Value
from gridwork.passes.analyses.launch_facts import LaunchFacts
from gridwork.passes.analyses.ranges import Linear

_MOST_TERMS = 8
_DEEPEST_SEARCH = 8


class Indices:
    """The sums are exact modulo 2⁶⁴, as addresses are."""

    def __init__(self) -> None:
        self._sums: dict[Value, Linear] = {}

    def sum_of(self, value: Value, depth: int = 200) -> Linear:
        if value.constant is not None:
            return Linear({}, value.constant)
        if value not in self._sums:
            total = self._expand(value, depth - 1) if depth else None
            self._sums[value] = total if total and len(total.terms) <= _MOST_TERMS else Linear({value: 1})
        return self._sums[value]

    def _expand(self, value: Value, depth: int) -> Linear | None:
        if (op := value.op) is None or op.name not in ("add", "sub", "mul", "shl") or value.type is not i64:
            return None
        a, b = op.operands
        if op.name in ("add", "sub"):
            return self.sum_of(a, depth).plus(self.sum_of(b, depth), 1 if op.name == "add" else -1)
        if b.constant is None or (op.name == "shl" and not 0 <= b.constant < 64):
            return None
        return Linear({}).plus(self.sum_of(a, depth), b.constant if op.name == "mul" else 1 << b.constant)


def tests_of_multiple(total: Linear, factor: int, facts: LaunchFacts) -> list[Expression] | None:
    """What a launch must satisfy for a power of two to divide each of a sum's terms. None if no launch can tell."""
    return _together([_tests(term, factor // math.gcd(factor, times), facts) for term, times in total.terms.items()])


def _together(parts: list[list[Expression] | None]) -> list[Expression] | None:
    return None if None in parts else [test for part in parts for test in part or ()]


def _tests(value: Value, factor: int, facts: LaunchFacts, depth: int = _DEEPEST_SEARCH) -> list[Expression] | None:
    if factor == 1 or value.constant is not None:
        return None if factor > 1 and value.constant % factor else []
    if not depth or not value.type.is_integer:
        return None
    if (op := value.op) is None:
        number = facts.expression(value) if value.type is i64 else None
        return number and [apply("eq", apply("and", number, factor - 1), 0)]  # type: ignore[return-value]

    def of(operand: Value, factor: int = factor) -> list[Expression] | None:
        return _tests(operand, factor, facts, depth - 1)

    if op.name == "for" and value is op.body.params[0]:
        return _together([of(op.operands[0]), of(op.operands[2])])
    if op.name in ("add", "sub", "min", "max", "select", "cast"):
        return _together(list(map(of, op.operands[-2:])))
    if op.name in ("mul", "shl") and (number := op.operands[1].constant) is not None:
        times = number if op.name == "mul" else 1 << min(max(number, 0), 63)
        return of(op.operands[0], factor // math.gcd(factor, times))
    if op.name in ("mul", "and"):
        return min((tests for tests in map(of, op.operands[::-1]) if tests is not None), key=len, default=None)
    return None
