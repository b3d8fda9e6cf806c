"""Finds the calls whose shared memory another call can use after them.

That needs a barrier where the call ends, so the whole block must be making it: it has a barrier of its own, and no
thread can skip it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from gridwork.ir.nodes import SHARED, Function, Op, Value
from gridwork.passes.analyses.pointers import pointer_sources, reachable
from gridwork.passes.analyses.uniformity import BLOCK, Uniformity

_NOT_WORTH_A_BARRIER = 256  # Bytes.


@dataclass
class Lifetime:
    """The kernel, or one call in it. Its `calls` never overlap in time."""

    end: Op | None = None
    allocations: list[Op] = field(default_factory=list)
    calls: list[Lifetime] = field(default_factory=list)


def find_lifetimes(function: Function) -> Lifetime:
    """Each `call_end` becomes a barrier where memory is reused, and is removed elsewhere."""
    ops = list(function.body.walk())
    kernel = Lifetime(allocations=[op for op in ops if op.name == "shared"])
    ends = [op for op in ops if op.name == "call_end"]
    if len(ends) > 1:
        _move_into_calls(function, ops, ends, kernel)
        _add_barriers(kernel)
    for region in [function.body, *(region for op in ops for region in op.regions)] if ends else ():
        region.ops = [op for op in region.ops if op.name != "call_end"]
    return kernel


def _move_into_calls(function: Function, ops: list[Op], ends: list[Op], kernel: Lifetime) -> None:
    uniformity, sources = Uniformity(function), pointer_sources(function)
    positions = {op: index for index, op in enumerate(ops)}
    last_use: dict[Value, int] = {}
    for op in ops:
        pointers = reachable([value for value in op.operands if value.type is SHARED], sources)
        # What inline assembly is given, it may keep.
        last_use.update(
            {
                value: len(ops) if op.name == "address" else positions[op]
                for value in pointers
                if last_use.get(value) != len(ops)
            }
        )
    for end in ends:  # A call ends after those inside it.
        inside = [
            op
            for op in kernel.allocations
            if op.attrs["number"] > end.attrs["since"] and positions[op] < positions[end]
        ]
        call = Lifetime(end, [op for op in inside if last_use.get(op.result, 0) < positions[end] and _is_large(op)])
        if not call.allocations or uniformity.of_control(end) > BLOCK:
            continue
        during = ops[positions[call.allocations[0]] : positions[end]]
        if any(op.name == "barrier" and op.attrs["scope"] == "block" for op in during):
            call.calls = [inner for inner in kernel.calls if inner.allocations[0].attrs["number"] > end.attrs["since"]]
            kernel.allocations = [op for op in kernel.allocations if op not in call.allocations]
            kernel.calls = [*kernel.calls[: len(kernel.calls) - len(call.calls)], call]


def _is_large(allocation: Op) -> bool:
    extents = [math.inf if value.constant is None else value.constant for value in allocation.operands]
    return not math.prod(extents) * allocation.attrs["itemsize"] <= _NOT_WORTH_A_BARRIER


def _add_barriers(lifetime: Lifetime) -> None:
    for call in lifetime.calls:
        if len(lifetime.calls) > 1 and call.end:
            call.end.name, call.end.attrs = "barrier", {"scope": "block"}
        _add_barriers(call)
