"""The parts of a condition."""

from __future__ import annotations

from collections.abc import Iterator

from gridwork.ir.nodes import Value


def conjuncts(predicate: Value) -> Iterator[Value]:
    """The run-time conditions that must all hold for `predicate` to."""
    if predicate.op and predicate.op.name == "and":
        for operand in predicate.op.operands:
            yield from conjuncts(operand)
    elif predicate.constant is None:
        yield predicate
