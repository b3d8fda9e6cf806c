"""Marks the atomic adds whose effect the kernel cannot see, so that a CPU's core may sum them before it makes them.

Also marks the exchanges that may share a lock, since nothing else touches their memory.
"""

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

    def only_exchanges(pointer: Value) -> bool:
        return all("is_private" in op.attrs and op.attrs["kind"] == "exchange" for op in users[pointer])

    pointers = in_order(users)
    for mark, suits in (("buffered", only_adds), ("locked", only_exchanges)):
        chosen, others = ([pointer for pointer in pointers if suits(pointer) is wanted] for wanted in (True, False))
        if chosen and all(map(facts.is_argument, pointers)) and len(chosen) * len(others) <= _MOST_PAIRS:
            if not others or facts.holds(facts.lie_apart(chosen, others)):
                for op in (op for pointer in chosen for op in users[pointer]):
                    op.attrs[mark] = True
