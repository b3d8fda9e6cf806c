"""The operations that lead up to one of a pipeline's loads, and whether they can run ahead of their loop."""

from __future__ import annotations

from typing import Any

from gridwork.ir.builder import clone
from gridwork.ir.nodes import Op, Value, makers_of, used_by, walk
from gridwork.ir.ops import carried_values
from gridwork.lib.tiles.bodies import silence
from gridwork.lib.tiles.plan.graph import jumps_out_of
from gridwork.lib.tiles.plan.ordering import Ordering, has_signals


class Fetch:
    def __init__(self, load: Op, loop: Op, request: Op | None = None) -> None:
        """If there is a `request`, that takes the load's place in copies."""
        earlier, last = loop.body.ops[: loop.body.ops.index(load)], request or load
        self.ops, self._counter = [*makers_of(load.operands, earlier), load], loop.body.params[0]
        renamed: dict[Any, Any] = {}
        self._template = [clone(op, renamed) for op in (*makers_of(last.operands, earlier), last)]
        silence(self._template)  # A fault counts only in a step that is reached, where the originals report it.

    @property
    def inputs(self) -> list[Value]:
        """What a copy takes from outside the loop."""
        return [value for value in used_by(self._template) if value is not self._counter]

    def copy_for(self, step: Value, renamed: dict[Any, Any] | None = None) -> list[Op]:
        """The operations for another step. The load is the last."""
        renamed = {**(renamed or {}), self._counter: step}
        return [clone(op, renamed) for op in self._template]


def _with_bodies(ops: list[Op]) -> list[Op]:
    return [inner for op in walk(ops) for inner in (op, *walk(op.attrs["body"].ops if "body" in op.attrs else ()))]


def has_unchecked_reads(ops: list[Op]) -> bool:
    loads = (op for op in _with_bodies(ops) if op.name == "load")
    return any(op.operands[0].constant for op in loads) or any(op.attrs.get("is_checked") is False for op in ops)


def can_run_early(ops: list[Op], loop: Op, ordering: Ordering, has_breaks: bool) -> bool:
    everything = _with_bodies(ops)
    if not set(used_by(ops)).isdisjoint(carried_values(loop)):
        return False
    owns_memory = any(op.name in ("local", "store", "atomic", "print", "asm", "faulted") for op in everything)
    reads_own = any(op.name == "load" and op.operands[1].type.space == "local" for op in everything)
    if owns_memory or reads_own or any(map(jumps_out_of, ops)) or (has_breaks and has_unchecked_reads(ops)):
        return False
    # If the loop hears from other threads, they may have written it from anywhere in the kernel.
    writers = ordering.uses if has_signals([loop]) or any(op.name == "barrier" for op in loop.body.walk()) else None
    reads = ordering.uses_in(op for op in ops if "is_ordered" not in op.attrs)
    return not ordering.clashes(reads, writers or ordering.uses_in([loop]))
