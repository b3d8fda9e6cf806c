"""Finds which loads and stores need barriers around them: those whose memory the kernel also uses in another way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gridwork.core.aliases import Bool
from gridwork.core.tensor.zipped import Mapped
from gridwork.ir.nodes import GLOBAL, SHARED, Function, Op, Value, walk
from gridwork.ir.ops import effect_of
from gridwork.ir.ops.declaration import TRAITS, Effect, Memory
from gridwork.lang.tensors import overlap
from gridwork.lang.tensors.storage import wholes
from gridwork.lib.tiles.plan.alignment import address_of, holds_at_launch
from gridwork.lib.tiles.plan.graph import Graph
from gridwork.passes.analyses.pointers import pointer_sources, reachable


class Use(NamedTuple):
    op: Op
    root: Value  # An argument or an allocation.
    kind: str  # "reads", "writes" or "adds".


class Ordering:
    def __init__(self, function: Function) -> None:
        self._sources = pointer_sources(function)
        self._overlaps: dict[frozenset[Value], bool] = {}
        self.uses = self.uses_in(function.body.ops)
        self.signals = has_signals(function.body.ops)

    def uses_in(self, ops: Iterable[Op]) -> list[Use]:
        return [use for op in walk(ops) for use in self._uses_by(op, op)]

    def _uses_by(self, op: Op, owner: Op) -> Iterator[Use]:
        if "body" in op.attrs:
            for inner in walk(op.attrs["body"].ops):
                yield from self._uses_by(inner, owner)
        elif effect_of(op) is not Effect.CONTROL and op.name != "select" and "only_tested" not in op.attrs:
            kind = "reads" if TRAITS[op.name].memory is Memory.READS else "adds" if op.attrs.get("adds") else "writes"
            pointers = [value for value in op.operands if value.type in (GLOBAL, SHARED) and value.constant is None]
            roots = [root for root in reachable(pointers, self._sources) if root not in self._sources]
            yield from (Use(owner, root, kind) for root in sorted(roots, key=lambda root: root.serial))

    def clashes(self, ours: list[Use], others: list[Use]) -> bool:
        """Whether the order of any two matters."""
        pairs = ((a, b) for a in ours for b in others if "writes" in (a.kind, b.kind) or a.kind != b.kind)
        return any(self._may_overlap(a.root, b.root) for a, b in pairs)

    def _may_overlap(self, p: Value, q: Value) -> bool:
        if p is q or p.op or q.op or p.constant is not None or q.constant is not None:
            return p is q
        if (pair := frozenset([p, q])) not in self._overlaps:
            are_apart = holds_at_launch(lambda: _lie_apart(p, q))
            self._overlaps[pair] = not are_apart and overlap.may_alias(wholes.get()[p], wholes.get()[q])
        return self._overlaps[pair]

    def mark(self, op: Op, graph: Graph) -> None:
        """Give a load, a store or a `tile_each` the attributes `waits_before`, `waits_after` and `is_watched`."""
        ours = self.uses_in([op])
        others = [use for use in self.uses if use.op is not op]
        if op.name == "tile_store" and "is_ordered" in op.attrs:  # Only a reader could tell how it was stored.
            others = [use for use in others if not (use.op.name == "tile_store" and "is_ordered" in use.op.attrs)]
        clashes = self.clashes(ours, others)
        writes = any(use.kind != "reads" for use in ours)
        overwrites_itself = bool(graph.loops_around(op)) and any(use.kind == "writes" for use in ours)
        op.attrs["is_watched"] = clashes or (writes and self.signals)
        op.attrs["waits_before"] = (clashes or overwrites_itself) and "is_ordered" not in op.attrs
        op.attrs["waits_after"] = op.attrs["is_watched"] and "is_ordered" not in op.attrs


def has_signals(ops: Iterable[Op]) -> bool:
    """Whether these may tell other threads that memory is ready, or hear it from them."""
    return any(op.name in ("atomic", "fence", "asm", "resident", "cluster_barrier") for op in walk(ops))


def _lie_apart(p: Value, q: Value) -> Bool:
    (a_low, a_high), (b_low, b_high) = _span(p), _span(q)
    return (a_high <= b_low) | (b_high <= a_low)


def _span(pointer: Value) -> tuple[int, int]:
    whole = wholes.get()[pointer]
    assert not isinstance(whole, Mapped)
    start, size = address_of(pointer), whole.dtype.itemsize
    return start + whole.layout._lowest_offset() * size, start + whole.layout.cosize * size
