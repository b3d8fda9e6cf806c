"""Refuses an array that one turn of a loop makes, and that is still in use when a later turn makes it again.

Each call of `gw.local`, `gw.shared` or `gw.workspace` in the code has one place in memory, so the two would overlap.
"""

from __future__ import annotations

from gridwork.core.errors import CompileError
from gridwork.ir.nodes import Function, Op, Region, Value, walk
from gridwork.passes.analyses.pointers import pointer_sources, reachable

_ALLOCATIONS = ("local", "shared", "workspace")
_STALE = (
    "This array is made again in each turn of a loop, in the same memory, while the one from an earlier turn is still "
    "in use. Make two before the loop and swap them, as in `old, new = new, old`; or use `gw.array`, which is a value."
)


def refuse_stale_allocations(function: Function) -> None:
    sources = pointer_sources(function)
    merged = {pointer for origins in sources.values() for pointer in origins}

    def visit(region: Region, around: list[tuple[Region, int]]) -> None:
        for index, op in enumerate(region.ops):
            if op.name in _ALLOCATIONS and op.result in merged:
                if any(op.result in reachable([value], sources) for value in _live_across([*around, (region, index)])):
                    raise CompileError(_STALE, op.location)
            for inner in op.regions:
                visit(inner, [*around, (region, index)])

    if merged:
        visit(function.body, [])


def _live_across(path: list[tuple[Region, int]]) -> set[Value]:
    """The values that are made before an operation and used after it. `path` leads to it, outermost first."""
    made: set[Value] = set()
    live: set[Value] = set()
    for region, index in path:
        made.update(region.params, *(op.results for op in region.ops[:index]))
        goes_round = region.ops[index].name in ("for", "loop")
        live |= made & _used_by(region.ops[index + 1 :])
        live |= made & _used_by(region.ops[index].body.ops) if goes_round else set()
    return live


def _used_by(ops: list[Op]) -> set[Value]:
    return {value for op in walk(ops) for value in op.operands}
