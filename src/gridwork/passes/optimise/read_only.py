"""Marks the loads from arguments that are not written, if the launch shows that they overlap none that is.

A GPU may then start such a load before earlier stores and barriers, so that more are in flight.
"""

from __future__ import annotations

from gridwork.ir.nodes import GLOBAL, Function, Op, Region
from gridwork.passes.analyses.launch_facts import LaunchFacts, in_order, is_access
from gridwork.passes.analyses.pointers import exposed_parameters, written_parameters

_MOST_PAIRS = 32  # Of a read and a written argument. Every launch compares them.


def mark_read_only(function: Function, facts: LaunchFacts) -> None:
    late: list[Op] = []
    _find_late_loads(function.body, False, late)
    # Where no write comes first there is nothing to gain, and a launch should not pay for the guard.
    mark_if_read_only(function, facts, late)


def mark_if_read_only(function: Function, facts: LaunchFacts, loads: list[Op]) -> None:
    """Ask only about the arguments that these read."""
    ops, parameters = list(function.body.walk()), function.body.params
    written = [parameters[index] for index in sorted(written_parameters(function) | exposed_parameters(function))]
    if not all(map(facts.is_argument, written)) or any(map(_may_hear_from_outside, ops)):
        return
    pointers = in_order(op.operands[1] for op in loads if facts.is_argument(op.operands[1]))
    pointers = [pointer for pointer in pointers if pointer not in written][: _MOST_PAIRS // max(len(written), 1)]
    if pointers and (not written or facts.holds(facts.lie_apart(pointers, written))):
        for op in ops:
            if op.name == "load" and op.operands[1] in pointers:
                op.attrs["read_only"] = True


def _may_hear_from_outside(op: Op) -> bool:
    """Whether this may learn that another kernel, or the host, has written something."""
    if op.name != "atomic" or op.operands[1].type is not GLOBAL:
        return op.name == "fence"
    source = op.operands[1].op
    return op.attrs["order"] in ("acquire", "acq_rel") and not (source and source.name == "workspace_at")


def _writes(op: Op) -> bool:
    return is_access(op) and op.name != "load" and op.operands[1].type is GLOBAL


def _find_late_loads(region: Region, after_write: bool, late: list[Op]) -> bool:
    """Add the loads that a write comes before. Give whether one may have, by the region's end."""
    for op in region.ops:
        late += [op] * (after_write and op.name == "load")
        after_write = any(
            [after_write, _writes(op), *(_find_late_loads(inner, after_write, late) for inner in op.regions)]
        )
    return after_write
