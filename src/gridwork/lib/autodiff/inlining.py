"""Takes out what only differentiation needs: each `call` becomes its code, and marks go."""

from __future__ import annotations

import dataclasses
from typing import Any

from gridwork.frontend.session import active
from gridwork.ir.builder import clone
from gridwork.ir.nodes import Op, PointerType, Value
from gridwork.lang.tensors.storage import wholes
from gridwork.lib.autodiff.emitting import TRUE

# Calls no longer end where they did, so none may lend its shared memory to another.
_DROPPED = ("call_end", "most_turns")


def copy_of(ops: list[Op], mapping: dict[Any, Any]) -> list[Op]:
    """A copy that has allocations of its own."""
    given = set(mapping)
    copies = [clone(op, mapping) for op in ops]
    for old, new in mapping.items():
        if old not in given and isinstance(getattr(old, "type", None), PointerType):
            for table in (active().function.tensors, wholes.get()):
                table.update({new: table[old]} if old in table else {})
    return copies


class Inliner:
    def __init__(self) -> None:
        self._renamed: dict[Value, Value] = {}

    def get(self, value: Value) -> Value:
        return self._renamed.get(value, value)

    def inline(self, ops: list[Op]) -> list[Op]:
        kept: list[Op] = []
        for op in ops:
            op.operands = list(map(self.get, op.operands))
            op.attrs = {name: value for name, value in op.attrs.items() if name != "holds"}
            if (callee := op.attrs.get("callee")) and callee.is_nudge and "nudges" not in op.attrs:
                self._renamed.update(zip(op.results, op.operands, strict=False))
            elif callee:
                pairs = zip(callee.parameters, op.operands, strict=True)
                mapping = {own: value for own, value in pairs if own.constant is None}
                kept += self.inline(copy_of(callee.ops, mapping))
                results = [self.get(mapping.get(value, value)) for value in callee.results]
                self._renamed.update(zip(op.results, results, strict=True))
            elif op.name in ("indexed", "share_start", "share_index"):
                self._renamed[op.result] = TRUE if op.name == "indexed" else op.operands[0]
            elif op.name not in _DROPPED:
                for region in op.regions:
                    region.ops = self.inline(region.ops)
                if body := op.attrs.get("body"):
                    inner, mapping = Inliner(), {}
                    steps = inner.inline(copy_of(body.ops, mapping))
                    results = [inner.get(mapping.get(value, value)) for value in body.results]
                    op.attrs["body"] = dataclasses.replace(body, ops=steps, results=results)
                kept.append(op)
        return kept
