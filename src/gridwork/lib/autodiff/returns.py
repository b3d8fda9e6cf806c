"""What becomes of a thread that returns from a kernel. If it has anything to reverse, it must stay for that."""

from __future__ import annotations

from collections.abc import Collection

from gridwork.ir.nodes import LOCAL, Function, Op, Region, Value, walk
from gridwork.ir.ops import is_collective
from gridwork.ir.ops.declaration import TRAITS, Memory
from gridwork.lib.autodiff.tree import ALLOCATIONS, LOOPS
from gridwork.passes.analyses.uniformity import LEVELS, Uniformity


def mark_returns(region: Region, inputs: Collection[Value]) -> None:
    """Mark each `exit` at which a thread `stays`, and drop the checks on scopes' calls unless that needs them.

    The forward launch has shown that threads make those calls together, and the reverse sweep mirrors it. But one that
    stays could then be at the wrong barrier.
    """
    ops = list(region.walk())
    calls = {op for op in ops if op.name == "collective" and op.attrs.get("waits")}
    uniformity, returned, has_acted, is_apart = Uniformity(Function("", region)), 0, False, False
    for op in ops:
        inside = list(walk([op])) if op.name in LOOPS else [op]
        has_acted = has_acted or any(_acts(step, inputs) for step in inside)
        for step in inside if has_acted else ():
            if step.name == "exit" and ("returns" in step.attrs or step is region.ops[-1]):
                step.attrs["stays"] = True
                returned = max(returned, uniformity.of_control(step)) if calls else 0
        if op in calls:
            is_apart = is_apart or max(returned, uniformity.of_control(op)) > LEVELS[op.attrs["scope"]]
    for inner in (region, *(inner for op in ops for inner in op.regions)):
        inner.ops = [op for op in inner.ops if op.name != "collective" or (is_apart and op in calls)]


def _acts(op: Op, inputs: Collection[Value]) -> bool:
    """Whether its reverse may matter, in a thread that has done nothing else that does."""
    if op.name in ("store", "atomic"):
        pointer, value = op.operands[1], op.operands[-1]
        is_known = pointer.op is None or pointer.op.name in ALLOCATIONS
        is_inert = value.constant is not None or not op.attrs.get("holds", value.type).is_float
        if is_known and is_inert and pointer not in inputs:
            return False
    writes = TRAITS[op.name].memory is Memory.WRITES and all(value.type is not LOCAL for value in op.operands)
    return writes or is_collective(op) or op.name.startswith("tile_")
