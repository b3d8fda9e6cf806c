"""Estimates how many of a GPU thread's registers a loop takes."""

from __future__ import annotations

from gridwork.core.dtypes import DType, bool_, i32, i64
from gridwork.ir.nodes import LOCAL, Function, Op, Region, Value
from gridwork.ir.ops import can_fail, is_pure
from gridwork.passes.analyses.addresses import Indices
from gridwork.passes.analyses.launch_facts import is_access

_TIERS = (32, 40, 48, 64, 80, 128, 168, 255)  # Past each of these, fewer warps are resident.
_RESERVE = 8  # For the stack pointer, the noted fault and what is being computed.


def _words(value: Value) -> int:
    if not isinstance(value.type, DType) or value.type is bool_:
        return 0
    is_narrow = value.type is i64 and value.bounds and i32.min <= value.bounds[0] and value.bounds[1] <= i32.max
    return 1 if is_narrow or value.type.bits <= 32 else 2


class RegisterPressure:
    def __init__(self, function: Function) -> None:
        self._free = set(function.body.params)  # These are in the constant bank, or in uniform registers.
        for op in function.body.walk():
            if is_pure(op) and not op.name.startswith("thread_"):
                if all(value in self._free or value.constant is not None for value in op.operands):
                    self._free.update(op.results)
        self._through: dict[Op, int] = {}
        self._indices = Indices()
        self._visit(function.body, set())

    def _visit(self, region: Region, live: set[Value]) -> set[Value]:
        """Give what is live at the region's start. A jump is taken to fall through."""
        live = set(live)
        for op in reversed(region.ops):
            live.difference_update(op.results)
            if op.name in ("for", "loop"):
                inside = list(op.body.walk())
                made = {value for item in (op, *inside) for part in item.regions for value in part.params}
                made.update(result for item in inside for result in item.results)
                live |= {value for item in inside for value in item.operands if value not in made}
                live.update(op.operands[1:3] if op.name == "for" else ())
                held = (value for value in (*live, *op.body.params) if value.constant is None)
                self._through[op] = sum(_words(value) for value in held if value not in self._free)
            live = live.union(*(self._visit(inner, live) for inner in op.regions), op.operands)
        return live.difference(region.params)

    def has_room(self, loop: Op, ops: list[Op], factor: int) -> bool:
        """Whether that many iterations at a time leave as many warps resident as the kernel has anyway."""
        accesses = [op for op in ops if is_access(op) and op.operands[1].type is not LOCAL]
        addresses = len({(op.operands[1], frozenset(self._indices.sum_of(op.operands[2]).terms)) for op in accesses})
        each = sum(_words(op.result) for op in accesses if op.name == "load")
        each += sum(map(_words, {op.operands[2] for op in accesses if can_fail(op)}))
        through = self._through.get(loop, 0) + _RESERVE + 2 * addresses
        anyway = max(through + each, max(self._through.values(), default=0) + _RESERVE)
        return through + each * factor <= next((tier for tier in _TIERS if tier >= anyway), 0)
