"""Marks the atomic adds whose effect the kernel cannot see, so that a CPU's core may sum them before it makes them."""

from __future__ import annotations

from collections import defaultdict

from gridwork.ir.nodes import GLOBAL, Function, Op, Value
from gridwork.passes.analyses.launch_facts import LaunchFacts, in_order

_MOST_PAIRS = 128  # Of arguments. Every launch compares them.


def mark_buffered_adds(function: Function, facts: LaunchFacts) -> None:
    ops = list(function.body.walk())
    # After a fence or a release, another thread may be told that the sums are ready.
    if any(op.name == "fence" or op.attrs.get("order") in ("release", "acq_rel") for op in ops):
        return
    used, users = {value for op in ops for value in op.operands}, defaultdict[Value, list[Op]](list)
    for op in ops:
        for value in (value for value in op.operands if value.type is GLOBAL and value.op is None):
            users[value].append(op)

    def is_blind_add(op: Op) -> bool:
        is_add = op.name == "atomic" and (op.attrs["kind"], op.attrs["order"]) == ("add", "relaxed")
        return is_add and op.result not in used and op.result.type.itemsize >= 4

    def only_adds(pointer: Value) -> bool:
        return all(map(is_blind_add, users[pointer])) and len({op.result.type for op in users[pointer]}) == 1

    pointers = in_order(users)
    sums, others = ([pointer for pointer in pointers if only_adds(pointer) is wanted] for wanted in (True, False))
    if sums and all(map(facts.is_argument, pointers)) and len(sums) * len(others) <= _MOST_PAIRS:
        if not others or facts.holds(facts.lie_apart(sums, others)):
            for op in (op for pointer in sums for op in users[pointer]):
                op.attrs["buffered"] = True
